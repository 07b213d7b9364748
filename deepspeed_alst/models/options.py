"""Handles the arguments of a model call that are not sharded, and are either passed on to the model or refused."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from deepspeed_alst.batch.documents import BOUNDARY_KEYS, MEDIA
from deepspeed_alst.trees import Opaque, tensors_in, with_tensors
from deepspeed_alst.upstream.torch import tree_leaves

# A sharded pass handles these arguments itself, so the model never gets the caller's values.
_CONSUMED_ARGUMENTS = (
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    *BOUNDARY_KEYS,
    "labels",
    "shift_labels",
    "ignore_index",
    "num_items_in_batch",
    "logits_to_keep",
)


def pass_through_options(model: PreTrainedModel, call: Mapping[str, Any], parameter_names: set[str]) -> dict[str, Any]:
    """Returns the arguments that the model gets beside its shard. `parameter_names` are those of its `forward`."""
    if call.get("output_attentions", getattr(model.config, "output_attentions", False)):
        raise ValueError("output_attentions needs a sequence-by-sequence matrix, which is never built. Turn it off.")
    options: dict[str, Any] = {"use_cache": False, "return_dict": True}
    if "skip_logits" in parameter_names:  # Liger-Kernel's forward would compute the loss on this shard alone.
        options["skip_logits"] = False
    for name, value in call.items():
        if name not in _CONSUMED_ARGUMENTS and name not in options:
            options[name] = _without_unsharded_tensors(name, value, is_declared=name in parameter_names)
    return options


def _without_unsharded_tensors(argument: str, value: Any, is_declared: bool) -> Any:
    """Returns `value` with a stand-in for each tensor in it. Raises `ValueError` if the model is sure to use one."""
    tensors = tensors_in(value)
    if not tensors:
        return value
    if MEDIA.search(argument):
        raise ValueError(
            f"{argument} cannot be sharded. Audio and cross-attention are refused, and images need a model from "
            "AutoModelForImageTextToText."
        )
    if is_declared:
        raise _cannot_shard(argument)
    return with_tensors(value, [_UnshardedTensor.for_argument(argument) for _ in tensors])


class _UnshardedTensor(Opaque):
    """An `_UnshardedTensor` stands in for a tensor argument that we do not know how to shard.

    The argument may be just a column of the user's data set, so only using it is an error.
    """

    argument: str

    @classmethod
    def for_argument(cls, argument: str) -> Tensor:
        stand_in = torch.empty(0).as_subclass(cls)
        stand_in.argument = argument
        return stand_in

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        used = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        raise _cannot_shard(used.argument)


def _cannot_shard(argument: str) -> ValueError:
    return ValueError(f"The argument {argument} cannot be sharded. Remove it from the batch.")
