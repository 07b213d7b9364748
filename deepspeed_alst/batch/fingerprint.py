"""Gives a cheap way for ranks to learn that they hold different data."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def fingerprint(value: Any, seed: int = 0) -> int:
    """Returns a checksum of nested values. Floating-point tensors count by shape, as ranks may round differently."""
    if isinstance(value, Mapping):
        return fingerprint(sorted(value.items(), key=lambda item: str(item[0])), seed)
    if isinstance(value, list | tuple):
        for item in value:
            seed = fingerprint(item, seed)
        return seed
    if isinstance(value, Tensor):
        seed = fingerprint(tuple(value.shape), seed)
        if value.is_floating_point() or not value.numel():
            return seed
        return zlib.crc32(value.to("cpu", torch.int64).contiguous().numpy().data, seed)
    if not isinstance(value, str | int | float | None):
        value = type(value).__name__  # Its repr may hold an address, which differs between ranks.
    return zlib.crc32(repr(value).encode(), seed)
