"""Words what a running job says of its memory."""

import math
from collections.abc import Sequence

from deepspeed_alst.config import PINS, SECTION, Settings
from deepspeed_alst.planner.job.waiting import PlannedPass
from deepspeed_alst.planner.measuring.profile import HeadWork
from deepspeed_alst.planner.search.plan_search import SIZE_SHARE


def size_in_words(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:,.1f} GiB"
    return f"{size / 2**20:,.1f} MiB"


def refusal(
    settings: Settings, new: PlannedPass, waiting: Sequence[PlannedPass], needed: float, available: float
) -> str:
    """Returns the message for a batch that needs `needed` bytes where a plan may take `available`, with the cures."""
    cures = []
    limit = "what is free"
    if settings.activation_memory != "auto":
        # The message speaks of the user's own size, of which a plan takes only a share.
        needed = needed / SIZE_SHARE + 1
        available = round(available / SIZE_SHARE)
        limit = f"{SECTION}.activation_memory"
        cures.append("raise activation_memory")
    if pinned := [key for key in PINS if key in settings.model_fields_set]:
        cures.append(f"remove {' and '.join(pinned)}")
    if not settings.activation_offload.nvme_path:
        cures.append('set activation_offload to {"device": "auto", "nvme_path": "/a/local/disk"}')
    if new.workload.extra_bytes and new.workload.head_work is HeadWork.LOGPROBS:
        cures.append("pass labels, so that no whole logits are made")
    cures.append("raise size, or train on shorter batches")
    earlier = f", with the {len(waiting)} earlier passes that wait for backward," if waiting else ""
    return (
        f"A batch of {new.workload.tokens:,} tokens{earlier} needs at least {math.ceil(needed):,} bytes "
        f"({size_in_words(needed)}) on each rank, but {limit} leaves {max(int(available), 0):,}. "
        f"In {SECTION}, {', '.join(cures)}."
    )
