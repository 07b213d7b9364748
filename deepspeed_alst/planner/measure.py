"""Measuring a model once: its own forward runs on `meta` tensors at two short lengths, one layer of each kind."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_alst.attention.sharded import AttentionCall, MaskSpec
from deepspeed_alst.kernels.base import Capability
from deepspeed_alst.kernels.expected import ExpectedKernels
from deepspeed_alst.loss.logprobs import Logprobs
from deepspeed_alst.models.heads.logits import DeferredLogits
from deepspeed_alst.models.intercept.attention import AttentionRoute, intercept_attention
from deepspeed_alst.models.intercept.masks import read_mask
from deepspeed_alst.models.intercept.positions import global_positions
from deepspeed_alst.models.intercept.recorded import with_recordings
from deepspeed_alst.models.structure.parts import HeadKind, find_parts
from deepspeed_alst.planner.measure_layer import LayerSample, Setting
from deepspeed_alst.planner.meta import MetaLedger
from deepspeed_alst.planner.meta_model import on_meta
from deepspeed_alst.planner.profile import LONG, SHORT, HeadProfile, HeadWork, Line, ModelProfile, Peak
from deepspeed_alst.planner.sampling import Sample
from deepspeed_alst.tiling.functions import widest
from deepspeed_alst.trees import tensors_in, with_tensors
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.upstream.torch import patch_call, tree_leaves, whole_call
from deepspeed_alst.upstream.triton import skip_triton_launches

_AFTER_LAYERS = "after the layers"


class MeasureError(ValueError):
    """The model does not run on `meta` tensors, so its memory cannot be predicted."""


def measure(
    model: PreTrainedModel, forward: Callable[..., Any], capability: Capability, backend: str, gathers_mixers: bool
) -> ModelProfile:
    """Profiles the model as it is now, with its adapters, frozen weights and fused kernels, for such a card.

    `forward` is the model's own, and `backend` the config's `attention_backend`. No weight is read, no kernel is
    launched, and no random number is drawn.
    """

    def attempt(fused: bool) -> ModelProfile:
        with on_meta(model, keeps_fused_forwards=fused), skip_triton_launches(lambda tensors: None):
            kernels = ExpectedKernels(backend, capability)
            setting = Setting(find_parts(model), capability, kernels, gathers_mixers, fused and bool(capability), {})
            short, long = (_ModelSample(setting, model, forward, tokens) for tokens in (SHORT, LONG))
            return short.profile_with(long)

    try:
        return attempt(fused=True)
    except Exception:  # A fused scan may refuse `meta` tensors, and any fused kernel's backward.
        try:
            return attempt(fused=False)
        except Exception as error:  # Code for one device only can fail on `meta` in any way.
            raise MeasureError(f"The model's memory cannot be predicted ({type(error).__name__}: {error})") from error


class _ModelSample:
    """The model at one length."""

    def __init__(self, setting: Setting, model: PreTrainedModel, forward: Callable[..., Any], tokens: int) -> None:
        self._setting, self._model, self._parts = setting, model, setting.parts
        self._ledger = MetaLedger(setting.layouts)
        self._samples: dict[Hashable, LayerSample] = {}
        self._kinds: list[Hashable] = []  # of each layer that was called
        self._shared = 0
        self._heads: dict[HeadWork, Sample] = {}

        output = self._run(forward, tokens)
        if len(self._kinds) != len(self._parts.layers):
            raise ValueError(f"{type(model).__name__} does not run each layer once")
        self._router_loss = self._router_loss_moments(output.get("aux_loss"))
        if self._parts.head_kind is HeadKind.LANGUAGE:
            self._heads = {work: self._sample_head(output["logits"], work) for work in HeadWork}

    def profile_with(self, long: "_ModelSample") -> ModelProfile:
        """Joins this run, at the short length, with the one at the long length."""
        parts, embedding = self._parts, next(self._model.get_input_embeddings().parameters())
        pairs = zip(self._samples.items(), long._samples.values(), strict=True)
        profiles = {kind: sample.profile_with(other) for (kind, sample), other in pairs}
        in_layers = {weight for layer in parts.layers for weight in layer.parameters()}
        outside = {weight for weight in parts.decoder.parameters() if weight not in in_layers}
        head = None
        if self._heads:
            tiles = {work: sample.profile_with(long._heads[work]) for work, sample in self._heads.items()}
            head = HeadProfile(tiles, widest(parts.head), _trained(outside & {*parts.head.parameters()}))
        return ModelProfile(
            layers=[profiles[kind] for kind in self._kinds],
            head=head,
            itemsize=embedding.itemsize,
            shared=Line.through(self._shared, long._shared),
            embedding_weights=_trained(outside),
            router_loss=Peak.through(self._router_loss, long._router_loss),
        )

    def _run(self, forward: Callable[..., Any], tokens: int) -> Any:
        parts = self._parts
        ids = torch.zeros(1, tokens, dtype=torch.long, device="meta")
        call = {"input_ids": ids, "position_ids": torch.zeros_like(ids), "use_cache": False, "return_dict": True}
        if "skip_logits" in inspect.signature(forward).parameters:  # Liger-Kernel's forward would fuse its own loss.
            call["skip_logits"] = False
        with ExitStack() as stack:
            stack.enter_context(
                intercept_attention(parts.configs, AttentionRoute(_refuse_attention, make_mask=read_mask))
            )
            stack.enter_context(global_positions(parts, tokens - 1))
            for layer in parts.layers:
                stack.enter_context(patch_call(layer, functools.partial(self._call_layer, layer, whole_call(layer))))
            for norm in parts.norms:  # They run in tiles, and keep only their input.
                stack.enter_context(patch_attribute(norm, "forward", lambda hidden, *args, **kwargs: hidden))
            if parts.head_kind is HeadKind.LANGUAGE:
                stack.enter_context(patch_call(parts.head, DeferredLogits))
            stack.enter_context(self._ledger)
            return forward(**call)

    def _call_layer(self, layer: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Measures the first layer of each kind, and returns for every layer what is shaped like its result."""
        hidden = tensors_in((args, kwargs))[0]
        if not self._kinds:
            self._shared = max(self._ledger.live - hidden.nbytes, 0)
        weights = [(name, weight.shape, weight.requires_grad) for name, weight in layer.named_parameters()]
        masks = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, MaskSpec)]
        kind = type(layer), hidden.requires_grad, frozenset(weights), *masks  # An adapter may reorder the weights.
        self._kinds.append(kind)

        def stand_in(recording_call: Callable[..., Any]) -> Any:
            if kind not in self._samples:
                self._samples[kind] = LayerSample(self._setting, layer, recording_call, args, kwargs)
            result = self._samples[kind].result
            first, *others = tensors_in(result)
            fresh = [torch.empty_like(other, requires_grad=other.requires_grad) for other in others]
            return with_tensors(result, [first.detach().requires_grad_(first.requires_grad), *fresh])

        result = with_recordings(lambda args, kwargs: call(*args, **kwargs), stand_in)
        if layer is self._parts.layers[-1]:
            self._ledger.section = _AFTER_LAYERS
        return result

    def _router_loss_moments(self, loss: Any) -> dict[Hashable, float]:
        if not isinstance(loss, Tensor):
            return {}
        if loss.requires_grad:
            with self._ledger:
                loss.backward()
        return {moment: live for moment, live in self._ledger.peaks.items() if moment[0] == _AFTER_LAYERS}

    def _sample_head(self, deferred: DeferredLogits, work: HeadWork) -> Sample:
        head, finish = self._parts.head, deferred.finisher()
        function = _typical_loss if work is HeadWork.ANY_FUNCTION else Logprobs()
        hidden = deferred.hidden[0]
        targets = hidden.new_zeros(len(hidden), dtype=torch.long)
        sample = Sample(list(head.parameters()), self._setting.layouts)
        sample.run(lambda hidden, targets: function(finish(head(hidden)), targets), hidden, targets)
        return sample


def _typical_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Stands for a user's function, which may not run on `meta`: a KL divergence as it is usually written."""
    logits, teacher = logits.float(), torch.empty_like(logits, dtype=torch.float32)
    log_p, log_q = ((each / 2).log_softmax(-1) for each in (logits, teacher))
    return nn.functional.kl_div(log_p, log_q, reduction="none", log_target=True).sum(1, keepdim=True)


def _refuse_attention(call: AttentionCall) -> Tensor:
    raise ValueError("it attends outside its layers")


def _trained(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights if weight.requires_grad)
