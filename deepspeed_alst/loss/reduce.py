"""Reduces a loss that a user has computed on each rank's shard."""

from collections.abc import Mapping
from typing import Any

import deepspeed.comm as dist
import torch
from torch import Tensor

from deepspeed_alst.devices import accumulation_dtype
from deepspeed_alst.parallel.mpu import Mpu
from deepspeed_alst.upstream.torch import assert_async

Count = Tensor | int | float


def reduce_loss(
    loss: Tensor | Mapping[str, Tensor],
    num_tokens: Count | Mapping[str, Count],
    mpu: Mpu,
    step_tokens: Count | Mapping[str, Count] | None = None,
) -> Any:
    """Returns the token-weighted mean of every rank's mean `loss`, which carries this rank's share of the gradient.

    `num_tokens` is this rank's count. With `step_tokens`, its count over the whole optimizer step, the result is scaled
    so that the average over the step's micro-batches is the mean over all of the step's tokens. Named losses come as
    dicts, share one collective, and return as a dict.
    """
    losses = loss if isinstance(loss, Mapping) else {"loss": loss}
    names = sorted(losses)
    if any(losses[name].numel() != 1 for name in names):
        raise ValueError("reduce_loss takes this rank's mean loss, a scalar, not a loss for each token.")
    means = torch.stack([losses[name].reshape(()) for name in names])
    means = means.to(accumulation_dtype(means.dtype))
    counts = _per_name(num_tokens, names, means, "num_tokens")
    step_counts = counts if step_tokens is None else _per_name(step_tokens, names, means, "step_tokens")
    if not torch.compiler.is_compiling():
        for index, name in enumerate(names):
            _zero_gradient_if_empty(losses[name], counts[index])

    local_sums = torch.where(counts > 0, means, 0) * counts
    has_loss = (means.isfinite() & (means != 0)).to(means.dtype)
    totals = torch.stack([local_sums.detach(), counts, step_counts, has_loss])
    dist.all_reduce(totals, group=mpu.world.handle)
    total_sums, total_counts, total_step_counts, ranks_with_loss = totals.unbind()
    assert_async(
        ((total_counts > 0) | (ranks_with_loss == 0)).all(),
        "reduce_loss got a non-zero loss, but num_tokens is 0 on every rank. Pass the count behind the mean.",
    )

    micro_batches = 1 if step_tokens is None else mpu.accumulation_steps
    scale = micro_batches / torch.where(total_step_counts > 0, total_step_counts, 1)
    # The count covers all replicas already, so this undoes DeepSpeed's average of the gradients over replicas.
    share = local_sums * scale * mpu.replicas
    # The result has the value of the whole mean, and the gradient of this rank's share.
    result = total_sums * scale + (share - share.detach())
    if isinstance(loss, Mapping):
        return {name: result[names.index(name)] for name in loss}
    return result[0]


def _per_name(counts: Count | Mapping[str, Count], names: list[str], like: Tensor, argument: str) -> Tensor:
    """Returns the count of each named loss as one tensor. `argument` is the name that an error gives `counts`."""
    if not isinstance(counts, Mapping):
        counts = dict.fromkeys(names, counts)
    if sorted(counts) != names:
        raise ValueError(f"{argument} names {sorted(counts)}, but the losses are {names}. Give each loss a count.")
    zero = like.new_zeros(())  # Adding a number to this makes a tensor without a copy from the host.
    scalars = []
    for name in names:
        count = counts[name]
        if isinstance(count, Tensor):
            count = count.detach().to(like).reshape(())
        scalars.append(zero + count)
    return torch.stack(scalars)


def _zero_gradient_if_empty(loss: Tensor, count: Tensor) -> None:
    """Makes the backward pass of `loss` give zeros if this rank has no tokens.

    The backward of `total / 0` is NaN even for a zero gradient, and skipping backward would hang the other ranks.
    """

    def zero_if_empty(input_grads: tuple[Tensor | None, ...], output_grads: Any) -> tuple[Tensor | None, ...]:
        return tuple(None if grad is None else torch.where(count > 0, grad, 0) for grad in input_grads)

    if loss.grad_fn is not None:
        loss.grad_fn.register_hook(zero_if_empty)
