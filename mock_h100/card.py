"""Reads the mock's counters, and makes this process the first rank of a job on the mock."""

import ctypes
import os
from typing import Any

import deepspeed
import torch
import torch.distributed as dist


class Card(ctypes.Structure):
    """A `Card` mirrors `struct card` in native/mock.h."""

    _fields_ = (
        ("launches", ctypes.c_long),
        ("inductor_launches", ctypes.c_long),
        ("triton_launches", ctypes.c_long),
        ("null_launches", ctypes.c_long),
        ("refused_launches", ctypes.c_long),
        ("collectives", ctypes.c_long),
        ("host_syncs", ctypes.c_long),
        ("cudnn_plans", ctypes.c_long),
        ("used_bytes", ctypes.c_long),
        ("pinned_bytes", ctypes.c_long),
        ("total_bytes", ctypes.c_long),
        ("copy_limit", ctypes.c_long),
        ("lag", ctypes.c_long),
        ("next_group_size", ctypes.c_long),
    )


def is_mock() -> bool:
    return hasattr(ctypes.CDLL(None), "mock_card")


def card() -> Card:
    """Returns the live counters and settings."""
    return Card.in_dll(ctypes.CDLL(None), "mock_card")


def join_job(ranks: int) -> None:
    """Makes this process rank 0 of `ranks`, in a real `ProcessGroupNCCL`. The other ranks do not exist."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks))
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=ranks, device_id=torch.device("cuda", 0))
    real_new_group = dist.new_group
    real_all_gather = dist.all_gather

    def new_group(members: Any = None, *args: Any, **kwargs: Any) -> Any:
        # Real NCCL learns a new group's size from the other ranks.
        card().next_group_size = ranks if members is None else len(members)
        return real_new_group(members, *args, **kwargs)

    def all_gather(tensor_list: list[torch.Tensor], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Copies the result by hand, as torch hands it out through a kernel, which the mock does not run."""
        work = real_all_gather(tensor_list, tensor, *args, **kwargs)
        for part in tensor_list:
            part.copy_(tensor)
        return work

    dist.new_group = new_group  # type: ignore[assignment]
    dist.all_gather = all_gather
    deepspeed.init_distributed("nccl", verbose=False)
