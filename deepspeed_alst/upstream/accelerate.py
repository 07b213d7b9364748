"""The private names of accelerate."""

from collections.abc import Callable
from typing import Any

from deepspeed_alst.upstream.patching import require


def wrap_engine_setup(accelerator: Any, wrapper: Callable[..., Any]) -> None:
    """Have the accelerator call `wrapper(original, *objects)` where it would call `deepspeed.initialize`."""
    original = require(accelerator, "_prepare_deepspeed")
    accelerator._prepare_deepspeed = lambda *objects: wrapper(original, *objects)


def set_device_mesh(accelerator: Any, mesh: Any) -> None:
    """The mesh by which the accelerator's loaders deal batches."""
    require(accelerator, "_prepare_device_mesh")
    accelerator._prepare_device_mesh = lambda: mesh
