"""Implements the backward pass of a decoder layer in tiles, which mirrors its forward pass.

Each tile reruns to the layer's end and backpropagates, to its inputs, the weights and the points' outputs. The last
point then has the whole gradient of its output, and does its own backward. Each tile reruns as far as that point and
backpropagates what the point returned, which completes the gradient of the point before it, and so on.

The first tile goes last. It backpropagates straight through the points that can work inside its call, and so needs no
further run for them.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.tiling.gradients import GradientSums
from deepspeed_alst.tiling.layer_forward import LayerForward
from deepspeed_alst.trees import tensors_in, with_tensors


class LayerBackward:
    """Adds one layer's gradients to `sums`, given `grads` for its results. `forward` holds the points' outputs.

    `prefetch(everything)` starts to fetch the offloaded checkpoints of the layer that backward reaches next.
    """

    def __init__(
        self, forward: LayerForward, grads: Sequence[Tensor], sums: GradientSums, prefetch: Callable[[bool], None]
    ) -> None:
        self._forward = forward
        self._tiles = forward.tiles
        self._points = forward.points
        self._grads = grads
        self._sums = sums
        self._prefetch = prefetch
        self._has_points_inside_tile = forward.first_inside < forward.end
        # The tiles rerun to the layer's end in this order.
        self.order = list(range(len(self._tiles)))
        if self._has_points_inside_tile:
            self.order = [*self.order[1:], 0]
        # These are the gradients of points' outputs that later runs will add to, by point and tile.
        self._partial_grads: dict[tuple[int, int], Tensor] = {}
        # These are the first tile's calls of the points inside it, until their gradients arrive.
        self._calls_inside: dict[int, Any] = {}
        # The point that did its backward last yields the gradients of its inputs here, tile by tile.
        self._input_grads: Iterator[Sequence[Tensor | None]] = iter(())

    def run(self) -> None:
        forward, indices = self._forward, range(len(self._tiles))
        if not self._has_points_inside_tile:
            self._prefetch(True)
        for index in self.order:
            self._backpropagate_tile(index, stop=forward.end)
        # No gradient of the first tile has reached these points, but other tiles and ranks may have sent some.
        for number in sorted(self._calls_inside, reverse=True):
            self._backward_inside_tile(number, torch.zeros_like(forward.outputs[number].get(0)))

        for number in reversed(range(forward.end)):
            if number >= forward.first_inside:
                remaining = indices[1:]
            else:
                self._backward_of_point(number, forward.calls_of(number, indices))
                remaining = indices
            for index in remaining:
                self._backpropagate_tile(index, stop=number)

    def _backpropagate_tile(self, index: int, stop: int) -> None:
        """Reruns a tile as far as the point `stop`, or the layer's end, and backpropagates from there."""
        forward, tile = self._forward, self._tiles[index]
        leaves = forward.leaves(index, with_grad=True)
        # The graph starts anew at the output of each point before `cut`. Points from `cut` on work inside the tile.
        cut = min(stop, forward.first_inside) if index == 0 else stop
        outputs = [forward.outputs[number].get(index).detach().requires_grad_() for number in range(cut)]
        # This run completes the gradient of the point before `cut`, and of those inside the tile.
        completed = range(max(cut - 1, 0), stop)
        wanted_calls = [number for number in completed if self._points[number].wants_calls_with_gradients]
        calls = {}
        # Backward must reach a point with weights of its own, even if none of its inputs needs a gradient.
        anchor = torch.empty(0, requires_grad=True)

        def answer(number: int, call: Any) -> Tensor:
            if number in wanted_calls:
                calls[number] = with_tensors(call, [tensor.detach() for tensor in tensors_in(call)])
            if number < cut:
                return outputs[number]
            self._calls_inside[number] = calls.pop(number, None)
            output = forward.outputs[number].get(index)
            backward = functools.partial(self._backward_inside_tile, number)
            return _PointInsideTile.apply(output.detach, backward, anchor, *tensors_in(call))

        skipped = forward.trace.unused(values_at=wanted_calls, graph_to=range(cut, stop + 1))
        roots = tensors_in(forward.run_tile(index, leaves, answer, stop, skipped))
        is_first_run = stop == forward.end
        seeds = forward.tiled.results.gradients(tile, self._grads) if is_first_run else next(self._input_grads)
        *output_grads, _ = self._sums.add(tile, leaves, roots, seeds, fresh=is_first_run, also=[*outputs, anchor])

        for number, grad in enumerate(output_grads):
            if (number, index) in self._partial_grads:
                grad = grad + self._partial_grads.pop((number, index))
            if number == cut - 1:
                self._put_gradient(number, index, calls.get(number), grad)
            else:
                self._partial_grads[number, index] = grad

    @torch.no_grad()
    def _put_gradient(self, number: int, index: int, call: Any, grad: Tensor) -> None:
        outputs = self._forward.outputs[number]
        self._points[number].put_gradient(self._tiles[index], call, outputs.get(index), grad)
        outputs.release(index)

    def _backward_inside_tile(self, number: int, grad: Tensor) -> Sequence[Tensor | None]:
        """Does a point's backward once the first tile's gradient has come, and returns that tile's input gradients."""
        self._put_gradient(number, 0, self._calls_inside.pop(number), grad)
        self._backward_of_point(number, iter(()))
        return next(self._input_grads)

    def _backward_of_point(self, number: int, calls: Iterator[tuple[slice, Any]]) -> None:
        self._input_grads = iter(())  # This frees the buffers of the point after this one.
        # Only the next layer's input is prefetched behind the point's work, which keeps the peak low.
        self._prefetch(False)
        self._input_grads = self._points[number].backward(self._tiles, calls, self._sums)
        self._prefetch(True)


class _PointInsideTile(torch.autograd.Function):
    """Joins a point's known output, which `output()` returns, to the point's inputs in the first tile's graph."""

    @staticmethod
    def forward(
        ctx: Any, output: Callable[[], Tensor], backward: Callable[..., Any], anchor: Tensor, *inputs: Tensor
    ) -> Tensor:
        ctx.point_backward = backward
        return output()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.point_backward(grad)
