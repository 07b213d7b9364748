"""Passes states between ranks and down trees in one exchange, so that no rank waits for another's scan."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deepspeed_alst.batch.balance import RingSpans
from deepspeed_alst.batch.segments import Segments
from deepspeed_alst.devices import autocast, without_tf32
from deepspeed_alst.parallel.collectives import assemble
from deepspeed_alst.parallel.groups import Topology
from deepspeed_alst.parallel.indices import as_slice, overlap, pieces, with_origins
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
    """A `Span` is a run of this rank's tokens that takes at most one state in, and hands at most one state on.

    Attributes:
        number: Its index among all ranks' spans, in the order of the sequence.
        goes_on: Whether any other span starts from the state after its last token.
        last_place: The place of that token.
    """

    number: int
    tiles: list[ScanTile]
    goes_on: bool
    last_place: int


class _HeldTokens(NamedTuple):
    """Places in the sequence that `rank` holds. Subtracting `origin` turns them into rows of its shard."""

    places: range
    origin: int
    rank: int


class Spans:
    """Sees the sequence as a forest of spans. A span ends where a rank's run of tokens does, and where a tree branches.

    `any_goes_on` tells whether any span starts from another's state. If none does, mixers need no exchange. Spans also
    end before the places in `stops`, for a caller that wants the states there.
    """

    def __init__(
        self, topology: Topology, segments: Segments, ring_spans: RingSpans, stops: Sequence[int] = ()
    ) -> None:
        self._group = topology.sequence
        self._segments = segments
        self._document_starts = [segment.start for segment in segments if segment.parent is None]
        self.shard_length = segments.length // topology.sequence.size
        branches = sorted({*_branch_points(segments), *stops})
        self._all: list[_HeldTokens] = []
        for rank in range(topology.sequence.size):
            ring_rank, ulysses_rank = divmod(rank, topology.ulysses.size)
            for chunk, chunk_origin in with_origins(ring_spans[ring_rank]):
                origin = chunk_origin + ulysses_rank * self.shard_length
                held = overlap(chunk, range(origin, origin + self.shard_length))
                if held:
                    self._all += [_HeldTokens(places, origin, rank) for places in _cut_at(held, branches)]
        self._all.sort(key=lambda held: held.places.start)

        # Each span's source is the span whose last state it starts from, if any.
        number_by_last_place: dict[int | None, int] = {held.places[-1]: number for number, held in enumerate(self._all)}
        self._sources = [number_by_last_place.get(segments.previous(held.places.start)) for held in self._all]
        self.any_goes_on = any(source is not None for source in self._sources)
        self.own_count = sum(held.rank == self._group.rank for held in self._all)

    def own(self, tile_size: int, tail: int) -> list[Span]:
        """Returns this rank's spans in tiles. A span that goes on has its last `tail` tokens as a tile of their own."""
        spans = []
        sources = set(self._sources)
        for number, (places, origin, rank) in enumerate(self._all):
            if rank != self._group.rank:
                continue
            goes_on = number in sources
            if goes_on and tail:
                parts = [*pieces(places[:-tail], tile_size), places[-tail:]]
            else:
                parts = pieces(places, tile_size)
            spans.append(Span(number, [self._tile(part, origin) for part in parts], goes_on, places[-1]))
        return spans

    def first_states(self, spans: Sequence[Span], summaries: Sequence[Summary]) -> list[Tensor]:
        """Returns the state that enters each of this rank's spans, given their summaries. This is collective."""
        all_summaries = self._gather(spans, summaries)
        zero = torch.zeros_like(summaries[0].offset)
        last_states: dict[int | None, Tensor] = {None: zero}
        with autocast(zero.device, None), without_tf32():
            for number in sorted({source for source in self._sources[: spans[-1].number + 1] if source is not None}):
                last_states[number] = all_summaries[number](last_states[self._sources[number]])
        return [last_states[self._sources[span.number]] for span in spans]

    def last_gradients(self, spans: Sequence[Span], summaries: Sequence[Summary]) -> list[Tensor | None]:
        """Returns the gradient of the state after each of this rank's spans, given their reversed summaries.

        It is the sum over the spans that start from that state, or None if there are none. This is collective.
        """
        all_summaries = self._gather(spans, summaries)
        last_grads: dict[int, Tensor] = {}
        with autocast(summaries[0].offset.device, None), without_tf32():
            for number in range(len(self._all) - 1, spans[0].number, -1):
                source, summary = self._sources[number], all_summaries[number]
                if source is not None:
                    first_grad = summary(last_grads[number]) if number in last_grads else summary.offset
                    last_grads[source] = first_grad + last_grads.get(source, 0)
        return [last_grads.get(span.number) for span in spans]

    def _gather(self, spans: Sequence[Span], summaries: Sequence[Summary]) -> list[Summary]:
        """Returns the summaries of all ranks' spans."""
        own_rows = torch.stack(
            [torch.cat([summary.transition.flatten(), summary.offset.flatten()]) for summary in summaries]
        )
        rows = assemble(own_rows, torch.tensor([span.number for span in spans]), len(self._all), self._group)
        like = summaries[0]
        transitions, offsets = rows.split([like.transition.numel(), like.offset.numel()], 1)
        return [
            Summary(transition.view_as(like.transition), offset.view_as(like.offset), like.dense)
            for transition, offset in zip(transitions, offsets, strict=True)
        ]

    def _tile(self, places: range, origin: int) -> ScanTile:
        lengths = [len(part) for part in _cut_at(places, self._document_starts)]
        return ScanTile(as_slice(places, origin), lengths, continues=self._segments.previous(places.start) is not None)


def _branch_points(segments: Segments) -> list[int]:
    """Returns, in order, the start of each segment that is not next to its parent, and the end of that parent."""
    points = set()
    for index, segment in enumerate(segments):
        if segment.parent is not None and segment.parent != index - 1:
            points |= {segment.start, segments[segment.parent].stop}
    return sorted(points)


def _cut_at(places: range, points: Sequence[int]) -> list[range]:
    """Cuts `places` at those of the sorted `points` that lie inside it."""
    inside = points[bisect.bisect_right(points, places.start) : bisect.bisect_left(points, places.stop)]
    return list(itertools.starmap(range, itertools.pairwise([places.start, *inside, places.stop])))
