"""Defines what a prepared model needs from `planner/` and `runtime/`, which `models/` cannot import."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from deepspeed_alst.activations.plan import Plan
from deepspeed_alst.models.inputs import ShardedInputs
from deepspeed_alst.parallel.groups import Group


class PassGuard(Protocol):
    """A `PassGuard` checks the engine before a training pass, and the loss after it."""

    def before(self) -> None:
        """Raises `ValueError` if the engine is not set up for sharded passes."""

    def replicas_meet(self) -> bool:
        """Tells whether the replicas must wait for each other in this pass."""

    def after(self, local: Tensor | None, loss: Tensor | None, error: Exception | None, group: Group, /) -> None:
        """Raises on all ranks of `group` if any has an `error`, or a loss that is not finite.

        `local` is this rank's part of `loss`. This is a collective.
        """


class Planner(Protocol):
    """A `Planner` picks the plan of each pass."""

    def without_backward(self) -> Plan:
        """Returns the plan for a pass that keeps nothing for backward."""

    def request(self, inputs: ShardedInputs | None, draws_random: bool = False, /) -> Sequence[int]:
        """Returns what `plan` must know of this rank. Without `inputs`, returns the same number of zeros."""

    def plan(self, requests: Sequence[Sequence[int]], forward: Callable[..., Any], group: Group, /) -> Plan:
        """Returns the same plan on all ranks of `group`, given the `request` of each and the model's own `forward`."""

    def track(self, results: Sequence[Tensor], replan: Callable[[Plan], None], /) -> None:
        """Notes that the pass which was planned last has run. Until its backward, `replan` changes its plan."""
