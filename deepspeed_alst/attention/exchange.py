"""Runs the Ulysses all-to-all one tile at a time, so that its buffers are small and it overlaps compute.

*Token layout* is `[all heads, tile, dim]`, and *head layout* is `[this rank's heads, ranks * shard, dim]`. Each tensor
is packed and unpacked by one copy, whatever the number of ranks.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import deepspeed.comm as dist
import torch
from torch import Tensor

from deepspeed_alst.kernels.base import empty_token_major
from deepspeed_alst.parallel.groups import Group

# This waits for a collective, and returns the tensors that arrived.
_Arrival = Callable[[], Sequence[Tensor]]


class HeadShares:
    """Knows which heads each rank holds, given a range of heads for each rank.

    Several ranks may hold the same KV head. Every rank has `width` slots, and fills spare ones with its last head.
    """

    def __init__(self, shares: Sequence[range], device: torch.device) -> None:
        self.ranks = len(shares)
        self.heads = shares[-1].stop
        self.width = max(map(len, shares))
        self._is_even = self.ranks * self.width == self.heads
        if not self._is_even:
            self._build_tables(shares, device)

    def deal(self, tensor: Tensor) -> Tensor:
        """Turns `[heads, tile, dim]` into `[ranks, tile, width, dim]`. With even shares the result is a view."""
        if self._is_even:
            return tensor.unflatten(0, (self.ranks, -1)).transpose(1, 2)
        return tensor[self._head_in_slot].transpose(1, 2)

    def collect(self, dealt: Tensor, into: Tensor) -> Tensor:
        """Reverses `deal`, writing `into`. The copies of a head are added, as its gradient needs."""
        if self._is_even:
            self.deal(into).copy_(dealt)
            return into
        copies = dealt[self._rank_of_copy, :, self._slot_of_copy]
        return into.copy_(copies.masked_fill_(self._is_padding, 0).sum(1))

    def _build_tables(self, shares: Sequence[range], device: torch.device) -> None:
        head_in_slot = [[share[min(slot, len(share) - 1)] for slot in range(self.width)] for share in shares]
        self._head_in_slot = torch.tensor(head_in_slot).to(device, non_blocking=True)
        copies_by_head = [
            [(rank, share.index(head), False) for rank, share in enumerate(shares) if head in share]
            for head in range(self.heads)
        ]
        most_copies, padding = max(map(len, copies_by_head)), (0, 0, True)
        table = torch.tensor([copies + [padding] * (most_copies - len(copies)) for copies in copies_by_head])
        self._rank_of_copy, self._slot_of_copy, is_padding = table.to(device, non_blocking=True).unbind(2)
        self._is_padding = is_padding.bool()[..., None, None]


class HeadShard(NamedTuple):
    """A `HeadShard` is a tensor in head layout, with the shares that it was dealt by."""

    data: Tensor
    shares: HeadShares

    def by_rank(self, tile: slice) -> Tensor:
        """Returns a view of this tile of each rank's tokens, `[ranks, tile, width, dim]`."""
        return self.data.transpose(0, 1).unflatten(0, (self.shares.ranks, -1))[:, tile]


class Exchange:
    """Moves tensors between token layout and head layout, several of one dtype in a single collective."""

    def __init__(self, group: Group, shard_length: int) -> None:
        self._group = group
        self._shard_length = shard_length
        self._pending: tuple[list[Tensor], _Arrival] | None = None

    def empty(self, like: Tensor, shares: HeadShares) -> HeadShard:
        """Allocates a tensor in head layout, for tiles like this one."""
        tokens = self._group.size * self._shard_length
        return HeadShard(empty_token_major(like, shares.width, tokens, like.shape[2]), shares)

    def scatter_heads(self, tile: slice, parts: Sequence[Tensor], into: Sequence[HeadShard]) -> None:
        """Starts to move a tile into head layout. It has arrived after the next call, or after `wait`."""
        arrival = self._start([target.shares.deal(part) for part, target in zip(parts, into, strict=True)])
        self.wait()
        self._pending = [target.by_rank(tile) for target in into], arrival

    def wait(self) -> None:
        if self._pending is None:
            return
        targets, arrival = self._pending
        self._pending = None
        for target, part in zip(targets, arrival(), strict=True):
            target.copy_(part)

    def gather_heads(
        self, tiles: Sequence[slice], sources: Sequence[HeadShard], into: Sequence[Tensor] = ()
    ) -> Iterator[list[Tensor]]:
        """Yields each tile of `sources` in token layout, while the next tile is under way.

        With `into`, which has a tensor of the shard's length for each source, the tiles are views of those.
        """
        arrivals = [self._start([source.by_rank(tiles[0]) for source in sources])]
        for index, tile in enumerate(tiles):
            if index + 1 < len(tiles):
                arrivals.append(self._start([source.by_rank(tiles[index + 1]) for source in sources]))
            yield _collect_tile(tile, arrivals.pop(0)(), sources, into)

    def _start(self, parts: Sequence[Tensor]) -> _Arrival:
        """Starts to send `part[r]` of each part to rank r. What arrives is shaped like `parts`."""
        if self._group.size == 1:
            return lambda: parts
        sizes = [part[0].numel() for part in parts]
        shapes = [part.shape[1:] for part in parts]

        def views(buffer: Tensor) -> list[Tensor]:
            return [piece.unflatten(1, shape) for piece, shape in zip(buffer.split(sizes, 1), shapes, strict=True)]

        sent = parts[0].new_empty(self._group.size, sum(sizes))
        for view, part in zip(views(sent), parts, strict=True):
            view.copy_(part)
        received = torch.empty_like(sent)
        work = dist.all_to_all_single(received, sent, group=self._group.handle, async_op=True)

        def arrival() -> Sequence[Tensor]:
            work.wait()
            return views(received)

        return arrival


def _collect_tile(
    tile: slice, parts: Sequence[Tensor], sources: Sequence[HeadShard], into: Sequence[Tensor]
) -> list[Tensor]:
    if into:
        targets = [whole[:, tile] for whole in into]
    else:
        tokens = tile.stop - tile.start
        targets = [empty_token_major(data, shares.heads, tokens, data.shape[2]) for data, shares in sources]
    return [source.shares.collect(part, target) for source, part, target in zip(sources, parts, targets, strict=True)]
