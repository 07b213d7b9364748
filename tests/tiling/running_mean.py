"""A whole kind of exchange point, as a file in `models/points/` would have it. The tests add it to the kinds."""

import torch
from torch import nn

from deepspeed_alst.models.points.base import Site
from deepspeed_alst.recurrence.gathered import run_gathered
from deepspeed_alst.tiling.points import ExchangePoint
from deepspeed_alst.tiling.tiles import JoinedResults
from deepspeed_alst.trees import token_dim
from deepspeed_alst.upstream.patching import patch_attribute


def running_mean(hidden):
    return hidden.cumsum(1) / torch.arange(1, hidden.shape[1] + 1)[:, None]


class RunningMean(nn.Module):
    """Gives each token the mean of its document so far."""

    def forward(self, hidden):
        return running_mean(hidden)


def sites_in(layer, parts):
    return [RunningMeanSite(module) for module in layer.modules() if isinstance(module, RunningMean)]


class RunningMeanSite(Site):
    """A call is the module's input."""

    def __init__(self, module):
        self._module = module

    def intercept(self, handle, context, token_indices):
        return patch_attribute(self._module, "forward", handle)

    def made_token_wise(self, looks_inside):
        return patch_attribute(self._module, "forward", torch.tanh)

    def on_few_tokens(self, call, context):
        return call

    def point_factory(self, example, context, options):
        return lambda: RunningMeanPoint(context.layout)

    def on_whole_shard(self, call, context, options, keeps_graph):
        return run_gathered(running_mean, context.layout, (call,), {})


class RunningMeanPoint(ExchangePoint):
    def __init__(self, layout):
        self._layout = layout
        self._input = JoinedResults(layout.shard_length, token_dim)
        self._output_grad = JoinedResults(layout.shard_length, token_dim)

    def put(self, tile, call):
        self._input.add(tile, call)

    def forward(self, order, keep, backward_follows):
        kept = [run_gathered(running_mean, self._layout, self._input.take(), {})]
        return self.restore(kept, order), kept if keep else []

    def restore(self, kept, order):
        return iter([kept[0][:, tile] for tile in order])

    def put_gradient(self, tile, call, output, grad):
        self._output_grad.add(tile, grad)

    def backward(self, tiles, calls, sums):
        (output_grad,) = self._output_grad.take()
        hidden = torch.zeros_like(output_grad, requires_grad=True)  # The mean is linear, so any input will do.
        (grad,) = torch.autograd.grad(run_gathered(running_mean, self._layout, (hidden,), {}), hidden, output_grad)
        return iter([[grad[:, tile]] for tile in tiles])
