"""A step's memory and time on a cluster, under the plan that a job there would take."""

import copy
import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from deepspeed_alst.activations.plan import Plan, TowerNeed
from deepspeed_alst.config import Settings, accumulation_steps, compute_dtype, read_settings
from deepspeed_alst.kernels.base import Capability
from deepspeed_alst.models.intercept.mixers import mixer_mode, sharded_mixers
from deepspeed_alst.models.loading.lora import Lora
from deepspeed_alst.models.structure.families import check_model
from deepspeed_alst.models.structure.parts import find_parts, language_model
from deepspeed_alst.models.vision.tower import Tower
from deepspeed_alst.planner.cards import CARDS, GIB, Card, card_like
from deepspeed_alst.planner.costs import PassCosts, Workload
from deepspeed_alst.planner.ledger import Counts
from deepspeed_alst.planner.measure import measure
from deepspeed_alst.planner.meta_model import build_on_meta
from deepspeed_alst.planner.profile import ModelProfile
from deepspeed_alst.planner.search import SIZE_SHARE, SPILL_SHARE, Constraints, MemoryLimits, PlanSearch
from deepspeed_alst.planner.zero_states import GradientMemory, Memory, WeightCounts, ZeroStates

RESERVE = 4 * GIB  # the CUDA context, NCCL's buffers and fragmentation


@dataclass(frozen=True)
class Cluster:
    """Host memory and disk are a node's, in bytes. `capability` picks the kernels; it is None for CPU ranks."""

    gpus: int
    gpu_memory: float
    gpus_per_node: int = 8
    host_memory: float = math.inf
    disk: float = math.inf
    card: Card | None = None
    capability: Capability = CARDS["H100"].capability

    @property
    def ranks_on_node(self) -> int:
        return min(self.gpus, self.gpus_per_node)

    @property
    def shares(self) -> dict[str, float]:
        """The bytes that one rank has of each kind of memory."""
        sharing = self.ranks_on_node
        return {"device": self.gpu_memory, "host": self.host_memory / sharing, "disk": self.disk / sharing}

    def fullness(self, need: Memory) -> dict[str, float]:
        """Returns the part of its share of each kind of memory that a rank's `need` takes."""
        return {place: sum(parts.values()) / max(self.shares[place], 1) for place, parts in need.items()}


class _MetaModel:
    """A model without weights, which is measured once for each attention back end."""

    def __init__(self, module: nn.Module, capability: Capability) -> None:
        self._model, self._capability = language_model(module), capability
        self.weights, self.tower = WeightCounts.of(module), Tower.of(self._model)
        self.mixers = mixer_mode(sharded_mixers(find_parts(self._model).layers, gathers_all=False))
        self._profiles: dict[str, ModelProfile] = {}
        self._accepted: set[tuple[int, bool]] = set()

    def profile(self, settings: Settings) -> ModelProfile:
        """Raises `ValueError` if `prepare` would refuse the model under these settings."""
        if (asked := (settings.size // settings.ring_size, settings.activation_checkpointing)) not in self._accepted:
            check_model(self._model, settings.model_copy(update={"allow_unverified_model": True}))
            self._accepted.add(asked)
        if (backend := settings.attention_backend) not in self._profiles:
            self._profiles[backend] = measure(self._model, self._model.forward, self._capability, backend, False)
        return self._profiles[backend]


class Estimator:
    """Predicts one model's steps on one cluster, under any DeepSpeed config.

    With `image_patches`, the rows are full of images of that size.
    """

    def __init__(
        self, model: PreTrainedConfig, cluster: Cluster, lora: Lora | None = None, image_patches: int | None = None
    ) -> None:
        self.cluster, self.model_config, self.image_patches = cluster, model, image_patches

        @functools.cache
        def meta_model(dtype: torch.dtype) -> _MetaModel:
            return _MetaModel(build_on_meta(model, dtype, lora), cluster.capability)

        self.meta_model = meta_model
        self._steps: dict[tuple[str, int, int], Step] = {}

    def with_gpus(self, gpus: int) -> "Estimator":
        """Returns one for another number of the same GPUs, without measuring the model again."""
        other = copy.copy(self)
        other.cluster = replace(self.cluster, gpus=gpus)
        return other

    def step(self, config: Mapping[str, Any], length: int) -> "Step":
        key = json.dumps(config, sort_keys=True), length, self.cluster.gpus
        if key not in self._steps:
            self._steps[key] = Step(self, config, length)
        return self._steps[key]


class Step:
    """One rank's optimizer step, whose micro-batches are rows of one document of `length` tokens each."""

    def __init__(self, estimator: Estimator, config: Mapping[str, Any], length: int) -> None:
        self._cluster = cluster = estimator.cluster
        self.settings = settings = read_settings(config)
        model, rows = estimator.meta_model(compute_dtype(config)), config.get("train_micro_batch_size_per_gpu")
        rows = rows if isinstance(rows, int) else 1
        self.mixers, self._card = model.mixers, cluster.card or card_like(cluster.capability)
        self._micro_batches = accumulation_steps(config, cluster.gpus // settings.size)
        self._states = ZeroStates(model.weights, config, cluster.gpus, settings.size)
        self.tokens = self._micro_batches * rows * length * (cluster.gpus // settings.size)  # of all replicas

        self._tower, may_rebuild = TowerNeed(), True
        if estimator.image_patches:
            if model.tower is None:
                raise ValueError("This model has no vision tower. Leave out --image-patches.")
            self._tower = model.tower.need(0, estimator.image_patches, rows * length // settings.size)
            may_rebuild = not model.tower.adds_between_layers
        workload = Workload(rows * length, rows=rows)
        costs = PassCosts(model.profile(settings), settings, workload, self._card, cluster.ranks_on_node)
        self._search = PlanSearch(settings, costs, Constraints(may_rebuild))
        # ZeRO's own part of the report already has the gradients at their largest.
        reduction = self._states.reduction(on_cpu=not cluster.capability)
        self._no_gradients = GradientMemory(0, (0,) * len(costs.layers), 0, reduction)
        self._limits = self._memory_limits()

    @functools.cached_property
    def fits(self) -> bool:
        """It is found without the search for the fastest plan."""
        plan = self._search.any_that_fits(self._limits)
        return plan is not None and max(self._cluster.fullness(self._memory_under(plan)).values()) <= 1

    @functools.cached_property
    def plan(self) -> Plan:
        """The fastest that fits, or else the leanest."""
        return self._search.fastest(self._limits) or self._search.leanest(self._limits)

    @property
    def memory(self) -> Memory:
        return self._memory_under(self.plan)

    @property
    def counts(self) -> Counts:
        """The work of one micro-batch."""
        return self._search.costs.counts(self.plan)

    @property
    def seconds(self) -> dict[str, float]:
        """The step's time, by part."""
        return self._seconds_under(self.plan)

    @property
    def least_seconds(self) -> float:
        """The step's time if memory were ample. No plan is faster."""
        return sum(self._seconds_under(self._search.ample_plan).values())

    def _seconds_under(self, plan: Plan) -> dict[str, float]:
        card, per_node = self._card, self._cluster.gpus_per_node
        zero = self._states.transfer_seconds(card, per_node)
        parts = card.step_seconds(self._search.costs.counts(plan), per_node, zero)
        seconds = {name: self._micro_batches * part for name, part in parts.items()}
        return seconds | {"optimizer": self._states.update_seconds(card, per_node)}

    def _fixed_memory(self) -> Memory:
        memory = self._states.memory()
        memory["device"]["reserve"] = RESERVE if self._cluster.capability else 0
        return memory

    def _memory_under(self, plan: Plan) -> Memory:
        memory, use = self._fixed_memory(), self._search.costs.memory(plan, self._no_gradients)
        device, peak = memory["device"], use.peak
        device |= {"checkpoints": use.checkpoints, "activations": use.peak - use.checkpoints}
        if self._tower.features:
            device["images"] = self._tower.features + max(self._tower.least - use.peak, 0)
            peak += device["images"]
        device["update, beyond activations"] = max(self._states.update_bytes() - peak, 0)
        for place, size in (("host", use.host), ("disk", use.disk)):
            if size:
                memory[place]["checkpoints"] = size
        return memory

    def _memory_limits(self) -> MemoryLimits:
        cluster, settings, taken = self._cluster, self.settings, self._fixed_memory()
        free = {place: max(share - sum(taken[place].values()), 0) for place, share in cluster.shares.items()}
        limits = MemoryLimits(
            device=free["device"] - self._tower.features,
            gradients=self._no_gradients,
            host=free["host"] * SPILL_SHARE if cluster.capability else 0,
            disk=free["disk"] * SPILL_SHARE if settings.activation_offload.nvme_path else 0,
        )
        if isinstance(settings.activation_memory, str):
            return limits
        gradients = self._states.growth(self._micro_batches, False, not cluster.capability)
        budget = settings.activation_memory * SIZE_SHARE - self._tower.features
        return replace(limits, device=min(budget, limits.device + gradients.at_head), gradients=gradients)
