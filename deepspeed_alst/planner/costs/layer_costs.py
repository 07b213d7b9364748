"""Predicts the memory and work of one kind of decoder layer at any length. The formulas follow `tiling/`.

They are exact for the usual layers, whose exchange points are dense or sparse attention, a mixer, or a mixer and
then attention. For any other layer that runs in tiles they are upper bounds.
"""

import functools
import math
from typing import NamedTuple

from deepspeed_alst.activations.plan import Tiling
from deepspeed_alst.config import Settings
from deepspeed_alst.planner.costs.attention_costs import AttentionCosts
from deepspeed_alst.planner.costs.common import gradient_sum_bytes, gradient_sum_work
from deepspeed_alst.planner.costs.mixer_costs import MixerCosts
from deepspeed_alst.planner.costs.sparse_costs import SparseCosts
from deepspeed_alst.planner.measuring.ledger import Counts
from deepspeed_alst.planner.measuring.profile import AttentionShape, LayerProfile, MixerProfile, SparseShape
from deepspeed_alst.tiling.tiles import tile_tokens

_USUAL_POINTS: tuple[list[type], ...] = (
    [],
    [AttentionShape],
    [SparseShape],
    [MixerProfile],
    [MixerProfile, AttentionShape],
)


class LayerWork(NamedTuple):
    """`LayerWork` holds the parts from which a layer's work under any plan is added up."""

    with_graph: Counts  # forward and backward, if nothing is recomputed
    checkpointed: Counts  # forward and backward, with the rerun in backward
    rerun: Counts  # one more forward, given attention's output
    attention: Counts  # what computing that output again adds
    projections: Counts  # what a rerun that attends adds to `rerun` and `attention`. Backward runs these anyway.


class _PointWork(NamedTuple):
    """`_PointWork` holds the work of all of a layer's exchange points, without the token-wise code around them."""

    forward: Counts
    backward: Counts
    mixer_reruns: Counts  # what a checkpointed layer adds to `backward`


class LayerCosts:
    """`LayerCosts` are those of `length` tokens in `documents` documents, on one rank. Sizes are in bytes.

    "Attention's output" means the outputs of all the layer's exchange points, as a plan keeps or drops them together.
    """

    def __init__(
        self,
        layer: LayerProfile,
        settings: Settings,
        length: int,
        documents: int,
        itemsize: int,
        on_cpu: bool,
        extra_spans: int = 0,
    ) -> None:
        self._layer = layer
        self._settings = settings
        self._itemsize = itemsize
        self._on_cpu = on_cpu
        self._shard = length // settings.size
        self._attention = [AttentionCosts(shape, settings, length, documents) for shape in layer.attention]
        self._sparse = [SparseCosts(shape, settings, length, documents, on_cpu) for shape in layer.sparse]
        self._mixers = [
            MixerCosts(mixer, settings, length, layer.hidden_bytes, itemsize, extra_spans) for mixer in layer.mixers
        ]
        has_usual_points = [type(point) for point in layer.exchange_points] in _USUAL_POINTS
        self._uses_bounds = layer.runs_in_tiles and not has_usual_points

        self.trains = layer.trains
        self.input = self._shard * layer.hidden_bytes
        trained_weights = layer.tile.trained_weights + sum(mixer.profile.trained_weights for mixer in self._mixers)
        trained_weights += sum(shape.compressor.trained_weights for shape in layer.sparse if shape.compressor)
        self.selection = sum(call.selection for call in self._sparse)  # Every plan keeps this on the device.
        self.weight_gradients = itemsize * trained_weights
        # A search asks the same questions many times.
        self.attention_output = functools.cache(self._attention_output)
        self.graph = functools.cache(self._graph)
        self.peak = functools.cache(self._peak)
        self.work = functools.cache(self._work)

    def tile(self, tiling: Tiling) -> int:
        """Returns the number of tokens in one tile."""
        layer_shrink, _ = tiling.shrink
        tokens = tile_tokens(tiling.layer, self._shard, self._layer.widest_bytes, self._on_cpu, layer_shrink)
        return min(tokens, self._shard)

    def draws_same_masks_in_graph(self, tiling: Tiling) -> bool:
        """Tells whether the layer's dropout masks are sure to stay the same if it keeps its graph, as one tile."""
        if not self._layer.runs_in_tiles or self._mixers or len(self._attention) > 1:
            return False
        return self.tile(tiling) == self._shard

    def fetched_ahead(self, earlier: "LayerCosts", tiling: Tiling) -> float:
        """Returns what has come back from the host for the `earlier` layer, while this layer is at its peak."""
        if self._uses_bounds or earlier._uses_bounds:
            return earlier.input + max(earlier.input, earlier.attention_output(tiling))
        if self._sparse:
            return earlier.input + earlier.attention_output(tiling)
        if self._attention and self._layer.runs_in_tiles:
            # Attention's output is fetched only once the gradient of this layer's own is gone.
            return earlier.input
        return 2 * earlier.input

    def _attention_output(self, tiling: Tiling) -> float:
        """Returns what a checkpointed layer can keep beside its input."""
        if not self._layer.runs_in_tiles:
            return 0
        of_mixers = sum(mixer.output + mixer.states(self.tile(tiling)) for mixer in self._mixers)
        of_sparse = sum(call.rows for call in self._sparse)
        return of_mixers + of_sparse + sum(call.output + call.lse for call in self._attention)

    def _graph(self, tiling: Tiling, tiles_mlp: bool) -> float:
        """Returns what the layer holds until backward if it keeps its autograd graph, its input included."""
        held = self._layer.tile.saved(self._shard) + sum(call.lse for call in self._attention)
        held += sum(call.table + call.lse + call.compressor_peak() for call in self._sparse)
        if tiles_mlp:
            held -= self._layer.saved_by_mlp(self._shard)
        if not self._settings.activation_checkpointing:  # Its input is not copied then.
            held -= self.input
        return held + sum(mixer.held(self.tile(tiling), reruns=tiles_mlp) for mixer in self._mixers)

    def _peak(self, tiling: Tiling, keeps_graph: bool, has_attention: bool) -> float:
        """Returns the most that the layer's backward holds, with all that the layer itself has kept.

        `has_attention` says whether attention's output is stored when that backward begins. An indexer runs in forward,
        but may take more.
        """
        selecting = [2 * self.input + call.selection_peak() for call in self._sparse]
        return max([self._peak_of_backward(tiling, keeps_graph, has_attention), *selecting])

    def _peak_of_backward(self, tiling: Tiling, keeps_graph: bool, has_attention: bool) -> float:
        tiles_mlp = bool(self._settings.tiled_mlp)
        if not self._settings.activation_checkpointing:
            return self._peak_of_whole(tiling, tiles_mlp) - self.input
        if keeps_graph:
            return self._peak_of_whole(tiling, tiles_mlp=False)
        if not self._layer.runs_in_tiles:
            return self._peak_of_whole(tiling, tiles_mlp)
        if self._uses_bounds:
            return self._peak_bound(tiling)
        # A layer that backward does not reach only runs forward, which takes no more than a backward that attends.
        return self._peak_in_tiles(tiling, has_attention and self.trains)

    def _peak_in_tiles(self, tiling: Tiling, has_attention: bool) -> float:
        """Returns the peak of a checkpointed layer with the usual exchange points."""
        profile, tile = self._layer.tile, self.tile(tiling)
        has_several_tiles = tile < self._shard
        held = 2 * self.input  # These are the input and the incoming gradient, which becomes the outgoing one.
        if has_several_tiles:
            held += gradient_sum_bytes(profile, self._shard)
        working = profile.peak(tile)

        if self._attention:
            (call,) = self._attention
            in_tiles = working
            if has_several_tiles:
                in_tiles = working + (call.qkv + call.gradient) + call.exchange_buffers(tile / self._shard)
            elif not has_attention:
                in_tiles = working + (call.qkv + call.gradient)
            kept = call.lse + call.output if has_attention else call.lse
            working = kept + max(in_tiles, self._peak_in_attention(call, tiling))

        for sparse in self._sparse:
            in_tiles = sparse.table + sparse.in_backward(tile) + working
            working = max(in_tiles, profile.at_exchange(tile) + sparse.compressor_peak())
            if self._layer.sparse[0].compressor:  # Its input is collected from the tiles.
                working += self._shard * self._layer.sparse[0].compressor_input + sparse.rows
            if has_attention:
                held += sparse.rows

        if self._mixers:
            (mixer,) = self._mixers
            # Its output and that one's gradient are whole, and then its input takes the place of the output.
            held += mixer.states(tile) + 2 * self.input
            if has_attention:  # The stored output stays during the mixer's backward too.
                held += self.input
                working -= self.input
            if has_several_tiles:
                held += gradient_sum_bytes(mixer.profile, self._shard)
            else:  # The single tile's weight gradients wait for the mixer's backward.
                held += self._itemsize * profile.trained_weights
            working = max(working, mixer.tile_peak(tile, tiling.keeps_products))
        return held + working

    def _peak_in_attention(self, call: AttentionCosts, tiling: Tiling) -> float:
        """Returns what a layer in tiles works with during attention's backward, and while its gradients return."""
        tile = self.tile(tiling)
        buffers = call.exchange_buffers(tile / self._shard)
        if tile < self._shard:  # The next tile's gradients are already under way.
            buffers *= 2
        returning = call.qkv * tile / self._shard + buffers  # Gradients come back into new tensors.
        in_head_layout = call.qkv + call.gradient
        return self._layer.tile.at_exchange(tile) + in_head_layout + max(returning, call.workspace(tiling.head_chunks))

    def _peak_bound(self, tiling: Tiling) -> float:
        """Returns an upper bound on the peak of a checkpointed layer with any exchange points.

        Every point's output and that output's gradient are taken to last through the layer's backward, whether the
        outputs were stored or recomputed. Only one point at a time holds its inputs and their gradients.
        """
        profile, tile = self._layer.tile, self.tile(tiling)
        held = 3 * self.input + gradient_sum_bytes(profile, self._shard)  # These are the input and the two gradients.
        held += 2 * self.attention_output(tiling)
        held += sum(gradient_sum_bytes(mixer.profile, self._shard) for mixer in self._mixers)
        working = []
        for call in self._attention:
            in_tiles = profile.peak(tile) + call.qkv + call.gradient + 2 * call.exchange_buffers(tile / self._shard)
            working.append(max(in_tiles, self._peak_in_attention(call, tiling)))
        for mixer in self._mixers:
            working.append(2 * mixer.arguments + max(profile.peak(tile), mixer.tile_peak(tile, tiling.keeps_products)))
        working += [profile.peak(tile) + call.table + call.in_backward(tile) for call in self._sparse]
        return held + max(working)

    def _peak_of_whole(self, tiling: Tiling, tiles_mlp: bool) -> float:
        """Returns the peak of a layer whose own code runs on the whole shard at once."""
        profile, shard, tile = self._layer.tile, self._shard, self.tile(tiling)
        if tiles_mlp:
            saved = profile.saved(shard) - self._layer.saved_by_mlp(shard)
            working = saved + self.input + profile.peak(tile)
            if tile < shard:
                working += gradient_sum_bytes(profile, self._shard)
        else:
            working = profile.peak(shard)

        at_exchange = profile.at_exchange(shard)
        for call in self._attention:
            exchanging = max(call.qkv + call.exchange_buffers(1) - call.gradient, call.workspace(tiling.head_chunks))
            working = max(working, at_exchange + call.qkv + call.gradient + exchanging)
        held = 2 * self.input + sum(call.lse for call in self._attention)
        held += sum(call.table + call.lse + call.in_backward(shard) + call.compressor_peak() for call in self._sparse)
        for mixer in self._mixers:
            held += mixer.held(tile, reruns=tiles_mlp)
            in_mixer = mixer.peak_beyond_held(tile, reruns=tiles_mlp, keeps_products=tiling.keeps_products)
            working = max(working, at_exchange + self.input + in_mixer + gradient_sum_bytes(mixer.profile, self._shard))
        return held + working

    def _work(self, tiling: Tiling) -> LayerWork:
        """Returns the layer's work by part."""
        profile, skipped = self._layer.tile, self._layer.skipped
        shard, tile = self._shard, self.tile(tiling)
        tiles = math.ceil(shard / tile)
        points = self._point_work(tile)
        forward = profile.forward(shard, tiles)

        with_graph = points.forward.copy().add(profile.forward(shard, 1))
        checkpointed = points.forward.copy()
        for sparse in self._sparse:  # It attends in every run of a tile, and selects once.
            forward.add(sparse.attend())
            with_graph.add(sparse.attend()).add(sparse.select())
            checkpointed.add(sparse.select())
        checkpointed.add(forward)
        recomputed = points.mixer_reruns  # what backward runs again beside `forward`
        if not self._layer.runs_in_tiles:
            recomputed.add(points.forward)
        elif self._uses_bounds:
            # Forward runs the tiles up to each point. Backward does so twice: for the point's inputs, and for their
            # gradients. Each of those last runs but the first point's may go back through the whole layer.
            runs_to_points = self._runs_to_points_bound(tiles)
            later_points = len(self._layer.exchange_points) - 1
            checkpointed.add(runs_to_points)
            recomputed.add(runs_to_points, 2).add(profile.backward(shard, tiles), later_points)
            recomputed.add(gradient_sum_work(profile, tiles + 1, self._itemsize), later_points)
        elif self._layer.exchange_points:
            # All tiles but one stop at attention first. A mixer's input is made by all of them.
            stopped_tokens, stopped_tiles = (shard, tiles) if self._mixers else (shard - tile, tiles - 1)
            projecting = profile.up_to_exchange(stopped_tokens, stopped_tiles)
            checkpointed.add(projecting).add(self._products(skipped.feeds_attention), -stopped_tokens)
            recomputed.add(projecting).add(self._products(skipped.ends_projection), -stopped_tokens)

        if self.trains:
            with_graph.add(points.backward).add(profile.backward(shard, 1))
            checkpointed.add(points.backward).add(profile.backward(shard, tiles)).add(recomputed).add(forward)
            if not self._uses_bounds:
                checkpointed.add(self._products(skipped.ends_layer), -shard)
            checkpointed.add(gradient_sum_work(profile, tiles, self._itemsize))

        if not self._layer.runs_in_tiles:  # It has no separate attention output, so every rerun attends.
            rerun, attention, projections = forward.add(points.forward), Counts(), Counts()
        elif self._uses_bounds:
            rerun, attention, projections = forward, points.forward.add(runs_to_points), Counts()
        else:
            projections = self._products(skipped.feeds_attention * shard)
            attention = points.forward.add(profile.up_to_exchange(shard, tiles)).add(projections, -1)
            rerun = forward.add(projections, -1)
        return LayerWork(with_graph, checkpointed, rerun, attention, projections)

    def _point_work(self, tile: int) -> _PointWork:
        work = _PointWork(forward=Counts(), backward=Counts(), mixer_reruns=Counts())
        for call in self._attention:
            work.forward.add(call.forward())
            work.backward.add(call.backward())
        for sparse in self._sparse:
            work.forward.add(sparse.gather())
            work.backward.add(sparse.attend_backward()).add(sparse.gather_backward())
        for mixer in self._mixers:
            forward, backward = mixer.forward(tile), mixer.backward(tile)
            # Where a state passes between spans, the scans run once more in each direction. The GEMMs do not.
            if mixer.is_sharded and mixer.exchanges_states:
                work.forward.add(forward.without_products(self._itemsize))
                work.backward.add(backward.without_products(self._itemsize))
            work.forward.add(forward)
            work.backward.add(backward)
            work.mixer_reruns.add(forward)
        return work

    def _runs_to_points_bound(self, tiles: int) -> Counts:
        """Returns an upper bound on the work of running all tiles up to each exchange point in turn.

        The code before the first point is measured. A run up to a later point counts as a run of the whole layer.
        """
        profile = self._layer.tile
        later_points = len(self._layer.exchange_points) - 1
        return profile.up_to_exchange(self._shard, tiles).add(profile.forward(self._shard, tiles), later_points)

    def _products(self, flops: float) -> Counts:
        return Counts.of_products(flops, self._itemsize)
