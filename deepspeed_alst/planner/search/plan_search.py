"""Finds the fastest plan that fits. A running job and `deepspeed-alst plan` both use this search.

It first tries to let some layers keep their graphs. If even a checkpoint in every layer does not fit, it tries each
tiling with more and more attention outputs dropped, and for each of those asks which inputs to store and to offload.
"""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from deepspeed_alst.activations.plan import EVERYTHING, IN_FORWARD, Plan, Tiling
from deepspeed_alst.config import Settings
from deepspeed_alst.planner.costs.pass_costs import MemoryUse, PassCosts, RerunSeconds
from deepspeed_alst.planner.search.limits import Constraints, MemoryLimits
from deepspeed_alst.planner.search.stores import with_all_inputs, with_best_inputs, with_offload

SIZE_SHARE = 0.96  # A plan takes this share of a budget that is a size, since a prediction can be a little low.
OFFLOAD_SHARE = 0.95  # Offload takes this share of the free host memory and disk.
FREE_SHARES = (0.9, 0.95, 1.0)  # "auto" takes the first of these shares of the free device memory in which a plan fits.
_SHRINKS = (4, 8)  # The default tiles may be divided by these.
_ONE_HEAD_AT_A_TIME = 1 << 16  # This is more groups of heads than any model has heads.
_DROP_STEPS = 8  # This many numbers of dropped attention outputs are tried, beside those near the fewest that fit.


class _TimedPlan(NamedTuple):
    plan: Plan
    seconds: float


def ample_plan(settings: Settings, layer_count: int) -> Plan:
    """Returns the plan for ample memory: every layer keeps everything, unless a key that the user set rules that out.

    Checkpoints, their offload and a tiled MLP each mean recomputation.
    """
    configured = Plan.configured(settings, layer_count)
    pinned = settings.model_fields_set
    pins_tiles = "tiled_mlp" in pinned and settings.tiled_mlp
    pins_checkpoints = "activation_checkpointing" in pinned or "keep_attention_output" in pinned
    if pins_tiles or pins_checkpoints or configured.layers[0].offloads:
        return configured
    return configured.with_all(EVERYTHING)


class PlanSearch:
    """A `PlanSearch` searches the plans for one pass, respecting the keys that the user set.

    `ample_plan` is the fastest plan of all. `device_shares` are the shares of the device's memory to try in turn.
    """

    def __init__(self, settings: Settings, costs: PassCosts, constraints: Constraints) -> None:
        pinned = settings.model_fields_set
        self.costs = costs
        self._layer_count = len(costs.layers)
        self._configured = Plan.configured(settings, self._layer_count)
        self._tilings = _tilings(self._configured.tiling, pinned, constraints, costs.has_mixers)

        self._may_keep_graphs = ample_plan(settings, self._layer_count) != self._configured
        if constraints.tiling and not all(
            layer.draws_same_masks_in_graph(constraints.tiling) for layer in costs.layers
        ):
            self._may_keep_graphs = False
        # Offload to "cpu" or "nvme" pins all checkpoints there.
        has_free_checkpoints = settings.activation_checkpointing and not self._configured.layers[0].offloads
        self._may_drop_attention = has_free_checkpoints and "keep_attention_output" not in pinned
        self._may_rebuild_inputs = (
            has_free_checkpoints and constraints.may_rebuild and "activation_checkpointing" not in pinned
        )
        self._may_offload = settings.activation_offload.device == "auto"

        self.device_shares = FREE_SHARES if settings.activation_memory == "auto" else (1.0,)
        self.ample_plan = self._with_checkpoints(0 if self._may_keep_graphs else self._layer_count)
        self.fastest_within = functools.lru_cache(16)(self._fastest_within)

    def fastest(self, limits: MemoryLimits) -> Plan | None:
        """Returns the fastest plan that fits. Under "auto", a margin stays free unless no plan fits without it."""
        for share in self.device_shares:
            if plan := self.fastest_within(replace(limits, device=limits.device * share)):
                return plan
        return None

    def any_that_fits(self, limits: MemoryLimits) -> Plan | None:
        """Returns a lean plan that fits, without comparing times."""
        plan = replace(self._configured, tiling=self._tilings[-1])
        if self.fits(plan, limits):
            return plan
        times = [RerunSeconds(attention=1.0, rest=1.0)] * self._layer_count  # It is enough to count reruns.
        dropped = set(range(self._layer_count)) if self._may_drop_attention else self._configured_drops()
        return next(self._plans_dropping(dropped, plan.tiling, limits, times, coarse=True), None)

    def leanest(self, limits: MemoryLimits) -> Plan:
        """Returns the plan that takes the least of the device, to within a percent. It need not fit on the device."""
        plan = replace(self._configured, tiling=self._tilings[-1])
        too_little, enough = 0.0, self.memory(plan, limits).peak
        while enough - too_little > enough / 100:
            middle = (too_little + enough) / 2
            if leaner := self.any_that_fits(replace(limits, device=middle, held=math.inf)):
                plan = leaner
                enough = self.memory(plan, limits).peak
            else:
                too_little = middle
        return plan

    def memory(self, plan: Plan, limits: MemoryLimits) -> MemoryUse:
        return self.costs.memory(plan, limits.gradients)

    def fits(self, plan: Plan, limits: MemoryLimits) -> bool:
        """Tells whether the plan stays within `limits`. Offload that the user has pinned is not held to a limit."""
        use = self.memory(plan, limits)
        if self._may_offload and (use.host > limits.host or use.disk > limits.disk):
            return False
        return use.peak <= limits.device and use.held <= limits.held

    def _with_checkpoints(self, count: int) -> Plan:
        """Returns the plan that checkpoints the first `count` layers, while the others keep their graphs.

        Those are the last layers, as backward frees their graphs first.
        """
        graphs = (EVERYTHING,) * (self._layer_count - count)
        return Plan(self._configured.layers[:count] + graphs, self._tilings[0])

    def _fastest_within(self, limits: MemoryLimits) -> Plan | None:
        """Returns the fastest plan that fits in `limits`, with no margin."""

        def fits_with_checkpoints(count: int) -> bool:
            return self.fits(self._with_checkpoints(count), limits)

        if self.fits(self.ample_plan, limits):
            return self.ample_plan
        if self._may_keep_graphs and fits_with_checkpoints(self._layer_count - 1):
            fewest = bisect.bisect_left(range(self._layer_count), True, key=fits_with_checkpoints)
            return self._with_checkpoints(fewest)
        if self._may_keep_graphs and fits_with_checkpoints(self._layer_count):
            return self._with_checkpoints(self._layer_count)

        lean = self.any_that_fits(limits)
        if lean is None:
            return None
        best = _TimedPlan(lean, self.costs.seconds(lean))
        for tiling in self._tilings:
            best = self._improve(best, tiling, limits)
        return best.plan

    def _improve(self, best: _TimedPlan, tiling: Tiling, limits: MemoryLimits) -> _TimedPlan:
        """Returns the fastest plan with these tiles, or `best` if that is no slower.

        It drops more and more attention outputs, for as long as the time to recompute them leaves a chance of winning.
        """
        plain = replace(self._configured, tiling=tiling)
        plain_seconds = self.costs.seconds(plain)
        if plain_seconds >= best.seconds:
            return best
        if self.fits(plain, limits):
            return _TimedPlan(plain, plain_seconds)
        times = self.costs.rerun_seconds(tiling)
        for dropped in self._drop_sets(tiling, limits, times):
            least_seconds = plain_seconds + sum(times[index].attention for index in dropped)
            if self._may_drop_attention and least_seconds >= best.seconds:
                break
            for plan in self._plans_dropping(dropped, tiling, limits, times, coarse=False):
                seconds = self.costs.seconds(plan)
                if seconds < best.seconds:
                    best = _TimedPlan(plan, seconds)
        return best

    def _drop_sets(self, tiling: Tiling, limits: MemoryLimits, times: Sequence[RerunSeconds]) -> Iterator[set[int]]:
        """Yields growing sets of layers whose attention outputs the forward pass could drop.

        Outputs that are cheapest to recompute for their size go first, and among those the ones that are held longest.
        """
        if not self._may_drop_attention:
            yield self._configured_drops()
            return
        layer_count = self._layer_count
        sizes = [layer.attention_output(tiling) for layer in self.costs.layers]
        order = sorted(range(layer_count), key=lambda index: times[index].attention / max(sizes[index], 1))

        def has_plan(count: int) -> bool:
            return any(self._plans_dropping(set(order[:count]), tiling, limits, times, coarse=True))

        fewest = 0 if has_plan(0) else bisect.bisect_left(range(layer_count), True, key=has_plan)
        # One more drop frees enough for a whole input, so the best count is mostly close to the fewest.
        extras = {0, 1, 2, *range(0, layer_count, math.ceil(layer_count / _DROP_STEPS)), layer_count}
        for count in sorted({min(fewest + extra, layer_count) for extra in extras}):
            yield set(order[:count])

    def _configured_drops(self) -> set[int]:
        """Returns the layers whose attention output the config drops."""
        return {index for index, keep in enumerate(self._configured.layers) if keep.attention_from != IN_FORWARD}

    def _plans_dropping(
        self, dropped: set[int], tiling: Tiling, limits: MemoryLimits, times: Sequence[RerunSeconds], coarse: bool
    ) -> Iterator[Plan]:
        """Yields the best plans that fit without these attention outputs: one that offloads, and one that does not."""

        def with_inputs(offload_bytes: float) -> Plan | None:
            if not self._may_rebuild_inputs:
                return with_all_inputs(self._layer_count, tiling, dropped)
            return with_best_inputs(self.costs, tiling, dropped, limits, times, offload_bytes, coarse)

        if self._may_offload and limits.host + limits.disk:
            plan = with_inputs(offload_bytes=limits.host + limits.disk)
            if plan:
                plan = with_offload(self.costs, plan, limits)
            if plan and self.fits(plan, limits):
                yield plan
        if self._may_drop_attention or self._may_rebuild_inputs:
            plan = with_inputs(offload_bytes=0)
            if plan and self.fits(plan, limits):
                yield plan


def _tilings(configured: Tiling, pinned: set[str], constraints: Constraints, has_mixers: bool) -> list[Tiling]:
    """Lists the tilings that the pinned keys and the constraints allow, from the fastest to the leanest."""
    if constraints.tiling:
        tilings = [constraints.tiling]
    else:
        tilings = [configured]
        for shrink in _SHRINKS:
            layer_shrink = 1 if "tiled_mlp" in pinned else shrink
            loss_shrink = 1 if "tiled_loss" in pinned else shrink
            tilings.append(configured._replace(shrink=(layer_shrink, loss_shrink)))
        if "attention_head_chunks" not in pinned:
            tilings[-1] = tilings[-1]._replace(head_chunks=_ONE_HEAD_AT_A_TIME)
        if has_mixers:
            tilings[-1] = tilings[-1]._replace(keeps_products=False)
        tilings = list(dict.fromkeys(tilings))
    if constraints.loss_shrink:
        return [tiling._replace(shrink=(tiling.shrink[0], constraints.loss_shrink)) for tiling in tilings]
    return tilings
