"""A step's memory and time on a cluster, under the plan that a job there would take."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedConfig

from deepspeed_alst.activations.ladder import Ladder
from deepspeed_alst.activations.meter import Room
from deepspeed_alst.activations.plan import Plan, TowerNeed
from deepspeed_alst.config import OffloadSettings, Settings, accumulation_steps, compute_dtype, read_settings
from deepspeed_alst.kernels.base import Capability
from deepspeed_alst.models.lora import Lora
from deepspeed_alst.models.mixers import mixer_mode
from deepspeed_alst.models.tower import Tower
from deepspeed_alst.planner.cards import CARDS, GIB, Card, card_like
from deepspeed_alst.planner.costs import DryRuns, PassCosts
from deepspeed_alst.planner.dry_run import DryModel
from deepspeed_alst.planner.ledger import Counts
from deepspeed_alst.planner.zero_states import Memory, ZeroStates

RESERVE = 4 * GIB  # the CUDA context, NCCL's buffers and fragmentation
SHARES = (0.9, 0.95, 1.0)  # of the free device memory. "auto" takes the first in which a plan fits.
SIZE_SHARE = 0.96  # of a size that is given, as a prediction can be 3% low
SPILL_SHARE = 0.95  # of the free host memory and disk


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
    def room(self) -> dict[str, float]:
        """A rank's."""
        sharing = min(self.gpus, self.gpus_per_node)
        return {"device": self.gpu_memory, "host": self.host_memory / sharing, "disk": self.disk / sharing}

    def fullness(self, need: Memory) -> dict[str, float]:
        """The share of each kind of memory that a rank's `need` takes."""
        return {place: sum(parts.values()) / max(self.room[place], 1) for place, parts in need.items()}


class Estimator:
    """For one model on one cluster, under any DeepSpeed config. A micro-batch is rows of one document each.

    With `image_patches`, the rows are full of images of that size.
    """

    def __init__(
        self, model: PreTrainedConfig, cluster: Cluster, lora: Lora | None = None, image_patches: int | None = None
    ) -> None:
        self.cluster, self.model_config, self._image_patches = cluster, model, image_patches
        self._model = functools.cache(lambda dtype: DryModel(model, dtype, lora))
        self._runs = functools.cache(
            lambda settings, dtype, rows: DryRuns(self._model(dtype), settings, cluster.capability, rows)
        )
        self._costs = functools.lru_cache(64)(self._pass_costs)
        self._chosen = functools.lru_cache(64)(self._choose)

    def mixers(self, config: Mapping[str, Any]) -> str | None:
        """How they run, if the model has any."""
        return mixer_mode(self._model(compute_dtype(config)).mixers)

    def fits(self, config: Mapping[str, Any], length: int) -> bool:
        """Without the search for the fastest plan."""
        plan = self._ladder(config, length).leanest(self._room(config, length)) if length else None
        return bool(plan or not length) and max(self.cluster.fullness(self._memory(config, length, plan)).values()) <= 1

    def plan(self, config: Mapping[str, Any], length: int) -> Plan:
        """The fastest that fits, or else the leanest."""
        section = read_settings(config).model_dump_json(exclude_unset=True)  # Equal settings may differ in their pins.
        return self._chosen(section, self._key(config), length, self._room(config, length))

    def memory(self, config: Mapping[str, Any], length: int) -> Memory:
        """Of one rank."""
        return self._memory(config, length, self.plan(config, length) if length else None)

    def counts(self, config: Mapping[str, Any], length: int) -> Counts:
        """Of one rank's micro-batch."""
        plan = self.plan(config, length)
        need = self._ladder(config, length).meter.need(plan, Room(0))
        return replace(self._costs(self._key(config), length).counts(plan), offloaded=need.host + need.disk)

    def seconds(self, config: Mapping[str, Any], length: int, card: Card) -> dict[str, float]:
        """Of an optimizer step, by part."""
        states, per_node = self._states(config), self.cluster.gpus_per_node
        parts = card.step_seconds(self.counts(config, length), per_node, states.transfer_seconds(card, per_node))
        batches = accumulation_steps(config, self.cluster.gpus // read_settings(config).size)
        return {name: batches * part for name, part in parts.items()} | {
            "optimizer": states.update_seconds(card, per_node)
        }

    def _memory(self, config: Mapping[str, Any], length: int, plan: Plan | None) -> Memory:
        memory = self._states(config).memory()
        if plan:
            need = self._ladder(config, length).meter.need(plan, Room(0))
            memory["device"] |= {"checkpoints": need.checkpoints, "activations": need.peak - need.checkpoints}
            if (tower := self._tower_need(config, length)).features:
                memory["device"]["images"] = tower.features + max(tower.least - need.peak, 0)
            for place, size in (("host", need.host), ("disk", need.disk)):
                memory[place] |= {"checkpoints": size} if size else {}
        memory["device"]["reserve"] = RESERVE if self.cluster.capability else 0
        return memory

    def _tower_need(self, config: Mapping[str, Any], length: int) -> TowerNeed:
        if not self._image_patches:
            return TowerNeed()
        settings, dtype, rows = self._key(config)
        if not (tower := Tower.of(self._model(dtype).model)):
            raise ValueError("This model has no vision tower. Leave out --image-patches.")
        return tower.need(0, self._image_patches, rows * length // settings.size)

    def _room(self, config: Mapping[str, Any], length: int) -> Room:
        settings, taken = read_settings(config), self._memory(config, 0, None)
        features = taken["device"]["images"] = self._tower_need(config, length).features
        free = {place: max(size - sum(taken[place].values()), 0) for place, size in self.cluster.room.items()}
        host, disk = bool(self.cluster.capability), bool(settings.activation_offload.nvme_path)
        room = Room(
            free["device"], free["host"] * SPILL_SHARE if host else 0, free["disk"] * SPILL_SHARE if disk else 0
        )
        if isinstance(settings.activation_memory, str):
            return room
        batches = accumulation_steps(config, self.cluster.gpus // settings.size)
        gradients = self._states(config).growth(batches, False, not self.cluster.capability)
        device = min(settings.activation_memory * SIZE_SHARE - features, room.device + min(gradients))
        return replace(room, device=device, gradients=gradients)

    def _choose(self, section: str, key: Any, length: int, room: Room) -> Plan:
        settings = Settings.model_validate_json(section)
        ladder = self._ladder_for(settings, key, length)
        shares = SHARES if settings.activation_memory == "auto" else (1,)
        found = (ladder.choose(replace(room, device=room.device * share)) for share in shares)
        return next(filter(None, found), None) or ladder.least(room)

    def _ladder(self, config: Mapping[str, Any], length: int) -> Ladder:
        return self._ladder_for(read_settings(config), self._key(config), length)

    def _ladder_for(self, settings: Settings, key: Any, length: int) -> Ladder:
        tower = Tower.of(self._model(key[1]).model) if self._image_patches else None
        may_rebuild = not (tower and tower.adds_between_layers)
        return Ladder(settings, len(self._model(key[1]).parts.layers), self._costs(key, length), may_rebuild)

    def _pass_costs(self, key: Any, length: int) -> PassCosts:
        card = self.cluster.card or card_like(self.cluster.capability)
        return PassCosts(self._runs(*key), length, card, self.cluster.gpus_per_node)

    def _key(self, config: Mapping[str, Any]) -> tuple[Settings, torch.dtype, int]:
        """Without what only a plan decides, so that such configs share dry runs."""
        rows = config.get("train_micro_batch_size_per_gpu")
        unset = {"activation_offload": OffloadSettings(), "keep_attention_output": True, "activation_memory": "auto"}
        settings = Settings.model_validate(dict(read_settings(config)) | unset)
        return settings, compute_dtype(config), rows if isinstance(rows, int) else 1

    def _states(self, config: Mapping[str, Any]) -> ZeroStates:
        return ZeroStates(self._model(compute_dtype(config)).module, config, self.cluster.gpus)
