"""Makes models whose weights are `meta` tensors, which have shapes but no values."""

import copy
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import MethodType
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from deepspeed_alst.models.intercept.recorded import unrecorded
from deepspeed_alst.models.loading.lora import Lora
from deepspeed_alst.models.structure.families import model_class
from deepspeed_alst.models.structure.parts import find_parts, indexers_of, is_unquantized
from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.upstream.module_copy import StructuralCopy
from deepspeed_alst.upstream.torch import autocast_accepts_meta, modules_in, own_weights
from deepspeed_alst.upstream.transformers import bound_forwards, is_own_hook
from deepspeed_alst.upstream.triton import skip_triton_launches


def build_on_meta(config: PreTrainedConfig, dtype: torch.dtype, lora: Lora | None = None) -> nn.Module:
    """Builds the model that the training command would train, without reading or allocating a weight."""
    with torch.device("meta"), _quiet():
        model = model_class(config).from_config(copy.deepcopy(config), dtype=dtype, attn_implementation="eager")
        for indexer in indexers_of(model):
            indexer.requires_grad_(False)
        if lora:
            model = lora.applied_to(model).to(dtype)
        return model.train()


def copy_to_meta(model: PreTrainedModel, forward: Callable[..., Any], keeps_fused_forwards: bool) -> PreTrainedModel:
    """Returns a copy of the model with `meta` weights and buffers, configs of its own, and only transformers' hooks.

    `forward` is the model's forward as it was before `prepare`, and becomes the copy's. The model itself is only read.
    A forward that `kernels` or Liger-Kernel has bound to a module is tried first if `keeps_fused_forwards`. Otherwise,
    or if it fails, the module's class's forward runs.
    """
    modules = modules_in(model)
    if not all(is_unquantized(weight) for module in modules for weight in own_weights(module)):
        raise ValueError("quantized weights do not run on meta tensors")
    fused = [owner for module in modules for owner in bound_forwards(module)]
    # `kernels` keeps some of the fused forwards on modules that are no module's children.
    originals = list(dict.fromkeys([*modules, *fused]))
    structure = StructuralCopy(originals, find_parts(model).configs, _meta_stand_in, keeps_hook=is_own_hook)

    for owner in map(structure.of, fused):
        tried_first = owner.forward if keeps_fused_forwards else None
        # The `kernels` package expects a bound method.
        owner.forward = MethodType(functools.partial(_fused_or_plain_forward, tried_first), owner)
    meta_model = structure.of(model)
    meta_model.forward = structure.of(forward)
    return meta_model


@contextmanager
def dry_run(live_model: nn.Module) -> Iterator[None]:
    """Inside the block, a `copy_to_meta` of `live_model` can run forward and backward without leaving a trace.

    No kernel is launched, the random state is put back, and a forward pass around the block records nothing of it.
    """
    with (
        _quiet(),
        unrecorded(),
        torch.enable_grad(),
        torch.random.fork_rng([], device_type="cpu"),
        autocast_accepts_meta(),
        skip_triton_launches(lambda tensors: None),
        _refusing_calls_of(live_model),
    ):
        yield


def _meta_stand_in(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, nn.Parameter):
        return torch.empty_like(tensor, device="meta")
    values = torch.empty(whole_shape(tensor), dtype=tensor.dtype, device="meta")
    return nn.Parameter(values, tensor.requires_grad)


def _fused_or_plain_forward(fused: Callable[..., Any] | None, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Falls back on the class's forward where a compiled kernel refuses `meta` tensors. It takes no less memory."""
    if fused is not None:
        with suppress(Exception):
            return fused(*args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


def _refusing_calls_of(live_model: nn.Module) -> AbstractContextManager[Any]:
    """Inside the block, this thread's call of a module of `live_model` raises, before any of the module's hooks run.

    A user's code may reach the live model in a way that the copy could not redirect, such as a global variable. Under
    ZeRO-3 that call would start collectives.
    """
    live_modules = set(modules_in(live_model))
    thread = threading.get_ident()

    def refuse(module: nn.Module, args: Any) -> None:
        if module in live_modules and threading.get_ident() == thread:
            raise ValueError(f"a replaced forward calls {type(module).__name__} through a global variable or an object")

    return nn.modules.module.register_module_forward_pre_hook(refuse)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences the libraries, since what they say of `meta` tensors is not true of the user's run."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.warning_once.cache_clear()  # A warning that was silenced here can still be shown later.
