"""Runs a model's RMS norms as torch's one fused kernel.

Written out, a norm takes eight passes over its input, most of them in fp32, and twice that in backward.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepspeed_alst.devices import autocast
from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.upstream.torch import with_weights

RmsNorm = Callable[[Tensor, tuple[int], Tensor, float], Tensor]


class FusedNorms:
    """Fuses only transformers' own norms, and only those that give `F.rms_norm`'s results in a trial."""

    def __init__(self, rms_norm: RmsNorm = F.rms_norm) -> None:
        self._rms_norm = rms_norm
        self._verdicts: dict[tuple[Any, ...], bool] = {}

    def forwards_in(self, module: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
        """Returns the fused forward of each norm in `module` that has one."""
        norms = [child for child in module.modules() if "forward" not in vars(child) and self._is_plain(child)]
        return {norm: functools.partial(self._forward, norm) for norm in norms}

    def _forward(self, norm: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or args[0].dtype != norm.weight.dtype:
            return type(norm).forward(norm, *args, **kwargs)
        with autocast(norm.weight.device, None):  # The result keeps its input's dtype, as the module's does.
            return self._rms_norm(args[0], (len(norm.weight),), norm.weight, _epsilon(norm))

    def _is_plain(self, norm: nn.Module) -> bool:
        kind = type(norm)
        if not (kind.__name__.endswith("RMSNorm") and kind.forward.__module__.startswith("transformers.models.")):
            return False
        key = norm, kind.forward, _epsilon(norm)
        if key not in self._verdicts:
            self._verdicts[key] = _equals_rms_norm(norm)
        return self._verdicts[key]


def _epsilon(norm: nn.Module) -> Any:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def _equals_rms_norm(norm: nn.Module) -> bool:
    """Compares the norm with `F.rms_norm`, on the CPU and with a random weight, as the real one may be partitioned."""
    weights = dict(norm.named_parameters())
    if list(weights) != ["weight"]:
        return False
    shape = tuple(whole_shape(weights["weight"]))
    if len(shape) != 1 or not isinstance(_epsilon(norm), float):
        return False
    weight, *rows = torch.randn(10, *shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    inputs = (torch.stack(rows) * torch.logspace(-4, 4, 9)[:, None])[None]
    try:
        with with_weights(norm, {"weight": weight}):
            result = type(norm).forward(norm, inputs)
    except (TypeError, RuntimeError):  # It wants a gate, or inputs of another shape.
        return False
    expected = F.rms_norm(inputs, shape, weight, _epsilon(norm))
    return result.shape == expected.shape and torch.allclose(result, expected, rtol=1e-5, atol=0)
