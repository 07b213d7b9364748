"""Attention over a sharded sequence, fed and read tile by tile."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepspeed_alst.attention.blocks import Row, merge_documents, plan_rows, row_height, split_at_chunks
from deepspeed_alst.attention.exchange import Exchange, HeadShares, Spread
from deepspeed_alst.attention.heads import HeadSplit
from deepspeed_alst.attention.ring import Ring, sums_like
from deepspeed_alst.devices import accumulation_dtype, autocast
from deepspeed_alst.kernels.base import Problem, SoftmaxOptions
from deepspeed_alst.kernels.table import KernelChoice, Kernels
from deepspeed_alst.parallel.groups import Topology
from deepspeed_alst.parallel.indices import as_slice, pieces, zigzag_spans


@dataclass(frozen=True)
class MaskSpec:
    """How far back a token sees within its document: its last `window` tokens, or its own `chunk`."""

    window: int | None = None
    chunk: int | None = None


class TwoWay(NamedTuple):
    """Runs of tokens that also see their later ones: in layers with a window if `layers` has True, and so for False."""

    runs: Sequence[range] = ()
    layers: frozenset[bool] = frozenset()


class AttentionCall(NamedTuple):
    """One call of attention on some of this rank's tokens. Tensors are `[heads, tokens, dim]`, sinks `[heads]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    softmax: SoftmaxOptions
    mask: MaskSpec

    def detached(self) -> "AttentionCall":
        return self._replace(q=self.q.detach(), k=self.k.detach(), v=self.v.detach())


Attend = Callable[[AttentionCall], Tensor]  # to `[heads, tokens, value dim]`


class ShardedSequence:
    """What all layers of one batch share: the ranks, the documents, and the block plans made from them."""

    def __init__(
        self, topology: Topology, boundaries: Sequence[int], kernels: KernelChoice, head_chunks: int | None = None
    ) -> None:
        self.topology, self.boundaries, self.kernels, self.head_chunks = topology, boundaries, kernels, head_chunks
        self.two_way = TwoWay()  # may be set before the first plan
        self.shard_length = boundaries[-1] // topology.sequence.size
        self._plans: dict[tuple[MaskSpec, Kernels], list[list[Row]]] = {}
        self._shares: dict[HeadSplit, tuple[HeadShares, HeadShares]] = {}

    def plan(self, mask: MaskSpec, kernels: Kernels) -> list[list[Row]]:
        """The rows of each ring step."""
        if (mask, kernels) not in self._plans:
            self._plans[mask, kernels] = self._new_plan(mask, kernels)
        return self._plans[mask, kernels]

    def shares(self, split: HeadSplit, device: torch.device) -> tuple[HeadShares, HeadShares]:
        """Of the query heads and of the KV heads."""
        if split not in self._shares:
            self._shares[split] = HeadShares(split.query, device), HeadShares(split.kv, device)
        return self._shares[split]

    def _new_plan(self, mask: MaskSpec, kernels: Kernels) -> list[list[Row]]:
        ring, general = self.topology.ring, kernels.general
        boundaries = split_at_chunks(self.boundaries, mask.chunk) if mask.chunk else self.boundaries
        spans = [zigzag_spans(boundaries[-1], ring.size, (ring.rank - step) % ring.size) for step in range(ring.size)]
        height, width = row_height(kernels.limit, mask.window, general.varlen), kernels.limit
        # Hardly a block of a narrow window is unmasked, so there is nothing to gain from sides of a power of two.
        cut = pieces if mask.window and mask.window < width else kernels.cut
        cuts = (lambda span: cut(span, height)), (lambda span: cut(span, width))
        runs = self.two_way.runs if (mask.window is not None) in self.two_way.layers else ()
        steps = [plan_rows(boundaries, spans[0], keys, mask.window, *cuts, runs) for keys in spans]
        if general.varlen:
            steps[0] = merge_documents(steps[0], width, lambda block: kernels.for_block(block) is general)
        caches: dict[Any, dict] = {}
        for row in itertools.chain.from_iterable(steps):
            row.blocks[:] = [
                replace(block, cache=caches.setdefault((block.shape, block.causal, block.left, block.edges), {}))
                for block in row.blocks
            ]
        return steps

    def attend(self, call: AttentionCall, seed: int | None = None) -> Tensor:
        """`[heads, shard, value dim]`, differentiable: this rank's part of causal attention within each document.

        Dropout masks come from `seed`, which by default is drawn now.
        """
        if seed is None:
            seed = hash((int(torch.randint(2**62, ())), self.topology.sequence.rank)) if call.softmax.dropout else 0
        return _Attend.apply(self, call.softmax, call.mask, seed, *call[:4])


class Attention:
    """The buffers of one layer's attention, in head layout. Results overwrite the inputs that are done with.

    They are made when the first tile is put.
    """

    def __init__(self, sequence: ShardedSequence, seed: int) -> None:
        self._sequence, self._seed = sequence, seed
        self._exchange = Exchange(sequence.topology.ulysses, sequence.shard_length)
        self._qkv: list[Spread] = []
        self._grad: Spread | None = None
        self._sinks: Tensor | None = None
        self._mine = slice(0)  # this rank's query heads
        self._groups: list[tuple[slice, slice, Ring]] = []

    @torch.no_grad()
    def put(self, tile: slice, call: AttentionCall | None = None, grad: Tensor | None = None) -> None:
        """Send a tile's queries, keys and values, the gradient of its output, or both in one exchange."""
        if call and not self._qkv:
            self._set_up(call)
        parts, into = (list(call[:3]), list(self._qkv)) if call else ([], [])
        if grad is not None:
            self._grad = self._grad or self._exchange.empty(grad, self._qkv[0].shares)
            parts, into = [*parts, grad], [*into, self._grad]
        self._exchange.scatter_heads(tile, parts, into)

    @torch.no_grad()
    def forward(
        self, tiles: Sequence[slice], backward_follows: bool, into: Tensor | None = None
    ) -> tuple[Iterator[Tensor], Tensor]:
        """Attend. Returns each tile's output, as a view of `into` if given, and the log-sum-exp for `backward`."""
        self._exchange.wait()
        q, k, v = (spread.data for spread in self._qkv)
        reuse = not backward_follows and q.shape[2] == v.shape[2]
        out = self._qkv[0] if reuse else self._exchange.empty(v, self._qkv[0].shares)
        lse = q.new_empty(self._mine.stop - self._mine.start, q.shape[1], dtype=accumulation_dtype(q.dtype))
        with autocast(q.device, None):
            for heads, kv, ring in self._groups:
                sinks = None if self._sinks is None else self._sinks[heads]
                ring.forward(q[heads], k[kv], v[kv], sinks, out.data[heads], lse[heads])
        if backward_follows:
            self._grad = out  # A tile's gradient arrives only after its output has left.
        else:
            self._qkv = []
        return (parts[0] for parts in self._exchange.gather_heads(tiles, [out], [] if into is None else [into])), lse

    @torch.no_grad()
    def backward(
        self, tiles: Sequence[slice], delta: Tensor, lse: Tensor
    ) -> tuple[Iterator[list[Tensor]], Tensor | None]:
        """Each tile's gradients of q, k and v, and this rank's share of the sinks'. `delta`: see `output_dot`."""
        query_shares = self._qkv[0].shares
        spread = self._exchange.empty(delta, query_shares)
        self._exchange.scatter_heads(slice(0, self._sequence.shard_length), [delta], [spread])
        self._exchange.wait()
        assert self._grad is not None
        grad, delta, self._grad = self._grad.data, spread.data[: len(lse), :, 0], None
        spreads, self._qkv = self._qkv, []
        q, k, v = (spread.data for spread in spreads)
        sums: list[Tensor] = []
        with autocast(q.device, None):
            for index, (heads, kv, ring) in enumerate(self._groups):
                sums = sums or [sums_like(part[kv]).zero_() for part in (k, v)]
                ring.backward(grad[heads], delta[heads], q[heads], k[kv], v[kv], lse[heads], sums)
                if all(later != kv for _, later, _ in self._groups[index + 1 :]):
                    k[kv], v[kv] = sums
                    sums = []
        sinks_grad = None
        if self._sinks is not None:
            sinks_grad = lse.new_zeros(query_shares.heads)
            sinks_grad[self._mine] = -((self._sinks[:, None] - lse).exp() * delta).sum(1)
        return self._exchange.gather_heads(tiles, spreads), sinks_grad

    def _set_up(self, first: AttentionCall) -> None:
        sequence, (q, k, v, sinks, softmax, mask) = self._sequence, first
        topology, capability = sequence.topology, sequence.kernels.capability(q.device)
        split = HeadSplit(len(q), len(k), topology.ulysses.size)
        tokens = topology.ulysses.size * sequence.shard_length
        groups = split.groups_of(topology.ulysses.rank, tokens, sequence.head_chunks, capability is not None)
        problem = Problem(capability, q.dtype, q.shape[2], v.shape[2], bool(softmax.softcap), bool(softmax.dropout))
        kernels = sequence.kernels(problem, max(heads.stop - heads.start for heads, _ in groups), q.device)
        steps = sequence.plan(mask, kernels)
        self._groups = [
            (heads, kv, Ring(topology.ring, steps, kernels, replace(softmax, seed=hash((self._seed, heads.start)))))
            for heads, kv in groups
        ]
        self._mine = as_slice(split.query[topology.ulysses.rank])
        self._sinks = None if sinks is None else sinks.detach()[self._mine].to(accumulation_dtype(q.dtype))
        query_shares, kv_shares = sequence.shares(split, q.device)
        self._qkv = [self._exchange.empty(*pair) for pair in ((q, query_shares), (k, kv_shares), (v, kv_shares))]


def output_dot(out: Tensor, grad: Tensor) -> Tensor:
    """`[heads, tokens, 1]`: `(out * grad).sum(-1)`. Sending this saves sending the output back for backward."""
    zero = out.new_zeros(1, dtype=accumulation_dtype(out.dtype))  # widens the products with no pass of its own
    return torch.addcmul(zero, out, grad).sum(-1, keepdim=True)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, sequence: ShardedSequence, softmax: SoftmaxOptions, mask: MaskSpec, seed: int, *tensors: Any
    ) -> Tensor:
        ctx.state = sequence, softmax, mask, seed
        call, whole = AttentionCall(*tensors, softmax, mask), slice(0, sequence.shard_length)  # type: ignore[call-arg]
        attention = Attention(sequence, seed)
        attention.put(whole, call)
        (out,), lse = attention.forward([whole], backward_follows=False)
        ctx.save_for_backward(*tensors, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sequence, softmax, mask, seed = ctx.state
        q, k, v, sinks, out, lse = ctx.saved_tensors
        call, whole = AttentionCall(q, k, v, sinks, softmax, mask), slice(0, sequence.shard_length)
        attention = Attention(sequence, seed)
        attention.put(whole, call, grad)
        (grads,), sinks_grad = attention.backward([whole], output_dot(out, grad), lse)
        return None, None, None, None, *grads, sinks_grad
