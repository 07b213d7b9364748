"""Predicts an optimizer step's memory and time on a cluster, under the plan that a job there would take."""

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

from deepspeed_alst.activations.plan import Plan, TowerMemory
from deepspeed_alst.config import Settings, accumulation_steps, compute_dtype, read_settings
from deepspeed_alst.kernels.base import Capability
from deepspeed_alst.models.intercept.mixers import mixer_mode, sharded_mixers
from deepspeed_alst.models.loading.lora import Lora
from deepspeed_alst.models.structure.families import check_model
from deepspeed_alst.models.structure.parts import find_parts, language_model
from deepspeed_alst.models.vision.tower import Tower
from deepspeed_alst.planner.costs.cards import CARDS, GIB, Card, card_like
from deepspeed_alst.planner.costs.pass_costs import PassCosts, Workload
from deepspeed_alst.planner.costs.prompt_costs import Sampling, generation_memory
from deepspeed_alst.planner.costs.zero_states import GradientMemory, MemoryByPlace, WeightCounts, ZeroStates
from deepspeed_alst.planner.measuring.ledger import Counts
from deepspeed_alst.planner.measuring.measure import measure
from deepspeed_alst.planner.measuring.meta_model import build_on_meta
from deepspeed_alst.planner.measuring.profile import ModelProfile
from deepspeed_alst.planner.search.limits import Constraints, MemoryLimits
from deepspeed_alst.planner.search.plan_search import OFFLOAD_SHARE, SIZE_SHARE, PlanSearch

_RESERVE = 4 * GIB  # This much of each GPU is left for the CUDA context, NCCL's buffers and fragmentation.


@dataclass(frozen=True)
class Cluster:
    """A `Cluster` describes the machines of a job. Sizes are in bytes."""

    gpus: int
    gpu_memory: float
    gpus_per_node: int = 8
    host_memory: float = math.inf  # of one node
    disk: float = math.inf  # of one node
    card: Card | None = None  # Without it, no times are reported.
    capability: Capability = CARDS["H100"].capability  # It picks the kernels, and is None for CPU ranks.

    @property
    def ranks_on_node(self) -> int:
        return min(self.gpus, self.gpus_per_node)

    @property
    def shares(self) -> dict[str, float]:
        """Returns the bytes that one rank has of each kind of memory."""
        ranks = self.ranks_on_node
        return {"device": self.gpu_memory, "host": self.host_memory / ranks, "disk": self.disk / ranks}

    def fullness(self, memory: MemoryByPlace) -> dict[str, float]:
        """Returns, for each kind of memory, the fraction of one rank's share that `memory` fills."""
        shares = self.shares
        return {place: sum(parts.values()) / max(shares[place], 1) for place, parts in memory.items()}


class _MetaModel:
    """A `_MetaModel` is a model without weights, which is measured once for each attention back end."""

    def __init__(self, module: nn.Module, capability: Capability) -> None:
        self._model = language_model(module)
        self._capability = capability
        self.weights = WeightCounts.of(module)
        self.tower = Tower.of(self._model)
        self.mixers = mixer_mode(sharded_mixers(find_parts(self._model).layers, gathers_all=False))
        self._profiles: dict[str, ModelProfile] = {}  # by back end
        self._checked: set[tuple[int, bool]] = set()

    def profile(self, settings: Settings) -> ModelProfile:
        """Returns the model's profile. Raises `ValueError` if `prepare` would refuse the model under `settings`."""
        # Whether a model is refused depends only on the number of Ulysses ranks, and on checkpointing.
        check_key = settings.size // settings.ring_size, settings.activation_checkpointing
        if check_key not in self._checked:
            check_model(self._model, settings.model_copy(update={"allow_unverified_model": True}))
            self._checked.add(check_key)
        backend = settings.attention_backend
        if backend not in self._profiles:
            model = self._model
            self._profiles[backend] = measure(model, model.forward, self._capability, backend, gathers_mixers=False)
        return self._profiles[backend]


class Estimator:
    """An `Estimator` predicts one model's steps on one cluster, under any DeepSpeed config.

    With `image_patches`, the rows are full of images of that many patches. `sampling` is what `generate` is asked for.
    """

    def __init__(
        self,
        model: PreTrainedConfig,
        cluster: Cluster,
        lora: Lora | None = None,
        image_patches: int | None = None,
        sampling: Sampling = Sampling(),  # noqa: B008
    ) -> None:
        self.model_config = model
        self.cluster = cluster
        self.image_patches = image_patches
        self.sampling = sampling
        self._lora = lora
        self._meta_models: dict[torch.dtype, _MetaModel] = {}
        self._steps: dict[tuple[str, int, int], StepEstimate] = {}

    def meta_model(self, dtype: torch.dtype) -> _MetaModel:
        if dtype not in self._meta_models:
            module = build_on_meta(self.model_config, dtype, self._lora)
            self._meta_models[dtype] = _MetaModel(module, self.cluster.capability)
        return self._meta_models[dtype]

    def with_gpus(self, gpus: int) -> "Estimator":
        """Returns an estimator for another number of the same GPUs. It shares this one's measurements."""
        other = copy.copy(self)
        other.cluster = replace(self.cluster, gpus=gpus)
        return other

    def step(self, config: Mapping[str, Any], length: int) -> "StepEstimate":
        """Returns the estimate for rows of `length` tokens. Raises `ValueError` if the model refuses `config`."""
        key = json.dumps(config, sort_keys=True), length, self.cluster.gpus
        if key not in self._steps:
            self._steps[key] = StepEstimate(self, config, length)
        return self._steps[key]

    def generation(self, config: Mapping[str, Any], length: int, gathers_weights: bool) -> dict[str, float]:
        """Returns a rank's device memory, by part, while a job that trains samples from a prompt of `length` tokens.

        It `gathers_weights` if all weights are gathered from ZeRO-3 for that time, as TRL does by default.
        """
        settings, dtype, on_cpu = read_settings(config), compute_dtype(config), not self.cluster.capability
        model = self.meta_model(dtype)
        zero = ZeroStates(model.weights, config, self.cluster.gpus, settings.size)
        memory = zero.memory()["device"]
        memory["ZeRO buffers"] += zero.flat_buffer()
        memory["reserve"] = 0 if on_cpu else _RESERVE
        if gathers_weights:
            memory["gathered weights"] = model.weights.total * dtype.itemsize
        return memory | generation_memory(model.profile(settings), settings, length, self.sampling, on_cpu)


class StepEstimate:
    """A `StepEstimate` describes one rank's optimizer step, in which each row is one document of `length` tokens.

    `tokens` is the number of tokens that all replicas train in the step.
    """

    def __init__(self, estimator: Estimator, config: Mapping[str, Any], length: int) -> None:
        cluster = estimator.cluster
        settings = read_settings(config)
        model = estimator.meta_model(compute_dtype(config))
        replicas = cluster.gpus // settings.size
        rows = config.get("train_micro_batch_size_per_gpu")
        if not isinstance(rows, int):  # The key is missing, or "auto".
            rows = 1

        self.settings = settings
        self.mixers = model.mixers
        self._cluster = cluster
        self._card = cluster.card or card_like(cluster.capability)
        self._micro_batches = accumulation_steps(config, replicas)
        self._zero = ZeroStates(model.weights, config, cluster.gpus, settings.size)
        self.tokens = self._micro_batches * rows * length * replicas

        self._tower = TowerMemory()
        constraints = Constraints()
        if estimator.image_patches:
            if model.tower is None:
                raise ValueError("This model has no vision tower. Leave out --image-patches.")
            self._tower = model.tower.estimate_memory(0, estimator.image_patches, rows * length // settings.size)
            constraints = Constraints(may_rebuild=not model.tower.adds_between_layers)
        workload = Workload(rows * length, documents=rows)
        costs = PassCosts(model.profile(settings), settings, workload, self._card, cluster.ranks_on_node)
        self._search = PlanSearch(settings, costs, constraints)
        # ZeRO's own part of the report has the gradients at their largest, so only short-lived copies are added.
        self._short_lived = GradientMemory(
            at_head=self._zero.flat_buffer(),
            at_layer=(0,) * len(costs.layers),
            at_end=0,
            reduction=self._zero.reduction(on_cpu=not cluster.capability),
            flat_buffer=self._zero.flat_buffer(),
        )
        self._limits = self._memory_limits()

    @functools.cached_property
    def fits(self) -> bool:
        """Tells whether any plan fits. This is quicker than the search for the fastest plan."""
        plan = self._search.any_that_fits(self._limits)
        return plan is not None and max(self._cluster.fullness(self._memory_under(plan)).values()) <= 1

    @functools.cached_property
    def plan(self) -> Plan:
        """Returns the fastest plan that fits, or else the leanest."""
        return self._search.fastest(self._limits) or self._search.leanest(self._limits)

    @property
    def memory(self) -> MemoryByPlace:
        return self._memory_under(self.plan)

    @property
    def counts(self) -> Counts:
        """Returns the work of one micro-batch."""
        return self._search.costs.counts(self.plan)

    @property
    def seconds(self) -> dict[str, float]:
        """Returns the step's time, by part."""
        return self._seconds_under(self.plan)

    @property
    def least_seconds(self) -> float:
        """Returns the step's time if memory were ample. No plan is faster."""
        return sum(self._seconds_under(self._search.ample_plan).values())

    def _seconds_under(self, plan: Plan) -> dict[str, float]:
        card, gpus_per_node = self._card, self._cluster.gpus_per_node
        zero_seconds = self._zero.transfer_seconds(card, gpus_per_node)
        micro_batch = card.step_seconds(self._search.costs.counts(plan), gpus_per_node, zero_seconds)
        seconds = {name: self._micro_batches * part for name, part in micro_batch.items()}
        return seconds | {"optimizer": self._zero.update_seconds(card, gpus_per_node)}

    def _fixed_memory(self) -> MemoryByPlace:
        """Returns the memory that no plan changes."""
        memory = self._zero.memory()
        memory["device"]["reserve"] = _RESERVE if self._cluster.capability else 0
        return memory

    def _memory_under(self, plan: Plan) -> MemoryByPlace:
        memory = self._fixed_memory()
        use = self._search.costs.memory(plan, self._short_lived)
        device = memory["device"]
        device["checkpoints"] = use.checkpoints
        device["activations"] = use.peak - use.checkpoints
        peak = use.peak
        if self._tower.features:  # The vision encoder runs while the decoder holds nothing.
            device["images"] = self._tower.features + max(self._tower.least_bytes - use.peak, 0)
            peak += device["images"]
        device["update, beyond activations"] = max(self._zero.update_bytes() - peak, 0)
        if use.host:
            memory["host"]["checkpoints"] = use.host
        if use.disk:
            memory["disk"]["checkpoints"] = use.disk
        return memory

    def _memory_limits(self) -> MemoryLimits:
        """Returns what the fixed memory leaves for a plan, within `activation_memory` if that is a size."""
        cluster, settings = self._cluster, self.settings
        fixed = self._fixed_memory()
        free = {place: max(share - sum(fixed[place].values()), 0) for place, share in cluster.shares.items()}
        limits = MemoryLimits(
            device=free["device"] - self._tower.features,
            gradients=self._short_lived,
            host=free["host"] * OFFLOAD_SHARE if cluster.capability else 0,
            disk=free["disk"] * OFFLOAD_SHARE if settings.activation_offload.nvme_path else 0,
        )
        if isinstance(settings.activation_memory, str):
            return limits
        # A size also covers what gradients and ZeRO's buffers add in a step, as it does in a running job.
        gradients = self._zero.growth(self._micro_batches, several_passes=False, on_cpu=not cluster.capability)
        budget = settings.activation_memory * SIZE_SHARE - self._tower.features
        return replace(
            limits, device=min(budget, limits.device + gradients.at_head - gradients.flat_buffer), gradients=gradients
        )
