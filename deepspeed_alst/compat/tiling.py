"""Implements DeepSpeed's tiled functions, on this package's tiling.

In DeepSpeed the classes are autograd functions, so they are called as `Name.apply(...)`. Their argument `shards` is the
number of tiles, and `compute_params` lists the weights that `fn` uses.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.devices import accumulation_dtype
from deepspeed_alst.tiling.functions import tiled_compute, tiled_loss

Params = Iterable[Tensor] | None


def sequence_tiled_compute(
    fn: Callable[..., Tensor],
    seqlen: int,
    shards: int,
    kwargs_to_shard: Mapping[str, Tensor],
    kwargs_to_pass: Mapping[str, Any],
    grad_requiring_tensor_key: str,
    compute_params: Params = None,
    output_unshard_dimension: int = 1,
    output_reduction: str | None = "mean",
) -> Tensor:
    """Runs `fn(**kwargs_to_shard, **kwargs_to_pass)` on `shards` tiles of dimension 1, and joins the results.

    An `output_unshard_dimension` of 0 says that `fn` returns a scalar. `output_reduction` reduces the joined results.
    """
    if output_reduction not in (None, "mean", "sum") or output_unshard_dimension not in (0, 1):
        raise ValueError('output_reduction must be None, "mean" or "sum", and output_unshard_dimension 0 or 1.')
    tile_size = _tile_size(seqlen, shards)
    modules = _modules([*kwargs_to_pass.values(), fn, getattr(fn, "__self__", None)], compute_params)
    # `tiled_compute` reads the number of tokens from its first tensor.
    inputs = {grad_requiring_tensor_key: kwargs_to_shard[grad_requiring_tensor_key], **kwargs_to_shard}

    def in_tiles(function: Callable[..., Tensor], reduction: str) -> Tensor:
        return tiled_compute(function, inputs, tile_size=tile_size, reduction=reduction, modules=modules)

    def call(tile: dict[str, Tensor]) -> Tensor:
        return fn(**tile, **kwargs_to_pass)

    def call_and_repeat_for_each_token(tile: dict[str, Tensor]) -> Tensor:
        return call(tile).expand(1, tile[grad_requiring_tensor_key].shape[1])

    if output_unshard_dimension == 1:
        joined = in_tiles(call, "cat")
        if output_reduction is None:
            return joined
        return joined.mean() if output_reduction == "mean" else joined.sum()
    if output_reduction is not None:
        return in_tiles(call, output_reduction)
    # The result is one scalar for each tile. Only results for each token can be joined, so each tile's first is read.
    return in_tiles(call_and_repeat_for_each_token, "cat")[0, ::tile_size]


class SequenceTiledCompute:
    """This is `sequence_tiled_compute`, with the values of `keys_to_shard` and then of `keys_to_pass` in `args`."""

    @staticmethod
    def apply(
        fn: Callable[..., Tensor],
        seqlen: int,
        shards: int,
        keys_to_shard: Sequence[str],
        keys_to_pass: Sequence[str],
        grad_requiring_tensor_key: str,
        compute_params: Params,
        output_unshard_dimension: int,
        output_reduction: str | None,
        *args: Any,
    ) -> Tensor:
        sharded = dict(zip(keys_to_shard, args, strict=False))
        passed = dict(zip(keys_to_pass, args[len(sharded) :], strict=True))
        return sequence_tiled_compute(
            fn,
            seqlen,
            shards,
            kwargs_to_shard=sharded,
            kwargs_to_pass=passed,
            grad_requiring_tensor_key=grad_requiring_tensor_key,
            compute_params=compute_params,
            output_unshard_dimension=output_unshard_dimension,
            output_reduction=output_reduction,
        )


class TiledMLP:
    @staticmethod
    def apply(fn: Callable[..., Tensor], self: Any, x: Tensor, shards: int, compute_params: Params) -> Tensor:
        """Returns `fn(self, x)`, computed on `shards` tiles of the last dimension but one."""
        tile_size = _tile_size(x.shape[-2], shards)
        modules = _modules([self], compute_params)
        return tiled_compute(lambda tile: fn(self, tile), x, tile_size=tile_size, dim=-2, modules=modules)


class AutogradComputeMLP:
    @staticmethod
    def apply(fn: Callable[..., Tensor], self: Any, x: Tensor) -> Tensor:
        """Returns `fn(self, x)`, and recomputes it in backward."""
        return TiledMLP.apply(fn, self, x, 1, None)


class TiledFusedLogitsLoss:
    @staticmethod
    def apply(
        fn: Callable[..., Tensor],
        self: Any,
        x: Tensor,
        y: Tensor,
        mask: Tensor | None,
        shards: int,
        compute_params: Params,
        output_reduction: str,
    ) -> Tensor:
        """Returns the loss `fn(self, x, y[, mask])`, computed on `shards` tiles of the flattened tokens.

        `output_reduction` says whether `fn` returns the "mean" or the "sum" over its labelled tokens.
        """
        if output_reduction not in ("mean", "sum"):
            raise ValueError(f'output_reduction is {output_reduction!r}; use "mean" or "sum".')
        if x.dim() < 2 or y.shape[:2] != x.shape[:2] or (mask is not None and mask.shape != x.shape[:2]):
            raise ValueError("x, y and mask must all start with the same [batch, seq].")
        inputs = [part.flatten(0, 1)[None] for part in (x, y, mask) if part is not None]
        # The result has the dtype that `fn` returns, even without any label, as ranks may gather their losses.
        loss_dtype: torch.dtype | None = None

        def tile_sum(x_tile: Tensor, *labels_and_mask: Tensor) -> Tensor:
            nonlocal loss_dtype
            tile = [part[0] for part in (x_tile, *labels_and_mask)]
            count = _count_labelled(*labels_and_mask)
            if count == 0:  # The mean over no labels would be NaN.
                if loss_dtype is None:
                    with torch.no_grad():
                        loss_dtype = fn(self, *(part[:1] for part in tile)).dtype
                return x_tile[..., :0].sum()  # This zero is part of the graph.
            loss = fn(self, *tile)
            loss_dtype = loss.dtype
            loss = loss.to(accumulation_dtype(loss.dtype))
            return loss * count if output_reduction == "mean" else loss

        tile_size = _tile_size(inputs[0].shape[1], shards)
        modules = _modules([self], compute_params)
        total = tiled_loss(tile_sum, *inputs, tile_size=tile_size, reduction="sum", modules=modules)
        if output_reduction == "mean":
            total = total / max(_count_labelled(*inputs[1:]), 1)
        return total if loss_dtype is None else total.to(loss_dtype)


class TiledLoss:
    @staticmethod
    def apply(
        loss_fn: Callable[..., Tensor], logits: Tensor, vocab_size: int, shift_labels: Tensor, shards: int
    ) -> Tensor:
        """Applies a loss function of transformers to tiles of `logits`, and returns the mean over labelled tokens."""

        def tile_mean(_: None, logits: Tensor, labels: Tensor) -> Tensor:
            return loss_fn(logits=logits[None], labels=None, vocab_size=vocab_size, shift_labels=labels[None])

        return TiledFusedLogitsLoss.apply(tile_mean, None, logits, shift_labels, None, shards, None, "mean")


def _count_labelled(labels: Tensor, mask: Tensor | None = None) -> int:
    """Counts the tokens of `[batch, seq, ...]` labels that have a label and that the mask keeps."""
    is_labelled = (labels != IGNORE).reshape(*labels.shape[:2], -1).any(-1)
    if mask is not None:
        is_labelled = is_labelled & mask.bool()
    return int(torch.count_nonzero(is_labelled))


def _tile_size(length: int, shards: int) -> int:
    if shards < 1:
        raise ValueError(f"shards is {shards}; use 1 or more.")
    return max(math.ceil(length / shards), 1)


def _modules(owners: Iterable[Any], compute_params: Params) -> list[nn.Module]:
    """Returns the modules among `owners`, whose weights a tiled function may use.

    A whole language model is too large to gather, so of such a model only the holders of `compute_params` count.
    """
    used_ids = {id(param) for param in compute_params or ()}
    modules: list[nn.Module] = []
    for owner in owners:
        if not isinstance(owner, nn.Module):
            continue
        if hasattr(owner, "get_output_embeddings"):
            # A tied weight has two holders. The dict keeps the later one, which is the head.
            holders = {id(param): part for part in owner.modules() for param in part.parameters(recurse=False)}
            modules += [holder for param_id, holder in holders.items() if param_id in used_ids]
        else:
            modules.append(owner)
    return modules
