"""Defines what a model gets from transformers' mask interface: a description of its mask, in place of a tensor."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig

from deepspeed_alst.attention.call import MaskSpec
from deepspeed_alst.trees import tensors_in

_GRID = 64


class _MaskStandIn(MaskSpec):
    """The model holds this in place of a mask tensor, and hands it on to attention."""

    __iter__ = None

    def __getitem__(self, index: Any) -> "_MaskStandIn":
        return self  # Models trim a mask to the tokens at hand, which leaves it the same kind of mask.


def read_mask(
    *, config: PreTrainedConfig, local_size: int | None = None, use_vmap: bool = False, **options: Any
) -> MaskSpec | None:
    """Describes the mask that a model asks for, or returns None for a plain causal one.

    The model hands the description to the layers that the mask is meant for, so no family needs a rule of its own.
    """
    if use_vmap or "allow_is_bidirectional_skip" in options:
        raise ValueError("This model builds a bidirectional or custom attention mask, which cannot be sharded.")
    if local_size is None:
        return None
    is_window = getattr(config, "sliding_window", None) == local_size
    is_chunk = getattr(config, "attention_chunk_size", None) == local_size
    if is_window == is_chunk:
        raise ValueError("Cannot tell sliding_window from attention_chunk_size in this model's config.")
    if is_window:
        return _MaskStandIn(window=local_size)
    return _MaskStandIn(chunk=local_size)


def overlay_error(mask: MaskSpec | None, options: Mapping[str, Any], positions: Tensor | None) -> ValueError | None:
    """Returns an error if the model's `mask_function`, among the mask interface's `options`, differs from `mask`.

    The function is asked about all neighbours and a grid of other pairs. It may answer by index, or by document and
    position, as transformers does where `positions`, `[rows, tokens]`, jump.
    """
    mask, device = mask or MaskSpec(), options["device"]
    rows = torch.arange(options["batch_size"], device=device)[:, None]

    def ask_model(queries: Tensor, keys: Tensor) -> Tensor:
        return options["mask_function"](rows, torch.zeros_like(rows), queries[None], keys[None])

    queries, keys = _sample_pairs(options["q_length"], device)
    with _LookUps(len(queries)) as look_ups:
        answers = ask_model(queries, keys)
    wrong = answers != _visible(mask, queries, keys)
    if positions is not None:
        positions = positions.to(device)
        documents = torch.nn.functional.pad(positions.diff() != 1, (1, 0)).cumsum(1)
        same_document = documents[:, queries] == documents[:, keys]
        by_position = same_document & _visible(mask, positions[:, queries], positions[:, keys])
        wrong = wrong & (answers != by_position)
    differs = wrong.any()
    if not look_ups.happened:  # It is arithmetic on indices, so it can be asked about pairs beyond this shard too.
        far = (2 ** torch.arange(0, 24, 0.5, device=device)).long()
        queries, keys = torch.cartesian_prod(far, far).unbind(1)
        differs |= (ask_model(queries, keys) != _visible(mask, queries, keys)).any()
    if not differs:
        return None
    return ValueError(
        "This model lays its own pattern over the attention mask (a mask_function or block_sequence_ids), which "
        "cannot be sharded."
    )


def _visible(mask: MaskSpec, queries: Tensor, keys: Tensor) -> Tensor:
    visible = keys <= queries
    if mask.window is not None:  # Some models build a mask with a window of 0, and never use it.
        visible &= queries - keys < mask.window
    if mask.chunk:
        visible &= queries // mask.chunk == keys // mask.chunk
    return visible


def _sample_pairs(length: int, device: torch.device) -> tuple[Tensor, ...]:
    """Returns the queries and the keys of all neighbouring pairs, both ways round, and of a grid of other pairs."""
    tokens = torch.arange(length, device=device)
    grid = torch.cat([tokens[:_GRID], tokens[:: max(length // _GRID, 1)]])
    neighbours = torch.stack([tokens[1:], tokens[:-1]], 1)
    return torch.cat([neighbours, neighbours.flip(1), torch.cartesian_prod(grid, grid)]).unbind(1)


class _LookUps(TorchFunctionMode):
    """Notes whether a tensor is indexed by `count` tokens."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count
        self.happened = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.__getitem__, Tensor.gather, torch.gather, Tensor.index_select, torch.index_select):
            self.happened |= any(index.shape[-1:] == (self._count,) for index in tensors_in(args[1:]))
        return function(*args, **(kwargs or {}))
