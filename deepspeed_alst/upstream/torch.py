"""Torch's private names."""

import copy
import functools
import inspect
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

from deepspeed_alst.upstream.patching import intercept, patch_attribute, require

aten = torch.ops.aten
cpu_attention = aten._scaled_dot_product_flash_attention_for_cpu.default
cudnn_attention = aten._scaled_dot_product_cudnn_attention.default
cudnn_attention_backward = aten._scaled_dot_product_cudnn_attention_backward.default
flash_attention = aten._flash_attention_forward.default
flash_attention_backward = aten._flash_attention_backward.default
efficient_attention = aten._efficient_attention_forward.default
efficient_attention_backward = aten._efficient_attention_backward.default
grouped_mm = aten._grouped_mm.default
read_scalar = aten._local_scalar_dense.default
to_copy = aten._to_copy.default
unsafe_view = aten._unsafe_view.default
index_put = aten._index_put_impl_.default
assert_async = torch._assert_async

Hooks = dict[str, Mapping[int, Any]]
_TABLES = (dict, OrderedDict)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOK_OPTIONS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Returns those of the module's tables of forward and backward hooks that have any, by the ids of their handles."""
    state = vars(module)
    return [state[table] for table in _HOOKS if state[table]]


def modules_in(module: nn.Module) -> list[nn.Module]:
    """Returns what `module.modules()` yields, level by level. It is several times as fast, as it builds no names."""
    found, seen = [module], {id(module)}
    for part in found:
        for child in part._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def own_weights(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module._parameters.values() if weight is not None]


def global_hooks() -> dict[int, Any]:
    """The hooks that every module has."""
    return {key: hook for table in _HOOKS for key, hook in getattr(nn.modules.module, f"_global{table}").items()}


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def take_backward_hooks(module: nn.Module, chosen: Callable[[Any], bool]) -> list[Any]:
    """Remove and return the chosen backward hooks."""
    return [module._backward_hooks.pop(key) for key, hook in list(module._backward_hooks.items()) if chosen(hook)]


def copy_hooks(module: nn.Module, without: Callable[[Any], bool] = lambda hook: False) -> Hooks:
    return {
        table: OrderedDict(item for item in getattr(module, table).items() if not without(item[1]))
        for table in (*_HOOKS, *_HOOK_OPTIONS)
    }


@contextmanager
def with_hooks(module: nn.Module, hooks: Hooks) -> Iterator[None]:
    """Inside the block the module has these hooks, from `copy_hooks`, in place of its own."""
    with ExitStack() as stack:
        for table, entries in hooks.items():
            if getattr(module, table) != entries:
                stack.enter_context(patch_attribute(module, table, entries))
        yield


def with_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> AbstractContextManager[None]:
    """Inside the block these stand in for the module's own parameters of the same names."""
    # Under ZeRO-3, looking a parameter up by its name would gather it.
    return patch_attribute(module, "_parameters", dict([*module._parameters.items(), *weights.items()]))


def frozen_copy(module: nn.Module) -> nn.Module:
    """It has the module's present weights, hooks and switches, shares their memory, and trains nothing."""
    twin = copy.copy(module)
    weights = {name: None if each is None else each.detach() for name, each in module._parameters.items()}
    children = {name: None if child is None else frozen_copy(child) for name, child in module._modules.items()}
    vars(twin).update(copy_hooks(module), _parameters=weights, _modules=children)
    return twin


@contextmanager
def state_restored(module: nn.Module) -> Iterator[None]:
    """Undo what the block does to the module's own attributes, hooks, children and buffers."""
    # Handles refer to the hook tables, so these are restored in place.
    tables = [(table, dict(table)) for table in (vars(module), *vars(module).values()) if type(table) in _TABLES]
    module._buffers = {name: None if value is None else value.clone() for name, value in module._buffers.items()}
    try:
        yield
    finally:
        for table, entries in tables:
            table.clear()
            table.update(entries)


def whole_call(module: nn.Module) -> Callable[..., Any]:
    """What calling the module runs: its hooks and its forward."""
    return module._call_impl


def intercept_call(module: nn.Module, function: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace `whole_call`, so that no hook sees the call."""
    return intercept(module, "_call_impl", function)


def patch_call(module: nn.Module, function: Callable[..., Any]) -> AbstractContextManager[None]:
    """`intercept_call` for a module that the block may leave uncalled."""
    return patch_attribute(module, "_call_impl", function)


def gradient_hooks(tensor: Tensor) -> Mapping[int, Any]:
    """Those of `Tensor.register_hook`, by the ids of their handles."""
    return tensor._backward_hooks or {}


@contextmanager
def without_gradient_hooks(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Suspend the hooks of `Tensor.register_hook`. Autograd holds their dict, so it is emptied in place."""
    tables = [(table, dict(table)) for tensor in tensors if (table := tensor._backward_hooks)]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def version_of(tensor: Tensor) -> int:
    """Rises when its memory is written. Under `inference_mode` nothing counts that, so no two answers are equal."""
    return torch.nan if tensor.is_inference() else tensor._version  # type: ignore[return-value]


def only_backward_holds(grads: tuple[Tensor, ...]) -> bool:
    """Whether the first of a `backward(ctx, *grads)` can be seen by nothing else, and so may be overwritten.

    Autograd applies the same test before it accumulates in place. The counts are measured, as they vary by release.
    """
    return _holders(grads) == _holders_when_unshared()


def _holders(grads: tuple[Tensor, ...]) -> tuple[int, int, int]:
    storage_holders = torch._C._storage_Use_Count(grads[0].untyped_storage()._cdata)
    return sys.getrefcount(grads[0]), grads[0]._use_count(), storage_holders  # type: ignore[attr-defined]


@functools.cache
def _holders_when_unshared() -> tuple[int, int, int]:
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, value: Tensor) -> Tensor:
            return value.clone()

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> None:
            seen.append(_holders(grads))

    with torch.enable_grad(), _disable_current_modes():
        (Probe.apply(torch.zeros(2, device="cpu", requires_grad=True)) * 2).sum().backward()
    return seen[0]


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Inside the block, no outer `TorchDispatchMode` sees an operator."""
    return _disable_current_modes()


def has_saved_tensor_hooks() -> bool:
    """Tells whether the caller is inside `saved_tensors_hooks`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def backward_reads(result: Tensor) -> bool:
    """Whether the operator that made `result` saved it, as `tanh` does."""
    return hasattr(result.grad_fn, "_saved_result")


def mutates(operator: Any) -> bool:
    return operator._schema.is_mutable


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Also of a custom operator, whose own `__call__` takes anything."""
    return inspect.signature(getattr(function, "_init_fn", function))


def recompile_limit(count: int) -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=count)


def timeout_of(group: Any, device: torch.device) -> timedelta | None:
    """A process group's, or None if its back end has none."""
    options = group._get_backend(device).options
    return options and require(options, "_timeout")


def set_allocator(settings: str) -> None:
    """As `PYTORCH_ALLOC_CONF` does at the start of a process."""
    torch._C._accelerator_setAllocatorSettings(settings)


def collectives_started() -> dict[str, int]:
    """How many this rank has started in each of its process groups, by the group's name. Any thread may ask."""
    groups = list(torch.distributed.distributed_c10d._world.pg_names.items())
    return {name: require(group, "_get_sequence_number_for_group")() for group, name in groups}


def identity(tensor: Tensor) -> Any:
    """Equal for two tensors with the same memory and layout, and no write in between. It keeps no memory alive."""
    return (
        weakref.ref(tensor.untyped_storage()),
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
        tensor._version,
    )


def with_buffers(module: nn.Module, change: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    """Inside the block the module's own buffers are changed so."""
    return patch_attribute(
        module, "_buffers", {name: each if each is None else change(each) for name, each in module._buffers.items()}
    )
