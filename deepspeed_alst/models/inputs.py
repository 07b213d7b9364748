"""Checking the arguments of a model call, and taking this rank's part of them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import slice_logits_to_keep

from deepspeed_alst.activations.plan import TowerNeed
from deepspeed_alst.attention.sharded import TwoWay
from deepspeed_alst.batch.documents import BOUNDARY_KEYS, IGNORE, MEDIA, Documents, find_documents, like
from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.config import Settings
from deepspeed_alst.models.checks.stand_ins import is_plain
from deepspeed_alst.models.queries import QUERY, TeacherQuery, TokenQuery
from deepspeed_alst.models.state import Findings
from deepspeed_alst.models.structure.parts import HeadKind
from deepspeed_alst.models.vision.image_masks import ImageMasks
from deepspeed_alst.models.vision.media import TOKEN_TYPES
from deepspeed_alst.models.vision.rope_axes import rope_positions
from deepspeed_alst.models.vision.tower import Tower
from deepspeed_alst.parallel.groups import Topology
from deepspeed_alst.trees import Opaque, tensors_in, with_tensors
from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.upstream.torch import tree_leaves

_CONSUMED = (
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", *BOUNDARY_KEYS),
    *("labels", "shift_labels", "ignore_index", "num_items_in_batch", "logits_to_keep", "return_dict", "use_cache"),
)


class ShardedInputs:
    """One call's batch, as this rank's shard. Building it runs no collective."""

    def __init__(
        self,
        model: PreTrainedModel,
        findings: Findings,
        call: Mapping[str, Any],
        named: set[str],
        topology: Topology,
        settings: Settings,
    ) -> None:
        self.findings = findings
        call = {key: value for key, value in call.items() if value is not None}
        if "pixel_values_images" in call:  # Video-LLaVA's processor still uses this older name.
            call["pixel_values"] = call.pop("pixel_values_images")
        self.query: TokenQuery | TeacherQuery | None = call.pop(QUERY, None)
        if isinstance(self.query, TokenQuery) and self.query.labels is not None:
            call["labels"] = self.query.labels
        documents = find_documents(call)
        self.layout = layout = Layout(documents, topology)
        self.device = next(model.get_input_embeddings().parameters()).device

        self.tower, self.two_way = findings.get("tower", lambda: Tower.of(model)), TwoWay()
        self.media = self.tower.read(call, documents, settings.allow_unverified_model) if self.tower else {}
        self.runs_tower = bool(self.media)  # It must also run where only other replicas have media.

        self.positions = layout.shard(documents.positions).to(self.device)
        self.token_types = {key: like(call[key], layout.real, key) for key in TOKEN_TYPES if key in named & {*call}}
        shards = {key: layout.shard(value) for key, value in self.token_types.items()} | self._tokens(model, call)
        shards["position_ids"] = self._positions(call, documents)
        taken = {*shards, *(self.tower.arguments() if self.tower else ())}
        self.options = _options(model, {key: value for key, value in call.items() if key not in taken}, named)
        self.kwargs = {key: shard.to(self.device) for key, shard in shards.items()} | self.options

        self.kept_slots: Any = None  # Those that get logits, unless all do.
        self.targets = self.weights = torch.empty(0)
        self.count, self.divisor, self.has_labels = 0, call.get("num_items_in_batch"), False
        self.class_labels: Tensor | None = None
        self.padding_id = getattr(model.config.get_text_config(), "pad_token_id", None)
        parts = findings.parts
        if parts.head_kind is HeadKind.LANGUAGE:
            vocabulary = findings.get("vocabulary", lambda: _vocabulary(parts.head))
            self._read_targets(call, documents, settings.loss_reduction, vocabulary)
        elif self.query is not None:
            raise ValueError(f"{type(model).__name__} has no language-model head, so no logits for each token.")
        elif parts.head_kind is not HeadKind.NONE:
            self._read_classes(call, documents, parts.head_kind)

    def _tokens(self, model: PreTrainedModel, call: Mapping[str, Any]) -> dict[str, Tensor]:
        if "input_ids" not in call:
            return {"inputs_embeds": self.layout.shard(call["inputs_embeds"])}
        ids, is_text = call["input_ids"].cpu(), self.layout.real.clone()
        for media in self.media.values():  # A placeholder may lie past the vocabulary.
            is_text.view(-1)[media.slots] = False
        _check_range(ids[is_text], "input_ids", getattr(model.get_input_embeddings(), "num_embeddings", None), "")
        return {"input_ids": self.layout.shard(ids)}

    def _positions(self, call: Mapping[str, Any], documents: Documents) -> Tensor:
        """`[1, shard]`, or `[axes, 1, shard]`. It also sets `last_position`."""
        axes = call.get("position_ids")
        if axes is None or axes.dim() != 3:
            axes = rope_positions(self.tower, call, documents) if self.tower and self.media else None
        self.last_position = int((documents.positions if axes is None else axes).max())
        if axes is None:
            return self.positions
        like(axes[0], documents.real, "Each axis of position_ids")
        return self.layout.shard(axes.cpu().movedim(0, -1)).movedim(-1, 0).contiguous()

    def attend_two_ways(self, argument: str, masks: ImageMasks) -> None:
        """The attention takes this argument's token types, and the model does not, as it would build a mask."""
        del self.kwargs[argument]
        self.two_way = TwoWay(self.layout.runs(self.token_types[argument] != 0), masks.layers)
        if (longest := max(map(len, self.two_way.runs), default=0)) > masks.longest:
            raise ValueError(
                f"An image of {longest} tokens would see past the model's sliding window of {masks.longest}, which "
                "cannot be sharded. Have the processor make fewer tokens of an image."
            )

    def tower_need(self) -> TowerNeed:
        """This rank's."""
        group, patches, encoded, owned = self.layout.topology.sequence, list[int](), 0, 0
        for media in self.media.values():
            mine = [media.patches[item] for item in media.share(group.rank, group.size)]
            patches, encoded = patches + mine, encoded + len(media.slots) * sum(mine) // sum(media.patches)
            owned += int((self.layout.owners(media.slots) == group.rank).sum())
        if not (self.tower and self.media):
            return TowerNeed()
        return self.tower.need(sum(patches), max(patches, default=0), max(encoded, owned))

    def _read_targets(self, call: dict[str, Any], documents: Documents, reduction: str, vocabulary: int | None) -> None:
        layout = self.layout
        kept = slice_logits_to_keep(layout.all_slots()[..., None], _on_cpu(call.get("logits_to_keep", 0)))[..., 0]
        self.has_labels = "labels" in call or "shift_labels" in call
        if self.has_labels:
            if kept.shape != documents.real.shape:
                raise ValueError("logits_to_keep cannot be combined with labels. Set unwanted labels to -100 instead.")
            targets = documents.targets(call)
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
        types = {key: torch.zeros_like(ids) for key in TOKEN_TYPES if key in self.kwargs.keys() - self.options}
        labels = {"labels": ids} if self.has_labels and self.query is None else {}
        return {"input_ids": ids, "position_ids": positions, **types, **labels, **self.options}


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
        if holds_tensor and MEDIA.search(key):
            raise ValueError(
                f"{key} cannot be sharded. Audio and cross-attention are refused, and images need a model from "
                "AutoModelForImageTextToText."
            )
        if holds_tensor and key in named:
            raise _cannot_shard(key)
        options[key] = with_tensors(value, [_unsharded(key) for _ in tensors_in(value)]) if holds_tensor else value
    return options


def _vocabulary(head: torch.nn.Module) -> int | None:
    """PEFT gives a tied copy of the head its sizes in the wrong order, so the weight is asked where it is plain."""
    # ZeRO-3 would gather a weight that is looked up by name.
    weight = next((each for each in head.parameters() if len(whole_shape(each)) == 2), None)
    if weight is not None and is_plain(weight) and hasattr(head, "out_features"):
        return whole_shape(weight)[0]
    return getattr(head, "out_features", None)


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
