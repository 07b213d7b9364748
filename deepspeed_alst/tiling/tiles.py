"""Cuts tokens into tiles, and joins the tiles' results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.devices import accumulation_dtype
from deepspeed_alst.parallel.indices import as_slice, pieces
from deepspeed_alst.trees import at, tensors_in, without_tensors

# A tile is a run of tokens, or a tensor of their indices.
Tile = slice | Tensor
# Given a tensor and the number of tokens, this returns the dimension that holds them, or None if none does.
FindTokenDim = Callable[[Tensor, int], int | None]

_FEWEST_TOKENS = 512
_CPU_TILE_BYTES = 4 << 20
_GPU_TILE_BYTES = 512 << 20
_MOST_GPU_TILE_BYTES = 2 << 30
_EFFICIENT_GPU_TOKENS = 4096
_MOST_GPU_TOKENS = 65536


def tile_tokens(setting: bool | int, length: int, token_bytes: int, on_cpu: bool, shrink: int = 1) -> int:
    """Returns the number of tokens in a tile, for a config value such as `tiled_mlp`.

    `False` gives one tile of all `length` tokens, and a number gives that many. `True` sizes a tile by `token_bytes`,
    the size of one token in its widest tensor, and divides the result by `shrink`.
    """
    if setting is False:
        return max(length, 1)
    if setting is True:
        return _default_tile_tokens(token_bytes, on_cpu) // shrink
    if setting < 1:
        raise ValueError(f"A tile must hold at least one token, not {setting}.")
    return setting


def _default_tile_tokens(token_bytes: int, on_cpu: bool) -> int:
    """Sizes a tile to fit a CPU's cache, or to keep a GPU busy."""
    if on_cpu:
        return max(_CPU_TILE_BYTES // token_bytes, _FEWEST_TOKENS)
    # Adding a tile's weight gradients to their sums takes as long as the GEMMs of about 450 tokens. So a wide tile may
    # take more bytes, to reach a size at which that hardly counts.
    efficient = min(_MOST_GPU_TILE_BYTES // token_bytes, _EFFICIENT_GPU_TOKENS)
    tokens = max(_GPU_TILE_BYTES // token_bytes, efficient, _FEWEST_TOKENS)
    power_of_two = 1 << (tokens.bit_length() - 1)
    return min(power_of_two, _MOST_GPU_TOKENS)


def cut(length: int, size: int) -> list[slice]:
    """Cuts `length` tokens into tiles of `size`. No tokens give one empty tile, so that backward still runs."""
    if length == 0:
        return [slice(0, 0)]
    return [as_slice(piece) for piece in pieces(range(length), size)]


def size_of(tile: Tile) -> int:
    if isinstance(tile, slice):
        return tile.stop - tile.start
    return len(tile)


class JoinedResults:
    """Joins the nested results of a function's tiles into the results for all `length` tokens.

    The `reduction` is "cat" along the tokens, "sum", or the "mean" weighted by each tile's tokens. After the first
    `add`, `structure` holds the results' nesting and `dims` the token dimension of each tensor.
    """

    def __init__(self, length: int, find_token_dim: FindTokenDim, reduction: str = "cat") -> None:
        self._length = length
        self._find_token_dim = find_token_dim
        self._reduction = reduction
        self._joined: list[Tensor] = []
        self._dtypes: list[torch.dtype] = []
        self.structure: Any = None
        self.dims: list[int | None] = []

    def add(self, tile: Tile, result: Any) -> None:
        parts = [part.detach() for part in tensors_in(result)]
        is_first = not self._joined
        if is_first:
            self.structure = without_tensors(result)
            self._dtypes = [part.dtype for part in parts]
            self.dims = [self._token_dim(part, tile) for part in parts]
        if self._reduction == "cat" and isinstance(tile, slice) and size_of(tile) == self._length:
            self._joined = parts  # The only tile needs no copy.
            return
        if is_first:
            self._joined = [self._allocate(part, dim, tile) for part, dim in zip(parts, self.dims, strict=True)]
        for joined, dim, part in zip(self._joined, self.dims, parts, strict=True):
            if dim is None:
                joined.add_(part, alpha=self._weight(tile))
            else:
                joined[at(dim, tile)] = part

    def take(self) -> list[Tensor]:
        """Returns the joined tensors and lets go of them. The next `add` starts anew."""
        joined, self._joined = self._joined, []
        return [tensor.to(dtype) for tensor, dtype in zip(joined, self._dtypes, strict=True)]

    def gradients(self, tile: Tile, grads: Sequence[Tensor]) -> list[Tensor]:
        """Returns a tile's part of `grads`, the gradients of the joined tensors."""
        return [
            grad * self._weight(tile) if dim is None else grad[at(dim, tile)]
            for grad, dim in zip(grads, self.dims, strict=True)
        ]

    def _weight(self, tile: Tile) -> float:
        if self._reduction == "mean":
            return size_of(tile) / max(self._length, 1)
        return 1

    def _token_dim(self, part: Tensor, tile: Tile) -> int | None:
        if self._reduction != "cat":
            return None
        dim = self._find_token_dim(part, size_of(tile))
        if dim is None:
            raise ValueError(
                f"A tile of {size_of(tile)} tokens gave a result of shape {list(part.shape)}, which has no entry for "
                'each token. Tile only token-wise functions, and use reduction "sum" or "mean" for totals.'
            )
        return dim

    def _allocate(self, part: Tensor, dim: int | None, tile: Tile) -> Tensor:
        if dim is None:
            dtype = accumulation_dtype(part.dtype) if part.is_floating_point() else part.dtype
            return torch.zeros_like(part, dtype=dtype)
        shape = (*part.shape[:dim], self._length, *part.shape[dim + 1 :])
        if isinstance(tile, slice):  # Runs of tokens leave none out, so every entry will be written.
            return part.new_empty(shape)
        return part.new_zeros(shape)
