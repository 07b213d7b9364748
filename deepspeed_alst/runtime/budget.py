"""`activation_memory`: a plan for each pass, the same on every rank."""

import functools
import itertools
import logging
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepspeed_alst.activations.ladder import Ladder
from deepspeed_alst.activations.meter import Need, Room
from deepspeed_alst.activations.plan import Plan, TowerNeed
from deepspeed_alst.config import PINS, SECTION, Settings
from deepspeed_alst.loss.logprobs import Logprobs
from deepspeed_alst.models.inputs import ShardedInputs
from deepspeed_alst.models.parts import HeadKind, find_parts, language_model, mixers_of
from deepspeed_alst.models.prepared import prepared_of
from deepspeed_alst.models.queries import TokenQuery
from deepspeed_alst.parallel.mpu import Mpu
from deepspeed_alst.planner.cards import card_like
from deepspeed_alst.planner.costs import DryRuns, PassCosts
from deepspeed_alst.planner.dry_run import HeadWork
from deepspeed_alst.planner.estimate import SHARES, SIZE_SHARE, SPILL_SHARE
from deepspeed_alst.planner.free_memory import free_on, free_on_disk, ranks_on_this_node
from deepspeed_alst.planner.live import DryRunError, LiveModel
from deepspeed_alst.planner.zero_states import ZeroStates
from deepspeed_alst.runtime.waiting import Pass, WaitingPasses
from deepspeed_alst.tiling.graph import KeptGraph
from deepspeed_alst.upstream.deepspeed import engine_of, has_zero_hooks, whole_shape

_HOST_SHARE = 0.75  # of what is free there, as a CPU's allocator holds on to much that is freed
_TOWER_SHARE = 0.125  # of the room: the most that keeping its graph may take from the decoder
_MOST_REMEMBERED = 4096  # lengths and plans
logger = logging.getLogger("deepspeed_alst")


class _Request(NamedTuple):
    """What ranks compare. The largest of each field counts, so sizes that should be smallest are negative."""

    tokens: int
    logits: int  # bytes, or those of a teacher's states
    work: int  # of the head
    waiting: int  # passes whose backward has not begun
    expected: int  # passes before one backward
    held: int  # bytes on the device, of the waiting passes
    graphs: int  # of those bytes, what dropping their graphs would free
    hurried: int  # whether they did not expect this pass
    device: int
    host: int
    disk: int
    capability: int
    fixed_inputs: int  # whether no layer's input can be rebuilt


@dataclass
class _Memo:
    """What holds while the same weights are trained."""

    key: Any = None
    failure: str | None = None
    runs: dict[int, DryRuns] = field(default_factory=dict)
    found: dict[Any, Any] = field(default_factory=dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Memo":
        return _Memo()


class Budget:
    """For `root`, the module that was given to `prepare`."""

    def __init__(self, root: nn.Module, mpu: Mpu) -> None:
        self._root, self._model, self._mpu, self._memo = root, language_model(root), mpu, _Memo()
        self._waiting = WaitingPasses()
        self._pinned_host = 0.0  # which torch keeps for the next pass
        self._logged, self._next, self._for_images = "", Pass(), 0
        self._plan = Plan.configured(mpu.settings, len(find_parts(self._model).layers))

    def without_backward(self) -> Plan:
        """Nothing is kept, so only the tiles matter: those of the last plan."""
        plan, last = Plan.configured(self._mpu.settings, len(self._plan.layers)), self._plan.tiling
        return replace(plan, tiling=last._replace(layer=plan.tiling.layer, loss=plan.tiling.loss))

    def request(self, inputs: ShardedInputs | None) -> Sequence[int]:
        """This rank's numbers for `plan`. Without `inputs`, as many zeros."""
        if inputs is None:
            return [0] * (len(_Request._fields) + len(TowerNeed._fields))
        settings, device, passes = self._mpu.settings, inputs.device, self._waiting.current()
        spills, on_cpu = settings.activation_offload.device == "auto", device.type == "cpu"
        # On a CPU, host memory is the device's.
        host = free_on(torch.device("cpu")) + self._pinned_host if spills and not on_cpu else 0
        major, minor = (0, 0) if device.type != "cuda" else torch.cuda.get_device_capability(device)
        values = _Request(
            inputs.layout.length,
            *self._head_needs(inputs),
            len(passes),
            self._waiting.expected,
            int(sum(each.held for each in passes)),
            int(sum(each.in_graphs for each in passes)),
            any(each.later < len(passes) - at for at, each in enumerate(passes)),
            -int(free_on(device) * (_HOST_SHARE if on_cpu else 1) - self._states().missing_optimizer_state()),
            -int(host * SPILL_SHARE),
            -int(free_on_disk(settings.activation_offload.nvme_path) * SPILL_SHARE * spills),
            -(10 * major + minor),
            bool(inputs.media and inputs.tower and inputs.tower.adds_between_layers),
        )
        return list(map(int, (*values, *inputs.tower_need())))

    def _head_needs(self, inputs: ShardedInputs) -> tuple[int, HeadWork]:
        """The bytes that a dry run does not see, and the work that it does."""
        parts, query = find_parts(self._model), inputs.query
        if isinstance(query, TokenQuery):
            work = HeadWork.LOGPROBS if isinstance(query.function, Logprobs) else HeadWork.ANY_FUNCTION
            return query.teacher.hidden.nbytes if query.teacher else 0, work
        if inputs.has_labels or parts.head_kind is not HeadKind.LANGUAGE:
            return 0, HeadWork.LOSS
        slots = inputs.layout.real if inputs.kept_slots is None else inputs.kept_slots
        weight = next(parts.head.parameters())
        return 3 * slots.numel() * max(whole_shape(weight)) * weight.itemsize, HeadWork.LOGPROBS

    def plan(self, requests: Sequence[Sequence[int]], forward: Callable[..., Any], everyone: bool) -> Plan:
        """From the `request` of each rank of the group, or of `everyone`. Raises `ValueError` if no plan fits."""
        largest, settings = list(map(max, zip(*requests, strict=True))), self._mpu.settings
        asked, tower = _Request(*largest[: len(_Request._fields)]), TowerNeed(*largest[len(_Request._fields) :])
        trained = ((param.requires_grad, param.dtype) for param in self._model.parameters())
        key = self._model.training, prepared_of(self._model).state.gathers_mixers, *trained
        self._memo = self._memo if self._memo.key == key else _Memo(key)
        is_auto, later = settings.activation_memory == "auto", max(asked.expected - asked.waiting - 1, 0)
        device = -asked.device if is_auto else int(settings.activation_memory) * SIZE_SHARE - asked.held
        if not tower.features:
            return self._plan_decoder(asked, forward, everyone, device, later, 0)
        is_pinned = "activation_checkpointing" in settings.model_fields_set
        keeps = not settings.activation_checkpointing if is_pinned else tower.graph <= device * _TOWER_SHARE
        held = _rounded(tower.features + tower.graph * keeps, math.ceil)
        taken = (later + 1) * held + self._gradients(asked, later)[0]  # The tower's backward comes last.
        if taken + tower.least > device:
            refusal = _refusal(settings, asked, taken + tower.least, device)
            raise ValueError(f"{refusal} The vision tower needs that, so smaller images would help too.")
        plan = self._plan_decoder(asked, forward, everyone, device, later, held)
        return replace(plan, tower=tower.plan((device - taken) * SHARES[0], keeps))

    def _plan_decoder(
        self, asked: _Request, forward: Callable[..., Any], everyone: bool, device: float, later: int, held: int
    ) -> Plan:
        """Beside the `held` bytes that this pass and each `later` one keep for their images."""
        settings, device, self._for_images = self._mpu.settings, device - (later + 1) * held, held
        is_auto = settings.activation_memory == "auto"
        gradients, bound, count = self._gradients(asked, later), self._generous_bound(asked), len(self._plan.layers)
        if (later + 1) * bound + max(gradients) <= device * SHARES[0]:
            plan = Ladder.fastest(settings, count)
            # Dropping its graphs gives back what is charged to a size here, but far less of what is free.
            return self._taken(plan, Need(held=bound), bound * (plan.layers[0].everything and not is_auto), later)
        if asked.hurried:
            self._waiting.drop_graphs()
            device += asked.graphs
        room = Room(device, _rounded(-asked.host, math.floor), _rounded(-asked.disk, math.floor), gradients, later)
        # Under ZeRO-3 a rerun gathers weights, so replicas that did not compare their batches must have none.
        may_rebuild = everyone or self._mpu.replicas == 1 or not has_zero_hooks(self._model)
        may_rebuild = may_rebuild and not asked.fixed_inputs
        if self._memo.failure is None:
            try:
                return self._search(asked, functools.partial(self._ladder, asked, forward, may_rebuild), room)
            except DryRunError as error:
                self._memo.failure = f"The model's memory cannot be predicted ({error})"
                if is_auto:
                    warnings.warn(f"{self._memo.failure}, so each layer is checkpointed.", stacklevel=1)
        if not is_auto:
            raise ValueError(f"{self._memo.failure}. Remove {SECTION}.activation_memory, and set its other keys.")
        return self._taken(Plan.configured(settings, count), Need(), 0, later)

    def track(self, results: Sequence[Tensor], graphs: Iterable[KeptGraph]) -> None:
        """The pass that was planned last has run."""
        self._waiting.add(replace(self._next, graphs=graphs), results)

    def _search(self, asked: _Request, ladder_at: Callable[[int], Ladder], room: Room) -> Plan:
        """Lengths and free memory are first rounded, so that like batches share a plan and its dry runs."""
        is_auto, found = self._mpu.settings.activation_memory == "auto", self._memo.found
        sizes = [_rounded(room.device * share, math.floor) for share in SHARES] if is_auto else [room.device]
        tries = [*((_rounded(asked.tokens, math.ceil), size) for size in sizes), (asked.tokens, room.device)]
        if len(found) > _MOST_REMEMBERED:
            found.clear()
        for later, (tokens, size) in itertools.product(range(room.later, -1, -1), tries):
            ladder, tried = ladder_at(tokens), Room(size, room.host, room.disk, self._gradients(asked, later), later)
            if (ladder, tried) not in found:
                plan = ladder.choose(tried)
                found[ladder, tried] = plan and (
                    plan,
                    ladder.meter.need(plan, tried),
                    ladder.meter.in_graphs(plan),
                    later,
                )
            if found[ladder, tried]:
                return self._taken(*found[ladder, tried])
        needed = ladder.meter.need(ladder.least(tried), tried).peak
        raise ValueError(_refusal(self._mpu.settings, asked, needed, room.device))

    def _gradients(self, asked: _Request, later: int) -> tuple[float, ...]:
        return self._states().growth(self._mpu.accumulation_steps, asked.waiting + later > 0, not asked.capability)

    def _ladder(self, asked: _Request, forward: Callable[..., Any], may_rebuild: bool, tokens: int) -> Ladder:
        memo, settings, logits = self._memo, self._mpu.settings, _rounded(asked.logits, math.ceil)
        key = tokens, logits, asked.work, may_rebuild
        if key not in memo.found:
            capability = divmod(-asked.capability, 10) if asked.capability else None
            if asked.work not in memo.runs:
                model = LiveModel(self._model, forward, prepared_of(self._model).state.gathers_mixers)
                memo.runs[asked.work] = DryRuns(model, settings, capability, 1, HeadWork(asked.work))
            costs = PassCosts(memo.runs[asked.work], tokens, card_like(capability), ranks_on_this_node(), logits)
            memo.found[key] = Ladder(settings, len(self._plan.layers), costs, may_rebuild)
        return memo.found[key]

    def _taken(self, plan: Plan, need: Need, in_graphs: float, later: int) -> Plan:
        self._plan, self._next = plan, Pass(need.held + self._for_images, in_graphs, later)
        self._pinned_host = max(self._pinned_host, need.host)
        text = str(plan) if self._mpu.settings.activation_checkpointing else "no checkpoints"
        if text != self._logged and self._mpu.world.rank == 0:
            logger.info("Activations: %s.%s", text, f" The predicted peak is {_in_words(need.peak)}." * bool(need.peak))
        self._logged = text
        return plan

    def _states(self) -> ZeroStates:
        engine = engine_of(self._root)
        is_narrow = next(self._model.parameters()).itemsize == 2
        config = engine.config if engine else {"bf16": {"enabled": is_narrow}}
        return ZeroStates(self._model, config, self._mpu.world.size, engine and engine.basic_optimizer)

    def _generous_bound(self, asked: _Request) -> float:
        """Far above any real pass. Where even this fits, no dry run is needed."""
        parts = find_parts(self._model)
        shapes = [whole_shape(param) for module in (*parts.layers, parts.head) for param in module.parameters()]
        width = sum(sum(shape[-2:]) * math.prod(shape[:-2]) for shape in shapes)
        # A scan holds a state for each token and channel. Attention without a fused kernel holds blocks of scores.
        factor = 1024 if any(map(mixers_of, parts.layers)) else 32 / self._mpu.settings.size
        return (
            asked.tokens * (width * factor + 4096 * min(asked.tokens, 512))
            + 16 * sum(map(math.prod, shapes))
            + asked.logits
        )


def _rounded(value: float, direction: Callable[[float], int]) -> int:
    """To five significant bits."""
    step = 1 << max(int(value).bit_length() - 5, 0)
    return direction(value / step) * step


def _in_words(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def _refusal(settings: Settings, asked: _Request, needed: float, room: float) -> str:
    pinned, offload = [key for key in PINS if key in settings.model_fields_set], settings.activation_offload
    is_auto = settings.activation_memory == "auto"
    cures = [
        *["raise activation_memory"] * (not is_auto),
        *[f"remove {' and '.join(pinned)}"] * bool(pinned),
        *['set activation_offload to {"device": "auto", "nvme_path": "/a/local/disk"}'] * (not offload.nvme_path),
        *["pass labels, so that no whole logits are made"] * bool(asked.logits and asked.work == HeadWork.LOGPROBS),
        "raise size, or train on shorter batches",
    ]
    needed, room = (needed, room) if is_auto else (needed / SIZE_SHARE + 1, round(room / SIZE_SHARE))
    earlier = f" beside {asked.waiting} earlier passes that wait for backward" * bool(asked.waiting)
    limit = "what is free" if is_auto else f"{SECTION}.activation_memory"
    return (
        f"A batch of {asked.tokens:,} tokens needs at least {math.ceil(needed):,} bytes ({_in_words(needed)}) on each "
        f"rank, but {limit} leaves {max(int(room), 0):,}{earlier}. "
        f"In {SECTION}, {', '.join(cures)}."
    )
