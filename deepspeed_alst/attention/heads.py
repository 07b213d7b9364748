"""Which heads a rank attends, and in what groups. Pure arithmetic."""

import itertools
from dataclasses import dataclass

from deepspeed_alst.parallel.indices import as_slice, even_split

_ROWS_IN_A_GROUP = 1 << 19  # heads times tokens: enough to fill a GPU, with temporary tensors of some 100 MB


@dataclass(frozen=True)
class HeadSplit:
    """Query heads dealt as evenly as they go. A rank also gets every KV head that its query heads read."""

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
        return even_split(self.heads, self.size)

    @property
    def kv(self) -> list[range]:
        return [self._read_by(share) for share in self.query]

    def groups_of(self, rank: int, tokens: int, chunks: int | None, on_gpu: bool) -> list[tuple[slice, slice]]:
        """Without `chunks`, there is a group for each KV head, or fewer where so few heads would leave a GPU idle."""
        if chunks is None:
            chunks = len(self.kv[rank])
            if on_gpu:
                chunks = min(chunks, 1 << (len(self.query[rank]) * tokens // _ROWS_IN_A_GROUP).bit_length())
        return self.groups(rank, chunks)

    def groups(self, rank: int, chunks: int) -> list[tuple[slice, slice]]:
        """This rank's heads as (query, KV) slices, `chunks` or a few more, each a regular grouped-query problem."""
        mine, ratio = self.query[rank], self.heads // self.kv_heads
        groups = []
        for part in even_split(len(mine), min(chunks, len(mine))):
            share = mine[as_slice(part)]
            whole = (-(-share.start // ratio) * ratio, share.stop // ratio * ratio)
            edges = sorted({share.start, share.stop, *(edge for edge in whole if edge in share)})
            groups += [range(*pair) for pair in itertools.pairwise(edges)]
        return [(as_slice(group, mine.start), as_slice(self._read_by(group), self.kv[rank].start)) for group in groups]

    def _read_by(self, share: range) -> range:
        ratio = self.heads // self.kv_heads
        return range(share.start // ratio, (share.stop - 1) // ratio + 1)


def smallest_ring(size: int, heads: int) -> int:
    """The smallest ring that leaves each Ulysses rank a head."""
    return next(ring for ring in range(1, size + 1) if size % ring == 0 and size // ring <= heads)
