"""Where each token of a batch goes."""

import torch
from torch import Tensor

from deepspeed_alst.batch.documents import Documents
from deepspeed_alst.parallel.collectives import assemble
from deepspeed_alst.parallel.groups import Topology
from deepspeed_alst.parallel.indices import span_indices, zigzag_spans


class Layout:
    """The real tokens of all rows, end to end, as one sequence that is filled up to divide among the ranks.

    A *slot* is a token's place in the flattened batch. Padding has no place in the sequence and costs nothing.
    """

    def __init__(self, documents: Documents, topology: Topology) -> None:
        self.topology = topology
        self.real = documents.real
        self.count = int(self.real.sum())
        multiple = topology.sequence.size * (2 if topology.ring.size > 1 else 1)
        self.length = max(-(-self.count // multiple), 1) * multiple
        self.shard_length = self.length // topology.sequence.size
        starts = documents.starts[self.real].nonzero().flatten().tolist()
        # The filling is a last document of its own.
        self.boundaries = sorted({*starts, self.count, self.length})

    def owned(self) -> Tensor:
        """`[shard]`: the places in the sequence of this rank's tokens."""
        ring, ulysses = self.topology.ring, self.topology.ulysses
        return span_indices(zigzag_spans(self.length, ring.size, ring.rank)).chunk(ulysses.size)[ulysses.rank]

    def owners(self, slots: Tensor) -> Tensor:
        """The rank in the group that has each of these real slots."""
        ring, places = self.topology.ring.size, torch.searchsorted(self.real_slots(), slots)
        spans = [span for rank in range(ring) for span in zigzag_spans(self.length, ring, rank)]
        chunk, order = len(spans[0]), torch.tensor([span.start for span in spans]).argsort()
        return (order[places // chunk] * chunk + places % chunk) // self.shard_length

    def runs(self, marked: Tensor) -> list[range]:
        """The places in the sequence of each run of `marked` tokens, `[batch, seq]`, within a document."""
        marked = marked[self.real]
        joins = torch.nn.functional.pad(marked[1:] & marked[:-1], (1, 1))
        joins[[edge for edge in self.boundaries if edge <= self.count]] = False
        starts, stops = ((marked & ~part).nonzero().flatten() for part in (joins[:-1], joins[1:]))
        return list(map(range, starts.tolist(), (stops + 1).tolist()))

    def indices_in_documents(self) -> Tensor:
        """`[1, shard]`: how many tokens of its document come before each of this rank's."""
        owned, boundaries = self.owned(), torch.tensor(self.boundaries)
        return (owned - boundaries[torch.searchsorted(boundaries, owned, right=True) - 1])[None]

    def real_slots(self) -> Tensor:
        """`[count]`: the slots that are not padding."""
        return self.real.flatten().nonzero().flatten()

    def shard(self, values: Tensor, fill: float = 0) -> Tensor:
        """`[batch, seq, ...]` to this rank's `[1, shard, ...]`."""
        slots = self._slots().to(values.device)
        shard = values.flatten(0, 1)[slots]
        shard[slots < 0] = fill
        return shard[None]

    def find(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """For the entries of flat `slots` that this rank owns: their rows in the shard, and their places in `slots`."""
        rows = torch.full((self.real.numel() + 1,), -1)
        rows[self._slots()] = torch.arange(self.shard_length)
        places = (rows[slots] >= 0).nonzero().flatten()
        return rows[slots[places]], places

    def unshard(self, shard: Tensor, slots: Tensor | None = None) -> Tensor:
        """`[shard, ...]` to `[batch, seq, ...]` with zeros on padding, or to the given `slots`. Differentiable."""
        if slots is None:
            slots = self.all_slots()
        rows, places = self.find(slots.flatten())
        whole = assemble(shard[rows.to(shard.device)], places, slots.numel(), self.topology.sequence)
        return whole.view(*slots.shape, *shard.shape[1:])

    def all_slots(self) -> Tensor:
        """`[batch, seq]`: every slot."""
        return torch.arange(self.real.numel()).view_as(self.real)

    def _slots(self) -> Tensor:
        return torch.cat([self.real_slots(), torch.full((self.length - self.count,), -1)])[self.owned()]
