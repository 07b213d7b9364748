"""Records what a model does to its logits, without computing them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

LogitsTransform = Callable[[Tensor], Tensor]


def _recording(function: Callable[..., Tensor]) -> Callable[..., "DeferredLogits"]:
    """Returns a method of `DeferredLogits` that records `function` in place of applying it."""

    def method(self: "DeferredLogits", *args: Any, **kwargs: Any) -> "DeferredLogits":
        if any(isinstance(arg, DeferredLogits) or (isinstance(arg, Tensor) and arg.requires_grad) for arg in args):
            raise _refusal("a learned factor")

        def transform(logits: Tensor) -> Tensor:
            return function(logits, *args, **kwargs)

        return DeferredLogits(self.hidden, (*self.transforms, transform))

    return method


@dataclass(frozen=True)
class DeferredLogits:
    """`DeferredLogits` are what the head returns while a model runs sharded.

    They hold the head's input, `hidden`, which is `[1, shard, width]`. They record the scales, soft caps and casts that
    the model applies to its logits, and refuse all other operations.
    """

    hidden: Tensor
    transforms: tuple[LogitsTransform, ...] = ()

    __mul__ = _recording(operator.mul)
    __rmul__ = _recording(operator.mul)
    __truediv__ = _recording(operator.truediv)
    tanh = _recording(Tensor.tanh)
    float = _recording(Tensor.float)
    to = _recording(Tensor.to)
    contiguous = _recording(Tensor.contiguous)

    def finisher(self) -> LogitsTransform:
        """Returns a function that applies the recorded transforms to real logits, and does not keep `hidden` alive."""
        transforms = self.transforms

        def finish(logits: Tensor) -> Tensor:
            for transform in transforms:
                logits = transform(logits)
            return logits

        return finish

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "DeferredLogits":
        if function is not torch.tanh:
            raise _refusal(getattr(function, "__name__", str(function)))
        return args[0].tanh()

    def __getitem__(self, index: Any) -> Any:
        raise _refusal("indexing")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in ("device", "shape", "view"):
            raise ValueError(f"This model reads its logits' {name}, as for a loss of its own, which cannot be sharded.")
        raise _refusal(name)


def _refusal(operation: str) -> ValueError:
    return ValueError(
        f"This model applies {operation} to its logits. Only constant scales and soft caps can be sharded."
    )
