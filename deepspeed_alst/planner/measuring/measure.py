"""Measures a model once. A `meta` copy runs its own forward at two short lengths, with one layer of each kind."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_alst.attention.call import AttentionCall, MaskSpec
from deepspeed_alst.kernels.base import Capability
from deepspeed_alst.kernels.expected import ExpectedKernels
from deepspeed_alst.loss.logprobs import Logprobs
from deepspeed_alst.models.heads.logits import DeferredLogits
from deepspeed_alst.models.intercept.attention import AttentionRoute, intercept_attention
from deepspeed_alst.models.intercept.masks import read_mask
from deepspeed_alst.models.intercept.positions import global_positions
from deepspeed_alst.models.intercept.recorded import with_recordings
from deepspeed_alst.models.intercept.shared_kv import call_with_shared_kv, shares_its_kv, with_shared_kv
from deepspeed_alst.models.structure.parts import HeadKind, find_parts
from deepspeed_alst.planner.measuring.layer_run import LayerRun, MeasureContext
from deepspeed_alst.planner.measuring.meta_ledger import MetaLedger
from deepspeed_alst.planner.measuring.meta_model import copy_to_meta, dry_run
from deepspeed_alst.planner.measuring.profile import (
    LONG_LENGTH,
    SHORT_LENGTH,
    HeadProfile,
    HeadWork,
    IndexerShape,
    Line,
    ModelProfile,
    Peak,
)
from deepspeed_alst.planner.measuring.tile_run import TileRun
from deepspeed_alst.tiling.functions import widest
from deepspeed_alst.trees import tensors_in, with_tensors
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.upstream.torch import patch_call, tree_leaves, whole_call

_AFTER_LAYERS = "after the layers"  # the ledger's section in which a router's loss is computed


class MeasureError(ValueError):
    """The model does not run on `meta` tensors, so its memory cannot be predicted."""


def measure(
    model: PreTrainedModel, forward: Callable[..., Any], capability: Capability, backend: str, gathers_mixers: bool
) -> ModelProfile:
    """Profiles the model as it is, with its adapters, frozen weights and fused kernels, for a GPU of `capability`.

    `forward` is the model's own, from before `prepare`, and `backend` is the config's `attention_backend`. All work is
    done on a copy, so the model is not changed even for a moment. No weight's values are read, no kernel is launched,
    and no random number is drawn.
    """

    def attempt(fused: bool) -> ModelProfile:
        meta_model = copy_to_meta(model, forward, keeps_fused_forwards=fused)
        with dry_run(model):
            context = MeasureContext(
                parts=find_parts(meta_model),
                capability=capability,
                kernels=ExpectedKernels(backend, capability),
                gathers_mixers=gathers_mixers,
                fused_scans=fused and capability is not None,
            )
            short = _ModelRun(context, meta_model, SHORT_LENGTH)
            long = _ModelRun(context, meta_model, LONG_LENGTH)
            return short.profile_with(long)

    try:
        return attempt(fused=True)
    except Exception:  # A fused scan may refuse `meta` tensors, and so may any fused kernel's backward.
        try:
            return attempt(fused=False)
        except Exception as error:  # Code that is written for one device can fail on `meta` in any way.
            raise MeasureError(f"The model's memory cannot be predicted ({type(error).__name__}: {error})") from error


class _ModelRun:
    """A `_ModelRun` measures a `meta` model on one row of `tokens` tokens. Two runs give a `ModelProfile`."""

    def __init__(self, context: MeasureContext, model: PreTrainedModel, tokens: int) -> None:
        self._context = context
        self._parts = context.parts
        self._model = model
        self._tokens = tokens
        self._ledger = MetaLedger(context.cache)  # for the code around the layers and the head
        self._layer_kinds: list[Hashable] = []  # of each layer that was called
        self._layer_runs: dict[Hashable, LayerRun] = {}  # by kind
        self._head_runs: dict[HeadWork, TileRun] = {}
        self._shared_bytes = 0
        self._indexer: IndexerShape | None = None  # This is the latest layer's that has one.

        output = self._run_forward()
        if len(self._layer_kinds) != len(self._parts.layers):
            raise ValueError(f"{type(model).__name__} does not run each layer once")
        self._router_loss_peaks = self._measure_router_loss(output.get("aux_loss"))
        if self._parts.head_kind is HeadKind.LANGUAGE:
            self._head_runs = {work: self._measure_head(output["logits"], work) for work in HeadWork}

    def profile_with(self, long: "_ModelRun") -> ModelProfile:
        """Joins this run, at the short length, with the one at the long length."""
        parts = self._parts
        layer_profiles = {}
        for kind, long_run in zip(self._layer_runs, long._layer_runs.values(), strict=True):
            layer_profiles[kind] = self._layer_runs[kind].profile_with(long_run)

        layer_weights = {weight for layer in parts.layers for weight in layer.parameters()}
        embedding_weights = set(parts.decoder.parameters()) - layer_weights
        head = None
        if self._head_runs:
            head = HeadProfile(
                tiles={work: run.profile_with(long._head_runs[work]) for work, run in self._head_runs.items()},
                vocabulary=widest(parts.head),
                tied_weights=_count_trained(embedding_weights & set(parts.head.parameters())),
            )
        return ModelProfile(
            layers=[layer_profiles[kind] for kind in self._layer_kinds],
            head=head,
            itemsize=next(self._model.get_input_embeddings().parameters()).itemsize,
            shared=Line.through(self._shared_bytes, long._shared_bytes),
            embedding_weights=_count_trained(embedding_weights),
            router_loss=Peak.through(self._router_loss_peaks, long._router_loss_peaks),
        )

    def _run_forward(self) -> Any:
        """Runs the model's own forward with stand-ins for its layers, its last norm and its head."""
        parts, forward = self._parts, self._model.forward
        ids = torch.zeros(1, self._tokens, dtype=torch.long, device="meta")
        call = {"input_ids": ids, "position_ids": torch.zeros_like(ids), "use_cache": False, "return_dict": True}
        if "skip_logits" in inspect.signature(forward).parameters:  # Liger-Kernel's forward would fuse its own loss.
            call["skip_logits"] = False
        route = AttentionRoute(_refuse_attention, make_mask=read_mask)
        with ExitStack() as stack:
            stack.enter_context(intercept_attention(parts.configs, route))
            stack.enter_context(global_positions(parts, self._tokens - 1))
            for layer in parts.layers:
                stack.enter_context(patch_call(layer, functools.partial(self._call_layer, layer, whole_call(layer))))
            for norm in parts.norms:  # In a real pass these run in tiles, and keep only their input.
                stack.enter_context(patch_attribute(norm, "forward", lambda hidden, *args, **kwargs: hidden))
            if parts.head_kind is HeadKind.LANGUAGE:
                stack.enter_context(patch_call(parts.head, DeferredLogits))
            stack.enter_context(self._ledger)
            return forward(**call)

    def _call_layer(self, layer: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Measures the first layer of each kind, and returns for every layer what is shaped like its result."""
        if not self._layer_kinds:  # All that is live before the first layer, but for its input, lasts through the pass.
            hidden = tensors_in((args, kwargs))[0]
            self._shared_bytes = max(self._ledger.live - hidden.nbytes, 0)
        kind = _kind_of(layer, args, kwargs)
        self._layer_kinds.append(kind)

        def stand_in(args: Any, kwargs: Any, recording_call: Callable[..., Any]) -> Any:
            if kind not in self._layer_runs:
                self._layer_runs[kind] = LayerRun(
                    self._context, layer, self._tokens, recording_call, args, kwargs, self._indexer
                )
            self._indexer = self._layer_runs[kind].indexer
            result = self._layer_runs[kind].result
            output, *other_outputs = tensors_in(result)
            # Other outputs, such as router logits, are made anew, since each layer's stay until the pass ends.
            fresh = [torch.empty_like(other, requires_grad=other.requires_grad) for other in other_outputs]
            return with_tensors(result, [output.detach().requires_grad_(output.requires_grad), *fresh])

        def run(args: Any, kwargs: Any) -> Any:
            layer_code = functools.partial(call_with_shared_kv, call)
            return with_recordings(layer_code, functools.partial(stand_in, args, kwargs))

        result = with_shared_kv(run, args, kwargs)
        if layer is self._parts.layers[-1]:
            self._ledger.section = _AFTER_LAYERS
        return result

    def _measure_router_loss(self, loss: Any) -> dict[Hashable, float]:
        """Returns the live bytes at each moment of the balance loss's forward and backward, if the model has one."""
        if not isinstance(loss, Tensor):
            return {}
        if loss.requires_grad:
            with self._ledger:
                loss.backward()
        peaks = self._ledger.peaks
        return {
            (section, operator): peaks[section, operator] for section, operator in peaks if section == _AFTER_LAYERS
        }

    def _measure_head(self, logits: DeferredLogits, work: HeadWork) -> TileRun:
        head = self._parts.head
        finish = logits.finisher()
        function = _typical_loss if work is HeadWork.ANY_FUNCTION else Logprobs()
        hidden = logits.hidden[0]
        targets = hidden.new_zeros(len(hidden), dtype=torch.long)
        run = TileRun(list(head.parameters()), self._context.cache)
        run.run(lambda hidden, targets: function(finish(head(hidden)), targets), hidden, targets)
        return run


def _kind_of(layer: nn.Module, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """Returns a key that is equal for two calls of layers that take the same memory and work."""
    hidden = tensors_in((args, kwargs))[0]
    # This is a set because an adapter may reorder the weights.
    weights = frozenset((name, weight.shape, weight.requires_grad) for name, weight in layer.named_parameters())
    masks = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, MaskSpec)]
    sharer = layer if shares_its_kv(layer) else None  # Its result names the entry that it adds.
    return type(layer), hidden.requires_grad, weights, sharer, tuple(masks)


def _typical_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Computes a KL divergence as it is usually written. It stands for a user's function, which may refuse `meta`."""
    logits = logits.float()
    teacher_logits = torch.empty_like(logits)
    log_p = (logits / 2).log_softmax(-1)
    log_q = (teacher_logits / 2).log_softmax(-1)
    return nn.functional.kl_div(log_p, log_q, reduction="none", log_target=True).sum(1, keepdim=True)


def _refuse_attention(call: AttentionCall) -> Tensor:
    raise ValueError("it attends outside its layers")


def _count_trained(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights if weight.requires_grad)
