"""What a prepared model keeps from batch to batch, and telling when its modules have changed."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from deepspeed_alst.activations.offload import Copier
from deepspeed_alst.kernels.table import KernelChoice
from deepspeed_alst.models.norms import FusedNorms
from deepspeed_alst.recurrence.base import Recurrence
from deepspeed_alst.upstream.deepspeed import is_zero_hook
from deepspeed_alst.upstream.torch import global_hooks, hooks_of

_Finding = TypeVar("_Finding")
_MOST_FINDINGS = 16  # for each module, as some programs make new hooks at every step


class Findings:
    """What was learned by running a module. A finding holds while the module's `structure` is the same."""

    def __init__(self) -> None:
        self.by_module: dict[nn.Module, OrderedDict[Hashable, Any]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Findings":
        return Findings()

    def get(self, module: nn.Module, circumstances: Hashable, find: Callable[[], _Finding]) -> _Finding:
        known, key = self.by_module.setdefault(module, OrderedDict()), (structure(module), circumstances)
        if key not in known:
            known[key] = find()
            if len(known) > _MOST_FINDINGS:
                known.popitem(last=False)
        return known[key]


@dataclass
class ModelState:
    kernels: KernelChoice
    copier: Copier = field(default_factory=Copier)
    norms: FusedNorms = field(default_factory=FusedNorms)
    findings: Findings = field(default_factory=Findings)
    gathers_mixers: bool = False  # as the token-wise check found code in one that mixes tokens
    adapt_recurrence: Callable[[Recurrence], Recurrence] | None = None  # for dry runs


def structure(module: nn.Module) -> Hashable:
    """Changes when a child is replaced, or a forward, a hook, the mode or the set of trained weights changes.

    The module's own hooks and replaced forward lie outside its code, and do not count.
    """
    children = (
        (weakref.ref(part), type(part).forward, vars(part).get("forward"), part.training, *other_hooks(part))
        for part in module.modules()
        if part is not module
    )
    trained = (param.requires_grad for param in module.parameters())
    return torch.is_grad_enabled(), type(module).forward, module.training, *global_hooks(), *children, *trained


def other_hooks(module: nn.Module) -> dict[int, Any]:
    """The module's hooks that are not ZeRO-3's."""
    return {key: hook for key, hook in hooks_of(module).items() if not is_zero_hook(hook)}
