"""Corrects modules that depend on the batch's largest position or a token's index, which a shard hides."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from deepspeed_alst.models.structure.parts import Parts
from deepspeed_alst.trees import at, token_dim
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.upstream.torch import tree_map_only


@contextmanager
def global_positions(parts: Parts, last_position: int) -> Iterator[None]:
    """Inside the block, rotary embeddings scale as for the whole batch, and transformers checkpoints nothing."""
    with ExitStack() as stack:
        for rotary in parts.rotaries:
            stack.enter_context(patch_attribute(rotary, "forward", _rotary_forward(rotary.forward, last_position)))
        stack.enter_context(without_own_checkpointing([parts.decoder, *parts.layers]))
        yield


@contextmanager
def without_own_checkpointing(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Turns transformers' gradient checkpointing off, as it would recompute after our interceptions have ended."""
    with ExitStack() as stack:
        for module in modules:
            if isinstance(module, GradientCheckpointingLayer) or hasattr(module, "gradient_checkpointing"):
                stack.enter_context(patch_attribute(module, "gradient_checkpointing", False))
        yield


def _rotary_forward(forward: Callable[..., Any], last_position: int) -> Callable[..., Any]:
    """Dynamic rotary embeddings scale with the largest position, so they are shown the batch's as one more token."""
    signature = inspect.signature(forward)

    def with_last_position(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        positions = call.arguments.get("position_ids")
        if positions is None:
            return forward(*args, **kwargs)
        length = positions.shape[-1]
        call.arguments["position_ids"] = nn.functional.pad(positions, (0, 1), value=last_position)
        tables = forward(*call.args, **call.kwargs)
        return tree_map_only(Tensor, lambda table: table[at(token_dim(table, length + 1), slice(length))], tables)

    return with_last_position


@contextmanager
def without_temperature_tuning(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Inside the block, these attention modules of Llama 4 do not scale queries by their index in the shard."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(patch_attribute(module, "attn_temperature_tuning", False))
        yield


def scale_by_index(module: Any, queries: Tensor, indices: Tensor) -> Tensor:
    """Scales `[heads, tokens, dim]` as such a module would, by each token's index in its document, `[1, tokens]`."""
    scale = ((indices[0, :, None] + 1) // module.floor_scale).log1p() * module.attn_scale + 1
    return (queries * scale).to(queries.dtype)
