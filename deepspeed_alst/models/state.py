"""What a prepared model keeps from batch to batch, and telling when its modules have changed."""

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

_Finding = TypeVar("_Finding")
_MOST_STATES = 16  # as some programs make new hooks at every step


class Findings:
    """What has been learned of a model in one state: with these modules, forwards, hooks, modes and trained weights.

    `weights` has each weight's `requires_grad` and dtype.
    """

    def __init__(self, model: PreTrainedModel, parameters: Sequence[nn.Parameter], weights: Hashable) -> None:
        self.parts, self.parameters, self.weights = find_parts(model), parameters, weights
        self._known: dict[Hashable, Any] = {}

    def get(self, question: Hashable, find: Callable[[], _Finding]) -> _Finding:
        """Returns `find()`, which is called once for each question with gradients on, and once with them off."""
        key = question, torch.is_grad_enabled()
        if key not in self._known:
            self._known[key] = find()
        return self._known[key]


class FindingsCache:
    def __init__(self) -> None:
        self._members: list[int] = []
        self._by_state: OrderedDict[Hashable, Findings] = OrderedDict()

    def __deepcopy__(self, memo: dict[int, Any]) -> "FindingsCache":
        return FindingsCache()

    def current(self, model: PreTrainedModel) -> Findings:
        """Walks the model once. Its own hooks and replaced forward lie outside its code, and do not count."""
        modules = modules_in(model)
        parameters = [weight for module in modules for weight in own_weights(module)]
        if (members := [id(each) for each in (*modules, *parameters)]) != self._members:
            # They are held, so that no id is used again.
            self._members, self._held = members, (modules, parameters)
            self._by_state.clear()
        weights = tuple((weight.requires_grad, weight.dtype) for weight in parameters)
        state = type(model).forward, model.training, *global_hooks(), *map(_state_of, modules[1:]), weights
        if (findings := self._by_state.get(state)) is None:
            findings = self._by_state[state] = Findings(model, parameters, weights)
            if len(self._by_state) > _MOST_STATES:
                self._by_state.popitem(last=False)
        return findings


@dataclass
class ModelState:
    kernels: KernelChoice
    copier: Copier = field(default_factory=Copier)
    norms: FusedNorms = field(default_factory=FusedNorms)
    findings: FindingsCache = field(default_factory=FindingsCache)
    gathers_mixers: bool = False  # as the token-wise check found code in one that mixes tokens
    masks_follow_plan: bool = False  # for runs that began when dropout masks did
    tuned_scans: set[Hashable] = field(default_factory=set)


def other_hooks(module: nn.Module) -> dict[int, Any]:
    """Returns the module's hooks that are not ZeRO-3's."""
    return {key: hook for table in hook_tables(module) for key, hook in table.items() if not is_zero_hook(hook)}


def _state_of(module: nn.Module) -> Hashable:
    return type(module).forward, vars(module).get("forward"), module.training, *other_hooks(module)
