"""Defines an attention back end, which gives a block's output and log-sum-exp, and has a matching backward.

Queries, keys, values and outputs are `[heads, tokens, dim]`, stored token by token. The log-sum-exp is
`[heads, tokens]`. Backward takes the output and the log-sum-exp of the queries' attention over *all* their keys, not
those of the one block. The gradients of the blocks then add up to the whole gradient.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

Gradients = tuple[Tensor, Tensor, Tensor]  # of q, k and v
Capability = tuple[int, int] | None  # the compute capability of a CUDA device, or None for a CPU
HALF = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Block:
    """A `Block` is a range of queries against a range of keys, which one call of a kernel computes.

    As in FlashAttention, the diagonal ends at the bottom right: the last query lines up with the last key. A causal
    block is square. Every query sees at least one key.
    """

    queries: slice
    keys: slice
    causal: bool
    left: int | None  # how many keys a query sees to the left of the diagonal, or None for all of them
    edges: tuple[int, ...] = ()  # the documents' cumulative lengths, if the block holds several documents
    cache: dict = field(default_factory=dict, compare=False)  # tensors that a kernel makes once a batch

    @property
    def shape(self) -> tuple[int, int]:
        """Returns the number of queries and the number of keys."""
        return self.queries.stop - self.queries.start, self.keys.stop - self.keys.start

    def visible_keys(self) -> tuple[Tensor, Tensor]:
        """Returns the first and the last key that each query sees, as two `[queries]` tensors on the CPU."""
        rows, columns = self.shape
        diagonal = torch.arange(columns - rows, columns, device="cpu")
        edges = torch.tensor(self.edges or (0, rows), device="cpu")
        first_key = edges[:-1].repeat_interleave(edges.diff())
        if self.left is not None:
            first_key = first_key.maximum(diagonal - self.left)
        last_key = diagonal if self.causal else torch.full_like(diagonal, columns - 1)
        return first_key, last_key


@dataclass(frozen=True)
class SoftmaxOptions:
    """These options say how dot products become attention weights."""

    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    seed: int = 0

    def seed_of(self, block: Block) -> int:
        """Returns the seed of a block's dropout mask, which forward, any recompute and backward share."""
        return hash((self.seed, block.queries.start, block.keys.start)) % 2**63


@dataclass(frozen=True)
class Problem:
    """A `Problem` holds the facts about a device and an attention layer that decide whether a back end can run it."""

    capability: Capability
    dtype: torch.dtype
    key_dim: int
    value_dim: int
    softcap: bool = False
    dropout: bool = False

    def __str__(self) -> str:
        text = f"{_dtype_name(self.dtype)} heads of width {self.key_dim}"
        if self.value_dim != self.key_dim:
            text += f" and {self.value_dim}"
        if self.softcap:
            text += " with a soft cap"
        if self.dropout:
            text += " with dropout"
        return text


class Kernel(ABC):
    """A `Kernel` is an attention back end. Its class attributes say which inputs it takes."""

    name: str
    limit: int  # the most queries or keys in a block, which bounds every temporary tensor
    varlen = False  # whether it takes several documents in one block, and applies a window without a mask
    capabilities: range | None = None  # the major CUDA compute capabilities that it runs on, if it needs CUDA
    dtypes: tuple[torch.dtype, ...] | None = None
    widest_head: int | None = None
    takes_softcap = False
    takes_dropout = False

    def load(self) -> None:  # noqa: B027
        """Imports the packages that the kernel needs, and raises if one is not installed."""

    def device_refusal(self, capability: Capability) -> str | None:
        """Returns the reason why the kernel cannot run on this kind of device, or None if it can."""
        if self.capabilities is None:
            return None
        if capability is None:
            return "it needs a CUDA device"
        major, minor = capability
        if major not in self.capabilities:
            return f"it does not run on compute capability {major}.{minor}"
        return None

    def refusal(self, problem: Problem) -> str | None:
        """Returns the documented limit of the kernel that `problem` breaks, or None if it breaks none."""
        if reason := self.device_refusal(problem.capability):
            return reason
        if self.dtypes and problem.dtype not in self.dtypes:
            return f"it takes only {', '.join(map(_dtype_name, self.dtypes))}"
        if self.widest_head and max(problem.key_dim, problem.value_dim) > self.widest_head:
            return f"it takes heads of at most {self.widest_head}"
        if problem.softcap and not self.takes_softcap:
            return "it has no soft cap"
        if problem.dropout and not self.takes_dropout:
            return "it has no dropout that backward can replay"
        return None

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, softmax: SoftmaxOptions) -> tuple[Tensor, Tensor]:
        """Returns `(scores.softmax(-1) @ v, scores.logsumexp(-1))` for `scores = q @ k.mT * scale + score_bias`."""

    @abstractmethod
    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        block: Block,
        softmax: SoftmaxOptions,
    ) -> Gradients:
        """Returns this block's share of the gradients of `q`, `k` and `v`. `grad` is the gradient of `out`."""


def token_major(part: Tensor) -> Tensor:
    """Returns a `[heads, tokens, dim]` tensor stored densely token by token. It copies only if it must."""
    return part.transpose(0, 1).contiguous().transpose(0, 1)


def empty_token_major(like: Tensor, heads: int, tokens: int, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Allocates `[heads, tokens, dim]`. The strides do not depend on `tokens`, and adjacent tokens are contiguous."""
    return like.new_empty(tokens, heads, dim, dtype=dtype).transpose(0, 1)


def padded(part: Tensor, tokens: int, dim: int) -> Tensor:
    """Pads `part` to `[heads, tokens, dim]` with zeros, which change no dot product."""
    if part.shape[1:] == (tokens, dim):
        return part
    padding = (0, dim - part.shape[2], 0, 0, 0, tokens - part.shape[1])
    return F.pad(part.transpose(0, 1), padding).transpose(0, 1)


def unpadded_gradients(grads: Gradients, q: Tensor, k: Tensor, v: Tensor) -> Gradients:
    """Cuts padded `[1, heads, tokens, dim]` gradients back to the shapes of `q`, `k` and `v`."""
    dq, dk, dv = (grad[0, :, : like.shape[1], : like.shape[2]] for grad, like in zip(grads, (q, k, v), strict=True))
    return dq, dk, dv


def same_width(*parts: Tensor, multiple: int = 1) -> list[Tensor]:
    """Pads the tensors to one head width that `multiple` divides, for kernels that take only one width."""
    width = round_up(max(part.shape[2] for part in parts), multiple)
    return [padded(part, part.shape[1], width) for part in parts]


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def score_bias(block: Block, like: Tensor, hidden: float = -torch.inf, shape: tuple[int, int] | None = None) -> Tensor:
    """Returns the block's additive mask, `[queries, keys]`: 0 where a query sees a key, and `hidden` elsewhere.

    A padded block passes its padded `shape`, and the padding is hidden.
    """
    rows, columns = block.shape
    visible = like.new_ones(rows, columns, dtype=torch.bool)
    if block.causal:
        visible.tril_(columns - rows)
    if block.left is not None:
        visible.triu_(columns - rows - block.left)
    for edge in block.edges[1:-1]:
        visible[edge:, :edge] = False
    bias = like.new_full(shape or block.shape, hidden)
    bias[:rows, :columns].masked_fill_(visible, 0)
    return bias


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
