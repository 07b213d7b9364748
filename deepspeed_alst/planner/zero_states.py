"""What ZeRO holds and moves on one rank, with Adam. These are formulas, as its engine does not run on `meta`."""

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from deepspeed_alst.config import weight_dtype, zero_stage
from deepspeed_alst.models.parts import Parts, find_parts, language_model
from deepspeed_alst.planner.cards import HOST_BANDWIDTH, NETWORK, Card
from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.zero.hooks import weight_count

Memory = dict[str, dict[str, float]]  # bytes by place and part
_PLACES = {"none": "device", "cpu": "host", "nvme": "disk"}
_ADAM_BYTES = 30  # that an update reads and writes for each weight
_LAYERS_AHEAD = 4  # The calls of the model, the decoder and its embeddings each prefetch one more.


@dataclass(frozen=True)
class ZeroStates:
    """For this model and DeepSpeed config on `ranks` ranks. `optimizer` is that of a running job."""

    model: nn.Module
    config: Mapping[str, Any]
    ranks: int
    optimizer: Any = None

    def memory(self) -> Memory:
        stage, item, ranks = zero_stage(self.config), weight_dtype(self.config).itemsize, self.ranks
        count, trained = weight_count(self.model), self._trained()
        optimizer = self._place("offload_optimizer")
        gradients = optimizer if stage > 1 else "device"
        memory: Memory = {place: {} for place in _PLACES.values()}
        memory[self._place("offload_param") if stage == 3 else "device"]["weights"] = (
            count * item / (ranks if stage == 3 else 1)
        )
        memory[gradients]["gradients"] = (
            trained * (item if gradients == "device" else item + 4) / (ranks if stage > 1 else 1)
        )
        memory[optimizer]["optimizer"] = trained * (12 if stage or item < 4 else 8) / (ranks if stage else 1)
        memory["device"]["ZeRO buffers"] = (self._bucket() * (stage > 1) + self._gathered() * (stage == 3)) * item
        return memory

    def growth(self, micro_batches: int, several_passes: bool, on_cpu: bool) -> tuple[float, ...]:
        """What a step has added on the device at the end of backward, in each layer's, and in the head's.

        With `several_passes` before one backward, autograd holds whole gradients until the last has added its own.
        """
        stage, item, trained = zero_stage(self.config), weight_dtype(self.config).itemsize, self._trained()
        finished = list(itertools.accumulate(map(self._trained, [self._parts.head, *reversed(self._parts.layers)])))
        done = [trained, *reversed(finished[:-1]), 0]
        # A CPU gives a buffer its pages as they are written.
        buckets = (2 if self._setting("overlap_comm", False) else 1) * self._bucket()
        # Reducing a bucket copies it, and gloo does so again.
        bucket = min(buckets, trained if on_cpu or stage == 3 else math.inf) + (1 + on_cpu) * min(
            self._bucket(), trained
        )
        share = 0 if self._is_off("offload_optimizer") else trained / self.ranks

        def added(done: float) -> float:
            if stage == 3:  # Its share of the gradients is held between steps.
                return bucket + self._gathered() + done * several_passes
            if stage == 2:
                filled = min(share, done) if on_cpu else share
                return bucket + filled + share * (micro_batches > 1) + done * several_passes
            return trained + done * several_passes if micro_batches > 1 else done

        return tuple(item * added(each) for each in done)

    def missing_optimizer_state(self) -> float:
        """Bytes that Adam will take on the device from its first step on."""
        if self.optimizer is None or getattr(self.optimizer, "state", True) or self._is_off("offload_optimizer"):
            return 0
        return 8 * self._trained() / (self.ranks if zero_stage(self.config) else 1)

    def transfer_seconds(self, card: Card, gpus_per_node: int) -> float:
        """Of a micro-batch's gathers and reductions, which run beside compute."""
        item, trained = weight_dtype(self.config).itemsize, self._trained()
        gathered = 2 * weight_count(self.model) if zero_stage(self.config) == 3 else trained
        link = card.nvlink if self.ranks <= gpus_per_node else min(card.nvlink, NETWORK * gpus_per_node)
        copied = sum(
            count for count, key in ((gathered, "offload_param"), (trained, "offload_optimizer")) if self._is_off(key)
        )
        return item * max((gathered + trained) * (1 - 1 / self.ranks) / link, copied / self.ranks / card.pcie)

    def update_seconds(self, card: Card, gpus_per_node: int) -> float:
        share = self._trained() / (self.ranks if zero_stage(self.config) else 1)
        if self._is_off("offload_optimizer"):
            return share * _ADAM_BYTES * min(self.ranks, gpus_per_node) / HOST_BANDWIDTH
        return share * _ADAM_BYTES / card.bandwidth

    def _gathered(self) -> float:
        """Weights that are needed again soon stay gathered, and more are fetched ahead while there is room."""
        layer = max(map(weight_count, self._parts.layers))
        staying = self._setting("stage3_max_reuse_distance", 1e9, auto=1e9) / 2
        bucket = self._setting("stage3_prefetch_bucket_size", 5e7, auto=1)
        ahead = _LAYERS_AHEAD * max(bucket, layer) if bucket else 0
        room = self._setting("stage3_max_live_parameters", 1e9, auto=1e9)
        most = max(staying, min(staying + ahead, room)) + max(layer, weight_count(self._parts.head))
        return min(weight_count(self.model), most)

    def _bucket(self) -> float:
        hidden = whole_shape(next(language_model(self.model).get_input_embeddings().parameters()))[-1]
        return self._setting("reduce_bucket_size", 5e8, auto=hidden**2)

    @functools.cached_property
    def _parts(self) -> Parts:
        return find_parts(language_model(self.model))

    def _trained(self, module: nn.Module | None = None) -> int:
        params = (self.model if module is None else module).parameters()
        return sum(math.prod(whole_shape(param)) for param in params if param.requires_grad)

    def _setting(self, key: str, default: Any, auto: Any = None) -> Any:
        zero = self.config.get("zero_optimization")
        value = zero.get(key, default) if isinstance(zero, Mapping) and zero_stage(self.config) else default
        return auto if value == "auto" else value

    def _place(self, key: str) -> str:
        return _PLACES[(self._setting(key, None) or {}).get("device", "none")]

    def _is_off(self, key: str) -> bool:
        return self._place(key) != "device"
