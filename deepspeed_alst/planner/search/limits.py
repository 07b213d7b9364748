"""Says how much memory a plan may take, and what else it must respect."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from deepspeed_alst.activations.plan import Tiling
from deepspeed_alst.planner.costs.zero_states import GradientMemory


@dataclass(frozen=True)
class MemoryLimits:
    """`MemoryLimits` holds the bytes that a pass may take in each place."""

    device: float
    gradients: GradientMemory  # what gradients and ZeRO take out of `device`
    host: float = 0
    disk: float = 0
    held: float = math.inf  # This bounds what stays on the device between forward and backward.


class Constraints(NamedTuple):
    """`Constraints` hold what a plan must respect beside the config."""

    may_rebuild: bool = True  # Otherwise every layer keeps its input.
    # With dropout, only these tiles draw the right masks. A layer keeps its graph only if that draws the same ones.
    tiling: Tiling | None = None
    loss_shrink: int | None = None  # A head that has run will rerun in the same tiles.
