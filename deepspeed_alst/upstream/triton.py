"""Keeps Triton from launching its kernels, for dry runs."""

import functools
import importlib.util
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from deepspeed_alst.upstream.torch import device_properties_accept_meta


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

    thread = threading.get_ident()
    real_launcher = KernelInterface.__getitem__  # It serves `kernel[grid](...)`.
    real_run = JITFunction.run  # It serves a direct `kernel.run(...)`.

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

    KernelInterface.__getitem__ = launcher  # type: ignore[method-assign,assignment,unused-ignore]
    JITFunction.run = run  # type: ignore[method-assign,assignment,unused-ignore]
    try:
        with device_properties_accept_meta():
            yield
    finally:
        KernelInterface.__getitem__ = real_launcher  # type: ignore[method-assign,unused-ignore]
        JITFunction.run = real_run  # type: ignore[method-assign,unused-ignore]
