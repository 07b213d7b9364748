"""Attention over a sharded sequence, fed and read tile by tile."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepspeed_alst.attention.blocks import Row, merge_documents, plan_rows, split_at_chunks
from deepspeed_alst.attention.choice import KernelChoice
from deepspeed_alst.attention.exchange import Exchange, Spread
from deepspeed_alst.attention.heads import HeadSplit
from deepspeed_alst.attention.kernels import Kernel, Scores, wide
from deepspeed_alst.attention.ring import Ring
from deepspeed_alst.parallel.groups import Topology
from deepspeed_alst.parallel.indices import as_slice, zigzag_spans

_MASKED_ROWS = 256


@dataclass(frozen=True)
class Reach:
    """How far back a token sees within its document: its last `window` tokens, or its own `chunk`."""

    window: int | None = None
    chunk: int | None = None


class Request(NamedTuple):
    """One call of attention on some of this rank's tokens. Tensors are `[heads, tokens, dim]`, sinks `[heads]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    scores: Scores
    reach: Reach

    def detached(self) -> "Request":
        return self._replace(q=self.q.detach(), k=self.k.detach(), v=self.v.detach())


class ShardedSequence:
    """What all layers of one batch share: the ranks, the documents, and the block plans made from them."""

    def __init__(
        self, topology: Topology, boundaries: Sequence[int], kernels: KernelChoice, head_chunks: int | None = None
    ) -> None:
        self.topology, self.boundaries, self.kernels, self.head_chunks = topology, boundaries, kernels, head_chunks
        self.shard_length = boundaries[-1] // topology.sequence.size
        self._plans: dict[tuple[Reach, Kernel], list[list[Row]]] = {}

    def plan(self, reach: Reach, kernel: Kernel) -> list[list[Row]]:
        """The rows of each ring step."""
        if (reach, kernel) not in self._plans:
            ring = self.topology.ring
            boundaries = split_at_chunks(self.boundaries, reach.chunk) if reach.chunk else self.boundaries
            spans = [
                zigzag_spans(boundaries[-1], ring.size, (ring.rank - step) % ring.size) for step in range(ring.size)
            ]
            height = kernel.limit
            if reach.window and not kernel.varlen:  # A mask hides pairs but does not skip them.
                height = min(height, max(_MASKED_ROWS, reach.window // 4))
            steps = [plan_rows(boundaries, spans[0], keys, reach.window, height, kernel.limit) for keys in spans]
            if kernel.varlen:
                steps[0] = merge_documents(steps[0], kernel.limit)
            self._plans[reach, kernel] = steps
        return self._plans[reach, kernel]

    def attend(self, request: Request) -> Tensor:
        """Differentiable attention for the whole shard at once: `[heads, shard, value dim]`."""
        return _Attend.apply(self, request.scores, request.reach, *request[:4])


class Attention:
    """The buffers of one layer's attention, in head layout. Results overwrite the inputs that are done with."""

    def __init__(self, sequence: ShardedSequence, first: Request, seed: int) -> None:
        self._exchange = Exchange(sequence.topology.ulysses, sequence.shard_length)
        self._whole = slice(0, sequence.shard_length)
        self._split = split = HeadSplit(first.q.shape[0], first.k.shape[0], sequence.topology.ulysses.size)
        self._qkv = [
            self._exchange.empty(*pair) for pair in zip(first[:3], (split.query, split.kv, split.kv), strict=True)
        ]
        self._grad: Spread | None = None
        rank = sequence.topology.ulysses.rank
        self._mine = as_slice(split.query[rank])
        self._sinks = None if first.sinks is None else first.sinks.detach()[self._mine].to(wide(first.q.dtype))
        kernel = sequence.kernels(first.q, first.v, first.scores)
        steps = sequence.plan(first.reach, kernel)
        self._groups = [
            (
                heads,
                kv,
                Ring(sequence.topology.ring, steps, kernel, replace(first.scores, seed=hash((seed, heads.start)))),
            )
            for heads, kv in split.groups(rank, sequence.head_chunks or len(split.kv[rank]))
        ]

    @torch.no_grad()
    def put(self, tile: slice, request: Request | None = None, grad: Tensor | None = None) -> None:
        """Send a tile's queries, keys and values, the gradient of its output, or both in one exchange."""
        parts, into = (list(request[:3]), list(self._qkv)) if request else ([], [])
        if grad is not None:
            self._grad = self._grad or self._exchange.empty(grad, self._split.query)
            parts, into = [*parts, grad], [*into, self._grad]
        self._exchange.scatter_heads(tile, parts, into)

    def forward(self, tiles: Sequence[slice], backward_follows: bool) -> tuple[Iterator[Tensor], Tensor]:
        """Attend. Returns each tile's output, and the log-sum-exp that `backward` needs."""
        self._exchange.wait()
        q, k, v = (spread.data for spread in self._qkv)
        reuse = not backward_follows and q.shape[2] == v.shape[2]
        out = Spread(q if reuse else q.new_empty(*q.shape[:2], v.shape[2]), self._split.query)
        lse = q.new_empty(q.shape[:2], dtype=wide(q.dtype))
        with torch.autocast(q.device.type, enabled=False):
            for heads, kv, ring in self._groups:
                sinks = None if self._sinks is None else self._sinks[heads]
                ring.forward(q[heads], k[kv], v[kv], sinks, out.data[heads], lse[heads])
        if backward_follows:
            self._grad = out  # A tile's gradient arrives only after its output has left.
        else:
            self._qkv = []
        return (parts[0] for parts in self._exchange.gather_heads(tiles, [out])), lse

    def backward(
        self, tiles: Sequence[slice], delta: Tensor, lse: Tensor
    ) -> tuple[Iterator[list[Tensor]], Tensor | None]:
        """Each tile's gradients of q, k and v, and this rank's share of the sinks'. `delta`: see `output_dot`."""
        spread = self._exchange.empty(delta, self._split.query)
        self._exchange.scatter_heads(self._whole, [delta], [spread])
        self._exchange.wait()
        assert self._grad is not None
        grad, delta, self._grad = self._grad.data, spread.data[..., 0], None
        q, k, v = (spread.data for spread in self._qkv)
        sums: list[Tensor] = []
        with torch.autocast(q.device.type, enabled=False):
            for index, (heads, kv, ring) in enumerate(self._groups):
                sums = sums or [torch.zeros_like(part[kv], dtype=wide(part.dtype)) for part in (k, v)]
                ring.backward(grad[heads], delta[heads], q[heads], k[kv], v[kv], lse[heads], sums)
                if all(later != kv for _, later, _ in self._groups[index + 1 :]):
                    k[kv], v[kv] = sums
                    sums = []
        sinks_grad = None
        if self._sinks is not None:
            sinks_grad = lse.new_zeros(self._split.heads)
            sinks_grad[self._mine] = -((self._sinks[:, None] - lse).exp() * delta).sum(1)
        return self._exchange.gather_heads(tiles, self._qkv), sinks_grad


def output_dot(out: Tensor, grad: Tensor) -> Tensor:
    """`[heads, tokens, 1]`. Sending this saves sending the output back for backward."""
    return (out.to(wide(out.dtype)) * grad).sum(-1, keepdim=True)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sequence: ShardedSequence, scores: Scores, reach: Reach, *tensors: Any) -> Tensor:
        seed = hash((int(torch.randint(2**62, ())), sequence.topology.sequence.rank)) if scores.dropout else 0
        ctx.state = sequence, scores, reach, seed
        request, whole = Request(*tensors, scores, reach), slice(0, sequence.shard_length)  # type: ignore[call-arg]
        attention = Attention(sequence, request, seed)
        attention.put(whole, request)
        (out,), lse = attention.forward([whole], backward_follows=False)
        ctx.save_for_backward(*tensors, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sequence, scores, reach, seed = ctx.state
        q, k, v, sinks, out, lse = ctx.saved_tensors
        request, whole = Request(q, k, v, sinks, scores, reach), slice(0, sequence.shard_length)
        attention = Attention(sequence, request, seed)
        attention.put(whole, request, grad)
        (grads,), sinks_grad = attention.backward([whole], output_dot(out, grad), lse)
        return None, None, None, *grads, sinks_grad
