"""Running a tile again exactly as it first ran."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Replay:
    """Holds the autocast state and gives each tile a random stream of its own, so tiles can rerun in any order."""

    def __init__(self, device: torch.device, seed: int | None = None) -> None:
        self._device = device
        self._autocast = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
        # Ranks are often seeded alike, but their tokens should not share dropout masks.
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        self.seed = hash((int(torch.randint(2**62, (), device="cpu")) if seed is None else seed, rank))

    @contextmanager
    def tile(self, index: int) -> Iterator[None]:
        kind, (enabled, dtype) = self._device.type, self._autocast
        accelerators = [] if kind == "cpu" else [self._device]
        with torch.random.fork_rng(accelerators, device_type=kind), torch.autocast(kind, dtype, enabled):
            seed = hash((self.seed, index)) % 2**63
            torch.default_generator.manual_seed(seed)
            if accelerators:
                torch.get_device_module(kind).manual_seed(seed)
            yield
