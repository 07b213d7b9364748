"""Runs one decoder layer's own code, with its exchange points routed to whoever runs it."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from deepspeed_alst.devices import autocast_dtype
from deepspeed_alst.models.forward.tiler import Tiler
from deepspeed_alst.models.intercept.positions import without_own_checkpointing
from deepspeed_alst.models.intercept.recorded import unrecorded
from deepspeed_alst.models.intercept.shared_kv import call_with_shared_kv
from deepspeed_alst.models.points import sites_of
from deepspeed_alst.models.points.attention import AttentionSite
from deepspeed_alst.models.points.base import Example, PassContext, PointOptions, Site
from deepspeed_alst.models.points.mixer import MixerSite
from deepspeed_alst.models.structure.parts import contains, mlps_of
from deepspeed_alst.tiling.call import TiledCall
from deepspeed_alst.tiling.layer_forward import LayerProgram, Stopped
from deepspeed_alst.tiling.points import Exchange
from deepspeed_alst.tiling.products import skip_forward
from deepspeed_alst.tiling.rerun import RngState
from deepspeed_alst.tiling.tiles import cut
from deepspeed_alst.tiling.trace import LayerTrace, few_tokens, trace_layer, traced_tokens
from deepspeed_alst.trees import tensors_in, token_dim, with_tensors
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.zero.hooks import patch_forward, without_zero_hooks

# Runs that began before checkpoint version 4 tiled only layers with these points, and their dropout masks show it.
_TILED_IN_EARLY_RUNS: tuple[list[type], ...] = ([], [AttentionSite], [MixerSite], [MixerSite, AttentionSite])


class TracedLayer(NamedTuple):
    """Holds a layer's trace, with an example of the call at each of its exchange points."""

    trace: LayerTrace
    examples: Sequence[Example]


class LayerCode:
    """Runs `layer`'s own forward for one batch. Its inputs are its arguments, its keywords and each site's extras."""

    def __init__(self, layer: nn.Module, context: PassContext, tiler: Tiler) -> None:
        self.layer = layer
        self._context = context
        self._tiler = tiler
        self._forward = layer.forward
        self._fused_norms = tiler.fused_norms(layer)
        self._sites = sites_of(layer, context.findings)
        self.weights_without_gradient = {weight for site in self._sites for weight in site.weights_without_gradient}

    def extra_inputs(self, args: Any, kwargs: Any, rng: RngState, keeps_graph: bool) -> list[Any]:
        """Returns each site's extra inputs, for a checkpointed layer that will run with this random state."""
        extras: list[Any] = [None] * len(self._sites)

        def first_call(number: int, own_extras: Any) -> Any:
            extras[number] = own_extras
            return self._first_call(self._sites[number], (args, kwargs, extras), rng, keeps_graph)

        for number, site in enumerate(self._sites):
            extras[number] = site.extra_inputs(self._context, functools.partial(first_call, number))
        return extras

    def run(self, exchange: Exchange, args: Any, kwargs: Any, extras: Sequence[Any]) -> Any:
        """Runs the layer on any of the shard's tokens. Backward calls this too, after the forward pass has ended."""
        with ExitStack() as stack:
            for site, own_extras in zip(self._sites, extras, strict=True):
                stack.enter_context(site.intercept(functools.partial(exchange, site), self._context, own_extras))
            stack.enter_context(without_own_checkpointing([self.layer]))
            for norm, fused_forward in self._fused_norms.items():
                stack.enter_context(patch_attribute(norm, "forward", fused_forward))
            return call_with_shared_kv(self._forward, args, kwargs)

    def run_without_checkpointing(self, args: Any, kwargs: Any) -> Any:
        """Runs the layer on the whole shard under plain autograd."""
        inputs = args, kwargs, [site.extra_inputs(self._context, first_call=None) for site in self._sites]
        tiles_mlp = bool(self._context.settings.tiled_mlp)
        return self._run_whole(self.run, inputs, tiles_mlp=tiles_mlp, points_keep_graphs=not tiles_mlp)

    def trace(self, inputs: Any) -> TracedLayer | None:
        """Returns the layer's trace for inputs like these, or None if the layer cannot run in tiles."""
        context = self._context
        if not all(site.runs_in_tiles(context) for site in self._sites):
            return None
        tensors = tensors_in(inputs)
        forms = [(tensor.requires_grad, tensor.dtype) for tensor in tensors]
        key = self.layer, traced_tokens(context.layout.shard_length), autocast_dtype(tensors[0].device), *forms
        traced = context.findings.get(key, lambda: self._new_trace(inputs))
        if traced is not None and context.state.masks_follow_plan and context.draws_random:
            kinds = [type(site) for site in traced.trace.sites]
            if kinds not in _TILED_IN_EARLY_RUNS:
                return None
        return traced

    def program(
        self, function: Callable[..., Any], traced: TracedLayer | None, itemsize: int, rng: RngState, keeps_graph: bool
    ) -> LayerProgram:
        """Says how a runner is to run `function`, which is `run` or a wrapper of it, under the present plan."""
        if keeps_graph or traced is None:
            return self._whole_program(function, rng, keeps_graph)
        tile_size = self._tiler.tile_size(self.layer, itemsize)
        calls_so_far: Counter[type] = Counter()
        factories = []
        for site, example in zip(traced.trace.sites, traced.examples, strict=True):
            options = PointOptions(tile_size, rng, calls_so_far[type(site)])
            factories.append(site.point_factory(example, self._context, options))
            calls_so_far[type(site)] += 1
        tiles = cut(self._context.layout.shard_length, tile_size)
        return LayerProgram(function, tiles, traced.trace, new_points=lambda: [make() for make in factories])

    @torch.no_grad()
    def _first_call(self, site: Site, inputs: Any, rng: RngState, keeps_graph: bool) -> Any:
        """Runs the layer as far as the site's first call, on the tiles and random numbers of its forward pass."""
        length, hidden = self._context.layout.shard_length, tensors_in(inputs)[0]

        def stop(caller: Site, call: Any) -> Any:
            if caller is not site:
                raise ValueError(
                    f"{type(self.layer).__name__} mixes tokens before it calls {type(site.module).__name__}'s "
                    "indexer, which cannot be sharded."
                )
            raise Stopped(call)

        def run(*inputs: Any) -> Any:
            try:
                self.run(stop, *inputs)
            except Stopped as stopped:
                return stopped.args[0]
            raise ValueError(f"{type(site.module).__name__} does not call its indexer, so it cannot be sharded.")

        def find_unused() -> list[nn.Linear]:
            with without_zero_hooks([self.layer]):
                trace = trace_layer(self.layer, lambda exchange: run(*few_tokens(inputs, length)), stop, hidden.device)
            return trace.unused(values_at=[0])

        tile_size = length if keeps_graph else self._tiler.tile_size(self.layer, hidden.itemsize)
        with unrecorded():
            key = "first call", site, traced_tokens(length), autocast_dtype(hidden.device)
            with skip_forward(self._context.findings.get(key, find_unused)):
                return TiledCall(run, [self.layer], cut(length, tile_size), length, token_dim, rng=rng)(*inputs)

    def _whole_program(self, function: Callable[..., Any], rng: RngState, keeps_graph: bool) -> LayerProgram:
        context = self._context
        tiles_mlp = bool(context.settings.tiled_mlp) and not keeps_graph
        # With the layer's own random state, a kept graph has the dropout masks that a single tile would have.
        shares_rng = keeps_graph and not context.state.masks_follow_plan

        def run_whole(unused_exchange: Exchange, *inputs: Any) -> Any:
            return self._run_whole(function, inputs, tiles_mlp, keeps_graph, rng if shares_rng else None)

        return LayerProgram(run_whole, [slice(0, context.layout.shard_length)], keeps_graph=keeps_graph)

    def _run_whole(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        tiles_mlp: bool,
        points_keep_graphs: bool,
        rng: RngState | None = None,
    ) -> Any:
        """Runs the layer on the whole shard at once. Each point is then one differentiable call."""
        tile_size = self._tiler.tile_size(self.layer, tensors_in(inputs)[0].itemsize)
        calls_so_far: Counter[type] = Counter()

        def exchange(site: Site, call: Any) -> Any:
            options = PointOptions(tile_size, rng, calls_so_far[type(site)])
            calls_so_far[type(site)] += 1
            return site.on_whole_shard(call, self._context, options, points_keep_graphs)

        with ExitStack() as stack:
            if tiles_mlp:
                for mlp in mlps_of(self.layer):
                    # A site must get the whole shard.
                    if not any(contains(mlp, site.module) for site in self._sites):
                        stack.enter_context(patch_forward(mlp, self._tiler.tiled_forward(mlp, sized_like=mlp)))
            return function(exchange, *inputs)

    def _new_trace(self, inputs: Any) -> TracedLayer | None:
        length = self._context.layout.shard_length
        examples = []

        def stand_in(site: Site, call: Any) -> Any:
            result = site.on_few_tokens(call, self._context)
            examples.append(Example(_of_ones(call), _of_ones(result), traced_tokens(length)))
            return result

        def run(exchange: Exchange) -> Any:
            return self.run(exchange, *few_tokens(inputs, length))

        with without_zero_hooks([self.layer]), unrecorded():
            trace = trace_layer(self.layer, run, stand_in, tensors_in(inputs)[0].device)
        if not all(site.accepts(example) for site, example in zip(trace.sites, examples, strict=True)):
            return None
        return TracedLayer(trace, examples)


def _of_ones(tree: Any) -> Any:
    """Returns nested tensors of the same form, which hold next to no memory and depend on nothing in the trace."""
    ones = [
        torch.ones((), dtype=tensor.dtype, device=tensor.device)
        .expand(tensor.shape)
        .requires_grad_(tensor.requires_grad)
        for tensor in tensors_in(tree)
    ]
    return with_tensors(tree, ones)
