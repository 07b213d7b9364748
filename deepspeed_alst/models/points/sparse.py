"""Implements sparse attention: an indexer that runs once before its layer, and the gather of keys as a point.

Given the keys of the whole sequence, a query's attention is token-wise. So it runs inside the tiles, and neither the
queries nor the output ever exist at full length.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepspeed_alst.decoding.rows import Rows
from deepspeed_alst.models.points.base import Example, FirstCall, PassContext, PointFactory, PointOptions, Site
from deepspeed_alst.models.sparse.attention import KeysCall, QueriesCall, SparseModule
from deepspeed_alst.models.sparse.cache import SparseCache
from deepspeed_alst.models.sparse.indexers import Arguments
from deepspeed_alst.models.sparse.selection import Selection, SparseSequence
from deepspeed_alst.models.structure.parts import Parts, sparse_attention_of
from deepspeed_alst.parallel.collectives import gather_rows
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.sparse.attention import Picks, sparse_attention
from deepspeed_alst.sparse.keys import KeyGradients, Keys, gather_keys
from deepspeed_alst.sparse.paths import NONE, Paths
from deepspeed_alst.tiling.gradients import GradientSums
from deepspeed_alst.tiling.points import ExchangePoint
from deepspeed_alst.tiling.rerun import RngState
from deepspeed_alst.tiling.tiles import JoinedResults
from deepspeed_alst.trees import tensors_in, token_dim, with_tensors
from deepspeed_alst.zero.hooks import without_zero_hooks


def sites_in(layer: nn.Module, parts: Parts) -> list[Site]:
    return [SparseSite(SparseModule(module, parts.configs)) for module in sparse_attention_of(layer)]


class _Inputs(NamedTuple):
    """Holds the tokens' addresses, `[1, tokens]`, and their selection if that has been made."""

    addresses: Tensor
    selection: Selection | None


class SparseSite(Site):
    """A `SparseSite` is a sparse attention module. A call is a `KeysCall`, or first the indexer's arguments.

    The selection is an input of the layer, like its hidden states. So no rerun computes it again, backward uses the
    very keys that forward did, and layers that share a selection hold it once.
    """

    def __init__(self, sparse: SparseModule) -> None:
        super().__init__(sparse.module)
        self._sparse = sparse

    @property
    def weights_without_gradient(self) -> Iterable[nn.Parameter]:
        return () if self._sparse.indexer is None else self._sparse.indexer.module.parameters()

    def extra_inputs(self, context: PassContext, first_call: FirstCall | None) -> _Inputs:
        inputs = _Inputs(_sequence(context).paths.own[None], selection=None)
        if self._sparse.reuses_selection:
            return inputs._replace(selection=context.for_later_layers.get(Selection))
        if self._sparse.indexer is None or first_call is None:
            return inputs
        return inputs._replace(selection=self._select(first_call(inputs), context))

    def intercept(
        self, handle: Callable[[Any], Any], context: PassContext, extra_inputs: _Inputs
    ) -> AbstractContextManager[None]:
        return self._sparse.intercept(_Route(self._sparse, handle, _sequence(context).paths, extra_inputs))

    def made_token_wise(self, looks_inside: bool) -> AbstractContextManager[Any]:
        return self._sparse.made_token_wise()

    def on_few_tokens(self, call: KeysCall, context: PassContext) -> Keys:
        return Keys(call.rows.new_zeros(()), call.rows[0], gradients=None)

    def point_factory(self, example: Example, context: PassContext, options: PointOptions) -> PointFactory:
        make_rows = functools.partial(self._rows, context, options.rng)
        layout, compresses = context.layout, self._sparse.compressor is not None
        return functools.partial(KeysPoint, make_rows, compresses, layout.topology.sequence, layout.shard_length)

    def on_whole_shard(self, call: Any, context: PassContext, options: PointOptions, keeps_graph: bool) -> Any:
        if isinstance(call, KeysCall):
            return gather_keys(self._rows(context, options.rng, call), context.layout.topology.sequence)
        return self._select(call, context)

    def new_cache(self, context: PassContext, rows: Rows) -> SparseCache:
        return SparseCache(self._sparse, rows)

    def _select(self, arguments: Arguments, context: PassContext) -> Selection:
        assert self._sparse.indexer is not None
        context.for_later_layers.pop(Selection, None)
        candidates = context.for_later_layers.setdefault("candidates", {})
        keep_keys = context.caches[self].keep_index_keys if context.caches else None
        # With dropout, each rank draws another amount of numbers, which must not move the program's generator.
        with RngState(context.device).tile(0), without_zero_hooks([self.module]):
            selection = _sequence(context).select(self._sparse.indexer, arguments, candidates, keep_keys)
        context.for_later_layers[Selection] = selection
        return selection

    def _rows(self, context: PassContext, rng: RngState | None, call: KeysCall) -> Tensor:
        """Returns this rank's part of the table. With a compressor, a token has a plain and a compressed row."""
        rows = call.rows[0]
        if self._sparse.compressor is not None:
            assert call.compressor_arguments is not None
            with nullcontext() if rng is None else rng.fork(0).tile(0), without_zero_hooks([self.module]):
                compressed = _sequence(context).compress(self._sparse.compressor, call.compressor_arguments)
            rows = torch.stack([rows, compressed[:, None].to(rows.dtype)], 1)
        if context.caches:
            with without_zero_hooks([self.module]):
                context.caches[self].keep_entries(rows, call)
        return rows


def _sequence(context: PassContext) -> SparseSequence:
    return context.shared(SparseSequence, lambda: SparseSequence(context.layout, context.device))


class _Route:
    """Does the work of a sparse attention module for one run of a tile, or of the whole shard."""

    def __init__(self, sparse: SparseModule, handle: Callable[[Any], Any], paths: Paths, inputs: _Inputs) -> None:
        self._sparse = sparse
        self._handle = handle
        self._paths = paths
        self._addresses, self._selection = inputs

    def select(self, arguments: Arguments) -> None:
        if self._selection is None:
            self._selection = self._handle(arguments)

    def gather(self, call: KeysCall) -> Keys:
        return self._handle(call)

    def attend(self, call: QueriesCall, keys: Keys) -> Tensor:
        if keys.gradients is None:  # A trace must only see that the output and backward need the queries.
            return (call.q.sin().sum(2, keepdim=True) * keys.anchor).repeat(1, 1, call.options.value_dim)
        return sparse_attention(call.q, keys, self._picks(call.window), call.sinks, call.options)

    def _picks(self, window: int | None) -> Picks:
        paths, selection = self._paths, self._selection
        if window is None:
            assert selection is not None
            ends, size = selection.ends[0], selection.block_size
            return Picks([ends], functools.partial(_rows_of_blocks, paths, size), most=ends[0].numel() * size)
        pool_size = self._sparse.module.compressor.compress_rate
        expand = functools.partial(_rows_with_compressed, paths, window, pool_size)
        addresses = self._addresses[0, :, None]
        if selection is None:
            return Picks([addresses], expand, most=window + paths.longest // pool_size)
        return Picks([addresses, selection.ends[0]], expand, most=window + selection.ends.shape[3])


def _rows_of_blocks(paths: Paths, size: int, ends: Tensor) -> Tensor:
    return paths.blocks(ends, size).flatten(2)


def _rows_with_compressed(
    paths: Paths, window: int, pool_size: int, addresses: Tensor, picked: Tensor | None = None
) -> Tensor:
    """Returns the plain rows of each token's window, and the compressed rows that are `picked`, or else all."""
    if picked is None:
        picked = paths.group_ends(addresses, pool_size)
    return torch.cat([2 * paths.window(addresses, window), 2 * picked + 1], 2).clamp_(min=NONE)


class KeysPoint(ExchangePoint):
    """Gathers the keys and values of all ranks. It keeps this rank's own, from which it gathers them again.

    `make_rows(call)` turns the whole shard's call into this rank's rows. If it `compresses`, it has weights.
    """

    works_inside_tile = True

    def __init__(self, make_rows: Callable[[KeysCall], Tensor], compresses: bool, group: Group, length: int) -> None:
        self._make_rows = make_rows
        self._compresses = compresses
        self._group = group
        self._shard = slice(0, length)
        self._calls = JoinedResults(length, token_dim)
        self._keys: Keys | None = None

    def put(self, tile: slice, call: KeysCall) -> None:
        self._calls.add(tile, call)

    def forward(
        self, order: Sequence[slice], keep: bool, backward_follows: bool
    ) -> tuple[Iterator[Tensor], list[Tensor]]:
        rows = self._make_rows(with_tensors(self._calls.structure, self._calls.take())).contiguous()
        return self.restore([rows], order), [rows] if keep else []

    def restore(self, kept: list[Tensor], order: Sequence[slice]) -> Iterator[Tensor]:
        table = gather_rows(kept[0], self._group)
        self._keys = Keys(table.new_zeros(()), table, KeyGradients(table, self._group))
        return iter([self._keys.anchor] * len(order))

    def as_result(self, output: Tensor) -> Keys:
        assert self._keys is not None
        return self._keys._replace(anchor=output)

    @property
    def wants_calls_with_gradients(self) -> bool:
        return self._compresses

    def put_gradient(self, tile: slice, call: KeysCall | None, output: Tensor, grad: Tensor) -> None:
        if call is not None:  # Attention has added to the keys' gradients itself.
            self.put(tile, call)

    def backward(
        self, tiles: Sequence[slice], calls: Iterable[tuple[slice, Any]], sums: GradientSums
    ) -> Iterator[Sequence[Tensor | None]]:
        assert self._keys is not None and self._keys.gradients is not None
        gradients, self._keys = self._keys.gradients, None
        rows_grad = gradients.take()
        grads = self._through_compressor(rows_grad, sums) if self._compresses else [rows_grad[None]]
        return ([grad[:, tile] for grad in grads] for tile in tiles)

    def _through_compressor(self, rows_grad: Tensor, sums: GradientSums) -> list[Any]:
        leaves = [tensor.requires_grad_() for tensor in self._calls.take()]
        call = with_tensors(self._calls.structure, leaves)
        with torch.enable_grad():
            rows = self._make_rows(call)
        inner_sums = sums.nested(tensors_in(call), self._calls.dims, has_one_tile=True)
        inner_sums.add(self._shard, leaves, [rows], [rows_grad], fresh=True)
        return inner_sums.take_inputs()
