"""Holds this rank's part of the KV cache of one call of dense attention, and attends to it."""

import math

import torch
from einops import rearrange
from torch import Tensor

from deepspeed_alst.attention.call import AttentionCall
from deepspeed_alst.decoding.buffers import Growing
from deepspeed_alst.decoding.merging import NO_KEYS, merged_output, partial_result
from deepspeed_alst.decoding.prompt_blocks import PromptBlock, PromptBlocks, first_visible
from deepspeed_alst.decoding.rows import Rows
from deepspeed_alst.devices import accumulation_dtype, autocast
from deepspeed_alst.kernels.base import SoftmaxOptions


class KVCache:
    """A `KVCache` holds all KV heads of this rank's tokens. A shared prompt is held once, and a window only in part.

    An entry is a key followed by its value. The prompts' are `[tokens, KV heads, entry]`, and the new tokens' are
    `[steps, rows, KV heads, entry]`.
    """

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._blocks: PromptBlocks | None = None
        self._prompts = torch.empty(0)
        self._generated: Growing | None = None

    def keep(self, tile: slice, call: AttentionCall) -> None:
        """Takes the keys and values of one tile of the prompts."""
        rows = self._rows
        if self._blocks is None:
            self._blocks = rows.once(call.mask, lambda: PromptBlocks(rows, call.mask))
            width = call.k.shape[2] + call.v.shape[2]
            self._prompts = call.k.new_empty(len(self._blocks.kept), len(call.k), width)
        start, stop = torch.searchsorted(self._blocks.kept, torch.tensor([tile.start, tile.stop])).tolist()
        self._prompts[start:stop] = _entries(call)[rows.on_device(self._blocks.kept[start:stop] - tile.start)]

    def attend(self, call: AttentionCall) -> Tensor:
        """Adds each row's new token, and returns its attention, `[heads, rows, value dim]`. This is collective."""
        assert self._blocks is not None
        if self._rows.holds_step:
            self._append(call)
        q = rearrange(call.q, "(kv group) rows dim -> kv rows group dim", kv=len(call.k))
        nothing = q.new_zeros(len(self._rows), len(call.q), call.v.shape[2] + 1, dtype=accumulation_dtype(q.dtype))
        nothing[..., -1] = NO_KEYS
        with autocast(q.device, None):
            results = [self._attend_to_prompts(q, block, call.softmax, nothing) for block in self._blocks.in_step()]
            if self._generated is not None:
                results.append(self._attend_to_generated(q, self._generated.entries, call))
        return merged_output(results or [nothing], call.sinks, self._rows.group).transpose(0, 1).to(q.dtype)

    def reorder(self, order: Tensor) -> None:
        if self._generated is not None:
            self._generated.reorder_columns(order)

    def _append(self, call: AttentionCall) -> None:
        entries = _entries(call)[None]
        if self._generated is None:
            self._generated = Growing(entries)
        else:
            self._generated.append(entries)
        reach = call.mask.window or call.mask.chunk
        if reach:
            self._generated.keep_last(math.ceil(reach / self._rows.group.size))

    def _attend_to_prompts(self, q: Tensor, block: PromptBlock, softmax: SoftmaxOptions, nothing: Tensor) -> Tensor:
        has_all_rows = len(block.rows) == len(self._rows)
        if not has_all_rows:
            q = q[:, block.rows]
        visible = None if block.visible is None else block.visible[:, None]
        result = _attend(q, self._prompts[block.keys].transpose(0, 1), visible, softmax).transpose(0, 1).flatten(1, 2)
        return result if has_all_rows else nothing.index_copy(0, block.rows, result)

    def _attend_to_generated(self, q: Tensor, entries: Tensor, call: AttentionCall) -> Tensor:
        rows, visible = self._rows, None
        if call.mask.window or call.mask.chunk:
            visible = rows.once_a_step((call.mask, len(q)), lambda: self._visible_steps(len(entries), call))
        q = rearrange(q, "kv rows group dim -> (rows kv) 1 group dim")
        result = _attend(q, entries.flatten(1, 2).transpose(0, 1), visible, call.softmax)
        return result.view(len(rows), len(call.q), -1)

    def _visible_steps(self, count: int, call: AttentionCall) -> Tensor:
        """Returns which of this rank's last `count` steps each row sees, `[rows * KV heads, 1, 1, steps]`."""
        rows, group = self._rows, self._rows.group
        ages = (rows.step - group.rank) % group.size + group.size * torch.arange(count - 1, -1, -1)
        visible = ages <= (rows.depths - first_visible(call.mask, rows.depths))[:, None]
        return rows.on_device(visible.repeat_interleave(len(call.k), 0)[:, None, None])


def _entries(call: AttentionCall) -> Tensor:
    return torch.cat([call.k.transpose(0, 1), call.v.transpose(0, 1)], 2)


def _attend(q: Tensor, entries: Tensor, visible: Tensor | None, softmax: SoftmaxOptions) -> Tensor:
    """Returns the partial result of `q`, `[batch, rows, group, dim]`, over the `entries`, `[batch, keys, entry]`."""
    k, v = entries[..., : q.shape[3]], entries[..., q.shape[3] :]
    scores = _wide_product(q.flatten(1, 2), k.mT).mul_(softmax.scale).unflatten(1, q.shape[1:3])
    if softmax.softcap:
        scores.div_(softmax.softcap).tanh_().mul_(softmax.softcap)
    if visible is not None:
        scores.masked_fill_(~visible, NO_KEYS)
    weights = scores.softmax(3)
    # The largest weight is `exp(largest score - lse)`, which gives the log-sum-exp without a second exponential.
    lse = scores.amax(3) - weights.amax(3).log()
    out = _wide_product(weights.flatten(1, 2).to(v.dtype), v)
    return partial_result(out.unflatten(1, q.shape[1:3]), lse)


def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ right` in fp32 or wider. A GPU computes that from 16-bit operands without copying them."""
    dtype = accumulation_dtype(left.dtype)
    if left.is_cuda and left.dtype != dtype:
        return torch.bmm(left, right, out_dtype=dtype)
    return torch.bmm(left.to(dtype), right.to(dtype))
