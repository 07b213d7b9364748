"""Finds and replaces the tensors in nested arguments, and finds the dimension that holds a tensor's tokens."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from deepspeed_alst.upstream.torch import tree_leaves, tree_map

_SLOT = object()  # This marks the place of a tensor that `without_tensors` took out.


class Opaque(Tensor):
    """An `Opaque` passes for a tensor in other code, but the functions of this module leave it in place."""


def tensors_in(tree: Any) -> list[Tensor]:
    """Returns the tensors in nested lists, tuples and dicts, in a fixed order."""
    return [leaf for leaf in tree_leaves(tree) if _is_tensor(leaf)]


def without_tensors(tree: Any) -> Any:
    """Returns a copy of the tree with an empty slot for each tensor, so that the copy keeps no tensor alive."""
    return tree_map(lambda leaf: _SLOT if _is_tensor(leaf) else leaf, tree)


def with_tensors(tree: Any, tensors: Sequence[Tensor]) -> Any:
    """Returns a copy of the tree in which `tensors`, in order, replace its own tensors or fill its slots."""
    remaining = iter(tensors)
    return tree_map(lambda leaf: next(remaining) if leaf is _SLOT or _is_tensor(leaf) else leaf, tree)


def token_dim(tensor: Tensor, length: int) -> int | None:
    """Returns the dimension in which a model's tensor has its `length` tokens, or None if it has no such dimension.

    The tokens follow the batch dimension, whose size is 1. If the model has flattened the batch, they come first.
    """
    shape = tensor.shape
    for dim in range(1, len(shape)):
        if shape[dim - 1] == 1 and shape[dim] == length:
            return dim
    if shape and shape[0] == length:
        return 0
    return None


def at(dim: int | None, tokens: slice | Tensor) -> Any:
    """Returns the index that selects `tokens` along `dim`. If `dim` is None, the index selects the whole tensor."""
    if dim is None:
        return ...
    return (slice(None),) * dim + (tokens,)


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and not isinstance(leaf, Opaque)
