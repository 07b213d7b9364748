"""Merges documents that begin alike into trees, in which each distinct token appears once. This runs on the CPU."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deepspeed_alst.batch.segments import Segment

# A shared segment costs every token below it one more block of attention, about a sixtieth of that token's work. So a
# common stretch is shared only if it saves at least that much, and has enough tokens to be worth a kernel launch.
SHORTEST_SHARED = 16
_BLOCK_COST = 1 / 64


class Forest(NamedTuple):
    """A `Forest` lays out the distinct tokens of some documents depth first.

    Attributes:
        segments: They cover the distinct tokens. A segment's descendants follow it directly.
        places: For each token of the documents end to end, its index among the distinct tokens.
    """

    segments: list[Segment]
    places: np.ndarray

    @property
    def distinct(self) -> int:
        """Returns the number of distinct tokens."""
        return self.segments[-1].stop


def find_forest(keys: np.ndarray, edges: Sequence[int]) -> Forest | None:
    """Returns the forest of the documents between neighbouring `edges`, or None if they share nothing.

    `keys` is `[tokens, ...]`. Two tokens are the same if their keys and all earlier keys of their documents are equal.
    """
    documents = [range(start, stop) for start, stop in itertools.pairwise(edges)]
    by_beginning: dict[bytes | int, list[range]] = {}
    for document in documents:
        if len(document) < SHORTEST_SHARED:
            by_beginning[document.start] = [document]
        else:
            beginning = keys[document.start : document.start + SHORTEST_SHARED].tobytes()
            by_beginning.setdefault(beginning, []).append(document)
    if len(by_beginning) == len(documents):
        return None
    builder = _ForestBuilder(keys)
    for alike in by_beginning.values():
        builder.add_tree(alike)
    forest = Forest(builder.segments, builder.places)
    return forest if forest.distinct < len(keys) else None


class _ForestBuilder:
    def __init__(self, keys: np.ndarray) -> None:
        self._keys = keys
        self.segments: list[Segment] = []
        self.places = np.empty(len(keys), np.int64)

    def add_tree(self, documents: list[range]) -> None:
        """Adds documents that may have a common beginning."""
        # In sorted order, the documents below any node of the tree are neighbours.
        documents = sorted(documents, key=lambda document: self._keys[document.start : document.stop].tobytes())
        lengths = np.array([len(document) for document in documents])
        with_previous = np.array([0, *itertools.starmap(self._common_length, itertools.pairwise(documents))])
        path = np.empty(lengths.max(), np.int64)  # These are the places from the root down to the present node.

        # A node is the documents from `first` up to `stop`, whose first `depth` tokens end in the segment `parent`.
        nodes: list[tuple[int, int, int, int | None]] = [(0, len(documents), 0, None)]
        while nodes:
            first, stop, depth, parent = nodes.pop()
            if stop - first == 1:
                document = documents[first]
                if len(document) > depth:
                    self._add_segment(path[depth : len(document)], parent)
                self.places[document.start : document.stop] = path[: len(document)]
                continue
            inner = with_previous[first + 1 : stop]
            common = int(inner.min())
            distinct_below = lengths[first:stop].sum() - inner.sum() - common
            saved = (common - depth) * (stop - first - 1)
            # A stretch that is not shared here goes down to the children, where it may be part of a longer one.
            if common - depth >= SHORTEST_SHARED and saved >= _BLOCK_COST * distinct_below:
                parent = self._add_segment(path[depth:common], parent)
                depth = common
            splits = [first, *(first + 1 + np.flatnonzero(inner == common)).tolist(), stop]
            nodes += [(start, end, depth, parent) for start, end in reversed(list(itertools.pairwise(splits)))]

    def _add_segment(self, places: np.ndarray, parent: int | None) -> int:
        """Appends a segment of `len(places)` tokens, writes its places there, and returns its index."""
        start = self.segments[-1].stop if self.segments else 0
        self.segments.append(Segment(start, start + len(places), parent))
        places[:] = np.arange(start, start + len(places))
        return len(self.segments) - 1

    def _common_length(self, first: range, second: range) -> int:
        length = min(len(first), len(second))
        differs = self._keys[first.start : first.start + length] != self._keys[second.start : second.start + length]
        token_differs = differs.reshape(length, -1).any(1)
        return int(token_differs.argmax()) if token_differs.any() else length
