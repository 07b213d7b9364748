"""Checkpointing a whole decoder layer in tiles.

A layer is token-wise but for its one call of attention. So each tile runs the layer's own code up to that call,
attention runs over all tiles, and each tile runs again with its part of the result. Norms, projections, rotary
embedding, residuals and the MLP therefore never exist at full length.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from deepspeed_alst.attention.sharded import Attention, Request, ShardedSequence, output_dot
from deepspeed_alst.memory.gradients import GradientSums
from deepspeed_alst.memory.job import Job
from deepspeed_alst.memory.probe import Anatomy, left_out
from deepspeed_alst.memory.tiles import Locate, tensors_in

Attend = Callable[[Request], Tensor]


class _ReachedAttention(Exception):
    pass


class SplitJob(Job):
    """`function(attend, *args)` must call `attend` once. With `keep`, backward reuses attention's output."""

    tiles: Sequence[slice]

    def __init__(
        self,
        function: Callable[..., Any],
        layer: nn.Module,
        anatomy: Anatomy,
        tiles: Sequence[slice],
        locate: Locate,
        sequence: ShardedSequence,
        keep: bool,
    ) -> None:
        super().__init__(function, [layer], tiles, sequence.shard_length, locate)
        self._anatomy, self._sequence, self._keep = anatomy, sequence, keep

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        outs, lse = self._projected(inputs).forward(self.tiles, backward_follows=False)
        kept: list[Tensor] = []
        for index, (tile, out) in enumerate(zip(self.tiles, outs, strict=True)):
            if self._keep and self.differentiable:
                kept = kept or [out.new_empty(out.shape[0], self.length, out.shape[2]), lse]
                kept[0][:, tile] = out
            with left_out(self._anatomy.feeds_attention):
                self.results.add(tile, self._through(index, self.leaves(inputs, tile, False), out)[0])
        return kept

    def backward(
        self, inputs: Sequence[Tensor], kept: list[Tensor], grads: Sequence[Tensor], sums: GradientSums
    ) -> None:
        attention, delta, lse = self._backward_to_attention(inputs, kept, grads, sums)
        kept.clear()
        self.parking.fetch_earlier(everything=False)
        qkv_grads, sinks_grad = attention.backward(self.tiles, delta, lse)
        self.parking.fetch_earlier(everything=True)
        for index, (tile, seeds) in enumerate(zip(self.tiles, qkv_grads, strict=True)):
            leaves = self.leaves(inputs, tile, True)
            request = self._up_to(index, leaves)
            outputs = [request.q, request.k, request.v]
            if index == 0 and request.sinks is not None and sinks_grad is not None:
                outputs, seeds = [*outputs, request.sinks], [*seeds, sinks_grad]
            sums.add(tile, leaves, outputs, seeds, fresh=False)

    def _backward_to_attention(
        self, inputs: Sequence[Tensor], kept: list[Tensor], grads: Sequence[Tensor], sums: GradientSums
    ) -> tuple[Attention, Tensor, Tensor]:
        attention = None
        if kept:
            outs, lse = (kept[0][:, tile] for tile in self.tiles), kept[1]
        else:
            attention = self._projected(inputs)
            outs, lse = attention.forward(self.tiles, backward_follows=True)  # type: ignore[assignment]
        delta = None
        for index, (tile, out) in enumerate(zip(self.tiles, outs, strict=True)):
            leaves, out = self.leaves(inputs, tile, True), out.detach().requires_grad_()
            # With a kept output, this run also provides the queries, keys and values.
            with left_out([*self._anatomy.feeds_output, *(() if kept else self._anatomy.feeds_attention)]):
                result, request = self._through(index, leaves, out)
            (grad,) = sums.add(tile, leaves, tensors_in(result), self.results.gradients(tile, grads), True, also=[out])
            attention = attention or Attention(self._sequence, request, self.replay.seed)
            attention.put(tile, request if kept else None, grad)
            delta = lse.new_empty(out.shape[0], self.length, 1) if delta is None else delta
            delta[:, tile] = output_dot(out.detach(), grad)
        assert attention is not None and delta is not None
        return attention, delta, lse

    def _projected(self, inputs: Sequence[Tensor]) -> Attention:
        attention = None
        for index, tile in enumerate(self.tiles):
            request = self._up_to(index, self.leaves(inputs, tile, False)).detached()
            attention = attention or Attention(self._sequence, request, self.replay.seed)
            attention.put(tile, request)
        assert attention is not None
        return attention

    def _up_to(self, index: int, leaves: Sequence[Tensor]) -> Request:
        def attend(request: Request) -> Tensor:
            raise _ReachedAttention(request)

        try:
            self.run(index, leaves, attend)
        except _ReachedAttention as reached:
            return reached.args[0]
        raise AssertionError("The layer did not call attention.")

    def _through(self, index: int, leaves: Sequence[Tensor], out: Tensor) -> tuple[Any, Request]:
        requests = []

        def attend(request: Request) -> Tensor:
            requests.append(request.detached())
            return out

        result = self.run(index, leaves, attend)
        (request,) = requests
        return result, request
