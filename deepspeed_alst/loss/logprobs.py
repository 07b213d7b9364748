"""Computes log-probabilities and statistics from a tile's logits, in place where that is safe."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deepspeed_alst.devices import accumulation_dtype
from deepspeed_alst.tiling.tiles import cut
from deepspeed_alst.upstream.torch import backward_reads

STATISTICS = ("entropy", "is_top1", "mean_logits", "log_sum_sq_probs")  # Only the entropy has a gradient.
LOG_ZERO = -1e4  # This stands in for log(0), so that a probability of zero adds 0 to a sum of `p * log(p)`, not NaN.
_CPU_GROUP_ENTRIES = 1 << 18
_GPU_GROUPS = 4


@dataclass(frozen=True)
class Logprobs:
    """Maps a tile's `[tokens, vocabulary]` logits and `[tokens]` targets to `[tokens, 1 + len(statistics)]`.

    The first column is the target's log-probability. The others are the named `statistics`, out of `STATISTICS`.
    """

    temperature: float = 1.0
    statistics: tuple[str, ...] = ()

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        return _TargetLogprob.apply(tempered(logits, self.temperature), targets, self.statistics)


@dataclass(frozen=True)
class LogprobsInSupport:
    """Equals `of_vocabulary`, except that the target's probability is normalized over the tokens of its `support`.

    `support` is `[tokens, candidates]`, padded with -1. It holds what a sampler with top-k or top-p could have drawn.
    """

    of_vocabulary: Logprobs

    def __call__(self, logits: Tensor, targets: Tensor, support: Tensor) -> Tensor:
        ids = torch.cat([targets[:, None], support], 1)
        scores = logits.gather(1, ids.clamp(min=0)).to(accumulation_dtype(logits.dtype))
        scores = tempered(scores, self.of_vocabulary.temperature)
        is_rival = (support >= 0) & (support != targets[:, None])
        margins = (scores[:, 1:] - scores[:, :1]).where(is_rival, LOG_ZERO)
        logprobs = -F.softplus(margins.logsumexp(1, keepdim=True))
        statistics = self.of_vocabulary(logits.clone(), targets)[:, 1:]  # It overwrites its logits.
        return torch.cat([logprobs, statistics], 1)


def tempered(logits: Tensor, temperature: float) -> Tensor:
    """Returns `logits / temperature`, divided in fp32 or wider."""
    if temperature == 1:
        return logits
    return logits.to(accumulation_dtype(logits.dtype)) / temperature


def log_softmax_(logits: Tensor) -> Tensor:
    """Returns the log-softmax in fp32 or wider. It overwrites logits of that dtype, unless backward needs them."""
    if logits.dtype == accumulation_dtype(logits.dtype) and not backward_reads(logits):
        return torch.log_softmax(logits, -1, out=logits.detach())
    return logits.log_softmax(-1, dtype=accumulation_dtype(logits.dtype))


def row_groups(logits: Tensor) -> list[slice]:
    """Cuts a tile's rows into groups, for work that makes temporary tensors.

    A group's temporary tensors fit a CPU's cache. On a GPU they are small beside the tile.
    """
    tokens, vocabulary = logits.shape
    if logits.is_cpu:
        group_size = _CPU_GROUP_ENTRIES // vocabulary
    else:
        group_size = math.ceil(tokens / _GPU_GROUPS)
    return cut(tokens, max(group_size, 1))


class _TargetLogprob(torch.autograd.Function):
    """Overwrites the logits with log-probabilities, and those with the gradient. So backward can run only once."""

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
        if "entropy" in columns or "log_sum_sq_probs" in columns:
            _write_sums_over_vocabulary(logprobs, columns)
        ctx.save_for_backward(logprobs, targets, result)
        ctx.entropy_column = 1 + statistics.index("entropy") if "entropy" in statistics else None
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        """Uses `d log p[target] = one_hot(target) - p` and `d entropy = -p * (log p + entropy)`."""
        logprobs, targets, result = ctx.saved_tensors
        target_grad = grad[:, :1]
        if ctx.entropy_column is None:
            logprobs.exp_().mul_(-target_grad)
        else:
            entropy = result[:, ctx.entropy_column, None]
            entropy_grad = grad[:, ctx.entropy_column, None]
            for rows in row_groups(logprobs):
                factor = (logprobs[rows] + entropy[rows]).mul_(-entropy_grad[rows]).add_(-target_grad[rows])
                logprobs[rows].exp_().mul_(factor)
                del factor  # Only one group's factor should exist at a time.
        return logprobs.scatter_add_(1, targets[:, None], target_grad), None, None


def _write_sums_over_vocabulary(logprobs: Tensor, columns: dict[str, Tensor]) -> None:
    """Fills the columns "entropy" and "log_sum_sq_probs", where `columns` has them."""
    for rows in row_groups(logprobs):
        probs = logprobs[rows].clamp_(min=LOG_ZERO).exp()
        if "log_sum_sq_probs" in columns:
            columns["log_sum_sq_probs"][rows] = probs.square().sum(1).log()
        if "entropy" in columns:
            columns["entropy"][rows] = -probs.mul_(logprobs[rows]).sum(1)
