"""Process groups, and how the ranks of one sequence are arranged."""

import functools
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import deepspeed.comm as dist
import torch
from deepspeed.accelerator import get_accelerator

from deepspeed_alst.upstream.torch import timeout_of


@dataclass(frozen=True)
class Group:
    """A `Group` wraps a process group. The default group is this process alone, and needs no back end."""

    handle: Any = None  # torch's process group
    ranks: tuple[int, ...] = (0,)  # the members' global ranks
    rank: int = 0  # this process's index among the members

    @property
    def size(self) -> int:
        return len(self.ranks)

    @classmethod
    def of(cls, handle: Any) -> "Group":
        """Wraps one of torch's process groups."""
        ranks = tuple(dist.get_global_rank(handle, rank) for rank in range(dist.get_world_size(handle)))
        return cls(handle=handle, ranks=ranks, rank=dist.get_rank(handle))


@dataclass(frozen=True)
class Topology:
    """A `Topology` arranges the ranks that share one sequence as a ring of Ulysses groups.

    `sequence` has all those ranks. `ulysses` is this rank's all-to-all group, whose ranks are adjacent and so share a
    node. `ring` has the ranks with this rank's place in each Ulysses group.
    """

    sequence: Group = Group()
    ulysses: Group = Group()
    ring: Group = Group()


def world_group() -> Group:
    """Returns the group of all ranks."""
    return Group.of(torch.distributed.group.WORLD)


def strided_group(size: int, stride: int = 1) -> Group:
    """Cuts the world into groups of `size` ranks, `stride` apart, and returns this rank's. All ranks must call it."""
    return _strided_group(torch.distributed.group.WORLD, size, stride if size > 1 else 1)


@functools.cache  # Groups hold sockets or device memory for good, so models prepared alike share them.
def _strided_group(world: Any, size: int, stride: int) -> Group:
    own_group = None
    span = size * stride
    for first_rank in range(dist.get_world_size(world)):
        if first_rank % span >= stride:
            continue
        members = list(range(first_rank, first_rank + span, stride))
        # Every rank must create every group. DeepSpeed's `new_group` takes no timeout, and torch's default timeout is
        # not the world's.
        handle = torch.distributed.new_group(members, _timeout(world))
        if dist.get_rank() in members:
            own_group = Group.of(handle)
    assert own_group is not None
    return own_group


def _timeout(world: Any) -> timedelta | None:
    if "DEEPSPEED_TIMEOUT" in os.environ:
        return timedelta(minutes=int(os.environ["DEEPSPEED_TIMEOUT"]))
    return timeout_of(world, local_device())


def local_device() -> torch.device:
    """Returns the device whose tensors this rank's collectives take."""
    return torch.device(get_accelerator().current_device_name())
