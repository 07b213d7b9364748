"""Gathers the keys and values of the whole sequence on every rank, and returns their gradients to their owners."""

from typing import NamedTuple

from torch import Tensor

from deepspeed_alst.devices import accumulation_dtype
from deepspeed_alst.parallel.collectives import gather_rows, sum_to_owners
from deepspeed_alst.parallel.groups import Group


class KeyGradients:
    """`KeyGradients` add up what all of a rank's queries contribute to the gradient of a gathered table, in fp32."""

    def __init__(self, table: Tensor, group: Group) -> None:
        self._shape = table.shape
        self._like = table.new_empty(0)
        self._group = group
        self._sums: Tensor | None = None

    @property
    def sums(self) -> Tensor:
        if self._sums is None:
            self._sums = self._like.new_zeros(self._shape, dtype=accumulation_dtype(self._like.dtype))
        return self._sums

    def take(self) -> Tensor:
        """Returns the gradient of this rank's own rows, summed over all ranks' queries. This is collective."""
        sums, self._sums = self.sums, None
        return sum_to_owners(sums, self._group).to(self._like.dtype)


class Keys(NamedTuple):
    """`Keys` are what a tile's queries attend to.

    Through autograd, every tile would make a gradient as large as the whole table. So attention adds to `gradients`
    itself, and autograd only learns from the `anchor` when that is done.

    Attributes:
        anchor: A scalar whose backward follows that of attention, or with `has_one_reader` this rank's rows.
        table: The rows of all ranks' tokens by address, `[length, ..., KV heads, row]`.
        gradients: The sums for the table's gradient. A trace has none, and its table is a stand-in.
        has_one_reader: One call of attention has all queries, so its backward returns the rows' gradient at once.
    """

    anchor: Tensor
    table: Tensor
    gradients: KeyGradients | None
    has_one_reader: bool = False


def gather_keys(rows: Tensor, group: Group) -> Keys:
    """Returns the keys for one call of attention, given this rank's `rows`. This is collective and differentiable."""
    table = gather_rows(rows.detach(), group)
    return Keys(rows, table, KeyGradients(table, group), has_one_reader=True)
