"""The mock's counters, and this process as the first rank of a job on it."""

import ctypes
import os
from typing import Any

import deepspeed
import torch
import torch.distributed as dist


class Card(ctypes.Structure):
    """The `struct card` of native/mock.h."""

    _fields_ = tuple(
        (name, ctypes.c_long)
        for name in (
            *("launches", "triton_launches", "null_launches", "refused_launches", "collectives", "host_syncs"),
            *("cudnn_plans", "used_bytes", "pinned_bytes", "total_bytes", "copy_limit", "lag", "next_group_size"),
        )
    )


def is_mock() -> bool:
    return hasattr(ctypes.CDLL(None), "mock_card")


def card() -> Card:
    """Returns the live counters and settings."""
    return Card.in_dll(ctypes.CDLL(None), "mock_card")


def join_job(ranks: int) -> None:
    """Makes this process rank 0 of so many, in a real `ProcessGroupNCCL`. The other ranks do not exist."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks))
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=ranks, device_id=torch.device("cuda", 0))
    real_new_group, real_all_gather = dist.new_group, dist.all_gather

    def new_group(members: Any = None, *args: Any, **kwargs: Any) -> Any:
        card().next_group_size = ranks if members is None else len(members)
        return real_new_group(members, *args, **kwargs)

    def all_gather(tensor_list: list[torch.Tensor], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """The real one hands its result out through a kernel, which does not run here."""
        work = real_all_gather(tensor_list, tensor, *args, **kwargs)
        for part in tensor_list:
            part.copy_(tensor)
        return work

    dist.new_group, dist.all_gather = new_group, all_gather  # type: ignore[assignment]
    deepspeed.init_distributed("nccl", verbose=False)
