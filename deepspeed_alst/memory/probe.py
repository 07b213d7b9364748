"""Learning from one token which of a layer's products a rerun can do without.

A tile runs its layer more than once, and not every run needs every result. Nothing is assumed about the layer: a
product is left out only if replacing it with NaN or an infinity changes nothing that the run is for.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.attention.sharded import Request
from deepspeed_alst.memory.gradients import leaves_behind
from deepspeed_alst.memory.replay import Replay
from deepspeed_alst.memory.swap import swapped
from deepspeed_alst.memory.tiles import tensors_in

_LAST_FEW = 3  # With an adapter, the last projection is three linear modules.
# A ReLU or a threshold can swallow NaN, but then tells the two infinities apart.
_POISONS = (torch.nan, torch.inf, -torch.inf)


@dataclass(frozen=True)
class Anatomy:
    attention_calls: int
    feeds_attention: Sequence[nn.Linear] = ()  # of no use once attention's output is known
    feeds_output: Sequence[nn.Linear] = ()  # backward needs their inputs but not their results


def probe(layer: nn.Module, run: Callable[[Callable[[Request], Tensor]], Any], device: torch.device) -> Anatomy:
    """`run(attend)` runs the layer on one token."""
    replay = Replay(device, seed=0)
    order: list[Any] = []  # linear modules as they are called, and None for attention
    answer: list[Tensor] = []  # one tensor for all runs, so that their gradients can be compared

    def attend(request: Request) -> Tensor:
        order.append(None)
        shape = *request.q.shape[:2], request.v.shape[2]
        answer.append(request.v.new_ones(shape, requires_grad=torch.is_grad_enabled()))
        return answer[0] if answer[0].shape == shape else answer[-1]

    def results(poisoned: Sequence[nn.Linear] = (), fill: float = 0) -> list[Tensor]:
        with replay.tile(0), left_out(poisoned, fill):
            return tensors_in(run(attend))

    def gradients(poisoned: Sequence[nn.Linear] = (), fill: float = 0) -> Sequence[Tensor]:
        outputs = [output for output in results(poisoned, fill) if output.requires_grad]
        return torch.autograd.grad(outputs, leaves, list(map(torch.ones_like, outputs)), materialize_grads=True)

    def harmless(candidates: list[nn.Linear], observe: Callable[..., Sequence[Tensor]]) -> list[nn.Linear]:
        expected = observe() if candidates else []
        return [
            part
            for part in candidates
            if all(all(map(torch.equal, observe([part], fill), expected)) for fill in _POISONS)
        ]

    with ExitStack() as stack:
        for part in layer.modules():
            if type(part) is nn.Linear and "forward" not in vars(part) and not part._forward_hooks:
                stack.enter_context(part.register_forward_hook(lambda part, *_: order.append(part)))
        leaves = leaves_behind([output for output in results() if output.requires_grad])
    called = list(order)
    if called.count(None) != 1:
        return Anatomy(called.count(None))
    before, after = called[: called.index(None)], called[called.index(None) + 1 :]
    return Anatomy(1, harmless(before, results), harmless(after[-_LAST_FEW:] if leaves else [], gradients))


@contextmanager
def left_out(linears: Sequence[nn.Linear], fill: float = 0) -> Iterator[None]:
    """Inside the block these modules return `fill` at no cost. Their backward is unchanged."""
    with ExitStack() as stack:
        for part in linears:
            stack.enter_context(swapped(part, "forward", partial(_Hollow.apply, fill, part.weight, part.bias)))
        yield


class _Hollow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fill: float, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
        kind = inputs.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else inputs.dtype
        ctx.save_for_backward(weight, inputs if weight.requires_grad else None)
        return inputs.new_full((*inputs.shape[:-1], len(weight)), fill, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, inputs), (_, for_weight, for_bias, for_inputs) = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.reshape(-1, len(weight))
        return (
            None,
            rows.T @ inputs.reshape(len(rows), -1).to(grad.dtype) if for_weight else None,
            rows.sum(0) if for_bias else None,
            grad @ weight.to(grad.dtype) if for_inputs else None,
        )
