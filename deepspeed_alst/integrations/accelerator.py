"""Makes an `Accelerator` treat each replica as it would treat one device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.scheduler import AcceleratedScheduler

from deepspeed_alst.config import SECTION, ConfigSource, Settings, load_config, read_settings
from deepspeed_alst.integrations.pixels import prepare_loader
from deepspeed_alst.integrations.replicas import Replicas
from deepspeed_alst.parallel.groups import world_group
from deepspeed_alst.parallel.launch import start_distributed
from deepspeed_alst.runtime.prepare import initialize
from deepspeed_alst.upstream import accelerate as upstream
from deepspeed_alst.upstream.deepspeed import initialize_redirected
from deepspeed_alst.upstream.torch import tree_leaves


def prepare_accelerator(accelerator: Accelerator) -> Accelerator:
    """Makes the accelerator follow the `sequence_parallel` section of its DeepSpeed config, and returns it.

    Call this before `accelerator.prepare`. The accelerator then counts a replica as one process, in its loaders,
    schedulers, gathers and `num_processes`.
    """
    if upstream.has_redefined_processes(accelerator):
        return accelerator
    if accelerator.deepspeed_plugin is None:
        raise ValueError(f"This Accelerator needs a DeepSpeedPlugin whose config has a {SECTION} section.")
    if accelerator.deepspeed_engine_wrapped is not None:
        raise ValueError("This Accelerator has prepared a model already. Call prepare_accelerator before its prepare.")
    upstream.count_cpu_ranks()
    settings = settings_for_launch(accelerator.deepspeed_plugin.deepspeed_config, accelerator.num_processes)

    def start_engine(**kwargs: Any) -> Any:
        if read_settings(load_config(kwargs["config_params"])).size != settings.size:
            raise ValueError(f"Every DeepSpeedPlugin of this Accelerator needs {SECTION}.size {settings.size}.")
        return initialize(**kwargs)

    adapt_accelerator(accelerator, Replicas(settings.size), start_engine, counts_replicas=True)
    return accelerator


def settings_for_launch(config: ConfigSource, num_processes: int) -> Settings:
    """Returns the config's section, after checking it and accelerate's `num_processes` against the launched ranks."""
    settings = read_settings(load_config(config))
    start_distributed()
    if num_processes != world_group().size:
        raise ValueError(
            f"accelerate counts {num_processes} of the {world_group().size} ranks. Start the program with "
            "`deepspeed your_script.py`, and give accelerate the DeepSpeed config when you first set it up."
        )
    if num_processes % settings.size:
        raise ValueError(f"{SECTION}.size {settings.size} must divide the world size {num_processes}.")
    return settings


def adapt_accelerator(
    accelerator: Accelerator, replicas: Replicas, start_engine: Callable[..., Any], *, counts_replicas: bool
) -> None:
    """Makes the accelerator's loaders and `gather_for_metrics` go by replicas, and `start_engine` start its engine.

    With `counts_replicas`, its `num_processes`, `process_index`, `gather`, `reduce` and schedulers go by replicas too.
    """
    upstream.disable_batch_dispatch(accelerator)
    if counts_replicas:
        upstream.redefine_processes(
            accelerator, count=replicas.count, index=replicas.peers.rank, gather=replicas.gather, reduce=replicas.reduce
        )
    else:
        upstream.share_batches(accelerator, replicas.members.size)
    upstream.wrap_loader_setup(accelerator, prepare_loader)
    upstream.wrap_engine_setup(accelerator, functools.partial(_set_up_engine, accelerator, start_engine))
    upstream.wrap_gather_for_metrics(accelerator, functools.partial(_gather_for_metrics, accelerator, replicas))


def _set_up_engine(
    accelerator: Accelerator, start_engine: Callable[..., Any], set_up: Callable[..., Any], *objects: Any
) -> Any:
    """Runs accelerate's `set_up` on the arguments of `accelerator.prepare`, with our way to start the engine."""
    if not any(isinstance(item, torch.nn.Module) for item in objects):  # A loader may be prepared on its own.
        return set_up(*objects)
    with initialize_redirected(start_engine):
        prepared = set_up(*objects)
    if upstream.has_redefined_processes(accelerator):
        for item in prepared:
            if isinstance(item, AcceleratedScheduler):
                upstream.step_once_per_process(item, accelerator)
    return prepared


def _gather_for_metrics(
    accelerator: Accelerator,
    replicas: Replicas,
    gather_for_metrics: Callable[..., Any],
    input_data: Any,
    use_gather_object: bool = False,
) -> Any:
    """Runs accelerate's `gather_for_metrics` so that each replica contributes its data once."""
    if use_gather_object or not all(map(torch.is_tensor, tree_leaves(input_data))):
        # accelerate concatenates lists from all ranks, so only the first rank of a replica may give its items.
        return gather_for_metrics(input_data if replicas.is_leader else [], use_gather_object=True)
    with upstream.gather_replaced(accelerator, replicas.gather):
        return gather_for_metrics(input_data)
