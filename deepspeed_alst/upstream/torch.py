"""Holds the package's uses of torch's private names, and its patches of torch."""

import copy
import ctypes
import functools
import inspect
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

from deepspeed_alst.upstream.patching import patch_attribute, require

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

Hooks = dict[str, Mapping[int, Any]]  # a module's hook tables, by the names of their attributes
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOK_OPTIONS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Returns the module's non-empty tables of forward and backward hooks. Each maps a handle's id to its hook."""
    attributes = vars(module)
    return [attributes[table] for table in HOOK_TABLES if attributes[table]]


def modules_in(module: nn.Module) -> list[nn.Module]:
    """Returns what `module.modules()` yields, level by level. It is several times as fast, as it builds no names."""
    modules = [module]
    seen = {id(module)}
    for parent in modules:  # The list grows while it is walked.
        for child in parent._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def own_weights(module: nn.Module) -> list[nn.Parameter]:
    """Returns the module's parameters without its children's."""
    return [weight for weight in module._parameters.values() if weight is not None]


def global_hooks() -> dict[int, Any]:
    """Returns the hooks that are registered for all modules, by the ids of their handles."""
    hooks: dict[int, Any] = {}
    for table in HOOK_TABLES:
        hooks.update(getattr(nn.modules.module, f"_global{table}"))
    return hooks


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def take_backward_hooks(module: nn.Module, chosen: Callable[[Any], bool]) -> list[Any]:
    """Removes and returns the module's backward hooks for which `chosen` is true."""
    keys = [key for key, hook in module._backward_hooks.items() if chosen(hook)]
    return [module._backward_hooks.pop(key) for key in keys]


def copy_hooks(module: nn.Module, without: Callable[[Any], bool] = lambda hook: False) -> Hooks:
    """Returns copies of the module's hook tables, leaving out the hooks for which `without` is true."""
    tables: Hooks = {}
    for table in (*HOOK_TABLES, *_HOOK_OPTIONS):
        tables[table] = OrderedDict((key, hook) for key, hook in getattr(module, table).items() if not without(hook))
    return tables


@contextmanager
def with_hooks(module: nn.Module, hooks: Hooks) -> Iterator[None]:
    """Inside the block, the module has `hooks`, a result of `copy_hooks`, in place of its own."""
    with ExitStack() as stack:
        for table, entries in hooks.items():
            if getattr(module, table) != entries:
                stack.enter_context(patch_attribute(module, table, entries))
        yield


def with_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> AbstractContextManager[None]:
    """Inside the block, `weights` stand in for the module's own parameters of the same names."""
    # Under ZeRO-3, looking a parameter up by its name would gather it. Listing the items does not.
    return patch_attribute(module, "_parameters", dict([*module._parameters.items(), *weights.items()]))


def frozen_copy(module: nn.Module) -> nn.Module:
    """Returns a copy with the module's present weights, hooks and attributes. It shares memory, and trains nothing."""
    frozen = copy.copy(module)
    weights = {name: None if weight is None else weight.detach() for name, weight in module._parameters.items()}
    children = {name: None if child is None else frozen_copy(child) for name, child in module._modules.items()}
    vars(frozen).update(copy_hooks(module), _parameters=weights, _modules=children)
    return frozen


@contextmanager
def state_restored(module: nn.Module) -> Iterator[None]:
    """Undoes what the block does to the module's own attributes, hooks, children and buffers."""
    # Handles refer to the hook tables, so all tables are restored in place.
    tables = [vars(module), *(value for value in vars(module).values() if type(value) in (dict, OrderedDict))]
    contents = [dict(table) for table in tables]
    module._buffers = {name: None if buffer is None else buffer.clone() for name, buffer in module._buffers.items()}
    try:
        yield
    finally:
        for table, entries in zip(tables, contents, strict=True):
            table.clear()
            table.update(entries)


def whole_call(module: nn.Module) -> Callable[..., Any]:
    """Returns the function that a call of the module runs, which covers its hooks and its forward."""
    return module._call_impl


def patch_call(module: nn.Module, function: Callable[..., Any]) -> AbstractContextManager[None]:
    """Inside the block, a call of the module runs `function` in place of `whole_call`, so no hook sees the call."""
    return patch_attribute(module, "_call_impl", function)


def gradient_hooks(tensor: Tensor) -> Mapping[int, Any]:
    """Returns the hooks that `Tensor.register_hook` has added, by the ids of their handles."""
    return tensor._backward_hooks or {}


@contextmanager
def without_gradient_hooks(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Suspends the hooks of `Tensor.register_hook`. Autograd holds their dict, so it is emptied in place."""
    tables = [tensor._backward_hooks for tensor in tensors if tensor._backward_hooks]
    contents = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, contents, strict=True):
            table.update(hooks)


def version_of(tensor: Tensor) -> int:
    """Returns a number that rises whenever the tensor's memory is written.

    Under `inference_mode` nothing counts the writes. The answer is then NaN, so that no two answers are equal.
    """
    return torch.nan if tensor.is_inference() else tensor._version  # type: ignore[return-value]


def identity(tensor: Tensor) -> Any:
    """Returns a key that is equal for tensors with the same memory and layout, if nothing was written in between.

    The key keeps no memory alive.
    """
    storage = weakref.ref(tensor.untyped_storage())
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor._version


def only_backward_holds(grads: tuple[Tensor, ...]) -> bool:
    """Tells whether nothing else can see the first gradient of a `backward(ctx, *grads)`, so it may be overwritten.

    Autograd applies the same test before it accumulates in place. The counts are measured, as they vary by release.
    """
    return _reference_counts(grads) == _reference_counts_when_unshared()


def _reference_counts(grads: tuple[Tensor, ...]) -> tuple[int, int, int]:
    """Counts the references to the first gradient: to its Python object, to its C++ tensor and to its storage."""
    storage_references = torch._C._storage_Use_Count(grads[0].untyped_storage()._cdata)
    return sys.getrefcount(grads[0]), grads[0]._use_count(), storage_references  # type: ignore[attr-defined]


@functools.cache
def _reference_counts_when_unshared() -> tuple[int, int, int]:
    counts = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, value: Tensor) -> Tensor:
            return value.clone()

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> None:
            counts.append(_reference_counts(grads))

    with torch.enable_grad(), _disable_current_modes():
        (Probe.apply(torch.zeros(2, device="cpu", requires_grad=True)) * 2).sum().backward()
    return counts[0]


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Inside the block, no outer `TorchDispatchMode` sees an operator."""
    return _disable_current_modes()


def has_saved_tensor_hooks() -> bool:
    """Tells whether the caller is inside `saved_tensors_hooks`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def backward_reads(result: Tensor) -> bool:
    """Tells whether the operator that made `result` saved it for backward, as `tanh` does."""
    return hasattr(result.grad_fn, "_saved_result")


def mutates(operator: Any) -> bool:
    """Tells whether an ATen operator writes to any of its arguments."""
    return operator._schema.is_mutable


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Returns the signature of a function, or of a custom operator, whose own `__call__` takes anything."""
    return inspect.signature(getattr(function, "_init_fn", function))


def recompile_limit(count: int) -> AbstractContextManager[Any]:
    """Inside the block, `torch.compile` may compile one function `count` times."""
    return torch._dynamo.config.patch(recompile_limit=count)


def timeout_of(group: Any, device: torch.device) -> timedelta | None:
    """Returns a process group's timeout, or None if its back end has none."""
    options = group._get_backend(device).options
    if options is None:
        return None
    return require(options, "_timeout")


def set_allocator(settings: str) -> None:
    """Configures the accelerator's allocator, as `PYTORCH_ALLOC_CONF` does at the start of a process."""
    torch._C._accelerator_setAllocatorSettings(settings)


def collectives_started() -> dict[str, int]:
    """Counts the collectives that this rank has started in each process group, by its name. Any thread may ask."""
    groups = list(torch.distributed.distributed_c10d._world.pg_names.items())
    return {name: require(group, "_get_sequence_number_for_group")() for group, name in groups}


def autocast_accepts_meta() -> AbstractContextManager[None]:
    """Inside the block, this thread's `torch.autocast("meta")` does nothing, where torch's own would raise.

    PEFT's adapter for experts turns autocast off on its weight's device, whichever that is.
    """
    real_autocast = torch.autocast

    def autocast(device_type: str, *args: Any, **kwargs: Any) -> AbstractContextManager[Any]:
        if device_type == "meta":
            return nullcontext()
        return real_autocast(device_type, *args, **kwargs)

    return _patch_for_this_thread(torch, "autocast", autocast)


def device_properties_accept_meta() -> AbstractContextManager[None]:
    """Inside the block, this thread gets the current GPU's properties when it asks for those of the `meta` device.

    mamba-ssm sizes its partial sums by the number of multiprocessors on its tensors' device.
    """
    real_properties = torch.cuda.get_device_properties

    def properties(device: Any = None) -> Any:
        if getattr(device, "type", None) == "meta":
            device = None
        return real_properties(device)

    return _patch_for_this_thread(torch.cuda, "get_device_properties", properties)


def _patch_for_this_thread(owner: Any, name: str, replacement: Callable[..., Any]) -> AbstractContextManager[None]:
    """Inside the block, this thread's calls of `owner.name` go to `replacement`. Other threads' calls go on as ever."""
    original = require(owner, name)
    thread = threading.get_ident()

    def route(*args: Any, **kwargs: Any) -> Any:
        function = replacement if threading.get_ident() == thread else original
        return function(*args, **kwargs)

    return patch_attribute(owner, name, route)


def grouped_mm_operands(node: Any) -> tuple[Tensor, Tensor, list[Any]] | None:
    """Reads the autograd node of a grouped GEMM whose operands both need gradients. Any other node gives None.

    Returns its left operand, its offsets, and the nodes behind its stack of matrices: any transpose, then its input.
    """
    if type(node).__name__ != "GroupedMmBackward0" or any(following is None for following, _ in node.next_functions):
        return None
    inputs, offsets = node._saved_self, node._saved_offs
    if inputs.ndim != 2 or node._saved_mat2.ndim != 3:
        return None
    behind = [node.next_functions[1][0]]
    if type(behind[0]).__name__ == "TransposeBackward0":
        # Torch gives a negative dimension as an unsigned number.
        swapped = {ctypes.c_int64(dim).value % 3 for dim in (behind[0]._saved_dim0, behind[0]._saved_dim1)}
        if swapped == {1, 2}:
            behind.append(behind[0].next_functions[0][0])
    return inputs, offsets, behind
