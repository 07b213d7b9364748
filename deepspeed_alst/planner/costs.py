"""The memory and time of one forward and backward pass, at one length and under any plan."""

import collections
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from deepspeed_alst.activations.plan import FORWARD, Place, Plan, Tiling
from deepspeed_alst.config import Settings
from deepspeed_alst.planner.cards import Card
from deepspeed_alst.planner.layer_costs import LayerCosts, summing
from deepspeed_alst.planner.ledger import Counts
from deepspeed_alst.planner.profile import HeadWork, ModelProfile
from deepspeed_alst.planner.zero_states import GradientMemory
from deepspeed_alst.tiling.tiles import tile_tokens

_FP32 = 4


@dataclass(frozen=True)
class Workload:
    """A pass over `tokens` in all. `extra_bytes` are held from the head on, such as whole logits or a teacher's states.

    The tokens lie in `rows` documents of equal length.
    """

    tokens: int
    head_work: HeadWork = HeadWork.LOSS
    extra_bytes: float = 0
    rows: int = 1


class MemoryUse(NamedTuple):
    """The bytes that a pass takes under a plan."""

    peak: float = 0  # on the device
    checkpoints: float = 0  # what the layers keep there
    held: float = 0  # all that stays there from forward to backward
    host: float = 0
    disk: float = 0


class OutsideLayers(NamedTuple):
    """The bytes that the code around the layers takes."""

    held: float  # from forward to backward
    head_peak: float
    in_layers: float  # during the layers' backward
    embedding_peak: float


class PassCosts:
    """Predicts one rank's costs on `card`."""

    def __init__(self, profile: ModelProfile, settings: Settings, workload: Workload, card: Card, ranks_on_node: int):
        self._profile, self._settings, self._workload = profile, settings, workload
        self._card, self._ranks_on_node, self._on_cpu = card, ranks_on_node, card.capability is None
        multiple = settings.size * min(settings.ring_size, 2)
        self._length = max(math.ceil(workload.tokens / multiple), 1) * multiple
        self._shard = self._length // settings.size
        kinds = {
            layer: LayerCosts(layer, settings, self._length, workload.rows, profile.itemsize, self._on_cpu)
            for layer in dict.fromkeys(profile.layers)
        }
        self.layers = [kinds[layer] for layer in profile.layers]
        self.tokens = workload.tokens
        self.has_mixers = any(layer.mixers for layer in kinds)
        self.outside = functools.cache(self._outside)

    def memory(self, plan: Plan, gradients: GradientMemory) -> MemoryUse:
        """Follows the plan's backward from the head to the embedding, to find its peak."""
        inputs, outputs, totals = self.stored_sizes(plan)
        outside, stored = self.outside(plan.tiling), totals[Place.DEVICE]
        peak = max(stored + outside.head_peak + gradients.at_head, outside.embedding_peak + gradients.at_end)
        before = stored  # what the layers before the present one hold on the device
        for visit in plan.visits():
            index = visit.layer
            keep, layer = plan.layers[index], self.layers[index]
            before += sum(inputs[at] for at in visit.new_inputs) + sum(outputs[at] for at in visit.new_attentions)
            if keep.input_place is Place.DEVICE or keep.input_from != FORWARD:
                before -= inputs[index]
            if not visit.attends and (keep.attention_place is Place.DEVICE or keep.attention_from != FORWARD):
                before -= outputs[index]
            working = layer.peak(plan.tiling, keep.everything, not visit.attends)
            if index and plan.layers[index - 1].spills:  # The next layer's checkpoint is fetched ahead.
                working += self.fetched_ahead(index)
            reducing = 2 * layer.input + layer.weight_gradients + gradients.reduction
            peak = max(peak, before + outside.in_layers + max(working, reducing) + gradients.at_layer[index])
        return MemoryUse(peak, stored, stored + outside.held, totals[Place.HOST], totals[Place.DISK])

    def stored_sizes(self, plan: Plan) -> tuple[list[float], list[float], dict[Place, float]]:
        """Returns the bytes of each layer's input and attention output, and what forward stores in each place.

        A layer's graph counts as its input.
        """
        inputs, outputs, totals = [], [], dict.fromkeys(Place, 0.0)
        for keep, layer in zip(plan.layers, self.layers, strict=True):
            if not layer.trains:
                own, attention = 0.0, 0.0
            elif not self._settings.activation_checkpointing:
                own, attention = layer.graph(plan.tiling, bool(self._settings.tiled_mlp)), 0.0
            elif keep.everything:
                own, attention = layer.graph(plan.tiling, False), 0.0
            else:
                own, attention = layer.input, layer.attention_output(plan.tiling)
            if keep.input_from == FORWARD:
                totals[keep.input_place] += own
            if keep.attention_from == FORWARD:
                totals[keep.attention_place] += attention
            inputs.append(own)
            outputs.append(attention)
        return inputs, outputs, totals

    def fetched_ahead(self, index: int) -> float:
        """Returns what comes back from the host for the layer before `index`, while that one is at its peak."""
        layer, earlier = self._profile.layers[index], self.layers[index - 1]
        # Attention's output is fetched only once the gradient of the layer's own is gone.
        return earlier.input * (1 if layer.attention and layer.runs_in_tiles else 2)

    def counts(self, plan: Plan) -> Counts:
        """Returns the work of the whole pass."""
        times: collections.Counter[tuple[LayerCosts, str]] = collections.Counter()
        for visit in plan.visits():
            keep, layer = plan.layers[visit.layer], self.layers[visit.layer]
            if keep.everything or not self._settings.activation_checkpointing:
                times[layer, "with_graph"] += 1
                continue
            times[layer, "checkpointed"] += 1
            times[layer, "attention"] += visit.attends and layer.trains
            for index, attends in visit.reruns:
                times[self.layers[index], "rerun"] += 1
                times[self.layers[index], "attention"] += attends
                times[self.layers[index], "projections"] += attends
        total = self._head_counts(plan.tiling)
        for (layer, part), count in times.items():
            total.add(getattr(layer.work(plan.tiling), part), count)
        totals = self.stored_sizes(plan)[2]
        return replace(total, offloaded=totals[Place.HOST] + totals[Place.DISK])

    def seconds(self, plan: Plan) -> float:
        return self._seconds(self.counts(plan))

    def rerun_seconds(self, tiling: Tiling) -> Sequence[tuple[float, float]]:
        """Returns each layer's time for attending again, and for the rest of a rerun."""
        works = {layer: layer.work(tiling) for layer in set(self.layers)}
        times = {layer: (self._seconds(work.attention), self._seconds(work.rerun)) for layer, work in works.items()}
        return [times[layer] for layer in self.layers]

    def _seconds(self, counts: Counts) -> float:
        return sum(self._card.step_seconds(counts, self._ranks_on_node).values())

    def _head_tile(self, tiling: Tiling) -> int:
        assert self._profile.head is not None
        width = self._profile.head.vocabulary * _FP32
        return min(tile_tokens(tiling.loss, self._shard, width, self._on_cpu, tiling.shrink[1]), self._shard)

    def _outside(self, tiling: Tiling) -> OutsideLayers:
        profile, item, hidden = self._profile, self._profile.itemsize, self.layers[-1].input
        shared = profile.shared(self._shard) + self._shard * 2 * 8  # with the token ids and their positions
        # The last norm keeps its input, or without tiles its fp32 copies too.
        held = shared + profile.router_loss(self._length) + self._workload.extra_bytes
        held += hidden * (1 if self._settings.tiled_mlp else 2 + _FP32 / item)
        norm = 3 * _FP32 / item * hidden * self.layers[-1].tile(tiling) / self._shard
        peak, tied = held + 2 * hidden + norm, 0
        if profile.head:
            head, tile = profile.head.tiles[self._workload.head_work], self._head_tile(tiling)
            if tiling.loss is False:  # The whole logits are returned too.
                held += (self._length + self._shard) * profile.head.vocabulary * item
            gradients = _FP32 * head.trained_weights
            tied = item * profile.head.tied_weights
            # The first layer's input and the head's own stay until forward ends.
            peak = max(peak + gradients, held + 3 * hidden + gradients + head.peak(tile) + hidden * tile / self._shard)
            # A loss computes its gradients in forward. Any other function keeps its input for a rerun.
            held += hidden + (gradients if self._workload.head_work is HeadWork.LOSS else 0)
            peak = max(peak, held + hidden + item * head.trained_weights)
        embedding = 0.0
        if profile.embedding_weights:  # Its backward sums the rows' gradients in fp32.
            embedding = self.layers[0].input * (1 + _FP32 / item) + item * profile.embedding_weights + 2 * tied
        return OutsideLayers(held, peak, shared + tied + self._workload.extra_bytes, embedding)

    def _head_counts(self, tiling: Tiling) -> Counts:
        if self._profile.head is None:
            return Counts()
        work = self._workload.head_work
        head, tiles = self._profile.head.tiles[work], math.ceil(self._shard / self._head_tile(tiling))
        total = summing(head, tiles, self._profile.itemsize).add(head.backward(self._shard, tiles))
        return total.add(head.forward(self._shard, tiles), 1 if work is HeadWork.LOSS else 2)
