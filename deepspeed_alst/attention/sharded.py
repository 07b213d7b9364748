"""Computes attention over a sharded sequence, which is fed and read tile by tile."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepspeed_alst.attention.call import AttentionCall, MaskSpec
from deepspeed_alst.attention.exchange import Exchange, HeadShard
from deepspeed_alst.attention.heads import HeadSplit
from deepspeed_alst.attention.ring import Ring, sums_like
from deepspeed_alst.attention.sequence import ShardedSequence
from deepspeed_alst.devices import accumulation_dtype, autocast
from deepspeed_alst.kernels.base import Problem, SoftmaxOptions
from deepspeed_alst.parallel.indices import as_slice


class _HeadGroup(NamedTuple):
    """Holds some of this rank's query heads, the KV heads that they read, and the ring that attends them."""

    heads: slice
    kv_heads: slice
    ring: Ring


class Attention:
    """An `Attention` is one call of attention on this rank's heads, over the whole sequence. All ranks use it together.

    `put` sends each tile's tensors into head layout, and `forward` or `backward` returns the results tile by tile. The
    buffers are made when the first tile is put, and results overwrite the inputs that are done with. Dropout masks
    come from `seed`.
    """

    def __init__(self, sequence: ShardedSequence, seed: int) -> None:
        self._sequence = sequence
        self._seed = seed
        self._exchange = Exchange(sequence.topology.ulysses, sequence.shard_length)
        self._qkv: list[HeadShard] = []
        self._output_grad: HeadShard | None = None
        self._sinks: Tensor | None = None
        self._own_heads = slice(0)
        self._groups: list[_HeadGroup] = []

    @torch.no_grad()
    def put(self, tile: slice, call: AttentionCall | None = None, grad: Tensor | None = None) -> None:
        """Sends a tile's queries, keys and values, the gradient of its output, or both in one exchange."""
        parts: list[Tensor] = []
        targets: list[HeadShard] = []
        if call is not None:
            if not self._qkv:
                self._set_up(call)
            parts += [call.q, call.k, call.v]
            targets += self._qkv
        if grad is not None:
            if self._output_grad is None:
                self._output_grad = self._exchange.empty(grad, self._qkv[0].shares)
            parts.append(grad)
            targets.append(self._output_grad)
        self._exchange.scatter_heads(tile, parts, targets)

    @torch.no_grad()
    def forward(
        self, tiles: Sequence[slice], backward_follows: bool, into: Tensor | None = None
    ) -> tuple[Iterator[Tensor], Tensor]:
        """Computes attention. Returns each tile's output, as a view of `into` if that is given, and the log-sum-exp.

        With `backward_follows`, the queries, keys and values stay, and need not be put again.
        """
        self._exchange.wait()
        queries = self._qkv[0]
        q, k, v = (shard.data for shard in self._qkv)
        if backward_follows or q.shape[2] != v.shape[2]:
            out = self._exchange.empty(v, queries.shares)
        else:
            out = queries
        lse = q.new_empty(self._own_heads.stop - self._own_heads.start, q.shape[1], dtype=accumulation_dtype(q.dtype))
        with autocast(q.device, None):
            for heads, kv_heads, ring in self._groups:
                sinks = None if self._sinks is None else self._sinks[heads]
                ring.forward(q[heads], k[kv_heads], v[kv_heads], sinks, out.data[heads], lse[heads])
        if backward_follows:
            self._output_grad = out  # A tile's gradient arrives only after its output has left.
        else:
            self._qkv = []
        gathered = self._exchange.gather_heads(tiles, [out], [] if into is None else [into])
        return (output for (output,) in gathered), lse

    @torch.no_grad()
    def backward(
        self, tiles: Sequence[slice], delta: Tensor, lse: Tensor
    ) -> tuple[Iterator[list[Tensor]], Tensor | None]:
        """Returns each tile's gradients of q, k and v, and this rank's share of the sinks' gradient.

        `delta` is the `output_dot` of the whole shard, and `lse` came from `forward`.
        """
        query_shares = self._qkv[0].shares
        scattered_delta = self._exchange.empty(delta, query_shares)
        self._exchange.scatter_heads(slice(0, self._sequence.shard_length), [delta], [scattered_delta])
        self._exchange.wait()
        delta = scattered_delta.data[: len(lse), :, 0]
        assert self._output_grad is not None
        with autocast(lse.device, None):
            self._replace_qkv_with_gradients(self._output_grad.data, delta, lse)
        qkv_grads = self._qkv
        self._qkv = []
        self._output_grad = None
        sinks_grad = None
        if self._sinks is not None:
            sinks_grad = lse.new_zeros(query_shares.heads)
            sinks_grad[self._own_heads] = -((self._sinks[:, None] - lse).exp() * delta).sum(1)
        return self._exchange.gather_heads(tiles, qkv_grads), sinks_grad

    def _replace_qkv_with_gradients(self, grad: Tensor, delta: Tensor, lse: Tensor) -> None:
        q, k, v = (shard.data for shard in self._qkv)
        kv_sums: list[Tensor] = []
        for index, (heads, kv_heads, ring) in enumerate(self._groups):
            if not kv_sums:
                kv_sums = [sums_like(k[kv_heads]).zero_(), sums_like(v[kv_heads]).zero_()]
            ring.backward(grad[heads], delta[heads], q[heads], k[kv_heads], v[kv_heads], lse[heads], kv_sums)
            is_read_again = any(later.kv_heads == kv_heads for later in self._groups[index + 1 :])
            if not is_read_again:
                k[kv_heads], v[kv_heads] = kv_sums
                kv_sums = []

    def _set_up(self, call: AttentionCall) -> None:
        """Picks the kernels and the groups of heads, and makes the buffers for tiles like this one."""
        sequence, (q, k, v, sinks, softmax, mask) = self._sequence, call
        ulysses, capability = sequence.topology.ulysses, sequence.kernels.capability(q.device)
        split = HeadSplit(len(q), len(k), ulysses.size)
        tokens = ulysses.size * sequence.shard_length
        groups = split.groups_of(ulysses.rank, tokens, sequence.head_chunks, on_gpu=capability is not None)
        problem = Problem(capability, q.dtype, q.shape[2], v.shape[2], bool(softmax.softcap), bool(softmax.dropout))
        kernels = sequence.kernels(problem, max(heads.stop - heads.start for heads, _ in groups), q.device)
        steps = sequence.plan(mask, kernels)
        self._groups = []
        for heads, kv_heads in groups:
            seeded_softmax = replace(softmax, seed=hash((self._seed, heads.start)))
            self._groups.append(
                _HeadGroup(heads, kv_heads, Ring(sequence.topology.ring, steps, kernels, seeded_softmax))
            )
        self._own_heads = as_slice(split.query[ulysses.rank])
        if sinks is not None:
            self._sinks = sinks.detach()[self._own_heads].to(accumulation_dtype(q.dtype))
        query_shares, kv_shares = sequence.shares(split, q.device)
        self._qkv = [
            self._exchange.empty(q, query_shares),
            self._exchange.empty(k, kv_shares),
            self._exchange.empty(v, kv_shares),
        ]


def output_dot(out: Tensor, grad: Tensor) -> Tensor:
    """Returns `(out * grad).sum(-1)` as `[heads, tokens, 1]`, which is all that backward needs of the output."""
    zero = out.new_zeros(1, dtype=accumulation_dtype(out.dtype))  # Adding it widens the products in the same kernel.
    return torch.addcmul(zero, out, grad).sum(-1, keepdim=True)


def attend_shard(sequence: ShardedSequence, call: AttentionCall, seed: int | None = None) -> Tensor:
    """Returns this rank's part of causal attention, `[heads, shard, value dim]`, given its whole shard at once.

    This is collective and differentiable. Dropout masks come from `seed`, which by default is drawn now.
    """
    if seed is None:
        seed = 0
        if call.softmax.dropout:
            seed = hash((int(torch.randint(2**62, ())), sequence.topology.sequence.rank))
    return _AttendShard.apply(call.q, call.k, call.v, call.sinks, call.softmax, call.mask, sequence, seed)


class _AttendShard(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        softmax: SoftmaxOptions,
        mask: MaskSpec,
        sequence: ShardedSequence,
        seed: int,
    ) -> Tensor:
        shard = slice(0, sequence.shard_length)
        attention = Attention(sequence, seed)
        attention.put(shard, AttentionCall(q, k, v, sinks, softmax, mask))
        (out,), lse = attention.forward([shard], backward_follows=False)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.options = softmax, mask, sequence, seed
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        softmax, mask, sequence, seed = ctx.options
        shard = slice(0, sequence.shard_length)
        attention = Attention(sequence, seed)
        attention.put(shard, AttentionCall(q, k, v, sinks, softmax, mask), grad)
        (qkv_grads,), sinks_grad = attention.backward([shard], output_dot(out, grad), lse)
        return *qkv_grads, sinks_grad, None, None, None, None
