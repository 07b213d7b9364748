"""Checking an attention function that a user put in the model's place for one, since ours runs instead."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from deepspeed_alst.kernels.base import Block
from deepspeed_alst.kernels.math import MathKernel
from deepspeed_alst.models.intercept.attention import read_attention_call
from deepspeed_alst.upstream.transformers import attention_name

_LIBRARIES = ("transformers.", "deepspeed_alst.", "deepspeed.")
_TOLERANCE = {4: 1e-3, 2: 0.03}  # by the dtype's size


class OwnAttention:
    """Make it before attention is intercepted. The functions of transformers and of hub kernels are trusted."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._name = attention_name(model.config.get_text_config()) or "eager"
        self._compared: set[nn.Module] = set()

    @torch.no_grad()
    def compare(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Raise `ValueError` unless the model's own function is plain attention on the arguments of this call."""
        function = self._function_of(module)
        if function is None or module in self._compared:
            return
        self._compared.add(module)
        call = read_attention_call(module, *args, **kwargs)
        options = {**kwargs, "dropout": 0.0, "attention_mask": None}
        got = function(module, *args[:3], options.pop("attention_mask"), **options)[0][0].transpose(0, 1)
        whole = slice(0, call.q.shape[1])
        # Without a mask, some functions are causal and others leave that to the mask.
        for causal in (True, False):
            softmax = type(call.softmax)(call.softmax.scale, call.softmax.softcap)
            out, lse = MathKernel().forward(call.q, call.k, call.v, Block(whole, whole, causal, None), softmax)
            out = out if call.sinks is None else out * (lse - call.sinks[:, None]).sigmoid()[..., None]
            if got.shape == out.shape and (got - out).norm() <= _TOLERANCE.get(got.itemsize, 1e-3) * out.norm():
                return
        raise ValueError(
            f"The model's attention function {function.__name__} does not compute plain attention, and a sharded model "
            'would not call it. Load the model with attn_implementation="sdpa", or train it without sharding.'
        )

    def _function_of(self, module: nn.Module) -> Callable[..., Any] | None:
        if self._name == "eager":
            function = getattr(sys.modules.get(type(module).forward.__module__), "eager_attention_forward", None)
        else:
            function = None if "/" in self._name else ALL_ATTENTION_FUNCTIONS.get(self._name)
        home = getattr(getattr(function, "func", function), "__module__", None) or ""
        return None if home.startswith(_LIBRARIES) else function
