"""Running a tile again exactly as it first ran."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


def forked_rng(device: torch.device) -> AbstractContextManager[None]:
    """Restores the CPU's and the device's random state after the block."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


class Replay:
    """Holds the autocast state and gives each tile a random stream of its own, so tiles can rerun in any order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._autocast = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
        # Ranks are often seeded alike, but their tokens should not share dropout masks.
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        self.seed = hash((int(torch.randint(2**62, (), device="cpu")), rank))

    @contextmanager
    def tile(self, index: int) -> Iterator[None]:
        kind, (enabled, dtype) = self._device.type, self._autocast
        with forked_rng(self._device), torch.autocast(kind, dtype, enabled):
            seed = hash((self.seed, index)) % 2**63
            torch.default_generator.manual_seed(seed)
            if kind != "cpu":
                torch.get_device_module(kind).manual_seed(seed)
            yield
