"""Differentiable collectives, and errors that every rank raises together.

A value that all ranks of a group hold gets its whole gradient on each of them. Each passes back the part for what it
put in, and DeepSpeed adds the parts.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import deepspeed.comm as dist
import torch
from torch import Tensor

from deepspeed_alst.parallel.groups import Group, local_device


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group, sum_gradient: bool) -> Tensor:
        ctx.group = group if sum_gradient else Group()
        ctx.mark_dirty(part)
        if group.size > 1:
            dist.all_reduce(part, group=group.handle)
        return part

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return (sum_across(grad, ctx.group) if ctx.group.size > 1 else grad), None, None


def sum_across(part: Tensor, group: Group, sum_gradient: bool = False) -> Tensor:
    """The sum of `part` over the group. Set `sum_gradient` if each rank goes on to use it for its own shard only."""
    return _Sum.apply(part.clone(memory_format=torch.contiguous_format), group, sum_gradient)


def assemble(rows: Tensor, index: Tensor, length: int, group: Group, sum_gradient: bool = False) -> Tensor:
    """`[length, ...]` with every rank's `rows` at its `index`, and zero in rows that nobody owns."""
    whole = rows.new_zeros(length, *rows.shape[1:]).index_put_((index.to(rows.device, non_blocking=True),), rows)
    return _Sum.apply(whole, group, sum_gradient)


def gather_ints(values: Sequence[int], group: Group) -> list[list[int]]:
    """Every rank's `values`, in rank order."""
    if group.size == 1:
        return [list(values)]
    mine = torch.tensor(values, dtype=torch.int64, device=local_device())
    everyone = mine.new_empty(group.size, len(values))
    dist.all_gather(list(everyone), mine, group=group.handle)
    return everyone.tolist()


def gather_objects(value: Any, group: Group) -> list[Any]:
    """Every rank's picklable `value`, in rank order."""
    everyone = [value] * group.size
    if group.size > 1:
        dist.all_gather_object(everyone, value, group=group.handle)
    return everyone


def share_first(value: Any, group: Group) -> Any:
    """The first rank's picklable `value`."""
    box = [value]
    if group.size > 1:
        dist.broadcast_object_list(box, group.ranks[0], group=group.handle)
    return box[0]


def gather_or_raise(group: Group, error: Exception | None, values: Sequence[int] = ()) -> list[list[int]]:
    """Raise on every rank if any has an `error`; otherwise return every rank's `values`."""
    reports = gather_ints([error is not None, *values], group)
    failed = [rank for rank, report in enumerate(reports) if report[0]]
    if not failed:
        return [report[1:] for report in reports]
    kind = next((kind for kind in (ValueError, OSError, FloatingPointError) if isinstance(error, kind)), RuntimeError)
    text = f"{type(error).__name__}: {error}" if kind is RuntimeError else str(error)
    kind, text = gather_objects((kind, text), group)[failed[0]]
    if error is not None:
        raise error
    raise kind(f"On rank {group.ranks[failed[0]]}: {text}")


@contextmanager
def raise_on_all_ranks(group: Group) -> Iterator[None]:
    """Run a block that holds no collective, and raise on every rank if it fails on any."""
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    gather_or_raise(group, error)
