"""Sizes the tiles of a model's modules, and runs a token-wise module, such as an MLP or a norm, in them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from deepspeed_alst.models.intercept.recorded import with_recordings
from deepspeed_alst.models.points.base import PassContext
from deepspeed_alst.tiling.call import TiledCall
from deepspeed_alst.tiling.functions import widest
from deepspeed_alst.tiling.tiles import cut, tile_tokens
from deepspeed_alst.trees import tensors_in, token_dim


class Tiler:
    """Tiles modules for one batch, as its present plan says."""

    def __init__(self, context: PassContext, device: torch.device) -> None:
        self._context = context
        self.on_cpu = context.state.kernels.capability(device) is None

    def tile_size(self, module: nn.Module, itemsize: int) -> int:
        """Returns the tokens in one of the module's tiles, for activations of `itemsize` bytes."""
        context, tiling = self._context, self._context.plan.tiling
        token_bytes = context.findings.get(("widest", module), lambda: widest(module)) * itemsize
        return tile_tokens(tiling.layer, context.layout.shard_length, token_bytes, self.on_cpu, tiling.shrink[0])

    def tiled_forward(self, module: nn.Module, sized_like: nn.Module) -> Callable[..., Any]:
        """Returns a stand-in for the forward of a token-wise module, which runs it in the tiles of `sized_like`."""
        forward = self.fused_norms(module).get(module, module.forward)
        length = self._context.layout.shard_length

        def tiled(*args: Any, **kwargs: Any) -> Any:
            tiles = cut(length, self.tile_size(sized_like, tensors_in((args, kwargs))[0].itemsize))

            def run_in_tiles(function: Callable[..., Any]) -> Any:
                return TiledCall(function, [module], tiles, length, token_dim)(args, kwargs)

            return with_recordings(lambda args, kwargs: forward(*args, **kwargs), run_in_tiles)

        return tiled

    def fused_norms(self, module: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
        """Returns the fused forward of each norm in `module` that has one."""
        if self.on_cpu:  # Torch has no fused kernel for a CPU.
            return {}
        context = self._context
        return context.findings.get(("fused norms", module), lambda: context.state.norms.forwards_in(module))
