"""Holds the sharded cache of a whole model, and runs the model's own forward on one new token for each row."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from deepspeed_alst.decoding.rows import Rows
from deepspeed_alst.models.intercept.attention import AttentionRoute, intercept_attention
from deepspeed_alst.models.intercept.masks import read_mask
from deepspeed_alst.models.intercept.positions import without_own_checkpointing
from deepspeed_alst.models.points import sites_of
from deepspeed_alst.models.points.base import CannotShardGeneration, PassContext, SiteCache
from deepspeed_alst.models.whole_batch import WholeBatch
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.zero.hooks import patch_forward, without_zero_hooks


class ShardedCache:
    """A `ShardedCache` is filled by a sharded pass over the prompts, each of which `copies` rows go on from.

    transformers' loop holds it in place of a `Cache`, and calls `get_seq_length` and `reorder_cache`.
    """

    _batch: WholeBatch
    _context: PassContext
    _rows: Rows

    def __init__(self, copies: int) -> None:
        self._copies = copies
        self._by_layer: dict[nn.Module, list[SiteCache]] = {}

    def check(self, batch: WholeBatch, draws_random: bool) -> None:
        """Raises unless these prompts can be continued exactly."""
        if draws_random:
            raise CannotShardGeneration("the model draws random numbers, as for dropout", "Call model.eval() first.")
        if not batch.documents.real[:, -1].all():
            raise CannotShardGeneration("a prompt is empty or padded on the right", 'Pad with padding_side="left".')
        if (batch.documents.starts.sum(1) > 1).any():
            raise CannotShardGeneration("the position_ids of a row jump or restart", "Give each prompt its own row.")

    def attach(self, batch: WholeBatch, context: PassContext) -> None:
        """Has the pass with this context fill the cache."""
        self._batch = batch
        self._context = context
        self._rows = context.rows = Rows(context.layout, self._copies, context.device)
        for layer in dict.fromkeys(context.findings.parts.layers):
            caches = {site: site.new_cache(context, self._rows) for site in sites_of(layer, context.findings)}
            context.caches.update(caches)
            self._by_layer[layer] = list(caches.values())

    def decode(self, forward: Callable[..., Any], call: Mapping[str, Any]) -> Tensor:
        """Returns the logits, `[rows, 1, vocabulary]`, for a call with one token in each row. This is collective."""
        rows, parts = self._rows, self._context.findings.parts
        rows.begin_step()
        positions = call.get("position_ids")
        if positions is None:
            positions = rows.depths_on_device[:, None]
        positions = positions.expand(*positions.shape[:-2], len(rows), 1)
        arguments = self._batch.trial_arguments(call["input_ids"].mT, positions.mT.contiguous())
        for name in self._batch.token_types:
            if call.get(name) is not None:
                arguments[name] = call[name].mT
        with ExitStack() as stack:
            stack.enter_context(
                intercept_attention(parts.configs, AttentionRoute(_outside_layers, make_mask=read_mask))
            )
            stack.enter_context(without_own_checkpointing([parts.decoder, *parts.layers]))
            for layer, caches in self._by_layer.items():
                stack.enter_context(self._with_caches(layer, caches))
            return forward(**arguments).logits.transpose(0, 1)

    def free(self) -> None:
        """Frees the cache now. Its parts refer to each other, so they would wait for the garbage collector."""
        if self._by_layer:
            self._by_layer.clear()
            self._context.caches.clear()
            self._rows.free()

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return self._rows.layout.real.shape[1] + self._rows.step + 1

    def reorder_cache(self, order: Tensor) -> None:
        """Has each row go on from the row that `order` names, as beam search needs."""
        order = order.to(self._rows.device)
        self._rows.reorder(order)
        for cache in self._context.caches.values():
            cache.reorder(order)

    def _with_caches(self, layer: nn.Module, caches: Sequence[SiteCache]) -> Any:
        # ZeRO-3 gathers a layer's weights as it does in a sharded pass: all at once, or else child by child.
        if self._context.settings.activation_checkpointing:
            return patch_forward(layer, functools.partial(_run_layer, layer.forward, caches, [layer]))
        return patch_attribute(layer, "forward", functools.partial(_run_layer, layer.forward, caches, []))


def _run_layer(
    forward: Callable[..., Any], caches: Sequence[SiteCache], gathered: list[nn.Module], /, *args: Any, **kwargs: Any
) -> Any:
    with ExitStack() as stack:
        for cache in caches:
            stack.enter_context(cache.intercept())
        stack.enter_context(without_zero_hooks(gathered))
        return forward(*args, **kwargs)


def _outside_layers(call: Any) -> Tensor:
    raise CannotShardGeneration("the model calls attention outside its decoder layers", "Use model.generate.")
