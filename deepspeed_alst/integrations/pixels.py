"""Keeps a batch's pixels in host memory, since each rank needs on its device only the images that it encodes."""

import functools
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import send_to_device

from deepspeed_alst.models.vision.media import PIXELS
from deepspeed_alst.upstream.accelerate import set_collate_function


def move_all_but_pixels(batch: Any, move: Callable[[Any], Any], dtype: torch.dtype | None = None) -> Any:
    """Returns `move(batch)`, except that the batch's pixels stay where they are and are only cast to `dtype`."""
    pixel_keys = _pixel_keys(batch)
    if not pixel_keys:
        return move(batch)
    moved = move(type(batch)({key: value for key, value in batch.items() if key not in pixel_keys}))
    for key in pixel_keys:
        pixels = batch[key]
        if isinstance(pixels, torch.Tensor) and pixels.is_floating_point():
            pixels = pixels.to(dtype)
        moved[key] = pixels
    return moved


def prepare_loader(prepare_data_loader: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `Accelerator.prepare_data_loader`, and keeps the resulting loader from moving pixels to the device."""
    loader = prepare_data_loader(*args, **kwargs)
    moves_batches = getattr(loader, "device", None) is not None
    if moves_batches and getattr(loader.collate_fn, "func", None) is not _collate:  # A loader may be prepared twice.
        set_collate_function(loader, functools.partial(_collate, loader.collate_fn))
    return loader


def _collate(collate: Callable[[Any], Any], rows: Any) -> Any:
    batch = collate(rows)
    return _BatchWithPixels(batch) if _pixel_keys(batch) else batch


def _pixel_keys(batch: Any) -> list[str]:
    if not isinstance(batch, MutableMapping):
        return []
    return [key for key in PIXELS.values() if key in batch]


@dataclass
class _BatchWithPixels:
    """This wrapper decides how a batch is moved: accelerate's loader calls `to`, and yields what that returns."""

    batch: Mapping[str, Any]

    def to(self, device: torch.device, non_blocking: bool = False) -> Any:
        return move_all_but_pixels(self.batch, lambda rest: send_to_device(rest, device, non_blocking))
