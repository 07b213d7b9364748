"""Predicts the memory and work of one call of sparse attention on one rank. The formulas follow `sparse/`."""

import math

from deepspeed_alst.attention.call import MaskSpec
from deepspeed_alst.config import Settings
from deepspeed_alst.models.sparse.selection import FEWEST_QUERIES, SCORES_AT_ONCE_ON_CPU, SCORES_AT_ONCE_ON_GPU
from deepspeed_alst.planner.costs.attention_costs import BACKWARD_FLOPS, visible_pairs
from deepspeed_alst.planner.costs.common import FP32_BYTES
from deepspeed_alst.planner.measuring.ledger import Counts
from deepspeed_alst.planner.measuring.profile import SparseShape
from deepspeed_alst.sparse.attention import PICKS_AT_ONCE_ON_CPU, PICKS_AT_ONCE_ON_GPU
from deepspeed_alst.sparse.runs import turn_length
from deepspeed_alst.sparse.torch_kernel import COPIED_BYTES

_ADDRESS_BYTES = 4
_BYTES_TO_EXPAND_A_PICK = 16  # Expanding a selection holds the rows, their halves, and one half as int64.
_SCORE_TENSORS = 3  # An indexer holds its products, the scaled products and their ReLU.
_LAUNCHES_TO_SCORE = 50
_LAUNCHES_TO_ATTEND = 12


class SparseCosts:
    """`SparseCosts` are those of `length` tokens in all, which lie in `documents` documents of equal length.

    These attributes are bytes on one rank:

    - `rows`: the rank's own keys and values, which a checkpointed layer can keep.
    - `table`: those of all ranks.
    - `lse`: the log-sum-exp of each of the rank's queries and heads.
    - `selection`: what the layer's own indexer has picked, which is always kept.
    """

    def __init__(self, shape: SparseShape, settings: Settings, length: int, documents: int, on_cpu: bool) -> None:
        self._shape = shape
        self._size = settings.size
        self._length = length
        self._documents = documents
        self._document_length = math.ceil(length / documents)
        self._shard = length // settings.size
        self._on_cpu = on_cpu
        self._row_bytes = shape.kv_heads * shape.row_dim * shape.itemsize
        self.rows = self._shard * self._row_bytes * (2 if shape.compressor else 1)
        self.table = self.rows * settings.size
        self.lse = self._shard * shape.heads * FP32_BYTES
        self.selection = 0
        if shape.indexer and shape.selects:
            blocks = min(shape.indexer.blocks, self._document_length // shape.indexer.block_size + 1)
            self.selection = self._shard * shape.indexer.selection_heads * blocks * _ADDRESS_BYTES

    def in_backward(self, tile: int) -> float:
        """Returns what backward takes beside the `table` and the tile's own tensors."""
        sums = self.table * FP32_BYTES / self._shape.itemsize
        picks_per_query = self._picks_of_last_query()
        if self._on_cpu:
            picks = min(tile * picks_per_query, PICKS_AT_ONCE_ON_CPU)
            copied = min(picks * self._row_bytes, COPIED_BYTES)  # Their gradients and factors are about as large.
            return sums + picks * _BYTES_TO_EXPAND_A_PICK + 3 * copied
        return sums + min(tile * picks_per_query, PICKS_AT_ONCE_ON_GPU) * _BYTES_TO_EXPAND_A_PICK

    def compressor_peak(self) -> float:
        """Returns what the compressor's backward takes, which runs on the whole shard."""
        if self._shape.compressor is None:
            return 0
        return self._shape.compressor.peak(self._shard) + self._shape.compressor_input * self._shard * 2 + 3 * self.rows

    def selection_peak(self) -> float:
        """Returns what the indexer takes, before the layer's forward."""
        indexer = self._shape.indexer
        if not (indexer and self._shape.selects):
            return 0
        arguments = self._shard * indexer.argument_bytes
        keys = max(self._document_length // indexer.pool_size, 1)
        all_keys = self._length * indexer.key_bytes + keys * (indexer.key_bytes + indexer.key_dim * FP32_BYTES)
        scores = self._queries_at_once() * indexer.heads * keys * FP32_BYTES
        scoring = 2 * arguments + all_keys + self.selection + _SCORE_TENSORS * scores
        fetching, returning = 3 * arguments, arguments + 3 * self.selection
        return max(fetching, scoring, returning) + self._shard * indexer.candidate_bytes

    def select(self) -> Counts:
        """Returns the indexer's work, which is done once in a pass."""
        indexer = self._shape.indexer
        if not (indexer and self._shape.selects):
            return Counts()
        scores = self._on_rank(visible_pairs(MaskSpec(), self._document_length)) / indexer.pool_size * indexer.heads
        # The projections run once for the keys and once for the queries. The model scores in fp32.
        counts = Counts.of_products(2 * indexer.product_flops * self._shard, self._shape.itemsize)
        counts.add(Counts.of_products(2 * scores * indexer.key_dim, FP32_BYTES))
        counts.bytes_moved = 2 * _SCORE_TENSORS * scores * FP32_BYTES
        counts.launches = _LAUNCHES_TO_SCORE * math.ceil(self._shard / self._queries_at_once())
        moved = self._shard * indexer.argument_bytes + self.selection + self._length * indexer.key_bytes
        return counts.add(self._sent(moved))

    def gather(self) -> Counts:
        counts = self._sent(self.table)
        if self._shape.compressor:
            counts.add(self._shape.compressor.forward(self._shard, self._runs()))
        return counts

    def gather_backward(self) -> Counts:
        counts = self._sent(self.table * FP32_BYTES / self._shape.itemsize)
        if self._shape.compressor:
            counts.add(self._shape.compressor.forward(self._shard, self._runs()))
            counts.add(self._shape.compressor.backward(self._shard, self._runs()))
        return counts

    def attend(self) -> Counts:
        return self._kernel_counts("forward", flops_factor=1, bytes_per_pair=self._row_bytes)

    def attend_backward(self) -> Counts:
        added = 2 * self._row_bytes * FP32_BYTES / self._shape.itemsize  # An atomic addition reads and writes.
        return self._kernel_counts("backward", BACKWARD_FLOPS, bytes_per_pair=self._row_bytes + added)

    def _kernel_counts(self, direction: str, flops_factor: float, bytes_per_pair: float) -> Counts:
        shape, counts = self._shape, Counts()
        shares = attended_shares(shape)
        pairs = self._on_rank(sum(share * visible_pairs(mask, self._document_length) for mask, share in shares))
        precision = "fp32 " if shape.itemsize >= FP32_BYTES else ""
        flops = flops_factor * 2 * pairs * shape.heads * (shape.key_dim + shape.value_dim)
        counts.flops[f"{precision}sparse {direction}"] = flops
        counts.bytes_moved = pairs * bytes_per_pair
        counts.launches = _LAUNCHES_TO_ATTEND * math.ceil(pairs / PICKS_AT_ONCE_ON_GPU)
        return counts

    def _picks_of_last_query(self) -> float:
        length = self._document_length
        return sum(share * min(mask.window or length, length) for mask, share in attended_shares(self._shape))

    def _queries_at_once(self) -> int:
        indexer = self._shape.indexer
        assert indexer is not None
        scores = SCORES_AT_ONCE_ON_CPU if self._on_cpu else SCORES_AT_ONCE_ON_GPU
        keys = max(self._document_length // indexer.pool_size, 1)
        queries = max(scores // (indexer.heads * keys), FEWEST_QUERIES)
        return min(queries, math.ceil(self._shard / self._runs()))

    def _runs(self) -> int:
        return max(math.ceil(self._shard / turn_length(self._length, self._size)), self._documents // self._size, 1)

    def _on_rank(self, of_document: float) -> float:
        return of_document * self._documents / self._size

    def _sent(self, total: float) -> Counts:
        counts = Counts(bytes_moved=2 * total)
        if self._size > 1:
            counts.sent[self._size] = total * (1 - 1 / self._size)
        return counts


def attended_shares(shape: SparseShape) -> list[tuple[MaskSpec, float]]:
    """Returns dense masks, each with a share of its pairs, that add up to as many pairs as the call attends to."""
    picks = None if shape.indexer is None else shape.indexer.blocks * shape.indexer.block_size
    if shape.compressor is None:
        return [(MaskSpec(window=picks), 1)]
    reach = None if picks is None else picks * shape.pool_size
    return [(MaskSpec(window=shape.window), 1), (MaskSpec(window=reach), 1 / shape.pool_size)]
