"""Holds what the attention of all layers shares for one batch."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from deepspeed_alst.attention.blocks import BlockPlanner, Row, merge_documents, row_height
from deepspeed_alst.attention.call import MaskSpec, TwoWay
from deepspeed_alst.attention.exchange import HeadShares
from deepspeed_alst.attention.heads import HeadSplit
from deepspeed_alst.batch.segments import Segments
from deepspeed_alst.kernels.table import KernelChoice, Kernels
from deepspeed_alst.parallel.groups import Topology
from deepspeed_alst.parallel.indices import pieces, zigzag_spans


class ShardedSequence:
    """Holds a batch's ranks and segments, and the block plans that are made from them once for all layers.

    `head_chunks` is the number of groups in which a rank attends its heads, or None to have it chosen.
    """

    def __init__(
        self,
        topology: Topology,
        segments: Segments,
        kernels: KernelChoice,
        head_chunks: int | None = None,
        two_way: TwoWay = TwoWay(),  # noqa: B008
    ) -> None:
        self.topology = topology
        self.segments = segments
        self.kernels = kernels
        self.head_chunks = head_chunks
        self.shard_length = segments.length // topology.sequence.size
        self._two_way = two_way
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
        ring, planner = self.topology.ring, self._planner(mask, kernels)
        spans_by_step = [
            zigzag_spans(self.segments.length, ring.size, (ring.rank - step) % ring.size) for step in range(ring.size)
        ]
        steps = [planner.rows(spans_by_step[0], key_spans) for key_spans in spans_by_step]
        if kernels.general.varlen:
            steps[0] = merge_documents(
                steps[0], kernels.limit, lambda block: kernels.for_block(block) is kernels.general
            )
        _share_caches(steps)
        return steps

    def _planner(self, mask: MaskSpec, kernels: Kernels) -> BlockPlanner:
        segments = self.segments
        if mask.chunk:  # Chunked attention is full attention within documents that restart at each chunk.
            segments = segments.restarted_every(mask.chunk)
        cut: Callable[[range, int], list[range]] = kernels.cut
        if mask.window and mask.window < kernels.limit:
            # Hardly a block of a narrow window is unmasked, so there is nothing to gain from sides of a power of two.
            cut = pieces
        height = row_height(kernels.limit, mask.window, kernels.general.varlen)
        has_window = mask.window is not None
        return BlockPlanner(
            segments,
            mask.window,
            cut_queries=lambda queries: cut(queries, height),
            cut_keys=lambda keys: cut(keys, kernels.limit),
            two_way=self._two_way.runs if has_window in self._two_way.layers else (),
        )


def _share_caches(steps: list[list[Row]]) -> None:
    """Gives blocks of the same form one cache, so that a kernel builds its mask or offsets once for all of them."""
    caches: dict[Any, dict] = {}
    for row in itertools.chain.from_iterable(steps):
        for index, block in enumerate(row.blocks):
            form = block.shape, block.causal, block.left, block.edges
            row.blocks[index] = replace(block, cache=caches.setdefault(form, {}))
