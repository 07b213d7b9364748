"""Describes a sequence as a forest of segments, which says what tokens come before each token.

This is pure arithmetic.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple


class Segment(NamedTuple):
    """A `Segment` is a run of adjacent tokens.

    It follows the segment with the index `parent`, or else starts a document.
    """

    start: int
    stop: int
    parent: int | None = None

    @property
    def tokens(self) -> range:
        return range(self.start, self.stop)


class Segments(Sequence[Segment]):
    """`Segments` are the segments that cover a sequence, in order. A parent lies before its children.

    A token's *path* is its segment's ancestors, followed by the segment itself up to that token. The token attends to
    its path, and its recurrent state comes from there. A plain document is one segment without a parent.

    Attributes:
        length: The number of tokens in the sequence.
        starts: The place of each segment's first token.
        depths: For each segment, the number of tokens on the path before its first token.
    """

    def __init__(self, segments: Iterable[Segment]) -> None:
        self._segments = list(segments)
        self.starts = [segment.start for segment in self._segments]
        self.depths: list[int] = []
        self.length = 0
        for index, (start, stop, parent) in enumerate(self._segments):
            if start != self.length or stop <= start or (parent is not None and not 0 <= parent < index):
                raise ValueError(f"{self._segments[index]} must hold tokens, follow the last segment and its parent.")
            if parent is None:
                self.depths.append(0)
            else:
                self.depths.append(self.depths[parent] + len(self._segments[parent].tokens))
            self.length = stop

    @classmethod
    def of_documents(cls, edges: Iterable[int]) -> "Segments":
        """Returns a segment without a parent for each pair of neighbouring `edges`, which rise from 0."""
        return cls(itertools.starmap(Segment, itertools.pairwise(edges)))

    def __len__(self) -> int:
        return len(self._segments)

    def __getitem__(self, index: int) -> Segment:  # type: ignore[override]
        return self._segments[index]

    def __iter__(self) -> Iterator[Segment]:
        return iter(self._segments)

    def overlapping(self, span: range) -> range:
        """Returns the indices of the segments that have tokens in `span`."""
        return range(bisect.bisect_right(self.starts, span.start) - 1, bisect.bisect_left(self.starts, span.stop))

    def ancestors(self, index: int) -> Iterator[int]:
        """Yields the index of a segment's parent, then of that one's parent, and so on."""
        parent = self._segments[index].parent
        while parent is not None:
            yield parent
            parent = self._segments[parent].parent

    def restarted_every(self, count: int) -> "Segments":
        """Returns the segments with every path cut after each `count` tokens, where a new document then starts."""
        pieces: list[Segment] = []
        last_piece_of: list[int] = []
        for segment, depth in zip(self._segments, self.depths, strict=True):
            parent = None
            if segment.parent is not None and depth % count:
                parent = last_piece_of[segment.parent]
            first_cut = segment.start + count - depth % count
            for start, stop in itertools.pairwise(
                [segment.start, *range(first_cut, segment.stop, count), segment.stop]
            ):
                pieces.append(Segment(start, stop, parent))
                parent = None
            last_piece_of.append(len(pieces) - 1)
        return Segments(pieces)

    @property
    def has_trees(self) -> bool:
        """Tells whether any segment has a parent."""
        return any(self.depths)

    def previous(self, place: int) -> int | None:
        """Returns the place of the token before this one on its path, or None if a document starts here."""
        segment = self._segments[bisect.bisect_right(self.starts, place) - 1]
        if place > segment.start:
            return place - 1
        if segment.parent is None:
            return None
        return self._segments[segment.parent].stop - 1
