"""Turns the keys and values that layers share through a dict into inputs and results of those layers.

A tile would write only its own tokens into the model's dict, and backward would rerun a layer after the dict is gone.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.cache_utils import KVSharingDict

from deepspeed_alst.trees import tensors_in, with_tensors

_ARGUMENT = "shared_kv_states"


class _Entries(NamedTuple):
    """Holds entries of the dict with their tensors as `[1, tokens, heads, dim]`, which can be cut into tiles."""

    by_key: dict[Any, tuple[Tensor, ...]]


def with_shared_kv(run: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
    """Returns the layer's result, and adds the entries that it shares to the model's dict.

    `run(args, kwargs)` must come to `call_with_shared_kv`, any number of times, and join what that returns.
    """
    shared = kwargs.get(_ARGUMENT)
    if not isinstance(shared, KVSharingDict):
        return run(args, kwargs)
    result, written = run(args, kwargs | {_ARGUMENT: _Entries(_transposed(shared))})
    shared.update(_transposed(written.by_key))
    return result


def call_with_shared_kv(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls a layer's `forward` on arguments that have passed through `with_shared_kv`."""
    entries = kwargs.get(_ARGUMENT)
    if not isinstance(entries, _Entries):
        return forward(*args, **kwargs)
    given = _transposed(entries.by_key)
    shared = KVSharingDict(given)
    result = forward(*args, **(kwargs | {_ARGUMENT: shared}))
    written = {key: entry for key, entry in shared.items() if entry is not given.get(key)}
    return result, _Entries(_transposed(written))


def shares_its_kv(layer: nn.Module) -> bool:
    """Tells whether the layer adds its keys and values to the dict, for later layers."""
    return any(getattr(child, "store_full_length_kv", False) for child in layer.children())


def _transposed(entries: Mapping[Any, tuple[Tensor, ...]]) -> dict[Any, tuple[Tensor, ...]]:
    by_key = dict(entries)
    return with_tensors(by_key, [tensor.transpose(1, 2) for tensor in tensors_in(by_key)])
