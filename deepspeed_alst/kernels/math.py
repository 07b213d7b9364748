"""Computes attention as plain GEMMs in fp32 or wider.

It runs anywhere, and it is the reference in other kernels' trials.
"""

import torch
from einops import rearrange
from torch import Tensor

from deepspeed_alst.devices import accumulation_dtype
from deepspeed_alst.kernels.base import Block, Gradients, Kernel, SoftmaxOptions, score_bias


class MathKernel(Kernel):
    name = "math"
    limit = 512
    takes_softcap = True
    takes_dropout = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, softmax: SoftmaxOptions) -> tuple[Tensor, Tensor]:
        q, k, v = _grouped(len(k), q, k, v)
        scores = _scores(q, k, softmax).add_(score_bias(block, q))
        lse = scores.logsumexp(-1, keepdim=True)
        weights = scores.sub_(lse).exp_()
        if softmax.dropout:
            weights *= _dropout_factors(weights, block, softmax)
        return (weights @ v).flatten(0, 1), lse.flatten(0, 1)[..., 0]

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
        grad, q, k, v, out, lse = _grouped(len(k), grad, q, k, v, out, lse[..., None])
        scores = _scores(q, k, softmax)
        weights = (scores + score_bias(block, q)).sub_(lse).exp_()
        dropout_factors = _dropout_factors(weights, block, softmax) if softmax.dropout else 1.0
        dv = (weights * dropout_factors).mT @ grad
        dweights = (grad @ v.mT).mul_(dropout_factors)
        delta = (grad * out).sum(-1, keepdim=True)
        dscores = dweights.sub_(delta).mul_(weights).mul_(softmax.scale)
        if softmax.softcap:
            dscores *= 1 - (scores / softmax.softcap).square_()  # This is the derivative of tanh.
        return (dscores @ k).flatten(0, 1), (dscores.mT @ q).sum(1), dv.sum(1)


class GpuMathKernel(MathKernel):
    limit = 2048  # Smaller blocks would leave a GPU waiting for launches.


def _grouped(kv_heads: int, *parts: Tensor) -> list[Tensor]:
    """Returns each tensor as `[KV heads, heads of a KV head, tokens, dim]`, in fp32 or wider."""
    return [rearrange(part.to(accumulation_dtype(part.dtype)), "(kv g) n d -> kv g n d", kv=kv_heads) for part in parts]


def _scores(q: Tensor, k: Tensor, softmax: SoftmaxOptions) -> Tensor:
    scores = (q @ k.mT).mul_(softmax.scale)
    if softmax.softcap:
        scores.div_(softmax.softcap).tanh_().mul_(softmax.softcap)
    return scores


def _dropout_factors(weights: Tensor, block: Block, softmax: SoftmaxOptions) -> Tensor:
    """Returns 0 for each dropped weight and `1 / (1 - dropout)` for each kept one, alike in every call on the block."""
    generator = torch.Generator(weights.device).manual_seed(softmax.seed_of(block))
    kept_share = 1 - softmax.dropout
    return weights.new_empty(weights.shape).bernoulli_(kept_share, generator=generator) / kept_share
