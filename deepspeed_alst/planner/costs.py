"""The memory and time of one pass under any plan, from dry runs of plans that treat all layers alike.

Once a shard holds several whole tiles and blocks, each moment's memory is linear in the length, and the work is
quadratic. Lengths beyond that are extrapolated, so that no dry run is long.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from deepspeed_alst.activations.meter import Footprint
from deepspeed_alst.activations.plan import EVERYTHING, Keep, Plan, Tiling
from deepspeed_alst.config import Settings
from deepspeed_alst.kernels.base import Capability
from deepspeed_alst.planner.cards import Card
from deepspeed_alst.planner.dry_run import DryModel, DryRun, HeadWork
from deepspeed_alst.planner.ledger import Counts
from deepspeed_alst.planner.shortcuts import AFTER_LAYERS, BEFORE_LAYERS
from deepspeed_alst.tiling.functions import widest
from deepspeed_alst.tiling.tiles import tile_tokens

_SHORT = 64  # tokens a rank, for a run that only finds the kernels
_Mix = list[tuple[DryRun, float]]  # runs with their weights


class DryRuns:
    """Of one model under one section, at any length. Each is made on first need."""

    def __init__(
        self, model: DryModel, settings: Settings, capability: Capability, rows: int = 1, work: HeadWork = HeadWork.LOSS
    ) -> None:
        self._model, self._settings, self._on_cpu = model, settings, capability is None
        self.has_mixers = bool(model.mixers)
        self.plain = Plan.configured(settings, len(model.parts.layers)).with_all(Keep())

        @functools.lru_cache(512)
        def run(plan: Plan, length: int, few_blocks: bool, few_tiles: bool) -> DryRun:
            return model.run(settings, capability, length, rows, few_blocks, True, plan, work, few_tiles)

        self._run = run

    def memory(self, plan: Plan, length: int) -> _Mix:
        blocks, tiles = self._block_unit(), self._tile_unit(self.plain.tiling)
        start, unit = max(2 * blocks, 3 * tiles), max(blocks, tiles)
        return self._mix(plan, length, [length] if length <= start + unit else [start, start + unit], True)

    def token_wise(self, plan: Plan, length: int) -> tuple[DryRun, float]:
        """For the counts of all but attention."""
        sample = min(length, 2 * self._tile_unit(self.plain.tiling))
        return self._run(plan, sample, True, False), length / sample

    def counts(self, length: int) -> _Mix:
        """For all counts of the `plain` plan."""
        unit = self._block_unit() * (1 if self._settings.ring_size > 1 else 2)
        return self._mix(self.plain, length, [length] if length <= 4 * unit else [unit, 2 * unit, 3 * unit], False)

    def _mix(self, plan: Plan, length: int, samples: list[int], few: bool) -> _Mix:
        return [
            (
                self._run(plan, at, few, few),
                math.prod((length - other) / (at - other) for other in samples if other != at),
            )
            for at in samples
        ]

    def _block_unit(self) -> int:
        """The shortest length that gives each place in the ring whole blocks."""
        ring, limit = (
            self._settings.ring_size,
            self._run(self.plain, _SHORT * self._settings.size, True, True).block_limit,
        )
        return limit * (2 * ring if ring > 1 else 1)

    @functools.cached_property
    def _widths(self) -> tuple[set[int], int]:
        parts = self._model.parts
        return {widest(layer) * self._model.itemsize for layer in parts.layers}, widest(parts.head) * 4

    def _tile_unit(self, tiling: Tiling) -> int:
        """The shortest length that gives each rank whole tiles."""
        layers = (tile_tokens(tiling.layer, 0, width, self._on_cpu, tiling.shrink[0]) for width in self._widths[0])
        loss = tile_tokens(tiling.loss, 0, self._widths[1], self._on_cpu, tiling.shrink[1])
        return self._settings.size * max(loss, *layers)


@dataclass(frozen=True)
class _Forward:
    attention: Counts
    rest: Counts


class PassCosts:
    """At one length, on `card`. The head also takes `logits` bytes."""

    def __init__(self, runs: DryRuns, length: int, card: Card, gpus_per_node: int, logits: float = 0) -> None:
        self._runs, self._length, self._card, self._per_node, self._logits = runs, length, card, gpus_per_node, logits
        self.has_mixers = runs.has_mixers
        self._footprints: dict[tuple[Keep, Tiling], Footprint] = {}

    def footprint(self, keep: Keep, tiling: Tiling) -> Footprint:
        if (keep, tiling) not in self._footprints:
            plan = replace(self._runs.plain.with_all(keep), tiling=tiling)
            self._footprints[keep, tiling] = self._footprint(self._runs.memory(plan, self._length))
        return self._footprints[keep, tiling]

    def counts(self, plan: Plan) -> Counts:
        """The plain plan's, with what other tiles, kept graphs and reruns change."""
        plain = self._runs.plain
        total = Counts().add(self._plain_counts)
        for sign, tiling in ((1, plan.tiling), (-1, plain.tiling)) if plan.tiling != plain.tiling else ():
            # Groups of heads change attention's blocks, of which that run has only some.
            run, weight = self._runs.token_wise(
                replace(plain, tiling=tiling._replace(head_chunks=plain.tiling.head_chunks)), self._length
            )
            total.add(run.counts, sign * weight)
        for sign, keep in ((1, EVERYTHING), (-1, Keep())) if plan.layers[-1].everything else ():
            run, weight = self._runs.token_wise(plain.with_all(keep), self._length)
            for model, each in zip(run.models, plan.layers, strict=True):
                total.add(run.by_layer[model].counts, sign * weight * each.everything)
        attentions, reruns = [0] * len(plan.layers), [0] * len(plan.layers)
        for visit in plan.visits():
            attentions[visit.layer] += visit.attends
            for index, attends in visit.reruns:
                reruns[index], attentions[index] = reruns[index] + 1, attentions[index] + attends
        for forward, times, runs in zip(self._forwards, attentions, reruns, strict=True):
            total.add(forward.attention, times).add(forward.rest, runs)
        return total

    def seconds(self, plan: Plan, spilled: float) -> float:
        return sum(self._card.step_seconds(replace(self.counts(plan), offloaded=spilled), self._per_node).values())

    def forward_seconds(self) -> Sequence[tuple[float, float]]:
        return self._forward_seconds

    @functools.cached_property
    def _forward_seconds(self) -> list[tuple[float, float]]:
        def seconds(counts: Counts) -> float:
            return max(sum(self._card.step_seconds(counts, self._per_node).values()), 0)

        return [(seconds(forward.attention), seconds(forward.rest)) for forward in self._forwards]

    @functools.cached_property
    def _plain_counts(self) -> Counts:
        return _sum([(run.counts, weight) for run, weight in self._runs.counts(self._length)])

    @functools.cached_property
    def _forwards(self) -> list[_Forward]:
        mix, forwards = self._runs.counts(self._length), {}
        for model in mix[0][0].by_layer:
            attention = _sum([(run.by_layer[model].attention, weight) for run, weight in mix])
            whole = _sum([(run.by_layer[model].forward, weight) for run, weight in mix])
            attention.sent.update(whole.sent)
            forwards[model] = _Forward(attention, whole.add(attention, -1))
        return [forwards[model] for model in mix[0][0].models]

    def _footprint(self, mix: _Mix) -> Footprint:
        longest, peaks = mix[-1][0], dict[object, float]()
        for moment, peak in longest.moments.items():
            size = sum(run.moments.get(moment, peak) * weight for run, weight in mix)
            peaks[moment[0]] = max(peaks.get(moment[0], 0), size)
        return Footprint(
            [sum(run.by_layer[model].kept * weight for run, weight in mix) for model in longest.models],
            [peaks.get((model,), 0) for model in longest.models],
            peaks.get(AFTER_LAYERS, 0) + self._logits,
            peaks.get(BEFORE_LAYERS, 0),
            max(sum(run.after_forward * weight for run, weight in mix), 0) + self._logits,
            next(
                (at for at, model in enumerate(longest.models) if longest.by_layer[model].trains), len(longest.models)
            ),
        )


def _sum(parts: Sequence[tuple[Counts, float]]) -> Counts:
    return functools.reduce(lambda total, part: total.add(*part), parts, Counts())
