"""Holds the private names of transformers' models."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils.output_capturing import _active_collector, maybe_install_capturing_hooks

from deepspeed_alst.upstream.patching import UpstreamError, require, temporary_attribute


def attention_name(config: PreTrainedConfig) -> str | None:
    """Returns the model's `attn_implementation`."""
    return config._attn_implementation


@contextmanager
def with_attention(config: PreTrainedConfig, name: str) -> Iterator[None]:
    """Inside the block, modules with this config use the attention and the masks that are registered as `name`."""
    with temporary_attribute(config, "_attn_implementation_internal", name):
        if attention_name(config) != name:
            raise UpstreamError("transformers no longer reads a config's _attn_implementation_internal.")
        yield


@contextmanager
def with_loss_function(model: PreTrainedModel, function: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, the model's forward computes its loss with `function`."""
    with temporary_attribute(model, "_loss_function", function):
        if model.loss_function is not function:
            raise UpstreamError("transformers no longer reads a model's _loss_function.")
        yield


def custom_loss_function(model: PreTrainedModel) -> Callable[..., Any] | None:
    """Returns what was assigned to `model.loss_function`, if anything was."""
    return vars(model).get("_loss_function")


def effective_generation_config(
    model: PreTrainedModel, config: GenerationConfig | None, options: dict[str, Any]
) -> tuple[GenerationConfig, dict[str, Any]]:
    """Returns the config that `generate` would follow, and those of the `options` that it would give to the model."""
    return require(model, "_prepare_generation_config")(config, **options)


def uses_attention_interface(model: PreTrainedModel) -> bool:
    return model._can_set_attn_implementation()


def install_recording_hooks(module: torch.nn.Module) -> None:
    """Adds transformers' recording hooks now. It would add them at their first use, when hooks may be swapped out."""
    for part in module.modules():
        if isinstance(part, PreTrainedModel):
            maybe_install_capturing_hooks(part)


def is_input_gradient_hook(hook: Any) -> bool:
    """Tells whether this is the hook of `enable_input_require_grads`, which checkpointing puts on every embedding."""
    return getattr(hook, "__name__", None) == "make_inputs_require_grads"


def is_own_hook(hook: Any) -> bool:
    """Tells whether transformers itself put this hook on a module, as it does to record router logits."""
    return (getattr(hook, "__module__", None) or "").startswith("transformers.")


def bound_forwards(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Returns the module, and any holder of its kernel functions, if `use_kernels` or Liger has rebound its forward."""
    owners = [module, *vars(module).get("_kernel_funcs", {}).values()]
    return [owner for owner in owners if isinstance(vars(owner).get("forward"), MethodType)]


def active_recordings() -> dict[str, list[Any]]:
    """Returns the lists that the model's hooks add outputs to, such as router logits."""
    return _active_collector.get() or {}


def selected_states(recordings: dict[str, Any], states: list[Any]) -> list[Any]:
    """Returns the next hidden states to record, with None for those that `output_hidden_states` does not select."""
    selection = recordings.get("_hidden_states_layers")
    if selection is None:
        return states
    first = len(recordings["hidden_states"])
    return [state if index in selection else None for index, state in enumerate(states, first)]


@contextmanager
def recording_into(recordings: dict[str, list[Any]]) -> Iterator[None]:
    """Inside the block, the model's hooks add to these lists."""
    token = _active_collector.set(recordings)
    try:
        yield
    finally:
        _active_collector.reset(token)
