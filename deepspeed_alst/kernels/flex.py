"""Wraps torch's FlexAttention, for soft caps without a FlashAttention package. It compiles with Triton at first use.

Every block is padded to one size, so that the kernel compiles once. The block mask lists no tile of the padding, so the
padding costs no GEMMs.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from deepspeed_alst.devices import accumulation_dtype
from deepspeed_alst.kernels.base import HALF, Block, Gradients, Kernel, SoftmaxOptions, padded, unpadded_gradients
from deepspeed_alst.upstream.torch import recompile_limit

_TILE = 128  # FlexAttention skips or computes square tiles of scores with this side.
_NARROWEST_HEAD = 16
_MOST_COMPILES = 64  # Each kind of layer and each size of a group of heads compiles once.


class FlexKernel(Kernel):
    name = "flex"
    limit = 16384
    varlen = True
    capabilities = range(7, 13)
    dtypes = (torch.float32, *HALF)
    takes_softcap = True

    def __init__(self) -> None:
        self._attend: Callable[..., tuple[Tensor, Tensor]] = _attend

    def load(self) -> None:
        if self._attend is _attend:
            # Uncompiled FlexAttention builds the whole matrix of scores. `fullgraph` makes that fallback an error.
            self._attend = torch.compile(_attend, dynamic=False, fullgraph=True)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, softmax: SoftmaxOptions) -> tuple[Tensor, Tensor]:
        _, out, lse = self._forward_with_graph(q, k, v, block, softmax)
        return out.detach(), lse.detach()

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
        """Recomputes the block, because FlexAttention's backward takes no log-sum-exp from its caller.

        The block adds `share * block_out` to `out`, where `share = exp(block_lse - lse)`. The gradients of `block_out`
        and `block_lse` follow from that, and autograd takes them on to q, k and v.
        """
        leaves, block_out, block_lse = self._forward_with_graph(q, k, v, block, softmax)
        share = (block_lse.detach() - lse).exp_()
        lse_grad = (block_out.detach().to(accumulation_dtype(out.dtype)) - out).mul_(grad).sum(2).mul_(share)
        out_grad = (grad * share[..., None]).to(grad.dtype)
        dq, dk, dv = torch.autograd.grad((block_out, block_lse), leaves, (out_grad, lse_grad))
        return unpadded_gradients((dq, dk, dv), q, k, v)

    @torch.enable_grad()
    def _forward_with_graph(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, softmax: SoftmaxOptions
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Returns the padded copies of q, k and v, and the output and log-sum-exp that depend on those copies."""
        leaves = [self._padded_leaf(part) for part in (q, k, v)]
        if not block.cache:
            block.cache["mask"] = _block_mask(block, self.limit, q.device)
        cap = q.new_full((), softmax.softcap, dtype=accumulation_dtype(q.dtype)) if softmax.softcap else None
        with recompile_limit(_MOST_COMPILES):
            out, lse = self._attend(*leaves, block.cache["mask"], softmax.scale, cap)
        return leaves, out[0, :, : q.shape[1], : v.shape[2]], lse[0, :, : q.shape[1]]

    def _padded_leaf(self, part: Tensor) -> Tensor:
        """Returns a contiguous `[1, heads, limit, dim]` copy that requires a gradient."""
        part = padded(part.detach(), self.limit, max(part.shape[2], _NARROWEST_HEAD))
        return part[None].clone(memory_format=torch.contiguous_format).requires_grad_()


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scale: float, cap: Any) -> tuple[Tensor, Tensor]:
    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return torch.tanh(score / cap) * cap

    score_mod = None if cap is None else capped
    out, aux = flex_attention(q, k, v, score_mod, mask, scale, enable_gqa=True, return_aux=AuxRequest(lse=True))
    assert aux.lse is not None
    return out, aux.lse


def _block_mask(block: Block, side: int, device: torch.device) -> BlockMask:
    """Returns the mask of a block that is padded to `side` queries and keys. No step builds a mask of that size."""
    first_key, last_key = block.visible_keys()
    # A padded query sees no key, as its first key lies after its last.
    first_key = F.pad(first_key, (0, side - len(first_key)), value=side).int()
    last_key = F.pad(last_key, (0, side - len(last_key)), value=-1).int()
    partly_visible, wholly_visible = _visible_tiles(first_key, last_key)
    partial_counts, partial_indices = _tile_lists(partly_visible, device)
    full_counts, full_indices = _tile_lists(wholly_visible, device)
    first_key = first_key.to(device, non_blocking=True)
    last_key = last_key.to(device, non_blocking=True)

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first_key[query]) & (key <= last_key[query])

    return BlockMask.from_kv_blocks(partial_counts, partial_indices, full_counts, full_indices, _TILE, is_visible)


def _visible_tiles(first_key: Tensor, last_key: Tensor) -> tuple[Tensor, Tensor]:
    """Returns which tiles are partly visible and which are wholly visible, as `[query tiles, key tiles]` booleans."""
    tile_first = torch.arange(0, len(first_key), _TILE, device="cpu")
    tile_last = tile_first + _TILE - 1
    first_key = first_key.view(-1, _TILE)
    last_key = last_key.view(-1, _TILE)
    touched = (tile_last >= first_key.amin(1, keepdim=True)) & (tile_first <= last_key.amax(1, keepdim=True))
    whole = (tile_first >= first_key.amax(1, keepdim=True)) & (tile_last <= last_key.amin(1, keepdim=True))
    return touched & ~whole, whole


def _tile_lists(chosen: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns, for each row of tiles, how many are chosen and the tiles' indices with the chosen ones first."""
    counts = chosen.sum(1)[None, None]
    indices = chosen.int().argsort(dim=1, descending=True, stable=True)[None, None]
    return counts.int().to(device, non_blocking=True), indices.int().to(device, non_blocking=True)
