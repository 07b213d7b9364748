"""Checks a model and a DeepSpeed config, and makes the model train on shards of each batch."""

import inspect
import logging
import os
import tempfile
import warnings
from typing import Any

import deepspeed
import torch
from torch import nn

from deepspeed_alst.batch.loader import wrap_loader
from deepspeed_alst.config import PINS, ConfigSource, Settings, load_config, read_settings, weight_dtype, zero_stage
from deepspeed_alst.models.forward.prepared import PreparedModel
from deepspeed_alst.models.forward.wrapper import Wrapper
from deepspeed_alst.models.intercept.attention import choose_kernels
from deepspeed_alst.models.structure.families import check_model
from deepspeed_alst.models.structure.parts import HeadKind, find_parts, language_model
from deepspeed_alst.parallel.collectives import gather_objects, raise_on_all_ranks
from deepspeed_alst.parallel.groups import local_device, world_group
from deepspeed_alst.parallel.launch import start_distributed
from deepspeed_alst.parallel.mpu import Mpu
from deepspeed_alst.planner.job.budget import Budget
from deepspeed_alst.runtime.guard import PassChecks, guard_steps, uses_fp16
from deepspeed_alst.upstream.torch import set_allocator
from deepspeed_alst.upstream.transformers import attention_name
from deepspeed_alst.upstream.versions import warn_of_newer_versions

_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def prepare(model: nn.Module, config: ConfigSource) -> Mpu:
    """Makes this model instance take whole batches and run on shards, and returns the mpu for `deepspeed.initialize`.

    `config` is whatever `deepspeed.initialize` accepts. Every rank must call this, and all raise if one does.
    """
    warn_of_newer_versions()
    start_distributed()
    with raise_on_all_ranks(world_group()):
        config = load_config(config)
        settings = read_settings(config)
        inner = language_model(model)  # `model` may be PEFT's or the user's own module around this one.
        check_model(inner, settings)
        kernels = choose_kernels(settings.attention_backend, attention_name(inner.config.get_text_config()))
        kernels.check_named(local_device())
        _check_adapters(model, settings)
        _check_backend(config)
        _check_offload_folder(settings.activation_offload.nvme_path)
    _check_same_on_all_ranks(settings, config)

    mpu = Mpu(settings, config)
    mpu.has_prompt = any(hasattr(module, "prompt_encoder") for module in model.modules())
    mpu.predicts_tokens = find_parts(inner).head_kind is HeadKind.LANGUAGE
    # `Wrapper` and `PreparedModel` attach themselves to the module that they are given.
    if settings.size > 1 and model is not inner:
        Wrapper(model, inner, settings.size)
    PreparedModel(inner, mpu, PassChecks(model, mpu, uses_fp16(config)), Budget(model, mpu), kernels)

    _show_log()
    _use_expandable_segments()
    if settings.debug_skip_attention:
        warnings.warn("debug_skip_attention is on: only the last layer attends, so the loss is wrong.", stacklevel=2)
    return mpu


def initialize(*args: Any, **kwargs: Any) -> tuple[Any, Any, Any, Any]:
    """Calls `deepspeed.initialize` with these arguments, and applies `prepare`, `guard_steps` and `wrap_loader`."""
    arguments = inspect.signature(deepspeed.initialize).bind(*args, **kwargs).arguments
    if arguments.get("mpu") is not None:
        raise ValueError("deepspeed_alst.initialize makes its own mpu. Remove the mpu argument.")
    config_from_flags = getattr(arguments.get("args"), "deepspeed_config", None)
    config = arguments.get("config") or arguments.get("config_params") or config_from_flags
    if config is None or arguments.get("model") is None:
        raise ValueError("deepspeed_alst.initialize needs a model and a config.")

    start_distributed(**{key: arguments[key] for key in ("distributed_port", "dist_init_required") if key in arguments})
    mpu = prepare(arguments["model"], config)
    arguments["mpu"] = mpu
    if config_from_flags is None:  # DeepSpeed refuses a config that is given both ways.
        arguments["config"] = load_config(config)
    engine, optimizer, loader, scheduler = deepspeed.initialize(**arguments)
    guard_steps(engine)
    if loader is not None:
        loader = wrap_loader(loader, mpu)
    return engine, optimizer, loader, scheduler


def _check_same_on_all_ranks(settings: Settings, config: dict[str, Any]) -> None:
    """Raises `ValueError` on every rank if the ranks disagree on a value that shapes their collectives."""
    values = {
        **settings.model_dump(exclude={"activation_offload"}),  # Each node may offload to a folder of its own.
        **{key: config.get(key) for key in _BATCH_KEYS},
        "activation_offload": settings.activation_offload.device,
        "the list of keys that pin a choice": [key for key in PINS if key in settings.model_fields_set],
        "zero_optimization.stage": zero_stage(config),
        "the precision": weight_dtype(config),
    }
    values_by_rank = gather_objects(values, world_group())
    for rank, rank_values in enumerate(values_by_rank):
        for key, expected in values_by_rank[0].items():
            if rank_values[key] != expected:
                raise ValueError(
                    f"The config differs between ranks: {key} is {expected!r} on rank 0 and {rank_values[key]!r} on "
                    f"rank {rank}. Give every node the same file."
                )


def _check_adapters(model: nn.Module, settings: Settings) -> None:
    """Refuses the PEFT adapters that cannot be exact and whose code lies outside the checked language model."""
    peft_model = next((module for module in model.modules() if hasattr(module, "peft_config")), None)
    if peft_model is None:
        return
    adapters: Any = peft_model.peft_config
    for name, adapter in adapters.items():
        if settings.size > 1 and getattr(adapter, "orth_reg_weight", None):
            raise ValueError(
                f"The adapter {name} is an AdaLoRA, whose orthogonality term every rank would add whole. "
                "Set its orth_reg_weight to 0, or use LoRA."
            )
        if adapter.is_adaption_prompt:
            raise ValueError(f"The adapter {name} is an adaption prompt, which attends in its own code. Use LoRA.")
        if hasattr(adapter, "prefix_projection"):
            raise ValueError(
                f"The adapter {name} is a prefix, which needs a key-value cache. Use prompt tuning or LoRA."
            )


def _check_backend(config: dict[str, Any]) -> None:
    """Refuses ZeRO-3's reduce-scatter over gloo on GPUs.

    For gloo, DeepSpeed stages a GPU's tensors on the host, and copies the input back over an in-place result.
    """
    if local_device().type != "cuda" or torch.distributed.get_backend() != "gloo" or world_group().size == 1:
        return
    if zero_stage(config) == 3 and config["zero_optimization"].get("reduce_scatter", True):
        raise ValueError(
            "Over gloo on GPUs, ZeRO-3's reduce-scatter loses the other ranks' gradients. Use NCCL, or set "
            "zero_optimization.reduce_scatter to false."
        )


def _check_offload_folder(folder: str | None) -> None:
    if folder is None:
        return
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"Cannot write to activation_offload.nvme_path: {error}. Name a writable folder.") from None


def _show_log() -> None:
    """Shows this package's few log lines, which say what runs, unless the program has set up logging itself."""
    logger = logging.getLogger("deepspeed_alst")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())


def _use_expandable_segments() -> None:
    """Turns on the CUDA allocator's expandable segments, unless the user has configured the allocator.

    Sequence lengths that change from step to step would otherwise fragment its memory.
    """
    is_configured = any(os.environ.get(name) for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    if torch.cuda.is_available() and not is_configured:
        set_allocator("expandable_segments:True")
