"""Defines the base class of the FlashAttention back ends, which turns a block into FlashAttention's arguments."""

import itertools
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from deepspeed_alst.kernels.base import HALF, Block, Gradients, Kernel, SoftmaxOptions, same_width
from deepspeed_alst.upstream.flash_attention import Arguments

_WIDTH_ALIGNMENT = 8
_UNBOUNDED = -1  # as a side of the window


class FlashKernel(Kernel):
    """A subclass calls one implementation of FlashAttention.

    Its tensors are `[tokens, heads, dim]` with cumulative lengths, or `[1, tokens, heads, dim]` without them. Only
    their last dimension must be contiguous.
    """

    limit = 131072
    varlen = True
    dtypes = HALF
    widest_head = 256
    prefers_batches = False  # whether one document runs faster as a batch of one row than with cumulative lengths

    @abstractmethod
    def call_forward(self, arguments: Arguments) -> Sequence[Tensor]:
        """Returns a sequence that starts with the output and the log-sum-exp."""

    @abstractmethod
    def call_backward(self, arguments: Arguments) -> Sequence[Tensor]:
        """Returns the gradients of q, k and v."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, softmax: SoftmaxOptions) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self.call_forward(self._arguments(block, softmax, q=q, k=k, v=v))
        return _heads_first(out, like=v), lse.flatten(0, -2)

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
        arguments = self._arguments(block, softmax, q=q, k=k, v=v, out=out, dout=grad)
        # The kernels index the log-sum-exp as a dense, aligned array, whatever its strides say.
        dense_lse = lse.clone(memory_format=torch.contiguous_format)
        arguments["softmax_lse"] = dense_lse[None] if self._runs_as_batch(block) else dense_lse
        dq, dk, dv = self.call_backward(arguments)
        return _heads_first(dq, like=q), _heads_first(dk, like=k), _heads_first(dv, like=v)

    def _runs_as_batch(self, block: Block) -> bool:
        return self.prefers_batches and not block.edges

    def _arguments(self, block: Block, softmax: SoftmaxOptions, **tensors: Tensor) -> Arguments:
        """Returns the block's options and its `[heads, tokens, dim]` tensors in FlashAttention's terms."""
        arguments: Arguments = {
            "softmax_scale": softmax.scale,
            "softcap": softmax.softcap or 0.0,
            "causal": block.causal,
            "window_size_left": _UNBOUNDED if block.left is None else block.left,
            "window_size_right": 0 if block.causal else _UNBOUNDED,
            "dropout_p": 0.0,
            "deterministic": torch.are_deterministic_algorithms_enabled(),
        }
        as_batch = self._runs_as_batch(block)
        for name, part in zip(tensors, same_width(*tensors.values(), multiple=_WIDTH_ALIGNMENT), strict=True):
            tokens_first = part.transpose(0, 1)
            arguments[name] = tokens_first[None] if as_batch else tokens_first
        if not as_batch:
            arguments |= _document_lengths(block, tensors["q"].device)
        return arguments


def _document_lengths(block: Block, device: torch.device) -> Arguments:
    """Returns the cumulative and the longest lengths of the block's documents. The block caches them."""
    if not block.cache:
        for side, length in zip(("q", "k"), block.shape, strict=True):
            edges = block.edges or (0, length)
            block.cache[f"cu_seqlens_{side}"] = torch.tensor(edges, dtype=torch.int32).to(device, non_blocking=True)
            block.cache[f"max_seqlen_{side}"] = max(stop - start for start, stop in itertools.pairwise(edges))
    return block.cache


def _heads_first(result: Tensor, like: Tensor) -> Tensor:
    """Turns a result of FlashAttention into `[heads, tokens, dim]`, with the head width of `like`."""
    return result.flatten(0, -3).transpose(0, 1)[..., : like.shape[2]]
