"""Holds the numbers that ranks compare before a pass. A plan follows from these alone, so all ranks get the same."""

from collections.abc import Sequence
from typing import NamedTuple

from deepspeed_alst.activations.plan import TowerMemory


class PassRequirements(NamedTuple):
    """`PassRequirements` describe one rank's pass. The plan is made for the largest value of each field on any rank."""

    tokens: int = 0  # These are the distinct ones.
    copies: int = 0  # So many copies of shared tokens get logits too, from a router or from an untiled head.
    extra_spans: int = 0  # The rank's mixers run in so many more spans than they would on one plain document.
    head_work: int = 0  # a `HeadWork`
    extra_bytes: int = 0  # of whole logits, or of further hidden states for the head
    adds_between_layers: int = 0  # It is 1 if image features are added there. An input then cannot be rebuilt.
    draws_random: int = 0  # It is 1 if the model draws random numbers, as for dropout.
    waiting_tokens: int = 0  # of the earlier passes whose backward has not begun
    waiting_bytes: int = 0  # what those passes hold on the device


class RankResources(NamedTuple):
    """`RankResources` describe what one rank has. The plan is made for the smallest value of each field on any rank."""

    device: int = 0  # These three are the rank's share of the free bytes in each place.
    host: int = 0
    disk: int = 0
    capability: int = 0  # It is 90 for CUDA's 9.0, and 0 for a CPU.
    ranks_on_node: int = 0
    waiting_tokens: int = 0  # It repeats the requirement, so that its least and largest values show if ranks differ.


class Request(NamedTuple):
    """A `Request` is all that one rank tells the others. It travels as a list of integers."""

    requirements: PassRequirements = PassRequirements()
    resources: RankResources = RankResources()
    tower: TowerMemory = TowerMemory()

    def as_ints(self) -> list[int]:
        return [int(value) for value in (*self.requirements, *self.resources, *self.tower)]

    @classmethod
    def worst_of(cls, requests: Sequence[Sequence[int]]) -> "Request":
        """Returns the largest requirements and the smallest resources, given each rank's `as_ints()`."""
        columns = iter(zip(*requests, strict=True))  # Each column has one field's values on all ranks.
        requirements = PassRequirements(**{name: max(next(columns)) for name in PassRequirements._fields})
        resources = RankResources(**{name: min(next(columns)) for name in RankResources._fields})
        tower = TowerMemory(**{name: max(next(columns)) for name in TowerMemory._fields})
        return cls(requirements, resources, tower)
