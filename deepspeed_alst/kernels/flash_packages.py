"""Wraps FlashAttention 2, 3 and 4, each from its own package or from a kernel on the Hugging Face hub."""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from deepspeed_alst.kernels.base import Problem
from deepspeed_alst.kernels.flash import FlashKernel
from deepspeed_alst.upstream.flash_attention import (
    Arguments,
    Flash2Interface,
    Flash3Interface,
    Flash4Interface,
    FlashInterface,
)


class PackageKernel(FlashKernel):
    """A `PackageKernel` runs one generation of FlashAttention.

    By default it imports that generation's package. For a hub kernel, pass the kernel's `name` and its `module`.
    """

    takes_softcap = True
    interface: type[FlashInterface]

    def __init__(self, name: str | None = None, module: ModuleType | None = None) -> None:
        self.name = name or self.name
        self._module = module

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackageKernel":
        return self  # A Python module cannot be copied.

    def load(self) -> None:
        if self._module is None:
            self._module = importlib.import_module(self.interface.module_name)

    def call_forward(self, arguments: Arguments) -> Sequence[Tensor]:
        return self._loaded_interface().forward(arguments)

    def call_backward(self, arguments: Arguments) -> Sequence[Tensor]:
        return self._loaded_interface().backward(arguments)

    def _loaded_interface(self) -> FlashInterface:
        assert self._module is not None, "Call `load` first."
        return self.interface(self._module)


class Flash2Kernel(PackageKernel):
    """The `flash-attn` package runs on Ampere and newer."""

    name = "flash_attention_2"
    interface = Flash2Interface
    capabilities = range(8, 13)


class Flash3Kernel(PackageKernel):
    """The `flash-attn-3` package is made for Hopper."""

    name = "flash_attention_3"
    interface = Flash3Interface
    capabilities = range(8, 10)
    prefers_batches = True


class Flash4Kernel(PackageKernel):
    """The `flash-attn-4` package is made for Hopper and Blackwell. It compiles its kernels at first use."""

    name = "flash_attention_4"
    interface = Flash4Interface
    capabilities = range(9, 13)  # Its backward pass does not run on Ampere.
    prefers_batches = True

    def refusal(self, problem: Problem) -> str | None:
        is_blackwell = problem.capability is not None and problem.capability[0] in (10, 11)
        if is_blackwell and 128 < max(problem.key_dim, problem.value_dim) < 256:
            return "on this card it takes heads of at most 128, or of 256"
        return super().refusal(problem)
