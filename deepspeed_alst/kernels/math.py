"""Attention as plain matrix products in fp32. It runs anywhere, and every other kernel is tried against it."""

import torch
from einops import rearrange
from torch import Tensor

from deepspeed_alst.devices import accumulation_dtype
from deepspeed_alst.kernels.base import Block, Gradients, Kernel, SoftmaxOptions, score_bias


class MathKernel(Kernel):
    name = "math"
    limit = 512
    takes_softcap = takes_dropout = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, softmax: SoftmaxOptions) -> tuple[Tensor, Tensor]:
        q, k, v = _grouped(k.shape[0], q, k, v)
        logits = _logits(q, k, softmax).add_(score_bias(block, q))
        lse = logits.logsumexp(-1, keepdim=True)
        weights = logits.sub_(lse).exp_()
        if softmax.dropout:
            weights *= _kept(weights, block, softmax)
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
        grad, q, k, v, out, lse = _grouped(k.shape[0], grad, q, k, v, out, lse[..., None])
        logits = _logits(q, k, softmax)
        weights = (logits + score_bias(block, q)).sub_(lse).exp_()
        kept = _kept(weights, block, softmax) if softmax.dropout else 1.0
        dv = (weights * kept).mT @ grad
        dlogits = (grad @ v.mT).mul_(kept).sub_((grad * out).sum(-1, keepdim=True)).mul_(weights).mul_(softmax.scale)
        if softmax.softcap:
            dlogits *= 1 - (logits / softmax.softcap).square_()
        return (dlogits @ k).flatten(0, 1), (dlogits.mT @ q).sum(1), dv.sum(1)


class GpuMathKernel(MathKernel):
    limit = 2048  # Smaller blocks would leave a GPU waiting for launches.


def _grouped(kv_heads: int, *parts: Tensor) -> list[Tensor]:
    return [rearrange(part.to(accumulation_dtype(part.dtype)), "(kv g) n d -> kv g n d", kv=kv_heads) for part in parts]


def _logits(q: Tensor, k: Tensor, softmax: SoftmaxOptions) -> Tensor:
    logits = (q @ k.mT).mul_(softmax.scale)
    return logits.div_(softmax.softcap).tanh_().mul_(softmax.softcap) if softmax.softcap else logits


def _kept(weights: Tensor, block: Block, softmax: SoftmaxOptions) -> Tensor:
    generator = torch.Generator(weights.device).manual_seed(softmax.seed_of(block))
    return weights.new_empty(weights.shape).bernoulli_(1 - softmax.dropout, generator=generator) / (1 - softmax.dropout)
