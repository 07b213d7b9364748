"""Defines the arguments of one call of attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from deepspeed_alst.kernels.base import SoftmaxOptions


@dataclass(frozen=True)
class MaskSpec:
    """Says how far back a token sees within its document: its last `window` tokens, or its own `chunk`, or all."""

    window: int | None = None
    chunk: int | None = None


class TwoWay(NamedTuple):
    """Names the `runs` of tokens, such as an image's, that also attend to the later tokens of their run.

    `layers` holds True if they do so in layers with a sliding window, and False if they do in layers without one.
    """

    runs: Sequence[range] = ()
    layers: frozenset[bool] = frozenset()


class AttentionCall(NamedTuple):
    """An `AttentionCall` is one call of attention on some of this rank's tokens.

    Tensors are `[heads, tokens, dim]`, and sinks `[heads]`.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    softmax: SoftmaxOptions
    mask: MaskSpec

    def ones_like_output(self) -> Tensor:
        """Returns ones in the form of this call's output, `[heads, tokens, value dim]`."""
        return self.v.new_ones(len(self.q), self.q.shape[1], self.v.shape[2])


# This computes attention, and returns `[heads, tokens, value dim]`.
Attend = Callable[[AttentionCall], Tensor]
