"""Wraps torch's memory-efficient attention (mem_eff_attention/kernel_forward.h), for fp32, wide heads and dropout.

That kernel has no grouped-query attention. So each KV head becomes one entry of a batch, and is broadcast over its
query heads.
"""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from deepspeed_alst.devices import accumulation_dtype, seeded
from deepspeed_alst.kernels.base import HALF, Block, Gradients, Kernel, SoftmaxOptions, padded, round_up, score_bias
from deepspeed_alst.upstream.torch import efficient_attention, efficient_attention_backward

_ALIGNMENT = 8  # Head widths and the rows of a mask must be multiples of this.
_LSE_ALIGNMENT = 32
# These are values of the operators' `custom_mask_type`.
_NO_MASK = 0
_CAUSAL = 1


class EfficientKernel(Kernel):
    name = "efficient"
    limit = 4096  # The kernel indexes a call's dropout mask in 32 bits. At this size that is enough for 128 heads.
    capabilities = range(5, 13)
    dtypes = (torch.float32, *HALF)
    takes_dropout = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, softmax: SoftmaxOptions) -> tuple[Tensor, Tensor]:
        bias, mask_type = _mask(block, q, k)
        query, key, value = _operands(q, k, v)
        # Just after seeding, the kernel draws its dropout mask at offset 0, which is the offset that backward passes.
        with seeded(q.device, softmax.seed_of(block)) if softmax.dropout else nullcontext():
            out, lse, *_ = efficient_attention(
                query=query,
                key=key,
                value=value,
                bias=bias,
                cu_seqlens_q=None,
                cu_seqlens_k=None,
                max_seqlen_q=None,
                max_seqlen_k=None,
                dropout_p=softmax.dropout,
                custom_mask_type=mask_type,
                compute_log_sumexp=True,
                scale=softmax.scale,
            )
        return _unbatched(out, like=v), lse.flatten(0, 1)[:, : q.shape[1]]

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
        bias, mask_type = _mask(block, q, k)
        rows, columns = block.shape
        kv_heads = len(k)
        # The kernel assumes that these two have the strides of its own output.
        grad = _batched(grad, kv_heads).contiguous()
        out = _batched(out, kv_heads).contiguous()
        lse = F.pad(lse, (0, round_up(rows, _LSE_ALIGNMENT) - rows), value=torch.inf).contiguous()
        query, key, value = _operands(q, k, v)
        dq, dk, dv, _ = efficient_attention_backward(
            grad_out_=grad,
            query=query,
            key=key,
            value=value,
            bias=bias,
            out=out,
            cu_seqlens_q=None,
            cu_seqlens_k=None,
            max_seqlen_q=rows,
            max_seqlen_k=columns,
            logsumexp=lse.unflatten(0, (kv_heads, -1)),
            dropout_p=softmax.dropout,
            philox_seed=torch.tensor(softmax.seed_of(block), device="cpu"),
            philox_offset=torch.tensor(0, device="cpu"),
            custom_mask_type=mask_type,
            bias_requires_grad=False,
            scale=softmax.scale,
        )
        del query, key, value  # They may be padded copies.
        dk, dv = (part.sum(2, dtype=accumulation_dtype(part.dtype)) for part in (dk, dv))
        return _unbatched(dq, like=q), dk[..., : k.shape[2]], dv[..., : v.shape[2]]


def _batched(part: Tensor, kv_heads: int) -> Tensor:
    """Turns `[heads, tokens, dim]` into `[KV heads, tokens, heads of a KV head, aligned dim]`."""
    aligned = padded(part, part.shape[1], round_up(part.shape[2], _ALIGNMENT))
    return rearrange(aligned, "(kv g) n d -> kv n g d", kv=kv_heads)


def _unbatched(part: Tensor, like: Tensor) -> Tensor:
    """Undoes `_batched`. The result has the head width of `like`."""
    return rearrange(part[..., : like.shape[2]], "kv n g d -> (kv g) n d")


def _operands(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Returns the batched q, k and v, with each KV head broadcast over its query heads."""
    kv_heads = len(k)
    return [_batched(part, kv_heads).expand(-1, -1, len(q) // kv_heads, -1) for part in (q, k, v)]


def _mask(block: Block, q: Tensor, k: Tensor) -> tuple[Tensor | None, int]:
    """Returns the operator's bias and mask type. A window is a bias, as the kernel's own needs a causal block."""
    if block.left is None:
        mask_type = _CAUSAL if block.causal else _NO_MASK
        return None, mask_type
    rows, columns = block.shape
    bias = score_bias(block, q, shape=(rows, round_up(columns, _ALIGNMENT)))[:, :columns]
    return bias.expand(len(k), len(q) // len(k), rows, columns), _NO_MASK
