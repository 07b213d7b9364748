"""Attends to picked keys in plain torch, by copying them out for a few queries at a time. This is the path for CPUs.

`triton_kernel.py` has the same two functions. Their arguments are all contiguous:

- `q`, `out` and their gradients are `[queries, heads, dim]`, and `lse` and `delta` are `[queries, heads]`.
- `table` is `[keys, KV heads, row]`. A row begins with the key, and `Options` says where it has the value.
- `rows` is `[queries, 1 or KV heads, picks]`, and holds indices into the table, or -1.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from deepspeed_alst.tiling.tiles import cut

COPIED_BYTES = 1 << 20  # The copied keys stay in a core's cache between the products that read them.


class Options(NamedTuple):
    """`Options` hold the softmax's scale and the value's columns, which a latent shares with the key."""

    scale: float
    value_start: int
    value_dim: int


class _Picked(NamedTuple):
    """Holds the picked keys of some queries. The first dimension of its tensors runs over queries and KV heads."""

    queries: slice
    flat_index: Tensor  # into the table's rows of all heads
    q: Tensor
    k: Tensor
    v: Tensor
    scores: Tensor


def forward(
    q: Tensor, table: Tensor, rows: Tensor, sinks: Tensor | None, options: Options, out: Tensor, lse: Tensor
) -> None:
    """Writes attention's output and its log-sum-exp."""
    for picked in _pick(q, table, rows, options, lse.dtype):
        scores = picked.scores
        # A finite floor keeps a query without keys from giving NaN.
        largest = scores.amax(2, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
        weights = scores.sub_(largest).exp_()
        total = (weights.sum(2, keepdim=True).clamp_(min=1).log_() + largest).view(-1, q.shape[1])
        if sinks is not None:
            total = torch.logaddexp(total, sinks)
        lse[picked.queries] = total
        result = (weights @ picked.v).mul_((largest - total.view_as(largest)).exp_())
        out[picked.queries] = result.view(-1, *out.shape[1:])


def backward(
    q: Tensor,
    table: Tensor,
    rows: Tensor,
    out: Tensor,
    lse: Tensor,
    grad: Tensor,
    options: Options,
    q_grad: Tensor,
    table_grad: Tensor,
    delta: Tensor,
) -> None:
    """Writes `q_grad` and `delta`, which is `(out * grad).sum(-1)`, and adds to `table_grad`."""
    key_dim, row_dim = q.shape[2], table.shape[2]
    for picked in _pick(q, table, rows, options, lse.dtype):
        queries, groups = picked.queries, picked.q.shape[:2]
        out_grad = grad[queries].to(lse.dtype)
        delta[queries] = (out_grad * out[queries]).sum(2)
        out_grad = out_grad.view(*groups, -1)
        weights = picked.scores.sub_(lse[queries].view(*groups, 1)).exp_()
        score_grads = (out_grad @ picked.v.mT).sub_(delta[queries].view(*groups, 1)).mul_(weights).mul_(options.scale)
        q_grad[queries] = (score_grads @ picked.k).view(-1, *q.shape[1:])

        # One product gives the gradient of whole rows, whether keys and values share their columns or not.
        factors = out_grad.new_zeros(len(out_grad), 2, groups[1], row_dim)
        factors[:, 0, :, :key_dim] = picked.q
        factors[:, 1, :, options.value_start : options.value_start + options.value_dim] = out_grad
        row_grads = torch.cat([score_grads, weights], 1).mT @ factors.flatten(1, 2)
        table_grad.view(-1, row_dim).index_add_(0, picked.flat_index, row_grads.view(-1, row_dim))


def last_picks(rows: Tensor) -> Tensor:
    """Returns for each query and head of `rows` how many of its picks must be read to have all that are not -1."""
    numbers = torch.arange(1, rows.shape[2] + 1, dtype=rows.dtype, device=rows.device)
    return numbers.where(rows >= 0, 0).amax(2)


def _pick(q: Tensor, table: Tensor, rows: Tensor, options: Options, dtype: torch.dtype) -> Iterator[_Picked]:
    kv_heads, row_dim = table.shape[1:]
    counts = last_picks(rows).amax(1).clamp_(min=1).tolist()
    heads = torch.arange(kv_heads, device=rows.device)[:, None]
    index = rows.clamp(min=0) * kv_heads + heads
    bias = torch.zeros(rows.shape, dtype=dtype, device=rows.device).masked_fill_(rows < 0, -torch.inf)
    bias = bias.expand(index.shape)
    query_bytes = kv_heads * max(counts) * row_dim * dtype.itemsize
    for queries in cut(len(q), max(COPIED_BYTES // query_bytes, 1)):
        count = max(counts[queries])
        flat_index = index[queries, :, :count].flatten()
        copied = table.view(-1, row_dim).index_select(0, flat_index).view(-1, count, row_dim).to(dtype)
        grouped_q = q[queries].view(len(copied), -1, q.shape[2]).to(dtype)
        k = copied[..., : q.shape[2]]
        v = copied[..., options.value_start : options.value_start + options.value_dim]
        scores = torch.baddbmm(bias[queries, :, :count].reshape(-1, 1, count), grouped_q, k.mT, alpha=options.scale)
        yield _Picked(queries, flat_index, grouped_q, k, v, scores)
