"""Holds DeepSpeed's private names, and our patches of its modules, engines and optimizers."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import deepspeed
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.utils import groups
from torch import Tensor, nn

from deepspeed_alst.upstream.patching import intercept, patch_attribute, require, temporary_attribute, wrap_method
from deepspeed_alst.upstream.torch import forward_pre_hooks

_ZERO_MODULES = ("deepspeed.runtime.zero", "deepspeed.utils.nvtx")  # The second wraps some hooks of the first.
_PREFETCH_BUCKET = "_PartitionedParameterCoordinator__prefetch_bucket_sz"
_GUARDED = "_steps_are_guarded"  # This attribute is our own mark on an engine.


def is_zero_hook(hook: Any) -> bool:
    """Tells whether a hook is ZeRO-3's. ZeRO-3 does not mark its hooks, so the module that defines them decides."""
    return (getattr(hook, "__module__", None) or "").startswith(_ZERO_MODULES)


def has_zero_hooks(module: nn.Module) -> bool:
    return any(map(is_zero_hook, forward_pre_hooks(module)))


def engine_of(module: nn.Module) -> DeepSpeedEngine | None:
    """Returns the newest engine around `module`, whose only reference to an engine is that engine's forward hook."""
    for hook in reversed(forward_pre_hooks(module)):
        if getattr(hook, "__module__", None) == DeepSpeedEngine.__module__:
            engine = inspect.getclosurevars(hook).nonlocals.get("self")
            if getattr(engine, "module", None) is module:
                return engine
    return None


def is_partitioned(param: Tensor) -> bool:
    """Tells whether ZeRO-3 manages this parameter."""
    return hasattr(param, "ds_id")


def whole_shape(param: Tensor) -> Sequence[int]:
    """Returns the parameter's full shape, also while ZeRO-3 holds only a part of the parameter."""
    return require(param, "ds_shape") if is_partitioned(param) else param.shape


def gradient_held(param: Tensor) -> AbstractContextManager[None]:
    """Keeps ZeRO from reducing this parameter's gradient inside the block."""
    return temporary_attribute(param, "ds_grad_is_ready", False)


def raise_prefetch_bucket(engine: DeepSpeedEngine, count: int) -> None:
    """Raises ZeRO-3's prefetch bucket to at least `count` weights, unless its size is 0, which turns prefetch off."""
    coordinator = getattr(engine.optimizer, "parameter_offload", engine.optimizer).get_param_coordinator()
    if 0 < require(coordinator, _PREFETCH_BUCKET) < count:
        setattr(coordinator, _PREFETCH_BUCKET, count)


@contextmanager
def initialize_redirected(start_engine: Callable[..., Any]) -> Iterator[None]:
    """Sends the block's one call of `deepspeed.initialize` to `start_engine`, for a caller that can pass no mpu."""
    with ExitStack() as patch:

        def redirected(**kwargs: Any) -> Any:
            patch.close()  # `start_engine` calls the real `deepspeed.initialize`.
            return start_engine(**kwargs)

        patch.enter_context(intercept(deepspeed, "initialize", redirected))
        yield


def wrap_backward(engine: DeepSpeedEngine, wrapper: Callable[..., Any]) -> None:
    """Makes `engine.backward(loss, ...)` call `wrapper(backward, loss, ...)`."""
    wrap_method(engine, "backward", wrapper)


def wrap_model_step(engine: DeepSpeedEngine, wrapper: Callable[..., None]) -> None:
    """Makes the engine call `wrapper(take_step, ...)` for the optimizer step that ends each gradient accumulation."""
    wrap_method(engine, "_take_model_step", wrapper)


def enable_overflow_check(engine: DeepSpeedEngine) -> None:
    """Makes ZeRO-1 and ZeRO-2 drop a step whose gradients are not finite. In fp32 they would not look."""
    if hasattr(engine.optimizer, "check_grad_overflow"):
        engine.optimizer.check_grad_overflow = True


@contextmanager
def overflow_reported(engine: DeepSpeedEngine, overflow: bool) -> Iterator[None]:
    """Makes a plain torch optimizer act like ZeRO's for the step inside the block, which an overflow drops.

    The engine calls such an optimizer's `step` whatever the gradients are, and then reads `overflow` from it.
    """
    engine.optimizer.overflow = overflow
    with ExitStack() as stack:
        if overflow:
            stack.enter_context(patch_attribute(engine.optimizer, "step", lambda: None))
        yield


def mark_guarded(engine: DeepSpeedEngine) -> None:
    """Records on the engine that `guard_steps` has been applied to it."""
    vars(engine)[_GUARDED] = True


def is_guarded(engine: DeepSpeedEngine) -> bool:
    return _GUARDED in vars(engine)


def sequence_parallel_group() -> Any:
    """Returns the sequence-parallel process group of the newest engine."""
    return groups._get_sequence_parallel_group()


def skip_inference_op() -> None:
    """Keeps DeepSpeed from compiling an op for inference, which takes minutes on CPUs and which training never uses."""
    require(deepspeed.ops, "__compatible_ops__")["deepspeed_shm_comm"] = False


@contextmanager
def gathered_in_backward(module: nn.Module) -> Iterator[None]:
    """Makes ZeRO-3, if it runs, gather the module's weights inside the block as it does for the module's backward.

    A forward pass inside backward would instead hold the weights until the layer that is in backward ends.
    """
    hooks = [inspect.unwrap(hook) for hook in forward_pre_hooks(module) if is_zero_hook(hook)]
    if not hooks:
        yield
        return
    owner = inspect.getclosurevars(hooks[0]).nonlocals.get("self")
    require(owner, "pre_sub_module_backward_function")(module)
    yield
    require(owner, "post_sub_module_backward_function")(module)
