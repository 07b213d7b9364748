"""Documents with random images and videos, laid out as a family's processor would, for a tiny model that has none."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.models.vision.media import PIXELS, TOKEN_TYPES, arguments_of, item_dim
from deepspeed_alst.models.vision.tower import Tower
from deepspeed_alst.trees import tensors_in
from deepspeed_alst.verifier.shrink import VOCABULARY

Batch = dict[str, Tensor]
_TYPES = {"image": 1, "video": 2}
_PER_TOKEN = ("input_ids", "labels", *TOKEN_TYPES)
_FRAMES = 3
_SIDES = ((2, 3), (1, 1), (3, 2), (2, 2))  # in tokens, where sizes are free


class Samples:
    def __init__(self, model: PreTrainedModel, seed: int = 0) -> None:
        tower = Tower.of(model)
        if tower is None:
            raise ValueError("it has no get_image_features")
        self._tower, self._config, self._made = tower, getattr(model.config, "vision_config", model.config), 0
        self._named, self._random = arguments_of(type(model).forward), torch.Generator().manual_seed(seed)

    def document(self, *parts: int | str) -> Batch:
        """Each part is a number of text tokens, "image" or "video"."""
        ids, types, items = [], [], []
        for part in parts:
            if isinstance(part, int):
                ids.append(torch.randint(3, VOCABULARY, (part,), generator=self._random))
                types.append(torch.zeros(part, dtype=torch.long))
                continue
            item, count = self._item(part)
            items.append(item)
            for run in self._runs(count, item):
                ids += [torch.full((run,), self._tower.placeholder(part) or 0), torch.tensor([3])]
                types += [torch.full((run,), _TYPES[part]), torch.tensor([0])]
        tokens, kinds = torch.cat(ids)[None], torch.cat(types)[None]
        typed = {key: kinds for key in TOKEN_TYPES if key in self._named}
        return {"input_ids": tokens, "labels": tokens.masked_fill(kinds > 0, IGNORE), **typed, **_joined(items)}

    def mix(self, *modalities: str) -> bool:
        """Whether one batch can hold these, as each has a placeholder of its own."""
        return len({*map(self._tower.placeholder, modalities)}) == len({*modalities})

    def _runs(self, count: int, item: Batch) -> list[int]:
        """Some processors put a timestamp between frames, and their models' positions count on it."""
        if {"num_frames_per_video", "target_sizes_videos"} & {*item}:
            return [count // _FRAMES] * _FRAMES
        if "video_grid_thw" in item and hasattr(self._tower.owner, "get_rope_index"):
            types, index = torch.tensor([[2] * count + [0]]), self._tower.owner.get_rope_index
            try:
                index(types, types, video_grid_thw=item["video_grid_thw"])  # type: ignore[operator]
            except (RuntimeError, StopIteration):
                return [count // _FRAMES] * _FRAMES
        return [count]

    @torch.no_grad()
    def _item(self, modality: str) -> tuple[Batch, int]:
        """The first layout that the tower takes, and its number of features."""
        encoder: Any = self._tower.encoder(modality)
        self._made += 1
        fault = None
        for shape, sides in self._layouts(modality, arguments_of(encoder)):
            pixels = torch.randn(shape, generator=self._random)
            try:
                features = tensors_in(encoder(pixels, **sides, return_dict=True).pooler_output)
                return {PIXELS[modality]: pixels, **sides}, sum(part[..., 0].numel() for part in features)
            except Exception as error:
                fault = fault or error
        raise ValueError(f"its tower takes none of the usual layouts ({fault!r})")

    def _layouts(self, modality: str, names: Sequence[str]) -> Iterator[tuple[tuple[int, ...], Batch]]:
        config, frames = self._config, _FRAMES if modality == "video" else 1
        patch, side = (
            _first(getattr(config, key, default)) for key, default in (("patch_size", 4), ("image_size", 16))
        )
        if (grid := f"{modality}_grid_thw") in names:
            merge = _first(getattr(config, "spatial_merge_size", None) or getattr(config, "merge_kernel_size", 2))
            height, width = (merge * each for each in _SIDES[self._made % len(_SIDES)])
            depth, rows = (
                getattr(config, "temporal_patch_size", getattr(config, "patch_temporal", 1)),
                frames * height * width,
            )
            sides = {grid: torch.tensor([[frames, height, width]])}
            sides |= {name: torch.tensor([merge]) for name in names if name.endswith("merge_sizes")}
            for shape in ((3 * depth * patch**2,), (3, patch, patch), (3 * patch**2,), (depth, patch, patch, 3)):
                yield (rows, *shape), sides
            return
        for name in (name for name in names if name.startswith("target_sizes")):
            height, width = (4 * each for each in _SIDES[self._made % len(_SIDES)])
            yield (1, 3, patch, frames * height * width * patch), {name: torch.tensor([[height, width]] * frames)}
        if (places := f"{modality}_position_ids") in names:
            pixels = getattr(config, "model_patch_size", patch)  # Such a model takes patches that are pooled already.
            axis = torch.arange(2 * getattr(config, "pooling_kernel_size", 1) * patch // pixels)
            sides = {places: torch.cartesian_prod(axis, axis).expand(frames, -1, -1)}
            sides |= {"num_frames_per_video": torch.tensor([frames])} if "num_frames_per_video" in names else {}
            yield (frames, len(axis) ** 2, 3 * pixels**2), sides
        if "spatial_shapes" in names:
            mask = torch.ones(1, 16, dtype=torch.long)
            yield (1, 16, 3 * patch**2), {"spatial_shapes": torch.tensor([[4, 4]]), "pixel_attention_mask": mask}
        for sides in ({}, {"image_sizes": torch.tensor([[side, side]])})[: 1 + ("image_sizes" in names)]:
            for tiles in ((frames,), (), (2,)) if frames > 1 else ((), (1,), (2,)):
                yield (1, *tiles, 3, side, side), sides


def packed(documents: Sequence[Batch]) -> Batch:
    """In one row."""
    positions = torch.cat([torch.arange(each["input_ids"].shape[1]) for each in documents])[None]
    tokens = {key: torch.cat([each[key] for each in documents], 1) for key in _PER_TOKEN if key in documents[0]}
    return {**_joined(documents), **tokens, "position_ids": positions}


def padded(documents: Sequence[Batch], side: str = "right") -> Batch:
    """A row for each."""
    rows = {key: [each[key][0] for each in documents] for key in _PER_TOKEN if key in documents[0]}
    rows["attention_mask"] = list(map(torch.ones_like, rows["input_ids"]))
    tokens = {key: pad_sequence(each, True, IGNORE * (key == "labels"), side) for key, each in rows.items()}
    return {**_joined(documents), **tokens}


def _joined(batches: Sequence[Mapping[str, Tensor]]) -> Batch:
    keys = {key for each in batches for key in each if key not in _PER_TOKEN}
    dims = dict.fromkeys(PIXELS.values(), item_dim(keys))
    return {key: torch.cat([each[key] for each in batches if key in each], dims.get(key, 0)) for key in sorted(keys)}


def _first(value: Any) -> int:
    return value[0] if isinstance(value, list | tuple) else value
