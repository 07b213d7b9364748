"""The memory and work of one call of attention on the busiest rank. The formulas follow `attention/`."""

import math

from deepspeed_alst.attention.heads import HeadSplit
from deepspeed_alst.attention.sharded import MaskSpec
from deepspeed_alst.config import Settings
from deepspeed_alst.planner.ledger import Counts
from deepspeed_alst.planner.profile import AttentionShape

_FP32 = 4
_BACKWARD_FLOPS = 2.5  # times forward's, as the FlashAttention papers count
_CPU_SCORES = 1024 * 256  # entries in a tile of the CPU kernel's backward
_SHORTEST_LONG_BLOCK = 4096
_LAUNCHES_PER_BLOCK, _LAUNCHES_PER_EXCHANGE = 6, 8


class AttentionCosts:
    """Sizes are in bytes, for `length` tokens in so many `documents` of equal length."""

    def __init__(self, shape: AttentionShape, settings: Settings, length: int, documents: int) -> None:
        self._documents = documents
        self._shape, self._length, self._ring = shape, length, settings.ring_size
        self._ulysses, self._size = settings.size // settings.ring_size, settings.size
        self._split = HeadSplit(shape.heads, shape.kv_heads, self._ulysses)
        self._heads, self._kv_heads = (max(map(len, shares)) for shares in (self._split.query, self._split.kv))
        self._key_dim, self._value_dim = shape.problem.key_dim, shape.problem.value_dim
        self._item, self._on_gpu = shape.problem.dtype.itemsize, shape.problem.capability is not None
        self._tokens = length // self._ring  # that a rank holds after the all-to-all
        self._rows = min(shape.block_height, self._tokens // min(self._ring, 2))  # of a block

        self._kv = self._tokens * self._kv_heads * (self._key_dim + self._value_dim) * self._item
        self.qkv = self._tokens * self._heads * self._key_dim * self._item + self._kv
        self.gradient = self._tokens * self._heads * self._value_dim * self._item  # of the output, in head layout
        self.lse = self._tokens * self._heads * _FP32
        self.output = length // self._size * shape.heads * self._value_dim * self._item

    def exchange_buffers(self, share: float) -> float:
        """Returns what the all-to-all of this share of a rank's tokens packs and receives in backward."""
        copies = 2 if self._ulysses > 1 else 0
        return copies * share * (self.qkv + self.gradient)

    def workspace(self, head_chunks: int | None) -> float:
        """Returns the most that backward takes for one group of heads, beside `qkv` and `gradient`."""
        groups = self._split.groups_of(0, self._tokens, head_chunks, self._on_gpu)
        heads, kv_heads = (max(part.stop - part.start for part in parts) for parts in zip(*groups, strict=True))
        query, value, kv = heads * self._key_dim, heads * self._value_dim, kv_heads * (self._key_dim + self._value_dim)
        has_several_blocks = self._tokens > self._rows or self._rows.bit_count() > 1

        whole = kv * _FP32 + 2 * self._heads * _FP32  # the sums for keys and values, and delta in both layouts
        if self._ring > 1:  # Queries get sums too, and keys, values and their sums are in flight.
            whole += query * _FP32 + kv * max(3 * self._item, self._item + _FP32)
        row = (value * (2 if len(groups) > 1 else 1) + query + kv) * self._item
        if has_several_blocks:  # The last block's gradients are still held while the next one's are computed.
            row += query * _FP32 + (query + kv) * self._item
        return whole * self._tokens + row * self._rows + self._kernel_workspace(heads, query, value, kv)

    def forward(self) -> Counts:
        return self._counts("forward", 1, self.qkv + self.gradient, self._kv)

    def backward(self) -> Counts:
        sums = self._kv * _FP32 / self._item
        return self._counts("backward", _BACKWARD_FLOPS, 2 * self.qkv + self.gradient, self._kv + sums)

    def _kernel_workspace(self, heads: int, query: int, value: int, kv: int) -> float:
        kernel, rows = self._shape.general_kernel, self._rows
        if kernel == "math":
            return (5 * heads * rows + 2 * (query + value + kv)) * rows * _FP32
        if kernel == "cpu":
            return ((2 * query + value + kv) * rows + 2 * min(heads * rows * min(rows, 256), _CPU_SCORES)) * _FP32
        # FlashAttention-2 sums dq in fp32, and has dk and dv for each query head.
        return (query * _FP32 + (query + value) * self._item) * rows

    def _counts(self, direction: str, times: float, exchanged: float, circulated: float) -> Counts:
        shape, counts = self._shape, Counts()
        pairs = self._documents * visible_pairs(shape.mask, math.ceil(self._length / self._documents)) / self._ring
        is_long = shape.long_kernel and not shape.mask.window and self._rows >= _SHORTEST_LONG_BLOCK
        kernel = shape.long_kernel if is_long else shape.general_kernel
        precision = "fp32 " if self._item >= _FP32 else ""
        counts.pairs[str(kernel)] = times * pairs
        counts.flops[f"{precision}{kernel} {direction}"] = (
            times * 2 * pairs * self._heads * (self._key_dim + self._value_dim)
        )

        blocks = max(math.ceil(pairs / max(self._rows, 1) ** 2), self._tokens // max(self._rows, 1))
        groups = len(self._split.groups_of(0, self._tokens, None, self._on_gpu))
        counts.launches = groups * blocks * _LAUNCHES_PER_BLOCK + _LAUNCHES_PER_EXCHANGE
        # Each tensor is packed and unpacked, and each block's result is added to its row's.
        counts.bytes_moved = 4 * exchanged + blocks * self._rows * self._heads * self._value_dim * 3 * _FP32
        if self._ulysses > 1:
            counts.sent[self._ulysses] += exchanged * (1 - 1 / self._ulysses)
        if self._ring > 1:
            counts.sent[self._size] += circulated * (self._ring - 1)
        return counts


def visible_pairs(mask: MaskSpec, length: int) -> float:
    """Counts the pairs of a query and a key in one document."""
    if mask.chunk:
        whole_chunks, rest = divmod(length, mask.chunk)
        return whole_chunks * _triangle(mask.chunk) + _triangle(rest)
    window = min(mask.window or length, length)
    return _triangle(window) + (length - window) * window


def _triangle(tokens: int) -> float:
    return tokens * (tokens + 1) / 2
