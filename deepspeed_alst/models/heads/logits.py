"""Learning what a model does to its logits without computing them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Step = Callable[[Tensor], Tensor]


def _recorded(function: Callable[..., Tensor]) -> Callable[..., "DeferredLogits"]:
    def method(self: "DeferredLogits", *args: Any, **kwargs: Any) -> "DeferredLogits":
        if any(isinstance(arg, DeferredLogits) or (isinstance(arg, Tensor) and arg.requires_grad) for arg in args):
            raise _refusal("a learned factor")
        return DeferredLogits(self.hidden, (*self.steps, lambda logits: function(logits, *args, **kwargs)))

    return method


@dataclass(frozen=True)
class DeferredLogits:
    """What the head returns while a model runs sharded. It records scales and soft caps, and refuses all else."""

    hidden: Tensor
    steps: tuple[Step, ...] = ()

    __mul__ = __rmul__ = _recorded(operator.mul)
    __truediv__ = _recorded(operator.truediv)
    tanh = _recorded(Tensor.tanh)
    float = _recorded(Tensor.float)
    to = _recorded(Tensor.to)
    contiguous = _recorded(Tensor.contiguous)

    def finisher(self) -> Step:
        """The recorded steps as a function, which does not hold the hidden states."""
        steps = self.steps

        def finish(logits: Tensor) -> Tensor:
            for step in steps:
                logits = step(logits)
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


def _refusal(what: str) -> ValueError:
    return ValueError(f"This model applies {what} to its logits. Only constant scales and soft caps can be sharded.")
