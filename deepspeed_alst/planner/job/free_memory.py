"""Finds how many bytes could still be allocated on a GPU, on the host and on a disk."""

import math
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from deepspeed_alst.planner.costs.cards import GIB

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_OUTSIDE_THE_ALLOCATOR = GIB  # NCCL and cuDNN take more of a GPU's memory as they go.


class _CgroupNames(NamedTuple):
    """Holds the names that one version of Linux's control groups gives its files and its statistics."""

    controller: str
    limit_file: str
    usage_file: str
    cached_stat: str
    shared_stat: str


_CGROUP_V1 = _CgroupNames("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache", "total_shmem")
_CGROUP_V2 = _CgroupNames("", "memory.max", "memory.current", "file", "shmem")


def free_on_card(device: torch.device) -> float:
    """Returns the bytes that torch could still allocate on a GPU, those in its cache included."""
    device_module = torch.get_device_module(device)
    stats = device_module.memory_stats_as_nested_dict(device)
    cached = stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
    # The idle blocks of a private pool serve only its owner, such as vLLM's CUDA graphs or its sleeping weights.
    for pool in stats.get("reserved_bytes_by_private_pools", ()):
        segments = device_module.memory_snapshot(pool, include_traces=False)
        cached -= sum(segment["total_size"] - segment["allocated_size"] for segment in segments)
    free, _ = device_module.mem_get_info(device)
    return max(free + cached - _OUTSIDE_THE_ALLOCATOR, 0)


def free_on_host() -> float:
    """Returns the node's free bytes. Containers and schedulers set limits that the system's own figure hides."""
    free = min(psutil.virtual_memory().available, _free_in_cgroups(_CGROUP_V1), _free_in_cgroups(_CGROUP_V2))
    return max(free, 0)


def free_on_disk(folder: str | None) -> float:
    return shutil.disk_usage(folder).free if folder else 0


def _free_in_cgroups(names: _CgroupNames) -> float:
    """Returns the least that any of this process's control groups has free, or infinity if none has a limit."""
    free = math.inf
    for folder in _own_cgroups(names.controller):
        with suppress(OSError, ValueError):  # There is no such group, or its limit is "max".
            limit = int((folder / names.limit_file).read_text())
            used = int((folder / names.usage_file).read_text())
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            reclaimable = int(stats.get(names.cached_stat, 0)) - int(stats.get(names.shared_stat, 0))
            free = min(free, limit - used + reclaimable)
    return free


def _own_cgroups(controller: str) -> set[Path]:
    """Returns the folders of the control group that this process is in, and of all groups above it."""
    root = _CGROUPS / controller
    folders = {root}  # A container sees its own group at the root.
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = root / path.lstrip("/")
                folders.update(folder for folder in (own, *own.parents) if folder.is_relative_to(root))
    return folders
