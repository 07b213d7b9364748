"""The numbers that ranks compare before a pass. A plan is worked out from these alone, so all ranks get the same."""

from collections.abc import Sequence
from typing import NamedTuple

from deepspeed_alst.activations.plan import TowerNeed


class Demand(NamedTuple):
    """Of each field, the largest among the ranks counts."""

    tokens: int = 0
    head_work: int = 0
    extra_bytes: int = 0  # of whole logits, or of a teacher's states
    adds_between_layers: int = 0  # A layer's input then cannot be rebuilt.
    draws_random: int = 0
    waiting_tokens: int = 0  # of the passes whose backward has not begun
    waiting_bytes: int = 0


class Supply(NamedTuple):
    """Of each field, the smallest among the ranks counts. Sizes are a rank's share of the free bytes."""

    device: int = 0
    host: int = 0
    disk: int = 0
    capability: int = 0  # 90 for CUDA's 9.0, and 0 for a CPU
    ranks_on_node: int = 0
    waiting_tokens: int = 0


class Request(NamedTuple):
    demand: Demand = Demand()
    supply: Supply = Supply()
    tower: TowerNeed = TowerNeed()

    def as_ints(self) -> list[int]:
        return [int(value) for part in self for value in part]

    @classmethod
    def worst_of(cls, requests: Sequence[Sequence[int]]) -> "Request":
        """Takes each rank's `as_ints()`."""
        columns = iter(zip(*requests, strict=True))
        demand = Demand(*(max(next(columns)) for _ in Demand._fields))
        supply = Supply(*(min(next(columns)) for _ in Supply._fields))
        return cls(demand, supply, TowerNeed(*map(max, columns)))
