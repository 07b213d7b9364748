"""Makes documents with random images and videos, laid out as a processor would, since a tiny model has no processor."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.models.vision.media import PIXELS, TOKEN_TYPES, arguments_of, item_dim
from deepspeed_alst.models.vision.tower import Tower
from deepspeed_alst.trees import tensors_in
from deepspeed_alst.verifier.pixel_layouts import VIDEO_FRAMES, candidate_layouts
from deepspeed_alst.verifier.shrink import VOCABULARY

ModelArguments = dict[str, Tensor]
_TEXT_TYPE = 0
_TOKEN_TYPE_OF = {"image": 1, "video": 2}
_FIRST_TEXT_ID = 3  # In a shrunken config, lower ids belong to placeholders and other special tokens.
_PER_TOKEN_ARGUMENTS = ("input_ids", "labels", *TOKEN_TYPES)


class Samples:
    """`Samples` makes random documents with text, images and videos for one shrunken model."""

    def __init__(self, model: PreTrainedModel) -> None:
        tower = Tower.of(model)
        if tower is None:
            raise ValueError("it has no get_image_features")
        self._tower = tower
        self._tower_config = getattr(model.config, "vision_config", model.config)
        self._token_type_names = [name for name in TOKEN_TYPES if name in arguments_of(type(model).forward)]
        self._generator = torch.Generator().manual_seed(0)
        self._items_made = 0

    def document(self, *parts: int | str) -> ModelArguments:
        """Returns a batch of one document. Each part is a number of text tokens, "image" or "video"."""
        ids: list[int] = []
        token_types: list[int] = []
        items = []
        for part in parts:
            if isinstance(part, int):
                ids += torch.randint(_FIRST_TEXT_ID, VOCABULARY, (part,), generator=self._generator).tolist()
                token_types += [_TEXT_TYPE] * part
                continue
            item, feature_count = self._random_item(part)
            items.append(item)
            placeholder_id = self._tower.placeholder_id(part) or 0
            for length in self._placeholder_runs(item, feature_count):  # A text token ends each run.
                ids += [placeholder_id] * length + [_FIRST_TEXT_ID]
                token_types += [_TOKEN_TYPE_OF[part]] * length + [_TEXT_TYPE]

        input_ids = torch.tensor([ids])
        types = torch.tensor([token_types])
        document = {"input_ids": input_ids, "labels": input_ids.masked_fill(types != _TEXT_TYPE, IGNORE)}
        return document | dict.fromkeys(self._token_type_names, types) | _joined_media(items)

    def can_mix_images_and_videos(self) -> bool:
        """Tells whether one batch can hold both, which needs a placeholder for each."""
        return self._tower.placeholder_id("image") != self._tower.placeholder_id("video")

    def _placeholder_runs(self, item: ModelArguments, feature_count: int) -> list[int]:
        """Returns the lengths of the runs of placeholders that stand for one item."""
        if self._has_text_between_frames(item, feature_count):
            return [feature_count // VIDEO_FRAMES] * VIDEO_FRAMES
        return [feature_count]

    def _has_text_between_frames(self, item: ModelArguments, feature_count: int) -> bool:
        """Tells whether the processor would put a timestamp between frames. The model's positions then rely on it."""
        if "num_frames_per_video" in item or "target_sizes_videos" in item:
            return True
        get_rope_index = self._tower.get_rope_index
        if "video_grid_thw" not in item or get_rope_index is None:
            return False
        one_run = torch.tensor([[_TOKEN_TYPE_OF["video"]] * feature_count + [_TEXT_TYPE]])
        try:
            get_rope_index(one_run, one_run, video_grid_thw=item["video_grid_thw"])
        except (RuntimeError, StopIteration):
            return True
        return False

    @torch.no_grad()
    def _random_item(self, modality: str) -> tuple[ModelArguments, int]:
        """Returns a random image or video in the first layout that the tower takes, and its number of features."""
        encoder: Any = self._tower.encoder(modality)
        self._items_made += 1
        first_error = None
        for layout in candidate_layouts(self._tower_config, modality, arguments_of(encoder), self._items_made):
            pixels = torch.randn(layout.shape, generator=self._generator)
            try:
                features = tensors_in(encoder(pixels, **layout.arguments, return_dict=True).pooler_output)
                feature_count = sum(tensor[..., 0].numel() for tensor in features)
                return {PIXELS[modality]: pixels, **layout.arguments}, feature_count
            except Exception as error:
                first_error = first_error or error
        raise ValueError(f"its tower takes none of the usual layouts ({first_error!r})")


def with_other_ending(document: ModelArguments, tokens: int) -> ModelArguments:
    """Returns a copy of a document in which the last `tokens`, which must be text, have other ids."""
    ids, labels = document["input_ids"].clone(), document["labels"].clone()
    ids[:, -tokens:] = labels[:, -tokens:] = (ids[:, -tokens:] + 1).clamp(max=VOCABULARY - 1)
    return {**document, "input_ids": ids, "labels": labels}


def collate_packed(documents: Sequence[ModelArguments]) -> ModelArguments:
    """Returns a batch with all documents in one row, and `position_ids` that restart at each."""
    batch = _joined_media(documents)
    for name in _PER_TOKEN_ARGUMENTS:
        if name in documents[0]:
            batch[name] = torch.cat([document[name] for document in documents], 1)
    batch["position_ids"] = torch.cat([torch.arange(document["input_ids"].shape[1]) for document in documents])[None]
    return batch


def collate_padded(documents: Sequence[ModelArguments], side: str = "right") -> ModelArguments:
    """Returns a batch with one row for each document, padded on this side, and an `attention_mask`."""
    batch = _joined_media(documents)
    for name in _PER_TOKEN_ARGUMENTS:
        if name in documents[0]:
            rows = [document[name][0] for document in documents]
            padding_value = IGNORE if name == "labels" else 0
            batch[name] = pad_sequence(rows, batch_first=True, padding_value=padding_value, padding_side=side)
    masks = [torch.ones_like(document["input_ids"][0]) for document in documents]
    batch["attention_mask"] = pad_sequence(masks, batch_first=True, padding_side=side)
    return batch


def _joined_media(batches: Sequence[Mapping[str, Tensor]]) -> ModelArguments:
    """Concatenates the arguments of these batches that describe images and videos."""
    names = sorted({name for batch in batches for name in batch if name not in _PER_TOKEN_ARGUMENTS})
    joined = {}
    for name in names:
        dim = item_dim(names) if name in PIXELS.values() else 0
        joined[name] = torch.cat([batch[name] for batch in batches if name in batch], dim)
    return joined
