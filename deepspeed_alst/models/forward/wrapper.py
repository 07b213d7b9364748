"""Gives exact gradients for a user's module that holds a language model and weights of its own, such as a value head.

DeepSpeed adds the ranks' gradients. That is right for a shard's share of a gradient, but a gradient that every rank
computes alike would count `size` times. So every weight's gradient is divided by `size`, and the gradient that enters
the sharded pass is multiplied by `size`. A weight is then exact wherever it is used: before the model, inside it,
after it, or in all three places.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_alst.parallel.collectives import sum_across
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.upstream.torch import gradient_hooks, tree_map_only

_WRAPPER_ATTRIBUTE = "_sequence_parallel_wrapper"


class Wrapper:
    """A `Wrapper` divides the gradients of all weights of `root`, the user's module around `model`, by `size`.

    It does nothing until a weight outside `model` is trained, and stays active from then on.
    """

    def __init__(self, root: nn.Module, model: PreTrainedModel, size: int) -> None:
        self._root = root
        self._model = model
        self._size = size
        self.is_active = False
        for module in root.modules():
            if isinstance(module, PreTrainedModel):  # Any of these models may be prepared too.
                vars(module)[_WRAPPER_ATTRIBUTE] = self
        self.hook_weights()

    def hook_weights(self) -> None:
        """Puts the dividing hook on each trained weight that lacks it, such as one that was just added or unfrozen."""
        if not self.is_active:
            self.is_active = any(weight.requires_grad for weight in self._outer_weights())
        if not self.is_active:
            return
        for weight in self._root.parameters():
            if weight.requires_grad and not any(isinstance(hook, _Divide) for hook in gradient_hooks(weight).values()):
                weight.register_hook(_Divide(self._size))

    def _outer_weights(self) -> list[nn.Parameter]:
        inner_ids = {id(weight) for weight in self._model.parameters()}
        # PEFT's learned prompts only come before the model, where each rank gets its own share of their gradient.
        prompt_encoder = getattr(self._root, "prompt_encoder", None)
        if prompt_encoder is not None:
            inner_ids.update(id(weight) for weight in prompt_encoder.parameters())
        return [weight for weight in self._root.parameters() if id(weight) not in inner_ids]


def refresh_wrapper(model: PreTrainedModel) -> bool:
    """Hooks any new weights of the user's module around `model`, and tells whether this pass must scale gradients.

    Such a pass goes through `average_input_gradient` and `multiply_output_gradients`.
    """
    wrapper = vars(model).get(_WRAPPER_ATTRIBUTE)
    if wrapper is None:
        return False
    wrapper.hook_weights()
    return wrapper.is_active and torch.is_grad_enabled()


def average_input_gradient(embeddings: Tensor, group: Group) -> Tensor:
    """Returns `embeddings`. Backward averages the shards' multiplied gradients, so every rank gets the whole one."""
    return _SumAndScaleGradient.apply(embeddings, 1 / group.size, group)


def multiply_output_gradients(output: Any, group: Group) -> Any:
    """Returns the model's `output`. Backward multiplies the gradient of each of its tensors by the group's size."""

    def multiply_gradient(tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        return _SumAndScaleGradient.apply(tensor, group.size, Group())

    return type(output)(**tree_map_only(Tensor, multiply_gradient, dict(output.items())))


@dataclass(frozen=True)
class _Divide:
    size: int

    def __call__(self, grad: Tensor) -> Tensor:
        return grad / self.size


class _SumAndScaleGradient(torch.autograd.Function):
    """Forward is the identity. Backward sums the gradient over `group`, and multiplies it by `factor`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, factor: float, group: Group) -> Tensor:
        ctx.factor = factor
        ctx.group = group
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return sum_across(grad, ctx.group).mul_(ctx.factor), None, None
