"""Holds what was measured of a model, as functions of the number of tokens. Ranks exchange these as plain data."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from deepspeed_alst.attention.call import MaskSpec
from deepspeed_alst.kernels.base import Problem
from deepspeed_alst.planner.measuring.ledger import Counts

# A model is measured at these two lengths. Both hold whole chunks of any scan.
SHORT_LENGTH = 256
LONG_LENGTH = 512
_LENGTH_DIFFERENCE = LONG_LENGTH - SHORT_LENGTH


class Line(NamedTuple):
    """A `Line` is a number of bytes that grows linearly with the tokens. Call it with a number of tokens."""

    fixed: float = 0
    per_token: float = 0

    @classmethod
    def through(cls, short: float, long: float) -> "Line":
        """Returns the line through the bytes that were measured at the short and at the long length."""
        slope = max(long - short, 0) / _LENGTH_DIFFERENCE
        return cls(fixed=long - slope * LONG_LENGTH, per_token=slope)

    def __call__(self, tokens: float) -> float:
        return max(self.fixed + self.per_token * tokens, 0)


class Peak(NamedTuple):
    """A `Peak` is the highest of several lines. Call it with a number of tokens.

    One line would not do: weight gradients decide a small tile's peak, and activations a large one's.
    """

    lines: tuple[Line, ...]

    @classmethod
    def through(cls, short: Mapping[Any, float], long: Mapping[Any, float]) -> "Peak":
        """Returns the peak of two runs, given the live bytes at each moment of the short and of the long one."""
        lines = [Line.through(short[moment], long[moment]) for moment in long if moment in short]
        # Only a line that is the highest at some length is kept.
        highest = {max(lines, key=lambda line: line(2**power), default=Line()) for power in range(24)}
        return cls(tuple(sorted(highest)))

    def __call__(self, tokens: float) -> float:
        return max(line(tokens) for line in self.lines)


class Work(NamedTuple):
    """`Work` gives a piece of code's `Counts` for any number of tokens, in any number of calls."""

    per_call: Counts  # such as launches, and reading the weights
    per_token: Counts

    @classmethod
    def through(cls, short: Counts, long: Counts) -> "Work":
        """Returns the work that fits the counts of one call at the short length and one at the long length."""
        per_token = Counts().add(long, 1 / _LENGTH_DIFFERENCE).add(short, -1 / _LENGTH_DIFFERENCE)
        rest = long.copy().add(per_token, -LONG_LENGTH)
        # A reference scan has a small part that is quadratic in its chunks, which would make the rest negative.
        per_call = Counts(launches=max(rest.launches, 0), bytes_moved=max(rest.bytes_moved, 0))
        return cls(per_call, per_token)

    def __call__(self, tokens: float, calls: float) -> Counts:
        return Counts().add(self.per_call, calls).add(self.per_token, tokens)


@dataclass(frozen=True)
class TileProfile:
    """A `TileProfile` describes token-wise code that runs on one tile.

    An *exchange point* is a call in that code that needs other tokens: attention, a mixer, or a mixer's scan.
    """

    saved: Line  # what forward leaves for backward, with its result
    peak: Peak  # of forward and backward, with the tile's weight gradients
    at_exchange: Line  # the most that is live when backward reaches an exchange point
    projected: Line  # what is live when forward reaches the first exchange point
    forward: Work
    up_to_exchange: Work  # the part of `forward` before the first exchange point
    backward: Work
    trained_weights: int  # a number of elements
    experts: Sequence[tuple[int, float]] = ()  # each trained stack's elements, and its factors' bytes for one token


class AttentionShape(NamedTuple):
    """An `AttentionShape` describes one call of attention, with the back ends that are expected to run it."""

    heads: int
    kv_heads: int
    problem: Problem
    mask: MaskSpec
    general_kernel: str
    long_kernel: str | None  # the back end for long blocks without a window, if that is another
    block_height: int  # the most queries in one call of a kernel


class IndexerShape(NamedTuple):
    """An `IndexerShape` describes a layer's indexer. Its sizes are bytes for one token, or one key."""

    heads: int
    key_dim: int
    pool_size: int  # the tokens for each key
    argument_bytes: float
    key_bytes: int
    product_flops: float  # of its projections, for one token
    selection_heads: int
    blocks: int  # the most that a query picks
    block_size: int
    candidate_bytes: int  # what it leaves for a later layer's indexer


class SparseShape(NamedTuple):
    """A `SparseShape` describes one call of sparse attention."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    row_dim: int  # of one token and KV head in the gathered table
    itemsize: int
    indexer: IndexerShape | None  # A layer without one of its own may read an earlier layer's selection.
    selects: bool  # It is true if the indexer is the layer's own.
    window: int  # A query reads so many plain keys beside compressed ones. It is 0 without a compressor.
    pool_size: int  # of the compressor
    compressor: TileProfile | None
    compressor_input: float  # the bytes of one token


class MixerProfile(NamedTuple):
    """A `MixerProfile` describes one call of a mixer."""

    tile: TileProfile
    is_sharded: bool  # Otherwise it runs on the gathered sequence.
    state_bytes: int  # of all its recurrences, at one border between tiles
    argument_bytes: float  # of all its tensor arguments, for one token


class SkippedProducts(NamedTuple):
    """Holds the FLOPs for each token of the GEMMs that reruns skip.

    Attributes:
        feeds_attention: These GEMMs are of no use once attention's output is known.
        ends_projection: These come before attention, and backward needs their inputs but not their results.
        ends_layer: These are the like after attention, or in a layer without it.
    """

    feeds_attention: float = 0
    ends_projection: float = 0
    ends_layer: float = 0


@dataclass(frozen=True, eq=False)
class LayerProfile:
    """A `LayerProfile` describes one kind of decoder layer. Its `tile` leaves out attention's kernels and the mixers.

    The layer `runs_in_tiles` with any number of exchange points in any order, unless one is a gathered mixer or a
    mixer whose arguments are not per token. Then it runs on the whole shard, and only its MLP and its mixers are tiled.
    """

    tile: TileProfile
    hidden_bytes: float  # of one token of its input
    widest_bytes: int  # of one token of its widest activation, which sizes its tiles
    saved_by_mlp: Line  # the part of `tile.saved` that a tiled MLP would not keep
    exchange_points: Sequence[AttentionShape | SparseShape | MixerProfile]  # in the order in which the layer calls them
    skipped: SkippedProducts
    runs_in_tiles: bool
    trains: bool  # It is true if backward reaches the layer.

    @property
    def attention(self) -> list[AttentionShape]:
        return [point for point in self.exchange_points if isinstance(point, AttentionShape)]

    @property
    def sparse(self) -> list[SparseShape]:
        return [point for point in self.exchange_points if isinstance(point, SparseShape)]

    @property
    def mixers(self) -> list[MixerProfile]:
        return [point for point in self.exchange_points if isinstance(point, MixerProfile)]


class HeadWork(enum.IntEnum):
    """Says what a language model's head computes. The values rise with the memory that this takes."""

    LOSS = 0
    LOGPROBS = 1
    ANY_FUNCTION = 2


class HeadProfile(NamedTuple):
    """A `HeadProfile` describes a language model's head, with the loss or other function of its logits."""

    tiles: Mapping[HeadWork, TileProfile]
    vocabulary: int
    tied_weights: int  # The gradient of this many weights waits for the embedding's.


@dataclass(frozen=True, eq=False)
class ModelProfile:
    """A `ModelProfile` describes a whole model. Layers of one kind share one `LayerProfile`."""

    layers: Sequence[LayerProfile]
    head: HeadProfile | None  # Only a language model has one.
    itemsize: int  # the bytes of one weight, and of one element of an activation
    shared: Line  # what all layers are given, such as rotary tables
    embedding_weights: int  # the number of the decoder's trained weights outside its layers
    router_loss: Peak  # a function of the whole batch's tokens, as every rank computes all of it

    def layer_tiles(self) -> list[TileProfile]:
        """Lists the token-wise code of every layer, mixer and compressor."""
        tiles = []
        for layer in self.layers:
            tiles.append(layer.tile)
            tiles += [mixer.tile for mixer in layer.mixers]
            tiles += [call.compressor for call in layer.sparse if call.compressor]
        return tiles

    def bytes_per_token(self) -> float:
        """Returns a rough measure of memory, which tells which of two ranks' profiles needs more."""
        return sum(max(line.per_token for line in tile.peak.lines) for tile in self.layer_tiles())
