"""Exact gradients for a user's module that holds a language model and weights of its own.

DeepSpeed adds the ranks' gradients. That suits a shard's share, but what every rank computes alike would count `size`
times. So every weight's gradient is divided by `size`, and the gradient that enters the sharded pass is multiplied by
it. A weight is then exact wherever it is used: before the model, inside it, after it, or in all three.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_alst.parallel.collectives import sum_across
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.upstream.torch import gradient_hooks, tree_map_only

_ATTRIBUTE = "_sequence_parallel_wrapper"


class Wrapper:
    """It acts from the time that a weight outside `model` is trained."""

    def __init__(self, root: nn.Module, model: PreTrainedModel, size: int) -> None:
        self._root, self._model, self._size, self._active = root, model, size, False
        for part in root.modules():  # Any of them may be prepared too.
            if isinstance(part, PreTrainedModel):
                vars(part)[_ATTRIBUTE] = self
        self.hook_weights()

    def hook_weights(self) -> bool:
        """Also those that were added or unfrozen since the last pass. Returns whether it acts."""
        self._active = self._active or any(param.requires_grad for param in _outer_weights(self._root, self._model))
        for param in self._root.parameters() if self._active else ():
            if param.requires_grad and not any(isinstance(hook, _Divide) for hook in gradient_hooks(param).values()):
                param.register_hook(_Divide(self._size))
        return self._active


def _outer_weights(root: nn.Module, model: PreTrainedModel) -> list[nn.Parameter]:
    """PEFT's prompts are none: they only come before the model, where each rank gets its share of their gradient."""
    inner = [model, getattr(root, "prompt_encoder", model)]
    known = {id(param) for part in inner for param in part.parameters()}
    return [param for param in root.parameters() if id(param) not in known]


def is_wrapped(model: PreTrainedModel) -> bool:
    """Whether a pass must go through `entering` and `leaving`."""
    return _ATTRIBUTE in vars(model) and vars(model)[_ATTRIBUTE].hook_weights() and torch.is_grad_enabled()


def entering(embeddings: Tensor, group: Group) -> Tensor:
    """In backward, the shards' gradients become the whole one on every rank."""
    return _Scale.apply(embeddings, 1 / group.size, group)


def leaving(output: Any, group: Group) -> Any:
    def scaled(tensor: Tensor) -> Tensor:
        return _Scale.apply(tensor, group.size, Group()) if tensor.requires_grad else tensor

    return type(output)(**tree_map_only(Tensor, scaled, dict(output.items())))


@dataclass(frozen=True)
class _Divide:
    size: int

    def __call__(self, grad: Tensor) -> Tensor:
        return grad / self.size


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, factor: float, group: Group) -> Tensor:
        ctx.factor, ctx.group = factor, group
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return sum_across(grad, ctx.group).mul_(ctx.factor), None, None
