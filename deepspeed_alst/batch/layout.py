"""Decides which rank gets each token of a batch, and where in its shard."""

import math

import torch
from torch import Tensor

from deepspeed_alst.batch.balance import BLOCK_COST_ON_CPU, balanced
from deepspeed_alst.batch.documents import Documents
from deepspeed_alst.batch.forest import Forest
from deepspeed_alst.batch.segments import Segment, Segments
from deepspeed_alst.parallel.collectives import assemble, exchange_rows
from deepspeed_alst.parallel.groups import Topology
from deepspeed_alst.parallel.indices import marked_runs, span_indices

_NONE = -1  # As an index, this picks a spare last entry of a table.


class Layout:
    """Lays the distinct tokens of all rows end to end as one sequence, and divides that equally among the ranks.

    A token has three addresses. Its *slot* is its index in the flattened batch, its *place* is its index in the
    sequence, and its *row* is its index in a rank's shard. Padding has no place, and so costs nothing. With a `forest`,
    all copies of a token have the same place. A few filler tokens, which have no slot, make the sequence divide evenly.

    Attributes:
        real: `[batch, seq]`, false on padding.
        count: The number of distinct real tokens.
        copies: The number of further real tokens, which share the place of one of those.
        length: The number of tokens in the sequence, with the filler.
        segments: The segments of the sequence. The filler is a last document of its own.
        ring_spans: The places that each rank of the ring holds, as `balanced` finds them for `block_cost`.
    """

    def __init__(
        self,
        documents: Documents,
        topology: Topology,
        forest: Forest | None = None,
        block_cost: float = BLOCK_COST_ON_CPU,
    ) -> None:
        self.topology = topology
        self.real = documents.real
        real_slots = self.real_slots()
        if forest is None:
            segments = list(Segments.of_documents(documents.edges()))
            places = torch.arange(len(real_slots))
        else:
            segments = list(forest.segments)
            places = torch.from_numpy(forest.places)
        self.count = segments[-1].stop if segments else 0
        self.copies = len(real_slots) - self.count

        multiple = topology.sequence.size
        if topology.ring.size > 1:  # A zigzag gives each rank of the ring two chunks.
            multiple *= 2
        self.length = max(math.ceil(self.count / multiple), 1) * multiple
        self.shard_length = self.length // topology.sequence.size
        if self.length > self.count:
            segments.append(Segment(self.count, self.length))
        self.segments = Segments(segments)
        self.ring_spans = balanced(self.segments, topology.ring.size, block_cost)

        self._place_of_slot = torch.full((self.real.numel(),), _NONE).index_copy_(0, real_slots, places)
        self._first_slot_of_place = torch.full((self.length,), _NONE)
        self._first_slot_of_place.scatter_reduce_(0, places, real_slots, "amin", include_self=False)

    def owned(self) -> Tensor:
        """Returns the places of this rank's tokens, `[shard]`, in rising order."""
        ring, ulysses = self.topology.ring, self.topology.ulysses
        return span_indices(self.ring_spans[ring.rank]).chunk(ulysses.size)[ulysses.rank]

    def places(self, slots: Tensor) -> Tensor:
        """Returns the place of each of these real slots."""
        return self._place_of_slot[slots]

    def is_first_copy(self, slots: Tensor) -> Tensor:
        """Tells for each of these real slots whether no earlier slot has its place."""
        return self._first_slot_of_place[self.places(slots)] == slots

    def owners(self, slots: Tensor) -> Tensor:
        """Returns the rank in the group that has each of these real slots."""
        return self.addresses()[self.places(slots)] // self.shard_length

    def addresses(self) -> Tensor:
        """Returns for each place its index in all ranks' shards, laid end to end."""
        all_shards = span_indices([span for spans in self.ring_spans for span in spans])
        return torch.empty_like(all_shards).index_copy_(0, all_shards, torch.arange(self.length))

    def runs(self, marked: Tensor) -> list[range]:
        """Returns the places of each run of tokens that are `marked`, `[batch, seq]`. A run ends with its segment."""
        return marked_runs(marked.flatten()[self._first_slot_of_place[: self.count]], self.segments.starts)

    def indices_in_documents(self) -> Tensor:
        """Returns how many tokens of its document come before each of this rank's tokens, `[1, shard]`."""
        places = self.owned()
        starts, depths = torch.tensor(self.segments.starts), torch.tensor(self.segments.depths)
        segment = torch.searchsorted(starts, places, right=True) - 1
        return (places - starts[segment] + depths[segment])[None]

    def real_slots(self) -> Tensor:
        """Returns the slots that are not padding, `[count + copies]`."""
        return self.real.flatten().nonzero().flatten()

    def all_slots(self) -> Tensor:
        """Returns every slot, `[batch, seq]`."""
        return torch.arange(self.real.numel()).view_as(self.real)

    def shard(self, values: Tensor, fill: float = 0) -> Tensor:
        """Takes this rank's `[1, shard, ...]` from the first copies in `[batch, seq, ...]`. Filler gets `fill`."""
        slots = self._first_slot_of_place[self.owned()].to(values.device)
        shard = values.flatten(0, 1)[slots]
        shard[slots == _NONE] = fill
        return shard[None]

    def find(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Picks the entries of flat `slots` that this rank owns. Returns their rows, and their indices in `slots`."""
        row_of_place = torch.full((self.length + 1,), _NONE)
        row_of_place[self.owned()] = torch.arange(self.shard_length)
        rows = row_of_place[self._place_of_slot[slots]]
        indices = (rows != _NONE).nonzero().flatten()
        return rows[indices], indices

    def unshard(self, shard: Tensor, slots: Tensor | None = None) -> Tensor:
        """Gathers all ranks' `[shard, ...]` into `[batch, seq, ...]` with zeros on padding, or into the given `slots`.

        This is collective and differentiable.
        """
        if slots is None:
            slots = self.all_slots()
        rows, indices = self.find(slots.flatten())
        whole = assemble(shard[rows.to(shard.device)], indices, slots.numel(), self.topology.sequence)
        return whole.view(*slots.shape, *shard.shape[1:])

    def send_to(self, other: "Layout", shard: Tensor, slots: Tensor) -> Tensor:
        """Returns the rows of all ranks' `[shard, ...]` for those real `slots` that this rank owns in `other`.

        This is collective. `other` lays out the same batch in another way.
        """
        group = self.topology.sequence
        rows, own = self.find(slots)
        destinations = other.owners(slots)
        sources = self.owners(slots)[destinations == group.rank]
        sent = shard[rows[destinations[own].argsort(stable=True)].to(shard.device)]
        send_counts = destinations[own].bincount(minlength=group.size).tolist()
        received = exchange_rows(sent, send_counts, sources.bincount(minlength=group.size).tolist(), group)
        return received[sources.argsort(stable=True).argsort().to(shard.device)]
