"""Runs a tile again exactly as it first ran."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from deepspeed_alst.devices import autocast, autocast_dtype, seeded
from deepspeed_alst.upstream.deepspeed import is_zero_hook
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.upstream.torch import copy_hooks, with_hooks


class RngState:
    """Gives each tile a random stream of its own, so that tiles can rerun in any order. It also replays autocast."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._autocast_dtype = autocast_dtype(device)
        # Ranks are often seeded alike, but their tokens should not share dropout masks.
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        self.seed = hash((int(torch.randint(2**62, (), device="cpu")), rank))

    def fork(self, number: int) -> "RngState":
        """Returns the state for the nested tiled call `number`, whose tiles must draw other values than these."""
        forked = copy.copy(self)
        forked.seed = hash((self.seed, -2 - number))  # No tile has a negative index.
        return forked

    @contextmanager
    def tile(self, index: int) -> Iterator[None]:
        """Inside the block, random numbers and autocast are those of the tile `index`."""
        seed = hash((self.seed, index)) % 2**63
        with seeded(self._device, seed), autocast(self._device, self._autocast_dtype):
            yield


class ModuleState:
    """Remembers the hooks and the mode that modules had in forward. A program may change both before backward."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        submodules = (submodule for module in modules for submodule in module.modules())
        self._states = [(module, module.training, copy_hooks(module, without=is_zero_hook)) for module in submodules]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Restores them inside the block, except for ZeRO-3's hooks, which have gathered the weights already."""
        with ExitStack() as stack:
            for module, training, hooks in self._states:
                stack.enter_context(with_hooks(module, hooks))
                stack.enter_context(patch_attribute(module, "training", training))
            yield
