"""Holds what a prepared model keeps from batch to batch, and how it notices that its modules have changed."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from deepspeed_alst.activations.offload import Copier
from deepspeed_alst.kernels.table import KernelChoice
from deepspeed_alst.models.intercept.norms import FusedNorms
from deepspeed_alst.models.structure.parts import find_parts
from deepspeed_alst.upstream.deepspeed import is_zero_hook
from deepspeed_alst.upstream.torch import global_hooks, hook_tables, modules_in, own_weights
from deepspeed_alst.upstream.transformers import is_input_gradient_hook

_Finding = TypeVar("_Finding")
# A schedule may turn dropout on by setting one of these attributes.
_NOISE_RATES = ("p", "dropout", "attention_dropout", "jitter_noise")
_MAX_CACHED_STATES = 16  # The cache needs a limit, as some programs make new hooks at every step.


class Findings:
    """`Findings` memoize what checks and traces have learned about a model in one state.

    A state is one set of modules, forwards, hooks, training modes, dropouts and trained weights. `weights` holds
    the `requires_grad` and the dtype of each of the `parameters`.
    """

    def __init__(self, model: PreTrainedModel, parameters: Sequence[nn.Parameter], weights: Hashable) -> None:
        self.parts = find_parts(model)
        self.parameters = parameters
        self.weights = weights
        self._known: dict[Hashable, Any] = {}

    def get(self, question: Hashable, find: Callable[[], _Finding]) -> _Finding:
        """Returns `find()`, which is called once for each question with gradients on, and once with them off."""
        key = (question, torch.is_grad_enabled())
        if key not in self._known:
            self._known[key] = find()
        return self._known[key]


class FindingsCache:
    """A `FindingsCache` keeps the `Findings` of a model's recent states, such as training and evaluation."""

    def __init__(self) -> None:
        self._members: list[nn.Module | nn.Parameter] = []  # Holding them keeps their ids from being used again.
        self._member_ids: list[int] = []
        self._by_state: OrderedDict[Hashable, Findings] = OrderedDict()

    def __deepcopy__(self, memo: dict[int, Any]) -> "FindingsCache":
        return FindingsCache()

    def current(self, model: PreTrainedModel) -> Findings:
        """Returns the findings of the model's present state. This runs in every pass, so it walks the model once."""
        modules = modules_in(model)
        parameters = [weight for module in modules for weight in own_weights(module)]
        self._clear_if_members_changed([*modules, *parameters])

        weights = tuple((weight.requires_grad, weight.dtype) for weight in parameters)
        # The hooks and the replaced forward of the model itself lie outside a sharded pass, so they do not count.
        submodule_states = map(_state_of, modules[1:])
        state = (type(model).forward, model.training, *global_hooks(), *submodule_states, weights)
        findings = self._by_state.get(state)
        if findings is None:
            findings = Findings(model, parameters, weights)
            self._by_state[state] = findings
            if len(self._by_state) > _MAX_CACHED_STATES:
                self._by_state.popitem(last=False)
        return findings

    def _clear_if_members_changed(self, members: list[nn.Module | nn.Parameter]) -> None:
        member_ids = [id(member) for member in members]
        if member_ids != self._member_ids:
            self._members = members
            self._member_ids = member_ids
            self._by_state.clear()


@dataclass
class ModelState:
    """A `ModelState` holds everything of a prepared model that outlasts a pass."""

    kernels: KernelChoice
    copier: Copier = field(default_factory=Copier)
    norms: FusedNorms = field(default_factory=FusedNorms)
    findings: FindingsCache = field(default_factory=FindingsCache)
    # Mixers run on the gathered sequence, as the token-wise check found code in one of them that mixes tokens.
    gathers_mixers: bool = False
    # This is true in a run that began before checkpoint version 4, whose dropout masks depend on the plan.
    masks_follow_plan: bool = False
    # This is false in a run that began before checkpoint version 6, whose dropout masks follow a plain zigzag.
    balances_ring: bool = True
    # The forms of scan for which Triton's autotuners have run.
    tuned_scans: set[Hashable] = field(default_factory=set)
    # Whether the tower encodes the frames of a video apart. None asks the family table, and the verifier tries both.
    splits_frames: bool | None = None


def hooks_except_zero3(module: nn.Module) -> dict[int, Any]:
    """Returns the module's hooks, other than those of ZeRO-3, by the ids of their handles."""
    return {key: hook for table in hook_tables(module) for key, hook in table.items() if not is_zero_hook(hook)}


def _state_of(module: nn.Module) -> Hashable:
    # transformers adds one more such hook whenever its checkpointing is turned on, which TRL does after every rollout.
    hooks = (None if is_input_gradient_hook(hook) else key for key, hook in hooks_except_zero3(module).items())
    attributes = vars(module)
    noise = [name for name in _NOISE_RATES if isinstance(attributes.get(name), float) and attributes[name] > 0]
    return (type(module).forward, attributes.get("forward"), module.training, *noise, *dict.fromkeys(hooks))
