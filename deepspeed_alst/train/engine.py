"""Starts DeepSpeed's engine, with a message for each way in which DeepSpeed refuses a config."""

import copy
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.monitor.config import get_monitor_config
from deepspeed.runtime.config import DeepSpeedConfigError
from deepspeed.runtime.zero.config import get_zero_config
from deepspeed.runtime.zero.utils import ZeRORuntimeException
from pydantic import ValidationError
from torch import Tensor, nn

from deepspeed_alst.config import read_settings, weight_dtype, zero_stage
from deepspeed_alst.parallel.mpu import Mpu
from deepspeed_alst.runtime.prepare import initialize
from deepspeed_alst.train.compatibility import Compatibility
from deepspeed_alst.train.optimizer import parameter_groups, torch_schedule
from deepspeed_alst.upstream.patching import raised_inside

_MONITORS = ("tensorboard", "wandb", "csv_monitor", "comet")


def try_config(config: dict[str, Any]) -> None:
    """Starts an engine on one small layer, so that a bad config is refused before a large model has loaded."""
    with _explaining_errors():
        # The trial changes these sections, so DeepSpeed's own parsers check them as the user wrote them.
        get_monitor_config(config)
        get_zero_config(copy.deepcopy(config))
        trial_config = _without_side_effects(config)
        mpu = Mpu(read_settings(config), config)
        layer = nn.Linear(64, mpu.world.size * 8)
        engine, *_ = deepspeed.initialize(
            model=layer,
            config=trial_config,
            mpu=mpu,
            model_parameters=parameter_groups(layer, decay_all=False),
            lr_scheduler=torch_schedule(config),
        )
        engine.destroy()


def _without_side_effects(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy under which no monitor opens a run, and ZeRO allocates no large buckets and no files on disk."""
    trial_config = copy.deepcopy({key: value for key, value in config.items() if key not in _MONITORS})
    zero = trial_config.get("zero_optimization")
    if isinstance(zero, dict):
        zero["reduce_bucket_size"] = 1024
        for offload in (zero.get("offload_param"), zero.get("offload_optimizer")):
            if offload and offload.get("device") == "nvme":
                offload["device"] = "cpu"
    return trial_config


def start_engine(model: nn.Module, config: dict[str, Any], compatibility: Compatibility) -> Any:
    """Prepares the model for sequence parallelism, and returns DeepSpeed's engine around it."""
    groups = parameter_groups(model, decay_all=compatibility.decays_all_weights)
    # transformers keeps some frozen weights in fp32, such as a router's bias. Below ZeRO-3, DeepSpeed casts every
    # weight to the run's precision, so their values are put back afterwards.
    fp32_values: dict[nn.Parameter, Tensor] = {}
    if compatibility.keeps_frozen_weights and zero_stage(config) < 3 and weight_dtype(config) != torch.float32:
        for weight in model.parameters():
            if not weight.requires_grad and weight.dtype == torch.float32:
                fp32_values[weight] = weight.data
    with _explaining_errors():
        engine = initialize(model=model, config=config, model_parameters=groups, lr_scheduler=torch_schedule(config))[0]
    for weight, values in fp32_values.items():
        weight.data = values.to(weight.device)
    return engine


@contextmanager
def _explaining_errors() -> Iterator[None]:
    """Turns a failed build of DeepSpeed's optimizer, or a refusal of the config, into a `ValueError` with its cure."""
    try:
        yield
    except Exception as error:
        if raised_inside(error, "deepspeed.ops.op_builder"):
            raise ValueError(
                "DeepSpeed could not compile its own Adam, which needs a C++ compiler and the CUDA toolkit that torch "
                'was built with. Install those, or take torch\'s Adam: add "torch_adam": true to optimizer.params, and '
                f'with offload_optimizer also "zero_force_ds_cpu_optimizer": false. The build said: {error}'
            ) from None
        if _is_refusal_of_config(error):
            raise ValueError(f"DeepSpeed cannot start with this config. Change --deepspeed_config: {error}") from None
        raise


def _is_refusal_of_config(error: Exception) -> bool:
    if isinstance(error, ValidationError):
        return True
    # DeepSpeed also checks its config by assertions, and by calling the optimizer and the schedule with their params.
    if not isinstance(error, AssertionError | TypeError | ZeRORuntimeException | DeepSpeedConfigError):
        return False
    raising_frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    return raising_frame.f_globals["__name__"].startswith("deepspeed.")
