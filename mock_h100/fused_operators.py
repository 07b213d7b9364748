"""Plain fp32 versions of the operators that torch has for CUDA only. Their arguments follow the operators' schemas."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _for_each_query_head(part: Tensor, q: Tensor) -> Tensor:
    return part.float().repeat_interleave(q.shape[-3] // part.shape[-3], -3)


@dataclass
class _Attention:
    """Computes attention with this scale, mask and bias on `[..., heads, tokens, dim]` tensors."""

    scale: float
    visible: Tensor
    bias: Tensor | None = None

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        scores = self._scores(q, k)
        return scores.softmax(-1) @ _for_each_query_head(v, q), scores.logsumexp(-1)

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        """Returns the gradients of q, k and v. Like the real kernels, it trusts the given `out` and `lse`."""
        grad = grad.float()
        weights = (self._scores(q, k) - lse[..., None]).exp()
        delta = (grad * out).sum(-1, keepdim=True)
        dscores = weights * (grad @ _for_each_query_head(v, q).mT - delta) * self.scale
        dk, dv = (part.unflatten(-3, (k.shape[-3], -1)).sum(-3) for part in (dscores.mT @ q.float(), weights.mT @ grad))
        return dscores @ _for_each_query_head(k, q), dk, dv

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        scores = q.float() @ _for_each_query_head(k, q).mT * self.scale
        if self.bias is not None:
            scores = scores + self.bias
        return scores.masked_fill(~self.visible, -torch.inf)


def _top_left(rows: int, columns: int, causal: Any) -> Tensor:
    """Returns the mask of cuDNN and of memory-efficient attention, whose diagonal starts at the top left."""
    visible = torch.ones(rows, columns, dtype=torch.bool)
    return visible.tril() if causal else visible


def _documents(query_edges: Tensor, key_edges: Tensor, causal: bool, window: int | None) -> Tensor:
    """Returns FlashAttention's mask, which lines each document's last query up with its last key."""
    blocks = []
    for rows, columns in zip(query_edges.diff().tolist(), key_edges.diff().tolist(), strict=True):
        block = torch.ones(rows, columns, dtype=torch.bool)
        if causal:
            block.tril_(columns - rows)
        if window is not None and window >= 0:
            block.triu_(columns - rows - window)
        blocks.append(block)
    return torch.block_diag(*blocks)


def _swapped(*parts: Tensor) -> list[Tensor]:
    """Swaps heads and tokens."""
    return [part.transpose(-3, -2) for part in parts]


def _flash(q: Tensor, k: Tensor, v: Tensor, *args: Any, scale: float, **options: Any) -> Any:
    query_edges, key_edges, _, _, _, causal, *_ = args
    visible = _documents(query_edges, key_edges, causal, options.get("window_size_left"))
    out, lse = _Attention(scale, visible).forward(*_swapped(q, k, v))
    return out.transpose(-3, -2), lse


def _flash_backward(*args: Any, scale: float, **options: Any) -> Any:
    grad, q, k, v, out, lse, query_edges, key_edges, _, _, _, causal, *_ = args
    visible = _documents(query_edges, key_edges, causal, options.get("window_size_left"))
    return _swapped(*_Attention(scale, visible).backward(*_swapped(grad, q, k, v, out), lse))


def _cudnn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Any,
    with_lse: bool,
    dropout: float = 0,
    causal: bool = False,
    scale: Any = None,
) -> Any:
    attention = _Attention(scale or q.shape[3] ** -0.5, _top_left(q.shape[2], k.shape[2], causal), bias)
    out, lse = attention.forward(q, k, v)
    return out, lse[..., None]


def _cudnn_backward(*args: Any, scale: float | None = None) -> Any:
    grad, q, k, v, out, lse, _, _, bias, _, _, rows, columns, _, causal = args
    attention = _Attention(scale or q.shape[3] ** -0.5, _top_left(rows, columns, causal), bias)
    return attention.backward(grad, q, k, v, out, lse[..., 0])


def _efficient(*args: Any, scale: float) -> Any:
    q, k, v, bias, _, _, _, _, _, causal, *_ = args
    attention = _Attention(scale, _top_left(q.shape[1], k.shape[1], causal), bias)
    out, lse = attention.forward(*_swapped(q, k, v))
    return out.transpose(-3, -2), torch.nn.functional.pad(lse, (0, -lse.shape[-1] % 32))


def _efficient_backward(*args: Any, scale: float) -> Any:
    grad, q, k, v, bias, out, _, _, rows, columns, lse, _, _, _, causal, *_ = args
    attention = _Attention(scale, _top_left(rows, columns, causal), bias)
    return _swapped(*attention.backward(*_swapped(grad, q, k, v, out), lse[..., :rows]))


def _rms_norm(inputs: Tensor, shape: Any, weight: Tensor, eps: float) -> Any:
    inverse = (inputs.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return inputs * inverse * weight.float(), inverse


def _rms_norm_backward(grad: Tensor, inputs: Tensor, shape: Any, inverse: Tensor, weight: Tensor, wanted: Any) -> Any:
    normed = inputs * inverse
    scaled = grad.float() * weight
    inputs_grad = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * inverse
    return inputs_grad, (grad * normed).reshape(-1, *shape).sum(0)


def _histogram(values: Tensor, *args: Any) -> Tensor:
    return torch.histc(values.float(), *args).to(values.dtype)  # The CPU's version takes no integers.


def _bmm(left: Tensor, right: Tensor, out_dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    dtype = out_dtype or left.dtype  # The CPU's version cannot widen its result.
    return torch.bmm(left.to(dtype), right.to(dtype), **options)


ON_CPU: dict[Any, Callable[..., Any]] = {
    aten._flash_attention_forward: _flash,
    aten._flash_attention_backward: _flash_backward,
    aten._scaled_dot_product_cudnn_attention: _cudnn,
    aten._scaled_dot_product_cudnn_attention_backward: _cudnn_backward,
    aten._efficient_attention_forward: _efficient,
    aten._efficient_attention_backward: _efficient_backward,
    aten._fused_rms_norm: _rms_norm,
    aten._fused_rms_norm_backward: _rms_norm_backward,
    aten.bmm: _bmm,
    aten.histc: _histogram,
}
