"""Computes attention on a CPU: torch's fused forward pass, and a backward pass made of cache-sized GEMMs.

Torch's fused backward is slower. It makes more passes over the softmax, and it computes masked scores up to 512 keys
past the diagonal.
"""

import math

import torch
from einops import rearrange
from torch import Tensor

from deepspeed_alst.devices import accumulation_dtype
from deepspeed_alst.kernels.base import Block, Capability, Gradients, Kernel, SoftmaxOptions, same_width, score_bias
from deepspeed_alst.parallel.indices import as_slice, pieces
from deepspeed_alst.upstream.torch import cpu_attention

# Backward works on tiles of scores of this size. A row is one query head of one token.
_TILE_ROWS = 1024
_TILE_KEYS = 256
_LOG2_E = math.log2(math.e)  # Scores are scaled by this, because exp2 takes half the time of exp.


class CpuKernel(Kernel):
    name = "cpu"
    limit = 2048

    def device_refusal(self, capability: Capability) -> str | None:
        return None if capability is None else "it runs only on a CPU"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, softmax: SoftmaxOptions) -> tuple[Tensor, Tensor]:
        mask = None if block.left is None else score_bias(block, q)
        operands = [part.contiguous()[None] for part in same_width(q, k, v)]
        out, lse = cpu_attention(
            *operands, dropout_p=0.0, is_causal=block.causal and mask is None, attn_mask=mask, scale=softmax.scale
        )
        return out[0, ..., : v.shape[2]], lse[0]

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        block: Block,
        softmax: SoftmaxOptions,
    ) -> Gradients:
        """Computes `weights = exp(scores - lse)` and `dscores = weights * (grad @ v.T - delta)` tile by tile.

        Here `delta = (grad * out).sum(-1)`. The GEMMs do both subtractions: `-lse` is appended to the queries and
        `-delta` to `grad` as one more column, and a column of ones to the keys and the values.
        """
        grad, q, k, v = (part.to(accumulation_dtype(part.dtype)) for part in (grad, q, k.contiguous(), v.contiguous()))
        kv_heads = len(k)
        q_lse = _with_negated_column(q * (softmax.scale * _LOG2_E), lse * _LOG2_E, kv_heads)
        grad_delta = _with_negated_column(grad, (grad * out).sum(2), kv_heads)
        dq = torch.zeros_like(q_lse[..., :-1])
        dk = torch.empty_like(k)
        dv = torch.empty_like(v)
        for head in range(kv_heads):
            _backward_of_head(q_lse[head], grad_delta[head], k[head], v[head], block, (dq[head], dk[head], dv[head]))
        return rearrange(dq.mul_(softmax.scale), "kv n g d -> (kv g) n d"), dk.div_(_LOG2_E), dv


def _with_negated_column(part: Tensor, column: Tensor, kv_heads: int) -> Tensor:
    """Appends `-column` to `[heads, tokens, dim]`, and returns `[KV heads, tokens, heads of a KV head, dim + 1]`.

    In that layout, a run of tokens is a run of a GEMM's rows.
    """
    widened = torch.cat([part, -column[..., None]], 2)
    return rearrange(widened, "(kv g) n d -> kv n g d", kv=kv_heads).contiguous()


def _transposed_with_ones(part: Tensor) -> Tensor:
    """Turns `[keys, dim]` into `[dim + 1, keys]`, whose last row is ones."""
    return torch.cat([part.T, part.new_ones(1, len(part))])


def _backward_of_head(q_lse: Tensor, grad_delta: Tensor, k: Tensor, v: Tensor, block: Block, into: Gradients) -> None:
    """Writes the gradients of one KV head. `q_lse` and `grad_delta` are `[tokens, query heads, dim + 1]`."""
    dq, dk, dv = into
    query_count, heads, _ = q_lse.shape
    key_offset = len(k) - query_count  # Query i lines up with key i + key_offset.
    tile_tokens = max(_TILE_ROWS // heads, 1)
    scratch = k.new_empty(2, min(tile_tokens, query_count) * heads * min(_TILE_KEYS, len(k)))
    for keys in pieces(range(len(k)), _TILE_KEYS):
        key_slice = as_slice(keys)
        k_ones = _transposed_with_ones(k[key_slice])
        v_ones = _transposed_with_ones(v[key_slice])
        dk_sum = torch.zeros_like(k_ones[:-1])
        dv_sum = torch.zeros_like(v_ones[:-1])
        for tokens in pieces(_queries_that_see(keys, block, query_count, key_offset), tile_tokens):
            queries, grads, dq_rows = (part[as_slice(tokens)].flatten(0, 1) for part in (q_lse, grad_delta, dq))
            weights, dscores = scratch[:, : len(queries) * len(keys)].view(2, len(queries), len(keys))
            torch.mm(queries, k_ones, out=weights).exp2_()
            _zero_hidden_weights(weights, len(tokens), block, diagonal=tokens.start + key_offset - keys.start)
            torch.mm(grads, v_ones, out=dscores).mul_(weights)
            dv_sum.addmm_(grads[:, :-1].T, weights)
            dk_sum.addmm_(queries[:, :-1].T, dscores)
            dq_rows.addmm_(dscores, k[key_slice])
        dk[key_slice] = dk_sum.T
        dv[key_slice] = dv_sum.T


def _queries_that_see(keys: range, block: Block, query_count: int, key_offset: int) -> range:
    start = max(keys.start - key_offset, 0) if block.causal else 0
    stop = query_count if block.left is None else min(keys.stop - key_offset + block.left, query_count)
    return range(start, stop)


def _zero_hidden_weights(weights: Tensor, tokens: int, block: Block, diagonal: int) -> None:
    """Masks a `[tokens * heads, keys]` tile in place. The tile's first token lines up with its key `diagonal`."""
    keys = weights.shape[1]
    if block.causal and diagonal < keys - 1:
        weights.view(tokens, -1, keys).transpose(0, 1).tril_(diagonal)
    if block.left is not None and diagonal - block.left > 1 - tokens:
        weights.view(tokens, -1, keys).transpose(0, 1).triu_(diagonal - block.left)
