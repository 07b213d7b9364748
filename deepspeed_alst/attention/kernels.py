"""One primitive under all attention: a block's output with its log-sum-exp, and the matching backward.

Tensors are `[heads, tokens, dim]` and the log-sum-exp `[heads, tokens]`. Backward takes the output and log-sum-exp of
the *whole* row of blocks, which makes the blocks' gradients add up.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from deepspeed_alst.attention.blocks import Block

Gradients = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Scores:
    """How dot products become attention weights."""

    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    seed: int = 0


class Kernel(ABC):
    """`limit` bounds a block's side, and with it every temporary tensor."""

    limit: int
    varlen = False  # takes several documents in a block, and applies a window without a mask

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, block: Block, scores: Scores
    ) -> Gradients: ...


class MathKernel(Kernel):
    """Plain matrix products in fp32. It runs anywhere and takes soft caps and dropout."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores) -> tuple[Tensor, Tensor]:
        bias = score_bias(q, k, block, wide(q.dtype))
        q, k, v = _grouped(k.shape[0], q, k, v)
        logits = self._logits(q, k, scores).add_(bias)
        lse = logits.logsumexp(-1, keepdim=True)
        weights = logits.sub_(lse).exp_()
        if scores.dropout:
            weights *= self._kept(weights, block, scores)
        return (weights @ v).flatten(0, 1), lse.flatten(0, 1)[..., 0]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, block: Block, scores: Scores
    ) -> Gradients:
        bias = score_bias(q, k, block, wide(q.dtype))
        grad, q, k, v, out, lse = _grouped(k.shape[0], grad, q, k, v, out, lse[..., None])
        logits = self._logits(q, k, scores)
        weights = (logits + bias).sub_(lse).exp_()
        kept = self._kept(weights, block, scores) if scores.dropout else 1.0
        dv = (weights * kept).mT @ grad
        dlogits = (grad @ v.mT).mul_(kept).sub_((grad * out).sum(-1, keepdim=True)).mul_(weights).mul_(scores.scale)
        if scores.softcap:
            dlogits *= 1 - (logits / scores.softcap).square_()
        return (dlogits @ k).flatten(0, 1), (dlogits.mT @ q).sum(1), dv.sum(1)

    @staticmethod
    def _logits(q: Tensor, k: Tensor, scores: Scores) -> Tensor:
        logits = (q @ k.mT).mul_(scores.scale)
        return logits.div_(scores.softcap).tanh_().mul_(scores.softcap) if scores.softcap else logits

    @staticmethod
    def _kept(weights: Tensor, block: Block, scores: Scores) -> Tensor:
        seed = hash((scores.seed, block.queries.start, block.keys.start)) % 2**63
        generator = torch.Generator(weights.device).manual_seed(seed)
        return torch.empty_like(weights).bernoulli_(1 - scores.dropout, generator=generator).div_(1 - scores.dropout)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums of `dtype` are kept in."""
    return torch.promote_types(dtype, torch.float32)


def same_width(*parts: Tensor, multiple: int = 1) -> list[Tensor]:
    """Fused kernels want one head width. Zeros added to it change no dot product."""
    width = -(-max(part.shape[-1] for part in parts) // multiple) * multiple
    return [part if part.shape[-1] == width else F.pad(part, (0, width - part.shape[-1])) for part in parts]


def _grouped(kv_heads: int, *parts: Tensor) -> list[Tensor]:
    return [rearrange(part.to(wide(part.dtype)), "(kv g) n d -> kv g n d", kv=kv_heads) for part in parts]


def score_bias(q: Tensor, k: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    """`[queries, keys]`: minus infinity where a key is hidden."""
    rows, columns = q.shape[1], k.shape[1]
    visible = torch.ones(rows, columns, dtype=torch.bool, device=q.device)
    if block.causal:
        visible.tril_(columns - rows)
    if block.left is not None:
        visible.triu_(columns - rows - block.left)
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
