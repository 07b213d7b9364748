"""Checking the arguments of a model call, and taking this rank's part of them."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import slice_logits_to_keep

from deepspeed_alst.batch.documents import BOUNDARY_KEYS, IGNORE, Documents, find_documents, like
from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.models.parts import HeadKind, find_parts
from deepspeed_alst.models.queries import QUERY, TeacherQuery, TokenQuery
from deepspeed_alst.parallel.groups import Topology
from deepspeed_alst.trees import Opaque, tensors_in, with_tensors
from deepspeed_alst.upstream.torch import tree_leaves

_MEDIA = re.compile("pixel|image|video|audio|input_features|input_values|encoder_hidden|cross_attention")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_CONSUMED = (
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", *BOUNDARY_KEYS),
    *("labels", "shift_labels", "ignore_index", "num_items_in_batch", "logits_to_keep", "return_dict", "use_cache"),
)

Shards = dict[str, Tensor]
# `shard(model, call, named, layout)` takes some of a call's whole arguments, and returns what the model's forward gets
# for them on this rank, by name. `named` are that forward's parameters. It runs no collective.
InputSharder = Callable[[PreTrainedModel, Mapping[str, Any], set[str], Layout], Shards]


class ShardedInputs:
    """One call's batch, as this rank's shard. Building it runs no collective."""

    def __init__(
        self, model: PreTrainedModel, call: Mapping[str, Any], named: set[str], topology: Topology, reduction: str
    ) -> None:
        call = {key: value for key, value in call.items() if value is not None}
        self.query: TokenQuery | TeacherQuery | None = call.pop(QUERY, None)
        if isinstance(self.query, TokenQuery) and self.query.labels is not None:
            call["labels"] = self.query.labels
        documents = find_documents(call)
        self.layout = layout = Layout(documents, topology)
        self.last_position = int(documents.positions.max())
        self.device = next(model.get_input_embeddings().parameters()).device

        shards = {"position_ids": layout.shard(documents.positions)}
        for shard_input in INPUT_SHARDERS:
            shards |= shard_input(model, call, named, layout)
        self.options = _options(model, {key: value for key, value in call.items() if key not in shards}, named)
        self.kwargs = {key: shard.to(self.device) for key, shard in shards.items()} | self.options

        self.kept_slots: Any = None  # Those that get logits, unless all do.
        self.targets = self.weights = torch.empty(0)
        self.count, self.divisor, self.has_labels = 0, call.get("num_items_in_batch"), False
        self.class_labels: Tensor | None = None
        self.padding_id = getattr(model.config.get_text_config(), "pad_token_id", None)
        parts = find_parts(model)
        if parts.head_kind is HeadKind.LANGUAGE:
            self._read_targets(call, documents, reduction, getattr(parts.head, "out_features", None))
        elif self.query is not None:
            raise ValueError(f"{type(model).__name__} has no language-model head, so no logits for each token.")
        elif parts.head_kind is not HeadKind.NONE:
            self._read_classes(call, documents, parts.head_kind)

    def _read_targets(self, call: dict[str, Any], documents: Documents, reduction: str, vocabulary: int | None) -> None:
        layout = self.layout
        kept = slice_logits_to_keep(layout.all_slots()[..., None], _on_cpu(call.get("logits_to_keep", 0)))[..., 0]
        self.has_labels = "labels" in call or "shift_labels" in call
        if self.has_labels:
            if kept.shape != documents.real.shape:
                raise ValueError("logits_to_keep cannot be combined with labels. Set unwanted labels to -100 instead.")
            targets = documents.targets(call.get("labels"), call.get("shift_labels"), call.get("ignore_index", IGNORE))
            _check_range(targets[targets != IGNORE], "labels", vocabulary, ", or -100 to skip")
            weights, self.count = documents.weights(targets, reduction)
            self.targets, self.weights = layout.shard(targets, IGNORE)[0], layout.shard(weights)[0]
        if self.count and self.divisor is not None and not self.divisor > 0:
            raise ValueError(f"num_items_in_batch is {self.divisor}, but this batch alone has {self.count} labels.")
        if kept.shape != documents.real.shape or not torch.equal(kept, layout.all_slots()):
            self.kept_slots = kept

    def _read_classes(self, call: dict[str, Any], documents: Documents, kind: HeadKind) -> None:
        if "labels" in call:
            self.class_labels = call["labels"].to(self.device)
        if kind is HeadKind.POOLED:
            self.kept_slots = documents.last_tokens(call.get("input_ids"), self.padding_id)
        elif "labels" in call:
            documents.check_padding(like(call["labels"], documents.real, "labels"))

    def text_call(self, ids: Tensor, positions: Tensor) -> dict[str, Any]:
        """The arguments of a call like this one on other tokens, `[1, tokens]`."""
        types = {key: torch.zeros_like(ids) for key in _TOKEN_TYPES if key in self.kwargs.keys() - self.options}
        labels = {"labels": ids} if self.has_labels and self.query is None else {}
        return {"input_ids": ids, "position_ids": positions, **types, **labels, **self.options}


def _shard_tokens(model: PreTrainedModel, call: Mapping[str, Any], named: set[str], layout: Layout) -> Shards:
    if "input_ids" not in call:
        return {"inputs_embeds": layout.shard(call["inputs_embeds"])}
    ids = call["input_ids"].cpu()
    _check_range(ids[layout.real], "input_ids", getattr(model.get_input_embeddings(), "num_embeddings", None), "")
    return {"input_ids": layout.shard(ids)}


def _shard_token_types(model: PreTrainedModel, call: Mapping[str, Any], named: set[str], layout: Layout) -> Shards:
    shards = {key: layout.shard(like(call[key], layout.real, key)) for key in _TOKEN_TYPES if key in named & {*call}}
    for key in shards if model.config.get_text_config() is not model.config else ():
        if call[key].any():
            raise ValueError(f"{key} marks image or audio tokens. Only text can be sharded.")
    return shards


INPUT_SHARDERS: tuple[InputSharder, ...] = (_shard_tokens, _shard_token_types)


class _Unsharded(Opaque):
    """Stands in for a tensor that no sharder knows. It may be a user's own column, so only using it is an error."""

    argument: str

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        used = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        raise _cannot_shard(used.argument)


def _unsharded(argument: str) -> Tensor:
    stand_in = torch.empty(0).as_subclass(_Unsharded)
    stand_in.argument = argument
    return stand_in


def _cannot_shard(argument: str) -> ValueError:
    return ValueError(f"The argument {argument} cannot be sharded. Remove it from the batch.")


def _options(model: PreTrainedModel, call: Mapping[str, Any], named: set[str]) -> dict[str, Any]:
    """The arguments that are passed on unchanged."""
    if call.get("output_attentions", getattr(model.config, "output_attentions", False)):
        raise ValueError("output_attentions needs a sequence-by-sequence matrix, which is never built. Turn it off.")
    options = {"use_cache": False, "return_dict": True}
    if "skip_logits" in named:  # Liger-Kernel's forward would compute the loss on this shard alone.
        options["skip_logits"] = False
    for key, value in call.items():
        holds_tensor = bool(tensors_in(value))
        if key in _CONSUMED or key in options:
            continue
        if holds_tensor and _MEDIA.search(key):
            raise ValueError(f"{key} is image, audio or encoder input. Only text can be sharded; remove it.")
        if holds_tensor and key in named:
            raise _cannot_shard(key)
        options[key] = with_tensors(value, [_unsharded(key) for _ in tensors_in(value)]) if holds_tensor else value
    return options


def _check_range(ids: Tensor, name: str, vocabulary: int | None, also: str) -> None:
    if ids.is_floating_point():
        raise ValueError(f"{name} must hold integers, not {ids.dtype}.")
    outside = ids[(ids < 0) | (ids >= (vocabulary or torch.inf))]
    if len(outside):
        raise ValueError(
            f"{name} holds {int(outside[0])}, outside the model's vocabulary of {vocabulary}. Use ids from 0 up{also}, "
            "and check that the tokenizer belongs to this model."
        )


def _on_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value
