"""Holds accelerate's private names, and our patches of an `Accelerator`, its loaders and its schedulers."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import accelerate.scheduler
import torch
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.state import AcceleratorState

from deepspeed_alst.upstream.patching import patch_attribute, require, wrap_method


def count_cpu_ranks() -> None:
    """Tells accelerate's global state of the ranks that it has started for DeepSpeed on CPUs, but counts as one."""
    if not torch.distributed.is_initialized():
        return
    for state in (PartialState._shared_state, AcceleratorState._shared_state):
        if state.get("distributed_type") == DistributedType.DEEPSPEED and state["backend"] is None:
            state["backend"] = "gloo"
            state["num_processes"] = torch.distributed.get_world_size()
            state["process_index"] = torch.distributed.get_rank()
            state["local_process_index"] = int(os.environ.get("LOCAL_RANK", 0))


def wrap_engine_setup(accelerator: Accelerator, wrapper: Callable[..., Any]) -> None:
    """Makes `accelerator.prepare(*objects)` call `wrapper(set_up, *objects)`, where `set_up` starts DeepSpeed."""
    wrap_method(accelerator, "_prepare_deepspeed", wrapper)


def wrap_loader_setup(accelerator: Accelerator, wrapper: Callable[..., Any]) -> None:
    """Makes the accelerator call `wrapper(prepare_data_loader, loader, ...)` for each loader that it prepares."""
    wrap_method(accelerator, "prepare_data_loader", wrapper)


def wrap_gather_for_metrics(accelerator: Accelerator, wrapper: Callable[..., Any]) -> None:
    """Makes `accelerator.gather_for_metrics(...)` call `wrapper(gather_for_metrics, ...)`."""
    wrap_method(accelerator, "gather_for_metrics", wrapper)


def gather_replaced(accelerator: Accelerator, gather: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Replaces `accelerator.gather` inside the block. `gather_for_metrics` gathers tensors through that method."""
    return patch_attribute(accelerator, "gather", gather)


def zero_3_hidden(accelerator: Accelerator) -> AbstractContextManager[None]:
    """Makes the accelerator's DeepSpeed plugin report ZeRO stage 0 inside the block."""
    return patch_attribute(accelerator.state.deepspeed_plugin, "zero_stage", 0)


def disable_batch_dispatch(accelerator: Accelerator) -> None:
    """Makes every rank read its own loader, where rank 0 might otherwise deal a part of each batch to every rank."""
    accelerator.dataloader_config.dispatch_batches = False


def set_collate_function(loader: Any, collate: Callable[[Any], Any]) -> None:
    """Replaces the collate function of a prepared loader, which iterates over an inner loader."""
    require(loader, "base_dataloader").collate_fn = collate


def share_batches(accelerator: Accelerator, size: int) -> None:
    """Makes the accelerator's loaders give the same batches to each run of `size` adjacent ranks."""
    require(accelerator, "_prepare_device_mesh")
    mesh = _TensorParallelMesh(size)
    accelerator._prepare_device_mesh = lambda: mesh


class _TensorParallelMesh:
    """This is as much of a `DeviceMesh` as accelerate's loaders read. Tensor-parallel ranks share their batches."""

    mesh_dim_names = ("tp",)

    def __init__(self, size: int) -> None:
        self._size = size

    def __getitem__(self, name: str) -> "_TensorParallelMesh":
        return self

    def size(self) -> int:
        return self._size


def redefine_processes(
    accelerator: Accelerator, *, count: int, index: int, gather: Callable[..., Any], reduce: Callable[..., Any]
) -> None:
    """Makes this one accelerator act as process `index` of `count`, with these collectives between the processes."""
    # The two numbers are read-only properties of the class, so the instance gets a subclass that hides them.
    original_class = type(accelerator)
    accelerator.__class__ = type(original_class.__name__, (_RedefinedProcesses, original_class), {})
    accelerator.num_processes = count
    accelerator.process_index = index
    accelerator.gather = gather
    accelerator.reduce = reduce


def has_redefined_processes(accelerator: Accelerator) -> bool:
    return isinstance(accelerator, _RedefinedProcesses)


class _RedefinedProcesses:
    """This base class turns an accelerator's process count and index into plain attributes."""

    num_processes = 1
    process_index = 0
    # The accelerator's own method asks the global state. This one reads the two attributes above.
    split_between_processes = PartialState.split_between_processes


def step_once_per_process(scheduler: Any, accelerator: Accelerator) -> None:
    """Makes a prepared scheduler advance by `accelerator.num_processes`, and not by the global state's count."""

    def step(original_step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with patch_attribute(accelerate.scheduler, "AcceleratorState", lambda: accelerator):
            original_step(*args, **kwargs)

    wrap_method(scheduler, "step", step)
