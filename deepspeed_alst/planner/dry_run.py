"""One rank's forward and backward pass through the real code, at full size, on `meta` tensors."""

import copy
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig

from deepspeed_alst.activations.plan import Plan
from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.config import Settings
from deepspeed_alst.kernels.base import Capability
from deepspeed_alst.loss.logprobs import Logprobs
from deepspeed_alst.models.families import check_model, model_class
from deepspeed_alst.models.inputs import ShardedInputs
from deepspeed_alst.models.lora import Lora
from deepspeed_alst.models.mixers import sharded_mixers
from deepspeed_alst.models.norms import FusedNorms
from deepspeed_alst.models.parts import HeadKind, find_parts, language_model
from deepspeed_alst.models.queries import QUERY, TokenQuery
from deepspeed_alst.models.sharded_pass import ShardedPass
from deepspeed_alst.models.state import Findings, ModelState
from deepspeed_alst.planner.ledger import Counts
from deepspeed_alst.planner.meta import MetaLedger
from deepspeed_alst.planner.short_scans import ShortScans
from deepspeed_alst.planner.shortcuts import LayerRun, RepeatedLayers
from deepspeed_alst.planner.stand_ins import DryCopier, DryKernels, FakeBackend, FusedRmsNorm, topology_of
from deepspeed_alst.tiling.functions import widest
from deepspeed_alst.tiling.tiles import tile_tokens
from deepspeed_alst.trees import tensors_in
from deepspeed_alst.upstream.deepspeed import patch_backend
from deepspeed_alst.upstream.patching import patch_attribute

_FEW_TILES = 4


class HeadWork(IntEnum):
    """What a language model's head computes, from the least memory to the most."""

    LOSS = 0
    LOGPROBS = 1
    ANY_FUNCTION = 2


@dataclass(frozen=True)
class DryRun:
    """`peaks` has the most bytes live at each moment of the pass, and `checkpoints` what the layers keep on the device.

    Weights and their finished gradients are ZeRO's, and not counted. `moments` are the peaks without what earlier
    layers keep. So is `after_forward`, which stays until backward. `models` has, for each layer, the one in
    `by_layer` that ran in its place.
    """

    counts: Counts
    peaks: dict[Hashable, int]
    moments: dict[tuple[Hashable, Any], int]
    checkpoints: float
    after_forward: int
    models: Sequence[int]
    by_layer: dict[int, LayerRun]
    block_limit: int

    @property
    def layers(self) -> list[Counts]:
        """Of each layer that ran."""
        return [layer.counts for layer in self.by_layer.values()]

    @property
    def peak(self) -> float:
        return max(self.peaks.values())


class DryModel:
    """A model on `meta`, with what its dry runs can share."""

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype, lora: Lora | None = None) -> None:
        with torch.device("meta"), _quiet():
            model = model_class(config).from_config(copy.deepcopy(config), dtype=dtype, attn_implementation="eager")
            module = (lora.applied_to(model).to(dtype) if lora else model).train()
        self._take(module, language_model(module).forward)

    def _take(self, module: nn.Module, forward: Callable[..., Any], gathers_mixers: bool = False) -> None:
        self.module, self.model, self._forward = module, language_model(module), forward
        self.parts, self.itemsize = find_parts(self.model), next(module.parameters()).itemsize
        self._layouts: dict[Hashable, Any] = {}
        self._norms = FusedNorms(FusedRmsNorm.apply)
        self._findings = Findings()
        self._scans, self._gathers_mixers = ShortScans(lambda: MetaLedger(self._layouts)), gathers_mixers
        self.mixers = sharded_mixers(self.parts.layers, gathers_mixers)

    def run(
        self,
        settings: Settings,
        capability: Capability,
        length: int,
        rows: int = 1,
        few_blocks: bool = False,
        shortcuts: bool = True,
        plan: Plan | None = None,
        work: HeadWork = HeadWork.LOSS,
        few_tiles: bool = False,
    ) -> DryRun:
        """A micro-batch of `rows` documents of `length` tokens, on the rank that has the most to do.

        With `shortcuts`, `plan` must treat all layers alike.
        `few_blocks` and `few_tiles` leave out those that would only repeat others. That changes counts, but no peak.
        """
        ledger, plan = MetaLedger(self._layouts), plan or Plan.configured(settings, len(self.parts.layers))
        kernels = DryKernels(settings.attention_backend, capability, ledger, few_blocks)
        state = ModelState(kernels, DryCopier(ledger), self._norms, self._findings, self._gathers_mixers)
        state.adapt_recurrence = functools.partial(self._scans.shortened, ledger) if shortcuts else None
        ids, named = (
            torch.zeros(1, 1, dtype=torch.long).expand(rows, length),
            set(inspect.signature(self._forward).parameters),
        )
        with ExitStack() as stack:
            stack.enter_context(_quiet())
            stack.enter_context(self._on_meta(settings))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.random.fork_rng([], device_type="cpu"))
            stack.enter_context(patch_backend(FakeBackend(ledger)))
            for param in (param for param in self.module.parameters() if param.requires_grad):
                stack.enter_context(
                    param.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))
                )
            stack.enter_context(self._scans.installed(self.mixers, ledger, shortcuts))
            layers = RepeatedLayers(self.parts.layers, ledger, 2 if shortcuts else math.inf)
            stack.enter_context(layers.installed())
            query = TokenQuery(Logprobs() if work is HeadWork.LOGPROBS else _typical_loss) if work else None
            labelled = {"labels": ids, QUERY: query} if self.parts.head_kind is HeadKind.LANGUAGE else {}
            call = {"input_ids": ids, **labelled}
            inputs = ShardedInputs(self.model, call, named, topology_of(settings, self._busiest(settings)), settings)
            with ledger:
                sharded = ShardedPass(self.model, inputs, settings, state, plan)
                if few_tiles:
                    all_tiles, tiling = sharded.runner.tiles, plan.tiling
                    stack.enter_context(
                        patch_attribute(sharded.runner, "tiles", lambda *args: all_tiles(*args)[:_FEW_TILES])
                    )
                    tile = tile_tokens(
                        tiling.loss, length * rows, widest(self.parts.head) * 4, not capability, tiling.shrink[1]
                    )
                    inputs.targets[_FEW_TILES * tile :] = IGNORE
                output = sharded.run(self._forward)
                if len(layers.models) != len(self.parts.layers):
                    raise ValueError(f"{type(self.model).__name__} does not run each layer once, so it has no plan")
                after_forward = ledger.live
                if (loss := tensors_in(output)[0].sum()).requires_grad:
                    loss.backward()
        moments = dict(ledger.peaks) if plan.layers[0].spills else layers.moments()
        return DryRun(
            layers.counts(),
            layers.peaks(),
            moments,
            layers.kept(),
            after_forward - layers.kept(only_ran=True),
            layers.models,
            layers.runs(),
            kernels.limit,
        )

    def _busiest(self, settings: Settings) -> int:
        """The first rank gets spare heads, the second passes states both ways, and the last gathers the most tokens."""
        if not all(self.mixers.values()):
            return settings.size - 1 if settings.ring_size == 1 else 0
        return min(bool(self.mixers), settings.size - 1)

    @contextmanager
    def _on_meta(self, settings: Settings) -> Iterator[None]:
        check_model(self.model, settings.model_copy(update={"allow_unverified_model": True}))
        yield


def _typical_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Stands for a user's function, which may not run on `meta`: a KL divergence as it is usually written."""
    logits, teacher = logits.float(), torch.empty_like(logits, dtype=torch.float32)
    log_p, log_q = ((each / 2).log_softmax(-1) for each in (logits, teacher))
    return nn.functional.kl_div(log_p, log_q, reduction="none", log_target=True).sum(1, keepdim=True)


@contextmanager
def _quiet() -> Iterator[None]:
    """What the libraries say of `meta` tensors is not true of the user's run."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.warning_once.cache_clear()
