"""Counts FLOPs for model FLOPs utilization (MFU), as the PaLM paper (arXiv 2204.02311) defines it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from deepspeed_alst.attention.call import MaskSpec
from deepspeed_alst.planner.costs.attention_costs import visible_pairs
from deepspeed_alst.planner.costs.sparse_costs import attended_shares
from deepspeed_alst.planner.measuring.profile import HeadWork, ModelProfile


@dataclass(frozen=True)
class ModelFlops:
    """`ModelFlops` count the decoder's and the head's forward and backward pass. Recomputed work does not count.

    `per_pair` has the FLOPs of one pair of a query and a key, summed over the layers with each kind of mask.
    """

    per_token: float
    per_pair: Mapping[MaskSpec, float] = field(default_factory=dict)

    @classmethod
    def of(cls, profile: ModelProfile) -> "ModelFlops":
        tiles = profile.layer_tiles()
        if profile.head:
            tiles.append(profile.head.tiles[HeadWork.LOSS])
        per_token = 0.0
        for tile in tiles:
            per_token += sum(tile.forward.per_token.flops.values()) + sum(tile.backward.per_token.flops.values())
        per_pair: defaultdict[MaskSpec, float] = defaultdict(float)
        for layer in profile.layers:
            for shape in layer.attention:
                # Forward has two products for each pair, and backward twice as many.
                mask = MaskSpec(shape.mask.window, shape.mask.chunk)
                per_pair[mask] += 3 * 2 * shape.heads * (shape.problem.key_dim + shape.problem.value_dim)
            for sparse in layer.sparse:
                for mask, share in attended_shares(sparse):
                    per_pair[mask] += share * 3 * 2 * sparse.heads * (sparse.key_dim + sparse.value_dim)
                if sparse.indexer and sparse.selects:  # An indexer has no backward.
                    per_token += sparse.indexer.product_flops
                    per_pair[MaskSpec()] += 2 * sparse.indexer.heads * sparse.indexer.key_dim / sparse.indexer.pool_size
        return cls(per_token, dict(per_pair))

    def __call__(self, lengths: Sequence[int], shared: Sequence[int] = ()) -> float:
        """Returns the FLOPs for documents of these `lengths`, without those of their `shared` first tokens."""
        return sum(map(self._of_document, lengths)) - sum(map(self._of_document, shared))

    def _of_document(self, length: int) -> float:
        attention = sum(flops * visible_pairs(mask, length) for mask, flops in self.per_pair.items())
        return self.per_token * length + attention
