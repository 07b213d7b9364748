"""Counts FLOPs for model FLOPs utilization (MFU), as the PaLM paper (arXiv 2204.02311) defines it."""

from collections import Counter
from collections.abc import Sequence

from deepspeed_alst.planner.costs.attention_costs import visible_pairs
from deepspeed_alst.planner.measuring.profile import HeadWork, ModelProfile


def model_flops(profile: ModelProfile, lengths: Sequence[int]) -> float:
    """Returns the FLOPs of the decoder's and the head's forward and backward pass on documents of these lengths.

    Recomputed work does not count.
    """
    tiles = profile.layer_tiles()
    if profile.head:
        tiles.append(profile.head.tiles[HeadWork.LOSS])
    per_token = 0.0
    for tile in tiles:
        per_token += sum(tile.forward.per_token.flops.values()) + sum(tile.backward.per_token.flops.values())
    total = per_token * sum(lengths)

    documents_by_length = Counter(lengths)
    calls_by_shape = Counter(shape for layer in profile.layers for shape in layer.attention)
    for shape, calls in calls_by_shape.items():
        pairs = sum(count * visible_pairs(shape.mask, length) for length, count in documents_by_length.items())
        # Forward has two products for each pair of a query and a key, and backward twice as many.
        total += calls * 3 * 2 * pairs * shape.heads * (shape.problem.key_dim + shape.problem.value_dim)
    return total
