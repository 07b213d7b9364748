"""What a model gets from transformers' mask interface: a description of its mask, in place of a tensor."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig

from deepspeed_alst.attention.sharded import MaskSpec
from deepspeed_alst.trees import tensors_in

_GRID = 64


class _MaskStandIn(MaskSpec):
    __iter__ = None

    def __getitem__(self, index: Any) -> "_MaskStandIn":
        return self  # Models trim a mask to the tokens at hand, which leaves it the same kind of mask.


def read_mask(
    *, config: PreTrainedConfig, local_size: int | None = None, use_vmap: bool = False, **options: Any
) -> MaskSpec | None:
    """None for a plain causal mask. The model hands it to the layers it is meant for, so no family needs a rule."""
    if use_vmap or "allow_is_bidirectional_skip" in options:
        raise ValueError("This model builds a bidirectional or custom attention mask, which cannot be sharded.")
    if local_size is None:
        return None
    window, chunk = (getattr(config, key, None) == local_size for key in ("sliding_window", "attention_chunk_size"))
    if window == chunk:
        raise ValueError("Cannot tell sliding_window from attention_chunk_size in this model's config.")
    return _MaskStandIn(window=local_size) if window else _MaskStandIn(chunk=local_size)


def overlay_error(mask: MaskSpec | None, options: Mapping[str, Any], positions: Tensor | None) -> ValueError | None:
    """An error if the model's own `mask_function`, among the mask interface's `options`, says more than `mask` does.

    It is asked about all neighbours and a grid of other pairs. It may answer by index, or by document and position
    as transformers does where `positions`, `[rows, tokens]`, jump.
    """
    function, length, device = options["mask_function"], options["q_length"], options["device"]
    mask, rows = mask or MaskSpec(), torch.arange(options["batch_size"], device=device)[:, None]

    def expected(queries: Tensor, keys: Tensor) -> Tensor:
        visible = keys <= queries
        if mask.window is not None:  # Some models build a mask with a window of 0, and never use it.
            visible &= queries - keys < mask.window
        if mask.chunk:
            visible &= queries // mask.chunk == keys // mask.chunk
        return visible

    def got(queries: Tensor, keys: Tensor) -> Tensor:
        return function(rows, torch.zeros_like(rows), queries[None], keys[None])

    tokens = torch.arange(length, device=device)
    grid = torch.cat([tokens[:_GRID], tokens[:: max(length // _GRID, 1)]])
    neighbours = torch.stack([tokens[1:], tokens[:-1]], 1)
    queries, keys = torch.cat([neighbours, neighbours.flip(1), torch.cartesian_prod(grid, grid)]).unbind(1)
    with _LookUps(len(queries)) as look_ups:
        answers = got(queries, keys)
    wrong = answers != expected(queries, keys)
    if positions is not None:
        positions = positions.to(device)
        documents = torch.nn.functional.pad(positions.diff() != 1, (1, 0)).cumsum(1)
        together = documents[:, queries] == documents[:, keys]
        wrong = wrong & (answers != (together & expected(positions[:, queries], positions[:, keys])))
    found = wrong.any()
    if not look_ups.happened:  # It is arithmetic on indices, so it can be asked about pairs beyond this shard too.
        far = (2 ** torch.arange(0, 24, 0.5, device=device)).long()
        queries, keys = torch.cartesian_prod(far, far).unbind(1)
        found |= (got(queries, keys) != expected(queries, keys)).any()
    message = "This model lays its own pattern over the attention mask (a mask_function or block_sequence_ids)"
    return ValueError(f"{message}, which cannot be sharded.") if found else None


class _LookUps(TorchFunctionMode):
    """Notes whether a tensor is indexed by `count` tokens."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count, self.happened = count, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.__getitem__, Tensor.gather, torch.gather, Tensor.index_select, torch.index_select):
            self.happened |= any(index.shape[-1:] == (self._count,) for index in tensors_in(args[1:]))
        return function(*args, **(kwargs or {}))
