"""What was measured of a model, as functions of the number of tokens. It is plain data that ranks can exchange."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from deepspeed_alst.attention.sharded import MaskSpec
from deepspeed_alst.kernels.base import Problem
from deepspeed_alst.planner.ledger import Counts

SHORT, LONG = 256, 512  # the two lengths that are measured; both hold whole chunks of any scan


class Line(NamedTuple):
    """Bytes that grow linearly with the tokens."""

    fixed: float = 0
    per_token: float = 0

    @classmethod
    def through(cls, short: float, long: float) -> "Line":
        slope = max(long - short, 0) / (LONG - SHORT)
        return cls(long - slope * LONG, slope)

    def __call__(self, tokens: float) -> float:
        return max(self.fixed + self.per_token * tokens, 0)


class Peak(NamedTuple):
    """The highest of several lines. Weight gradients decide a small tile's peak, and activations a large one's."""

    lines: tuple[Line, ...]

    @classmethod
    def through(cls, short: Mapping[Any, float], long: Mapping[Any, float]) -> "Peak":
        """Takes the live bytes at each moment of the two runs."""
        lines = [Line.through(short[moment], long[moment]) for moment in long if moment in short] or [Line()]
        highest = {max(lines, key=lambda line: line(2**power)) for power in range(24)}
        return cls(tuple(sorted(highest)))

    def __call__(self, tokens: float) -> float:
        return max(line(tokens) for line in self.lines)


class Work(NamedTuple):
    """Counts that have a part for each call, such as launches, and a part for each token."""

    per_call: Counts
    per_token: Counts

    @classmethod
    def through(cls, short: Counts, long: Counts) -> "Work":
        per_token = Counts().add(long, 1 / (LONG - SHORT)).add(short, -1 / (LONG - SHORT))
        per_call = Counts().add(long).add(per_token, -LONG)
        # A reference scan has a small part that is quadratic in its chunks, which would make this negative.
        return cls(Counts(launches=max(per_call.launches, 0), bytes_moved=max(per_call.bytes_moved, 0)), per_token)

    def __call__(self, tokens: float, calls: float) -> Counts:
        return Counts().add(self.per_call, calls).add(self.per_token, tokens)


@dataclass(frozen=True)
class TileProfile:
    """Describes token-wise code on one tile. An *exchange* is its call of attention, of a mixer or of a scan."""

    saved: Line  # what forward leaves for backward, with its result
    peak: Peak  # of forward and backward, with the tile's weight gradients
    at_exchange: Line  # what is live when backward reaches the exchange
    projected: Line  # what is live when forward reaches it
    forward: Work
    up_to_exchange: Work  # the part of `forward` before the exchange
    backward: Work
    trained_weights: int


class AttentionShape(NamedTuple):
    """Describes one call of attention, with the back ends that are expected to run it."""

    heads: int
    kv_heads: int
    problem: Problem
    mask: MaskSpec
    general_kernel: str
    long_kernel: str | None
    block_height: int  # the most queries in one call of a kernel


class MixerProfile(NamedTuple):
    tile: TileProfile
    is_sharded: bool
    state_bytes: int  # of all its recurrences, at a tile's border


class SkippedProducts(NamedTuple):
    """The FLOPs for each token of the GEMMs that a `LayerTrace` lets reruns skip."""

    feeds_attention: float = 0
    ends_projection: float = 0
    ends_layer: float = 0


@dataclass(frozen=True, eq=False)
class LayerProfile:
    """Describes one kind of decoder layer. Its `tile` leaves out attention's kernels and the mixers."""

    tile: TileProfile
    hidden_bytes: float  # of one token of its input
    widest_bytes: int  # of one token of its widest activation, which sizes its tiles
    saved_by_mlp: Line
    attention: Sequence[AttentionShape]
    mixers: Sequence[MixerProfile]
    skipped: SkippedProducts
    runs_in_tiles: bool  # Otherwise only its MLP and its mixers do.
    trains: bool  # whether backward reaches it


class HeadWork(enum.IntEnum):
    """What a language model's head computes, from the least memory to the most."""

    LOSS = 0
    LOGPROBS = 1
    ANY_FUNCTION = 2


class HeadProfile(NamedTuple):
    tiles: Mapping[HeadWork, TileProfile]
    vocabulary: int
    tied_weights: int  # Their gradient waits for the embedding's.


@dataclass(frozen=True, eq=False)
class ModelProfile:
    """Layers of one kind share one `LayerProfile`. Only a language model has a `head`."""

    layers: Sequence[LayerProfile]
    head: HeadProfile | None
    itemsize: int
    shared: Line  # what all layers are given, such as rotary tables
    embedding_weights: int  # the trained weights before the first layer
    router_loss: Peak  # a function of the whole batch's tokens, as every rank computes all of it

    def bytes_per_token(self) -> float:
        """Tells which of two ranks' profiles needs more memory."""
        tiles = [tile for layer in self.layers for tile in (layer.tile, *(mixer.tile for mixer in layer.mixers))]
        return sum(max(line.per_token for line in tile.peak.lines) for tile in tiles)
