"""Deals a sequence to the ranks in short runs, for the indexers and compressors that read it in order.

An indexer's work grows with a token's depth, so the ranks' own shards would load them unevenly. And a pool of keys may
begin in another shard or in a parent segment. So each rank fetches runs from all over the sequence, each with the few
earlier tokens that its first pool needs, and sends the results back to the tokens' owners.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.parallel.collectives import exchange_rows
from deepspeed_alst.parallel.indices import overlap, pieces, span_indices
from deepspeed_alst.sparse.paths import Paths

_TURNS = 16  # Each rank is dealt tokens at least this often, which evens out packed documents and trees too.
_LONGEST_RUN = 4096


class Pooling(NamedTuple):
    """Says that every `size` tokens of a path give one key, which depends on the `reach` tokens that end there."""

    size: int = 1
    reach: int = 1


class Run(NamedTuple):
    """A `Run` is a stretch of one segment, at `depths`. It is fetched with earlier tokens, from `first_depth` on."""

    segment: int
    depths: range
    first_depth: int
    first_row: int  # This is where the token at `first_depth` lies among the fetched rows.

    def rows(self, depths: range) -> slice:
        """Returns the fetched rows that hold the tokens at these depths."""
        offset = self.first_row - self.first_depth
        return slice(depths.start + offset, depths.stop + offset, depths.step)


class Runs:
    """`Runs` hold this rank's runs of one batch, `own`, and move rows between the shards and the runs."""

    def __init__(self, layout: Layout, paths: Paths, pooling: Pooling, device: torch.device) -> None:
        self._group = group = layout.topology.sequence
        self._shard_length = layout.shard_length
        runs_by_rank = _deal(layout, pooling)
        self.own = runs_by_rank[group.rank]

        sent_rows = []
        for rank, runs in enumerate(runs_by_rank):
            spans = [
                span for run in runs for span in paths.places(run.segment, range(run.first_depth, run.depths.stop))
            ]
            addresses = paths.address_of_place[span_indices(spans)]
            owners = addresses // layout.shard_length
            sent_rows.append(addresses[owners == group.rank] % layout.shard_length)
            if rank == group.rank:
                self._receive_counts = owners.bincount(minlength=group.size).tolist()
                row_of_arrival = owners.argsort(stable=True)
        self.row_count = len(row_of_arrival)
        self._send_counts = [len(rows) for rows in sent_rows]
        self._sent_rows = torch.cat(sent_rows).to(device, non_blocking=True)
        self._row_of_arrival = row_of_arrival.to(device, non_blocking=True)

    def fetch(self, shard: Tensor) -> Tensor:
        """Turns all ranks' `[shard, ...]` into the rows of this rank's runs. This is collective and differentiable."""
        return _Linear.apply(shard, self._fetch, self._give_back)

    def give_back(self, rows: Tensor) -> Tensor:
        """Reverses `fetch`. The rows of a token that several runs have fetched are added."""
        return _Linear.apply(rows, self._give_back, self._fetch)

    def _fetch(self, shard: Tensor) -> Tensor:
        arrived = exchange_rows(shard[self._sent_rows], self._send_counts, self._receive_counts, self._group)
        return torch.empty_like(arrived).index_copy_(0, self._row_of_arrival, arrived)

    def _give_back(self, rows: Tensor) -> Tensor:
        arrived = exchange_rows(rows[self._row_of_arrival], self._receive_counts, self._send_counts, self._group)
        return arrived.new_zeros(self._shard_length, *rows.shape[1:]).index_add_(0, self._sent_rows, arrived)


def turn_length(length: int, size: int) -> int:
    """Returns how many of a sequence's `length` tokens one of `size` ranks is dealt at a time."""
    if size == 1:
        return min(length, _LONGEST_RUN)
    rounds = max(_TURNS // 2, math.ceil(length / (2 * size * _LONGEST_RUN)))
    return math.ceil(length / (2 * size * rounds))


def _deal(layout: Layout, pooling: Pooling) -> list[list[Run]]:
    """Returns each rank's runs. The ranks take turns forth and back, so that none always gets the later tokens."""
    size, segments = layout.topology.sequence.size, layout.segments
    ranks_in_turn = [*range(size), *reversed(range(size))]
    runs: list[list[Run]] = [[] for _ in range(size)]
    row_counts = [0] * size
    for turn, span in enumerate(pieces(range(layout.length), turn_length(layout.length, size))):
        rank = ranks_in_turn[turn % len(ranks_in_turn)]
        for index in segments.overlapping(span):
            places = overlap(segments[index].tokens, span)
            depth = segments.depths[index] + places.start - segments[index].start
            first_pool_end = (depth // pooling.size + 1) * pooling.size
            first_depth = max(first_pool_end - pooling.reach, 0)
            run = Run(index, range(depth, depth + len(places)), first_depth, first_row=row_counts[rank])
            runs[rank].append(run)
            row_counts[rank] += run.depths.stop - first_depth
    return runs


class _Linear(torch.autograd.Function):
    """Applies a linear `function`, whose backward is its `transpose`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, function: Any, transpose: Any) -> Tensor:
        ctx.transpose = transpose
        return function(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(grad), None, None
