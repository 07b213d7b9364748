"""Has the methods of one model instance call the patch that `prepare` attaches to it for good.

The methods look the patch up on the model at each call. So a copy of the model calls its own copy of the patch, and a
model that is prepared again needs only a new patch.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from deepspeed_alst.models.structure.parts import find_parts

_PATCH_ATTRIBUTE = "_sequence_parallel"


def attach_patch(model: PreTrainedModel, patch: Any) -> None:
    vars(model)[_PATCH_ATTRIBUTE] = patch


def patch_of(model: PreTrainedModel) -> Any:
    """Returns the `PreparedModel` that is attached to the model, or None."""
    return vars(model).get(_PATCH_ATTRIBUTE)


def replace_methods(model: PreTrainedModel, decoder_hook: Callable[..., None]) -> None:
    """Routes the model's `forward` and `generate` to its patch, and hooks the patch's `decoder_hook` on its decoder."""
    model.forward = _method_that_calls_patch(model, "forward", looks_like=model.forward)
    if getattr(model, "generate", None) is not None:
        model.generate = _method_that_calls_patch(model, "generate", looks_like=model.generate)
    decoder = find_parts(model).decoder
    if decoder is not model:
        decoder.register_forward_hook(_method_that_calls_patch(model, decoder_hook.__name__, looks_like=decoder_hook))


def _method_that_calls_patch(model: nn.Module, name: str, looks_like: Callable[..., Any]) -> Any:
    """Returns a method of `model` that calls the method `name` of its patch.

    The method shows the name and the signature of `looks_like`, since trainers inspect them.
    """

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return getattr(patch_of(self), name)(*args, **kwargs)

    signature = inspect.signature(looks_like)
    parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY), *signature.parameters.values()]
    functools.update_wrapper(method, looks_like, updated=())
    del method.__wrapped__  # type: ignore[attr-defined]  # Unwrapping must not lead past the patch.
    method.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return types.MethodType(method, model)
