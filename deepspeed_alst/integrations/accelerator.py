"""An `Accelerator` with one replica where it would have one device."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import accelerate.scheduler
import deepspeed
import deepspeed.comm as dist
import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import recursively_apply
from torch import Tensor

from deepspeed_alst.config import SECTION, Settings, load_config, read_settings
from deepspeed_alst.integrations.pixels import prepare_loader
from deepspeed_alst.parallel.collectives import gather_objects
from deepspeed_alst.parallel.groups import strided_group, world_group
from deepspeed_alst.parallel.launch import start_distributed
from deepspeed_alst.runtime.prepare import initialize
from deepspeed_alst.upstream.accelerate import set_device_mesh, wrap_engine_setup
from deepspeed_alst.upstream.patching import intercept, patch_attribute
from deepspeed_alst.upstream.torch import tree_leaves


def prepare_accelerator(accelerator: Accelerator) -> Accelerator:
    """Make it follow the `sequence_parallel` section of its DeepSpeed config. Call this before its `prepare`.

    It then counts a replica as one process: in its loaders, schedulers, gathers and `num_processes`.
    """
    if isinstance(accelerator, _ReplicaView):
        return accelerator
    if accelerator.deepspeed_plugin is None:
        raise ValueError(f"This Accelerator needs a DeepSpeedPlugin whose config has a {SECTION} section.")
    if accelerator.deepspeed_engine_wrapped is not None:
        raise ValueError("This Accelerator has prepared a model already. Call prepare_accelerator before its prepare.")
    settings = launch_settings(accelerator.deepspeed_plugin.deepspeed_config, accelerator.num_processes)

    def start_engine(**kwargs: Any) -> Any:
        if read_settings(load_config(kwargs["config_params"])).size != settings.size:
            raise ValueError(f"Every DeepSpeedPlugin of this Accelerator needs {SECTION}.size {settings.size}.")
        return initialize(**kwargs)

    attach(accelerator, Replicas(settings.size), start_engine, as_processes=True)
    return accelerator


def launch_settings(config: Any, processes: int) -> Settings:
    """The config's section, if it suits the ranks, of which accelerate counts `processes`."""
    settings = read_settings(load_config(config))
    start_distributed()
    if processes != world_group().size:
        raise ValueError(
            f"accelerate counts {processes} of the {world_group().size} ranks, as it does without a GPU. "
            "On CPUs, use deepspeed_alst.initialize or the training command."
        )
    if processes % settings.size:
        raise ValueError(f"{SECTION}.size {settings.size} must divide the world size {processes}.")
    return settings


class Replicas:
    """accelerate's collectives, over the ranks that have this one's place in their replicas. `before` precedes each."""

    def __init__(self, size: int) -> None:
        self.members = strided_group(size)
        self.peers = strided_group(world_group().size // size, size)
        self.before: Callable[[], None] = lambda: None

    def gather(self, tensor: Any) -> Any:
        return recursively_apply(self._gather, tensor, error_on_other_type=True)

    def gather_object(self, object: Any) -> Any:
        self.before()
        return [item for part in gather_objects(object, self.peers) for item in part]

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def one(part: Tensor) -> Tensor:
            parts = self._gather(part[None])
            if reduction == "max":
                return parts.amax(0)
            return (
                parts.sum(0, dtype=part.dtype) / len(parts) if reduction == "mean" else parts.sum(0, dtype=part.dtype)
            )

        return recursively_apply(one, tensor, error_on_other_type=True)

    def _gather(self, part: Tensor) -> Tensor:
        self.before()
        if self.peers.size * self.members.size == 1:
            return part
        part = torch.atleast_1d(part.detach()).contiguous()
        parts = part.new_empty(self.peers.size, *part.shape)
        dist.all_gather(list(parts), part, group=self.peers.handle)
        return parts.flatten(0, 1)


def attach(accelerator: Any, replicas: Replicas, start_engine: Callable[..., Any], as_processes: bool) -> None:
    """Its loaders and metrics go by replicas, and with `as_processes` so does all else."""
    accelerator.dataloader_config.dispatch_batches = False  # Dispatching would give every rank a part of its own.
    if as_processes:
        accelerator.__class__ = type(type(accelerator).__name__, (_ReplicaView, type(accelerator)), {})
        accelerator.replicas, accelerator.gather, accelerator.reduce = replicas, replicas.gather, replicas.reduce
    else:
        set_device_mesh(accelerator, _Mesh(replicas.members.size))
    accelerator.prepare_data_loader = functools.partial(prepare_loader, accelerator.prepare_data_loader)
    wrap_engine_setup(accelerator, functools.partial(_set_up_engine, accelerator, start_engine, as_processes))
    accelerator.gather_for_metrics = functools.partial(
        _for_metrics, accelerator, replicas, accelerator.gather_for_metrics
    )


@contextmanager
def engine_started_by(start_engine: Callable[..., Any]) -> Iterator[None]:
    """For a library that has no way to be given an mpu: the block's one call of `deepspeed.initialize` goes here."""
    with ExitStack() as stack:

        def redirected(**kwargs: Any) -> Any:
            stack.close()
            return start_engine(**kwargs)

        stack.enter_context(intercept(deepspeed, "initialize", redirected))
        yield


class _ReplicaView:
    replicas: Replicas
    split_between_processes = PartialState.split_between_processes  # which then reads the two counts below

    @property
    def num_processes(self) -> int:
        return self.replicas.peers.size

    @property
    def process_index(self) -> int:
        return self.replicas.peers.rank


class _Mesh:
    """As much of a device mesh as accelerate reads to give `size` neighbouring ranks the same batches."""

    mesh_dim_names = ("tp",)

    def __init__(self, size: int) -> None:
        self.size = lambda: size

    def __getitem__(self, name: str) -> "_Mesh":
        return self


def _set_up_engine(
    accelerator: Any, start_engine: Callable[..., Any], as_processes: bool, set_up: Callable[..., Any], *objects: Any
) -> Any:
    if not any(isinstance(each, torch.nn.Module) for each in objects):  # Loaders come this way too.
        return set_up(*objects)
    with engine_started_by(start_engine):
        results = set_up(*objects)
    for each in results if as_processes else ():
        if isinstance(each, accelerate.scheduler.AcceleratedScheduler):
            each.step = functools.partial(_step_by_replicas, accelerator, each.step)
    return results


def _step_by_replicas(accelerator: Any, step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """It takes a step for each process that the global state counts."""
    with patch_attribute(accelerate.scheduler, "AcceleratorState", lambda: accelerator):
        step(*args, **kwargs)


def _for_metrics(
    accelerator: Any, replicas: Replicas, gather: Callable[..., Any], input_data: Any, use_gather_object: bool = False
) -> Any:
    if use_gather_object or not all(map(torch.is_tensor, tree_leaves(input_data))):
        return gather([] if replicas.members.rank else input_data, use_gather_object=True)
    with patch_attribute(accelerator, "gather", replicas.gather):
        return gather(input_data)
