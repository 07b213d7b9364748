"""Starting DeepSpeed's engine, with a message for each way in which it refuses a config."""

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
from torch import nn

from deepspeed_alst.config import read_settings, weight_dtype, zero_stage
from deepspeed_alst.parallel.mpu import Mpu
from deepspeed_alst.runtime.prepare import initialize
from deepspeed_alst.train.optimizer import parameter_groups, torch_schedule
from deepspeed_alst.upstream.patching import raised_inside

_MONITORS = ("tensorboard", "wandb", "csv_monitor", "comet")


def try_config(config: dict[str, Any]) -> None:
    """Starts an engine on one small layer, so that a config is refused before a large model has loaded."""
    trial = copy.deepcopy({key: value for key, value in config.items() if key not in _MONITORS})
    with _explained():
        # Monitors would open runs of their own, and ZeRO would allocate its buckets and its files on disk.
        get_monitor_config(config)
        get_zero_config(copy.deepcopy(config))
        if isinstance(zero := trial.get("zero_optimization"), dict):
            zero["reduce_bucket_size"] = 1024
            for offload in (zero.get("offload_param"), zero.get("offload_optimizer")):
                if offload and offload.get("device") == "nvme":
                    offload["device"] = "cpu"
        mpu = Mpu(read_settings(config), config)
        layer = nn.Linear(64, mpu.world.size * 8)
        options = {"model_parameters": parameter_groups(layer, False), "lr_scheduler": torch_schedule(config)}
        deepspeed.initialize(model=layer, config=trial, mpu=mpu, **options)[0].destroy()


def start_engine(model: nn.Module, config: dict[str, Any], first_version: int) -> Any:
    """`first_version` is the format in which the run began."""
    groups, wide = parameter_groups(model, decay_all=first_version == 1), {}
    if first_version >= 5 and zero_stage(config) < 3 and weight_dtype(config) != torch.float32:
        # transformers keeps some weights in fp32, such as a router's bias. Only ZeRO-3 would leave them so.
        frozen = (weight for weight in model.parameters() if not weight.requires_grad)
        wide = {weight: weight.data for weight in frozen if weight.dtype == torch.float32}
    with _explained():
        engine = initialize(model=model, config=config, model_parameters=groups, lr_scheduler=torch_schedule(config))[0]
    for weight, values in wide.items():
        weight.data = values.to(weight.device)
    return engine


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if raised_inside(error, "deepspeed.ops.op_builder"):
            raise ValueError(
                "DeepSpeed could not compile its own Adam, which needs a C++ compiler and the CUDA toolkit that torch "
                'was built with. Install those, or take torch\'s Adam: add "torch_adam": true to optimizer.params, and '
                f'with offload_optimizer also "zero_force_ds_cpu_optimizer": false. The build said: {error}'
            ) from None
        # DeepSpeed checks its config by assertions, and by calling the optimizer and the schedule with their params.
        raiser = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1].f_globals["__name__"]
        is_refusal = isinstance(error, AssertionError | TypeError | ZeRORuntimeException | DeepSpeedConfigError)
        if not (isinstance(error, ValidationError) or (is_refusal and raiser.startswith("deepspeed."))):
            raise
        raise ValueError(f"DeepSpeed cannot start with this config. Change --deepspeed_config: {error}") from None
