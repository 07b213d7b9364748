"""Implements tiling for any token-wise function, with or without DeepSpeed."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.tiling.call import TiledCall, TiledSum
from deepspeed_alst.tiling.tiles import FindTokenDim, cut, tile_tokens
from deepspeed_alst.trees import tensors_in
from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.zero.hooks import call_gathered


def tiled_compute(
    fn: Callable[..., Any],
    *inputs: Any,
    tile_size: int,
    dim: int = 1,
    reduction: str = "cat",
    modules: Sequence[nn.Module] | None = None,
) -> Any:
    """Equals `fn(*inputs)` for a token-wise `fn`, holding the activations of one tile at a time.

    Input tensors as long as the first one along `dim` are tiled; all else is passed whole. Results, which may be
    nested, are joined by `reduction`: "cat", "sum", or "mean" if `fn` returns a mean over its tokens. `modules` hold
    the weights that `fn` uses, by default `fn` itself or the object that it is a method of. ZeRO-3 needs them.
    """
    if reduction not in ("cat", "sum", "mean"):
        raise ValueError(f'reduction is {reduction!r}; use "cat", "sum" or "mean".')
    return _run(TiledCall, fn, inputs, tile_size, dim, reduction, _modules(fn, modules))


def tiled_mlp(mlp: nn.Module, hidden: Tensor, tile_size: int | None = None) -> Any:
    """Equals `mlp(hidden)` for `hidden` of shape `[..., seq, width]`. By default tiles are sized by bytes."""
    setting = True if tile_size is None else tile_size
    size = tile_tokens(setting, length=0, token_bytes=widest(mlp) * hidden.itemsize, on_cpu=hidden.is_cpu)
    return tiled_compute(mlp, hidden, tile_size=size, dim=hidden.dim() - 2)


def tiled_loss(
    fn: Callable[..., Tensor],
    hidden: Tensor,
    labels: Tensor,
    *inputs: Any,
    tile_size: int,
    reduction: str = "mean",
    modules: Sequence[nn.Module] | None = None,
) -> Tensor:
    """Equals `fn(hidden, labels, *inputs).sum()`, for "mean" divided by the number of labels other than -100.

    `hidden` is `[batch, seq, ...]` and `labels` is already shifted. `fn` returns its tokens' losses or their sum. It
    runs once a tile: gradients are computed on the spot, and scaled in backward.
    """
    if reduction not in ("sum", "mean"):
        raise ValueError(f'reduction is {reduction!r}; use "sum" or "mean".')
    if labels.shape[:2] != hidden.shape[:2]:
        raise ValueError(f"labels {list(labels.shape)} and hidden {list(hidden.shape)} must share [batch, seq].")

    def summed(*tile: Any) -> Tensor:
        losses = fn(*tile)
        if losses.element_size() < 4:
            losses = losses.float()
        return losses.sum()

    total = _run(TiledSum, summed, (hidden, labels, *inputs), tile_size, 1, "sum", _modules(fn, modules))
    if reduction == "sum":
        return total
    return total / (labels != IGNORE).sum().clamp(min=1)


def widest(module: nn.Module) -> int:
    """Estimates the width of the module's widest activation, as the longest side of any of its weights."""
    return max([1, *(size for param in module.parameters() for size in whole_shape(param))])


def along(dim: int) -> FindTokenDim:
    """Returns a function that finds the tokens in dimension `dim`, of any tensor that has the right length there."""

    def find_token_dim(tensor: Tensor, length: int) -> int | None:
        if tensor.dim() > dim and tensor.shape[dim] == length:
            return dim
        return None

    return find_token_dim


def _modules(fn: Callable[..., Any], modules: Sequence[nn.Module] | None) -> list[nn.Module]:
    if modules is not None:
        return list(modules)
    return [owner for owner in (fn, getattr(fn, "__self__", None)) if isinstance(owner, nn.Module)]


def _run(
    kind: type[TiledCall],
    fn: Callable[..., Any],
    inputs: Sequence[Any],
    tile_size: int,
    dim: int,
    reduction: str,
    modules: list[nn.Module],
) -> Any:
    tensors = tensors_in(inputs)
    if not tensors or not -tensors[0].dim() <= dim < tensors[0].dim():
        raise ValueError(f"The first tensor among the inputs must have its tokens in dimension {dim}.")
    length = tensors[0].shape[dim]
    tiles = cut(length, tile_tokens(tile_size, length, token_bytes=1, on_cpu=tensors[0].is_cpu))
    tiled = kind(fn, modules, tiles, length, along(dim % tensors[0].dim()), reduction)
    return call_gathered(modules, tiled, *inputs)
