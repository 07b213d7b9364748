"""Describes one call of a sparse attention module, while its layer is measured on `meta` tensors."""

from torch import Tensor

from deepspeed_alst.models.sparse.attention import KeysCall, QueriesCall, SparseModule
from deepspeed_alst.models.sparse.indexers import Arguments
from deepspeed_alst.models.sparse.selection import pooling_of, selection_shape
from deepspeed_alst.planner.measuring.meta_ledger import MetaLedger, ResultCache
from deepspeed_alst.planner.measuring.profile import IndexerShape, SparseShape
from deepspeed_alst.planner.measuring.tile_run import TileRun
from deepspeed_alst.tiling.products import plain_linears
from deepspeed_alst.trees import tensors_in
from deepspeed_alst.upstream.torch import without_dispatch_modes

_LONGER_THAN_ANY_BUDGET = 1 << 24


class SparseRun:
    """A `SparseRun` is the route of a sparse attention module in the measured run `tile`, which has `tokens` tokens.

    `indexer` describes the latest indexer of an earlier layer, until this module calls one of its own.
    """

    def __init__(
        self, sparse: SparseModule, tile: TileRun, tokens: int, cache: ResultCache, indexer: IndexerShape | None
    ) -> None:
        self._sparse = sparse
        self._tile = tile
        self._tokens = tokens
        self._cache = cache
        self._compressor_run: TileRun | None = None
        self.indexer = indexer if sparse.reuses_selection else None

    def select(self, arguments: Arguments) -> None:
        indexer = self._sparse.indexer
        assert indexer is not None
        with without_dispatch_modes(), MetaLedger(self._cache):  # It is no part of the layer's tiles.
            keys, pooling = indexer.keys(arguments, range(self._tokens))
            selection_heads, blocks = selection_shape(indexer, arguments, _LONGER_THAN_ANY_BUDGET)
        self.indexer = IndexerShape(
            heads=indexer.heads,
            key_dim=keys.shape[1],
            pool_size=pooling.size,
            argument_bytes=sum(tensor.nbytes for tensor in tensors_in(arguments)) / self._tokens,
            key_bytes=keys[0].nbytes,
            product_flops=sum(2 * linear.weight.numel() for linear in plain_linears(indexer.module)),
            selection_heads=selection_heads,
            blocks=blocks,
            block_size=indexer.block_size(pooling),
            candidate_bytes=indexer.candidate_bytes,
        )

    def gather(self, call: KeysCall) -> Tensor:
        self._kv_heads, self._row_dim = call.rows.shape[2:]
        self._pool_size = 1
        self._compressor_input = sum(tensor.nbytes for tensor in tensors_in(call.compressor_arguments)) / self._tokens
        compressor = self._sparse.compressor
        if compressor is not None:
            assert call.compressor_arguments is not None
            self._compressor_run = TileRun(self._sparse.compressor_weights, self._cache)
            self._compressor_run.run(compressor.keys, call.compressor_arguments, range(self._tokens))
            with without_dispatch_modes():
                self._pool_size = pooling_of(compressor, call.compressor_arguments).size
        return self._tile.exchange(tensors_in(call), call.rows.new_empty(()), saves=False)

    def attend(self, call: QueriesCall, keys: Tensor) -> Tensor:
        q = call.q.contiguous()
        self._call = call._replace(q=q.new_empty(0, *q.shape[1:]).detach(), sinks=None)
        return self._tile.exchange([q, keys], q.new_empty(*q.shape[:2], call.options.value_dim), saves=True)

    def profile_with(self, long: "SparseRun") -> SparseShape:
        """Joins this run, at the short length, with the one at the long length."""
        compressor = None
        if self._compressor_run and long._compressor_run:
            compressor = self._compressor_run.profile_with(long._compressor_run)
        q = self._call.q
        return SparseShape(
            heads=q.shape[1],
            kv_heads=self._kv_heads,
            key_dim=q.shape[2],
            value_dim=self._call.options.value_dim,
            row_dim=self._row_dim,
            itemsize=q.itemsize,
            indexer=self.indexer,
            selects=self._sparse.indexer is not None,
            window=self._call.window or 0,
            pool_size=self._pool_size,
            compressor=compressor,
            compressor_input=self._compressor_input,
        )
