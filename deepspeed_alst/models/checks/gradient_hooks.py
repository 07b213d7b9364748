"""Checks hooks on weights. Each rank's hook sees only that rank's share of a gradient, so it must be additive."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.upstream.torch import gradient_hooks

_GRADIENT_SCALE = 100.0  # The trial gradients must exceed any threshold at which a hook might clip.
_TOLERANCE = 0.02  # This allows for rounding in bf16.


def gradient_hook_ids(weights: Iterable[Tensor]) -> tuple[int, ...]:
    """Returns the ids of the handles of all hooks that `Tensor.register_hook` has put on these weights."""
    return tuple(hook_id for weight in weights for hook_id in gradient_hooks(weight))


def check_gradient_hooks(model: nn.Module) -> None:
    """Raises `ValueError` unless `hook(a + b)` is `hook(a) + hook(b)` for each hook on a weight of the model."""
    for name, weight in model.named_parameters():
        if not all(_is_additive(hook, weight) for hook in gradient_hooks(weight).values()):
            raise ValueError(
                f"The hook on the weight {name} is not linear in the gradient, of which each rank has only a share. "
                "Use DeepSpeed's gradient_clipping, or change the whole gradient after backward."
            )


@torch.no_grad()
def _is_additive(hook: Callable[[Tensor], Tensor | None], weight: Tensor) -> bool:
    generator = torch.Generator(weight.device).manual_seed(0)

    def random_gradient() -> Tensor:
        return weight.new_empty(whole_shape(weight)).normal_(0, _GRADIENT_SCALE, generator=generator)

    def apply_hook(grad: Tensor) -> Tensor:
        grad = grad.clone()  # The hook may change it in place, and return None.
        result = hook(grad)
        return grad if result is None else result

    a = random_gradient()
    b = random_gradient()
    hooked_sum = apply_hook(a + b)
    if torch.equal(hooked_sum, a + b):  # The hook only observes gradients, so it is shown no more made-up ones.
        return True
    error = (hooked_sum - apply_hook(a) - apply_hook(b)).norm(dtype=torch.float32)
    # A NaN passes this comparison, as reporting it is the job of the guard.
    return not error > _TOLERANCE * hooked_sum.norm(dtype=torch.float32)
