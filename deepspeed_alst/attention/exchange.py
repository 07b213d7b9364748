"""The Ulysses all-to-all, one tile of tokens at a time, so that its buffers are small and it overlaps compute.

Token layout is `[all heads, tile, dim]`. Head layout is `[this rank's heads, ranks * shard, dim]`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import deepspeed.comm as dist
import torch
from einops import rearrange
from torch import Tensor

from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.parallel.indices import as_slice


class Spread(NamedTuple):
    """A tensor in head layout, with the heads that each rank holds. Ranks may hold the same KV head."""

    data: Tensor
    shares: list[range]


class Exchange:
    """Moves several tensors of one dtype in a single collective."""

    def __init__(self, group: Group, shard_length: int) -> None:
        self.group, self.shard_length = group, shard_length
        self._finish: Callable[[], None] | None = None

    def empty(self, like: Tensor, shares: list[range]) -> Spread:
        """Room in head layout for tiles like this one."""
        heads = len(shares[self.group.rank])
        return Spread(like.new_empty(heads, self.group.size * self.shard_length, like.shape[2]), shares)

    def scatter_heads(self, tile: slice, parts: Sequence[Tensor], into: Sequence[Spread]) -> None:
        """Start moving a tile into head layout. It has arrived after the next call, or `wait`."""
        sources = [
            [part[as_slice(spread.shares[rank])] for part, spread in zip(parts, into, strict=True)]
            for rank in range(self.group.size)
        ]
        targets = self._by_rank(tile, into)
        arrive = self._start(sources, targets)
        self.wait()
        self._finish = lambda: arrive(Tensor.copy_)

    def wait(self) -> None:
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()

    def gather_heads(self, tiles: Sequence[slice], spreads: Sequence[Spread]) -> Iterator[list[Tensor]]:
        """Each tile in token layout, with the next one under way. Copies of a head are added, as gradients need."""

        def start(tile: slice) -> Callable[[], list[Tensor]]:
            length = tile.stop - tile.start
            parts = [data.new_zeros(shares[-1].stop, length, data.shape[2]) for data, shares in spreads]
            targets = [
                [part[as_slice(spread.shares[rank])] for part, spread in zip(parts, spreads, strict=True)]
                for rank in range(self.group.size)
            ]
            arrive = self._start(self._by_rank(tile, spreads), targets)

            def finish() -> list[Tensor]:
                arrive(Tensor.add_)
                return parts

            return finish

        current = start(tiles[0])
        for tile in tiles[1:]:
            following = start(tile)
            yield current()
            current = following
        yield current()

    def _by_rank(self, tile: slice, spreads: Sequence[Spread]) -> list[list[Tensor]]:
        views = [rearrange(spread.data, "h (rank n) d -> rank h n d", rank=self.group.size) for spread in spreads]
        return [[view[rank, :, tile] for view in views] for rank in range(self.group.size)]

    def _start(self, sources: list[list[Tensor]], targets: list[list[Tensor]]) -> Callable[[Callable], None]:
        """Send `sources[r]` to rank r. The result waits, then writes what rank r sent into `targets[r]`."""
        me = self.group.rank
        own = sources[me]
        if self.group.size > 1:
            sent, outgoing, sent_sizes = self._buffer(sources)
            received, incoming, received_sizes = self._buffer(targets)
            for rank, views in enumerate(outgoing):
                for view, source in zip(views, sources[rank], strict=False):
                    view.copy_(source)
            work = dist.all_to_all_single(
                received, sent, received_sizes, sent_sizes, group=self.group.handle, async_op=True
            )

        def arrive(write: Callable) -> None:
            if self.group.size > 1:
                work.wait()
            for rank, views in enumerate(targets):
                for target, part in zip(views, own if rank == me else incoming[rank], strict=True):
                    write(target, part)

        return arrive

    def _buffer(self, parts: list[list[Tensor]]) -> tuple[Tensor, list[list[Tensor]], list[int]]:
        """A flat buffer with a view for each part. This rank's own parts bypass it."""
        remote = [[] if rank == self.group.rank else group for rank, group in enumerate(parts)]
        sizes = [[part.numel() for part in group] for group in remote]
        totals = [sum(group) for group in sizes]
        flat = torch.empty(sum(totals), dtype=parts[0][0].dtype, device=parts[0][0].device)
        pieces = iter(flat.split([size for group in sizes for size in group]))
        return flat, [[next(pieces).view(part.shape) for part in group] for group in remote], totals
