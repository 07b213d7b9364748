"""This rank's shard of the arguments of a model call."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from deepspeed_alst.activations.plan import TowerMemory
from deepspeed_alst.attention.call import TwoWay
from deepspeed_alst.batch.documents import Documents, find_documents, like
from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.config import Settings
from deepspeed_alst.models.labels import Labels, check_token_ids, read_class_labels, read_token_labels, vocabulary_of
from deepspeed_alst.models.options import pass_through_options
from deepspeed_alst.models.queries import QUERY, TeacherQuery, TokenQuery
from deepspeed_alst.models.state import ModelState
from deepspeed_alst.models.structure.parts import HeadKind, padding_id_of
from deepspeed_alst.models.vision.image_masks import ImageMasks
from deepspeed_alst.models.vision.media import TOKEN_TYPES, Media
from deepspeed_alst.models.vision.rope_axes import rope_positions
from deepspeed_alst.models.vision.tower import Tower
from deepspeed_alst.parallel.groups import Topology


class ShardedInputs:
    """`ShardedInputs` hold one call's batch as this rank sees it. Building them checks it, and runs no collective.

    Attributes:
        findings: What is known about the model in its present state.
        query: What the caller asks for in place of logits, if anything.
        layout: Which rank has which of the batch's tokens.
        tower: The model's vision tower, if it has one.
        media: The batch's images and videos, by modality.
        runs_tower: Whether the tower runs in this pass. It must also run where only other replicas have media.
        positions: Each token's position in its document, `[1, shard]`.
        last_position: The largest position in the whole batch, on any rotary axis.
        token_types: The whole batch's token types, `[batch, seq]`, by the name of their argument.
        two_way: The runs of image tokens that attend to each other in both directions.
        options: The arguments that are not sharded.
        kwargs: All arguments for the model's own forward on this shard.
        labels: What the head is to compute.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        state: ModelState,
        call: Mapping[str, Any],
        parameter_names: set[str],
        topology: Topology,
        settings: Settings,
    ) -> None:
        """`call` holds the call's arguments by name, and `parameter_names` are those that `forward` declares."""
        self.findings = state.findings.current(model)
        self.query: TokenQuery | TeacherQuery | None = call.get(QUERY)
        call = _normalized(call)
        documents = find_documents(call)
        self.layout = Layout(documents, topology)
        self.device = next(model.get_input_embeddings().parameters()).device

        self.tower = self.findings.get("tower", lambda: Tower.of(model))
        self.media: dict[str, Media] = {}
        if self.tower:
            self.media = self.tower.read_media(call, documents, settings.allow_unverified_model, state.splits_frames)
        self.runs_tower = bool(self.media)
        self.two_way = TwoWay()

        self.token_types: dict[str, Tensor] = {}
        for name in TOKEN_TYPES:
            if name in call and name in parameter_names:
                self.token_types[name] = like(call[name], self.layout.real, name)
        shards = {name: self.layout.shard(types) for name, types in self.token_types.items()}
        shards |= self._shard_tokens(model, call)

        self.positions = self.layout.shard(documents.positions).to(self.device)
        axes = self._rotary_axes(call, documents)
        if axes is None:
            self.last_position = int(documents.positions.max())
            shards["position_ids"] = self.positions
        else:
            self.last_position = int(axes.max())
            shards["position_ids"] = self._shard_axes(axes)

        handled = set(shards)
        if self.tower:
            handled |= self.tower.media_arguments()
        other_arguments = {name: value for name, value in call.items() if name not in handled}
        self.options = pass_through_options(model, other_arguments, parameter_names)
        self.kwargs = {name: shard.to(self.device) for name, shard in shards.items()} | self.options

        self.labels = self._read_labels(model, call, documents, settings.loss_reduction)

    @property
    def has_labels(self) -> bool:
        """Tells whether the call gave a language model labels for its tokens."""
        return self.labels.tokens is not None

    @property
    def kept_slots(self) -> Tensor | None:
        """Returns the slots of the tokens that get logits, `[batch, kept]`, or None if all tokens do."""
        return self.labels.kept_slots

    def tower_memory(self) -> TowerMemory:
        """Returns the memory that the vision tower needs on this rank."""
        if not (self.tower and self.media):
            return TowerMemory()
        return self.tower.need_on_rank(self.media.values(), self.layout)

    def attend_two_ways(self, argument: str, masks: ImageMasks) -> None:
        """Lets the tokens of an image see each other in both directions, as the token types under `argument` say.

        Our attention takes these token types. The model does not get them, as it would build a mask from them.
        """
        del self.kwargs[argument]
        self.two_way = TwoWay(self.layout.runs(self.token_types[argument] != 0), masks.layers)
        longest_image = max(map(len, self.two_way.runs), default=0)
        if longest_image > masks.max_image_tokens:
            raise ValueError(
                f"An image of {longest_image} tokens would see past the model's sliding window of "
                f"{masks.max_image_tokens}, which cannot be sharded. Have the processor make fewer tokens of an image."
            )

    def trial_arguments(self, ids: Tensor, positions: Tensor) -> dict[str, Any]:
        """Returns the arguments of a call like this one on other text. `ids` and `positions` are `[1, tokens]`."""
        arguments = {"input_ids": ids, "position_ids": positions}
        for name in self.token_types:
            if name in self.kwargs:
                arguments[name] = torch.zeros_like(ids)
        if self.has_labels and self.query is None:
            arguments["labels"] = ids
        return arguments | self.options

    def _shard_tokens(self, model: PreTrainedModel, call: Mapping[str, Any]) -> dict[str, Tensor]:
        if "input_ids" not in call:
            return {"inputs_embeds": self.layout.shard(call["inputs_embeds"])}
        ids = call["input_ids"].cpu()
        is_text = self.layout.real.clone()
        for media in self.media.values():  # A placeholder's id may lie past the vocabulary.
            is_text.view(-1)[media.slots] = False
        check_token_ids(ids[is_text], "input_ids", getattr(model.get_input_embeddings(), "num_embeddings", None))
        return {"input_ids": self.layout.shard(ids)}

    def _rotary_axes(self, call: Mapping[str, Any], documents: Documents) -> Tensor | None:
        """Returns the whole batch's positions as `[axes, batch, seq]`, or None if they have only one axis."""
        given = call.get("position_ids")
        if given is not None and given.dim() == 3:
            return given
        if self.tower and self.media:
            return rope_positions(self.tower, call, documents)
        return None

    def _shard_axes(self, axes: Tensor) -> Tensor:
        """Turns `[axes, batch, seq]` into this rank's `[axes, 1, shard]`."""
        like(axes[0], self.layout.real, "Each axis of position_ids")
        return self.layout.shard(axes.cpu().movedim(0, -1)).movedim(-1, 0).contiguous()

    def _read_labels(
        self, model: PreTrainedModel, call: Mapping[str, Any], documents: Documents, reduction: str
    ) -> Labels:
        parts = self.findings.parts
        if parts.head_kind is HeadKind.LANGUAGE:
            vocabulary = self.findings.get("vocabulary", lambda: vocabulary_of(parts.head))
            return read_token_labels(call, documents, self.layout, reduction, vocabulary)
        if self.query is not None:
            raise ValueError(f"{type(model).__name__} has no language-model head, so no logits for each token.")
        if parts.head_kind is HeadKind.NONE:
            return Labels()
        return read_class_labels(call, documents, parts.head_kind, padding_id_of(model), self.device)


def _normalized(call: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the call without its query and its arguments that are None. Labels of the query become the call's."""
    arguments = {name: value for name, value in call.items() if value is not None}
    if "pixel_values_images" in arguments:  # Video-LLaVA's processor still uses this older name.
        arguments["pixel_values"] = arguments.pop("pixel_values_images")
    query = arguments.pop(QUERY, None)
    if isinstance(query, TokenQuery) and query.labels is not None:
        arguments["labels"] = query.labels
    return arguments
