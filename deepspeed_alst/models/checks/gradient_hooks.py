"""Verifying hooks on weights. Each rank's hook sees that rank's share of a gradient, so it must be additive."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.upstream.torch import gradient_hooks

_SCALE = 100.0  # above any threshold for clipping
_TOLERANCE = 0.02  # allows for bf16


def gradient_hook_ids(params: Iterable[Tensor]) -> tuple[int, ...]:
    return tuple(key for param in params for key in gradient_hooks(param))


def check_gradient_hooks(model: nn.Module) -> None:
    """Raise `ValueError` unless `hook(a + b)` is `hook(a) + hook(b)` for each hook of `Tensor.register_hook`."""
    for name, param in model.named_parameters():
        if not all(_is_additive(hook, param) for hook in gradient_hooks(param).values()):
            raise ValueError(
                f"The hook on the weight {name} is not linear in the gradient, of which each rank has only a share. "
                "Use DeepSpeed's gradient_clipping, or change the whole gradient after backward."
            )


@torch.no_grad()
def _is_additive(hook: Callable[[Tensor], Tensor | None], param: Tensor) -> bool:
    generator = torch.Generator(param.device).manual_seed(0)
    a, b = (param.new_empty(whole_shape(param)).normal_(0, _SCALE, generator=generator) for _ in range(2))

    def hooked(grad: Tensor) -> Tensor:
        result = hook(grad := grad.clone())
        return grad if result is None else result

    whole = hooked(a + b)
    if torch.equal(whole, a + b):  # It only looks, so it is shown no more made-up numbers.
        return True
    error = (whole - hooked(a) - hooked(b)).norm(dtype=torch.float32)
    return not error > _TOLERANCE * whole.norm(dtype=torch.float32)  # A NaN is the guard's to report.
