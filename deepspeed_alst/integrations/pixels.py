"""Keeping a batch's pixels in host memory, since each rank needs only those of its own images."""

import functools
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import send_to_device

from deepspeed_alst.models.vision.media import PIXELS


def moved_but_for_pixels(batch: Any, move: Callable[[Any], Any], dtype: torch.dtype | None = None) -> Any:
    """`move(batch)`, except that its pixels stay where they are, and are only cast to `dtype`."""
    if not _has_pixels(batch):
        return move(batch)
    moved = move(type(batch)({key: value for key, value in batch.items() if key not in PIXELS.values()}))
    for key in (key for key in PIXELS.values() if key in batch):
        is_cast = isinstance(batch[key], torch.Tensor) and batch[key].is_floating_point()
        moved[key] = batch[key].to(dtype) if is_cast else batch[key]
    return moved


def prepare_loader(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps `Accelerator.prepare_data_loader`."""
    loader = prepare(*args, **kwargs)
    if getattr(loader, "device", None) is not None and getattr(loader.collate_fn, "func", None) is not _collate:
        loader.base_dataloader.collate_fn = functools.partial(_collate, loader.collate_fn)
    return loader


def _collate(collate: Callable[[Any], Any], rows: Any) -> Any:
    batch = collate(rows)
    return _OnItsWay(batch) if _has_pixels(batch) else batch


def _has_pixels(batch: Any) -> bool:
    return isinstance(batch, MutableMapping) and any(key in batch for key in PIXELS.values())


@dataclass
class _OnItsWay:
    """accelerate's loader calls `to`, and yields what that returns."""

    batch: Mapping[str, Any]

    def to(self, device: torch.device, non_blocking: bool = False) -> Any:
        return moved_but_for_pixels(self.batch, lambda rest: send_to_device(rest, device, non_blocking))
