"""Passes a state between ranks in one exchange, so that no rank waits for another's scan."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deepspeed_alst.batch.segments import Segments
from deepspeed_alst.devices import autocast, without_tf32
from deepspeed_alst.parallel.collectives import assemble
from deepspeed_alst.parallel.groups import Topology
from deepspeed_alst.parallel.indices import as_slice, overlap, pieces, with_origins, zigzag_spans
from deepspeed_alst.recurrence.base import Summary


class ScanTile(NamedTuple):
    """A `ScanTile` is a tile of a mixer.

    Attributes:
        tokens: Its slice of this rank's shard.
        lengths: The length of each document's part in it.
        continues: Whether its first document began before it.
    """

    tokens: slice
    lengths: list[int]
    continues: bool

    @property
    def restarts(self) -> bool:
        """Tells whether a document starts in the tile, so that the state after it depends on no earlier tile."""
        return len(self.lengths) > 1 or not self.continues


class Span(NamedTuple):
    """Holds adjacent tokens of this rank.

    Attributes:
        place: Its index among all ranks' spans, in the order of the sequence.
        goes_on: Whether its last document goes on in the next span.
    """

    place: int
    tiles: list[ScanTile]
    goes_on: bool


class _HeldTokens(NamedTuple):
    """Places in the sequence that `rank` holds. Subtracting `origin` turns them into rows of its shard."""

    places: range
    origin: int
    rank: int


class Spans:
    """Sees the sequence as the spans that the ranks hold. A rank has one span, or under a ring at most two.

    `any_goes_on` tells whether any document spans ranks. If none does, mixers need no exchange.
    """

    def __init__(self, topology: Topology, segments: Segments) -> None:
        self._group = topology.sequence
        self._document_edges = [*(document.start for document in segments.documents()), segments.length]
        self.shard_length = segments.length // topology.sequence.size
        self._all: list[_HeldTokens] = []
        for rank in range(topology.sequence.size):
            ring_rank, ulysses_rank = divmod(rank, topology.ulysses.size)
            for chunk, chunk_origin in with_origins(zigzag_spans(segments.length, topology.ring.size, ring_rank)):
                origin = chunk_origin + ulysses_rank * self.shard_length
                places = overlap(chunk, range(origin, origin + self.shard_length))
                if places:
                    self._all.append(_HeldTokens(places, origin, rank))
        self._all.sort(key=lambda held: held.places.start)
        self.any_goes_on = any(self._continues(held.places.start) for held in self._all)

    def own(self, tile_size: int, tail: int) -> list[Span]:
        """Returns this rank's spans in tiles. A span that goes on has its last `tail` tokens as a tile of their own."""
        spans = []
        for place, (places, origin, rank) in enumerate(self._all):
            if rank != self._group.rank:
                continue
            goes_on = self._continues(places.stop)
            if goes_on and tail:
                parts = [*pieces(places[:-tail], tile_size), places[-tail:]]
            else:
                parts = pieces(places, tile_size)
            spans.append(Span(place, [self._tile(part, origin) for part in parts], goes_on))
        return spans

    def entering(self, spans: Sequence[Span], summaries: Sequence[Summary], backward: bool = False) -> list[Tensor]:
        """Returns the state that enters each of this rank's spans, given their summaries. This is collective.

        With `backward`, the state is a gradient, and enters each span at its end.
        """
        own_places = [span.place for span in spans]
        own_rows = torch.stack(
            [torch.cat([summary.transition.flatten(), summary.offset.flatten()]) for summary in summaries]
        )
        rows = assemble(own_rows, torch.tensor(own_places), len(self._all), self._group)
        del own_rows
        if backward:
            order = range(len(rows) - 1, min(own_places) - 1, -1)
        else:
            order = range(max(own_places) + 1)
        like = summaries[0]
        state = torch.zeros_like(like.offset)
        entering_states = {}
        with autocast(rows.device, None), without_tf32():
            for place in order:
                if place in own_places:
                    entering_states[place] = state
                transition, offset = rows[place].split([like.transition.numel(), like.offset.numel()])
                state = Summary(transition.view_as(like.transition), offset.view_as(like.offset), like.dense)(state)
        return [entering_states[place] for place in own_places]

    def _continues(self, place: int) -> bool:
        """Tells whether the token at `place` belongs to the same document as the one before it."""
        return self._document_edges[bisect.bisect_left(self._document_edges, place)] != place

    def _tile(self, places: range, origin: int) -> ScanTile:
        first = bisect.bisect_right(self._document_edges, places.start)
        stop = bisect.bisect_left(self._document_edges, places.stop)
        edges = [places.start, *self._document_edges[first:stop], places.stop]
        lengths = [end - start for start, end in itertools.pairwise(edges)]
        return ScanTile(as_slice(places, origin), lengths, self._continues(places.start))
