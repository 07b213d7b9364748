"""Computes attention over picked keys as one differentiable call, a chunk of queries at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepspeed_alst.devices import accumulation_dtype, autocast
from deepspeed_alst.sparse import torch_kernel
from deepspeed_alst.sparse.keys import Keys
from deepspeed_alst.sparse.torch_kernel import Options
from deepspeed_alst.tiling.tiles import cut

PICKS_AT_ONCE_ON_GPU = 1 << 25
PICKS_AT_ONCE_ON_CPU = 1 << 18


class Picks(NamedTuple):
    """`Picks` say in a short form which keys each query reads.

    `expand(*tensors)` gives the rows of the table, `[queries, 1 or KV heads, keys]`, with -1 for none. It is called on
    chunks of the `tensors`, which have an entry for each query, and returns up to `most` rows for each.
    """

    tensors: Sequence[Tensor]
    expand: Callable[..., Tensor]
    most: int


def sparse_attention(q: Tensor, keys: Keys, picks: Picks, sinks: Tensor | None, options: Options) -> Tensor:
    """Returns attention's output, `[queries, heads, value dim]`, for `q` of `[queries, heads, key dim]`.

    It equals softmax attention under a mask that shows each query only its picked keys. A query without any gets zeros.
    """
    return _SparseAttention.apply(q.contiguous(), keys.anchor, sinks, keys, picks, options)


class _SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, anchor: Tensor, sinks: Tensor | None, keys: Keys, picks: Picks, options: Options
    ) -> Tensor:
        table = keys.table.flatten(0, -3)
        out = q.new_empty(*q.shape[:2], options.value_dim)
        lse = q.new_empty(q.shape[:2], dtype=accumulation_dtype(q.dtype))
        if sinks is not None:
            sinks = sinks.to(lse.dtype)
        with autocast(q.device, None):
            for chunk, rows in _chunks(picks, q):
                kernel_for(q).forward(q[chunk], table, rows, sinks, options, out[chunk], lse[chunk])
        ctx.save_for_backward(q, table, sinks, out, lse, *picks.tensors)
        ctx.picks = picks._replace(tensors=())
        ctx.options = options
        ctx.key_gradients = keys.gradients
        ctx.has_one_reader = keys.has_one_reader
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, table, sinks, out, lse, *tensors = ctx.saved_tensors
        grad = grad.contiguous()
        table_grad = ctx.key_gradients.sums.flatten(0, -3)
        q_grad, delta = torch.empty_like(q), torch.empty_like(lse)
        with autocast(q.device, None):
            for chunk, rows in _chunks(ctx.picks._replace(tensors=tensors), q):
                inputs = q[chunk], table, rows, out[chunk], lse[chunk], grad[chunk]
                kernel_for(q).backward(*inputs, ctx.options, q_grad[chunk], table_grad, delta[chunk])
        sinks_grad = None
        if sinks is not None:
            sinks_grad = -((sinks - lse).exp() * delta).sum(0)
        del table_grad
        anchor_grad = ctx.key_gradients.take() if ctx.has_one_reader else grad.new_zeros(())
        return q_grad, anchor_grad, sinks_grad, None, None, None


def _chunks(picks: Picks, q: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields chunks of the queries, each with the rows that it reads."""
    at_once = PICKS_AT_ONCE_ON_CPU if q.is_cpu else PICKS_AT_ONCE_ON_GPU
    for chunk in cut(len(q), max(at_once // picks.most, 1)):
        yield chunk, picks.expand(*(tensor[chunk] for tensor in picks.tensors))


def kernel_for(q: Tensor) -> Any:
    """Returns the module whose `forward` and `backward` run on the device of `q`."""
    if not q.is_cuda:
        return torch_kernel
    from deepspeed_alst.sparse import triton_kernel  # Only a CUDA build of torch brings Triton.

    return triton_kernel
