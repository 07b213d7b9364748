"""Implements attention as an exchange point."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.attention.call import AttentionCall, MaskSpec
from deepspeed_alst.attention.sequence import ShardedSequence
from deepspeed_alst.attention.sharded import Attention, attend_shard, output_dot
from deepspeed_alst.decoding.attention import KVCache
from deepspeed_alst.decoding.rows import Rows
from deepspeed_alst.kernels.base import empty_token_major
from deepspeed_alst.models.intercept.attention import AttentionRoute, intercept_attention
from deepspeed_alst.models.intercept.positions import scale_by_index, without_temperature_tuning
from deepspeed_alst.models.points.base import Example, FirstCall, PassContext, PointFactory, PointOptions, Site
from deepspeed_alst.models.structure.parts import Parts, indexes_tokens
from deepspeed_alst.tiling.gradients import GradientSums
from deepspeed_alst.tiling.points import ExchangePoint


def sites_in(layer: nn.Module, parts: Parts) -> list[Site]:
    """Returns one site for every layer, since only running a layer shows whether it calls attention."""
    return [AttentionSite(layer, parts)]


class AttentionSite(Site):
    """Stands for all of a layer's calls of transformers' attention interface. A call is an `AttentionCall`."""

    def __init__(self, layer: nn.Module, parts: Parts) -> None:
        super().__init__(layer)
        self._configs = parts.configs
        self._is_last_layer = layer is parts.layers[-1]

    def extra_inputs(self, context: PassContext, first_call: FirstCall | None) -> Tensor | None:
        """Returns each token's index in its document, if the layer scales its queries by that."""
        if not indexes_tokens(self.module):
            return None
        return context.shared(
            "token indices", lambda: context.layout.indices_in_documents().to(context.device, non_blocking=True)
        )

    @contextmanager
    def intercept(
        self, handle: Callable[[Any], Any], context: PassContext, token_indices: Tensor | None
    ) -> Iterator[None]:
        temperature_tuned = [] if token_indices is None else indexes_tokens(self.module)

        def attend(call: AttentionCall) -> Tensor:
            for module in temperature_tuned:
                assert token_indices is not None
                call = call._replace(q=scale_by_index(module, call.q, token_indices))
            if context.settings.debug_skip_attention and not self._is_last_layer:
                call = call._replace(mask=MaskSpec(window=1))  # This takes attention's memory, in linear time.
            return handle(call)

        with ExitStack() as stack:
            stack.enter_context(without_temperature_tuning(temperature_tuned))
            stack.enter_context(intercept_attention(self._configs, AttentionRoute(attend)))
            yield

    def made_token_wise(self, looks_inside: bool) -> AbstractContextManager[Any]:
        # The check replaces attention itself for the whole model, since it also compares a user's own function.
        return without_temperature_tuning(indexes_tokens(self.module))

    def on_few_tokens(self, call: AttentionCall, context: PassContext) -> Tensor:
        return call.ones_like_output()

    def point_factory(self, example: Example, context: PassContext, options: PointOptions) -> PointFactory:
        seed = _dropout_seed(options)
        assert seed is not None
        return lambda: AttentionPoint(context.sequence, seed, self._next_cache(context))

    def on_whole_shard(
        self, call: AttentionCall, context: PassContext, options: PointOptions, keeps_graph: bool
    ) -> Tensor:
        if cache := self._next_cache(context):
            cache.keep(slice(0, context.layout.shard_length), call)
        return attend_shard(context.sequence, call, _dropout_seed(options))

    def new_cache(self, context: PassContext, rows: Rows) -> "_AttentionCaches":
        return _AttentionCaches(self, context, rows)

    def _next_cache(self, context: PassContext) -> KVCache | None:
        return context.caches[self].add() if context.caches else None


class _AttentionCaches:
    """Holds a `KVCache` for each call of attention that a layer makes, in the order of the calls."""

    def __init__(self, site: AttentionSite, context: PassContext, rows: Rows) -> None:
        self._site = site
        self._context = context
        self._rows = rows
        self._caches: list[KVCache] = []
        self._indexes_tokens = bool(indexes_tokens(site.module))

    def add(self) -> KVCache:
        self._caches.append(KVCache(self._rows))
        return self._caches[-1]

    def intercept(self) -> AbstractContextManager[None]:
        token_indices = self._rows.depths_on_device[None] if self._indexes_tokens else None
        return self._site.intercept(self._attend, self._context, token_indices)

    def reorder(self, order: Tensor) -> None:
        for cache in self._caches:
            cache.reorder(order)

    def _attend(self, call: AttentionCall) -> Tensor:
        return self._caches[next(self._rows.once_a_step(self, itertools.count))].attend(call)


def _dropout_seed(options: PointOptions) -> int | None:
    """Returns the same seed whether the layer runs in tiles or keeps its graph, so that the plan changes no mask."""
    if options.rng is None:
        return None
    if options.ordinal == 0:
        return options.rng.seed
    return hash((options.rng.seed, options.ordinal, 0))


class AttentionPoint(ExchangePoint):
    """Sends each tile's queries, keys and values off as the tile makes them. It keeps its output and log-sum-exp."""

    works_inside_tile = True

    def __init__(self, sequence: ShardedSequence, seed: int, cache: KVCache | None = None) -> None:
        self._cache = cache
        self._attention = Attention(sequence, seed)
        self._shard_length = sequence.shard_length
        self._has_qkv = False
        self._empty_output = torch.empty(0)  # It has the output's form, without tokens.
        self._lse: Tensor | None = None
        self._delta: Tensor | None = None

    def put(self, tile: slice, call: AttentionCall) -> None:
        if self._cache is not None:
            self._cache.keep(tile, call)
        self._attention.put(tile, call)
        self._empty_output = call.v.new_empty(len(call.q), 0, call.v.shape[2])

    def forward(
        self, order: Sequence[slice], keep: bool, backward_follows: bool
    ) -> tuple[Iterator[Tensor], list[Tensor]]:
        whole_output = None
        if keep:
            heads, _, value_dim = self._empty_output.shape
            whole_output = empty_token_major(self._empty_output, heads, self._shard_length, value_dim)
        outputs, lse = self._attention.forward(order, backward_follows, into=whole_output)
        self._has_qkv = backward_follows
        if keep or backward_follows:
            self._lse = lse
        if whole_output is None:
            return outputs, []
        return outputs, [whole_output.transpose(0, 1), lse]  # The transpose is contiguous, as offload stores it.

    def restore(self, kept: list[Tensor], order: Sequence[slice]) -> Iterator[Tensor]:
        whole_output, self._lse = kept
        return (whole_output[tile].transpose(0, 1) for tile in order)

    @property
    def wants_calls_with_gradients(self) -> bool:
        return not self._has_qkv

    def put_gradient(self, tile: slice, call: AttentionCall | None, output: Tensor, grad: Tensor) -> None:
        self._attention.put(tile, call, grad)
        if self._delta is None:
            assert self._lse is not None
            self._delta = self._lse.new_empty(len(output), self._shard_length, 1)
        self._delta[:, tile] = output_dot(output, grad)

    def backward(
        self, tiles: Sequence[slice], calls: Iterable[tuple[slice, Any]], sums: GradientSums
    ) -> Iterator[Sequence[Tensor | None]]:
        assert self._delta is not None and self._lse is not None
        qkv_grads, sinks_grad = self._attention.backward(tiles, self._delta, self._lse)
        self._delta = self._lse = None
        if sinks_grad is None:
            return qkv_grads
        return _with_sinks_gradient(qkv_grads, sinks_grad)


def _with_sinks_gradient(qkv_grads: Iterator[list[Tensor]], sinks_grad: Tensor) -> Iterator[Sequence[Tensor | None]]:
    """Gives the sinks' whole gradient to the first tile, as all tiles have the same sinks."""
    yield [*next(qkv_grads), sinks_grad]
    for grads in qkv_grads:
        yield [*grads, None]
        del grads
