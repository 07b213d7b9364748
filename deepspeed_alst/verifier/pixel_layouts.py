"""Guesses the layout in which a processor hands pixels to a tower, from the encoder's parameter names."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

VIDEO_FRAMES = 3
_SIZES_IN_TOKENS = (
    (2, 3),
    (1, 1),
    (3, 2),
    (2, 2),
)  # Items take these heights and widths in turn, where sizes are free.


class PixelLayout(NamedTuple):
    """A `PixelLayout` gives the shape of one item's pixels, and the tower's other arguments for that item."""

    shape: tuple[int, ...]
    arguments: dict[str, Tensor]


def candidate_layouts(config: Any, modality: str, parameters: Sequence[str], item_number: int) -> Iterator[PixelLayout]:
    """Yields the layouts to try, given the tower's config and the names of its encoder's `parameters`."""
    frames = VIDEO_FRAMES if modality == "video" else 1
    size_in_tokens = _SIZES_IN_TOKENS[item_number % len(_SIZES_IN_TOKENS)]
    if f"{modality}_grid_thw" in parameters:
        yield from _patch_rows(config, modality, parameters, frames, size_in_tokens)
        return
    for name in parameters:
        if name.startswith("target_sizes"):
            yield _patch_strip(config, name, frames, size_in_tokens)
    if f"{modality}_position_ids" in parameters:
        yield _patches_with_positions(config, modality, parameters, frames)
    if "spatial_shapes" in parameters:
        yield _patches_with_mask(config)
    yield from _whole_images(config, parameters, frames)


def _patch_rows(
    config: Any, modality: str, parameters: Sequence[str], frames: int, size_in_tokens: tuple[int, int]
) -> Iterator[PixelLayout]:
    """Yields layouts with one row of pixels for each patch of a grid, as in Qwen2-VL."""
    patch = _patch_size(config)
    merge = _side(getattr(config, "spatial_merge_size", None) or getattr(config, "merge_kernel_size", 2))
    depth = getattr(config, "temporal_patch_size", getattr(config, "patch_temporal", 1))
    height, width = (merge * tokens for tokens in size_in_tokens)
    arguments = {f"{modality}_grid_thw": torch.tensor([[frames, height, width]])}
    for name in parameters:
        if name.endswith("merge_sizes"):
            arguments[name] = torch.tensor([merge])
    for patch_shape in ((3 * depth * patch**2,), (3, patch, patch), (3 * patch**2,), (depth, patch, patch, 3)):
        yield PixelLayout((frames * height * width, *patch_shape), arguments)


def _patch_strip(config: Any, sizes_name: str, frames: int, size_in_tokens: tuple[int, int]) -> PixelLayout:
    """Returns a layout with all patches side by side in one strip, as in MiniCPM-V."""
    patch = _patch_size(config)
    height, width = (4 * tokens for tokens in size_in_tokens)
    sizes = torch.tensor([[height, width]] * frames)
    return PixelLayout((1, 3, patch, frames * height * width * patch), {sizes_name: sizes})


def _patches_with_positions(config: Any, modality: str, parameters: Sequence[str], frames: int) -> PixelLayout:
    """Returns a layout with flat patches and each patch's place in its frame, as in Gemma-4."""
    patch = _patch_size(config)
    input_patch = getattr(config, "model_patch_size", patch)  # Such a model takes patches that are pooled already.
    axis = torch.arange(2 * getattr(config, "pooling_kernel_size", 1) * patch // input_patch)
    arguments = {f"{modality}_position_ids": torch.cartesian_prod(axis, axis).expand(frames, -1, -1)}
    if "num_frames_per_video" in parameters:
        arguments["num_frames_per_video"] = torch.tensor([frames])
    return PixelLayout((frames, len(axis) ** 2, 3 * input_patch**2), arguments)


def _patches_with_mask(config: Any) -> PixelLayout:
    """Returns a layout with flat patches, their grid's shape and a padding mask, as in SigLIP-2."""
    arguments = {"spatial_shapes": torch.tensor([[4, 4]]), "pixel_attention_mask": torch.ones(1, 16, dtype=torch.long)}
    return PixelLayout((1, 16, 3 * _patch_size(config) ** 2), arguments)


def _whole_images(config: Any, parameters: Sequence[str], frames: int) -> Iterator[PixelLayout]:
    """Yields layouts of square images, as in LLaVA. Some towers take a further dimension for frames or crops."""
    side = _side(getattr(config, "image_size", 16))
    argument_choices: list[dict[str, Tensor]] = [{}]
    if "image_sizes" in parameters:
        argument_choices.append({"image_sizes": torch.tensor([[side, side]])})
    extra_dim_choices = [(frames,), (), (2,)] if frames > 1 else [(), (1,), (2,)]
    for arguments in argument_choices:
        for extra_dim in extra_dim_choices:
            yield PixelLayout((1, *extra_dim, 3, side, side), arguments)


def _patch_size(config: Any) -> int:
    return _side(getattr(config, "patch_size", 4))


def _side(size: Any) -> int:
    """Returns the side of a square, which a config may give as one number or as a pair."""
    return size[0] if isinstance(size, list | tuple) else size
