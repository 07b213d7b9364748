"""Holds the private functions of FlashAttention 2, 3 and 4, and the differences between their arguments.

The packages' public functions hide the backward pass that takes an output and a log-sum-exp from the caller. Merging
blocks needs that backward pass, so this file calls the two private functions beneath the public ones.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from deepspeed_alst.upstream.patching import require
from deepspeed_alst.upstream.torch import signature_of

Arguments = dict[str, Any]  # keyword arguments, named as in FlashAttention-2


class FlashInterface:
    """A `FlashInterface` calls the private forward and backward functions of one generation of FlashAttention.

    `module` is the module that `module_name` names, or a kernel from the hub that has the same functions.
    """

    module_name: str
    _forward_name: str
    _backward_name: str

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    @classmethod
    def is_provided_by(cls, module: ModuleType) -> bool:
        """Tells whether a module has this generation's backward function."""
        return hasattr(module, cls._backward_name)

    def forward(self, arguments: Arguments) -> Sequence[Tensor]:
        """Returns a sequence that starts with the output and the log-sum-exp."""
        return self._call(self._forward_name, arguments)

    def backward(self, arguments: Arguments) -> Sequence[Tensor]:
        """Returns the gradients of q, k and v, which the package writes into tensors that its caller allocates."""
        grads = {f"d{name}": arguments[name].new_empty(arguments[name].shape) for name in ("q", "k", "v")}
        self._call(self._backward_name, arguments | grads)
        return list(grads.values())

    def _with_own_names(self, arguments: Arguments) -> Arguments:
        """Returns the arguments, plus those that this generation names or spells differently."""
        return arguments

    def _call(self, function_name: str, arguments: Arguments) -> Any:
        """Calls a private function with the arguments that its signature lists, as signatures vary by release."""
        function = require(self._module, function_name)
        window = (arguments["window_size_left"], arguments["window_size_right"])  # Older releases take one pair.
        arguments = self._with_own_names({**arguments, "window_size": window})
        accepted = {}
        for name, parameter in _parameters(function).items():
            if name in arguments:
                accepted[name] = arguments[name]
            elif parameter.default is parameter.empty:
                accepted[name] = None  # Some releases give their optional tensors no default.
        return function(**accepted)


class Flash2Interface(FlashInterface):
    """Calls the `flash-attn` package (flash_attn/flash_attn_interface.py)."""

    module_name = "flash_attn.flash_attn_interface"
    _forward_name = "_flash_attn_varlen_forward"
    _backward_name = "_flash_attn_varlen_backward"


class Flash3Interface(FlashInterface):
    """Calls the `flash-attn-3` package (hopper/flash_attn_interface.py)."""

    module_name = "flash_attn_interface"
    _forward_name = "_flash_attn_forward"
    _backward_name = "_flash_attn_backward"

    def _with_own_names(self, arguments: Arguments) -> Arguments:
        # Since its functions became custom operators, the backward one has this name for `causal`.
        return {**arguments, "is_causal": arguments["causal"]}


class Flash4Interface(FlashInterface):
    """Calls the `flash-attn-4` package (flash_attn/cute/interface.py)."""

    module_name = "flash_attn.cute.interface"
    _forward_name = "_flash_attn_fwd"
    _backward_name = "_flash_attn_bwd"

    def forward(self, arguments: Arguments) -> Sequence[Tensor]:
        return super().forward({**arguments, "return_lse": True})

    def backward(self, arguments: Arguments) -> Sequence[Tensor]:
        return super().backward({**arguments, "lse": arguments["softmax_lse"]})

    def _with_own_names(self, arguments: Arguments) -> Arguments:
        # An unbounded side of the window is None here, and `causal` alone bounds the right side.
        left = arguments["window_size_left"]
        return {**arguments, "window_size_left": None if left < 0 else left, "window_size_right": None}


@functools.cache
def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return signature_of(function).parameters
