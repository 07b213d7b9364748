"""A whole kind of exchange point, as a file in `models/points/` would have it. The tests add it to the kinds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.models.points.base import Example, PassContext, PointFactory, PointOptions, Site
from deepspeed_alst.models.structure.parts import Parts
from deepspeed_alst.recurrence.gathered import run_gathered
from deepspeed_alst.tiling.gradients import GradientSums
from deepspeed_alst.tiling.points import ExchangePoint
from deepspeed_alst.tiling.tiles import JoinedResults
from deepspeed_alst.trees import token_dim
from deepspeed_alst.upstream.patching import patch_attribute


def running_mean(hidden: Tensor) -> Tensor:
    return hidden.cumsum(1) / torch.arange(1, hidden.shape[1] + 1)[:, None]


class RunningMean(nn.Module):
    """Gives each token the mean of its document so far."""

    def forward(self, hidden: Tensor) -> Tensor:
        return running_mean(hidden)


def sites_in(layer: nn.Module, parts: Parts) -> list[Site]:
    return [RunningMeanSite(module) for module in layer.modules() if isinstance(module, RunningMean)]


class RunningMeanSite(Site):
    """A call is the module's input."""

    def intercept(
        self, handle: Callable[[Any], Any], context: PassContext, extra_inputs: None
    ) -> AbstractContextManager[None]:
        return patch_attribute(self.module, "forward", lambda hidden: handle(hidden))

    def made_token_wise(self, looks_inside: bool) -> AbstractContextManager[None]:
        return patch_attribute(self.module, "forward", lambda hidden: hidden.tanh())

    def on_few_tokens(self, call: Tensor, context: PassContext) -> Tensor:
        return call

    def point_factory(self, example: Example, context: PassContext, options: PointOptions) -> PointFactory:
        return lambda: RunningMeanPoint(context.layout)

    def on_whole_shard(self, call: Tensor, context: PassContext, options: PointOptions, keeps_graph: bool) -> Tensor:
        return run_gathered(running_mean, context.layout, (call,), {})


class RunningMeanPoint(ExchangePoint):
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._input = JoinedResults(layout.shard_length, token_dim)
        self._output_grad = JoinedResults(layout.shard_length, token_dim)

    def put(self, tile: slice, call: Tensor) -> None:
        self._input.add(tile, call)

    def forward(
        self, order: Sequence[slice], keep: bool, backward_follows: bool
    ) -> tuple[Iterator[Tensor], list[Tensor]]:
        kept = [run_gathered(running_mean, self._layout, self._input.take(), {})]
        return self.restore(kept, order), kept if keep else []

    def restore(self, kept: list[Tensor], order: Sequence[slice]) -> Iterator[Tensor]:
        return iter([kept[0][:, tile] for tile in order])

    def put_gradient(self, tile: slice, call: None, output: Tensor, grad: Tensor) -> None:
        self._output_grad.add(tile, grad)

    def backward(
        self, tiles: Sequence[slice], calls: Iterable[tuple[slice, Any]], sums: GradientSums
    ) -> Iterator[Sequence[Tensor]]:
        (output_grad,) = self._output_grad.take()
        hidden = torch.zeros_like(output_grad, requires_grad=True)  # The mean is linear, so any input will do.
        (grad,) = torch.autograd.grad(run_gathered(running_mean, self._layout, (hidden,), {}), hidden, output_grad)
        return iter([[grad[:, tile]] for tile in tiles])
