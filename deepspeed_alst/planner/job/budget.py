"""Picks a plan for each pass of a running job, within `activation_memory` and the same on every rank."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.activations.plan import Plan, Tiling, TowerMemory, TowerPlan
from deepspeed_alst.config import SECTION
from deepspeed_alst.models.forward.prepared import prepared_of
from deepspeed_alst.models.inputs import ShardedInputs
from deepspeed_alst.models.structure.parts import find_parts, language_model
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.parallel.mpu import Mpu
from deepspeed_alst.planner.costs.pass_costs import MemoryUse, Workload
from deepspeed_alst.planner.costs.zero_states import ZeroStates
from deepspeed_alst.planner.job.batch_needs import copies_with_logits, extra_spans, head_requirements
from deepspeed_alst.planner.job.free_memory import free_on_card, free_on_disk, free_on_host
from deepspeed_alst.planner.job.live_model import LiveModel
from deepspeed_alst.planner.job.messages import refusal, size_in_words
from deepspeed_alst.planner.job.request import PassRequirements, RankResources, Request
from deepspeed_alst.planner.job.waiting import PlannedPass, WaitingPasses
from deepspeed_alst.planner.measuring.measure import MeasureError
from deepspeed_alst.planner.measuring.profile import HeadWork
from deepspeed_alst.planner.search.limits import Constraints, MemoryLimits
from deepspeed_alst.planner.search.plan_search import FREE_SHARES, OFFLOAD_SHARE, SIZE_SHARE, PlanSearch, ample_plan
from deepspeed_alst.planner.search.several_passes import EarlierPass, least_bytes, plan_beside
from deepspeed_alst.upstream.deepspeed import engine_of, has_zero_hooks

_HOST_SHARE = 0.75  # CPU ranks take this share of the free memory, as their allocator holds on to much that is freed.
_TOWER_SHARE = 0.125  # The vision encoder keeps its graph only if that takes at most this share of the budget.
_SIGNIFICANT_BITS = 6  # Lengths and sizes are rounded to this many bits, so that similar batches share a search.
logger = logging.getLogger("deepspeed_alst")


class Budget:
    """A `Budget` plans the passes of `root`, the module that was given to `prepare`.

    For each pass, every rank calls `request`, the ranks exchange the results and call `plan`, and once the forward pass
    has run they call `track`.
    """

    def __init__(self, root: nn.Module, mpu: Mpu) -> None:
        self._root = root
        self._model = language_model(root)
        self._mpu = mpu
        self._live = LiveModel(self._model, mpu.settings)
        self._waiting = WaitingPasses()
        self._pinned_host_bytes = 0.0  # Torch keeps the pinned memory of earlier passes for the next one.
        self._plan = Plan.configured(mpu.settings, len(find_parts(self._model).layers))  # the latest one
        self._logged_plan: Plan | None = None
        self._untracked: PlannedPass | None = None  # the pass that is between `plan` and `track`

    def without_backward(self) -> Plan:
        """Returns the plan of a pass that keeps nothing. Only its tiles matter, and they are the latest plan's."""
        configured = Plan.configured(self._mpu.settings, len(self._plan.layers))
        # The config is read again because the Trainer changes `tiled_loss` for a prediction step.
        tiling = self._plan.tiling._replace(layer=configured.tiling.layer, loss=configured.tiling.loss)
        return replace(configured, tiling=tiling)

    def request(self, inputs: ShardedInputs | None, draws_random: bool = False) -> Sequence[int]:
        """Returns this rank's numbers for `plan`. Without `inputs`, it returns as many zeros."""
        if inputs is None:
            return Request().as_ints()
        self._live.refresh(inputs.findings)
        waiting = self._waiting.current()
        head_work, extra_bytes = head_requirements(inputs)
        requirements = PassRequirements(
            tokens=inputs.layout.length,
            copies=copies_with_logits(inputs, self._mpu.settings),
            extra_spans=extra_spans(inputs, self._mpu.settings),
            head_work=head_work,
            extra_bytes=extra_bytes,
            adds_between_layers=bool(inputs.media and inputs.tower and inputs.tower.adds_between_layers),
            draws_random=draws_random,
            waiting_tokens=sum(earlier.workload.tokens for earlier in waiting),
            waiting_bytes=int(sum(earlier.held + earlier.held_for_images for earlier in waiting)),
        )
        return Request(requirements, self._resources(inputs.device, requirements), inputs.tower_memory()).as_ints()

    def plan(self, requests: Sequence[Sequence[int]], forward: Callable[..., Any], group: Group) -> Plan:
        """Returns the plan for the `request` of each rank of `group`. Raises `ValueError` if no plan fits.

        All those ranks call this together. `forward` is the model's own, from before `prepare`.
        """
        requirements, resources, tower = Request.worst_of(requests)
        self._live.set_shared(forward, resources, group, prepared_of(self._model).state.gathers_mixers)

        device_bytes = self._device_budget(resources)
        if requirements.waiting_tokens != resources.waiting_tokens:
            # Some ranks have freed a pass that others still hold. All count it as taken, and none replans it.
            self._waiting.forget()
            device_bytes -= requirements.waiting_bytes
        waiting = self._waiting.current()
        device_bytes -= sum(earlier.held_for_images for earlier in waiting)
        gradients = self._zero_states().growth(
            self._mpu.accumulation_steps, several_passes=bool(waiting), on_cpu=not resources.capability
        )
        limits = MemoryLimits(device=device_bytes, gradients=gradients, host=resources.host, disk=resources.disk)

        new = self._new_pass(requirements, group)
        tower_plan = self._plan.tower
        if tower.features:
            tower_plan = self._plan_tower(tower, new, waiting, limits)
            limits = replace(limits, device=limits.device - new.held_for_images)
        decoder_plan, use = self._plan_decoder(new, waiting, limits)

        new.plan = replace(decoder_plan, tower=tower_plan)
        new.held = use.held
        self._plan = new.plan
        self._untracked = new
        self._log(decoder_plan, use)
        return new.plan

    def track(self, results: Sequence[Tensor], replan: Callable[[Plan], None]) -> None:
        """Notes that the pass which was planned last has given `results`, and that `replan` changes its plan."""
        if self._untracked is not None:
            self._untracked.replan = replan
            self._waiting.add(self._untracked, results)
        self._untracked = None

    def _new_pass(self, requirements: PassRequirements, group: Group) -> PlannedPass:
        # Under ZeRO-3 a rerun gathers weights, so replicas that did not compare their batches must have no reruns.
        reruns_match = group.size == self._mpu.world.size or not has_zero_hooks(self._model)
        return PlannedPass(
            workload=Workload(
                tokens=requirements.tokens,
                head_work=HeadWork(requirements.head_work),
                extra_bytes=requirements.extra_bytes,
                copies=requirements.copies,
                extra_spans=requirements.extra_spans,
            ),
            constraints=Constraints(may_rebuild=reruns_match and not requirements.adds_between_layers),
            draws_random=bool(requirements.draws_random),
            plan=self._plan,
        )

    def _plan_tower(
        self, tower: TowerMemory, new: PlannedPass, waiting: list[PlannedPass], limits: MemoryLimits
    ) -> TowerPlan:
        """Returns the vision encoder's plan, and notes in `new` what the encoder holds while the decoder runs."""
        settings = self._mpu.settings
        if "activation_checkpointing" in settings.model_fields_set:
            keeps_graph = not settings.activation_checkpointing
        else:
            keeps_graph = tower.graph <= limits.device * _TOWER_SHARE
        new.held_for_images = tower.features + tower.graph if keeps_graph else tower.features
        # The encoder's backward comes last, when all the decoder's gradients exist.
        taken = new.held_for_images + limits.gradients.at_end + sum(earlier.held for earlier in waiting)
        if taken + tower.least_bytes > limits.device:
            message = refusal(settings, new, waiting, taken + tower.least_bytes, limits.device)
            raise ValueError(f"{message} The vision tower needs that, so smaller images would help too.")
        return tower.fastest_plan((limits.device - taken) * FREE_SHARES[0], keeps_graph)

    def _plan_decoder(
        self, new: PlannedPass, waiting: list[PlannedPass], limits: MemoryLimits
    ) -> tuple[Plan, MemoryUse]:
        """Returns the decoder's plan and its predicted memory, which is all zeros if the model was not measured."""
        settings, layer_count = self._mpu.settings, len(self._plan.layers)
        ample = ample_plan(settings, layer_count)
        configured = Plan.configured(settings, layer_count)
        # Dropout masks follow the tiles, so the tiles of a model with dropout must not follow the free memory.
        fixes_tiles = new.draws_random and not prepared_of(self._model).state.masks_follow_plan
        bound = sum(self._live.generous_bound(planned.workload) for planned in (*waiting, new))
        surely_fits = bound + limits.gradients.at_end + limits.gradients.reduction <= limits.device * FREE_SHARES[0]
        if surely_fits and (ample == configured or not fixes_tiles):
            return ample, MemoryUse()

        try:
            if fixes_tiles:
                result = self._search_with_tiles(configured.tiling, new, waiting, limits)
            else:
                result = self._search(new, waiting, limits)
        except MeasureError as error:
            if settings.activation_memory != "auto" and not surely_fits:
                raise ValueError(f"{error}. Remove {SECTION}.activation_memory, and set its other keys.") from error
            warnings.warn(f"{error}, so each layer is checkpointed.", stacklevel=1)
            return configured, MemoryUse()
        if result is None:
            searches = [self._search_for(earlier, has_run=True, exact=True) for earlier in waiting]
            searches.append(self._search_for(new, has_run=False, exact=True))
            raise ValueError(refusal(settings, new, waiting, least_bytes(searches, limits), limits.device))
        return result

    def _search_with_tiles(
        self, tiling: Tiling, new: PlannedPass, waiting: list[PlannedPass], limits: MemoryLimits
    ) -> tuple[Plan, MemoryUse] | None:
        """Searches the plans with these tiles. Only if none fits does it search the others too, with a warning."""
        new.constraints = new.constraints._replace(tiling=tiling)
        if result := self._search(new, waiting, limits):
            return result
        new.constraints = new.constraints._replace(tiling=None)
        if result := self._search(new, waiting, limits):
            warnings.warn(
                "Only smaller tiles fit, so the dropout masks of this batch depend on the free memory. To "
                f"repeat a run bit for bit, pin {SECTION}.tiled_mlp, tiled_loss and attention_head_chunks.",
                stacklevel=1,
            )
        return result

    def _search(
        self, new: PlannedPass, waiting: list[PlannedPass], limits: MemoryLimits
    ) -> tuple[Plan, MemoryUse] | None:
        """Returns the new pass's plan and memory, and moves the waiting passes to leaner plans if it needs that.

        Exact sizes are tried only if the rounded ones do not fit.
        """
        for exact in (False, True):
            tried_limits = limits if exact else self._rounded_limits(limits)
            search = self._search_for(new, has_run=False, exact=exact)
            searches = [self._search_for(earlier, has_run=True, exact=exact) for earlier in waiting]
            earlier_passes = [EarlierPass(own, earlier.plan) for own, earlier in zip(searches, waiting, strict=True)]
            plans = plan_beside(earlier_passes, search, tried_limits)
            if plans is None:
                continue
            *earlier_plans, plan = plans
            use = search.memory(plan, tried_limits)
            host_bytes = use.host
            for earlier, earlier_search, earlier_plan in zip(waiting, searches, earlier_plans, strict=True):
                earlier_use = earlier_search.memory(earlier_plan, tried_limits)
                earlier.change_to(earlier_plan, earlier_use.held)
                host_bytes += earlier_use.host
            self._pinned_host_bytes = max(self._pinned_host_bytes, host_bytes)
            return plan, use
        return None

    def _search_for(self, planned: PlannedPass, has_run: bool, exact: bool) -> PlanSearch:
        """Returns the search for one pass. Unless it is `exact`, the pass's sizes are rounded up."""
        workload, constraints = planned.workload, planned.constraints
        if not exact:
            workload = replace(
                workload,
                tokens=_rounded(workload.tokens, math.ceil),
                extra_bytes=_rounded(workload.extra_bytes, math.ceil),
                copies=_rounded(workload.copies, math.ceil),
            )
        if has_run and planned.draws_random:  # Its masks are drawn, and a rerun must draw the same.
            constraints = constraints._replace(tiling=planned.plan.tiling)
        if has_run and workload.head_work is not HeadWork.LOSS:
            _, loss_shrink = planned.plan.tiling.shrink
            constraints = constraints._replace(loss_shrink=loss_shrink)
        return self._live.search(workload, constraints)

    def _rounded_limits(self, limits: MemoryLimits) -> MemoryLimits:
        """Rounds down those limits that follow the free memory, and so differ a little from pass to pass."""
        rounded = replace(limits, host=_rounded(limits.host, math.floor), disk=_rounded(limits.disk, math.floor))
        if self._mpu.settings.activation_memory == "auto":
            return replace(rounded, device=_rounded(limits.device, math.floor))
        return rounded

    def _device_budget(self, resources: RankResources) -> float:
        """Returns the bytes for this pass and the waiting ones together."""
        size = self._mpu.settings.activation_memory
        return resources.device if size == "auto" else int(size) * SIZE_SHARE

    def _resources(self, device: torch.device, requirements: PassRequirements) -> RankResources:
        """Returns what this rank has free, with the waiting passes' memory and less what Adam has yet to allocate."""
        offload, ranks_on_node = self._mpu.settings.activation_offload, self._mpu.ranks_on_node
        moments = self._unallocated_moments()
        host_bytes = disk_bytes = 0.0
        if device.type == "cpu":  # Host memory is the device's.
            capability = 0
            device_bytes = free_on_host() / ranks_on_node * _HOST_SHARE - moments.get("host", 0)
        else:
            major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 1)
            capability = 10 * major + minor
            device_bytes = free_on_card(device)
            if offload.device == "auto":
                host_bytes = free_on_host() / ranks_on_node + self._pinned_host_bytes - moments.get("host", 0)
        if offload.device == "auto":
            disk_bytes = free_on_disk(offload.nvme_path) / ranks_on_node
        return RankResources(
            device=int(device_bytes - moments.get("device", 0) + requirements.waiting_bytes),
            host=int(max(host_bytes, 0) * OFFLOAD_SHARE),
            disk=int(disk_bytes * OFFLOAD_SHARE),
            capability=capability,
            ranks_on_node=ranks_on_node,
            waiting_tokens=requirements.waiting_tokens,
        )

    def _unallocated_moments(self) -> dict[str, float]:
        """Returns the bytes of Adam's moments by their place, as long as the first update has not allocated them."""
        engine = engine_of(self._root)
        if engine is None or getattr(engine.basic_optimizer, "state", True):
            return {}
        place, size = self._zero_states().moments()
        return {place: size}

    def _zero_states(self) -> ZeroStates:
        engine = engine_of(self._root)
        config = engine.config if engine else {"bf16": {"enabled": self._live.itemsize == 2}}
        return ZeroStates(self._live.weights, config, self._mpu.world.size, self._mpu.settings.size)

    def _log(self, plan: Plan, use: MemoryUse) -> None:
        """Logs the plan on the first rank, if it differs from the last one."""
        if plan != self._logged_plan and self._mpu.world.rank == 0:
            text = str(plan) if self._mpu.settings.activation_checkpointing else "no checkpoints"
            peak = f" The predicted peak is {size_in_words(use.peak)}." if use.peak else ""
            logger.info("Activations: %s.%s", text, peak)
        self._logged_plan = plan


def _rounded(value: float, direction: Callable[[float], int]) -> int:
    """Rounds to `_SIGNIFICANT_BITS` bits, with `math.ceil` or `math.floor` as the `direction`."""
    step = 1 << max(int(value).bit_length() - _SIGNIFICANT_BITS, 0)
    return direction(value / step) * step
