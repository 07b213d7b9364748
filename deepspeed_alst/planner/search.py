"""Finding the fastest plan that fits. A running job and `deepspeed-alst plan` both use this search."""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from deepspeed_alst.activations.plan import EVERYTHING, FORWARD, NEVER, Keep, Place, Plan, Tiling
from deepspeed_alst.config import Settings
from deepspeed_alst.planner.costs import MemoryUse, PassCosts
from deepspeed_alst.planner.schedule import Link, schedule
from deepspeed_alst.planner.zero_states import GradientMemory

SIZE_SHARE = 0.96  # of a budget that is given as a size, since a prediction can be a little low
SPILL_SHARE = 0.95  # of the free host memory and disk
FREE_SHARES = (0.9, 0.95, 1.0)  # of the free device memory. "auto" takes the first in which a plan fits.
_SHRINKS = (4, 8)
_ALL_HEADS = 1 << 16
_MOST_RERUNS = 2  # for each layer, on average. Beyond that a step soon takes many times as long.
_UNITS = 96  # in which the dynamic program counts memory
_DROP_STEPS = 8  # how many numbers of dropped attention outputs are tried, beside the fewest that fit


@dataclass(frozen=True)
class MemoryLimits:
    """The bytes that a pass may take. `held` bounds what stays on the device between forward and backward."""

    device: float
    gradients: GradientMemory
    host: float = 0
    disk: float = 0
    held: float = math.inf


class Constraints(NamedTuple):
    """What a plan must respect beside the config."""

    may_rebuild: bool = True  # Otherwise every layer keeps its input.
    # With dropout, only these tiles draw the right masks. A layer keeps its graph only if that draws the same ones.
    tiling: Tiling | None = None
    loss_shrink: int | None = None  # of a head that has run, and will rerun in the same tiles


def ample_plan(settings: Settings, layers: int) -> Plan:
    """Returns the plan for ample memory. Checkpoints, their offload and a tiled MLP each mean recomputation."""
    start, pinned = Plan.configured(settings, layers), settings.model_fields_set
    pins_tiles = settings.tiled_mlp and "tiled_mlp" in pinned
    if pins_tiles or start.layers[0].spills or pinned & {"activation_checkpointing", "keep_attention_output"}:
        return start
    return start.with_all(EVERYTHING)


class PlanSearch:
    """Searches checkpointing plans, respecting the keys that the user set."""

    def __init__(self, settings: Settings, costs: PassCosts, constraints: Constraints) -> None:
        may_rebuild, tiling, loss_shrink = constraints
        self.costs, self._count, pinned = costs, len(costs.layers), settings.model_fields_set
        self._start = Plan.configured(settings, self._count)
        self._tilings = [tiling] if tiling else _tilings(self._start.tiling, pinned, costs.has_mixers)
        if loss_shrink:
            self._tilings = [each._replace(shrink=(each.shrink[0], loss_shrink)) for each in self._tilings]
        adapts = settings.activation_checkpointing and not self._start.layers[0].spills
        self._keeps_graphs = ample_plan(settings, self._count) != self._start
        if tiling and not all(layer.draws_same_masks_in_graph(tiling) for layer in costs.layers):
            self._keeps_graphs = False
        self._drops = adapts and "keep_attention_output" not in pinned
        self._rebuilds = adapts and may_rebuild and "activation_checkpointing" not in pinned
        self._spills = settings.activation_offload.device == "auto"
        self.margins = FREE_SHARES if settings.activation_memory == "auto" else (1.0,)
        self.ample_plan = self._with_checkpoints(0 if self._keeps_graphs else self._count)
        self.fastest_within = functools.lru_cache(16)(self._fastest_within)

    def fastest(self, limits: MemoryLimits) -> Plan | None:
        """Under "auto", a margin of the device stays free unless no plan fits without it."""
        for share in self.margins:
            if plan := self.fastest_within(replace(limits, device=limits.device * share)):
                return plan
        return None

    def any_that_fits(self, limits: MemoryLimits) -> Plan | None:
        """Returns a lean plan, without comparing times."""
        plan = replace(self._start, tiling=self._tilings[-1])
        if self.fits(plan, limits):
            return plan
        times = [(1.0, 1.0)] * self._count  # It is enough to count reruns.
        dropped = set(range(self._count)) if self._drops else self._configured_drops()
        return next(self._plans_dropping(dropped, plan.tiling, limits, times, coarse=True), None)

    def leanest(self, limits: MemoryLimits) -> Plan:
        """Returns the plan that takes the least of the device, to a percent."""
        plan = replace(self._start, tiling=self._tilings[-1])
        low, high = 0.0, self.use(plan, limits).peak
        while high - low > high / 100:
            middle = (low + high) / 2
            if found := self.any_that_fits(replace(limits, device=middle, held=math.inf)):
                plan, high = found, self.use(found, limits).peak
            else:
                low = middle
        return plan

    def use(self, plan: Plan, limits: MemoryLimits) -> MemoryUse:
        return self.costs.memory(plan, limits.gradients)

    def fits(self, plan: Plan, limits: MemoryLimits) -> bool:
        use = self.use(plan, limits)
        if self._spills and (use.host > limits.host or use.disk > limits.disk):
            return False
        return use.peak <= limits.device and use.held <= limits.held

    def _with_checkpoints(self, count: int) -> Plan:
        """The other layers keep their graphs. They are the last ones, as backward frees those first."""
        return Plan(self._start.layers[:count] + (EVERYTHING,) * (self._count - count), self._tilings[0])

    def _fastest_within(self, limits: MemoryLimits) -> Plan | None:
        def fits_with(count: int) -> bool:
            return self.fits(self._with_checkpoints(count), limits)

        if self.fits(self.ample_plan, limits):
            return self.ample_plan
        if self._keeps_graphs and fits_with(self._count - 1):
            return self._with_checkpoints(bisect.bisect_left(range(self._count), True, key=fits_with))
        if self._keeps_graphs and fits_with(self._count):
            return self._with_checkpoints(self._count)
        if not (lean := self.any_that_fits(limits)):
            return None
        best, seconds = lean, self.costs.seconds(lean)
        for tiling in self._tilings:
            best, seconds = self._fastest_with(tiling, limits, best, seconds)
        return best

    def _fastest_with(self, tiling: Tiling, limits: MemoryLimits, best: Plan, seconds: float) -> tuple[Plan, float]:
        """Tries more and more dropped attention outputs, for as long as that could still beat `seconds`."""
        plain = replace(self._start, tiling=tiling)
        if (base := self.costs.seconds(plain)) >= seconds:
            return best, seconds
        if self.fits(plain, limits):
            return plain, base
        times = self.costs.rerun_seconds(tiling)
        for dropped in self._drop_sets(tiling, limits, times):
            if self._drops and base + sum(times[index][0] for index in dropped) >= seconds:
                break
            for plan in self._plans_dropping(dropped, tiling, limits, times):
                if (own := self.costs.seconds(plan)) < seconds:
                    best, seconds = plan, own
        return best, seconds

    def _drop_sets(
        self, tiling: Tiling, limits: MemoryLimits, times: Sequence[tuple[float, float]]
    ) -> Iterator[set[int]]:
        """Outputs that are cheapest to recompute for their size go first, and of those the ones held longest."""
        if not self._drops:
            yield self._configured_drops()
            return
        sizes = [layer.attention_output(tiling) for layer in self.costs.layers]
        order = sorted(range(self._count), key=lambda index: times[index][0] / max(sizes[index], 1))

        def has_plan(count: int) -> bool:
            return any(self._plans_dropping(set(order[:count]), tiling, limits, times, coarse=True))

        fewest = 0 if has_plan(0) else bisect.bisect_left(range(self._count), True, key=has_plan)
        # One more drop makes room for a whole input, so the best count is mostly close to the fewest.
        extras = {0, 1, 2, *range(0, self._count, math.ceil(self._count / _DROP_STEPS))}
        for count in sorted({min(fewest + extra, self._count) for extra in extras} | {self._count}):
            yield set(order[:count])

    def _configured_drops(self) -> set[int]:
        return {index for index, keep in enumerate(self._start.layers) if keep.attention_from != FORWARD}

    def _plans_dropping(
        self,
        dropped: set[int],
        tiling: Tiling,
        limits: MemoryLimits,
        times: Sequence[tuple[float, float]],
        coarse: bool = False,
    ) -> Iterator[Plan]:
        """Yields the best plans that fit without these attention outputs: one that spills, and one that does not."""
        if self._spills and (capacity := limits.host + limits.disk):
            plan = self._scheduled(tiling, dropped, capacity, limits, times, coarse)
            if plan and (plan := self._spilled(plan, limits)) and self.fits(plan, limits):
                yield plan
        if self._drops or self._rebuilds:
            plan = self._scheduled(tiling, dropped, 0, limits, times, coarse)
            if plan and self.fits(plan, limits):
                yield plan

    def _scheduled(
        self,
        tiling: Tiling,
        dropped: set[int],
        capacity: float,
        limits: MemoryLimits,
        times: Sequence[tuple[float, float]],
        coarse: bool,
    ) -> Plan | None:
        """Finds the best inputs to store, if `capacity` bytes can leave the device."""
        layers, gradients, outside = self.costs.layers, limits.gradients, self.costs.outside(tiling)
        keeps = [Keep(attention_from=NEVER if index in dropped else FORWARD) for index in range(self._count)]
        first = next((index for index, layer in enumerate(layers) if layer.trains), self._count)
        if not self._rebuilds or first >= self._count - 1:
            return Plan(tuple(keeps), tiling)
        size = max(layer.input for layer in layers)
        spare = limits.device - min(layer.peak(tiling, False, False) for layer in layers)
        units = 1 if coarse else min(max(int(_UNITS * size / max(spare, size)), 1), 16)  # for each input
        unit, links, outputs = size / units, [], 0.0

        def free_units(available: float) -> int:
            return math.floor((available - max(outputs - capacity, 0)) / unit)

        def free_in_backward(index: int, has_attention: bool) -> int:
            layer = layers[index]
            working = layer.peak(tiling, False, has_attention)
            if capacity and index:
                working += self.costs.fetched_ahead(index)
            working = max(working, 2 * layer.input + layer.weight_gradients + gradients.reduction)
            return free_units(limits.device - outside.in_layers - working - gradients.at_layer[index])

        for index in range(first, self._count):
            (attention, rest), with_attention = times[index], free_in_backward(index, True)
            output = layers[index].attention_output(tiling)
            if index in dropped:
                without = free_in_backward(index, False)
                links.append(Link(rest + attention, attention, math.ceil(output / unit), without, with_attention))
            else:
                links.append(Link(rest, 0, 0, with_attention, with_attention))
                outputs += output
        at_end = free_units(min(limits.device - outside.head_peak - gradients.at_head, limits.held - outside.held))
        found = schedule(links, units, int(min(max(capacity - outputs, 0) / size, self._count)), at_end)
        if found is None:
            return None

        def from_start(layer: int) -> int:
            return layer if layer in (NEVER, FORWARD) else layer + first

        for index, keep in enumerate(found, first):
            attention_from = from_start(keep.attention_from) if index in dropped else FORWARD
            keeps[index] = Keep(False, from_start(keep.input_from), attention_from)
        plan = Plan(tuple(keeps), tiling)
        return plan if plan.reruns() <= _MOST_RERUNS * self._count else None

    def _spilled(self, plan: Plan, limits: MemoryLimits) -> Plan | None:
        """Moves as few of the first stores off the device as need be. Backward needs those on disk last."""
        inputs, outputs, _ = self.costs.stored_sizes(plan)
        stores: list[tuple[int, str, float]] = []
        for index, keep in enumerate(plan.layers):
            if keep.input_from == FORWARD and inputs[index]:
                stores.append((index, "input_place", inputs[index]))
            if keep.attention_from == FORWARD and outputs[index]:
                stores.append((index, "attention_place", outputs[index]))
        while sum(size for _, _, size in stores) > limits.host + limits.disk:
            stores.pop()

        def moved(count: int) -> Plan:
            layers, host = list(plan.layers), limits.host
            for index, field, size in reversed(stores[:count]):
                host -= size
                layers[index] = replace(layers[index], **{field: Place.HOST if host >= 0 else Place.DISK})  # type: ignore[arg-type]
            return replace(plan, layers=tuple(layers))

        def fits_device(count: int) -> bool:
            return self.fits(moved(count), replace(limits, host=math.inf, disk=math.inf))

        if not fits_device(len(stores)):
            return None
        return moved(bisect.bisect_left(range(len(stores)), True, key=fits_device))


def _tilings(configured: Tiling, pinned: set[str], has_mixers: bool) -> list[Tiling]:
    """Lists the tilings that the pinned keys allow, from the fastest to the leanest."""
    tilings = [configured]
    for shrink in _SHRINKS:
        layer, loss = (1 if key in pinned else shrink for key in ("tiled_mlp", "tiled_loss"))
        tilings.append(configured._replace(shrink=(layer, loss)))
    if "attention_head_chunks" not in pinned:
        tilings[-1] = tilings[-1]._replace(head_chunks=_ALL_HEADS)
    if has_mixers:
        tilings[-1] = tilings[-1]._replace(keeps_products=False)
    return list(dict.fromkeys(tilings))
