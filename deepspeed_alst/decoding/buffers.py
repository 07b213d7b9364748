"""Holds tensors that generation appends to, without copying them at every step."""

import torch
from torch import Tensor

from deepspeed_alst.sparse.paths import NONE

_SPARE_ENTRIES = 64


def capacity_for(count: int) -> int:
    """Returns the room that a `Growing` tensor makes when it needs `count` entries."""
    return count + count // 16 + _SPARE_ENTRIES


class Growing:
    """A `Growing` tensor has spare room along its first dimension. It starts as a copy of `entries`."""

    def __init__(self, entries: Tensor) -> None:
        self._storage = entries[:0]
        self._start = self._stop = 0
        self.append(entries)

    def __len__(self) -> int:
        return self._stop - self._start

    @property
    def entries(self) -> Tensor:
        return self._storage[self._start : self._stop]

    def append(self, entries: Tensor) -> None:
        if self._stop + len(entries) > len(self._storage):
            storage = entries.new_empty(capacity_for(len(self) + len(entries)), *entries.shape[1:])
            storage[: len(self)] = self.entries
            self._storage, self._start, self._stop = storage, 0, len(self)
        self._storage[self._stop : self._stop + len(entries)] = entries
        self._stop += len(entries)

    def keep_last(self, count: int) -> None:
        """Drops older entries. Their memory is freed when the tensor next grows."""
        self._start = max(self._start, self._stop - count)

    def reorder_columns(self, order: Tensor) -> None:
        """Replaces the entries with `entries[:, order]`."""
        self.entries.copy_(self.entries[:, order])


class AddressTable:
    """An `AddressTable` has an entry for some tokens, which it finds by their addresses. Those are added in order."""

    def __init__(self, addresses: Tensor, entries: Tensor) -> None:
        # A first entry that no address finds keeps the table from being empty.
        self._addresses = Growing(addresses.new_full((1,), torch.iinfo(addresses.dtype).min))
        self._entries = Growing(entries.new_zeros(1, *entries.shape[1:]))
        self.append(addresses, entries)

    @property
    def entries(self) -> Tensor:
        return self._entries.entries

    def append(self, addresses: Tensor, entries: Tensor) -> None:
        self._addresses.append(addresses)
        self._entries.append(entries)

    def find(self, addresses: Tensor) -> Tensor:
        """Returns the index of each address's entry, or `NONE` if the table has none."""
        known = self._addresses.entries
        indices = torch.searchsorted(known, addresses.contiguous(), out_int32=True).clamp_(max=len(known) - 1)
        return indices.where(known[indices] == addresses, NONE)
