"""Holds what the attention of all layers shares for one batch."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from deepspeed_alst.attention.blocks import BlockPlanner, Row, row_height
from deepspeed_alst.attention.call import MaskSpec, TwoWay
from deepspeed_alst.attention.exchange import HeadShares
from deepspeed_alst.attention.heads import HeadSplit
from deepspeed_alst.attention.joining import join_rows
from deepspeed_alst.batch.balance import RingSpans, zigzag
from deepspeed_alst.batch.segments import Segments
from deepspeed_alst.kernels.base import Block
from deepspeed_alst.kernels.table import KernelChoice, Kernels
from deepspeed_alst.parallel.groups import Topology
from deepspeed_alst.parallel.indices import pieces


class ShardedSequence:
    """Holds a batch's ranks and segments, and the block plans that are made from them once for all layers.

    `head_chunks` is the number of groups in which a rank attends its heads, or None to have it chosen.
    `ring_spans` are those of the batch's layout, by default one zigzag.
    """

    def __init__(
        self,
        topology: Topology,
        segments: Segments,
        kernels: KernelChoice,
        head_chunks: int | None = None,
        two_way: TwoWay = TwoWay(),  # noqa: B008
        ring_spans: RingSpans | None = None,
    ) -> None:
        self.topology = topology
        self.segments = segments
        self.kernels = kernels
        self.head_chunks = head_chunks
        self.shard_length = segments.length // topology.sequence.size
        self._two_way = two_way
        self._ring_spans = ring_spans or zigzag([0, segments.length], topology.ring.size)
        self._plans: dict[tuple[MaskSpec, Kernels], list[list[Row]]] = {}
        self._shares: dict[HeadSplit, tuple[HeadShares, HeadShares]] = {}

    def plan(self, mask: MaskSpec, kernels: Kernels) -> list[list[Row]]:
        """Returns this rank's rows of blocks for each step of the ring."""
        if (mask, kernels) not in self._plans:
            self._plans[mask, kernels] = self._new_plan(mask, kernels)
        return self._plans[mask, kernels]

    def shares(self, split: HeadSplit, device: torch.device) -> tuple[HeadShares, HeadShares]:
        """Returns the ranks' shares of the query heads, and their shares of the KV heads."""
        if split not in self._shares:
            self._shares[split] = HeadShares(split.query, device), HeadShares(split.kv, device)
        return self._shares[split]

    def _new_plan(self, mask: MaskSpec, kernels: Kernels) -> list[list[Row]]:
        segments = self.segments
        if mask.chunk:  # Chunked attention is full attention within documents that restart at each chunk.
            segments = segments.restarted_every(mask.chunk)
        cut: Callable[[range, int], list[range]] = kernels.cut
        if mask.window and mask.window < kernels.limit:
            # Hardly a block of a narrow window is unmasked, so there is nothing to gain from sides of a power of two.
            cut = pieces
        height = row_height(kernels.limit, mask.window, kernels.general.varlen)
        has_window = mask.window is not None

        def cut_queries(queries: range) -> list[range]:
            return cut(queries, height)

        def is_varlen(block: Block) -> bool:
            return kernels.general.varlen and kernels.for_block(block) is kernels.general

        planner = BlockPlanner(
            segments,
            mask.window,
            cut_queries=cut_queries,
            cut_keys=lambda keys: cut(keys, kernels.limit),
            two_way=self._two_way.runs if has_window in self._two_way.layers else (),
        )
        ring = self.topology.ring
        steps = []
        for step in range(ring.size):
            rows = planner.rows(self._ring_spans[ring.rank], self._ring_spans[ring.rank - step])
            steps.append(join_rows(rows, height, cut_queries, is_varlen, segments.has_trees))
        _share_caches(steps)
        return steps


def _share_caches(steps: list[list[Row]]) -> None:
    """Gives blocks of the same form one cache, so that a kernel builds its mask or offsets once for all of them."""
    caches: dict[Any, dict] = {}
    for row in itertools.chain.from_iterable(steps):
        for index, block in enumerate(row.blocks):
            form = block.shape, block.causal, block.left, block.edges
            row.blocks[index] = replace(block, cache=caches.setdefault(form, {}))
