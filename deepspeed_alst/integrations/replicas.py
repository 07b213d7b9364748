"""Provides accelerate's collectives over replicas, where accelerate's own run over all ranks."""

import functools
from collections.abc import Callable
from typing import Any

import deepspeed.comm as dist
import torch
from accelerate.utils import recursively_apply
from torch import Tensor

from deepspeed_alst.parallel.collectives import gather_objects
from deepspeed_alst.parallel.groups import strided_group, world_group


class Replicas:
    """`Replicas` views the world as replicas of `size` adjacent ranks. Every rank must build it together.

    `members` is the group of this rank's replica. `peers` is the group of the ranks that have this rank's place in
    their replicas, one from each. All members hold the same values, so the collectives run over `peers` alone.
    """

    def __init__(self, size: int) -> None:
        self.members = strided_group(size)
        self.peers = strided_group(world_group().size // size, size)
        # While only the leaders run, this hook lets them learn that one has failed and will never join a collective.
        self.before_collective: Callable[[], None] = lambda: None

    @property
    def count(self) -> int:
        return self.peers.size

    @property
    def is_leader(self) -> bool:
        """Tells whether this rank is the first of its replica."""
        return self.members.rank == 0

    def gather(self, tensor: Any) -> Any:
        """Concatenates the replicas' tensors along dimension 0. `tensor` may be nested in lists and dicts."""
        return recursively_apply(self._gather_tensor, tensor, error_on_other_type=True)

    def gather_object(self, object: Any) -> Any:
        """Concatenates the replicas' lists."""
        self.before_collective()
        return [item for items in gather_objects(object, self.peers) for item in items]

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """Returns the "sum", "mean" or "max" over the replicas. Like accelerate outside XLA, it ignores `scale`."""
        return recursively_apply(functools.partial(self._reduce_tensor, reduction), tensor, error_on_other_type=True)

    def _reduce_tensor(self, reduction: str, tensor: Tensor) -> Tensor:
        stacked = self._gather_tensor(tensor[None])
        if reduction == "max":
            return stacked.amax(0)
        total = stacked.sum(0, dtype=tensor.dtype)
        return total / len(stacked) if reduction == "mean" else total

    def _gather_tensor(self, tensor: Tensor) -> Tensor:
        self.before_collective()
        if self.count == 1 and self.members.size == 1:  # In a single process, accelerate returns its argument too.
            return tensor
        tensor = torch.atleast_1d(tensor.detach()).contiguous()
        stacked = tensor.new_empty(self.count, *tensor.shape)
        dist.all_gather(list(stacked), tensor, group=self.peers.handle)
        return stacked.flatten(0, 1)
