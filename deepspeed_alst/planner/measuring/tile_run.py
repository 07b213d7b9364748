"""Runs a piece of token-wise code forward and backward on `meta` tensors, and notes its memory and work."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.planner.measuring.ledger import Counts
from deepspeed_alst.planner.measuring.meta_ledger import MetaLedger, ResultCache
from deepspeed_alst.planner.measuring.profile import LONG_LENGTH, Line, Peak, TileProfile, Work
from deepspeed_alst.tiling.experts import expert_products
from deepspeed_alst.tiling.gradients import nodes_behind
from deepspeed_alst.trees import tensors_in, with_tensors
from deepspeed_alst.upstream.torch import without_dispatch_modes
from deepspeed_alst.upstream.triton import skip_triton_launches

# These are the ledger's two sections of forward.
_UP_TO_EXCHANGE = "up to the first exchange point"
_AFTER_EXCHANGE = "after the first exchange point"


class TileRun:
    """A `TileRun` measures one run, at one length, of code that uses `weights`. Two runs give a `TileProfile`.

    The ledger's sections of backward are numbered by how many weight gradients have arrived. Within such a section the
    memory of weight gradients is constant, so each operator's peak is linear in the tokens.
    """

    def __init__(self, weights: Sequence[Tensor], cache: ResultCache) -> None:
        self.ledger = MetaLedger(cache)
        self._trained_weights = [weight for weight in weights if weight.requires_grad]
        self._gradients_arrived = 0
        # These are bytes. `TileProfile` describes them.
        self._saved = 0
        self._at_exchange = 0
        self._projected = 0
        self._experts: list[tuple[int, int]] = []  # each stack's elements, and its factors' bytes

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Returns `function(*args)`, after backpropagating from the first tensor in that result."""
        leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors_in(args)]
        with ExitStack() as stack:
            stack.enter_context(without_dispatch_modes())  # The ledger of the code around this must not count it.
            stack.enter_context(skip_triton_launches(self.ledger.add_kernel))
            for weight in self._trained_weights:
                stack.enter_context(weight.register_hook(self._note_weight_gradient))

            self.ledger.section = _UP_TO_EXCHANGE
            with self.ledger:
                result = function(*with_tensors(args, [leaves[0].clone(), *leaves[1:]]))  # A tile clones its input too.
            self._saved = self.ledger.live
            self._backward(tensors_in(result)[0], leaves)
        return result

    def note_exchange(self) -> None:
        """Notes that forward has reached an exchange point."""
        if self.ledger.section == _UP_TO_EXCHANGE:
            self._projected = self.ledger.live
            self.ledger.section = _AFTER_EXCHANGE

    def exchange(self, inputs: Sequence[Tensor], result: Tensor, saves: bool) -> Tensor:
        """Stands in for an exchange point that gives `result`. If it `saves`, the graph holds `inputs` and `result`."""
        self.note_exchange()
        # As a tensor argument, `result` would count as an input of the autograd function.
        return _ExchangeStandIn.apply(self._note_backward_of_exchange, saves, lambda: result, *inputs)

    def profile_with(self, long: "TileRun") -> TileProfile:
        """Joins this run, at the short length, with the one at the long length."""

        def work(sections: Sequence[Hashable]) -> Work:
            return Work.through(self._counts(sections), long._counts(sections))

        return TileProfile(
            saved=Line.through(self._saved, long._saved),
            peak=Peak.through(self.ledger.peaks, long.ledger.peaks),
            at_exchange=Line.through(self._at_exchange, long._at_exchange),
            projected=Line.through(self._projected, long._projected),
            forward=work([_UP_TO_EXCHANGE, _AFTER_EXCHANGE]),
            up_to_exchange=work([_UP_TO_EXCHANGE]),
            backward=work(range(self._gradients_arrived + 1)),
            trained_weights=sum(weight.numel() for weight in self._trained_weights),
            experts=[(elements, factor_bytes / LONG_LENGTH) for elements, factor_bytes in long._experts],
        )

    def _backward(self, output: Tensor, leaves: Sequence[Tensor]) -> None:
        trained = [leaf for leaf in leaves if leaf.requires_grad] + self._trained_weights
        if not output.requires_grad or not trained:  # All the trained weights of a first layer may lie in its mixer.
            return
        self._experts = [(each.weight.numel(), each.factor_bytes) for each in expert_products(nodes_behind([output]))]
        output_grad = torch.empty_like(output)
        self.ledger.section = self._gradients_arrived
        with self.ledger:
            torch.autograd.grad(output, trained, output_grad, allow_unused=True)

    def _counts(self, sections: Sequence[Hashable]) -> Counts:
        total = Counts()
        for section in sections:
            total.add(self.ledger.sections.get(section, Counts()))
        return total

    def _note_weight_gradient(self, grad: Tensor) -> None:
        self._gradients_arrived += 1
        self.ledger.section = self._gradients_arrived

    def _note_backward_of_exchange(self) -> None:
        self._at_exchange = max(self._at_exchange, self.ledger.live)


class _ExchangeStandIn(torch.autograd.Function):
    """Has the inputs, the result and the gradients of an exchange point, and none of its work."""

    @staticmethod
    def forward(
        ctx: Any, on_backward: Callable[[], None], saves: bool, get_result: Callable[[], Tensor], *inputs: Tensor
    ) -> Tensor:
        ctx.on_backward = on_backward
        ctx.input_forms = [(tensor.shape, tensor.dtype) for tensor in inputs]
        result = get_result()
        if saves:
            ctx.save_for_backward(*inputs, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.on_backward()
        input_grads = [grad.new_empty(shape, dtype=dtype) for shape, dtype in ctx.input_forms]
        return None, None, None, *input_grads
