"""Predicts the memory and work of one call of a mixer. The formulas follow `tiling/` and `recurrence/`."""

import math

from deepspeed_alst.config import Settings
from deepspeed_alst.planner.costs.common import chunks_per_rank, gradient_sum_work
from deepspeed_alst.planner.measuring.ledger import Counts
from deepspeed_alst.planner.measuring.profile import MixerProfile


class MixerCosts:
    """`MixerCosts` are those of `length` tokens in all, on one rank. Sizes are in bytes.

    `hidden_bytes` is the size of one token of the mixer's output. A method's `tile` is the number of tokens in a tile.
    """

    def __init__(
        self, mixer: MixerProfile, settings: Settings, length: int, hidden_bytes: float, itemsize: int, extra_spans: int
    ) -> None:
        self.profile = mixer.tile
        self.is_sharded = mixer.is_sharded
        self._state_bytes = mixer.state_bytes
        self._settings = settings
        self._extra_spans = extra_spans
        self._spans = chunks_per_rank(settings) + extra_spans
        self.exchanges_states = settings.size > 1 or extra_spans > 0
        self._length = length
        self._shard = length // settings.size
        self._itemsize = itemsize
        self._gathered_hidden = length * hidden_bytes
        self.output = self._shard * hidden_bytes
        self.arguments = self._shard * mixer.argument_bytes

    def tile_count(self, tile: int) -> int:
        """Counts the mixer's tiles. A run of tokens whose document goes on in another rank ends in a short tile."""
        if self._settings.size == 1:
            short_tiles = 0
        elif self._settings.ring_size > 1:
            short_tiles = 3
        else:
            short_tiles = 1
        return math.ceil(self._shard / tile) + short_tiles + 2 * self._extra_spans

    def states(self, tile: int) -> float:
        """Returns the size of what backward needs beside the output: each tile's state, and each span's transition."""
        transitions = self._spans if self.exchanges_states else 0
        return (self.tile_count(tile) + transitions) * self._state_bytes

    def held(self, tile: int, reruns: bool) -> float:
        """Returns what the mixer holds until backward in a layer that runs on the whole shard.

        If backward `reruns` the mixer's tiles, their graphs are not held.
        """
        if not self.is_sharded:
            return self.profile.saved(self._length) + self._gathered_hidden
        held = self.output + self.states(tile)
        if not reruns:
            tiles = self.tile_count(tile)
            held += tiles * self.profile.saved(self._shard / tiles)
        return held

    def peak_beyond_held(self, tile: int, reruns: bool, keeps_products: bool) -> float:
        """Returns the most that the mixer's backward takes in such a layer, beyond `held`."""
        if not self.is_sharded:
            return self.profile.peak(self._length) - self.profile.saved(self._length) + 2 * self._gathered_hidden
        if reruns:
            return self.tile_peak(tile, keeps_products)
        return self.tile_peak(tile, keeps_products=False) - self.profile.saved(tile)

    def tile_peak(self, tile: int, keeps_products: bool) -> float:
        """Returns the most that a sharded mixer takes while it works on one tile. See `Tiling` for `keeps_products`."""
        peak = self.profile.peak(tile) + 4 * self._state_bytes
        if self.exchanges_states:
            # All ranks' summaries are gathered. A transition is at most as large as a state.
            peak += 4 * self._settings.size * self._spans * self._state_bytes
            if keeps_products:
                peak += self.profile.projected(self._shard - tile)
        return peak

    def forward(self, tile: int) -> Counts:
        """Returns the work of running the mixer's forward once."""
        if not self.is_sharded:
            return self.profile.forward(self._length, 1)
        return self.profile.forward(self._shard, self.tile_count(tile))

    def backward(self, tile: int) -> Counts:
        """Returns the work of the mixer's backward, without any rerun of its forward."""
        if not self.is_sharded:
            return self.profile.backward(self._length, 1)
        tiles = self.tile_count(tile)
        return self.profile.backward(self._shard, tiles).add(gradient_sum_work(self.profile, tiles, self._itemsize))
