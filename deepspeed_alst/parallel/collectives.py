"""Implements differentiable collectives, and errors that every rank raises together.

When all ranks of a group hold the same result, each of them gets that result's whole gradient. Each rank backpropagates
only into what it contributed, and DeepSpeed adds up the ranks' weight gradients.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import deepspeed.comm as dist
import torch
from torch import Tensor

from deepspeed_alst.parallel.groups import Group, local_device

_IS_SHARED = "is_raised_on_all_ranks"


class _AllReduce(torch.autograd.Function):
    """Sums a tensor over a group in place. Backward passes the gradient on, or with `sum_gradient` sums it too."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group, sum_gradient: bool) -> Tensor:
        ctx.gradient_group = group if sum_gradient else Group()
        ctx.mark_dirty(part)
        if group.size > 1:
            dist.all_reduce(part, group=group.handle)
        return part

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.gradient_group.size > 1:
            grad = sum_across(grad, ctx.gradient_group)
        return grad, None, None


def sum_across(part: Tensor, group: Group, sum_gradient: bool = False) -> Tensor:
    """Returns the sum of `part` over the group.

    Set `sum_gradient` if each rank goes on to use the sum for its own shard only, and so gets a part of its gradient.
    """
    return _AllReduce.apply(part.clone(memory_format=torch.contiguous_format), group, sum_gradient)


def assemble(rows: Tensor, index: Tensor, length: int, group: Group, sum_gradient: bool = False) -> Tensor:
    """Returns `[length, ...]` with every rank's `rows` at that rank's `index`. Rows that no rank owns are zero.

    `sum_gradient` means what it means in `sum_across`.
    """
    whole = rows.new_zeros(length, *rows.shape[1:]).index_put_((index.to(rows.device, non_blocking=True),), rows)
    return _AllReduce.apply(whole, group, sum_gradient)


def exchange_rows(rows: Tensor, send_counts: list[int], receive_counts: list[int], group: Group) -> Tensor:
    """Sends the next `send_counts[r]` of `rows` to each rank r, and returns the rows that arrive, in rank order."""
    if group.size == 1:
        return rows
    received = rows.new_empty(sum(receive_counts), *rows.shape[1:])
    dist.all_to_all_single(received, rows, receive_counts, send_counts, group=group.handle)
    return received


def gather_rows(rows: Tensor, group: Group) -> Tensor:
    """Returns all ranks' equally many `rows`, end to end. This is not differentiable."""
    if group.size == 1:
        return rows.contiguous()
    whole = rows.new_empty(group.size * len(rows), *rows.shape[1:])
    dist.all_gather_into_tensor(whole, rows.contiguous(), group=group.handle)
    return whole


def sum_to_owners(whole: Tensor, group: Group) -> Tensor:
    """Sums `whole` over the group, and returns the rows that `gather_rows` would have taken from this rank."""
    if group.size == 1:
        return whole
    rows = whole.new_empty(len(whole) // group.size, *whole.shape[1:])
    dist.reduce_scatter_tensor(rows, whole, group=group.handle)
    return rows


def gather_ints(values: Sequence[int], group: Group) -> list[list[int]]:
    """Returns every rank's `values`, in rank order."""
    if group.size == 1:
        return [list(values)]
    local = torch.tensor(values, dtype=torch.int64, device=local_device())
    gathered = local.new_empty(group.size, len(values))
    dist.all_gather(list(gathered), local, group=group.handle)
    return gathered.tolist()


def gather_objects(value: Any, group: Group) -> list[Any]:
    """Returns every rank's picklable `value`, in rank order."""
    gathered = [value] * group.size
    if group.size > 1:
        dist.all_gather_object(gathered, value, group=group.handle)
    return gathered


def share_first(value: Any, group: Group) -> Any:
    """Returns the picklable `value` of the group's first rank, on every rank."""
    box = [value]
    if group.size > 1:
        dist.broadcast_object_list(box, group.ranks[0], group=group.handle)
    return box[0]


def take_random_state_of_first(group: Group, device: torch.device) -> None:
    """Gives the generator of each rank's `device` the state that it has on the group's first rank."""
    if device.type == "cpu":
        torch.set_rng_state(share_first(torch.get_rng_state(), group))
    else:
        module = torch.get_device_module(device)
        module.set_rng_state(share_first(module.get_rng_state(device), group), device)


def tensor_of_first(tensor: Tensor, group: Group) -> Tensor:
    """Returns the `tensor` of the group's first rank, on every rank. It may overwrite the other ranks' own."""
    if group.size > 1:
        tensor = tensor.contiguous()
        dist.broadcast(tensor, group.ranks[0], group=group.handle)
    return tensor


def gather_or_raise(group: Group, error: Exception | None, values: Sequence[int] = ()) -> list[list[int]]:
    """Raises on every rank if any rank has an `error`, and otherwise returns every rank's `values`.

    A rank that failed raises its own error. The other ranks raise a copy of the first failed rank's error.
    """
    reports = gather_ints([error is not None, *values], group)
    failed_ranks = [rank for rank, report in enumerate(reports) if report[0]]
    if not failed_ranks:
        return [report[1:] for report in reports]
    first_failed = failed_ranks[0]
    error_type, message = gather_objects(_type_and_message(error), group)[first_failed]
    if error is None:
        error = error_type(f"On rank {group.ranks[first_failed]}: {message}")
    vars(error)[_IS_SHARED] = True
    raise error


def is_on_all_ranks(error: Exception) -> bool:
    """Tells whether the other ranks of a collective call raise too, and do not wait for this one.

    That holds for what `gather_or_raise` raises, and for a `ValueError`, which comes from arguments that all have.
    """
    return isinstance(error, ValueError) or _IS_SHARED in vars(error)


def _type_and_message(error: Exception | None) -> tuple[type[Exception], str]:
    """Describes an error by a built-in type that any rank can unpickle and raise."""
    for error_type in (ValueError, OSError, FloatingPointError):
        if isinstance(error, error_type):
            return error_type, str(error)
    return RuntimeError, f"{type(error).__name__}: {error}"


@contextmanager
def raise_on_all_ranks(group: Group) -> Iterator[None]:
    """Runs a block of code, and raises on every rank if it fails on any. The block must start no collective."""
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    gather_or_raise(group, error)
