"""Running a piece of token-wise code forward and backward on `meta` tensors, and noting what it takes."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.planner.ledger import Counts
from deepspeed_alst.planner.meta import MetaLedger
from deepspeed_alst.planner.profile import Line, Peak, TileProfile, Work
from deepspeed_alst.trees import tensors_in, with_tensors
from deepspeed_alst.upstream.torch import without_dispatch_modes
from deepspeed_alst.upstream.triton import skip_triton_launches

_UP_TO_EXCHANGE, _AFTER_EXCHANGE = "up to the exchange", "after the exchange"


class Sample:
    """One run at one length. Backward is cut into sections by the number of weight gradients that have arrived.

    Within such a section the memory of weight gradients is constant, so each operator's peak is linear in the tokens.
    """

    def __init__(self, weights: Sequence[Tensor], layouts: dict[Hashable, Any]) -> None:
        self.ledger = MetaLedger(layouts)
        self._weights = [weight for weight in weights if weight.requires_grad]
        self._saved = self._at_exchange = self._projected = self._arrived = 0

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Returns `function(*args)`, whose first tensor it also backpropagates from."""
        ledger = self.ledger
        leaves = [part.detach().requires_grad_(part.requires_grad) for part in tensors_in(args)]
        with ExitStack() as stack:
            stack.enter_context(without_dispatch_modes())
            stack.enter_context(skip_triton_launches(ledger.add_kernel))
            for weight in self._weights:
                stack.enter_context(weight.register_hook(self._note_weight_gradient))
            ledger.section = _UP_TO_EXCHANGE
            with ledger:
                result = function(*with_tensors(args, [leaves[0].clone(), *leaves[1:]]))  # A tile clones its input too.
            self._saved, first = ledger.live, tensors_in(result)[0]
            trained = [*(leaf for leaf in leaves if leaf.requires_grad), *self._weights]
            if first.requires_grad and trained:  # All the trained weights of a first layer may lie in its mixer.
                seed = torch.empty_like(first)
                ledger.section = self._arrived
                with ledger:
                    torch.autograd.grad(first, trained, seed, allow_unused=True)
        return result

    def note_exchange(self) -> None:
        """Marks the point where forward reaches its first exchange."""
        if self.ledger.section == _UP_TO_EXCHANGE:
            self._projected, self.ledger.section = self.ledger.live, _AFTER_EXCHANGE

    def exchange(self, inputs: Sequence[Tensor], result: Tensor, saves: bool) -> Tensor:
        """Stands in for an exchange that gives `result`. If it `saves`, backward holds its inputs and that result."""
        self.note_exchange()
        return _Exchange.apply(self._note_backward_of_exchange, saves, lambda: result, *inputs)

    def profile_with(self, long: "Sample") -> TileProfile:
        """Joins this run, at the short length, with the one at the long length."""

        def work(*sections: Hashable) -> Work:
            return Work.through(self._counts(sections), long._counts(sections))

        return TileProfile(
            saved=Line.through(self._saved, long._saved),
            peak=Peak.through(self.ledger.peaks, long.ledger.peaks),
            at_exchange=Line.through(self._at_exchange, long._at_exchange),
            projected=Line.through(self._projected, long._projected),
            forward=work(_UP_TO_EXCHANGE, _AFTER_EXCHANGE),
            up_to_exchange=work(_UP_TO_EXCHANGE),
            backward=work(*range(self._arrived + 1)),
            trained_weights=sum(weight.numel() for weight in self._weights),
        )

    def _counts(self, sections: Sequence[Hashable]) -> Counts:
        total = Counts()
        for section in sections:
            total.add(self.ledger.sections.get(section, Counts()))
        return total

    def _note_weight_gradient(self, grad: Tensor) -> None:
        self._arrived += 1
        self.ledger.section = self._arrived

    def _note_backward_of_exchange(self) -> None:
        self._at_exchange = max(self._at_exchange, self.ledger.live)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, note: Callable[[], None], saves: bool, result: Callable[[], Tensor], *inputs: Tensor) -> Any:
        ctx.note, ctx.inputs = note, [(part.shape, part.dtype) for part in inputs]
        output = result()
        if saves:
            ctx.save_for_backward(*inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.note()
        return None, None, None, *(grad.new_empty(shape, dtype=dtype) for shape, dtype in ctx.inputs)
