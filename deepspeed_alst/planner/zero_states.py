"""What ZeRO holds and moves on one rank, with Adam. These are formulas, as its engine does not run on `meta`."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from deepspeed_alst.config import weight_dtype, zero_stage
from deepspeed_alst.models.structure.parts import find_parts, language_model
from deepspeed_alst.planner.cards import HOST_BANDWIDTH, NETWORK, Card
from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.zero.hooks import weight_count

Memory = dict[str, dict[str, float]]  # bytes by place and part
_PLACES = {"none": "device", "cpu": "host", "nvme": "disk"}
_ADAM_BYTES = 30  # that an update reads and writes for each weight
_LAYERS_AHEAD = 4  # The calls of the model, the decoder and its embeddings each prefetch one more.


class WeightCounts(NamedTuple):
    """The numbers of a model's weights that ZeRO's formulas need."""

    total: int
    trained: int
    trained_by_layer: tuple[int, ...]
    trained_in_head: int
    largest_trained: int  # tensor
    largest_layer: int
    head: int
    hidden_size: int

    @classmethod
    def of(cls, model: nn.Module) -> "WeightCounts":
        def trained(module: nn.Module) -> list[int]:
            return [math.prod(whole_shape(weight)) for weight in module.parameters() if weight.requires_grad]

        inner = language_model(model)
        parts = find_parts(inner)
        return cls(
            total=weight_count(model),
            trained=sum(trained(model)),
            trained_by_layer=tuple(sum(trained(layer)) for layer in parts.layers),
            trained_in_head=sum(trained(parts.head)),
            largest_trained=max(trained(model), default=0),
            largest_layer=max(map(weight_count, parts.layers)),
            head=weight_count(parts.head),
            hidden_size=whole_shape(next(inner.get_input_embeddings().parameters()))[-1],
        )


class GradientMemory(NamedTuple):
    """The bytes that finished gradients and ZeRO have added on the device when backward reaches each part.

    Between two layers, reducing a bucket takes `reduction` more.
    """

    at_head: float
    at_layer: tuple[float, ...]
    at_end: float
    reduction: float = 0


@dataclass(frozen=True)
class ZeroStates:
    """Describes a model with these `weights` under this DeepSpeed config, on `ranks` ranks in groups of `size`."""

    weights: WeightCounts
    config: Mapping[str, Any]
    ranks: int
    size: int

    def memory(self) -> Memory:
        """Returns the most that ZeRO holds at once."""
        stage, item, trained = zero_stage(self.config), weight_dtype(self.config).itemsize, self.weights.trained
        memory: Memory = {place: {} for place in _PLACES.values()}
        if stage == 3:
            memory[self._place("offload_param")]["weights"] = self.weights.total * item / self.ranks
        else:
            memory["device"]["weights"] = self.weights.total * item
        optimizer = self._place("offload_optimizer")
        if stage < 2:
            memory["device"]["gradients"] = trained * item
        else:  # Offloaded gradients have an fp32 copy.
            memory[optimizer]["gradients"] = trained * (item if optimizer == "device" else item + 4) / self.ranks
        memory[optimizer]["optimizer"] = self._optimizer_share() * (12 if stage or item < 4 else 8)
        buffers = self._bucket() * self._reduced_itemsize() if stage > 1 else 0
        memory["device"]["ZeRO buffers"] = buffers + (self._gathered() * item if stage == 3 else 0)
        return memory

    def growth(self, micro_batches: int, several_passes: bool, on_cpu: bool) -> GradientMemory:
        """Returns what a step adds to the memory that is held between steps.

        With `several_passes` before one backward, autograd holds whole gradients until the last has added its own.
        """
        stage, item, weights = zero_stage(self.config), weight_dtype(self.config).itemsize, self.weights
        bucket = self._bucket() * (2 if stage == 2 and self._setting("overlap_comm", False) else 1)
        if on_cpu:  # A CPU gives a buffer its pages as they are written.
            bucket = min(bucket, weights.trained)
        elif stage == 3:  # It is allocated with the engine.
            bucket = 0
        bucket *= self._reduced_itemsize()
        share = 0 if self._is_offloaded("offload_optimizer") else weights.trained / self.ranks

        def added(finished: float) -> float:
            waiting = finished if several_passes else 0
            if stage == 3:  # Its share of the gradients is held between steps.
                return bucket + item * (self._gathered() + waiting)
            if stage == 2:
                filled = min(share, finished) if on_cpu else share
                return bucket + item * (filled + (share if micro_batches > 1 else 0) + waiting)
            return item * (weights.trained + waiting if micro_batches > 1 else finished)

        after_layer = list(itertools.accumulate([weights.trained_in_head, *reversed(weights.trained_by_layer)]))
        at_layer = tuple(map(added, reversed(after_layer[:-1])))
        return GradientMemory(added(0), at_layer, added(weights.trained), self.reduction(on_cpu))

    def reduction(self, on_cpu: bool) -> float:
        """Returns the bytes of the copies that are made to reduce a bucket, or a larger weight. gloo copies again."""
        if zero_stage(self.config) < 2:
            return 0
        largest = max(min(self._bucket(), self.weights.trained), self.weights.largest_trained)
        return largest * self._reduced_itemsize() * (2 if on_cpu else 1)

    def update_bytes(self) -> float:
        """Returns what the optimizer's step takes on the device for a while, after the activations are freed."""
        if self._is_offloaded("offload_optimizer"):
            return 0
        at_once = self._optimizer_share()
        if zero_stage(self.config) == 3:
            at_once = min(
                at_once, self._setting("sub_group_size", 1e9, auto=1e9) + self.weights.largest_trained / self.ranks
            )
        # The gradients are copied to fp32, and torch's Adam has a temporary tensor of their size.
        is_torch_adam = self.config.get("optimizer", {}).get("params", {}).get("torch_adam")
        return at_once * (8 if is_torch_adam else 4)

    def moments(self) -> tuple[str, float]:
        """Returns the place and the bytes of Adam's two moments, which DeepSpeed allocates in the first update."""
        return self._place("offload_optimizer"), 8 * self._optimizer_share()

    def transfer_seconds(self, card: Card, gpus_per_node: int) -> float:
        """Returns the time of a micro-batch's gathers and reductions, which run beside compute."""
        item, trained = weight_dtype(self.config).itemsize, self.weights.trained
        gathered = item * (2 * self.weights.total if zero_stage(self.config) == 3 else trained)
        reduced = self._reduced_itemsize() * trained
        link = card.nvlink if self.ranks <= gpus_per_node else min(card.nvlink, NETWORK * gpus_per_node)
        copied = gathered if self._is_offloaded("offload_param") else 0
        if self._is_offloaded("offload_optimizer"):
            copied += item * trained
        return max((gathered + reduced) * (1 - 1 / self.ranks) / link, copied / self.ranks / card.pcie)

    def update_seconds(self, card: Card, gpus_per_node: int) -> float:
        if self._is_offloaded("offload_optimizer"):
            return self._optimizer_share() * _ADAM_BYTES * min(self.ranks, gpus_per_node) / HOST_BANDWIDTH
        return self._optimizer_share() * _ADAM_BYTES / card.bandwidth

    def _optimizer_share(self) -> float:
        return self.weights.trained / (self.ranks if zero_stage(self.config) else 1)

    def _reduced_itemsize(self) -> int:
        """Under sequence parallelism DeepSpeed reduces gradients in fp32, unless a key of its own says otherwise."""
        if self.size > 1:
            name = self.config.get("seq_parallel_communication_data_type", "fp32")
        else:
            name = self.config.get("communication_data_type")
        if name is None:
            return weight_dtype(self.config).itemsize
        return 4 if str(name).lower() == "fp32" else 2

    def _gathered(self) -> float:
        """Weights that are needed again soon stay gathered, and more are fetched ahead while there is room."""
        layer = self.weights.largest_layer
        staying = self._setting("stage3_max_reuse_distance", 1e9, auto=1e9) / 2
        bucket = self._setting("stage3_prefetch_bucket_size", 5e7, auto=1)
        ahead = _LAYERS_AHEAD * max(bucket, layer) if bucket else 0
        room = self._setting("stage3_max_live_parameters", 1e9, auto=1e9)
        most = max(staying, min(staying + ahead, room)) + max(layer, self.weights.head)
        return min(self.weights.total, most)

    def _bucket(self) -> float:
        return self._setting("reduce_bucket_size", 5e8, auto=self.weights.hidden_size**2)

    def _setting(self, key: str, default: Any, auto: Any = None) -> Any:
        zero = self.config.get("zero_optimization")
        value = zero.get(key, default) if isinstance(zero, Mapping) and zero_stage(self.config) else default
        return auto if value == "auto" else value

    def _place(self, key: str) -> str:
        return _PLACES[(self._setting(key, None) or {}).get("device", "none")]

    def _is_offloaded(self, key: str) -> bool:
        return self._place(key) != "device"
