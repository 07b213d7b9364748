"""Holds the small terms that several of the cost formulas share."""

from deepspeed_alst.config import Settings
from deepspeed_alst.planner.measuring.ledger import Counts
from deepspeed_alst.planner.measuring.profile import TileProfile
from deepspeed_alst.tiling.experts import keeps_factors

FP32_BYTES = 4


def chunks_per_rank(settings: Settings) -> int:
    """Returns how many chunks of the sequence a rank holds. With a ring it has an early and a late one."""
    return 2 if settings.ring_size > 1 else 1


def gradient_sum_bytes(profile: TileProfile, tokens: int) -> float:
    """Returns the size of the fp32 sums in which the tiles of `tokens` add up their weight gradients.

    A stack of experts may have its factors in place of a sum.
    """
    total: float = FP32_BYTES * profile.trained_weights
    for elements, factor_bytes in profile.experts:
        if keeps_factors(factor_bytes * tokens, elements):
            total += factor_bytes * tokens - FP32_BYTES * elements
    return total


def gradient_sum_work(profile: TileProfile, tiles: int, itemsize: int) -> Counts:
    """Returns the work of adding the tiles' weight gradients to their fp32 sums. A single tile needs no sums."""
    if tiles == 1:
        return Counts()
    return Counts(bytes_moved=tiles * profile.trained_weights * (2 * FP32_BYTES + itemsize))
