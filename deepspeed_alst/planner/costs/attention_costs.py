"""Predicts the memory and work of one call of attention on the busiest rank. The formulas follow `attention/`."""

import math

from deepspeed_alst.attention.call import MaskSpec
from deepspeed_alst.attention.heads import HeadSplit
from deepspeed_alst.config import Settings
from deepspeed_alst.planner.costs.common import FP32_BYTES, chunks_per_rank
from deepspeed_alst.planner.measuring.ledger import Counts
from deepspeed_alst.planner.measuring.profile import AttentionShape

BACKWARD_FLOPS = 2.5  # Backward takes this many times forward's FLOPs, as the FlashAttention papers count.
_CPU_SCORES = 1024 * 256  # A tile of the CPU kernel's backward has at most this many scores.
_SHORTEST_LONG_BLOCK = 4096  # A block needs this many queries to go to the back end for long blocks.
_LAUNCHES_PER_BLOCK = 6
_LAUNCHES_PER_EXCHANGE = 8


class AttentionCosts:
    """`AttentionCosts` are those of `length` tokens in all, which lie in `documents` documents of equal length.

    These attributes are bytes on one rank. The first three are in the head layout, which is after the all-to-all.

    - `qkv`: the queries, keys and values.
    - `gradient`: the gradient of attention's output.
    - `lse`: the log-sum-exp of each query and head.
    - `output`: attention's output, for all heads of the rank's shard.
    """

    def __init__(self, shape: AttentionShape, settings: Settings, length: int, documents: int) -> None:
        self._shape = shape
        self._length = length
        self._documents = documents
        self._group_size = settings.size
        self._ring_size = settings.ring_size
        self._ulysses_size = settings.size // settings.ring_size
        self._key_dim = shape.problem.key_dim
        self._value_dim = shape.problem.value_dim
        self._itemsize = shape.problem.dtype.itemsize
        self._on_gpu = shape.problem.capability is not None

        # After the all-to-all, a rank holds this many heads of this many tokens.
        self._split = HeadSplit(shape.heads, shape.kv_heads, self._ulysses_size)
        self._heads = max(map(len, self._split.query))
        kv_heads = max(map(len, self._split.kv))
        self._tokens = length // self._ring_size
        self._block_rows = min(shape.block_height, self._tokens // chunks_per_rank(settings))

        self._kv = self._tokens * kv_heads * (self._key_dim + self._value_dim) * self._itemsize
        self.qkv = self._tokens * self._heads * self._key_dim * self._itemsize + self._kv
        self.gradient = self._tokens * self._heads * self._value_dim * self._itemsize
        self.lse = self._tokens * self._heads * FP32_BYTES
        self.output = length // settings.size * shape.heads * self._value_dim * self._itemsize

    def exchange_buffers(self, share: float) -> float:
        """Returns the bytes that backward's all-to-all packs and receives, for this share of a rank's tokens."""
        if self._ulysses_size == 1:
            return 0
        return 2 * share * (self.qkv + self.gradient)

    def workspace(self, head_chunks: int | None) -> float:
        """Returns the most bytes that backward takes for one group of heads, beside `qkv` and `gradient`."""
        groups = self._split.groups_of(0, self._tokens, head_chunks, self._on_gpu)
        heads = max(query_heads.stop - query_heads.start for query_heads, _ in groups)
        kv_heads = max(kv_heads.stop - kv_heads.start for _, kv_heads in groups)
        # These are the elements of one token in the group: of its queries, its output, and its keys and values.
        query = heads * self._key_dim
        output = heads * self._value_dim
        kv = kv_heads * (self._key_dim + self._value_dim)

        # Each token has fp32 sums for the gradients of keys and values, and delta in both layouts.
        per_token = kv * FP32_BYTES + 2 * self._heads * FP32_BYTES
        if self._ring_size > 1:  # Queries get sums too, and keys, values and their sums are in flight.
            per_token += query * FP32_BYTES + kv * max(3 * self._itemsize, self._itemsize + FP32_BYTES)

        output_copies = 2 if len(groups) > 1 else 1
        per_block_row = (output * output_copies + query + kv) * self._itemsize
        has_several_blocks = self._tokens > self._block_rows or self._block_rows.bit_count() > 1
        if has_several_blocks:  # The last block's gradients are still held while the next one's are computed.
            per_block_row += query * FP32_BYTES + (query + kv) * self._itemsize
        in_kernel = self._kernel_workspace(heads, query, output, kv)
        return per_token * self._tokens + per_block_row * self._block_rows + in_kernel

    def forward(self) -> Counts:
        return self._counts("forward", flops_factor=1, exchanged=self.qkv + self.gradient, circulated=self._kv)

    def backward(self) -> Counts:
        kv_sums = self._kv * FP32_BYTES / self._itemsize
        exchanged = 2 * self.qkv + self.gradient
        return self._counts("backward", BACKWARD_FLOPS, exchanged=exchanged, circulated=self._kv + kv_sums)

    def _kernel_workspace(self, heads: int, query: int, output: int, kv: int) -> float:
        """Returns the bytes that the kernel itself allocates in the backward of one block."""
        kernel, rows = self._shape.general_kernel, self._block_rows
        if kernel == "math":
            return (5 * heads * rows + 2 * (query + output + kv)) * rows * FP32_BYTES
        if kernel == "cpu":
            scores = min(heads * rows * min(rows, 256), _CPU_SCORES)
            return ((2 * query + output + kv) * rows + 2 * scores) * FP32_BYTES
        # FlashAttention-2 sums dq in fp32, and has dk and dv for each query head.
        return (query * FP32_BYTES + (query + output) * self._itemsize) * rows

    def _counts(self, direction: str, flops_factor: float, exchanged: float, circulated: float) -> Counts:
        """Returns the work of one direction, given the bytes in its all-to-alls and in each step of its ring."""
        shape, counts = self._shape, Counts()
        document_length = math.ceil(self._length / self._documents)
        pairs = self._documents * visible_pairs(shape.mask, document_length) / self._ring_size
        kernel = shape.general_kernel
        if shape.long_kernel and not shape.mask.window and self._block_rows >= _SHORTEST_LONG_BLOCK:
            kernel = shape.long_kernel
        precision = "fp32 " if self._itemsize >= FP32_BYTES else ""
        counts.pairs[kernel] = flops_factor * pairs
        flops = flops_factor * 2 * pairs * self._heads * (self._key_dim + self._value_dim)
        counts.flops[f"{precision}{kernel} {direction}"] = flops

        rows = max(self._block_rows, 1)
        blocks = max(math.ceil(pairs / rows**2), self._tokens // rows)
        groups = len(self._split.groups_of(0, self._tokens, None, self._on_gpu))
        counts.launches = groups * blocks * _LAUNCHES_PER_BLOCK + _LAUNCHES_PER_EXCHANGE
        # Each tensor is packed and unpacked, and each block's result is added to its row's in fp32.
        merged = blocks * self._block_rows * self._heads * self._value_dim * 3 * FP32_BYTES
        counts.bytes_moved = 4 * exchanged + merged
        if self._ulysses_size > 1:
            counts.sent[self._ulysses_size] += exchanged * (1 - 1 / self._ulysses_size)
        if self._ring_size > 1:
            counts.sent[self._group_size] += circulated * (self._ring_size - 1)
        return counts


def visible_pairs(mask: MaskSpec, length: int) -> float:
    """Counts the pairs of a query and a key that attend in one document of `length` tokens."""
    if mask.chunk:
        whole_chunks, rest = divmod(length, mask.chunk)
        return whole_chunks * _causal_pairs(mask.chunk) + _causal_pairs(rest)
    window = min(mask.window or length, length)
    return _causal_pairs(window) + (length - window) * window


def _causal_pairs(tokens: int) -> float:
    return tokens * (tokens + 1) / 2
