"""Handles dtypes, autocast and seeds alike on a CPU, an accelerator and a dry run's `meta` device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which sums of `dtype` values are kept: fp32, or `dtype` if that is wider."""
    return torch.promote_types(dtype, torch.float32)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Returns the dtype in which autocast runs GEMMs on this device, or None outside autocast."""
    if device.type == "meta" or not torch.is_autocast_enabled(device.type):
        return None
    return torch.get_autocast_dtype(device.type)


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Returns a context in which GEMMs run in `dtype`. A `dtype` of None turns autocast off."""
    if device.type == "meta":
        return nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds the random generators of the CPU and of `device` for the block, and restores their states afterwards."""
    accelerators = [] if device.type in ("cpu", "meta") else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cpu"):
        torch.default_generator.manual_seed(seed)
        if accelerators:
            torch.get_device_module(device).manual_seed(seed)
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Runs fp32 GEMMs at full precision inside the block.

    Torch has a switch for each back end and an older global one. It raises if they disagree, so both are set.
    """
    libraries: list[Any] = [torch.backends.cuda, torch.backends.mkldnn]
    backends = [library.matmul for library in libraries]
    backend_precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    global_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(global_precision)
        for backend, precision in zip(backends, backend_precisions, strict=True):
            # With "none" a back end inherits torch's overall setting, and one that did so before should go on doing so.
            backend.fp32_precision = "none"
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision
