"""Reads and checks the arguments of a model call, before they are divided among the ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from deepspeed_alst.batch.documents import find_documents, like
from deepspeed_alst.config import Settings
from deepspeed_alst.models.labels import check_token_ids
from deepspeed_alst.models.options import pass_through_options
from deepspeed_alst.models.queries import QUERY, TeacherQuery, TokenQuery
from deepspeed_alst.models.state import ModelState
from deepspeed_alst.models.structure.parts import HeadKind
from deepspeed_alst.models.vision.image_masks import ImageMasks
from deepspeed_alst.models.vision.media import TOKEN_TYPES, Media
from deepspeed_alst.models.vision.rope_axes import rope_positions
from deepspeed_alst.models.vision.tower import Tower


class WholeBatch:
    """A `WholeBatch` holds one call's batch, which is the same on all ranks of a group. Building it runs no collective.

    Attributes:
        findings: What is known about the model in its present state.
        query: What the caller asks for in place of logits, if anything.
        arguments: The call's arguments by name, without the query and without those that are None.
        documents: The batch's padding, documents and plain positions.
        tower: The model's vision tower, if it has one.
        media: The batch's images and videos, by modality.
        ids: The token ids on the CPU, `[batch, seq]`, or None if the call has `inputs_embeds`.
        axes: The positions as `[axes, batch, seq]` on the CPU, or None if they have only one axis.
        token_types: The token types that the model gets, `[batch, seq]`, by the name of their argument.
        two_way: `[batch, seq]`, true on image tokens that attend to each other in both directions, or None.
        image_masks: The layers in which they do so.
        options: The arguments that are not sharded.
        has_labels: Whether the call gave a language model labels for its tokens.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        state: ModelState,
        call: Mapping[str, Any],
        parameter_names: set[str],
        settings: Settings,
    ) -> None:
        """`call` holds the call's arguments by name, and `parameter_names` are those that `forward` declares."""
        self.findings = state.findings.current(model)
        self.query: TokenQuery | TeacherQuery | None = call.get(QUERY)
        self.arguments = call = _normalized(call)
        self.documents = find_documents(call)
        self.device = next(model.get_input_embeddings().parameters()).device

        self.tower = self.findings.get("tower", lambda: Tower.of(model))
        self.media: dict[str, Media] = {}
        if self.tower:
            allow_unverified = settings.allow_unverified_model
            self.media = self.tower.read_media(call, self.documents, allow_unverified, state.splits_frames)
        self.token_types: dict[str, Tensor] = {}
        for name in TOKEN_TYPES:
            if name in call and name in parameter_names:
                self.token_types[name] = like(call[name], self.documents.real, name)
        self.two_way: Tensor | None = None
        self.image_masks: ImageMasks | None = None
        self.ids = self._checked_ids(model)
        self.axes = self._rotary_axes()

        handled = set(self.token_types)
        if self.tower:
            handled |= self.tower.media_arguments()
        other_arguments = {name: value for name, value in call.items() if name not in handled}
        self.options = pass_through_options(model, other_arguments, parameter_names)

        predicts_tokens = self.findings.parts.head_kind is HeadKind.LANGUAGE
        if self.query is not None and not predicts_tokens:
            raise ValueError(f"{type(model).__name__} has no language-model head, so no logits for each token.")
        self.has_labels = predicts_tokens and ("labels" in call or "shift_labels" in call)

    def attend_two_ways(self, argument: str, masks: ImageMasks) -> None:
        """Lets the tokens of an image see each other in both directions, as the token types under `argument` say.

        Our attention takes these token types. The model does not get them, as it would build a mask from them.
        """
        self.two_way = self.token_types.pop(argument) != 0
        self.image_masks = masks

    def trial_arguments(self, ids: Tensor, positions: Tensor) -> dict[str, Any]:
        """Returns the arguments of a call like this one on other text. `ids` and `positions` are `[1, tokens]`."""
        arguments = {"input_ids": ids, "position_ids": positions}
        for name in self.token_types:
            arguments[name] = torch.zeros_like(ids)
        if self.has_labels and self.query is None:
            arguments["labels"] = ids
        return arguments | self.options

    def _checked_ids(self, model: PreTrainedModel) -> Tensor | None:
        if "input_ids" not in self.arguments:
            return None
        ids = self.arguments["input_ids"].cpu()
        is_text = self.documents.real.clone()
        for media in self.media.values():  # A placeholder's id may lie past the vocabulary.
            is_text.view(-1)[media.slots] = False
        check_token_ids(ids[is_text], "input_ids", getattr(model.get_input_embeddings(), "num_embeddings", None))
        return ids

    def _rotary_axes(self) -> Tensor | None:
        given = self.arguments.get("position_ids")
        if given is not None and given.dim() == 3:
            like(given[0], self.documents.real, "Each axis of position_ids")
            return given.cpu()
        if self.tower and self.media:
            return rope_positions(self.tower, self.arguments, self.documents)
        return None


def _normalized(call: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the call without its query and its arguments that are None. Labels of the query become the call's."""
    arguments = {name: value for name, value in call.items() if value is not None}
    if "pixel_values_images" in arguments:  # Video-LLaVA's processor still uses this older name.
        arguments["pixel_values"] = arguments.pop("pixel_values_images")
    query = arguments.pop(QUERY, None)
    if isinstance(query, TokenQuery) and query.labels is not None:
        arguments["labels"] = query.labels
    return arguments
