"""Implements the forward pass of a decoder layer in tiles, over its exchange points.

A tile cannot pause in the middle of the model's code. So it runs the layer as far as a point and is stopped there by
an exception. Later it runs the layer again from the start, and is handed the outputs of the points that are done. The
GEMMs that only feed those points are skipped then (see `trace.py`).

The first tile goes last, and need not stop at a point that can work inside its call. A shard of one tile thus runs a
Llama layer just once.

The points are numbered from 0 in the order of their calls. The number after the last stands for the layer's end.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.tiling.call import TiledCall
from deepspeed_alst.tiling.points import ExchangePoint
from deepspeed_alst.tiling.products import skip_forward
from deepspeed_alst.tiling.trace import LayerTrace

# Given a point's number and a tile's call of it, this returns the point's output for that tile.
Answer = Callable[[int, Any], Tensor]


@dataclass(frozen=True)
class LayerProgram:
    """Says how to run a layer: `function(exchange, *args)` is its code, which calls `exchange` at each point.

    `new_points()` makes the points for one pass, in the order of `trace.sites`. A layer that runs whole has one tile
    and no points, since its function then does its own exchanges. Only such a layer can be told that it `keeps_graph`.
    """

    function: Callable[..., Any]
    tiles: Sequence[slice]
    trace: LayerTrace = field(default_factory=LayerTrace)
    new_points: Callable[[], Sequence[ExchangePoint]] = list
    keeps_graph: bool = False


class PointOutputs:
    """Holds one point's output for each tile, from when it arrives until no run of the tile needs it."""

    def __init__(self, order: Sequence[int], arriving: Iterator[Tensor]) -> None:
        self._awaited = deque(order)
        self._arriving = arriving
        self._arrived: dict[int, Tensor] = {}

    def get(self, index: int) -> Tensor:
        while index not in self._arrived:
            self._arrived[self._awaited.popleft()] = next(self._arriving)
        if not self._awaited:
            self._arriving = iter(())  # This frees the buffer that the outputs came from.
        return self._arrived[index]

    def release(self, index: int) -> None:
        del self._arrived[index]


class Stopped(Exception):
    """Ends a tile's run at a point, and carries the tile's call of that point."""


class LayerForward:
    """Runs the tiles of one layer forward, on the inputs of `tiled`. Backward reruns them through this class too."""

    def __init__(self, tiled: TiledCall, program: LayerProgram, inputs: Sequence[Tensor]) -> None:
        self.tiled = tiled
        self.tiles = program.tiles
        self.trace = program.trace
        self.points = program.new_points()
        self.end = len(self.points)
        self.first_inside = self._first_point_inside_tile()
        self.outputs: dict[int, PointOutputs] = {}  # The key is the point's number.
        self._inputs = inputs
        self._kept: list[list[Tensor]] = []

    def run(self, keep: bool) -> list[list[Tensor]]:
        """Fills the results of `tiled`. With `keep`, it returns the tensors that each point keeps for backward."""
        in_order = range(len(self.tiles))
        for number in range(self.first_inside):
            self._put(number, in_order)
            self._work(number, in_order, keep)
        for number in range(self.first_inside, self.end):
            self._put(number, in_order[1:])

        def answer_first_tile(number: int, call: Any) -> Tensor:
            if number >= self.first_inside:
                self.points[number].put(self.tiles[0], call)
                self._work(number, in_order, keep)
            return self.outputs[number].get(0)

        self._finish_tile(0, answer_first_tile, values_at=range(self.first_inside, self.end + 1))
        for index in in_order[1:]:
            self._finish_tile(index, self._known_outputs(index), values_at=[self.end])
        return self._kept

    def run_from_kept(self, kept_by_point: Sequence[list[Tensor]]) -> None:
        """Fills the results of `tiled` again. The points do no work, as their outputs were kept."""
        in_order = range(len(self.tiles))
        self.restore_outputs(kept_by_point, in_order)
        for index in in_order:
            self._finish_tile(index, self._known_outputs(index), values_at=[self.end])

    def restore_outputs(self, kept_by_point: Sequence[list[Tensor]], order: Sequence[int]) -> None:
        """Provides all points' outputs from the tensors that they have kept. The tiles will ask in `order`."""
        ordered_tiles = [self.tiles[index] for index in order]
        for number, (point, kept) in enumerate(zip(self.points, kept_by_point, strict=True)):
            self.outputs[number] = PointOutputs(order, point.restore(kept, ordered_tiles))

    def recompute_outputs(self, order: Sequence[int]) -> None:
        """Provides all points' outputs by having them work again, for a backward pass whose tiles ask in `order`."""
        in_order = range(len(self.tiles))
        for number in range(self.end):
            self._put(number, in_order)
            if number == self.end - 1:
                self._work(number, order, keep=False, backward_follows=True)
            else:
                self._work(number, in_order, keep=True)
        self._kept.clear()

    def calls_of(self, number: int, indices: Sequence[int]) -> Iterator[tuple[slice, Any]]:
        """Runs these tiles as far as a point, and yields each tile with its call of the point."""
        skipped = self.trace.unused(values_at=[number])
        for index in indices:
            with torch.no_grad():
                call = self.run_tile(index, self.leaves(index), self._known_outputs(index), number, skipped)
            yield self.tiles[index], call
            del call  # The next tile must not run while this one's tensors are alive.

    def leaves(self, index: int, with_grad: bool = False) -> list[Tensor]:
        return self.tiled.leaves(self._inputs, self.tiles[index], with_grad)

    def run_tile(
        self, index: int, leaves: Sequence[Tensor], answer: Answer, stop: int, skipped: Sequence[nn.Linear]
    ) -> Any:
        """Runs the layer's code on one tile, and returns its call of the point `stop`, or its result at the end."""
        reached = 0

        def exchange(site: Any, call: Any) -> Any:
            nonlocal reached
            number = reached
            if number == self.end or site is not self.trace.sites[number]:
                raise self._irregular()
            reached += 1
            if number == stop:
                raise Stopped(call)
            return self.points[number].as_result(answer(number, call))

        try:
            with skip_forward(skipped):
                result = self.tiled.run(index, leaves, exchange)
        except Stopped as stopped:
            return stopped.args[0]
        if reached < self.end:
            raise self._irregular()
        return result

    def _first_point_inside_tile(self) -> int:
        """Returns the number from which on the points work inside the first tile's call."""
        # The other tiles must have reached a point before it works, and cannot run while the first tile waits.
        lowest = 0 if len(self.tiles) == 1 else max(self.end - 1, 0)
        first = self.end
        while first > lowest and self.points[first - 1].works_inside_tile:
            first -= 1
        return first

    def _put(self, number: int, indices: Sequence[int]) -> None:
        for tile, call in self.calls_of(number, indices):
            self.points[number].put(tile, call)
            del call

    @torch.no_grad()
    def _work(self, number: int, order: Sequence[int], keep: bool, backward_follows: bool = False) -> None:
        ordered_tiles = [self.tiles[index] for index in order]
        outputs, kept = self.points[number].forward(ordered_tiles, keep, backward_follows)
        self.outputs[number] = PointOutputs(order, outputs)
        self._kept.append(kept)

    def _known_outputs(self, index: int) -> Answer:
        return lambda number, call: self.outputs[number].get(index)

    def _finish_tile(self, index: int, answer: Answer, values_at: Sequence[int]) -> None:
        """Runs a tile to the layer's end. That is its last run, so its outputs of the points are freed."""
        result = self.run_tile(index, self.leaves(index), answer, self.end, self.trace.unused(values_at))
        for outputs in self.outputs.values():
            outputs.release(index)
        self.tiled.results.add(self.tiles[index], result)

    def _irregular(self) -> ValueError:
        return ValueError(
            f"{type(self.tiled.modules[0]).__name__} does not call attention and its mixers alike for all tokens, so "
            "it cannot run in tiles. Set sequence_parallel.activation_checkpointing to false."
        )
