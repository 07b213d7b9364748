"""The memory and work of one kind of decoder layer at any length. The formulas follow `tiling/`."""

import functools
import math
from typing import NamedTuple

from deepspeed_alst.activations.plan import Tiling
from deepspeed_alst.config import Settings
from deepspeed_alst.planner.attention_costs import AttentionCosts
from deepspeed_alst.planner.ledger import Counts
from deepspeed_alst.planner.profile import LayerProfile, MixerProfile, TileProfile
from deepspeed_alst.tiling.tiles import tile_tokens

_FP32 = 4


class LayerWork(NamedTuple):
    """What the parts of a layer's step cost."""

    with_graph: Counts  # forward and backward, if nothing is recomputed
    checkpointed: Counts  # the same, with the rerun in backward
    rerun: Counts  # one more forward, given attention's output
    attention: Counts  # what computing that output again adds
    projections: Counts  # what a rerun that attends adds to both. Backward runs these anyway.


class LayerCosts:
    """Sizes are in bytes, for `length` tokens in `rows` documents. A mixer's output counts as attention's."""

    def __init__(self, layer: LayerProfile, settings: Settings, length: int, rows: int, itemsize: int, on_cpu: bool):
        self._layer, self._settings, self._length, self._item, self._on_cpu = layer, settings, length, itemsize, on_cpu
        self._shard = length // settings.size
        self._attention = [AttentionCosts(shape, settings, length, rows) for shape in layer.attention]
        self.trains = layer.trains
        self.input = self._shard * layer.hidden_bytes
        self.weight_gradients = itemsize * (
            layer.tile.trained_weights + sum(mixer.tile.trained_weights for mixer in layer.mixers)
        )
        self.peak, self.work = functools.cache(self._peak), functools.cache(self._work)
        self.attention_output = functools.cache(self._attention_output)
        self.graph = functools.cache(self._graph)

    def tile(self, tiling: Tiling) -> int:
        """Returns the tokens of one tile."""
        tokens = tile_tokens(tiling.layer, self._shard, self._layer.widest_bytes, self._on_cpu, tiling.shrink[0])
        return min(tokens, self._shard)

    def draws_same_masks_in_graph(self, tiling: Tiling) -> bool:
        """Tells whether the layer's dropout masks stay the same if it keeps its graph, as one tile."""
        return self._layer.runs_in_tiles and not self._layer.mixers and self.tile(tiling) == self._shard

    def _attention_output(self, tiling: Tiling) -> float:
        """Returns what a checkpointed layer can keep beside its input."""
        if not self._layer.runs_in_tiles:
            return 0
        mixed = sum(self.input + self._states(mixer, tiling) for mixer in self._layer.mixers)
        return mixed + sum(call.output + call.lse for call in self._attention)

    def _graph(self, tiling: Tiling, tiles_mlp: bool) -> float:
        """Returns what the layer holds until backward if it keeps its autograd graph, its input included."""
        held = self._layer.tile.saved(self._shard) + sum(call.lse for call in self._attention)
        if tiles_mlp:
            held -= self._layer.saved_by_mlp(self._shard)
        if not self._settings.activation_checkpointing:  # Its input is not copied then.
            held -= self.input
        return held + sum(self._held_by_mixer(mixer, tiling, tiles_mlp) for mixer in self._layer.mixers)

    def _peak(self, tiling: Tiling, keeps_graph: bool, has_attention: bool) -> float:
        """Returns the most that the layer's backward holds, with all that the layer itself has kept."""
        if not self.trains:  # Only forward runs, which takes no more than that.
            has_attention = False
        tiles_mlp = bool(self._settings.tiled_mlp)
        if not self._settings.activation_checkpointing:
            return self._peak_of_whole(tiling, tiles_mlp) - self.input
        if keeps_graph:
            return self._peak_of_whole(tiling, tiles_mlp=False)
        if not self._layer.runs_in_tiles:
            return self._peak_of_whole(tiling, tiles_mlp)
        return self._peak_in_tiles(tiling, has_attention)

    def _peak_in_tiles(self, tiling: Tiling, has_attention: bool) -> float:
        profile, tile = self._layer.tile, self.tile(tiling)
        has_several = tile < self._shard
        held = 2 * self.input + self._sums(profile, has_several)  # The incoming gradient becomes the outgoing one.
        most = profile.peak(tile)
        for call in self._attention:
            kept = call.lse + (call.output if has_attention else 0)
            spread, buffers = call.qkv + call.gradient, call.exchange_buffers(tile / self._shard)
            if has_several:
                in_tiles = most + spread + buffers
            else:
                in_tiles = most + (0 if has_attention else spread)
            # Gradients come back into new tensors, and the next tile's are already under way.
            returning = call.qkv * tile / self._shard + buffers * (2 if has_several else 1)
            in_attention = profile.at_exchange(tile) + spread + max(returning, call.workspace(tiling.head_chunks))
            most = kept + max(in_tiles, in_attention)
        for mixer in self._layer.mixers:
            # Its output and that one's gradient are whole, and then its input takes the place of the output.
            held += self._states(mixer, tiling) + (3 if has_attention else 2) * self.input
            if has_several:
                held += self._sums(mixer.tile, has_several)
            else:
                held += self._item * profile.trained_weights
            most = max(most - (self.input if has_attention else 0), self._mixer_peak(mixer, tiling, reruns=True))
        return held + most

    def _peak_of_whole(self, tiling: Tiling, tiles_mlp: bool) -> float:
        """Covers a layer whose own code runs on the whole shard at once."""
        layer, shard, tile = self._layer, self._shard, self.tile(tiling)
        if tiles_mlp:
            saved = layer.tile.saved(shard) - layer.saved_by_mlp(shard)
            most = saved + self.input + layer.tile.peak(tile) + self._sums(layer.tile, tile < shard)
        else:
            most = layer.tile.peak(shard)
        at_exchange = layer.tile.at_exchange(shard)
        for call in self._attention:
            exchanging = max(call.qkv + call.exchange_buffers(1) - call.gradient, call.workspace(tiling.head_chunks))
            most = max(most, at_exchange + call.qkv + call.gradient + exchanging)
        held = 2 * self.input + sum(call.lse for call in self._attention)
        for mixer in layer.mixers:
            held += self._held_by_mixer(mixer, tiling, tiles_mlp)
            if not mixer.is_sharded:
                working = mixer.tile.peak(self._length) - mixer.tile.saved(self._length)
                working += 2 * self._length * layer.hidden_bytes
            elif tiles_mlp:
                working = self._mixer_peak(mixer, tiling, reruns=True)
            else:
                working = self._mixer_peak(mixer, tiling, reruns=False) - mixer.tile.saved(tile)
            most = max(most, at_exchange + self.input + working + self._sums(mixer.tile, True))
        return held + most

    def _held_by_mixer(self, mixer: MixerProfile, tiling: Tiling, reruns: bool) -> float:
        if not mixer.is_sharded:
            return mixer.tile.saved(self._length) + self._length * self._layer.hidden_bytes
        held = self.input + self._states(mixer, tiling)
        if not reruns:
            tiles = self._mixer_tiles(tiling)
            held += tiles * mixer.tile.saved(self._shard / tiles)
        return held

    def _mixer_peak(self, mixer: MixerProfile, tiling: Tiling, reruns: bool) -> float:
        tile = self.tile(tiling)
        peak = mixer.tile.peak(tile) + 4 * mixer.state_bytes
        if self._settings.size > 1:
            # All ranks' summaries are gathered. A transition is at most as large as a state.
            peak += 4 * self._settings.size * min(self._settings.ring_size, 2) * mixer.state_bytes
            if reruns and tiling.keeps_products:
                peak += mixer.tile.projected(self._shard - tile)
        return peak

    def _mixer_tiles(self, tiling: Tiling) -> int:
        """A run of tokens whose document goes on in the next rank ends in a short tile of its own."""
        short_tiles = 0 if self._settings.size == 1 else 3 if self._settings.ring_size > 1 else 1
        return math.ceil(self._shard / self.tile(tiling)) + short_tiles

    def _states(self, mixer: MixerProfile, tiling: Tiling) -> float:
        transitions = min(self._settings.ring_size, 2) if self._settings.size > 1 else 0
        return (self._mixer_tiles(tiling) + transitions) * mixer.state_bytes

    @staticmethod
    def _sums(profile: TileProfile, has_several: bool) -> float:
        """Returns the size of the fp32 sums of weight gradients, which a single tile does without."""
        return _FP32 * profile.trained_weights if has_several else 0

    def _work(self, tiling: Tiling) -> LayerWork:
        layer, shard, tile = self._layer, self._shard, self.tile(tiling)
        profile, tiles = layer.tile, math.ceil(shard / tile)
        attention, backward = Counts(), Counts()
        for call in self._attention:
            attention.add(call.forward())
            backward.add(call.backward())
        recomputed = Counts()
        for mixer in layer.mixers:
            forward_once, mixer_backward = self._mixer_work(mixer, tiling)
            # Where a document spans ranks, the scans run once more in each direction. The GEMMs do not.
            if mixer.is_sharded and self._settings.size > 1:
                attention.add(forward_once.without_products(self._item))
                backward.add(mixer_backward.without_products(self._item))
            attention.add(forward_once)
            backward.add(mixer_backward)
            recomputed.add(forward_once)

        with_graph = Counts().add(attention).add(profile.forward(shard, 1))
        forward = profile.forward(shard, tiles)
        checkpointed = Counts().add(attention).add(forward)
        if layer.runs_in_tiles and (self._attention or layer.mixers):
            # All tiles but one stop at attention first. A mixer's input is made by all of them.
            stopped, calls = (shard, tiles) if layer.mixers else (shard - tile, tiles - 1)
            projecting = profile.up_to_exchange(stopped, calls)
            checkpointed.add(projecting).add(self._products(layer.skipped.feeds_attention), -stopped)
            recomputed.add(projecting).add(self._products(layer.skipped.ends_projection), -stopped)
        elif not layer.runs_in_tiles:
            recomputed.add(attention)
        if self.trains:
            with_graph.add(backward).add(profile.backward(shard, 1))
            checkpointed.add(backward).add(profile.backward(shard, tiles)).add(recomputed).add(forward)
            checkpointed.add(self._products(layer.skipped.ends_layer), -shard)
            checkpointed.add(summing(profile, tiles, self._item))

        if not layer.runs_in_tiles:
            return LayerWork(with_graph, checkpointed, forward.add(attention), Counts(), Counts())
        projections = self._products(layer.skipped.feeds_attention * shard)
        attention.add(profile.up_to_exchange(shard, tiles)).add(projections, -1)
        return LayerWork(with_graph, checkpointed, forward.add(projections, -1), attention, projections)

    def _mixer_work(self, mixer: MixerProfile, tiling: Tiling) -> tuple[Counts, Counts]:
        """Returns one run of its forward, and its backward."""
        if not mixer.is_sharded:
            return mixer.tile.forward(self._length, 1), mixer.tile.backward(self._length, 1)
        tiles = self._mixer_tiles(tiling)
        backward = mixer.tile.backward(self._shard, tiles).add(summing(mixer.tile, tiles, self._item))
        return mixer.tile.forward(self._shard, tiles), backward

    def _products(self, flops: float) -> Counts:
        return Counts.of_products(flops, self._item)


def summing(profile: TileProfile, tiles: int, itemsize: int) -> Counts:
    """Returns the work of adding the tiles' weight gradients to their fp32 sums."""
    if tiles == 1:
        return Counts()
    return Counts(bytes_moved=tiles * profile.trained_weights * (2 * _FP32 + itemsize))
