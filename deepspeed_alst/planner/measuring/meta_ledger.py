"""Runs operators on `meta` tensors quickly, and goes on where the model's code asks for values."""

import enum
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepspeed_alst.parallel.indices import even_split
from deepspeed_alst.planner.measuring.ledger import Ledger
from deepspeed_alst.upstream.torch import aten, grouped_mm, read_scalar, to_copy


class _NewTensor(NamedTuple):
    """An operator's result has memory of its own, in this layout."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Alias(enum.Enum):
    """An operator's result shares memory with one of its arguments."""

    FIRST_ARGUMENT = enum.auto()  # The result is that argument itself, as for an in-place operator.
    OTHER = enum.auto()


ResultCache = dict[Hashable, _NewTensor | _Alias]  # by operator, and by the layouts and values of its arguments


class MetaLedger(Ledger):
    """A `MetaLedger` is a `Ledger` for the `meta` device, in which every value that the host asks for is zero.

    Torch works out most shapes on `meta` in Python, which is slow. So the form of each call's result is remembered in
    `cache`, which several ledgers may share.
    """

    def __init__(self, cache: ResultCache | None = None) -> None:
        super().__init__("meta")
        self._cache = {} if cache is None else cache

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (args and isinstance(args[0], Tensor) and args[0].is_meta):
            return operator(*args, **kwargs)
        if operator in _SUBSTITUTES:
            return _SUBSTITUTES[operator](*args, **kwargs)
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)

        key = operator, _cache_key(args), _cache_key(tuple(kwargs.items()))
        form = self._cache.get(key)
        if isinstance(form, _NewTensor):
            return torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device="meta")
        if form is _Alias.FIRST_ARGUMENT:
            return args[0]
        result = operator(*args, **kwargs)
        if form is None and isinstance(result, Tensor) and result.is_meta:
            self._cache[key] = _form_of(result, args, kwargs)
        return result


def _zero_scalar(tensor: Tensor) -> Any:
    return torch.zeros((), dtype=tensor.dtype).item()


def _copy_with_zeros_on_host(tensor: Tensor, **options: Any) -> Tensor:
    if options.get("device", tensor.device).type == "cpu":
        return torch.zeros(tensor.shape, dtype=options.get("dtype", tensor.dtype))
    return to_copy(tensor, **options)


def _split_evenly_if_unknown(tensor: Tensor, sizes: list[int], dim: int = 0) -> Any:
    """Gives a router's experts equal shares of the tokens, as the sizes that were read off the router are zeros."""
    if not any(sizes):
        sizes = [len(share) for share in even_split(tensor.shape[dim], len(sizes))]
    return aten.split_with_sizes.default(tensor, sizes, dim)


def _grouped_mm_in_any_dtype(left: Tensor, right: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Casts around torch's grouped GEMM, which takes only bf16 on `meta`."""
    return grouped_mm(left.bfloat16(), right.bfloat16(), *args, **kwargs).to(left.dtype)


_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    read_scalar: _zero_scalar,
    to_copy: _copy_with_zeros_on_host,
    aten.split_with_sizes.default: _split_evenly_if_unknown,
    grouped_mm: _grouped_mm_in_any_dtype,
}


def _form_of(result: Tensor, args: Any, kwargs: dict[str, Any]) -> _NewTensor | _Alias:
    if result is args[0]:
        return _Alias.FIRST_ARGUMENT
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if any(tensor.untyped_storage() is result.untyped_storage() for tensor in tensors):
        return _Alias.OTHER
    return _NewTensor(result.shape, result.stride(), result.dtype)


def _cache_key(value: Any) -> Any:
    """Returns all that an operator on `meta` can know of an argument."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_cache_key, value))
    return type(value), value
