"""Predicts what ZeRO holds and moves on one rank, with Adam. These are formulas, as DeepSpeed cannot run on `meta`."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from deepspeed_alst.config import weight_dtype, zero_stage
from deepspeed_alst.models.structure.parts import find_parts, language_model
from deepspeed_alst.planner.costs.cards import HOST_BANDWIDTH, NETWORK_BANDWIDTH, Card
from deepspeed_alst.planner.costs.common import FP32_BYTES
from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.zero.hooks import weight_count

MemoryByPlace = dict[str, dict[str, float]]  # bytes, by "device", "host" or "disk" and then by what they hold
_PLACES = {"none": "device", "cpu": "host", "nvme": "disk"}  # by DeepSpeed's name for an offload device
_MOMENT_BYTES = 2 * FP32_BYTES  # Adam has two moments for each weight.
_UPDATE_TRAFFIC = 30  # Adam's update reads and writes this many bytes for each weight.
_LAYERS_AHEAD = 4  # ZeRO-3 prefetches one layer, and one more at each call of the model, its decoder and embeddings.


class WeightCounts(NamedTuple):
    """`WeightCounts` holds the numbers of elements in a model's weights that ZeRO's formulas need."""

    total: int
    trained: int
    trained_by_layer: tuple[int, ...]
    trained_in_head: int
    largest_trained: int  # in one tensor
    largest_layer: int
    head: int
    hidden_size: int

    @classmethod
    def of(cls, model: nn.Module) -> "WeightCounts":
        """Counts the weights of `model`, whole even if ZeRO-3 has partitioned them."""

        def trained_sizes(module: nn.Module) -> list[int]:
            return [math.prod(whole_shape(weight)) for weight in module.parameters() if weight.requires_grad]

        inner = language_model(model)
        parts = find_parts(inner)
        return cls(
            total=weight_count(model),
            trained=sum(trained_sizes(model)),
            trained_by_layer=tuple(sum(trained_sizes(layer)) for layer in parts.layers),
            trained_in_head=sum(trained_sizes(parts.head)),
            largest_trained=max(trained_sizes(model), default=0),
            largest_layer=max(map(weight_count, parts.layers)),
            head=weight_count(parts.head),
            hidden_size=whole_shape(next(inner.get_input_embeddings().parameters()))[-1],
        )


class GradientMemory(NamedTuple):
    """`GradientMemory` holds the bytes that finished gradients and ZeRO add on the device, as backward goes on."""

    at_head: float
    at_layer: tuple[float, ...]  # when backward reaches each layer
    at_end: float
    reduction: float = 0  # Reducing a bucket, between two layers, takes this much more.
    flat_buffer: float = 0  # This is added just before a layer runs, while ZeRO-3 gathers it.


@dataclass(frozen=True)
class ZeroStates:
    """`ZeroStates` describes a model with `weights` under a DeepSpeed config, on `ranks` ranks in groups of `size`."""

    weights: WeightCounts
    config: Mapping[str, Any]
    ranks: int
    size: int

    def memory(self) -> MemoryByPlace:
        """Returns the most that ZeRO holds at once."""
        stage, itemsize, weights = self._stage, self._itemsize, self.weights
        memory: MemoryByPlace = {place: {} for place in _PLACES.values()}
        if stage == 3:
            memory[self._place("offload_param")]["weights"] = weights.total * itemsize / self.ranks
        else:
            memory["device"]["weights"] = weights.total * itemsize

        optimizer_place = self._place("offload_optimizer")
        if stage < 2:
            memory["device"]["gradients"] = weights.trained * itemsize
        elif optimizer_place == "device":
            memory["device"]["gradients"] = weights.trained * itemsize / self.ranks
        else:  # Offloaded gradients have an fp32 copy.
            memory[optimizer_place]["gradients"] = weights.trained * (itemsize + FP32_BYTES) / self.ranks

        has_master_weights = stage > 0 or itemsize < FP32_BYTES
        optimizer_bytes = _MOMENT_BYTES + FP32_BYTES if has_master_weights else _MOMENT_BYTES
        memory[optimizer_place]["optimizer"] = self._optimizer_share() * optimizer_bytes

        buffers = 0.0
        if stage > 1:
            buffers += self._bucket() * self._reduced_itemsize()
        if stage == 3:
            buffers += self._gathered() * itemsize
        memory["device"]["ZeRO buffers"] = buffers
        return memory

    def growth(self, micro_batches: int, several_passes: bool, on_cpu: bool) -> GradientMemory:
        """Returns what a step adds to the memory that is held between steps.

        With `several_passes` before one backward, autograd holds whole gradients until the last has added its own.
        """
        stage, itemsize, weights = self._stage, self._itemsize, self.weights
        bucket_bytes = self._buckets_in_step(on_cpu) * self._reduced_itemsize()
        gathered = self._gathered() if stage == 3 else 0
        share = 0 if self._is_offloaded("offload_optimizer") else weights.trained / self.ranks

        def added(finished: float) -> float:
            """Returns the bytes that have been added once the gradients of `finished` weights are done."""
            waiting = finished if several_passes else 0
            if stage == 3:  # The rank's share of the gradients is held between steps.
                return bucket_bytes + itemsize * (gathered + waiting)
            if stage == 2:
                filled = min(share, finished) if on_cpu else share
                accumulated = share if micro_batches > 1 else 0
                return bucket_bytes + itemsize * (filled + accumulated + waiting)
            if micro_batches > 1:  # An earlier micro-batch has made all gradients.
                return itemsize * (weights.trained + waiting)
            return itemsize * finished

        at_layer = []
        finished = weights.trained_in_head
        for layer_weights in reversed(weights.trained_by_layer):
            at_layer.append(added(finished))
            finished += layer_weights
        return GradientMemory(
            at_head=added(0) + self.flat_buffer(),
            at_layer=tuple(reversed(at_layer)),
            at_end=added(weights.trained),
            reduction=self.reduction(on_cpu),
            flat_buffer=self.flat_buffer(),
        )

    def reduction(self, on_cpu: bool) -> float:
        """Returns the bytes of the copies that are made to reduce a bucket, or a weight that is larger than that."""
        if self._stage < 2:
            return 0
        largest = max(min(self._bucket(), self.weights.trained), self.weights.largest_trained)
        copies = 2 if on_cpu else 1  # gloo makes a copy of its own.
        return largest * self._reduced_itemsize() * copies

    def flat_buffer(self) -> float:
        """Returns the bytes in which ZeRO-3 receives a layer, beyond the gathered weights that are copied from there.

        The buffer is gone before the layer runs. The last layer's is fetched ahead, and so stays while the head runs.
        """
        if self._stage < 3:
            return 0
        layer = self.weights.largest_layer
        return self._itemsize * min(max(2 * layer - self.weights.head, 0), layer)

    def update_bytes(self) -> float:
        """Returns what the optimizer's step takes on the device for a while, after the activations are freed."""
        if self._is_offloaded("offload_optimizer"):
            return 0
        at_once = self._optimizer_share()
        if self._stage == 3:
            sub_group = self._zero_option("sub_group_size", 1e9, auto=1e9)
            at_once = min(at_once, sub_group + self.weights.largest_trained / self.ranks)
        # The gradients are copied to fp32, and torch's Adam has a temporary tensor of their size.
        is_torch_adam = self.config.get("optimizer", {}).get("params", {}).get("torch_adam")
        return at_once * (2 * FP32_BYTES if is_torch_adam else FP32_BYTES)

    def moments(self) -> tuple[str, float]:
        """Returns the place and the bytes of Adam's two moments, which DeepSpeed allocates in the first update."""
        return self._place("offload_optimizer"), _MOMENT_BYTES * self._optimizer_share()

    def transfer_seconds(self, card: Card, gpus_per_node: int) -> float:
        """Returns the time of a micro-batch's gathers and reductions, which run beside compute."""
        itemsize, weights = self._itemsize, self.weights
        # ZeRO-3 gathers all weights in forward and again in backward. The lower stages gather the updated ones.
        gathered = itemsize * (2 * weights.total if self._stage == 3 else weights.trained)
        reduced = self._reduced_itemsize() * weights.trained
        link = card.nvlink
        if self.ranks > gpus_per_node:
            link = min(link, NETWORK_BANDWIDTH * gpus_per_node)
        between_gpus = (gathered + reduced) * (1 - 1 / self.ranks) / link

        over_pcie = 0
        if self._is_offloaded("offload_param"):
            over_pcie += gathered
        if self._is_offloaded("offload_optimizer"):
            over_pcie += itemsize * weights.trained
        return max(between_gpus, over_pcie / self.ranks / card.pcie)

    def update_seconds(self, card: Card, gpus_per_node: int) -> float:
        """Returns the time of Adam's update, which memory traffic bounds. A node's ranks share the host's memory."""
        traffic = self._optimizer_share() * _UPDATE_TRAFFIC
        if self._is_offloaded("offload_optimizer"):
            return traffic * min(self.ranks, gpus_per_node) / HOST_BANDWIDTH
        return traffic / card.bandwidth

    @functools.cached_property
    def _stage(self) -> int:
        return zero_stage(self.config)

    @functools.cached_property
    def _itemsize(self) -> int:
        return weight_dtype(self.config).itemsize

    def _optimizer_share(self) -> float:
        """Returns the number of weights that one rank updates."""
        return self.weights.trained / self.ranks if self._stage > 0 else self.weights.trained

    def _reduced_itemsize(self) -> int:
        """Returns the bytes of one gradient element while it is reduced.

        Under sequence parallelism DeepSpeed reduces gradients in fp32, unless a key of its own says otherwise.
        """
        if self.size > 1:
            name = self.config.get("seq_parallel_communication_data_type", "fp32")
        else:
            name = self.config.get("communication_data_type")
        if name is None:
            return self._itemsize
        return FP32_BYTES if str(name).lower() == "fp32" else 2

    def _gathered(self) -> float:
        """Returns the most weights that ZeRO-3 holds gathered at once.

        Weights that are needed again soon stay gathered, and more are fetched ahead up to a limit.
        """
        layer = self.weights.largest_layer
        staying = self._zero_option("stage3_max_reuse_distance", 1e9, auto=1e9) / 2
        prefetch_bucket = self._zero_option("stage3_prefetch_bucket_size", 5e7, auto=1)
        ahead = _LAYERS_AHEAD * max(prefetch_bucket, layer) if prefetch_bucket else 0
        limit = self._zero_option("stage3_max_live_parameters", 1e9, auto=1e9)
        in_use = max(layer, self.weights.head)
        return min(self.weights.total, max(staying, min(staying + ahead, limit)) + in_use)

    def _bucket(self) -> float:
        """Returns the number of gradient elements in a bucket that is reduced at once."""
        return self._zero_option("reduce_bucket_size", 5e8, auto=self.weights.hidden_size**2)

    def _buckets_in_step(self, on_cpu: bool) -> float:
        """Returns the number of elements in the buckets that a step allocates, or on a CPU first writes to."""
        elements = self._bucket()
        if self._stage == 2 and self._zero_option("overlap_comm", False):
            elements *= 2
        if on_cpu:  # A CPU gives a buffer its pages as they are written.
            return min(elements, self.weights.trained)
        if self._stage == 3:  # Its bucket is allocated with the engine.
            return 0
        return elements

    def _zero_option(self, key: str, default: Any, auto: Any = None) -> Any:
        """Returns a key of `zero_optimization`, with `default` if it is not set and `auto` if it is "auto"."""
        section = self.config.get("zero_optimization")
        if not isinstance(section, Mapping) or self._stage == 0:
            return default
        value = section.get(key, default)
        return auto if value == "auto" else value

    def _place(self, key: str) -> str:
        """Returns where "offload_param" or "offload_optimizer" puts its tensors."""
        offload = self._zero_option(key, None) or {}
        return _PLACES[offload.get("device", "none")]

    def _is_offloaded(self, key: str) -> bool:
        return self._place(key) != "device"
