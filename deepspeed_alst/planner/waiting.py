"""The forward passes whose backward has not begun."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from deepspeed_alst.activations.plan import Plan
from deepspeed_alst.planner.costs import Workload
from deepspeed_alst.planner.search import Constraints


@dataclass(eq=False)
class Pass:
    """One forward pass. Its sizes are in bytes, and `replan` has it change to a leaner plan."""

    workload: Workload
    constraints: Constraints
    draws_random: bool
    plan: Plan
    held: float = 0  # by prediction, or 0 if memory was too ample to need one
    held_for_images: float = 0
    replan: Callable[[Plan], None] | None = None


class WaitingPasses:
    """A pass also stops waiting when its autograd graph is freed."""

    def __init__(self) -> None:
        self._passes: list[weakref.ref[Pass]] = []

    def __deepcopy__(self, memo: dict[int, object]) -> "WaitingPasses":
        return WaitingPasses()

    def current(self) -> list[Pass]:
        return [each for reference in self._passes if (each := reference())]

    def add(self, new: Pass, results: Sequence[Tensor]) -> None:
        """The pass waits until backward reaches one of its `results`, whose graph keeps it alive."""

        def begin_backward(grad: Tensor) -> None:
            self._passes = [weakref.ref(each) for each in self.current() if each is not new]
            new.replan = None

        self._passes = [weakref.ref(each) for each in (*self.current(), new)]
        for result in results:
            if result.requires_grad:
                result.register_hook(begin_backward)

    def forget(self) -> None:
        self._passes = []
