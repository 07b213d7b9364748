"""Holds helpers for RL code that holds zigzag shards itself.

A sequence is padded to `2 * size` chunks, and rank r owns chunks r and `2 * size - 1 - r`. A sample is `total` tokens
whose last `response` tokens are scored. Functions that communicate take a process `group`, or None for one rank.

Gradients: a gathered or reduced result is the same on every rank. Each rank computes the same loss from it and calls
backward, and receives the gradient of its own shard, with no factor of `size`. DeepSpeed adds the ranks' shares.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from deepspeed_alst.devices import accumulation_dtype
from deepspeed_alst.parallel.collectives import assemble, sum_across
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.parallel.indices import as_slice, overlap, span_indices, with_origins, zigzag_spans

__all__ = [
    "Owned",
    "gather_response",
    "gather_tokens",
    "masked_mean_var",
    "reduce_samples",
    "response_ranges",
    "spans",
    "split_response",
    "split_tokens",
]
spans = zigzag_spans
_Values = TypeVar("_Values", Tensor, list)


class Owned(NamedTuple):
    """An `Owned` locates the part of a response that one chunk predicts. The four ranges are equally long, or empty."""

    logits: range  # positions in the sample
    tokens: range  # positions in the sample, each one after its logits
    shard: range  # where those logits are in this rank's shard
    response: range  # where those tokens are in the response


def split_tokens(
    tokens: Tensor, size: int, rank: int, pad: float | Callable[[Tensor, int], Tensor] = 0, dim: int = 0
) -> Tensor:
    """Returns this rank's shard of `tokens` along `dim`.

    `pad` is the value of the padding, or a function: `pad(tokens, count)` returns the tokens with `count` more.
    """
    length = tokens.shape[dim]
    own_spans = spans(length, size, rank)
    missing = sum(map(len, own_spans)) * size - length
    if missing:
        tokens = pad(tokens, missing) if callable(pad) else _padded(tokens, missing, pad, dim)
        if tokens.shape[dim] != length + missing:
            raise ValueError(f"pad(tokens, {missing}) must return the {length} tokens with {missing} more after them.")
    return tokens.index_select(dim, span_indices(own_spans).to(tokens.device))


def gather_tokens(shard: Tensor, length: int, group: Any = None, dim: int = 0) -> Tensor:
    """Undoes `split_tokens`, and returns all `length` tokens on every rank. The result is differentiable."""
    members = _members(group)
    index = span_indices(spans(length, members.size, members.rank))
    rows = _checked(shard.movedim(dim, 0), len(index), "tokens")
    return assemble(rows, index, len(index) * members.size, members)[:length].movedim(0, dim)


def response_ranges(total: int, response: int, size: int, rank: int) -> list[Owned]:
    """Returns, for each of this rank's chunks, the part of the response whose logits that chunk holds."""
    if not 0 <= response < max(total, 1):
        raise ValueError(
            f"A response of {response} in {total} tokens leaves no prompt token to predict its first from."
        )
    predicting = range(total - response - 1, total - 1)  # The logits at these positions predict the response.
    result = []
    for span, origin in with_origins(spans(total, size, rank)):
        logits = overlap(span, predicting)
        owned = Owned(
            logits=logits or range(0),
            tokens=_shifted(logits, 1),
            shard=_shifted(logits, -origin),
            response=_shifted(logits, -predicting.start),
        )
        result.append(owned)
    return result


def split_response(values: _Values, total: int, size: int, rank: int) -> _Values:
    """Takes a value for each response token, and returns the values of the tokens whose logits this rank holds."""
    parts = [values[as_slice(owned.response)] for owned in response_ranges(total, len(values), size, rank)]
    if isinstance(values, Tensor):
        return torch.cat(parts)
    return [value for part in parts for value in part]


def gather_response(values: Tensor, total: int, response: int, group: Any = None) -> Tensor:
    """Undoes `split_response` on every rank. The result is differentiable, also on a rank that owns no token."""
    members = _members(group)
    index = span_indices([owned.response for owned in response_ranges(total, response, members.size, members.rank)])
    return assemble(_checked(values, len(index), "response tokens"), index, response, members)


def reduce_samples(
    values: Tensor, totals: Sequence[int], loss_masks: Sequence[Tensor], group: Any = None, per_token: bool = False
) -> Tensor:
    """Returns on every rank the sum of the samples' masked means, or with `per_token` the masked sum of all tokens.

    `values` has this rank's response tokens of all samples, end to end. Each loss mask covers a whole response.
    """
    members = _members(group)
    dtype = accumulation_dtype(values.dtype)
    sample_weights = [values.new_zeros(0, dtype=dtype)]  # The empty tensor lets `cat` work without any sample.
    for total, mask in zip(totals, loss_masks, strict=True):
        mask = torch.as_tensor(mask).to(values.device, dtype)
        weight = mask if per_token else mask / torch.where(mask.any(), mask.sum(), 1)
        sample_weights.append(split_response(weight, total, members.size, members.rank))
    weights = torch.cat(sample_weights)
    # A masked value may be NaN, which a weight of zero would not hide.
    values = torch.where(weights != 0, _checked(values, len(weights), "response tokens"), 0)
    return sum_across((values * weights).sum(), members)


@torch.no_grad()
def masked_mean_var(values: Tensor, mask: Tensor, group: Any = None) -> tuple[Tensor, Tensor]:
    """Returns the mean and the population variance of all ranks' values where `mask` is true, without gradients.

    Both are 0 if the mask selects no value.
    """
    members = _members(group)
    chosen = values[mask.bool()].double()
    total, count = sum_across(torch.stack([chosen.sum(), chosen.new_tensor(len(chosen))]), members)
    mean = total / count.clamp(min=1)
    variance = sum_across((chosen - mean).square().sum(), members) / count.clamp(min=1)
    dtype = accumulation_dtype(values.dtype)
    return mean.to(dtype), variance.to(dtype)


def _members(group: Any) -> Group:
    return Group() if group is None else Group.of(group)


def _padded(tokens: Tensor, count: int, value: float, dim: int) -> Tensor:
    padding_shape = list(tokens.shape)
    padding_shape[dim] = count
    return torch.cat([tokens, tokens.new_full(padding_shape, value)], dim)


def _shifted(span: range, distance: int) -> range:
    return range(span.start + distance, span.stop + distance) if span else range(0)


def _checked(values: Tensor, count: int, what: str) -> Tensor:
    """Returns `values`, or raises if this rank should have passed another number of them."""
    if len(values) != count:
        raise ValueError(f"This rank owns {count} {what} but passed {len(values)} values. Check the lengths and group.")
    return values
