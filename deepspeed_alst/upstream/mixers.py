"""Holds the functions through which transformers' hybrid models call their convolutions and scans.

Each family's modeling file defines its own functions under the same names. They pick a fused kernel where one is
installed, and otherwise run reference code.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

from deepspeed_alst.upstream.patching import patch_attribute, require

CONVOLUTION = "causal_conv1d_forward"
GATED_DELTA_RULE = "torch_chunk_gated_delta_rule"
KIMI_DELTA_RULE = "chunk_kimi_delta_attention"
MAMBA_2_SCAN = "mamba2_chunk_scan"
MAMBA_1_SCAN = "mamba_selective_scan"
FUSED_MAMBA_2 = "mamba2_split_conv1d_scan_combined"
FUSED_MAMBA_1 = "mamba_inner_fn"

_TRITON_SCANS = (GATED_DELTA_RULE, KIMI_DELTA_RULE, MAMBA_2_SCAN)
_FUNCTIONS = (CONVOLUTION, *_TRITON_SCANS, MAMBA_1_SCAN, FUSED_MAMBA_2, FUSED_MAMBA_1)


def modeling_files(mixer: nn.Module) -> list[ModuleType]:
    """Returns the files that define the mixer's classes and have these functions."""
    names = {base.__module__ for module in mixer.modules() for base in type(module).__mro__}
    return [sys.modules[name] for name in names if hasattr(sys.modules.get(name), CONVOLUTION)]


@contextmanager
def replace_mixer_functions(mixer: nn.Module, replacement: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, this thread's calls of the mixer's functions go to `replacement(name, function, ...)`."""
    thread = threading.get_ident()

    def routed(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return function(*args, **kwargs)
        return replacement(name, function, *args, **kwargs)

    with ExitStack() as stack:
        for file in modeling_files(mixer):
            for name in vars(file).keys() & _FUNCTIONS:
                stack.enter_context(patch_attribute(file, name, partial(routed, name, getattr(file, name))))
        yield


@contextmanager
def replace_own_convolution(mixer: nn.Module, replacement: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, the convolution of Qwen4's n-gram layer goes to `replacement(function, conv, hidden)`.

    That layer does not use the common function. Both `function` and `replacement` map `[1, tokens, channels]`.
    """
    convolve = require(mixer, "_short_conv")

    def routed(hidden: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(lambda tokens: convolve(tokens, *args, **kwargs), mixer.conv1d, hidden)

    with patch_attribute(mixer, "_short_conv", routed):
        yield


@contextmanager
def triton_scans_on_meta(mixer: nn.Module) -> Iterator[None]:
    """Inside the block, the mixer's Triton scans hand `meta` tensors to their installed package, as they do CUDA's."""
    with ExitStack() as stack:
        for file in modeling_files(mixer):
            for name in vars(file).keys() & _TRITON_SCANS:
                stack.enter_context(_package_kernel_on_meta(getattr(file, name)))
        yield


@contextmanager
def _package_kernel_on_meta(function: Any) -> Iterator[None]:
    if isinstance(function, nn.Module):  # The `kernels` package, if it is installed, wraps the function.
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    closure = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cell = closure.get("supported_devices")
    if cell is None or not cell.cell_contents:
        yield
        return
    devices = cell.cell_contents
    cell.cell_contents = (*devices, "meta")
    try:
        yield
    finally:
        cell.cell_contents = devices
