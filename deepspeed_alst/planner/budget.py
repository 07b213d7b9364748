"""`activation_memory`: a plan for each pass, the same on every rank."""

import functools
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.activations.plan import Plan
from deepspeed_alst.config import PINS, SECTION, Settings
from deepspeed_alst.loss.logprobs import Logprobs
from deepspeed_alst.models.forward.prepared import prepared_of
from deepspeed_alst.models.inputs import ShardedInputs
from deepspeed_alst.models.queries import TokenQuery
from deepspeed_alst.models.structure.parts import HeadKind, find_parts, language_model
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.parallel.mpu import Mpu
from deepspeed_alst.planner.costs import MemoryUse, Workload
from deepspeed_alst.planner.free_memory import free_on_card, free_on_disk, free_on_host
from deepspeed_alst.planner.live_model import LiveModel
from deepspeed_alst.planner.measure import MeasureError
from deepspeed_alst.planner.passes import EarlierPass, least_bytes, plan_beside
from deepspeed_alst.planner.profile import HeadWork
from deepspeed_alst.planner.request import Demand, Request, Supply
from deepspeed_alst.planner.search import (
    FREE_SHARES,
    SIZE_SHARE,
    SPILL_SHARE,
    Constraints,
    MemoryLimits,
    PlanSearch,
    ample_plan,
)
from deepspeed_alst.planner.waiting import Pass, WaitingPasses
from deepspeed_alst.planner.zero_states import ZeroStates
from deepspeed_alst.upstream.deepspeed import engine_of, has_zero_hooks, whole_shape

_HOST_SHARE = 0.75  # of what is free there, as a CPU's allocator holds on to much that is freed
_TOWER_SHARE = 0.125  # of the room: the most that keeping its graph may take from the decoder
_SIGNIFICANT_BITS = 6  # to which lengths and sizes are rounded, so that like batches share a search
logger = logging.getLogger("deepspeed_alst")


class Budget:
    """Plans the passes of `root`, the module that was given to `prepare`."""

    def __init__(self, root: nn.Module, mpu: Mpu) -> None:
        self._root, self._model, self._mpu = root, language_model(root), mpu
        self._live, self._waiting = LiveModel(self._model, mpu.settings), WaitingPasses()
        self._pinned_host = 0.0  # which torch keeps for the next pass
        self._logged: Plan | None = None
        self._plan = Plan.configured(mpu.settings, len(find_parts(self._model).layers))
        self._planned: Pass | None = None

    def without_backward(self) -> Plan:
        """Nothing is kept, so only the tiles matter: those of the last plan."""
        # The Trainer changes `tiled_loss` for a prediction step.
        plan = Plan.configured(self._mpu.settings, len(self._plan.layers))
        return replace(plan, tiling=self._plan.tiling._replace(layer=plan.tiling.layer, loss=plan.tiling.loss))

    def request(self, inputs: ShardedInputs | None, draws_random: bool = False) -> Sequence[int]:
        """Returns this rank's numbers for `plan`, or without `inputs` as many zeros."""
        if inputs is None:
            return Request().as_ints()
        self._live.refresh(inputs.findings)
        waiting, (head_work, extra_bytes) = self._waiting.current(), _head_needs(inputs)
        demand = Demand(
            tokens=inputs.layout.length,
            head_work=head_work,
            extra_bytes=extra_bytes,
            adds_between_layers=bool(inputs.media and inputs.tower and inputs.tower.adds_between_layers),
            draws_random=draws_random,
            waiting_tokens=sum(each.workload.tokens for each in waiting),
            waiting_bytes=int(sum(each.held + each.held_for_images for each in waiting)),
        )
        return Request(demand, self._supply(inputs.device, demand), inputs.tower_need()).as_ints()

    def plan(self, requests: Sequence[Sequence[int]], forward: Callable[..., Any], group: Group) -> Plan:
        """Takes the `request` of each rank of `group`, which all call this. Raises `ValueError` if no plan fits."""
        (demand, supply, tower), settings = Request.worst_of(requests), self._mpu.settings
        self._live.agree(forward, supply, group, prepared_of(self._model).state.gathers_mixers)
        waiting, device = self._waiting.current(), self._device_budget(supply)
        if demand.waiting_tokens != supply.waiting_tokens:  # Some ranks have freed a pass that others still hold.
            self._waiting.forget()
            waiting, device = [], device - demand.waiting_bytes
        device -= sum(each.held_for_images for each in waiting)
        gradients = self._states().growth(self._mpu.accumulation_steps, bool(waiting), not supply.capability)

        # Under ZeRO-3 a rerun gathers weights, so replicas that did not compare their batches must have none.
        all_agree = group.size == self._mpu.world.size or not has_zero_hooks(self._model)
        constraints = Constraints(all_agree and not demand.adds_between_layers)
        workload = Workload(demand.tokens, HeadWork(demand.head_work), demand.extra_bytes)
        new, tower_plan = Pass(workload, constraints, bool(demand.draws_random), self._plan), self._plan.tower
        if tower.features:
            if "activation_checkpointing" in settings.model_fields_set:
                keeps_graph = not settings.activation_checkpointing
            else:
                keeps_graph = tower.graph <= device * _TOWER_SHARE
            new.held_for_images = tower.features + (tower.graph if keeps_graph else 0)
            # The tower's backward comes last.
            taken = new.held_for_images + gradients.at_end + sum(each.held for each in waiting)
            if taken + tower.least > device:
                refusal = _refusal(settings, new, waiting, taken + tower.least, device)
                raise ValueError(f"{refusal} The vision tower needs that, so smaller images would help too.")
            tower_plan = tower.plan((device - taken) * FREE_SHARES[0], keeps_graph)

        limits = MemoryLimits(device - new.held_for_images, gradients, supply.host, supply.disk)
        plan, use = self._plan_decoder(new, waiting, limits)
        self._plan = new.plan = replace(plan, tower=tower_plan)
        self._planned, new.held = new, use.held
        self._log(plan, use)
        return self._plan

    def track(self, results: Sequence[Tensor], replan: Callable[[Plan], None]) -> None:
        """Notes that the pass which was planned last has run."""
        if self._planned is not None:
            self._planned.replan = replan
            self._waiting.add(self._planned, results)
        self._planned = None

    def _plan_decoder(self, new: Pass, waiting: list[Pass], limits: MemoryLimits) -> tuple[Plan, MemoryUse]:
        settings, layers = self._mpu.settings, len(self._plan.layers)
        ample, configured = ample_plan(settings, layers), Plan.configured(settings, layers)
        fixes_masks = new.draws_random and not prepared_of(self._model).state.masks_follow_plan
        bound = sum(self._live.generous_bound(each.workload) for each in (*waiting, new))
        fits_anyway = bound + limits.gradients.at_end + limits.gradients.reduction <= limits.device * FREE_SHARES[0]
        if fits_anyway and (ample == configured or not fixes_masks):
            return ample, MemoryUse()
        try:
            if fixes_masks:  # Dropout masks follow the tiles, so these must not follow the free memory.
                new.constraints = new.constraints._replace(tiling=configured.tiling)
                if found := self._search(new, waiting, limits):
                    return found
                new.constraints = new.constraints._replace(tiling=None)
            if found := self._search(new, waiting, limits):
                if fixes_masks:
                    warnings.warn(
                        "Only smaller tiles fit, so the dropout masks of this batch depend on the free memory. To "
                        f"repeat a run bit for bit, pin {SECTION}.tiled_mlp, tiled_loss and attention_head_chunks.",
                        stacklevel=1,
                    )
                return found
        except MeasureError as error:
            if settings.activation_memory != "auto" and not fits_anyway:
                raise ValueError(f"{error}. Remove {SECTION}.activation_memory, and set its other keys.") from error
            warnings.warn(f"{error}, so each layer is checkpointed.", stacklevel=1)
            return configured, MemoryUse()
        needed = least_bytes([self._search_for(each, each is not new, exact=True) for each in (*waiting, new)], limits)
        raise ValueError(_refusal(settings, new, waiting, needed, limits.device))

    def _search(self, new: Pass, waiting: list[Pass], limits: MemoryLimits) -> tuple[Plan, MemoryUse] | None:
        """Also has the waiting passes make room. Exact sizes are tried only if the rounded ones do not fit."""
        down = functools.partial(_rounded, direction=math.floor)
        rounded = replace(limits, host=down(limits.host), disk=down(limits.disk))
        if self._mpu.settings.activation_memory == "auto":
            rounded = replace(rounded, device=down(limits.device))
        for exact, tried in ((False, rounded), (True, limits)):
            search = self._search_for(new, False, exact)
            earlier = [EarlierPass(self._search_for(each, True, exact), each.plan) for each in waiting]
            plans = plan_beside(earlier, search, tried) if earlier else [search.fastest(tried)]
            if not plans or not (chosen := plans[-1]):
                continue
            uses = [search.use(chosen, tried)]
            for each, (its_search, present), plan in zip(waiting, earlier, plans, strict=False):
                assert plan and each.replan
                if plan != present:
                    each.replan(plan)
                uses.append(its_search.use(plan, tried))
                each.plan, each.held = plan, uses[-1].held
            self._pinned_host = max(self._pinned_host, sum(use.host for use in uses))
            return chosen, uses[0]
        return None

    def _search_for(self, each: Pass, has_run: bool, exact: bool) -> PlanSearch:
        workload, constraints = each.workload, each.constraints
        if not exact:
            up = functools.partial(_rounded, direction=math.ceil)
            workload = replace(workload, tokens=up(workload.tokens), extra_bytes=up(workload.extra_bytes))
        if has_run and each.draws_random:  # Its masks are drawn, and a rerun must draw the same.
            constraints = constraints._replace(tiling=each.plan.tiling)
        if has_run and workload.head_work is not HeadWork.LOSS:
            constraints = constraints._replace(loss_shrink=each.plan.tiling.shrink[1])
        return self._live.search(workload, constraints)

    def _device_budget(self, supply: Supply) -> float:
        """Returns the bytes for this pass and the waiting ones together."""
        size = self._mpu.settings.activation_memory
        return supply.device if size == "auto" else int(size) * SIZE_SHARE

    def _supply(self, device: torch.device, demand: Demand) -> Supply:
        offload, sharing = self._mpu.settings.activation_offload, self._mpu.ranks_on_node
        coming = {"device": 0.0, "host": 0.0, "disk": 0.0}
        engine = engine_of(self._root)
        if engine and not getattr(engine.basic_optimizer, "state", True):
            place, size = self._states().moments()
            coming[place] = size
        host = disk = 0.0
        if device.type == "cpu":  # Host memory is the device's.
            free, capability = free_on_host() / sharing * _HOST_SHARE - coming["host"], 0
        else:
            major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 1)
            free, capability = free_on_card(device), 10 * major + minor
            if offload.device == "auto":
                host = free_on_host() / sharing + self._pinned_host - coming["host"]
        if offload.device == "auto":
            disk = free_on_disk(offload.nvme_path) / sharing
        return Supply(
            device=int(free - coming["device"] + demand.waiting_bytes),
            host=int(max(host, 0) * SPILL_SHARE),
            disk=int(disk * SPILL_SHARE),
            capability=capability,
            ranks_on_node=sharing,
            waiting_tokens=demand.waiting_tokens,
        )

    def _states(self) -> ZeroStates:
        engine = engine_of(self._root)
        config = engine.config if engine else {"bf16": {"enabled": self._live.itemsize == 2}}
        return ZeroStates(self._live.weights, config, self._mpu.world.size, self._mpu.settings.size)

    def _log(self, plan: Plan, use: MemoryUse) -> None:
        if plan != self._logged and self._mpu.world.rank == 0:
            text = str(plan) if self._mpu.settings.activation_checkpointing else "no checkpoints"
            peak = f" The predicted peak is {_in_words(use.peak)}." if use.peak else ""
            logger.info("Activations: %s.%s", text, peak)
        self._logged = plan


def _head_needs(inputs: ShardedInputs) -> tuple[HeadWork, int]:
    """Returns what the head computes, and the bytes that it takes beyond what was measured."""
    parts, query = inputs.findings.parts, inputs.query
    if isinstance(query, TokenQuery):
        work = HeadWork.LOGPROBS if isinstance(query.function, Logprobs) else HeadWork.ANY_FUNCTION
        return work, query.teacher.hidden.nbytes if query.teacher else 0
    if parts.head_kind is HeadKind.LANGUAGE and not inputs.has_labels:
        slots = inputs.layout.real if inputs.kept_slots is None else inputs.kept_slots
        weight = next(parts.head.parameters())
        return HeadWork.LOGPROBS, 3 * slots.numel() * max(whole_shape(weight)) * weight.itemsize
    if parts.head_kind is HeadKind.NONE:  # Every rank gets the whole batch's hidden states, and their gradient.
        weight = next(parts.decoder.parameters())
        return HeadWork.LOSS, 3 * inputs.layout.real.numel() * whole_shape(weight)[-1] * weight.itemsize
    return HeadWork.LOSS, 0


def _rounded(value: float, direction: Callable[[float], int]) -> int:
    step = 1 << max(int(value).bit_length() - _SIGNIFICANT_BITS, 0)
    return direction(value / step) * step


def _in_words(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def _refusal(settings: Settings, new: Pass, waiting: Sequence[Pass], needed: float, available: float) -> str:
    cures, limit = [], "what is free"
    if settings.activation_memory != "auto":
        needed, available, limit = (
            needed / SIZE_SHARE + 1,
            round(available / SIZE_SHARE),
            f"{SECTION}.activation_memory",
        )
        cures.append("raise activation_memory")
    if pinned := [key for key in PINS if key in settings.model_fields_set]:
        cures.append(f"remove {' and '.join(pinned)}")
    if not settings.activation_offload.nvme_path:
        cures.append('set activation_offload to {"device": "auto", "nvme_path": "/a/local/disk"}')
    if new.workload.extra_bytes and new.workload.head_work is HeadWork.LOGPROBS:
        cures.append("pass labels, so that no whole logits are made")
    cures.append("raise size, or train on shorter batches")
    earlier = f", with the {len(waiting)} earlier passes that wait for backward," if waiting else ""
    return (
        f"A batch of {new.workload.tokens:,} tokens{earlier} needs at least {math.ceil(needed):,} bytes "
        f"({_in_words(needed)}) on each rank, but {limit} leaves {max(int(available), 0):,}. "
        f"In {SECTION}, {', '.join(cures)}."
    )
