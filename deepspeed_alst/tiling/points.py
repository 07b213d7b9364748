"""Defines the interface between a layer's runner and the calls in the layer that need other tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from deepspeed_alst.tiling.gradients import GradientSums

# A layer's code calls `exchange(site, call)` wherever it needs other tokens, and goes on with the result. The site
# identifies the caller, and `call` holds the arguments for the tile's tokens, as nested tensors.
Exchange = Callable[[Any, Any], Any]


class ExchangePoint(ABC):
    """An `ExchangePoint` is one call in a layer that needs other tokens, such as attention or a scan.

    It gives one output for each tile.

    An object serves one forward pass or one backward pass of the layer, on all ranks together:

    - In forward it gets `put` for every tile, and then `forward`.
    - In backward it gets `restore` if its output was kept, and otherwise `put` and `forward` again. Then it gets
      `put_gradient` for every tile, and then `backward`.

    Tiles are slices of this rank's shard.
    """

    # Whether the point can do its work while one tile waits in the middle of the layer's code. That saves the tile a
    # run, but the tile's activations then add to the point's own memory.
    works_inside_tile = False

    @abstractmethod
    def put(self, tile: slice, call: Any) -> None:
        """Takes the arguments of one tile."""

    @abstractmethod
    def forward(
        self, order: Sequence[slice], keep: bool, backward_follows: bool
    ) -> tuple[Iterator[Tensor], list[Tensor]]:
        """Works on the whole sequence. Returns the tiles' outputs in `order`, and with `keep` what `restore` needs.

        With `backward_follows`, the gradients come next, so the point may hold on to its inputs. With either flag it
        must be ready for `put_gradient`.
        """

    @abstractmethod
    def restore(self, kept: list[Tensor], order: Sequence[slice]) -> Iterator[Tensor]:
        """Returns the tiles' outputs in `order`, from the tensors that an earlier `forward` has kept."""

    def as_result(self, output: Tensor) -> Any:
        """Returns a tile's output in the form that the layer's code expects."""
        return output

    @property
    def wants_calls_with_gradients(self) -> bool:
        """Tells whether `put_gradient` must be given the tile's call, which the tile's rerun then has to compute."""
        return False

    @abstractmethod
    def put_gradient(self, tile: slice, call: Any, output: Tensor, grad: Tensor) -> None:
        """Takes the gradient of one tile's output. `call` is None unless `wants_calls_with_gradients` is true."""

    @abstractmethod
    def backward(
        self, tiles: Sequence[slice], calls: Iterable[tuple[slice, Any]], sums: GradientSums
    ) -> Iterator[Sequence[Tensor | None]]:
        """Works on the whole sequence. Returns, for each of `tiles`, the gradient of each tensor in the tile's call.

        A point with weights of its own adds their gradients to `sums`. Iterating over `calls` reruns the tiles as far
        as this point, for a point that needs its inputs only now and does not work inside a tile.
        """
