"""Finds the earlier tokens on a token's path, among the rows that have been gathered from all ranks."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from deepspeed_alst.batch.layout import Layout

NONE = -1  # This is the address of no token. As an index it picks a table's spare last entry, which holds it too.


class Paths:
    """`Paths` link each token of a batch to the one before it, which may lie in a parent segment or on another rank.

    A token's *address* is its index when all ranks' shards are laid end to end, and its *depth* is its index in its
    document. Addresses are int32 tensors on `device`.

    Attributes:
        address_of_place: The address of each place of the sequence, on the CPU.
        own: The addresses of this rank's tokens, `[shard]`.
        longest: The number of tokens on the longest path.
    """

    def __init__(self, layout: Layout, device: torch.device) -> None:
        segments = layout.segments
        self._segments = segments
        self._device = device
        self.address_of_place = layout.addresses()
        first = layout.topology.sequence.rank * layout.shard_length
        self.own = torch.arange(first, first + layout.shard_length, dtype=torch.int32, device=device)
        lengths = torch.tensor([len(segment.tokens) for segment in segments])
        starts, depths = torch.tensor(segments.starts), torch.tensor(segments.depths)
        self.longest = int((depths + lengths).max())

        places = torch.arange(layout.length)
        self._depths = self._by_address(places + (depths - starts).repeat_interleave(lengths))
        earlier_places = places - 1
        earlier_places[starts] = torch.tensor([_or_none(segments.previous(start)) for start in segments.starts])
        self._previous = self._by_address(_with_spare(self.address_of_place)[earlier_places])
        self._addresses_on_device = self.address_of_place.to(device, torch.int32, non_blocking=True)
        self._jumps: dict[Hashable, list[Tensor]] = {}

    def places(self, segment: int, depths: range) -> list[range]:
        """Returns the places of the tokens at these depths, on the path through a segment."""
        spans = []
        for index in (segment, *self._segments.ancestors(segment)):
            first_depth = self._segments.depths[index]
            tokens = self._segments[index].tokens
            spans.append(tokens[max(depths.start - first_depth, 0) : max(depths.stop - first_depth, 0)])
            if first_depth <= depths.start:
                break
        return spans[::-1]

    def path(self, segment: int, length: int) -> Tensor:
        """Returns the addresses of the first `length` tokens on the path through a segment, and then `NONE`."""
        spans = self.places(segment, range(length))
        return _with_spare(torch.cat([self._addresses_on_device[span.start : span.stop] for span in spans]))

    def window(self, tokens: Tensor, size: int) -> Tensor:
        """Returns each of `tokens` with those before it, `[..., size]`. Beyond a document's start there is `NONE`."""
        return self._walk(tokens, min(size, self.longest), "token", lambda: self._previous)

    def blocks(self, ends: Tensor, size: int) -> Tensor:
        """Returns the tokens from each of `ends` back to the last depth that `size` divides, `[..., size]`."""
        return self._walk(ends, size, ("block", size), lambda: self._previous.where(self._depths % size != 0, NONE))

    def group_ends(self, tokens: Tensor, size: int) -> Tensor:
        """Cuts each token's path into groups of `size`, and returns the end of each whole one, `[..., groups]`."""
        latest = self._ancestors(tokens, (self._depths[tokens] + 1) % size, limit=size)

        def previous_end() -> Tensor:
            return self._ancestors(self._previous, torch.full_like(self._previous, size - 1), limit=size)

        return self._walk(latest, max(self.longest // size, 1), ("group", size), previous_end)

    def _walk(self, starts: Tensor, count: int, name: Hashable, make_links: Callable[[], Tensor]) -> Tensor:
        """Returns the first `count` tokens that following the links from each start visits. Each step doubles them."""
        visited = starts[..., None]
        for jump in self._doubled(name, make_links, count):
            missing = count - visited.shape[-1]
            visited = torch.cat([visited, jump[visited[..., :missing]]], -1)
        return visited

    def _ancestors(self, tokens: Tensor, distances: Tensor, limit: int) -> Tensor:
        """Returns the token that lies so far before each of `tokens`. All distances are below `limit`."""
        for bit, jump in enumerate(self._doubled("token", lambda: self._previous, limit)):
            tokens = jump[tokens].where(distances & (1 << bit) != 0, tokens)
        return tokens

    def _doubled(self, name: Hashable, make_links: Callable[[], Tensor], limit: int) -> list[Tensor]:
        """Returns tables that follow the links 1, 2, 4 times and so on, for each power of two below `limit`."""
        count = (limit - 1).bit_length()
        jumps = self._jumps.setdefault(name, [])
        while len(jumps) < count:
            jumps.append(jumps[-1][jumps[-1]] if jumps else make_links())
        return jumps[:count]

    def _by_address(self, by_place: Tensor) -> Tensor:
        table = torch.empty_like(by_place).index_copy_(0, self.address_of_place, by_place)
        return _with_spare(table).to(self._device, torch.int32, non_blocking=True)


def _with_spare(table: Tensor) -> Tensor:
    return torch.nn.functional.pad(table, (0, 1), value=NONE)


def _or_none(place: int | None) -> int:
    return NONE if place is None else place
