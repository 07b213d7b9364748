"""Holds the KV cache of one sparse attention module, and runs its indexer and compressor on each row's new token.

Attention's keys stay divided among the ranks. The indexer's own code needs all of its keys, which are small, so every
rank holds those, and the ranks divide the rows that are to be scored.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.decoding.buffers import AddressTable
from deepspeed_alst.decoding.merging import merged_output, partial_result
from deepspeed_alst.decoding.rows import Rows
from deepspeed_alst.devices import accumulation_dtype, autocast
from deepspeed_alst.models.sparse.attention import KeysCall, QueriesCall, SparseModule
from deepspeed_alst.models.sparse.indexers import Arguments, Indexer, KeyMaker
from deepspeed_alst.models.sparse.selection import Selection, pooling_of, rows_of, selection_shape
from deepspeed_alst.parallel.collectives import sum_across
from deepspeed_alst.sparse.attention import kernel_for
from deepspeed_alst.sparse.paths import NONE
from deepspeed_alst.sparse.runs import Pooling
from deepspeed_alst.trees import tensors_in, with_tensors


class SparseCache:
    """A `SparseCache` is filled while the prompts are read, and is then the module's route in each decoding step.

    Here a `Selection` holds depths, and not addresses. With a compressor, a token's plain entry is found under twice
    its address, and the compressed entry of the pool that it ends under one more.
    """

    _table: AddressTable
    _index: "_Index"
    _compressed: "_NewPools"

    def __init__(self, sparse: SparseModule, rows: Rows) -> None:
        self._sparse = sparse
        self._rows = rows
        self._pools: list[_NewPools] = []

    def keep_index_keys(self, arguments: Arguments, all_keys: Tensor, pooling: Pooling) -> None:
        """Takes the indexer's arguments for this rank's shard, and its keys of all ranks by address."""
        assert self._sparse.indexer is not None
        pools = _NewPools(self._sparse.indexer, pooling, arguments, self._rows)
        self._pools.append(pools)
        self._index = _Index(self._sparse.indexer, pools, all_keys, self._rows)

    def keep_entries(self, entries: Tensor, call: KeysCall) -> None:
        """Takes this rank's part of attention's table. With a compressor, only what can still be read is kept."""
        rows, compressor = self._rows, self._sparse.compressor
        if compressor is None:
            first = rows.group.rank * len(entries)
            rows.addresses(rows.depths_on_device[:, None])  # This has the rows track their addresses.
            own = torch.arange(first, first + len(entries), dtype=torch.int32, device=entries.device)
            self._table = AddressTable(own, entries)
            return
        assert call.compressor_arguments is not None
        pooling = pooling_of(compressor, call.compressor_arguments)
        self._compressed = _NewPools(compressor, pooling, call.compressor_arguments, rows)
        self._pools.append(self._compressed)
        window = _latest(rows, self._sparse.module.config.sliding_window)
        wanted = torch.cat([2 * window.flatten(), 2 * _ends_of_prompts_pools(rows, pooling.size) + 1]).unique()
        entries = entries.flatten(0, 1)
        first = rows.group.rank * len(entries)
        own = wanted[(wanted >= first) & (wanted < first + len(entries))]
        self._table = AddressTable(own, entries[own - first])

    def intercept(self) -> AbstractContextManager[None]:
        return self._sparse.intercept(self)

    def reorder(self, order: Tensor) -> None:
        for pools in self._pools:
            pools.reorder(order)

    def select(self, arguments: Arguments) -> None:
        left = self._for_later_layers()
        left[Selection] = self._index.select(arguments, left.setdefault("candidates", {}))

    def gather(self, call: KeysCall) -> AddressTable:
        addresses, entries = self._rows.present_addresses, call.rows[0]
        if call.compressor_arguments is not None:
            ending_rows, keys = self._compressed.add(call.compressor_arguments)
            addresses = 2 * addresses
            if keys is not None:
                addresses, order = torch.cat([addresses, addresses[ending_rows] + 1]).sort()
                entries = torch.cat([entries, keys[:, None].to(entries.dtype)])[order]
        if self._rows.holds_step:
            self._table.append(addresses, entries)
        return self._table

    def attend(self, call: QueriesCall, keys: AddressTable) -> Tensor:
        q = call.q.contiguous()
        out = q.new_empty(*q.shape[:2], call.options.value_dim)
        lse = q.new_empty(q.shape[:2], dtype=accumulation_dtype(q.dtype))
        with autocast(q.device, None):
            kernel_for(q).forward(q, keys.entries, keys.find(self._picked(call.window)), None, call.options, out, lse)
        return merged_output([partial_result(out, lse)], call.sinks, self._rows.group).to(q.dtype)

    def _for_later_layers(self) -> dict[Any, Any]:
        return self._rows.once_a_step("for later layers", dict)

    def _picked(self, window: int | None) -> Tensor:
        """Returns the table's addresses that each row reads, `[rows, 1 or KV heads, keys]`."""
        rows = self._rows
        selection: Any = self._for_later_layers().get(Selection)
        if window is None:
            ends = selection.ends[0, ..., None]
            ages = torch.arange(selection.block_size, device=rows.device)
            return rows.addresses((ends - ages).where(ages <= ends % selection.block_size, NONE).flatten(2))
        if self._sparse.indexer is None:
            pool_ends = _pool_ends(rows, self._compressed.pooling.size)[:, None]
        else:
            pool_ends = rows.addresses(selection.ends[0])
        return torch.cat([2 * _latest(rows, window)[:, None], 2 * pool_ends + 1], 2)


class _NewPools:
    """Makes the key of each pool that a new token completes. For that it keeps each row's latest arguments."""

    def __init__(self, maker: KeyMaker, pooling: Pooling, arguments: Arguments, rows: Rows) -> None:
        self.pooling = pooling
        self._maker = maker
        self._rows = rows
        addresses = _latest(rows, pooling.reach)
        self._latest = [rows.read(tensor[0], addresses) for tensor in tensors_in(arguments)]

    def add(self, arguments: Arguments) -> tuple[Tensor, Tensor | None]:
        """Returns the rows whose present token ends a pool, and the keys of those pools if there are any."""
        rows, (size, reach) = self._rows, self.pooling
        if reach == 1:  # Every token has a key of its own, so the rows can pass for one document.
            return torch.arange(len(rows), device=rows.device), self._maker.keys(arguments, range(len(rows)))[0]
        self._latest = [
            torch.cat([latest[:, 1:], new.transpose(0, 1)], 1)
            for latest, new in zip(self._latest, tensors_in(arguments), strict=True)
        ]
        ending_rows = ((rows.depths + 1) % size == 0).nonzero().flatten()
        keys = []
        for row, depth in zip(ending_rows.tolist(), rows.depths[ending_rows].tolist(), strict=True):
            depths = range(depth + 1)[-reach:]
            of_row = with_tensors(arguments, [latest[row : row + 1, -len(depths) :] for latest in self._latest])
            keys.append(self._maker.keys(of_row, depths)[0][len(depths) // size - 1])
        return rows.on_device(ending_rows), torch.stack(keys) if keys else None

    def reorder(self, order: Tensor) -> None:
        self._latest = [latest[order] for latest in self._latest]


class _Index:
    """Holds an indexer's keys, and has it pick among them."""

    def __init__(self, indexer: Indexer, pools: _NewPools, all_keys: Tensor, rows: Rows) -> None:
        self._indexer = indexer
        self._pools = pools
        self._rows = rows
        ends = _ends_of_prompts_pools(rows, pools.pooling.size)
        self._keys = AddressTable(ends, all_keys[ends])
        self._shape = 0, 0  # A selection has these heads and blocks, for rows of up to `_shape_holds_for` tokens.
        self._shape_holds_for = 0

    def select(self, arguments: Arguments, candidates: dict[int, Tensor | None]) -> Selection:
        """Adds the present tokens' keys, and returns the depths that each row picks. This is collective."""
        rows, indexer, pooling = self._rows, self._indexer, self._pools.pooling
        ending_rows, new_keys = self._pools.add(arguments)
        if new_keys is not None:
            self._keys.append(rows.present_addresses[ending_rows], new_keys)
        depths = rows.depths.tolist()
        if max(depths) >= self._shape_holds_for:
            self._shape_holds_for = max(depths) + 1024
            self._shape = selection_shape(indexer, arguments, self._shape_holds_for)

        # The tables of all layers that pool alike have their keys in the same order.
        indices = rows.once_a_step(pooling, lambda: self._keys.find(_pool_ends(rows, pooling.size)))
        ends = indices.new_zeros(len(rows), *self._shape)
        for row in range(rows.group.rank, len(rows), rows.group.size):
            depth = depths[row]
            # Before its first pool ends, a row is given one key, which it does not see.
            keys = indexer.prepare_keys(self._keys.entries[indices[row, : max((depth + 1) // pooling.size, 1)]])
            of_row = rows_of(arguments, slice(row, row + 1))
            scored = indexer.score(of_row, range(depth, depth + 1), keys, pooling, candidates.get(row))
            candidates[row] = scored.candidates
            picked = scored.depths[0, :, : ends.shape[2]]
            ends[row] = NONE
            ends[row, :, : picked.shape[1]] = picked
        return Selection(sum_across(ends, rows.group)[None], indexer.block_size(pooling))


def _latest(rows: Rows, count: int) -> Tensor:
    """Returns the addresses of each row's last `count` tokens, in order."""
    return rows.addresses(rows.depths_on_device[:, None] + torch.arange(1 - count, 1, device=rows.device))


def _pool_ends(rows: Rows, size: int) -> Tensor:
    """Returns the address of the last token of each whole pool, `[rows, pools]`, with at least one column."""

    def find() -> Tensor:
        depths = torch.arange(size - 1, max(int(rows.depths.max()) + 1, size), size, device=rows.device)
        return rows.addresses(depths.expand(len(rows), -1))

    return rows.once_a_step(("pool ends", size), find)


def _ends_of_prompts_pools(rows: Rows, size: int) -> Tensor:
    """Returns the distinct addresses at which the prompts' pools end, in order."""

    def find() -> Tensor:
        ends = _pool_ends(rows, size).unique()
        return ends[ends != NONE]

    return rows.once(("pool ends", size), find)
