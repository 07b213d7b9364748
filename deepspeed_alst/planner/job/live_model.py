"""Caches what the planner knows of the model that is being trained. It holds while the same weights are trained."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from transformers import PreTrainedModel

from deepspeed_alst.config import Settings
from deepspeed_alst.kernels.base import Capability
from deepspeed_alst.models.state import Findings
from deepspeed_alst.models.structure.parts import Parts, mixers_of
from deepspeed_alst.parallel.collectives import gather_objects
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.planner.costs.cards import card_like
from deepspeed_alst.planner.costs.pass_costs import PassCosts, Workload
from deepspeed_alst.planner.costs.zero_states import WeightCounts
from deepspeed_alst.planner.job.request import RankResources
from deepspeed_alst.planner.measuring.measure import MeasureError, measure
from deepspeed_alst.planner.measuring.profile import ModelProfile
from deepspeed_alst.planner.search.limits import Constraints
from deepspeed_alst.planner.search.plan_search import PlanSearch
from deepspeed_alst.upstream.deepspeed import whole_shape

_MOST_SEARCHES = 512
_TOKENS_PER_SPAN = 256


class LiveModel:
    """A `LiveModel` measures the model when a plan first needs that, and keeps the searches for recent workloads.

    Before each pass, each rank calls `refresh` on its own, and then `set_shared` with what the ranks have compared.
    """

    weights: WeightCounts
    itemsize: int

    def __init__(self, model: PreTrainedModel, settings: Settings) -> None:
        self._model = model
        self._settings = settings
        self._weights_key: Hashable = None
        # In these two, a string is the reason why the model cannot be measured.
        self._own_profiles: dict[Hashable, ModelProfile | str] = {}
        self._shared_profiles: dict[Hashable, ModelProfile | str] = {}
        self._searches: OrderedDict[Hashable, PlanSearch] = OrderedDict()

    def __reduce__(self) -> Any:
        return LiveModel, (self._model, self._settings)  # A copy of the model is measured anew.

    def refresh(self, findings: Findings) -> None:
        """Forgets all if other weights are trained. Hooks do not count, as a program may put one on a single rank."""
        if findings.weights == self._weights_key:
            return
        self._weights_key = findings.weights
        self._own_profiles.clear()
        self._shared_profiles.clear()
        self._searches.clear()
        self.weights = WeightCounts.of(self._model)
        self.itemsize = next(self._model.parameters()).itemsize
        self._most_bytes_per_token = _most_bytes_per_token(findings.parts, self._settings.size)

    def set_shared(
        self, forward: Callable[..., Any], resources: RankResources, group: Group, gathers_mixers: bool
    ) -> None:
        """Notes what the ranks of `group` have agreed on for this pass, and the model's own `forward`."""
        self._forward = forward
        self._group = group
        self._gathers_mixers = gathers_mixers
        self._capability: Capability = divmod(resources.capability, 10) if resources.capability else None
        self._ranks_on_node = resources.ranks_on_node

    def generous_bound(self, workload: Workload) -> float:
        """Returns far more bytes than the pass can take. Where even these fit, the model need not be measured."""
        scores = 4096 * min(workload.tokens, 512)  # Attention without a fused kernel holds blocks of scores.
        # A span of a mixer holds a few states, each of which is at most as large as the activations of some tokens.
        tokens = workload.tokens + workload.copies + _TOKENS_PER_SPAN * workload.extra_spans
        return tokens * (self._most_bytes_per_token + scores) + 16 * self.weights.total + workload.extra_bytes

    def search(self, workload: Workload, constraints: Constraints) -> PlanSearch:
        """Returns the search for this workload. All ranks of the group call this together.

        Raises `MeasureError` on all of them if any cannot measure the model.
        """
        profile = self._shared_profile()
        key = profile, self._ranks_on_node, workload, constraints
        if key not in self._searches:
            costs = PassCosts(profile, self._settings, workload, card_like(self._capability), self._ranks_on_node)
            self._searches[key] = PlanSearch(self._settings, costs, constraints)
            if len(self._searches) > _MOST_SEARCHES:
                self._searches.popitem(last=False)
        return self._searches[key]

    def _shared_profile(self) -> ModelProfile:
        """Returns the profile of the rank that needs the most memory, as nodes may have different kernels installed."""
        own_key = self._model.training, self._gathers_mixers, self._capability
        shared_key = own_key, self._group.size
        if shared_key not in self._shared_profiles:
            if own_key not in self._own_profiles:
                self._own_profiles[own_key] = self._measure()
            profiles = gather_objects(self._own_profiles[own_key], self._group)
            failures = [profile for profile in profiles if isinstance(profile, str)]
            worst = failures[0] if failures else max(profiles, key=ModelProfile.bytes_per_token)
            self._shared_profiles[shared_key] = worst
        profile = self._shared_profiles[shared_key]
        if isinstance(profile, str):
            raise MeasureError(profile)
        return profile

    def _measure(self) -> ModelProfile | str:
        """Returns this rank's profile, or the reason why there is none."""
        backend = self._settings.attention_backend
        try:
            return measure(self._model, self._forward, self._capability, backend, self._gathers_mixers)
        except MeasureError as error:
            return str(error)


def _most_bytes_per_token(parts: Parts, group_size: int) -> float:
    """Returns a generous bound on a rank's activations for each token of the batch, from the weights' shapes alone."""
    elements = 0  # in the inputs and the results of all GEMMs
    for module in (*parts.layers, parts.head):
        for weight in module.parameters():
            shape = whole_shape(weight)
            elements += sum(shape[-2:]) * math.prod(shape[:-2])
    if any(mixers_of(layer) for layer in parts.layers):  # A reference scan holds a state for each token and channel.
        return elements * 1024
    return elements * 32 / group_size
