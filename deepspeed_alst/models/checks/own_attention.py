"""Checks that an attention function which a user gave the model is plain attention, since ours runs instead."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from deepspeed_alst.attention.call import AttentionCall
from deepspeed_alst.kernels.base import Block, SoftmaxOptions
from deepspeed_alst.kernels.math import MathKernel
from deepspeed_alst.models.intercept.attention import read_attention_call
from deepspeed_alst.models.structure.parts import is_from_packages
from deepspeed_alst.upstream.transformers import attention_name

_TRUSTED_PACKAGES = ("transformers", "deepspeed_alst", "deepspeed")
_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 0.03


class OwnAttentionCheck:
    """An `OwnAttentionCheck` compares a user's attention function with ours, once for each attention module.

    It must be made before attention is intercepted, which hides the name of the model's function. The functions of
    transformers and of hub kernels are trusted.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._implementation = attention_name(model.config.get_text_config()) or "eager"
        self._compared_modules: set[nn.Module] = set()

    @torch.no_grad()
    def compare(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Raises `ValueError` unless the user's function is plain attention on the arguments of this call."""
        function = self._users_function(module)
        if function is None or module in self._compared_modules:
            return
        self._compared_modules.add(module)
        call = read_attention_call(module, *args, **kwargs)

        options = {name: value for name, value in kwargs.items() if name != "attention_mask"} | {"dropout": 0.0}
        query, key, value = args[:3]
        output = function(module, query, key, value, None, **options)[0]  # `[1, tokens, heads, dim]`
        output = output[0].transpose(0, 1)
        tolerance = _HALF_PRECISION_TOLERANCE if output.itemsize == 2 else _TOLERANCE
        # Given no mask, some functions are causal, and others leave that to the mask.
        for causal in (True, False):
            expected = _plain_attention(call, causal)
            if output.shape == expected.shape and (output - expected).norm() <= tolerance * expected.norm():
                return
        raise ValueError(
            f"The model's attention function {function.__name__} does not compute plain attention, and a sharded model "
            'would not call it. Load the model with attn_implementation="sdpa", or train it without sharding.'
        )

    def _users_function(self, module: nn.Module) -> Callable[..., Any] | None:
        """Returns the attention function that `module` would call, or None if that function is trusted."""
        if "/" in self._implementation:  # This names a hub kernel.
            return None
        if self._implementation == "eager":
            modeling_file = sys.modules.get(type(module).forward.__module__)
            function = getattr(modeling_file, "eager_attention_forward", None)
        else:
            function = ALL_ATTENTION_FUNCTIONS.get(self._implementation)
        return None if is_from_packages(function, _TRUSTED_PACKAGES) else function


def _plain_attention(call: AttentionCall, causal: bool) -> Tensor:
    """Returns the call's attention without dropout or a window, `[heads, tokens, dim]`."""
    tokens = slice(0, call.q.shape[1])
    softmax = SoftmaxOptions(call.softmax.scale, call.softmax.softcap)
    output, lse = MathKernel().forward(call.q, call.k, call.v, Block(tokens, tokens, causal, None), softmax)
    if call.sinks is None:
        return output
    return output * (lse - call.sinks[:, None]).sigmoid()[..., None]
