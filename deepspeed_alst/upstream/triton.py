"""Keeping Triton from launching its kernels."""

import functools
import importlib.util
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.upstream.patching import patch_attribute


@contextmanager
def skip_triton_launches(on_launch: Callable[[list[Tensor]], None]) -> Iterator[None]:
    """Inside the block, this thread's Triton launches only pass their tensors to `on_launch`.

    The code around a kernel still allocates its results, which stay uninitialized. Triton itself would launch on the
    null pointers of `meta` tensors, and its autotuners would keep what they learned from the call.
    """
    if importlib.util.find_spec("triton") is None:
        yield
        return
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction, KernelInterface

    thread, real_launcher, real_run = threading.get_ident(), KernelInterface.__getitem__, JITFunction.run

    def skip(kernel: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(kernel, Autotuner) and not hasattr(kernel, "best_config"):
            kernel.best_config = kernel.configs[0]  # mamba-ssm reads it after a launch.
        on_launch([value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)])

    def launcher(kernel: Any, grid: Any) -> Any:
        if threading.get_ident() != thread:
            return real_launcher(kernel, grid)
        return functools.partial(skip, kernel)

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return real_run(kernel, *args, **kwargs)
        return skip(kernel, *args, **kwargs)

    def properties(device: Any = None) -> Any:
        """mamba-ssm sizes its partial sums by the number of multiprocessors on its tensors' device."""
        return real_properties(None if getattr(device, "type", None) == "meta" else device)

    real_properties = torch.cuda.get_device_properties
    KernelInterface.__getitem__, JITFunction.run = launcher, run  # type: ignore[method-assign,assignment,unused-ignore]
    try:
        with patch_attribute(torch.cuda, "get_device_properties", properties):
            yield
    finally:
        KernelInterface.__getitem__, JITFunction.run = real_launcher, real_run  # type: ignore[method-assign,unused-ignore]
