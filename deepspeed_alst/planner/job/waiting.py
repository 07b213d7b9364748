"""Tracks the forward passes whose backward has not begun."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from deepspeed_alst.activations.plan import Plan
from deepspeed_alst.planner.costs.pass_costs import Workload
from deepspeed_alst.planner.search.limits import Constraints


@dataclass(eq=False)
class PlannedPass:
    """A `PlannedPass` is the planner's record of one forward pass."""

    workload: Workload
    constraints: Constraints
    draws_random: bool
    plan: Plan
    held: float = 0  # the bytes that it is predicted to hold, or 0 if memory was too ample to need a prediction
    held_for_images: float = 0  # the bytes that the vision encoder adds to that
    replan: Callable[[Plan], None] | None = None  # It makes the pass change to a leaner plan before its backward.

    def change_to(self, plan: Plan, held: float) -> None:
        """Makes the waiting pass follow `plan`, under which it holds `held` bytes."""
        assert self.replan is not None
        if plan != self.plan:
            self.replan(plan)
        self.plan = plan
        self.held = held


class WaitingPasses:
    """`WaitingPasses` lists the passes that wait for backward. A pass also stops waiting when its graph is freed."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[PlannedPass]] = []

    def __deepcopy__(self, memo: dict[int, object]) -> "WaitingPasses":
        return WaitingPasses()

    def current(self) -> list[PlannedPass]:
        passes = [reference() for reference in self._references]
        return [waiting for waiting in passes if waiting is not None]

    def add(self, new: PlannedPass, results: Sequence[Tensor]) -> None:
        """Lists the pass until backward reaches one of its `results`. Only their graph keeps the record alive."""

        def begin_backward(grad: Tensor) -> None:
            self._references = [weakref.ref(waiting) for waiting in self.current() if waiting is not new]
            new.replan = None

        self._references = [weakref.ref(waiting) for waiting in (*self.current(), new)]
        for result in results:
            if result.requires_grad:
                result.register_hook(begin_backward)

    def forget(self) -> None:
        self._references = []
