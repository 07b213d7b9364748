"""Gives tensors on the mock their values: each operator runs its CUDA host code, and is then computed on the CPU."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from mock_h100.card import card
from mock_h100.fused_operators import ON_CPU

SMALL = 1 << 21  # This many entries are enough for the trials of kernels, the checks of a model and all scalars.
_HUGE_ON_HOST = 1 << 22  # entries
# Operators with one of these in their names write no values, or the mock's copies write their values.
_LEFT_ALONE = (
    "empty",
    "record_stream",
    "_local_scalar_dense",
    "is_pinned",
    "set_",
    "resize",
    "_unsafe_view",
    "is_same_size",
    "detach",
    "lift_fresh",
)
# The CUDA host code of operators with one of these in their names reads what a kernel wrote, or calls a library that
# is not mocked.
_ONLY_ON_CPU = (
    "nonzero",
    "unique",
    "masked_select",
    "bincount",
    "linalg",
    "triangular",
    "convolution",
    "histc",
    "embedding_dense_backward",
    "repeat_interleave",
    "equal",
    "multinomial",
    "_grouped_mm",
    "::prod",
)


class Values(TorchDispatchMode):
    """Inside this mode, the CPU computes each CUDA operator whose tensors have at most `limit` entries.

    Small results of the other operators are zero, so that what the host reads back is finite and alike in every run.
    With a limit, huge tensors in host memory are not written either, as an offloaded optimizer would fill the machine.
    `integer_limit` raises the limit for integers and booleans, such as the ids of long prompts.
    """

    def __init__(self, limit: float = math.inf, integer_limit: float = 0) -> None:
        super().__init__()
        self._limit = limit
        self._integer_limit = max(limit, integer_limit)
        card().copy_limit = int(min(8 * limit, 2**40))
        Tensor.__repr__ = _repr_without_values  # type: ignore[method-assign,assignment]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        has_limit = self._limit < math.inf
        if has_limit and "empty" in operator.name():  # A Triton kernel may be all that ever writes the result.
            return self._zeroed(operator(*args, **kwargs))
        if _writes_no_values(operator):
            return operator(*args, **kwargs)
        leaves = _leaves((*args, *kwargs.values()))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        devices = {leaf.type for leaf in leaves if isinstance(leaf, torch.device)}
        devices.update(tensor.device.type for tensor in tensors)
        if "meta" in devices:
            return operator(*args, **kwargs)
        if has_limit:
            result = _unwritten_on_host(operator, args, kwargs, tensors, devices)
            if result is not None:
                return result
        if "cuda" not in devices:
            return operator(*args, **kwargs)
        return self._on_card(operator, args, kwargs, tensors)

    def _on_card(self, operator: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        name = operator.name()
        is_small = all(map(self._is_small, tensors))
        indexes_by_mask = "index" in name and any(index.dtype == torch.bool and index.is_cuda for index in tensors[1:])
        if is_small and (indexes_by_mask or any(part in name for part in _ONLY_ON_CPU)):
            result = _on_cpu(operator, args, kwargs)
            if operator._schema.is_mutable:
                return args[0]
            return tree_map(lambda leaf: leaf.contiguous().cuda() if isinstance(leaf, Tensor) else leaf, result)
        if indexes_by_mask and isinstance(args[1], list | tuple):  # The host would read back what a kernel counted.
            args = args[0], _masks_as_positions(args[1]), *args[2:]
        if not is_small and "convolution" in name:
            return self._zeroed(_shaped_like_result(operator, args, kwargs, "cuda"))
        if operator._schema.is_mutable:
            return self._in_place(operator, args, kwargs, is_small)
        return self._out_of_place(operator, args, kwargs, is_small)

    def _out_of_place(self, operator: Any, args: Any, kwargs: Any, is_small: bool) -> Any:
        result = operator(*args, **kwargs)
        outputs = _leaves([result])
        if not is_small or not all(self._is_small(output) for output in outputs if isinstance(output, Tensor)):
            return self._zeroed(result)
        values = _leaves([_on_cpu(operator, args, kwargs)])
        for output, value in zip(outputs, values, strict=False):
            if isinstance(output, Tensor) and value is not None and output.numel():
                _as_cpu(output).copy_(value)
        return result

    def _in_place(self, operator: Any, args: Any, kwargs: Any, is_small: bool) -> Any:
        if not is_small:
            return operator(*args, **kwargs)
        # The host code may copy or clear the tensors that it writes, and the CPU must start from what they held.
        written = _written_by(operator, args, kwargs)
        before = [_as_cpu(tensor).clone() for tensor in written]
        result = operator(*args, **kwargs)
        for tensor, old in zip(written, before, strict=True):
            if tensor.shape == old.shape:
                _as_cpu(tensor).copy_(old)
        _on_cpu(operator, args, kwargs)
        return result

    def _is_small(self, tensor: Tensor) -> bool:
        """A slice of a large tensor is not small, as nothing has written its values."""
        limit = self._limit if tensor.is_floating_point() else self._integer_limit
        return tensor.untyped_storage().nbytes() <= limit * tensor.itemsize or not tensor.numel()

    def _zeroed(self, result: Any) -> Any:
        for leaf in _leaves([result]):
            if isinstance(leaf, Tensor) and leaf.is_cuda and self._is_small(leaf):
                _as_cpu(leaf).zero_()
        return result


def _repr_without_values(tensor: Tensor, real_repr: Any = Tensor.__repr__, **options: Any) -> str:
    """Formats a CUDA tensor by its shape alone.

    DeepSpeed formats weights for log lines that it never prints, and torch turns dispatch modes off to format them.
    """
    return f"tensor of shape {list(tensor.shape)}" if tensor.is_cuda else real_repr(tensor, **options)


@functools.cache
def _writes_no_values(operator: Any) -> bool:
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return operator.namespace != "aten" or is_view or any(part in operator.name() for part in _LEFT_ALONE)


def _leaves(values: Any) -> list[Any]:
    """Flattens lists and tuples, several times as fast as torch's `tree_leaves`."""
    leaves = []
    for value in values:
        if isinstance(value, list | tuple):
            leaves += _leaves(value)
        else:
            leaves.append(value)
    return leaves


def _masks_as_positions(indices: Any) -> list[Any]:
    """Replaces each boolean mask among the indices by the positions of its true entries, one tensor a dimension."""
    converted = []
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            converted += [positions.cuda() for positions in _as_cpu(index).nonzero().T.contiguous()]
        else:
            converted.append(index)
    return converted


def _as_cpu(value: Any) -> Any:
    """Returns a CPU tensor in a CUDA tensor's own memory, which on the mock is the host's."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if not (isinstance(value, Tensor) and value.is_cuda):
        return value
    storage = value.untyped_storage()
    if not storage.nbytes():
        return torch.empty(value.shape, dtype=value.dtype, device="cpu")
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    empty = torch.empty(0, dtype=value.dtype, device="cpu")
    return empty.set_(alias, value.storage_offset(), value.shape, value.stride())


def _on_cpu(operator: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map(_as_cpu, (args, kwargs))
    kwargs = {name: value for name, value in kwargs.items() if not isinstance(value, torch.Generator)}
    return ON_CPU.get(operator.overloadpacket, operator)(*args, **kwargs)


def _written_by(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Returns the tensors among the arguments that the operator writes."""
    parameters = operator._schema.arguments
    named = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    written = [named.get(param.name) for param in parameters if param.alias_info and param.alias_info.is_write]
    return [leaf for leaf in _leaves(written) if isinstance(leaf, Tensor)]


def _unwritten_on_host(operator: Any, args: Any, kwargs: Any, tensors: list[Tensor], devices: set[str]) -> Any:
    """Returns uninitialized results for an operator on huge floating-point tensors in host memory, or else None."""
    is_copy = "copy" in operator.name() and "cpu" in devices
    is_huge_on_host = any(_is_huge(tensor) and (tensor.is_cpu or is_copy) for tensor in tensors)
    is_factory_on_host = not tensors and "cuda" not in devices  # Only its result shows whether it is huge.
    if not is_huge_on_host and not is_factory_on_host:
        return None
    if operator.name() == "aten::equal":  # Its result is no tensor, and must be the real one.
        return None
    if "pin_memory" in operator.name():
        return torch.empty_like(args[0], pin_memory=True)
    if operator._schema.is_mutable:
        return args[0]
    device = kwargs.get("device") or "cpu"
    result = _shaped_like_result(operator, args, kwargs, device)
    if not isinstance(result, Tensor) or (is_factory_on_host and not _is_huge(result)):
        return None
    return result.zero_() if result.numel() <= SMALL else result


def _is_huge(tensor: Tensor) -> bool:
    entries = tensor.untyped_storage().nbytes() // tensor.itemsize
    return tensor.is_floating_point() and entries >= _HUGE_ON_HOST


def _shaped_like_result(operator: Any, args: Any, kwargs: Any, device: Any) -> Any:
    """Returns uninitialized tensors on `device` with the shapes, strides and dtypes of the operator's results."""
    pinned = bool(kwargs.get("pin_memory"))

    def to_meta(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device="meta")
        return leaf

    def from_meta(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=device, pin_memory=pinned)
        return leaf

    options = tree_map(to_meta, kwargs)
    options.pop("pin_memory", None)
    if any(argument.name == "device" for argument in operator._schema.arguments):
        options["device"] = torch.device("meta")
    return tree_map(from_meta, operator(*tree_map(to_meta, args), **options))
