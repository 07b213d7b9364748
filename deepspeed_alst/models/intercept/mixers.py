"""Routing a mixer's convolutions and scans to us.

transformers' hybrids call them through functions of the same names in each family's file. Those pick the fused kernel
where one is installed, so they are the kernels of our recurrences.
"""

import contextvars
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from deepspeed_alst.models.structure.parts import mixers_of
from deepspeed_alst.recurrence.base import Advance
from deepspeed_alst.recurrence.kinds import Convolution, DeltaRule, Mamba1Scan, Mamba2Scan
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.upstream.transformers import package_kernel_on_meta

_Kernel = Callable[..., Any]
_CONVOLUTION = "causal_conv1d_forward"
_DELTA_CHUNK = 64


def has_known_kernels(mixer: nn.Module) -> bool:
    return bool(_files_of(mixer))


def sharded_mixers(layers: Sequence[nn.Module], gathers_all: bool) -> dict[nn.Module, bool]:
    """By mixer, whether it is sharded. The others run on the gathered sequence."""
    return {mixer: has_known_kernels(mixer) and not gathers_all for layer in layers for mixer in mixers_of(layer)}


def mixer_mode(sharded: Mapping[nn.Module, bool]) -> str | None:
    """The word for `sharded_mixers`, if there are any."""
    return ("sharded" if all(sharded.values()) else "gathered") if sharded else None


@contextmanager
def intercept_recurrences(mixer: nn.Module, advance: Advance, fused_on_meta: bool = False) -> Iterator[None]:
    """Inside the block, this thread's calls of the mixer's convolutions and scans go to `advance`.

    With `fused_on_meta`, the scans that are written in Triton take `meta` tensors too, if their package is installed.
    """
    thread = threading.get_ident()

    def routed(reader: _Kernel, kernel: _Kernel, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return kernel(*args, **kwargs)
        # A hub kernel is selected by a context variable of the mixer's forward, and a summary's scan runs after that.
        return reader(advance, partial(_in_context, contextvars.copy_context(), kernel), *args, **kwargs)

    with ExitStack() as stack:
        for file in _files_of(mixer):
            for name in READERS.keys() & vars(file):
                kernel = getattr(file, name)
                if fused_on_meta and READERS[name] in (_delta_rule, _mamba_2):
                    stack.enter_context(package_kernel_on_meta(kernel))
                stack.enter_context(patch_attribute(file, name, partial(routed, READERS[name], kernel)))
        yield


def _in_context(context: contextvars.Context, kernel: _Kernel, /, *args: Any, **kwargs: Any) -> Any:
    return context.run(kernel, *args, **kwargs)


def _files_of(mixer: nn.Module) -> list[ModuleType]:
    names = {kind.__module__ for part in mixer.modules() for kind in type(part).__mro__}
    return [sys.modules[name] for name in names if hasattr(sys.modules.get(name), _CONVOLUTION)]


def _convolution(
    advance: Advance, kernel: _Kernel, conv: nn.Conv1d, inputs: Tensor, cache: None, *args: Any, **options: Any
) -> Tensor:
    reach = (conv.kernel_size[0] - 1) * options.get("dilation", 1)
    return advance(Convolution(lambda part: kernel(conv, part, cache, *args, **options), reach, inputs.mT)).mT


def _delta_rule(
    advance: Advance, kernel: _Kernel, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    def scan(q: Tensor, k: Tensor, v: Tensor, **more: Any) -> Any:
        return kernel(q, k, v, **_unpadded(options, q) | more)

    return advance(DeltaRule(scan, q, k, v, g, beta)), None


def _mamba_2(
    advance: Advance, kernel: _Kernel, x: Tensor, dt: Tensor, rates: Tensor, b: Tensor, c: Tensor, **options: Any
) -> Tensor:
    def scan(x: Tensor, dt: Tensor, b: Tensor, c: Tensor, **states: Any) -> Any:
        return kernel(x, dt, rates, b, c, **_unpadded(options, x) | states)

    return advance(Mamba2Scan(scan, x, dt, b, c))


def _mamba_1(
    advance: Advance,
    kernel: _Kernel,
    x: Tensor,
    dt: Tensor,
    rates: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **options: Any,
) -> Tensor:
    """The tokens that carry its state must get their time steps as given, and no gate."""

    def scan(x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> Any:
        return kernel(x, dt, rates, b, c, **options)

    steps = dt.mT if delta_bias is None else dt.mT + delta_bias
    out = advance(Mamba1Scan(scan, rates, x.mT, F.softplus(steps) if delta_softplus else steps, b.mT, c.mT)).mT
    return (out if z is None else out * F.silu(z)).to(x.dtype)


def _unpadded(options: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
    """The reference scans, which a CPU always runs, fill up their last chunk. So a document gets even chunks."""
    if not tokens.is_cpu:
        return options
    chunks = math.ceil(tokens.shape[1] / options.get("chunk_size", _DELTA_CHUNK))
    return options | {"chunk_size": math.ceil(tokens.shape[1] / chunks)}


def _unfused(*args: Any, **kwargs: Any) -> None:
    """These kernels do a whole mixer and take no state. Given None, a model calls the separate ones."""


READERS: dict[str, _Kernel] = {
    _CONVOLUTION: _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba_2,
    "mamba_selective_scan": _mamba_1,
    "mamba2_split_conv1d_scan_combined": _unfused,
    "mamba_inner_fn": _unfused,
}
