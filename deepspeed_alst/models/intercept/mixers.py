"""Turns a mixer's calls of its convolutions and scans into `Recurrence` objects.

The model's own function stays the kernel of each recurrence, so a fused kernel is used wherever one is installed.
"""

import contextvars
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from deepspeed_alst.models.intercept.ngrams import has_ngrams, intercept_ngrams
from deepspeed_alst.models.structure.parts import mixers_of
from deepspeed_alst.recurrence.base import Advance
from deepspeed_alst.recurrence.kinds import Convolution, DeltaRule, Mamba1Scan, Mamba2Scan
from deepspeed_alst.upstream import mixers as upstream

_Kernel = Callable[..., Any]
_DEFAULT_CHUNK_SIZE = 64


def has_known_kernels(mixer: nn.Module) -> bool:
    """Tells whether the mixer's family calls its convolutions and scans through transformers' common functions."""
    return bool(upstream.modeling_files(mixer))


def sharded_mixers(layers: Sequence[nn.Module], gathers_all: bool) -> dict[nn.Module, bool]:
    """Tells for each mixer in these layers whether it is sharded. One that is not runs on the gathered sequence."""
    return {mixer: has_known_kernels(mixer) and not gathers_all for layer in layers for mixer in mixers_of(layer)}


def mixer_mode(sharded: Mapping[nn.Module, bool]) -> str | None:
    """Sums up the result of `sharded_mixers` in a word, or returns None for a model without mixers."""
    if not sharded:
        return None
    return "sharded" if all(sharded.values()) else "gathered"


@contextmanager
def intercept_recurrences(mixer: nn.Module, advance: Advance, fused_on_meta: bool = False) -> Iterator[None]:
    """Inside the block, this thread's calls of the mixer's convolutions and scans go to `advance`.

    With `fused_on_meta`, the scans that are written in Triton take `meta` tensors too, if their package is installed.
    """

    def read(name: str, kernel: _Kernel, /, *args: Any, **kwargs: Any) -> Any:
        # A hub kernel is selected by a context variable of the mixer's forward, and a summary's scan runs after that.
        kernel_in_context = partial(contextvars.copy_context().run, kernel)
        return READERS[name](advance, kernel_in_context, *args, **kwargs)

    with ExitStack() as stack:
        if fused_on_meta:
            stack.enter_context(upstream.triton_scans_on_meta(mixer))
        stack.enter_context(upstream.replace_mixer_functions(mixer, read))
        if has_ngrams(mixer):
            stack.enter_context(intercept_ngrams(mixer, advance))
        yield


def _read_convolution(
    advance: Advance, kernel: _Kernel, conv: nn.Conv1d, inputs: Tensor, cache: None, *args: Any, **options: Any
) -> Tensor:
    def convolve(tokens: Tensor) -> Tensor:
        return kernel(conv, tokens, cache, *args, **options)

    reach = (conv.kernel_size[0] - 1) * options.get("dilation", 1)
    return advance(Convolution(convolve, reach, inputs.mT)).mT


def _read_delta_rule(
    advance: Advance, kernel: _Kernel, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    def scan(q: Tensor, k: Tensor, v: Tensor, **gates_and_states: Any) -> Any:
        return kernel(q, k, v, **(_with_even_chunks(options, q) | gates_and_states))

    return advance(DeltaRule(scan, q, k, v, g, beta)), None


def _read_mamba_2(
    advance: Advance, kernel: _Kernel, x: Tensor, dt: Tensor, rates: Tensor, b: Tensor, c: Tensor, **options: Any
) -> Tensor:
    def scan(x: Tensor, dt: Tensor, b: Tensor, c: Tensor, **states: Any) -> Any:
        return kernel(x, dt, rates, b, c, **(_with_even_chunks(options, x) | states))

    return advance(Mamba2Scan(scan, x, dt, b, c))


def _read_mamba_1(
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
    def scan(x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> Any:
        return kernel(x, dt, rates, b, c, **options)

    # The made-up tokens that carry the state need their time steps as given, and no gate. So both are applied here.
    time_steps = dt.mT
    if delta_bias is not None:
        time_steps = time_steps + delta_bias
    if delta_softplus:
        time_steps = F.softplus(time_steps)
    output = advance(Mamba1Scan(scan, rates, x.mT, time_steps, b.mT, c.mT)).mT
    if z is not None:
        output = output * F.silu(z)
    return output.to(x.dtype)


def _decline_fused_mixer(*args: Any, **kwargs: Any) -> None:
    """Stands in for a kernel that does a whole mixer and takes no state. Given None, a model calls separate ones."""


def _with_even_chunks(options: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
    """Evens out the chunks on a CPU, where the reference scans would pad the last chunk of every document."""
    if not tokens.is_cpu:
        return options
    chunks = math.ceil(tokens.shape[1] / options.get("chunk_size", _DEFAULT_CHUNK_SIZE))
    return options | {"chunk_size": math.ceil(tokens.shape[1] / chunks)}


# Each reader takes `advance`, the model's function, and the arguments of the model's call of that function.
READERS: dict[str, _Kernel] = {
    upstream.CONVOLUTION: _read_convolution,
    upstream.GATED_DELTA_RULE: _read_delta_rule,
    upstream.KIMI_DELTA_RULE: _read_delta_rule,
    upstream.MAMBA_2_SCAN: _read_mamba_2,
    upstream.MAMBA_1_SCAN: _read_mamba_1,
    upstream.FUSED_MAMBA_2: _decline_fused_mixer,
    upstream.FUSED_MAMBA_1: _decline_fused_mixer,
}
