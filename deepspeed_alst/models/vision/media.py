"""A processor's images and videos, as items that the tower can encode apart. All on the CPU."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.parallel.indices import as_slice

PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def arguments_of(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]


@dataclass(frozen=True)
class Media:
    """One modality of a batch. Item i has `edges[i]:edges[i + 1]` of `pixels` along `dim`, and entry i of `sides`.

    `slots` are those of its placeholder tokens, and `patches` has each item's count.
    """

    pixels: Tensor
    dim: int
    edges: Sequence[int]
    sides: Mapping[str, Any]
    options: Mapping[str, Any]
    patches: Sequence[int]
    slots: Tensor

    @classmethod
    def read(
        cls, name: str, given: Mapping[str, Any], slots: Tensor, patch: int, by_frame: bool, by_row: bool
    ) -> "Media":
        """`given` are the tower's arguments, with the pixels under `name`. A patch has `patch` values."""
        pixels = given[name]
        if not isinstance(pixels, Tensor) or pixels.requires_grad:
            raise ValueError(
                f'{name} must be a tensor without a gradient. Call the processor with return_tensors="pt".'
            )
        sides = {key: value for key, value in given.items() if key != name and _is_per_item(key, value)}
        options = {key: value for key, value in given.items() if key != name and key not in sides}
        if any(count != 1 for count in sides.get("batch_num_images", ())):
            raise ValueError("With batch_num_images, a row's images are encoded together. Give each row one image.")
        if by_row and pixels.dim() == 5:  # Each row's images, filled up with black ones.
            real = pixels.flatten(2).any(2).cpu()
            pixels, sides = pixels[real][:, None], {key: value[real][:, None] for key, value in sides.items()}
        if "num_frames_per_video" in sides:  # The pixels are those of single frames.
            sides["num_frames_per_video"] = torch.ones(len(pixels), dtype=torch.long)
        grid, dim = next((key for key in sides if "grid_thw" in key or "target_sizes" in key), None), item_dim(sides)
        if grid is None:
            rows, patches = [1] * len(pixels), [max(pixels[0].numel() // patch, 1)] * len(pixels)
        else:
            sides = {key: torch.as_tensor(value).cpu() for key, value in sides.items()}
            if by_frame and all(len(value) == len(sides[grid]) for value in sides.values()):
                sides = {key: value.repeat_interleave(sides[grid][:, 0], 0) for key, value in sides.items()}
                sides[grid][:, 0] = 1
            patches = sides[grid].prod(1).tolist()
            rows = [count * pixels.shape[-2] for count in patches] if dim else patches
        if sum(rows) != pixels.shape[dim] or any(len(value) != len(rows) for value in sides.values()):
            raise ValueError(
                f"{name}, shaped {list(pixels.shape)}, does not divide into the items of {' and '.join(sides)}. "
                "Pass the processor's batch whole."
            )
        return cls(pixels, dim, [0, *itertools.accumulate(rows)], sides, options, patches, slots)

    def share(self, rank: int, size: int) -> range:
        """Neighbouring items with about a rank's part of the patches, so that most features stay where they are."""
        ends, total = itertools.accumulate(self.patches), sum(self.patches)
        owners = [(2 * end - count) * size // (2 * total) for end, count in zip(ends, self.patches, strict=True)]
        return range(sum(each < rank for each in owners), sum(each <= rank for each in owners))

    def chunks(self, items: range, most: int) -> list[range]:
        """Runs of at most `most` patches, or of one item."""
        starts, room = [], -1
        for item in items:
            if self.patches[item] > room:
                starts.append(item)
                room = most
            room -= self.patches[item]
        return [range(*pair) for pair in itertools.pairwise([*starts, items.stop])]

    def take(self, items: range, device: torch.device) -> tuple[Tensor, dict[str, Any]]:
        """The tower's arguments for these items."""
        sides = {key: value[as_slice(items)] for key, value in self.sides.items()}
        sides = {key: value.to(device) if isinstance(value, Tensor) else value for key, value in sides.items()}
        start, stop = self.edges[items.start], self.edges[items.stop]
        return self.pixels.narrow(self.dim, start, stop - start).to(device), {**sides, **self.options}


def item_dim(names: Iterable[str]) -> int:
    """With `target_sizes`, as in MiniCPM-V, all patches lie side by side in one strip."""
    return -1 if any("target_sizes" in name for name in names) else 0


def _is_per_item(name: str, value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, list | tuple) and "layer" not in name)
