"""A call that keeps its autograd graph, and so recomputes nothing."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepspeed_alst.tiling.call import TiledCall
from deepspeed_alst.tiling.gradients import GradientSums
from deepspeed_alst.tiling.tiles import Locate
from deepspeed_alst.trees import tensors_in
from deepspeed_alst.upstream.deepspeed import is_partitioned
from deepspeed_alst.zero.hooks import parameters_of


class _WeightView(NamedTuple):
    weight: Tensor
    size: Sequence[int]
    strides: Sequence[int]
    offset: int


class KeptGraph(TiledCall):
    """One tile with all tokens. ZeRO sees it as any tiled call, so its collectives do not depend on the plan.

    `function` first takes the seed that a `TiledLayer` would give attention's dropout. After `drop`, or in a second
    backward, the call reruns as a `TiledCall` does.
    """

    def __init__(self, function: Callable[..., Any], module: nn.Module, length: int, locate: Locate) -> None:
        super().__init__(function, [module], [slice(0, length)], length, locate)
        self._graph: tuple[list[Tensor], list[Tensor]] | None = None

    def drop(self) -> None:
        self._graph = None

    def run(self, index: int, leaves: Sequence[Tensor], *first: Any) -> Any:
        return super().run(index, leaves, self.rng.seed)

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        # A saved view of a weight would keep ZeRO-3 from freeing it.
        weights = list(filter(is_partitioned, parameters_of(self.modules)))

        def pack(tensor: Tensor) -> Any:
            for weight in weights:
                offset, rest = divmod(tensor.data_ptr() - weight.data_ptr(), weight.itemsize)
                if 0 <= offset < weight.numel() and not rest and tensor.dtype == weight.dtype:
                    return _WeightView(weight, tensor.shape, tensor.stride(), offset)
            return tensor.detach()

        leaves = self.leaves(inputs, self.tiles[0], True)
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, _unpack) if weights else nullcontext():
            result = self.run(0, leaves)
        self.results.add(self.tiles[0], result)
        self._graph = leaves, tensors_in(result)
        return []

    def backward(
        self, inputs: Sequence[Tensor], kept: list[Tensor], grads: Sequence[Tensor], sums: GradientSums
    ) -> None:
        if self._graph is None:
            return super().backward(inputs, kept, grads, sums)
        (leaves, results), self._graph = self._graph, None
        sums.add(self.tiles[0], leaves, results, grads, fresh=True)


def _unpack(saved: Any) -> Tensor:
    if not isinstance(saved, _WeightView):
        return saved
    return saved.weight.detach().as_strided(saved.size, saved.strides, saved.weight.storage_offset() + saved.offset)
