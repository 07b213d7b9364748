"""Planning a pass beside earlier ones that still wait for their backward.

Nothing is set aside for passes that may never come. When one does come and there is no room, the earlier ones release
some of what they have kept.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from deepspeed_alst.activations.plan import Plan
from deepspeed_alst.planner.search import MemoryLimits, PlanSearch


class EarlierPass(NamedTuple):
    search: PlanSearch
    plan: Plan  # that it follows now


def plan_beside(earlier: Sequence[EarlierPass], search: PlanSearch, limits: MemoryLimits) -> list[Plan] | None:
    """Returns the plans of the earlier passes and then the new one's. Their backward passes may come in any order."""
    plans = [each.plan for each in earlier]
    left = _left_by(earlier, plans, limits)
    if search.fits(search.ample_plan, replace(left, device=left.device * search.margins[0])):
        return [*plans, search.ample_plan]
    for margin in search.margins:
        available = replace(limits, device=limits.device * margin)
        plans = _leaner_plans(earlier, search, available)
        if plan := search.fastest_within(_left_by(earlier, plans, available)):
            return [*plans, plan]
    return None


def least_bytes(searches: Sequence[PlanSearch], limits: MemoryLimits) -> float:
    """Returns the device memory that these passes need together under their leanest plans."""
    uses = [search.use(search.leanest(limits), limits) for search in searches]
    return sum(use.held for use in uses) + max(use.peak - use.held for use in uses)


def _leaner_plans(earlier: Sequence[EarlierPass], new: PlanSearch, limits: MemoryLimits) -> list[Plan]:
    """Gives each pass the least that it must hold, and a share of the rest that follows its length."""
    searches = [*(each.search for each in earlier), new]
    tokens = [search.costs.tokens for search in searches]
    shares = [count / sum(tokens) for count in tokens]
    own_limits = [replace(limits, host=limits.host * share, disk=limits.disk * share) for share in shares]
    leanest = [search.leanest(own) for search, own in zip(searches, own_limits, strict=True)]
    uses = [search.use(plan, limits) for search, plan in zip(searches, leanest, strict=True)]
    spare = max(limits.device - sum(use.held for use in uses) - max(use.peak - use.held for use in uses), 0)
    held = [use.held + spare * share for use, share in zip(uses, shares, strict=True)]
    plans = []
    for at, (search, present) in enumerate(earlier):
        own = replace(own_limits[at], device=limits.device - sum(held) + held[at], held=held[at])
        if search.fits(present, own):
            plans.append(present)
        else:
            plans.append((search.fastest_within(own) or leanest[at]).reachable_from(present))
    return plans


def _left_by(earlier: Sequence[EarlierPass], plans: Sequence[Plan], limits: MemoryLimits) -> MemoryLimits:
    uses = [each.search.use(plan, limits) for each, plan in zip(earlier, plans, strict=True)]
    device = limits.device - sum(use.held for use in uses)
    return replace(
        limits,
        device=device,
        host=max(limits.host - sum(use.host for use in uses), 0),
        disk=max(limits.disk - sum(use.disk for use in uses), 0),
        held=device - max(use.peak - use.held for use in uses),  # An earlier pass's backward may come first.
    )
