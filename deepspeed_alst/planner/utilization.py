"""Model FLOPs utilization (MFU), as the PaLM paper (arXiv 2204.02311) defines it. Recomputed work does not count."""

from collections import Counter
from collections.abc import Sequence

from deepspeed_alst.planner.attention_costs import visible_pairs
from deepspeed_alst.planner.profile import HeadWork, ModelProfile


def model_flops(profile: ModelProfile, lengths: Sequence[int]) -> float:
    """Returns the FLOPs of the decoder's and the head's forward and backward pass on documents of these lengths."""
    tiles = [tile for layer in profile.layers for tile in (layer.tile, *(mixer.tile for mixer in layer.mixers))]
    if profile.head:
        tiles.append(profile.head.tiles[HeadWork.LOSS])
    per_token = sum(sum(work.per_token.flops.values()) for tile in tiles for work in (tile.forward, tile.backward))
    total, documents = per_token * sum(lengths), Counter(lengths)
    for shape, layers in Counter(shape for layer in profile.layers for shape in layer.attention).items():
        pairs = sum(count * visible_pairs(shape.mask, length) for length, count in documents.items())
        # Forward has two products for each pair of a query and a key, and backward twice as many.
        total += layers * 3 * 2 * pairs * shape.heads * (shape.problem.key_dim + shape.problem.value_dim)
    return total
