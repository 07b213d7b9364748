"""What this rank could still allocate."""

import math
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from deepspeed_alst.planner.cards import GIB

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_OUTSIDE_THE_ALLOCATOR = GIB  # NCCL and cuDNN take more as they go


class _CgroupFiles(NamedTuple):
    """The names that one version of Linux's control groups gives its files and its statistics."""

    controller: str
    limit: str
    usage: str
    cached: str
    shared: str


_VERSIONS = (
    _CgroupFiles("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache", "total_shmem"),
    _CgroupFiles("", "memory.max", "memory.current", "file", "shmem"),
)


def free_on_card(device: torch.device) -> float:
    """Returns the bytes that torch could still allocate on a GPU, those in its cache included."""
    memory = torch.get_device_module(device)
    stats = memory.memory_stats_as_nested_dict(device)
    cached = stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
    return max(memory.mem_get_info(device)[0] + cached - _OUTSIDE_THE_ALLOCATOR, 0)


def free_on_host() -> float:
    """Returns the node's free bytes. Containers and schedulers set limits that the system's own figure hides."""
    return max(min(psutil.virtual_memory().available, *map(_free_in_cgroups, _VERSIONS)), 0)


def free_on_disk(folder: str | None) -> float:
    return shutil.disk_usage(folder).free if folder else 0


def _free_in_cgroups(files: _CgroupFiles) -> float:
    root = _CGROUPS / files.controller
    free, folders = math.inf, {root}  # A container sees its own group at the root.
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if files.controller in controllers.split(","):
                own = root / path.lstrip("/")
                folders.update(folder for folder in (own, *own.parents) if folder.is_relative_to(root))
    for folder in folders:
        with suppress(OSError, ValueError):  # There is no such group, or its limit is "max".
            limit, used = (int((folder / name).read_text()) for name in (files.limit, files.usage))
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            reclaimable = int(stats.get(files.cached, 0)) - int(stats.get(files.shared, 0))
            free = min(free, limit - used + reclaimable)
    return free
