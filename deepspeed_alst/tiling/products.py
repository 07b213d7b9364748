"""Leaves out the forward GEMM of a linear module, whose result is of no use or is known from an earlier run."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepspeed_alst.devices import autocast_dtype
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.upstream.torch import version_of


def plain_linears(module: nn.Module) -> list[nn.Linear]:
    """Returns the submodules that are exactly `nn.Linear`, with its own forward."""
    return [child for child in module.modules() if type(child) is nn.Linear and "forward" not in vars(child)]


@contextmanager
def skip_forward(linears: Sequence[nn.Linear], frozen: bool = False) -> Iterator[None]:
    """Inside the block these modules return NaN at no cost, while their backward stays exact.

    With `frozen`, backward leaves out their weights' gradients too.
    """
    with ExitStack() as stack:
        for linear in linears:
            stack.enter_context(patch_attribute(linear, "forward", partial(_skipped_forward, linear, frozen)))
        yield


def _skipped_forward(linear: nn.Linear, frozen: bool, input: Tensor) -> Tensor:
    shape = (*input.shape[:-1], len(linear.weight))
    nans = partial(input.new_full, shape, torch.nan, dtype=autocast_dtype(input.device) or input.dtype)
    if frozen:
        return _KnownLinear.apply(linear.weight.detach(), None, input, nans)
    return _KnownLinear.apply(linear.weight, linear.bias, input, nans)


class _Product(NamedTuple):
    linear: nn.Linear
    result: Tensor
    version: int


class KeptProducts:
    """Carries the results of a module's first GEMMs from one run of a tile to its next run."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._kept: defaultdict[Hashable, list[_Product]] = defaultdict(list)

    @contextmanager
    def during_run(self, tile: Hashable, keeps: Callable[[], bool]) -> Iterator[None]:
        """Surrounds a run of `tile`, which reuses the last run's results and keeps its own while `keeps()` is true."""
        earlier = self._kept.pop(tile, [])

        def forward(linear: nn.Linear, input: Tensor) -> Tensor:
            known = earlier.pop(0) if earlier else None
            # Some code writes into a product, which changes its version.
            if known is not None and known.linear is linear and version_of(known.result) == known.version:
                result = _KnownLinear.apply(linear.weight, linear.bias, input, known.result.detach)
            else:
                result = nn.Linear.forward(linear, input)
            if keeps():
                self._kept[tile].append(_Product(linear, result.detach(), version_of(result)))
            return result

        with ExitStack() as stack:
            for linear in plain_linears(self._module):
                stack.enter_context(patch_attribute(linear, "forward", partial(forward, linear)))
            yield


class _KnownLinear(torch.autograd.Function):
    """Returns `result()` in place of `F.linear(inputs, weight, bias)`, and has that function's backward."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, inputs: Tensor, result: Callable[[], Tensor]) -> Tensor:
        ctx.save_for_backward(weight, inputs if weight.requires_grad else None)
        return result()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, inputs = ctx.saved_tensors
        weight_needs_grad, bias_needs_grad, inputs_need_grad, _ = ctx.needs_input_grad
        rows = grad.reshape(-1, len(weight))
        weight_grad = bias_grad = inputs_grad = None
        if weight_needs_grad:
            weight_grad = rows.T @ inputs.reshape(len(rows), -1).to(grad.dtype)
        if bias_needs_grad:
            bias_grad = rows.sum(0)
        if inputs_need_grad:
            inputs_grad = (rows @ weight.to(grad.dtype)).unflatten(0, grad.shape[:-1])
        return weight_grad, bias_grad, inputs_grad, None
