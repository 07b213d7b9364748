"""CPU stand-ins for CUDA kernels. Each has its original's signature, and asserts what that one's source requires.

Torch's stand behind the real operators, so that torch also checks the arguments against their schemas.
"""

import contextlib
import sys
import types
from unittest import mock

import torch
from torch.nn.attention import flex_attention

from deepspeed_alst.kernels import cudnn, flex, table
from deepspeed_alst.kernels.base import Kernel

H100, A100, B200 = (9, 0), (8, 0), (10, 0)


def band(rows, columns, causal, left):
    """flash-attention's documented rule: query i sees keys from i + columns - rows - left, to i + columns - rows."""
    gap = torch.arange(rows)[:, None] + columns - rows - torch.arange(columns)
    return ((gap >= 0) | (not causal)) & ((gap <= left) if left >= 0 else True)


def _bias(mask):
    return torch.zeros(mask.shape).masked_fill(~mask, -torch.inf)


def _logits(q, k, bias, scale, softcap):
    logits = q.double() @ k.double().repeat_interleave(q.shape[-3] // k.shape[-3], -3).mT * scale
    squashed = torch.tanh(logits / softcap) if softcap else 0
    return (squashed * softcap if softcap else logits) + bias, (1 - squashed**2) * scale


def _forward(q, k, v, bias, scale, softcap=0, keep=1):
    """Heads come before tokens."""
    logits, _ = _logits(q, k, bias, scale, softcap)
    out = (logits.softmax(-1) * keep) @ v.double().repeat_interleave(q.shape[-3] // k.shape[-3], -3)
    return out.to(q.dtype), logits.logsumexp(-1).to(torch.promote_types(q.dtype, torch.float32))


def _backward(grad, q, k, v, out, lse, bias, scale, softcap=0, keep=1):
    """Like the real kernels, it trusts the `out` and `lse` that it is given."""
    assert grad.dtype == q.dtype == k.dtype == v.dtype == out.dtype and lse.dtype.itemsize >= 4
    ratio, (logits, slope), dtype = q.shape[-3] // k.shape[-3], _logits(q, k, bias, scale, softcap), q.dtype
    grad, q, out, k, v = (
        grad.double(),
        q.double(),
        out.double(),
        *(x.double().repeat_interleave(ratio, -3) for x in (k, v)),
    )
    weights = (logits - lse[..., None]).exp()
    dlogits = weights * ((grad @ v.mT) * keep - (grad * out).sum(-1, keepdim=True)) * slope
    dk, dv = (x.unflatten(-3, (-1, ratio)).sum(-3) for x in (dlogits.mT @ q, (weights * keep).mT @ grad))
    return tuple(x.to(dtype) for x in (dlogits @ k, dk, dv))


def _aligned(*parts):
    for part in parts:
        assert part.stride(-1) == 1 and part.shape[-1] % 8 == 0 and part.storage_offset() % 8 == 0
        assert all(stride % 8 == 0 for stride, size in zip(part.stride()[:-1], part.shape, strict=False) if size > 1)


def _flash_mask(q, k, v, cu_q, cu_k, max_q, max_k, causal, left, right):
    """flash_api.cpp: `[tokens, heads, dim]` with cumulative lengths, or `[batch, tokens, heads, dim]` without."""
    _aligned(q, k, v)
    assert q.shape[-1] == v.shape[-1] <= 256 and q.shape[-2] % k.shape[-2] == 0 and right == (0 if causal else -1)
    assert q.dim() == (4 if cu_q is None else 3)
    sizes = [(q.shape[1], k.shape[1])]
    if cu_q is not None:
        assert cu_q.dtype == cu_k.dtype == torch.int32 and (cu_q[-1], cu_k[-1]) == (len(q), len(k))
        assert (cu_q.diff().max(), cu_k.diff().max()) == (max_q, max_k)
        sizes = list(zip(cu_q.diff().tolist(), cu_k.diff().tolist(), strict=True))
    # With a window on the left alone, the right side is bounded by the number of keys.
    assert left < 0 or all(rows <= columns for rows, columns in sizes)
    return _bias(torch.block_diag(*(band(rows, columns, causal, left) for rows, columns in sizes)))


def _flash_forward(q, k, v, lengths, scale, causal, left, right, softcap):
    bias = _flash_mask(q, k, v, *lengths, causal, left, right)
    out, lse = _forward(*(part.transpose(-3, -2) for part in (q, k, v)), bias, scale, softcap)
    return out.transpose(-3, -2).contiguous(), lse


def _flash_backward(dout, q, k, v, out, lse, lengths, scale, causal, left, right, softcap):
    bias = _flash_mask(q, k, v, *lengths, causal, left, right)
    _aligned(dout, out)
    assert lse.is_contiguous() and not lse.storage_offset() and lse.shape == (*q.shape[:-3], q.shape[-2], q.shape[-3])
    grads = _backward(*(part.transpose(-3, -2) for part in (dout, q, k, v, out)), lse, bias, scale, softcap)
    return tuple(grad.transpose(-3, -2) for grad in grads)


def flash_2():
    """flash_attn 2.8.3."""

    def _flash_attn_varlen_forward(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal,
        window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None, return_softmax=False,
        block_table=None, leftpad_k=None, seqused_k=None, zero_tensors=False,
    ):  # fmt: skip
        assert dropout_p == 0 and cu_seqlens_q is not None
        lengths, window = (
            (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
            (window_size_left, window_size_right),
        )
        return *_flash_forward(q, k, v, lengths, softmax_scale, causal, *window, softcap), None, None

    def _flash_attn_varlen_backward(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
        softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes, deterministic,
        rng_state=None, zero_tensors=False,
    ):  # fmt: skip
        assert dropout_p == 0 and alibi_slopes is None
        lengths, window = (
            (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
            (window_size_left, window_size_right),
        )
        grads = _flash_backward(dout, q, k, v, out, softmax_lse, lengths, softmax_scale, causal, *window, softcap)
        torch._foreach_copy_([dq, dk, dv], grads)

    return _module(_flash_attn_varlen_forward, _flash_attn_varlen_backward, custom_ops=True)


def flash_3():
    """The hopper package since its functions became custom ops."""

    def _flash_attn_forward(
        q, k, v, k_new=None, v_new=None, qv=None, out_=None, cu_seqlens_q=None, cu_seqlens_k=None, seqused_q=None,
        max_seqlen_q=None, max_seqlen_k=None, softmax_scale=None, causal=False, window_size_left=-1,
        window_size_right=-1, attention_chunk=0, softcap=0.0, num_splits=1,
    ):  # fmt: skip
        lengths, window = (
            (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
            (window_size_left, window_size_right),
        )
        return *_flash_forward(q, k, v, lengths, softmax_scale, causal, *window, softcap), None, None

    def _flash_attn_backward(
        dout, q, k, v, out, softmax_lse, cu_seqlens_q=None, cu_seqlens_k=None, sequed_q=None, sequed_k=None,
        max_seqlen_q=None, max_seqlen_k=None, dq=None, dk=None, dv=None, softmax_scale=None, is_causal=False,
        window_size_left=-1, window_size_right=-1, softcap=0.0, deterministic=False, sm_margin=0,
    ):  # fmt: skip
        lengths, window = (
            (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
            (window_size_left, window_size_right),
        )
        grads = _flash_backward(dout, q, k, v, out, softmax_lse, lengths, softmax_scale, is_causal, *window, softcap)
        torch._foreach_copy_([dq, dk, dv], grads)

    return _module(_flash_attn_forward, _flash_attn_backward, custom_ops=True)


def older_flash_3():
    """The hopper package as of flash_attn 2.8.3, whose optional tensors have no defaults."""

    def _flash_attn_forward(
        q, k, v, k_new, v_new, qv, out, cu_seqlens_q, cu_seqlens_k, cu_seqlens_k_new, seqused_q, seqused_k,
        max_seqlen_q, max_seqlen_k, page_table, softmax_scale, causal, window_size=(-1, -1), softcap=0.0,
    ):  # fmt: skip
        assert k_new is out is seqused_q is page_table is None
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return _flash_forward(q, k, v, lengths, softmax_scale, causal, *window_size, softcap)

    def _flash_attn_backward(
        dout, q, k, v, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k, max_seqlen_q, max_seqlen_k,
        dq, dk, dv, softmax_scale, causal, window_size=(-1, -1), softcap=0.0, deterministic=False, sm_margin=0,
    ):  # fmt: skip
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        grads = _flash_backward(dout, q, k, v, out, softmax_lse, lengths, softmax_scale, causal, *window_size, softcap)
        torch._foreach_copy_([dq, dk, dv], grads)

    return _module(_flash_attn_forward, _flash_attn_backward)


def flash_4():
    """flash-attn-4 4.0.0b43."""

    def window(causal, left, right):
        assert right is None and (left is None or left >= 0)
        return -1 if left is None else left, 0 if causal else -1

    def _flash_attn_fwd(
        q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, seqused_q=None, seqused_k=None, max_seqlen_q=None,
        max_seqlen_k=None, softmax_scale=None, causal=False, softcap=None, window_size_left=None,
        window_size_right=None, learnable_sink=None, return_lse=False, out=None, lse=None,
    ):  # fmt: skip
        assert out is lse is None
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        sides = window(causal, window_size_left, window_size_right)
        out, lse = _flash_forward(q, k, v, lengths, softmax_scale, causal, *sides, softcap)
        return out, lse if return_lse else None, None, None, None

    def _flash_attn_bwd(
        q, k, v, out, dout, lse, softmax_scale=None, causal=False, softcap=0.0, window_size_left=None,
        window_size_right=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
        deterministic=False, dq=None, dk=None, dv=None, dlse=None,
    ):  # fmt: skip
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        sides = window(causal, window_size_left, window_size_right)
        grads = _flash_backward(dout, q, k, v, out, lse, lengths, softmax_scale, causal, *sides, softcap)
        torch._foreach_copy_([dq, dk, dv], grads)
        return dq, dk, dv

    return _module(_flash_attn_fwd, _flash_attn_bwd)


def _module(*functions, custom_ops=False):
    def custom_op(function):
        def call(*args, **kwargs):
            return function(*args, **kwargs)

        call._init_fn = function
        return call

    return types.SimpleNamespace(**{each.__name__: custom_op(each) if custom_ops else each for each in functions})


PACKAGES = {
    "flash_attention_2": ("flash_attn.flash_attn_interface", flash_2),
    "flash_attention_3": ("flash_attn_interface", flash_3),
    "flash_attention_4": ("flash_attn.cute.interface", flash_4),
}


class TorchOperators:
    """`graphs` holds what cuDNN would have compiled, and `calls` the name of each forward call."""

    def __init__(self):
        self.graphs, self.calls = {}, []

    def _flash_attention_forward(self, q, k, v, *args, scale, window_size_left, window_size_right):
        self.calls.append("torch_flash")
        *lengths, dropout, causal, debug = args
        assert not dropout and not debug
        return *_flash_forward(q, k, v, lengths, scale, causal, window_size_left, window_size_right, 0), *torch.zeros(
            3, 1
        )

    def _flash_attention_backward(self, *args, scale, window_size_left, window_size_right):
        return _flash_backward(*args[:6], args[6:10], scale, args[11], window_size_left, window_size_right, 0)

    def _cudnn_bias(self, q, k, v, bias, dropout, causal):
        _aligned(q, k, v)
        assert not dropout and q.shape[2] % cudnn._SHORTEST_SIDE == k.shape[2] % cudnn._SHORTEST_SIDE == 0
        top_left = _bias(torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()) if causal else 0
        if bias is None:
            return top_left
        assert bias.dtype == q.dtype and bias.shape == (1, 1, q.shape[2], k.shape[2]) and bias.isfinite().all()
        return bias + top_left

    def _scaled_dot_product_cudnn_attention(self, q, k, v, bias, with_lse, dropout=0.0, causal=False, *, scale):
        self.calls.append("cudnn")
        out, lse = _forward(q, k, v, self._cudnn_bias(q, k, v, bias, dropout, causal), scale)
        assert with_lse
        return out, lse[..., None], *torch.zeros(2, 1), q.shape[2], k.shape[2], *torch.zeros(3, 1)

    def _scaled_dot_product_cudnn_attention_backward(self, grad, q, k, v, out, lse, *args, scale):
        seed, offset, bias, cu_q, cu_k, rows, columns, dropout, causal = args
        assert cu_q is cu_k is None and seed.dtype == offset.dtype == torch.int64
        assert (rows, columns) == (q.shape[2], k.shape[2]) and lse.shape == (*q.shape[:3], 1)
        assert lse.is_contiguous() and lse.storage_offset() % 4 == 0
        # The graph's cache key leaves out these layouts, so a second one would be misread.
        assert all(part.transpose(1, 2).is_contiguous() for part in (grad, out))
        self.graphs[*((part.shape, part.stride()) for part in (q, k, v)), causal, bias is None] = None
        return _backward(grad, q, k, v, out, lse[..., 0], self._cudnn_bias(q, k, v, bias, dropout, causal), scale)

    def _efficient_mask(self, q, k, v, bias, mask_type, dropout, seed, offset):
        _aligned(q, k, v)
        assert q.shape[2] == k.shape[2] == v.shape[2] and mask_type in (0, 1)
        shape = len(q), q.shape[2], q.shape[1], k.shape[1]
        if bias is not None:
            assert bias.shape == shape and bias.dtype == q.dtype and bias.stride(3) == 1 and bias.stride(2) % 8 == 0
        top_left = _bias(torch.ones(shape[2:], dtype=torch.bool).tril()) if mask_type else 0
        draws = torch.rand(shape, generator=torch.Generator().manual_seed(seed + offset))
        return top_left + (0 if bias is None else bias), (draws >= dropout) / (1 - dropout)

    def _efficient_attention_forward(self, q, k, v, bias, *args, scale):
        self.calls.append("efficient")
        *lengths, dropout, mask_type, with_lse = args
        assert lengths == [None] * 4 and with_lse
        # Like the CUDA generator's offset, this one is 0 only straight after seeding.
        seed = torch.initial_seed()
        offset = int(not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state()))
        bias, keep = self._efficient_mask(q, k, v, bias, mask_type, dropout, seed % 2**63, offset)
        out, lse = _forward(*(part.transpose(1, 2) for part in (q, k, v)), bias, scale, keep=keep)
        lse = torch.nn.functional.pad(lse, (0, -lse.shape[2] % 32), value=torch.inf)
        return out.transpose(1, 2).contiguous(), lse, *torch.zeros(2, 1), q.shape[1], k.shape[1]

    def _efficient_attention_backward(self, grad, q, k, v, bias, out, cu_q, cu_k, rows, columns, lse, *args, scale):
        dropout, seed, offset, mask_type, bias_grad = args
        assert cu_q is cu_k is None and not bias_grad and out.is_contiguous() and lse.is_contiguous()
        assert lse.shape == (len(q), q.shape[2], rows + -rows % 32) and (lse[..., rows:] == torch.inf).all()
        assert seed.dtype == offset.dtype == torch.int64
        bias, keep = self._efficient_mask(q, k, v, bias, mask_type, dropout, int(seed), int(offset))
        parts = (part.transpose(1, 2) for part in (grad, q, k, v, out))
        return *(part.transpose(1, 2) for part in _backward(*parts, lse[..., :rows], bias, scale, keep=keep)), grad


def _listed(counts, indices):
    assert counts.dtype == indices.dtype == torch.int32
    used = torch.arange(indices.shape[3]) < counts[0, 0, :, None]
    return torch.zeros_like(used).scatter_(1, indices[0, 0].long(), used)


def _uncompiled_flex(q, k, v, mask, scale, cap):
    """Torch's own reference, which reads only the mask's function. The kernel also trusts its lists of tiles."""
    assert q.shape[2] == k.shape[2] == flex.FlexKernel.limit and min(q.shape[3], v.shape[3]) >= 16
    places = torch.arange(q.shape[2])
    tiles = mask.mask_mod(0, 0, places[:, None], places).unflatten(0, (-1, 128)).unflatten(2, (-1, 128))
    partly, wholly = (
        _listed(*lists)
        for lists in ((mask.kv_num_blocks, mask.kv_indices), (mask.full_kv_num_blocks, mask.full_kv_indices))
    )
    assert torch.equal(wholly, tiles.all((1, 3))) and torch.equal(partly, tiles.any((1, 3)) & ~wholly)
    with mock.patch.multiple(flex_attention, _validate_device=lambda *_: None, _warn_once=lambda *_, **__: None):
        return flex._attend(q, k, v, mask, scale, cap)


@contextlib.contextmanager
def card(capability=H100, packages=(), any_dtype=False, side=None):
    """Inside the block, the CPU passes for this card. `side` shrinks the blocks' sides, for tiny models."""
    operators = TorchOperators()
    with contextlib.ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for name in (name for name in dir(operators) if "attention" in name):
            library.impl(name, getattr(operators, name), "CPU")
        patches = [
            mock.patch.object(table.KernelChoice, "capability", lambda *_: capability),
            mock.patch.object(flex.FlexKernel, "load", lambda self: setattr(self, "_attend", _uncompiled_flex)),
            mock.patch.object(flex.FlexKernel, "limit", 256),
        ]
        patches += [mock.patch.object(kind, "dtypes", Kernel.dtypes) for kind in table.BACKENDS if any_dtype]
        if side:
            patches += [
                mock.patch.multiple(table, _SHORTEST_SIDE=side, _ROWS_TO_FILL_A_CARD=0),
                mock.patch.object(cudnn, "_SHORTEST_SIDE", side),
                *(
                    mock.patch.object(kind, "limit", 4 * side)
                    for kind in {*table.BACKENDS, table.GpuMathKernel} - {flex.FlexKernel}
                ),
            ]
        for patch in patches:
            stack.enter_context(patch)
        for name, (path, make) in PACKAGES.items():
            stack.callback(_put_module, path, sys.modules.get(path, ...))
            _put_module(path, make() if name in packages else None)
        yield operators


def _put_module(path, module):
    """None makes its import fail."""
    sys.modules[path] = module
    if module is ...:
        del sys.modules[path]
