"""Plans a pass beside earlier ones that still wait for their backward.

Nothing is set aside for passes that may never come. When one does come and does not fit, the earlier ones release some
of what they have kept.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from deepspeed_alst.activations.plan import Plan
from deepspeed_alst.planner.costs.pass_costs import MemoryUse
from deepspeed_alst.planner.search.limits import MemoryLimits
from deepspeed_alst.planner.search.plan_search import PlanSearch


class EarlierPass(NamedTuple):
    """An `EarlierPass` has run forward under `plan`. Its `search` finds the other plans for its workload."""

    search: PlanSearch
    plan: Plan


def plan_beside(earlier: Sequence[EarlierPass], search: PlanSearch, limits: MemoryLimits) -> list[Plan] | None:
    """Returns a plan for each earlier pass and then one for the new pass of `search`, or None if they do not fit.

    The plans hold whichever order the backward passes come in.
    """
    if not earlier:
        plan = search.fastest(limits)
        return [plan] if plan else None
    plans = [earlier_pass.plan for earlier_pass in earlier]
    left = _limits_left(earlier, plans, limits)
    if search.fits(search.ample_plan, replace(left, device=left.device * search.device_shares[0])):
        return [*plans, search.ample_plan]
    for share in search.device_shares:
        available = replace(limits, device=limits.device * share)
        plans = _leaner_plans(earlier, search, available)
        if plan := search.fastest_within(_limits_left(earlier, plans, available)):
            return [*plans, plan]
    return None


def least_bytes(searches: Sequence[PlanSearch], limits: MemoryLimits) -> float:
    """Returns the device memory that these passes need together under their leanest plans."""
    uses = [search.memory(search.leanest(limits), limits) for search in searches]
    return _held(uses) + _largest_backward(uses)


def _leaner_plans(earlier: Sequence[EarlierPass], new: PlanSearch, limits: MemoryLimits) -> list[Plan]:
    """Returns plans for the earlier passes that leave the new pass its part of `limits`.

    Each pass may hold what its leanest plan holds, and a share of the spare memory that follows its length.
    """
    searches = [earlier_pass.search for earlier_pass in earlier] + [new]
    all_tokens = sum(search.costs.tokens for search in searches)
    shares = [search.costs.tokens / all_tokens for search in searches]
    offload_limits = [replace(limits, host=limits.host * share, disk=limits.disk * share) for share in shares]
    leanest = [search.leanest(own_limits) for search, own_limits in zip(searches, offload_limits, strict=True)]
    uses = [search.memory(plan, limits) for search, plan in zip(searches, leanest, strict=True)]
    spare = max(limits.device - _held(uses) - _largest_backward(uses), 0)
    may_hold = [use.held + spare * share for use, share in zip(uses, shares, strict=True)]

    plans = []
    for index, (search, present) in enumerate(earlier):
        device = limits.device - sum(may_hold) + may_hold[index]
        own_limits = replace(offload_limits[index], device=device, held=may_hold[index])
        if search.fits(present, own_limits):
            plans.append(present)
        else:
            wanted = search.fastest_within(own_limits) or leanest[index]
            plans.append(wanted.reachable_from(present))
    return plans


def _limits_left(earlier: Sequence[EarlierPass], plans: Sequence[Plan], limits: MemoryLimits) -> MemoryLimits:
    """Returns what is left of `limits` for the new pass, if the earlier passes follow `plans`."""
    uses = [earlier_pass.search.memory(plan, limits) for earlier_pass, plan in zip(earlier, plans, strict=True)]
    device = limits.device - _held(uses)
    return replace(
        limits,
        device=device,
        host=max(limits.host - sum(use.host for use in uses), 0),
        disk=max(limits.disk - sum(use.disk for use in uses), 0),
        held=device - _largest_backward(uses),  # An earlier pass's backward may come first.
    )


def _held(uses: Sequence[MemoryUse]) -> float:
    return sum(use.held for use in uses)


def _largest_backward(uses: Sequence[MemoryUse]) -> float:
    """Returns the most that any one of these passes takes beyond what it holds. Only one runs at a time."""
    return max(use.peak - use.held for use in uses)
