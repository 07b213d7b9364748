"""Decides which rank gets each token of a batch, and where in its shard."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from deepspeed_alst.batch.documents import Documents
from deepspeed_alst.batch.segments import Segments
from deepspeed_alst.parallel.collectives import assemble
from deepspeed_alst.parallel.groups import Topology
from deepspeed_alst.parallel.indices import span_indices, zigzag_spans

_NO_SLOT = -1


class Layout:
    """Lays the real tokens of all rows end to end as one sequence, and divides that equally among the ranks.

    A token has three addresses. Its *slot* is its index in the flattened batch, its *place* is its index in the
    sequence, and its *row* is its index in a rank's shard. Padding has no place, and so costs nothing. A few filler
    tokens, which have no slot, make the sequence divide evenly.

    Attributes:
        real: `[batch, seq]`, false on padding.
        count: The number of real tokens.
        length: The number of tokens in the sequence, with the filler.
        segments: The documents of the sequence. The filler is a last document of its own.
    """

    def __init__(self, documents: Documents, topology: Topology) -> None:
        self.topology = topology
        self.real = documents.real
        self.count = int(self.real.sum())
        multiple = topology.sequence.size
        if topology.ring.size > 1:  # Each rank of the ring holds two chunks.
            multiple *= 2
        self.length = max(math.ceil(self.count / multiple), 1) * multiple
        self.shard_length = self.length // topology.sequence.size
        starts = documents.starts[self.real].nonzero().flatten().tolist()
        self.segments = Segments.of_documents(sorted({*starts, self.count, self.length}))

    def owned(self) -> Tensor:
        """Returns the places of this rank's tokens, `[shard]`."""
        ring, ulysses = self.topology.ring, self.topology.ulysses
        return span_indices(zigzag_spans(self.length, ring.size, ring.rank)).chunk(ulysses.size)[ulysses.rank]

    def owners(self, slots: Tensor) -> Tensor:
        """Returns the rank in the group that has each of these real slots."""
        ring_size = self.topology.ring.size
        places = torch.searchsorted(self.real_slots(), slots)
        chunks = [chunk for rank in range(ring_size) for chunk in zigzag_spans(self.length, ring_size, rank)]
        chunk_length = len(chunks[0])
        order = torch.tensor([chunk.start for chunk in chunks]).argsort()
        among_all_shards = order[places // chunk_length] * chunk_length + places % chunk_length
        return among_all_shards // self.shard_length

    def runs(self, marked: Tensor) -> list[range]:
        """Returns the places of each run of tokens that are `marked`, `[batch, seq]`. A run ends with its segment."""
        marked = marked[self.real]
        joins_previous = F.pad(marked[1:] & marked[:-1], (1, 1))
        joins_previous[[start for start in self.segments.starts if start < self.count]] = False
        starts = (marked & ~joins_previous[:-1]).nonzero().flatten()
        lasts = (marked & ~joins_previous[1:]).nonzero().flatten()
        return [range(start, last + 1) for start, last in zip(starts.tolist(), lasts.tolist(), strict=True)]

    def indices_in_documents(self) -> Tensor:
        """Returns how many tokens of its document come before each of this rank's tokens, `[1, shard]`."""
        places = self.owned()
        starts, depths = torch.tensor(self.segments.starts), torch.tensor(self.segments.depths)
        segment = torch.searchsorted(starts, places, right=True) - 1
        return (places - starts[segment] + depths[segment])[None]

    def real_slots(self) -> Tensor:
        """Returns the slots that are not padding, `[count]`."""
        return self.real.flatten().nonzero().flatten()

    def all_slots(self) -> Tensor:
        """Returns every slot, `[batch, seq]`."""
        return torch.arange(self.real.numel()).view_as(self.real)

    def shard(self, values: Tensor, fill: float = 0) -> Tensor:
        """Takes this rank's `[1, shard, ...]` from `[batch, seq, ...]`. Filler tokens get `fill`."""
        slots = self._own_slots().to(values.device)
        shard = values.flatten(0, 1)[slots]
        shard[slots == _NO_SLOT] = fill
        return shard[None]

    def find(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Picks the entries of flat `slots` that this rank owns. Returns their rows, and their indices in `slots`."""
        # The filler's slot of -1 lands in a spare last entry.
        row_of_slot = torch.full((self.real.numel() + 1,), -1)
        row_of_slot[self._own_slots()] = torch.arange(self.shard_length)
        indices = (row_of_slot[slots] >= 0).nonzero().flatten()
        return row_of_slot[slots[indices]], indices

    def unshard(self, shard: Tensor, slots: Tensor | None = None) -> Tensor:
        """Gathers all ranks' `[shard, ...]` into `[batch, seq, ...]` with zeros on padding, or into the given `slots`.

        This is collective and differentiable.
        """
        if slots is None:
            slots = self.all_slots()
        rows, indices = self.find(slots.flatten())
        whole = assemble(shard[rows.to(shard.device)], indices, slots.numel(), self.topology.sequence)
        return whole.view(*slots.shape, *shard.shape[1:])

    def _own_slots(self) -> Tensor:
        filler = torch.full((self.length - self.count,), _NO_SLOT)
        return torch.cat([self.real_slots(), filler])[self.owned()]
