"""What is computed from a tile's logits, in the logits' own memory."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.devices import accumulation_dtype
from deepspeed_alst.tiling.tiles import cut
from deepspeed_alst.upstream.torch import backward_reads

STATISTICS = ("entropy", "is_top1", "mean_logits", "log_sum_sq_probs")  # Only the first has a gradient.
LOG_ZERO = -1e4  # A probability of zero then adds 0 to a sum of `p * log(p)`, not NaN.


@dataclass(frozen=True)
class Logprobs:
    """`[tokens, 1 + len(statistics)]`: the target's log-probability, then those of `STATISTICS` that are named."""

    temperature: float = 1.0
    statistics: tuple[str, ...] = ()

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        return _TargetLogprob.apply(tempered(logits, self.temperature), targets, self.statistics)


def tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits.to(accumulation_dtype(logits.dtype)) / temperature


def log_softmax_(logits: Tensor) -> Tensor:
    """In fp32 or wider, and over the logits where nothing else needs them."""
    if logits.dtype == accumulation_dtype(logits.dtype) and not backward_reads(logits):
        return torch.log_softmax(logits, -1, out=logits.detach())
    return logits.log_softmax(-1, dtype=accumulation_dtype(logits.dtype))


def row_groups(logits: Tensor) -> list[slice]:
    """For work that makes temporary tensors: they then stay in a CPU's cache, and small beside the tile on a GPU."""
    return cut(len(logits), max((1 << 18) // logits.shape[1] if logits.is_cpu else -(-len(logits) // 4), 1))


class _TargetLogprob(torch.autograd.Function):
    """Logits become log-probabilities and then their gradient in place, so backward can run only once."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, statistics: tuple[str, ...]) -> Tensor:
        result = logits.new_empty(len(logits), 1 + len(statistics), dtype=accumulation_dtype(logits.dtype))
        columns = dict(zip(("target", *statistics), result.unbind(1), strict=True))
        if "mean_logits" in columns:
            columns["mean_logits"][:] = logits.mean(1, dtype=result.dtype)
        logprobs = log_softmax_(logits)
        columns["target"][:] = logprobs.gather(1, targets[:, None])[:, 0]
        if "is_top1" in columns:
            columns["is_top1"][:] = logprobs.argmax(1) == targets
        for rows in row_groups(logprobs) if {"entropy", "log_sum_sq_probs"} & {*statistics} else ():
            probs = logprobs[rows].clamp_(min=LOG_ZERO).exp()
            if "log_sum_sq_probs" in columns:
                columns["log_sum_sq_probs"][rows] = probs.square().sum(1).log()
            if "entropy" in columns:
                columns["entropy"][rows] = -probs.mul_(logprobs[rows]).sum(1)
        ctx.save_for_backward(logprobs, targets, result)
        ctx.entropy = 1 + statistics.index("entropy") if "entropy" in statistics else None
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logprobs, targets, result = ctx.saved_tensors
        for rows in [slice(None)] if ctx.entropy is None else row_groups(logprobs):
            factor = -grad[rows, :1]
            if ctx.entropy is not None:
                entropy, its_grad = result[rows, ctx.entropy, None], grad[rows, ctx.entropy, None]
                factor = (logprobs[rows] + entropy).mul_(-its_grad).add_(factor)
            logprobs[rows].exp_().mul_(factor)
        return logprobs.scatter_add_(1, targets[:, None], grad[:, :1]), None, None
