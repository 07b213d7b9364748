"""Decides which heads a rank attends, and in what groups. This is pure arithmetic."""

import itertools
import math
from dataclasses import dataclass

from deepspeed_alst.parallel.indices import as_slice, even_split

# So many heads times tokens fill a GPU, and take temporary tensors of some 100 MB.
_ROWS_IN_A_GROUP = 1 << 19


@dataclass(frozen=True)
class HeadSplit:
    """Deals the query heads to `size` ranks as evenly as they go. A rank also gets the KV heads that those read."""

    heads: int
    kv_heads: int
    size: int

    def __post_init__(self) -> None:
        if self.size > self.heads:
            raise ValueError(
                f"{self.size} Ulysses ranks cannot share {self.heads} attention heads. "
                f"Set sequence_parallel.ring_size to {smallest_ring(self.size, self.heads)} times its present value."
            )

    @property
    def query(self) -> list[range]:
        """Returns each rank's query heads."""
        return even_split(self.heads, self.size)

    @property
    def kv(self) -> list[range]:
        """Returns each rank's KV heads."""
        return [self._kv_heads_read_by(share) for share in self.query]

    def groups_of(self, rank: int, tokens: int, chunks: int | None, on_gpu: bool) -> list[tuple[slice, slice]]:
        """Returns `groups`. Without `chunks` there is one for each KV head, or fewer if that would leave a GPU idle."""
        if chunks is None:
            chunks = len(self.kv[rank])
            if on_gpu:
                full_groups = len(self.query[rank]) * tokens // _ROWS_IN_A_GROUP
                next_power_of_two = 1 << full_groups.bit_length()
                chunks = min(chunks, next_power_of_two)
        return self.groups(rank, chunks)

    def groups(self, rank: int, chunks: int) -> list[tuple[slice, slice]]:
        """Cuts a rank's heads into `chunks` groups or a few more, as pairs of slices of its query and its KV heads.

        Each group is a regular grouped-query problem, in which every KV head serves equally many query heads.
        """
        own_heads, ratio = self.query[rank], self.heads // self.kv_heads
        groups = []
        for chunk in even_split(len(own_heads), min(chunks, len(own_heads))):
            heads = own_heads[as_slice(chunk)]
            # The heads at either end that use only a part of their KV head's queries become groups of their own.
            aligned_edges = math.ceil(heads.start / ratio) * ratio, heads.stop // ratio * ratio
            edges = sorted({heads.start, heads.stop, *(edge for edge in aligned_edges if edge in heads)})
            groups += [range(start, stop) for start, stop in itertools.pairwise(edges)]
        first_kv_head = self.kv[rank].start
        return [
            (as_slice(group, own_heads.start), as_slice(self._kv_heads_read_by(group), first_kv_head))
            for group in groups
        ]

    def _kv_heads_read_by(self, heads: range) -> range:
        ratio = self.heads // self.kv_heads
        return range(heads.start // ratio, (heads.stop - 1) // ratio + 1)


def smallest_ring(size: int, heads: int) -> int:
    """Returns the smallest ring size that leaves each Ulysses rank a head."""
    return next(ring for ring in range(1, size + 1) if size % ring == 0 and size // ring <= heads)
