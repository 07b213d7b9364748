"""What the planner knows of the model that is being trained. It holds while the same weights are trained."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from transformers import PreTrainedModel

from deepspeed_alst.config import Settings
from deepspeed_alst.kernels.base import Capability
from deepspeed_alst.models.state import Findings
from deepspeed_alst.models.structure.parts import mixers_of
from deepspeed_alst.parallel.collectives import gather_objects
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.planner.cards import card_like
from deepspeed_alst.planner.costs import PassCosts, Workload
from deepspeed_alst.planner.measure import MeasureError, measure
from deepspeed_alst.planner.profile import ModelProfile
from deepspeed_alst.planner.request import Supply
from deepspeed_alst.planner.search import Constraints, PlanSearch
from deepspeed_alst.planner.zero_states import WeightCounts
from deepspeed_alst.upstream.deepspeed import whole_shape

_MOST_SEARCHES = 512


class LiveModel:
    """Before each pass, `refresh` is called on one rank's own, and then `agree` with what the ranks have compared."""

    weights: WeightCounts
    itemsize: int

    def __init__(self, model: PreTrainedModel, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._trained: Hashable = None
        self._own_profiles: dict[Hashable, ModelProfile | str] = {}
        self._profiles: dict[Hashable, ModelProfile | str] = {}
        self._searches: OrderedDict[Hashable, PlanSearch] = OrderedDict()

    def __reduce__(self) -> Any:
        return LiveModel, (self._model, self._settings)  # A copy of the model is measured anew.

    def refresh(self, findings: Findings) -> None:
        """Forgets what no longer holds. Hooks do not count, as a program may put one on a single rank."""
        if findings.weights == self._trained:
            return
        self._trained, parts = findings.weights, findings.parts
        for cache in (self._own_profiles, self._profiles, self._searches):
            cache.clear()
        self.weights, self.itemsize = WeightCounts.of(self._model), next(self._model.parameters()).itemsize
        shapes = [whole_shape(weight) for module in (*parts.layers, parts.head) for weight in module.parameters()]
        widths = sum(sum(shape[-2:]) * math.prod(shape[:-2]) for shape in shapes)
        # A reference scan holds a state for each token and channel.
        self._most_per_token = widths * (1024 if any(map(mixers_of, parts.layers)) else 32 / self._settings.size)

    def agree(self, forward: Callable[..., Any], supply: Supply, group: Group, gathers_mixers: bool) -> None:
        self._forward, self._group, self._gathers_mixers = forward, group, gathers_mixers
        self._capability: Capability = divmod(supply.capability, 10) if supply.capability else None
        self._ranks_on_node = supply.ranks_on_node

    def generous_bound(self, workload: Workload) -> float:
        """Returns far more bytes than the pass can take. Where even these fit, the model need not be measured."""
        scores = 4096 * min(workload.tokens, 512)  # Attention without a fused kernel holds blocks of them.
        return workload.tokens * (self._most_per_token + scores) + 16 * self.weights.total + workload.extra_bytes

    def search(self, workload: Workload, constraints: Constraints) -> PlanSearch:
        """All ranks of the group call this together. Raises `MeasureError` on all if any cannot measure the model."""
        profile = self._profile()
        key = profile, self._ranks_on_node, workload, constraints
        if key not in self._searches:
            costs = PassCosts(profile, self._settings, workload, card_like(self._capability), self._ranks_on_node)
            self._searches[key] = PlanSearch(self._settings, costs, constraints)
            if len(self._searches) > _MOST_SEARCHES:
                self._searches.popitem(last=False)
        return self._searches[key]

    def _profile(self) -> ModelProfile:
        """Nodes may have different kernels installed, so all ranks take the profile that needs the most memory."""
        key = self._model.training, self._gathers_mixers, self._capability
        if (key, self._group.size) not in self._profiles:
            if key not in self._own_profiles:
                self._own_profiles[key] = self._measured()
            found = gather_objects(self._own_profiles[key], self._group)
            failures = [each for each in found if isinstance(each, str)]
            self._profiles[key, self._group.size] = (
                failures[0] if failures else max(found, key=ModelProfile.bytes_per_token)
            )
        profile = self._profiles[key, self._group.size]
        if isinstance(profile, str):
            raise MeasureError(profile)
        return profile

    def _measured(self) -> ModelProfile | str:
        """Returns the profile, or why there is none."""
        backend = self._settings.attention_backend
        try:
            return measure(self._model, self._forward, self._capability, backend, self._gathers_mixers)
        except MeasureError as error:
            return str(error)
