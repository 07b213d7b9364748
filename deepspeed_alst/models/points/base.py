"""Defines what a kind of exchange point must provide, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from deepspeed_alst.activations.plan import Plan
from deepspeed_alst.attention.sequence import ShardedSequence
from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.config import Settings
from deepspeed_alst.decoding.rows import Rows
from deepspeed_alst.models.state import Findings, ModelState
from deepspeed_alst.tiling.points import ExchangePoint
from deepspeed_alst.tiling.rerun import RngState

PointFactory = Callable[[], ExchangePoint]
# Given a site's extra inputs, this runs the layer as far as the site's first call, and returns it for the whole shard.
FirstCall = Callable[[Any], Any]
_Shared = TypeVar("_Shared")


class CannotShardGeneration(ValueError):
    """Sharded generation would not be exact, for a `reason` that does not keep `model.generate` from running."""

    def __init__(self, reason: str, cure: str) -> None:
        super().__init__(reason, cure)
        self.reason = reason

    def __str__(self) -> str:
        return "Generation cannot be sharded, as {}. {}".format(*self.args)


class SiteCache(Protocol):
    """A `SiteCache` holds what a site needs of the earlier tokens in order to generate."""

    def intercept(self) -> AbstractContextManager[Any]:
        """Inside the block, the site takes `[1, rows]` as the next token of each row, and adds it to the cache."""

    def reorder(self, order: Tensor) -> None:
        """Has each row go on from the row that `order` names, which has the same prompt."""


@dataclass
class PassContext:
    """Holds what all layers share for one batch.

    The `plan` may change between forward and backward. `draws_random` says whether the model uses random numbers.
    In `for_later_layers` a site may leave tensors for the next layers, until the forward pass ends. A pass over the
    prompts of `generate` has the `rows` that will go on from them, and each site fills its entry of `caches`.
    """

    settings: Settings
    layout: Layout
    sequence: ShardedSequence
    findings: Findings
    state: ModelState
    plan: Plan
    draws_random: bool
    device: torch.device
    for_later_layers: dict[Hashable, Any] = field(default_factory=dict)
    rows: Rows | None = None
    caches: dict["Site", Any] = field(default_factory=dict)
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def shared(self, key: Hashable, make: Callable[[], _Shared]) -> _Shared:
        """Returns `make()`, which is called once a batch for each key."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]


class PointOptions(NamedTuple):
    """Says how one call of a site is to run.

    Attributes:
        tile_size: The number of tokens in one of the layer's tiles.
        rng: The layer's random state, or None if the call is to draw from torch's generator.
        ordinal: How many calls of the same kind came before this one in the layer. Each must draw other numbers.
    """

    tile_size: int
    rng: RngState | None
    ordinal: int


class Example(NamedTuple):
    """Holds one call of a site on the few `tokens` of a trace, and its result. Its tensors hold only ones."""

    call: Any
    result: Any
    tokens: int


class Site(ABC):
    """A `Site` is a `module` in a decoder layer whose calls need other tokens.

    A site lasts as long as the model does not change.

    A `call` is whatever the site makes of the model's arguments: any nesting of tensors, in which a tile has its own
    tokens. A `result` is what the model's code gets back, and holds one tensor.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @property
    def weights_without_gradient(self) -> Iterable[nn.Parameter]:
        """Returns the module's weights that backward never reaches. They get no gradient, not even zeros."""
        return ()

    def extra_inputs(self, context: PassContext, first_call: FirstCall | None) -> Any:
        """Returns what `intercept` needs to know of the shard's tokens, as nested tensors of `[1, shard, ...]`.

        They are cut into tiles and kept for backward like the layer's own inputs. There is no `first_call` if the
        layer runs only once.
        """
        return None

    @abstractmethod
    def intercept(
        self, handle: Callable[[Any], Any], context: PassContext, extra_inputs: Any
    ) -> AbstractContextManager[Any]:
        """Inside the block, the layer's code gets `handle(call)` as the result of each call of this site."""

    @abstractmethod
    def made_token_wise(self, looks_inside: bool) -> AbstractContextManager[Any]:
        """Inside the block, the site mixes no tokens, so that the rest of the model can be checked for doing so.

        With `looks_inside`, only the operation that mixes tokens is replaced, and the code around it is checked too.
        """

    def runs_in_tiles(self, context: PassContext) -> bool:
        """Tells whether this site can be an exchange point between tiles. If not, its layer runs on the whole shard."""
        return True

    @abstractmethod
    def on_few_tokens(self, call: Any, context: PassContext) -> Any:
        """Returns a result of the right form for a trace of the layer, on this rank alone. Its values are not used."""

    @abstractmethod
    def point_factory(self, example: Example, context: PassContext, options: PointOptions) -> PointFactory:
        """Returns a function that makes the point for one call of this site, anew for each pass of a layer in tiles."""

    @abstractmethod
    def on_whole_shard(self, call: Any, context: PassContext, options: PointOptions, keeps_graph: bool) -> Any:
        """Returns the result for this rank's whole shard, differentiably. With `keeps_graph`, nothing is recomputed."""

    def new_cache(self, context: PassContext, rows: Rows) -> SiteCache:
        """Returns an empty cache for generation, which the site will find in `context.caches`."""
        raise CannotShardGeneration(f"{type(self.module).__name__} has no sharded cache", "Use model.generate.")

    def accepts(self, example: Example) -> bool:
        """Tells whether calls like this one can be cut into tiles. If not, the layer runs whole too."""
        return True
