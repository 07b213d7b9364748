"""Merges attention over several sets of keys into attention over all of them.

A *partial result* is `[rows, heads, value dim + 1]`, in fp32 or wider. Its last column is the log-sum-exp.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from deepspeed_alst.parallel.collectives import gather_rows
from deepspeed_alst.parallel.groups import Group

NO_KEYS = -1e30  # This is the log-sum-exp of no keys. It is finite, so that merging only such results gives no NaN.


def partial_result(out: Tensor, lse: Tensor) -> Tensor:
    return torch.cat([out.to(lse.dtype), lse.clamp(min=NO_KEYS)[..., None]], -1)


def merged_output(own_results: Sequence[Tensor], sinks: Tensor | None, group: Group) -> Tensor:
    """Returns `[rows, heads, value dim]` from all ranks' partial results. This is collective."""
    result = own_results[0] if len(own_results) == 1 else _merged(torch.stack(list(own_results)))
    if group.size > 1:
        result = _merged(gather_rows(result[None], group))
    out, lse = result[..., :-1], result[..., -1:]
    if sinks is None:
        return out
    return out * (lse - sinks[:, None]).sigmoid()  # A sink is one more key, with a value of zero.


def _merged(results: Tensor) -> Tensor:
    outs, lses = results[..., :-1], results[..., -1:]
    return torch.cat([(outs * lses.softmax(0)).sum(0), lses.logsumexp(0)], -1)
