"""Models with `meta` tensors for weights, which have shapes but no values."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import MethodType
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig

from deepspeed_alst.models.checks.stand_ins import is_plain
from deepspeed_alst.models.intercept.recorded import unrecorded
from deepspeed_alst.models.loading.lora import Lora
from deepspeed_alst.models.structure.families import model_class
from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.upstream.torch import copy_hooks, state_restored, with_buffers, with_hooks, with_weights
from deepspeed_alst.upstream.transformers import bound_forwards, is_own_hook


def build_on_meta(config: PreTrainedConfig, dtype: torch.dtype, lora: Lora | None = None) -> nn.Module:
    """Builds the model that the training command would train, without reading or allocating a weight."""
    with torch.device("meta"), _quiet():
        model = model_class(config).from_config(copy.deepcopy(config), dtype=dtype, attn_implementation="eager")
        return (lora.applied_to(model).to(dtype) if lora else model).train()


@contextmanager
def on_meta(model: nn.Module, keeps_fused_forwards: bool) -> Iterator[None]:
    """Inside the block the model has `meta` weights and buffers, and no hooks but transformers' own."""
    if not all(map(is_plain, model.parameters())):
        raise ValueError("quantized weights do not run on meta tensors")
    stand_ins = {
        weight: nn.Parameter(torch.empty(whole_shape(weight), dtype=weight.dtype, device="meta"), weight.requires_grad)
        for weight in model.parameters()
    }
    with ExitStack() as stack:
        stack.enter_context(_quiet())
        stack.enter_context(unrecorded())
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.random.fork_rng([], device_type="cpu"))
        stack.enter_context(patch_attribute(torch, "autocast", functools.partial(_autocast, torch.autocast)))
        for module in model.modules():
            stack.enter_context(state_restored(module))
            stack.enter_context(with_hooks(module, copy_hooks(module, without=lambda hook: not is_own_hook(hook))))
            own = module.named_parameters(recurse=False, remove_duplicate=False)
            stack.enter_context(with_weights(module, {name: stand_ins[weight] for name, weight in own}))
            stack.enter_context(with_buffers(module, lambda buffer: buffer.to("meta")))
            for owner in bound_forwards(module):
                forward = functools.partial(_fused_or_own, owner.forward if keeps_fused_forwards else None)
                # The `kernels` package expects a bound method.
                stack.enter_context(patch_attribute(owner, "forward", MethodType(forward, owner)))
        yield


def _autocast(real: Callable[..., Any], device_type: str, *args: Any, **kwargs: Any) -> Any:
    """Torch has no autocast for `meta`, and PEFT's adapter for experts turns it off on its weight's device."""
    return nullcontext() if device_type == "meta" else real(device_type, *args, **kwargs)


def _fused_or_own(fused: Callable[..., Any] | None, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Compiled kernels refuse `meta` tensors. The class's own code, which they replace, takes no less memory."""
    if fused is not None:
        with suppress(Exception):
            return fused(*args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


@contextmanager
def _quiet() -> Iterator[None]:
    """What the libraries say of `meta` tensors is not true of the user's run."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.warning_once.cache_clear()
