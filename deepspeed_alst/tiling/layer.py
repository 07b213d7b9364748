"""Checkpointing a whole decoder layer in tiles.

A layer is token-wise but for its one call of attention. So each tile runs the layer's own code up to that call,
attention runs over all tiles, and each tile runs again with its part of the result. Norms, projections, rotary
embedding, residuals and the MLP therefore never exist at full length.

The first tile goes last, and need not stop: attention runs inside its call. A shard of one tile thus runs its layer
once in forward and once in backward.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.activations.plan import FORWARD
from deepspeed_alst.attention.sharded import Attend, Attention, AttentionCall, ShardedSequence, output_dot
from deepspeed_alst.kernels.base import empty_token_major
from deepspeed_alst.tiling.call import TiledCall
from deepspeed_alst.tiling.gradients import GradientSums
from deepspeed_alst.tiling.products import skip_forward
from deepspeed_alst.tiling.tiles import Locate
from deepspeed_alst.tiling.trace import LayerTrace
from deepspeed_alst.trees import tensors_in


class _ReachedAttention(Exception):
    pass


class TiledLayer(TiledCall):
    """Equals `function(sequence.attend, *args)` on a shard, `[1, shard, hidden]`, if that calls `attend` once.

    Backward and reruns reuse attention's output where the layer's `Keep` has it stored.
    """

    tiles: Sequence[slice]

    def __init__(
        self,
        function: Callable[..., Any],
        layer: nn.Module,
        trace: LayerTrace,
        tiles: Sequence[slice],
        locate: Locate,
        sequence: ShardedSequence,
    ) -> None:
        super().__init__(function, [layer], tiles, sequence.shard_length, locate)
        self.trace, self.sequence = trace, sequence

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._attending(inputs, self.differentiable and self.stored.keep.attention_from == FORWARD)

    def forward_again(self, inputs: Sequence[Tensor], kept: list[Tensor], target: int) -> None:
        if not kept:
            self.stored_layer.attention = self._attending(inputs, target <= self.stored.keep.attention_from)
            return
        outs = (kept[0][tile].transpose(0, 1) for tile in self.tiles)
        with skip_forward(self.trace.feeds_attention):
            for index, tile in enumerate(self.tiles):
                self.results.add(tile, self.through(index, self.leaves(inputs, tile, False), lambda _: next(outs)))

    def _attending(self, inputs: Sequence[Tensor], keep: bool) -> list[Tensor]:
        """Fill `results`. With `keep`, returns attention's output and log-sum-exp."""
        attention, (first, *later) = self.projected(inputs, range(1, len(self.tiles))), self.tiles
        kept: list[Tensor] = []
        outs: Iterator[Tensor] = iter(())

        def attend(call: AttentionCall) -> Tensor:
            nonlocal outs
            attention.put(first, call)
            whole = empty_token_major(call.v, len(call.q), self.length, call.v.shape[2]) if keep else None
            outs, lse = attention.forward(self.tiles, backward_follows=False, into=whole)
            kept.extend([] if whole is None else [whole.transpose(0, 1), lse])  # dense, as offload stores it
            return next(outs)

        self.results.add(first, self.through(0, self.leaves(inputs, first, False), attend))
        with skip_forward(self.trace.feeds_attention):
            for index, tile in enumerate(later, 1):
                self.results.add(tile, self.through(index, self.leaves(inputs, tile, False), lambda _: next(outs)))
        return kept

    def backward(
        self, inputs: Sequence[Tensor], kept: list[Tensor], grads: Sequence[Tensor], sums: GradientSums
    ) -> None:
        _Backward(self, inputs, kept, grads, sums).run()

    def projected(self, inputs: Sequence[Tensor], indices: Sequence[int]) -> Attention:
        """Attention, with the queries, keys and values of these tiles."""
        attention = Attention(self.sequence, self.rng.seed)
        for index in indices:
            tile = self.tiles[index]
            with torch.no_grad():
                attention.put(tile, self.up_to_attention(index, self.leaves(inputs, tile, False)))
        return attention

    def up_to_attention(self, index: int, leaves: Sequence[Tensor]) -> AttentionCall:
        def attend(call: AttentionCall) -> Tensor:
            raise _ReachedAttention(call)

        try:
            self.run(index, leaves, attend)
        except _ReachedAttention as reached:
            return reached.args[0]
        raise self._irregular()

    def through(self, index: int, leaves: Sequence[Tensor], attend: Attend) -> Any:
        """The layer's result on a tile."""
        calls: list[None] = []

        def attend_once(call: AttentionCall) -> Tensor:
            calls.append(None)
            if len(calls) > 1:
                raise self._irregular()
            return attend(call)

        result = self.run(index, leaves, attend_once)
        if not calls:
            raise self._irregular()
        return result

    def _irregular(self) -> ValueError:
        return ValueError(
            f"{type(self.modules[0]).__name__} does not call attention equally often for all tokens, so it cannot run "
            "in tiles."
        )


class _Backward:
    """The later tiles down to attention, the first tile all the way, then the later tiles from attention on."""

    def __init__(
        self,
        tiled: TiledLayer,
        inputs: Sequence[Tensor],
        kept: list[Tensor],
        grads: Sequence[Tensor],
        sums: GradientSums,
    ) -> None:
        self._tiled, self._inputs, self._grads, self._sums = tiled, inputs, grads, sums
        self._has_qkv = not kept  # Otherwise the tiles' reruns provide them.
        self._attention = tiled.projected(inputs, range(len(tiled.tiles)) if self._has_qkv else ())
        order = [*tiled.tiles[1:], tiled.tiles[0]]
        self._outs: Iterator[Tensor]
        if kept:
            self._outs, self._lse = iter([kept[0][tile].transpose(0, 1) for tile in order]), kept[1]
            kept.clear()
        else:
            self._outs, self._lse = self._attention.forward(order, backward_follows=True)
        self._delta: Tensor | None = None
        self._first: list[Any] = []  # the first tile's attention call and its output, until its gradient is sent
        self._qkv_grads: Iterator[list[Tensor]] = iter(())

    def run(self) -> None:
        for index in range(1, len(self._tiled.tiles)):
            self._down_to_attention(index)
        self._first_tile()
        for index in range(1, len(self._tiled.tiles)):
            self._from_attention(index)

    def _down_to_attention(self, index: int) -> None:
        tiled, tile, calls = self._tiled, self._tiled.tiles[index], []
        leaves, out = tiled.leaves(self._inputs, tile, True), next(self._outs).detach().requires_grad_()

        def attend(call: AttentionCall) -> Tensor:
            calls.append(call.detached())
            return out

        with skip_forward([*tiled.trace.ends_layer, *(tiled.trace.feeds_attention if self._has_qkv else ())]):
            results = tensors_in(tiled.through(index, leaves, attend))
        (grad,) = self._sums.add(tile, leaves, results, tiled.results.gradients(tile, self._grads), True, also=[out])
        self._send(tile, calls[0], out, grad)

    def _first_tile(self) -> None:
        tiled, tile, trace = self._tiled, self._tiled.tiles[0], self._tiled.trace
        leaves = tiled.leaves(self._inputs, tile, True)

        def attend(call: AttentionCall) -> Tensor:
            self._first = [call.detached(), next(self._outs)]
            self._outs = iter(())
            return _KnownOutput.apply(self._first[1].detach, self._attend_backward, *call[:4])

        unused = [part for part in trace.feeds_attention if self._has_qkv and part in trace.ends_projection]
        with skip_forward([*trace.ends_layer, *unused]):
            results = tensors_in(tiled.through(0, leaves, attend))
        self._sums.add(tile, leaves, results, tiled.results.gradients(tile, self._grads), True)
        if self._first:  # No gradient came, but the other tiles and ranks may have some.
            self._attend_backward(torch.zeros_like(self._first[1]))

    def _attend_backward(self, grad: Tensor) -> list[Tensor | None]:
        """The first tile's gradients of q, k and v, and the sinks'."""
        tiled = self._tiled
        self._send(tiled.tiles[0], *self._first, grad)  # type: ignore[call-arg]
        self._first = []
        tiled.stored.fetch_earlier(everything=False)
        assert self._delta is not None
        self._qkv_grads, sinks_grad = self._attention.backward(tiled.tiles, self._delta, self._lse)
        tiled.stored.fetch_earlier(everything=True)
        return [*next(self._qkv_grads), sinks_grad]

    def _from_attention(self, index: int) -> None:
        tiled, tile = self._tiled, self._tiled.tiles[index]
        leaves = tiled.leaves(self._inputs, tile, True)
        with skip_forward(tiled.trace.ends_projection):
            call = tiled.up_to_attention(index, leaves)
        self._sums.add(tile, leaves, call[:3], next(self._qkv_grads), fresh=False)

    @torch.no_grad()
    def _send(self, tile: slice, call: AttentionCall, out: Tensor, grad: Tensor) -> None:
        self._attention.put(tile, None if self._has_qkv else call, grad)
        if self._delta is None:
            self._delta = self._lse.new_empty(len(out), self._tiled.length, 1)
        self._delta[:, tile] = output_dot(out, grad)


class _KnownOutput(torch.autograd.Function):
    """Joins attention's output, which `output()` returns, to q, k, v and the sinks. `backward(grad)` gives theirs."""

    @staticmethod
    def forward(ctx: Any, output: Callable[[], Tensor], backward: Callable[..., Any], *inputs: Tensor | None) -> Tensor:
        ctx.attend_backward = backward
        return output()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.attend_backward(grad)
