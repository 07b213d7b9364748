"""Defines the interface of all heads."""

from contextlib import ExitStack
from typing import Any, Protocol

from torch import Tensor


class ShardedHead(Protocol):
    """A `ShardedHead` turns a shard's last hidden states into the whole batch's results, for one pass.

    `local_result` is this rank's part of the loss, or a sum of its results. It shows on which rank a NaN began.
    """

    local_result: Tensor | None

    def intercept(self, stack: ExitStack) -> dict[str, Any]:
        """Takes over the model's head until `stack` closes, and returns the arguments for the model's forward."""

    def finish(self, fields: dict[str, Any]) -> None:
        """Replaces the head's `fields` of the model's output with those of the whole batch. This is a collective."""
