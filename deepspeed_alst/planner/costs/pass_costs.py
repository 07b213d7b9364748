"""Predicts the memory and time of one forward and backward pass, at one length and under any plan."""

import collections
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from deepspeed_alst.activations.plan import IN_FORWARD, Place, Plan, Tiling
from deepspeed_alst.config import Settings
from deepspeed_alst.planner.costs.cards import Card
from deepspeed_alst.planner.costs.common import FP32_BYTES, chunks_per_rank, gradient_sum_bytes, gradient_sum_work
from deepspeed_alst.planner.costs.layer_costs import LayerCosts
from deepspeed_alst.planner.costs.zero_states import GradientMemory
from deepspeed_alst.planner.measuring.ledger import Counts
from deepspeed_alst.planner.measuring.profile import HeadWork, ModelProfile
from deepspeed_alst.tiling.tiles import tile_tokens

_INT64_BYTES = 8


@dataclass(frozen=True)
class Workload:
    """A `Workload` describes one pass over `tokens` tokens in all, which lie in `documents` of equal length."""

    tokens: int
    head_work: HeadWork = HeadWork.LOSS
    extra_bytes: float = 0  # These are held from the head on, such as whole logits or a teacher's states.
    documents: int = 1
    copies: int = 0  # So many copies of shared tokens get logits too, from a router or from an untiled head.
    extra_spans: int = 0  # A rank's mixers run in so many more spans than on one plain document.


class MemoryUse(NamedTuple):
    """A `MemoryUse` holds the bytes that a pass takes under a plan."""

    peak: float = 0  # on the device
    checkpoints: float = 0  # what the layers keep on the device
    held: float = 0  # all that stays on the device from forward to backward
    host: float = 0
    disk: float = 0


class OutsideLayers(NamedTuple):
    """`OutsideLayers` holds the bytes that the code around the decoder layers takes on the device."""

    held: float  # from forward to backward
    head_peak: float  # during the last norm and the head
    in_layers: float  # during the layers' backward
    embedding_peak: float  # during the embedding's backward


class StoredSizes(NamedTuple):
    """`StoredSizes` holds the bytes of what the layers can store under a plan. A layer's graph counts as its input."""

    inputs: list[float]  # by layer
    attention_outputs: list[float]  # by layer
    by_place: dict[Place, float]  # all that the forward pass stores


class RerunSeconds(NamedTuple):
    """`RerunSeconds` holds the time that one layer takes to run forward again."""

    attention: float  # for recomputing attention's output
    rest: float


class PassCosts:
    """`PassCosts` predicts one rank's costs for a workload on `card`."""

    def __init__(
        self, profile: ModelProfile, settings: Settings, workload: Workload, card: Card, ranks_on_node: int
    ) -> None:
        self._profile = profile
        self._settings = settings
        self._workload = workload
        self._card = card
        self._ranks_on_node = ranks_on_node
        self._on_cpu = card.capability is None
        chunks = settings.size * chunks_per_rank(settings)
        self._length = max(math.ceil(workload.tokens / chunks), 1) * chunks  # A batch is padded to equal chunks.
        self._shard = self._length // settings.size
        by_kind = {
            layer: LayerCosts(
                layer, settings, self._length, workload.documents, profile.itemsize, self._on_cpu, workload.extra_spans
            )
            for layer in dict.fromkeys(profile.layers)
        }
        self.layers = [by_kind[layer] for layer in profile.layers]
        self.tokens = workload.tokens
        self.has_mixers = any(layer.mixers for layer in by_kind)
        self.outside_layers = functools.cache(self._outside_layers)

    def memory(self, plan: Plan, gradients: GradientMemory) -> MemoryUse:
        """Follows the plan's backward from the head to the embedding, to find its peak."""
        inputs, outputs, by_place = self.stored_sizes(plan)
        outside = self.outside_layers(plan.tiling)
        checkpoints = by_place[Place.DEVICE]
        peak = max(checkpoints + outside.head_peak + gradients.at_head, outside.embedding_peak + gradients.at_end)

        stored = checkpoints  # This follows what the layers before the present one hold on the device.
        for step in plan.backward_steps():
            index = step.layer
            keep = plan.layers[index]
            if step.reruns:
                stored += sum(inputs[layer] for layer in step.new_inputs)
                stored += sum(outputs[layer] for layer in step.new_attentions)
            # The layer's own tensors count in its working memory. What a rerun has stored is always on the device.
            if keep.input_place is Place.DEVICE or keep.input_from != IN_FORWARD:
                stored -= inputs[index]
            if not step.attends and (keep.attention_place is Place.DEVICE or keep.attention_from != IN_FORWARD):
                stored -= outputs[index]
            fetches_ahead = index > 0 and plan.layers[index - 1].offloads
            working = self.working_bytes(
                index, plan.tiling, keep.everything, not step.attends, fetches_ahead, gradients
            )
            peak = max(peak, stored + outside.in_layers + working + gradients.at_layer[index])
        return MemoryUse(
            peak=peak,
            checkpoints=checkpoints,
            held=checkpoints + outside.held,
            host=by_place[Place.HOST],
            disk=by_place[Place.DISK],
        )

    def working_bytes(
        self,
        index: int,
        tiling: Tiling,
        keeps_graph: bool,
        has_attention: bool,
        fetches_ahead: bool,
        gradients: GradientMemory,
    ) -> float:
        """Returns the most that layer `index` takes in its backward, or while ZeRO reduces its gradients afterwards.

        If it `fetches_ahead`, the offloaded checkpoint of the layer before it comes back in the meantime.
        """
        layer = self.layers[index]
        in_backward = layer.peak(tiling, keeps_graph, has_attention)
        if fetches_ahead:
            in_backward += layer.fetched_ahead(self.layers[index - 1], tiling)
        in_reduction = 2 * layer.input + layer.weight_gradients + gradients.reduction
        return max(in_backward, in_reduction, 2 * layer.input + gradients.flat_buffer)

    def stored_sizes(self, plan: Plan) -> StoredSizes:
        inputs, outputs = [], []
        by_place = dict.fromkeys(Place, 0.0)
        for keep, layer in zip(plan.layers, self.layers, strict=True):
            output_bytes = 0.0
            if not layer.trains:
                input_bytes = 0.0
            elif not self._settings.activation_checkpointing:
                input_bytes = layer.graph(plan.tiling, tiles_mlp=bool(self._settings.tiled_mlp))
            elif keep.everything:
                input_bytes = layer.graph(plan.tiling, tiles_mlp=False)
            else:
                input_bytes = layer.input
                output_bytes = layer.attention_output(plan.tiling)
            if keep.input_from == IN_FORWARD:
                by_place[keep.input_place] += input_bytes
            if keep.attention_from == IN_FORWARD:
                by_place[keep.attention_place] += output_bytes
            inputs.append(input_bytes)
            outputs.append(output_bytes)
        return StoredSizes(inputs, outputs, by_place)

    def counts(self, plan: Plan) -> Counts:
        """Returns the work of the whole pass."""
        # This counts how often each field of `LayerWork` runs, for each kind of layer.
        runs: collections.Counter[tuple[LayerCosts, str]] = collections.Counter()
        for step in plan.backward_steps():
            layer = self.layers[step.layer]
            if plan.layers[step.layer].everything or not self._settings.activation_checkpointing:
                runs[layer, "with_graph"] += 1
                continue
            runs[layer, "checkpointed"] += 1
            if step.attends and layer.trains:
                runs[layer, "attention"] += 1
            for index, attends in step.reruns:
                runs[self.layers[index], "rerun"] += 1
                if attends:
                    runs[self.layers[index], "attention"] += 1
                    runs[self.layers[index], "projections"] += 1
        total = self._head_counts(plan.tiling)
        for (layer, part), count in runs.items():
            total.add(getattr(layer.work(plan.tiling), part), count)
        by_place = self.stored_sizes(plan).by_place
        total.offloaded = by_place[Place.HOST] + by_place[Place.DISK]
        return total

    def seconds(self, plan: Plan) -> float:
        """Returns the time of the whole pass, without ZeRO's collectives."""
        return self._seconds(self.counts(plan))

    def rerun_seconds(self, tiling: Tiling) -> Sequence[RerunSeconds]:
        """Returns the time of each layer's rerun."""
        by_kind = {}
        for layer in set(self.layers):
            work = layer.work(tiling)
            by_kind[layer] = RerunSeconds(attention=self._seconds(work.attention), rest=self._seconds(work.rerun))
        return [by_kind[layer] for layer in self.layers]

    def _seconds(self, counts: Counts) -> float:
        return sum(self._card.step_seconds(counts, self._ranks_on_node).values())

    def _head_tile(self, tiling: Tiling) -> int:
        """Returns the number of tokens in one tile of the head."""
        assert self._profile.head is not None
        logits_bytes = self._profile.head.vocabulary * FP32_BYTES
        _, loss_shrink = tiling.shrink
        return min(tile_tokens(tiling.loss, self._shard, logits_bytes, self._on_cpu, loss_shrink), self._shard)

    def _outside_layers(self, tiling: Tiling) -> OutsideLayers:
        profile, workload, itemsize = self._profile, self._workload, self._profile.itemsize
        hidden = self.layers[-1].input  # the bytes of one shard of hidden states
        fp32_ratio = FP32_BYTES / itemsize
        shared = profile.shared(self._shard) + self._shard * 2 * _INT64_BYTES  # with the token ids and their positions
        shared += sum(layer.selection for layer in self.layers)

        held = shared + profile.router_loss(self._length + workload.copies) + workload.extra_bytes
        # The last norm keeps its input, or without tiles its fp32 copies too.
        held += hidden if self._settings.tiled_mlp else hidden * (2 + fp32_ratio)
        norm_tile = 3 * fp32_ratio * hidden * self.layers[-1].tile(tiling) / self._shard
        head_peak = held + 2 * hidden + norm_tile

        tied_gradient = 0
        if profile.head:
            head, tile = profile.head.tiles[workload.head_work], self._head_tile(tiling)
            tied_gradient = itemsize * profile.head.tied_weights
            gradient_sums = gradient_sum_bytes(head, self._shard)
            if tiling.loss is False:  # The whole logits are returned too.
                held += (self._length + workload.copies + self._shard) * profile.head.vocabulary * itemsize
            in_norm = head_peak + gradient_sums
            # The first layer's input and the head's own stay until forward ends.
            in_head = held + 3 * hidden + gradient_sums + head.peak(tile) + hidden * tile / self._shard
            # A loss computes its gradients in forward. Any other function keeps its input for a rerun.
            held += hidden + gradient_sums if workload.head_work is HeadWork.LOSS else hidden
            returning_gradients = held + hidden + itemsize * head.trained_weights
            head_peak = max(in_norm, in_head, returning_gradients)

        embedding_peak = 0.0
        if profile.embedding_weights:  # The embedding's backward sums the rows' gradients in fp32.
            incoming = self.layers[0].input * (1 + fp32_ratio)
            embedding_peak = incoming + itemsize * profile.embedding_weights + 2 * tied_gradient
        in_layers = shared + tied_gradient + workload.extra_bytes
        return OutsideLayers(held=held, head_peak=head_peak, in_layers=in_layers, embedding_peak=embedding_peak)

    def _head_counts(self, tiling: Tiling) -> Counts:
        if self._profile.head is None:
            return Counts()
        head = self._profile.head.tiles[self._workload.head_work]
        tiles = math.ceil(self._shard / self._head_tile(tiling))
        # A loss computes its gradients in forward. Any other function runs again in backward.
        forward_runs = 1 if self._workload.head_work is HeadWork.LOSS else 2
        total = gradient_sum_work(head, tiles, self._profile.itemsize).add(head.backward(self._shard, tiles))
        return total.add(head.forward(self._shard, tiles), forward_runs)
