"""DeepSpeed's private names."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import deepspeed
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.utils import groups
from torch import Tensor, nn

from deepspeed_alst.upstream.patching import require, temporary_attribute
from deepspeed_alst.upstream.torch import forward_pre_hooks

_ZERO_MODULES = ("deepspeed.runtime.zero", "deepspeed.utils.nvtx")  # The second wraps some hooks of the first.
_PREFETCH_BUCKET = "_PartitionedParameterCoordinator__prefetch_bucket_sz"


def is_zero_hook(hook: Any) -> bool:
    """ZeRO-3 marks its hooks in no way, so they are told by where they were defined."""
    return (getattr(hook, "__module__", None) or "").startswith(_ZERO_MODULES)


def has_zero_hooks(module: nn.Module) -> bool:
    return any(map(is_zero_hook, forward_pre_hooks(module)))


def engine_of(module: nn.Module) -> DeepSpeedEngine | None:
    """The newest engine around `module`. It leaves no reference there but the one in its forward hook."""
    for hook in reversed(forward_pre_hooks(module)):
        if getattr(hook, "__module__", None) == DeepSpeedEngine.__module__:
            engine = inspect.getclosurevars(hook).nonlocals.get("self")
            if getattr(engine, "module", None) is module:
                return engine
    return None


def is_partitioned(param: Tensor) -> bool:
    return hasattr(param, "ds_id")


def whole_shape(param: Tensor) -> Sequence[int]:
    """The parameter's shape, also while ZeRO-3 holds only a part of it."""
    return require(param, "ds_shape") if is_partitioned(param) else param.shape


def gradient_held(param: Tensor) -> AbstractContextManager[None]:
    """Tell ZeRO not to reduce this gradient yet."""
    return temporary_attribute(param, "ds_grad_is_ready", False)


def raise_prefetch_bucket(engine: DeepSpeedEngine, count: int) -> None:
    """To at least `count` weights, unless it is 0."""
    coordinator = getattr(engine.optimizer, "parameter_offload", engine.optimizer).get_param_coordinator()
    if 0 < require(coordinator, _PREFETCH_BUCKET) < count:
        setattr(coordinator, _PREFETCH_BUCKET, count)


def wrap_model_step(engine: DeepSpeedEngine, wrapper: Callable[..., None]) -> Callable[..., None]:
    """Have the engine call `wrapper` for the optimizer's step at each boundary. Returns what it called before."""
    take_step, engine._take_model_step = require(engine, "_take_model_step"), wrapper
    return take_step


def sequence_parallel_group() -> Any:
    """That of the newest engine."""
    return groups._get_sequence_parallel_group()


def skip_inference_op() -> None:
    """For processes that only train. On CPUs DeepSpeed would first spend minutes compiling an op for inference."""
    require(deepspeed.ops, "__compatible_ops__")["deepspeed_shm_comm"] = False


@contextmanager
def gathered_in_backward(module: nn.Module) -> Iterator[None]:
    """Have ZeRO-3, if it runs, provide the module's weights as for its backward.

    A forward pass inside backward would instead hold them until the layer that is in backward ends.
    """
    hooks = [inspect.unwrap(hook) for hook in forward_pre_hooks(module) if is_zero_hook(hook)]
    if not hooks:
        yield
        return
    owner = inspect.getclosurevars(hooks[0]).nonlocals.get("self")
    require(owner, "pre_sub_module_backward_function")(module)
    yield
    require(owner, "post_sub_module_backward_function")(module)
