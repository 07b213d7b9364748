"""Running operators on `meta` tensors quickly, and going on where one asks for values."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.parallel.indices import even_split
from deepspeed_alst.planner.ledger import Ledger
from deepspeed_alst.upstream.torch import aten, grouped_mm, read_scalar, to_copy


class MetaLedger(Ledger):
    """Torch works out most shapes in Python, which is slow. So the result's layout is remembered for each call."""

    def __init__(self, layouts: dict[Hashable, Any] | None = None) -> None:
        super().__init__("meta")
        self._layouts = {} if layouts is None else layouts

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (args and isinstance(args[0], Tensor) and args[0].is_meta):
            return operator(*args, **kwargs)
        if operator in _SUBSTITUTES:
            return _SUBSTITUTES[operator](*args, **kwargs)
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        key = operator, _describe(args), _describe(tuple(kwargs.items()))
        layout = self._layouts.get(key)
        if layout is None:
            result = operator(*args, **kwargs)
            if isinstance(result, Tensor) and result.is_meta:
                self._layouts[key] = _layout(result, args, kwargs)
            return result
        if isinstance(layout, bool):
            return args[0] if layout else operator(*args, **kwargs)
        shape, strides, dtype = layout
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _scalar(tensor: Tensor) -> Any:
    return torch.zeros((), dtype=tensor.dtype).item()


def _copy(tensor: Tensor, **options: Any) -> Tensor:
    if options.get("device", tensor.device).type == "cpu":
        return torch.zeros(tensor.shape, dtype=options.get("dtype", tensor.dtype))
    return to_copy(tensor, **options)


def _split(tensor: Tensor, sizes: list[int], dim: int = 0) -> Any:
    """Sizes that were read off a router come out as zeros. Its experts are given equal shares."""
    sizes = sizes if any(sizes) else [len(share) for share in even_split(tensor.shape[dim], len(sizes))]
    return aten.split_with_sizes.default(tensor, sizes, dim)


def _grouped_product(left: Tensor, right: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Its `meta` side takes only bf16."""
    return grouped_mm(left.bfloat16(), right.bfloat16(), *args, **kwargs).to(left.dtype)


# Every value that the host asks for is zero.
_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    read_scalar: _scalar,
    to_copy: _copy,
    aten.split_with_sizes.default: _split,
    grouped_mm: _grouped_product,
}


def _layout(result: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
    """True if the result is the first argument, and False if it shares an argument's memory in another way."""
    if result is args[0]:
        return True
    given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if any(value.untyped_storage() is result.untyped_storage() for value in given):
        return False
    return result.shape, result.stride(), result.dtype


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_describe, value))
    return type(value), value
