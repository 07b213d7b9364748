"""Cuts a processor's images and videos into items that the tower can encode apart.

An item is an image, a video, or a frame of a video. Pixels stay where they are until an item is encoded.
"""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.parallel.indices import as_slice

PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}  # This is the pixels' argument for each modality.
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class Media:
    """A `Media` holds all items of one modality in a batch.

    Attributes:
        pixels: The pixels of all items.
        dim: The dimension of `pixels` along which the items lie.
        edges: Item `i` has the range from `edges[i]` to `edges[i + 1]` of that dimension.
        per_item: The tower's arguments that have an entry for each item, such as `image_grid_thw`.
        options: The tower's other arguments.
        patches: The number of patches of each item.
        slots: The slots of the batch's placeholder tokens, which the items' features fill in order.
    """

    pixels: Tensor
    dim: int
    edges: Sequence[int]
    per_item: Mapping[str, Any]
    options: Mapping[str, Any]
    patches: Sequence[int]
    slots: Tensor

    @classmethod
    def read(
        cls,
        pixels_name: str,
        arguments: Mapping[str, Any],
        slots: Tensor,
        *,
        values_per_patch: int,
        splits_frames: bool,
        pads_rows: bool,
    ) -> "Media":
        """Cuts the tower's `arguments`, which have the pixels under `pixels_name`, into items.

        With `splits_frames`, each frame of a video is an item. With `pads_rows`, pixels of five dimensions hold a list
        of images for each row of the batch, filled up with black images.
        """
        pixels = arguments[pixels_name]
        if not isinstance(pixels, Tensor) or pixels.requires_grad:
            raise ValueError(
                f'{pixels_name} must be a tensor without a gradient. Call the processor with return_tensors="pt".'
            )
        others = {name: value for name, value in arguments.items() if name != pixels_name}
        per_item = {name: value for name, value in others.items() if _is_per_item(name, value)}
        options = {name: value for name, value in others.items() if name not in per_item}
        if any(count != 1 for count in per_item.get("batch_num_images", ())):
            raise ValueError("With batch_num_images, a row's images are encoded together. Give each row one image.")
        if pads_rows and pixels.dim() == 5:
            pixels, per_item = _without_padding_images(pixels, per_item)
        if "num_frames_per_video" in per_item:  # These pixels are laid out frame by frame.
            per_item["num_frames_per_video"] = torch.ones(len(pixels), dtype=torch.long)

        dim = item_dim(per_item)
        grid_name = next((name for name in per_item if "grid_thw" in name or "target_sizes" in name), None)
        if grid_name is None:  # All items have the same size, and each is one entry of `pixels`.
            patches = [max(pixels[0].numel() // values_per_patch, 1)] * len(pixels)
            lengths = [1] * len(pixels)
        else:
            per_item = {name: torch.as_tensor(value).cpu() for name, value in per_item.items()}
            if splits_frames:
                per_item = _entry_per_frame(per_item, grid_name)
            patches = per_item[grid_name].prod(1).tolist()
            # Either each patch is one entry of `pixels`, or the patches are squares side by side in one strip.
            patch_length = 1 if dim == 0 else pixels.shape[-2]
            lengths = [count * patch_length for count in patches]

        if sum(lengths) != pixels.shape[dim] or any(len(value) != len(lengths) for value in per_item.values()):
            raise ValueError(
                f"{pixels_name}, shaped {list(pixels.shape)}, does not divide into the items of "
                f"{' and '.join(per_item)}. Pass the processor's batch whole."
            )
        edges = [0, *itertools.accumulate(lengths)]
        return cls(
            pixels=pixels, dim=dim, edges=edges, per_item=per_item, options=options, patches=patches, slots=slots
        )

    def items_of_rank(self, rank: int, size: int) -> range:
        """Returns the items that one of `size` ranks encodes.

        The patches are cut into equal parts, and an item goes to the rank whose part holds its middle. So ranks get
        neighbouring items, and most features are made on the rank that has their tokens.
        """
        total = sum(self.patches)
        owners = []
        for end, count in zip(itertools.accumulate(self.patches), self.patches, strict=True):
            twice_the_middle = 2 * end - count
            owners.append(twice_the_middle * size // (2 * total))
        start = sum(owner < rank for owner in owners)
        return range(start, start + owners.count(rank))

    def chunks(self, items: range, max_patches: int) -> list[range]:
        """Cuts `items` into runs of at most `max_patches` patches. An item that is larger makes a run of its own."""
        starts: list[int] = []
        patches_in_chunk = 0
        for item in items:
            if not starts or patches_in_chunk + self.patches[item] > max_patches:
                starts.append(item)
                patches_in_chunk = 0
            patches_in_chunk += self.patches[item]
        return [range(start, stop) for start, stop in itertools.pairwise([*starts, items.stop])]

    def tower_inputs(self, items: range, device: torch.device) -> tuple[Tensor, dict[str, Any]]:
        """Returns the pixels of these items and the tower's other arguments for them, on `device`."""
        arguments = {}
        for name, entries in self.per_item.items():
            entries = entries[as_slice(items)]
            arguments[name] = entries.to(device) if isinstance(entries, Tensor) else entries
        return self.pixels_of(items).to(device), {**arguments, **self.options}

    def pixels_of(self, items: range) -> Tensor:
        start = self.edges[items.start]
        return self.pixels.narrow(self.dim, start, self.edges[items.stop] - start)


def item_dim(argument_names: Iterable[str]) -> int:
    """Returns the dimension of the pixels along which items lie, given the names of the tower's other arguments."""
    if any("target_sizes" in name for name in argument_names):
        return -1  # As in MiniCPM-V, all patches lie side by side in one strip.
    return 0


def arguments_of(function: Callable[..., Any]) -> list[str]:
    """Returns the names of the function's parameters, without `*args` and `**kwargs`."""
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind not in variadic]


def _is_per_item(name: str, value: Any) -> bool:
    if isinstance(value, list | tuple):
        return "layer" not in name  # A list such as `vision_feature_layer` applies to all items.
    return isinstance(value, Tensor)


def _without_padding_images(pixels: Tensor, per_item: Mapping[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """Turns `[rows, images, ...]` into `[real images, 1, ...]`, in the pixels and in the other arguments."""
    is_real = pixels.flatten(2).any(2).cpu()
    return pixels[is_real][:, None], {name: value[is_real][:, None] for name, value in per_item.items()}


def _entry_per_frame(per_item: dict[str, Tensor], grid_name: str) -> dict[str, Tensor]:
    """Repeats each video's entries once for each of its frames. A row of the grid is `(frames, height, width)`."""
    grid = per_item[grid_name]
    if any(len(value) != len(grid) for value in per_item.values()):
        return per_item  # The caller reports the mismatch.
    per_frame = {name: value.repeat_interleave(grid[:, 0], 0) for name, value in per_item.items()}
    per_frame[grid_name][:, 0] = 1
    return per_frame
