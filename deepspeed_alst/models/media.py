"""A processor's images and videos, as items that the tower can encode apart. All on the CPU."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.parallel.indices import as_slice

PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}


def arguments_of(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]


@dataclass(frozen=True)
class Media:
    """One modality of a batch. Item i has the rows `edges[i]:edges[i + 1]` of `pixels`, and entry i of each of `sides`.

    `slots` are those of its placeholder tokens, and `patches` has each item's count.
    """

    pixels: Tensor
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
        grid = next((key for key in sides if key.endswith("grid_thw")), None)
        if grid is None:
            rows, patches = [1] * len(pixels), [max(pixels[0].numel() // patch, 1)] * len(pixels)
        else:
            sides[grid] = torch.as_tensor(sides[grid]).cpu()
            if by_frame and len(sides) == 1:
                sides[grid] = sides[grid].repeat_interleave(sides[grid][:, 0], 0).index_fill_(1, torch.tensor(0), 1)
            rows = patches = sides[grid].prod(1).tolist()
        if sum(rows) != len(pixels) or any(len(value) != len(rows) for value in sides.values()):
            raise ValueError(
                f"{name}, shaped {list(pixels.shape)}, does not divide into the items of {' and '.join(sides)}. "
                "Pass the processor's batch whole."
            )
        return cls(pixels, [0, *itertools.accumulate(rows)], sides, options, patches, slots)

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
        return self.pixels[self.edges[items.start] : self.edges[items.stop]].to(device), {**sides, **self.options}


def _is_per_item(name: str, value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, list | tuple) and "layer" not in name)
