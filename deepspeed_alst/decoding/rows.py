"""Describes the rows that are being continued: where their prompts lie, and how far they have come."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.decoding.buffers import Growing
from deepspeed_alst.parallel.collectives import sum_across
from deepspeed_alst.sparse.paths import NONE

_Value = TypeVar("_Value")


class Rows:
    """`Rows` continue the left-padded prompts of `layout`. Each prompt has `copies` adjacent rows, as for samples.

    A new token's address follows those of the prompts, by step and then by row. The ranks take turns to hold the keys
    of a step.

    Attributes:
        last_places: The place of the last token of each row's prompt, on the CPU.
        prompt_lengths: The number of tokens in each row's prompt, on the CPU.
        step: The number of the tokens that are being decoded, from 0. It is -1 while the prompts are read.
    """

    def __init__(self, layout: Layout, copies: int, device: torch.device) -> None:
        self.layout = layout
        self.group = layout.topology.sequence
        self.device = device
        self.last_places = layout.places(layout.all_slots()[:, -1]).repeat_interleave(copies)
        self.prompt_lengths = layout.real.sum(1).repeat_interleave(copies)
        self.step = -1
        self._copies = copies
        self._address_table: Growing | None = None  # It is `[columns, rows]`, and only sparse attention needs it.
        self._once: dict[Hashable, Any] = {}
        self._in_step: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.last_places)

    @property
    def depths(self) -> Tensor:
        """Returns the number of tokens before each row's present token, on the CPU."""
        return self.prompt_lengths + self.step

    @property
    def depths_on_device(self) -> Tensor:
        return self.once_a_step("depths", lambda: self.on_device(self.depths))

    @property
    def holds_step(self) -> bool:
        """Tells whether this rank holds the keys of the present tokens."""
        return self.step % self.group.size == self.group.rank

    @property
    def present_addresses(self) -> Tensor:
        first = self.layout.length + self.step * len(self)
        return torch.arange(first, first + len(self), dtype=torch.int32, device=self.device)

    def begin_step(self) -> None:
        self.step += 1
        self._in_step.clear()
        if self._address_table is not None:
            self._address_table.append(self.present_addresses[None])

    def reorder(self, order: Tensor) -> None:
        """Has each row go on from the row that `order` names, which has the same prompt."""
        if self._address_table is not None:
            self._address_table.reorder_columns(order)

    def free(self) -> None:
        """Drops what the layers have shared, which refers back to the rows."""
        self._once.clear()
        self._in_step.clear()
        self._address_table = None

    def once(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        """Returns `make()`, which is called once for each key."""
        if key not in self._once:
            self._once[key] = make()
        return self._once[key]

    def once_a_step(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        """Returns `make()`, which is called once in a step for each key."""
        if key not in self._in_step:
            self._in_step[key] = make()
        return self._in_step[key]

    def on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)

    def addresses(self, depths: Tensor, rows: slice = slice(None)) -> Tensor:
        """Returns the addresses of the tokens at `depths`, `[rows, ...]`. Where a row has none, there is `NONE`."""
        if self._address_table is None:
            assert self.step == -1, "The table must see every step."
            self._address_table = Growing(self._prompt_addresses())
        table = self._address_table.entries.T[rows]
        columns = depths.flatten(1) + self._padding[rows]
        exists = (depths.flatten(1) >= 0) & (columns < table.shape[1])
        return table.gather(1, columns.where(exists, 0)).where(exists, NONE).view(depths.shape)

    def read(self, shard: Tensor, addresses: Tensor) -> Tensor:
        """Returns all ranks' `[shard, ...]` at these addresses, with zeros for `NONE`. This is collective."""
        own_rows = addresses - self.group.rank * len(shard)
        is_own = (own_rows >= 0) & (own_rows < len(shard))
        entries = shard[own_rows.where(is_own, 0)]
        entries[~is_own] = 0
        return sum_across(entries, self.group)

    @functools.cached_property
    def _padding(self) -> Tensor:
        return self.on_device(self.layout.real.shape[1] - self.prompt_lengths[:, None])

    def _prompt_addresses(self) -> Tensor:
        by_slot = self.layout.addresses()[self.layout.places(self.layout.all_slots())]
        return self.on_device(by_slot.int()).repeat_interleave(self._copies, 0).T
