"""CPU stand-ins for torch's CUDA attention kernels. Each asserts what its original's source requires.

They are registered behind the real operators, so torch also checks the arguments against the operators' schemas.
"""

from unittest import mock

import torch
from torch.nn.attention import flex_attention

from deepspeed_alst.kernels import cudnn, flex
from tests.kernels import reference
from tests.kernels.reference import as_bias, assert_aligned, swap_heads_and_tokens

UNUSED = torch.zeros(1)  # a result that the package never reads


def _causal_from_top_left(rows, columns):
    return as_bias(torch.ones(rows, columns, dtype=torch.bool).tril())


def _cudnn_bias(q, k, v, bias, dropout, causal):
    rows, columns = q.shape[2], k.shape[2]
    assert_aligned(q, k, v)
    assert not dropout
    assert rows % cudnn._SHORTEST_SIDE == columns % cudnn._SHORTEST_SIDE == 0
    causal_bias = _causal_from_top_left(rows, columns) if causal else 0
    if bias is None:
        return causal_bias
    assert bias.dtype == q.dtype and bias.shape == (1, 1, rows, columns) and bias.isfinite().all()
    return bias + causal_bias


def _efficient_bias(q, k, v, bias, mask_type):
    rows, columns = q.shape[1], k.shape[1]
    assert_aligned(q, k, v)
    assert q.shape[2] == k.shape[2] == v.shape[2]
    assert mask_type in (0, 1)
    causal_bias = _causal_from_top_left(rows, columns) if mask_type == 1 else 0
    if bias is None:
        return causal_bias
    assert bias.shape == (len(q), q.shape[2], rows, columns) and bias.dtype == q.dtype
    assert bias.stride(3) == 1 and bias.stride(2) % 8 == 0
    return bias + causal_bias


def _efficient_dropout_factors(q, k, dropout, seed, offset):
    if not dropout:
        return 1
    generator = torch.Generator().manual_seed(seed + offset)
    draws = torch.rand(len(q), q.shape[2], q.shape[1], k.shape[1], generator=generator)
    return (draws >= dropout) / (1 - dropout)


class TorchOperators:
    """Each method stands in for the aten operator of the same name.

    `calls` gets the back end's name at each forward call. `graphs` gets the key of each graph that cuDNN would build.
    """

    def __init__(self):
        self.calls = []
        self.graphs = set()

    def _flash_attention_forward(self, q, k, v, *args, scale, window_size_left, window_size_right):
        self.calls.append("torch_flash")
        *lengths, dropout, causal, debug = args
        assert not dropout and not debug
        window = (window_size_left, window_size_right)
        out, lse = reference.flash_forward(q, k, v, lengths, scale, causal, window, softcap=0)
        return out, lse, UNUSED, UNUSED, UNUSED

    def _flash_attention_backward(self, grad, q, k, v, out, lse, *args, scale, window_size_left, window_size_right):
        *lengths, dropout, causal, _rng_state, _unused = args
        assert not dropout
        window = (window_size_left, window_size_right)
        return reference.flash_backward(grad, q, k, v, out, lse, lengths, scale, causal, window, softcap=0)

    def _scaled_dot_product_cudnn_attention(self, q, k, v, bias, with_lse, dropout=0.0, causal=False, *, scale):
        self.calls.append("cudnn")
        assert with_lse
        out, lse = reference.forward(q, k, v, _cudnn_bias(q, k, v, bias, dropout, causal), scale)
        return out, lse[..., None], UNUSED, UNUSED, q.shape[2], k.shape[2], UNUSED, UNUSED, UNUSED

    def _scaled_dot_product_cudnn_attention_backward(self, grad, q, k, v, out, lse, *args, scale):
        seed, offset, bias, query_edges, key_edges, rows, columns, dropout, causal = args
        assert query_edges is key_edges is None
        assert seed.dtype == offset.dtype == torch.int64
        assert (rows, columns) == (q.shape[2], k.shape[2])
        assert lse.shape == (*q.shape[:3], 1) and lse.is_contiguous() and lse.storage_offset() % 4 == 0
        # A graph's cache key leaves out these layouts, so a second layout would be misread.
        assert all(part.transpose(1, 2).is_contiguous() for part in (grad, out))
        layouts = tuple((part.shape, part.stride()) for part in (q, k, v))
        self.graphs.add((layouts, causal, bias is None))
        return reference.backward(grad, q, k, v, out, lse[..., 0], _cudnn_bias(q, k, v, bias, dropout, causal), scale)

    def _efficient_attention_forward(self, q, k, v, bias, *args, scale):
        self.calls.append("efficient")
        *lengths, dropout, mask_type, with_lse = args
        assert lengths == [None] * 4 and with_lse
        # Like the CUDA generator's offset, this one is 0 only straight after seeding.
        seed = torch.initial_seed()
        is_just_seeded = torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state())
        factors = _efficient_dropout_factors(q, k, dropout, seed % 2**63, offset=0 if is_just_seeded else 1)
        bias = _efficient_bias(q, k, v, bias, mask_type)
        out, lse = reference.forward(*swap_heads_and_tokens(q, k, v), bias, scale, dropout_factors=factors)
        lse = torch.nn.functional.pad(lse, (0, -lse.shape[2] % 32), value=torch.inf)
        return out.transpose(1, 2).contiguous(), lse, UNUSED, UNUSED, q.shape[1], k.shape[1]

    def _efficient_attention_backward(self, grad, q, k, v, bias, out, *args, scale):
        query_edges, key_edges, rows, _columns, lse, dropout, seed, offset, mask_type, bias_requires_grad = args
        assert query_edges is key_edges is None and not bias_requires_grad
        assert out.is_contiguous() and lse.is_contiguous()
        assert lse.shape == (len(q), q.shape[2], rows + -rows % 32) and (lse[..., rows:] == torch.inf).all()
        assert seed.dtype == offset.dtype == torch.int64
        factors = _efficient_dropout_factors(q, k, dropout, int(seed), int(offset))
        bias = _efficient_bias(q, k, v, bias, mask_type)
        tensors = swap_heads_and_tokens(grad, q, k, v, out)
        grads = reference.backward(*tensors, lse[..., :rows], bias, scale, dropout_factors=factors)
        return *swap_heads_and_tokens(*grads), UNUSED


def _listed_tiles(counts, indices):
    """Turns a `BlockMask`'s lists of tiles into `[query tiles, key tiles]` booleans."""
    assert counts.dtype == indices.dtype == torch.int32
    is_used = torch.arange(indices.shape[3]) < counts[0, 0, :, None]
    return torch.zeros_like(is_used).scatter_(1, indices[0, 0].long(), is_used)


def _visible_in(mask, length):
    positions = torch.arange(length)
    return mask.mask_mod(0, 0, positions[:, None], positions)


def _dense_flex_attention(q, k, v, score_mod, mask, scale, enable_gqa, return_aux):
    """Computes what torch's uncompiled `flex_attention` does, without the seconds that torch takes to trace it."""
    assert enable_gqa and return_aux.lse
    k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(wide) @ k.to(wide).mT * scale
    if score_mod is not None:
        scores = score_mod(scores, None, None, None, None)
    # A padded query sees no key, so -inf would give it NaN.
    scores = scores.masked_fill(~_visible_in(mask, q.shape[2]), torch.finfo(wide).min)
    out = scores.softmax(-1) @ v.to(wide)
    return out.to(q.dtype), flex_attention.AuxOutput(lse=scores.logsumexp(-1))


def _assert_tiles_are_listed(q, k, v, mask):
    """Uncompiled code reads only the mask's function, but the compiled kernel also trusts its lists of tiles."""
    assert q.shape[2] == k.shape[2] == flex.FlexKernel.limit
    assert min(q.shape[3], v.shape[3]) >= 16
    visible = _visible_in(mask, q.shape[2]).unflatten(0, (-1, 128)).unflatten(2, (-1, 128))
    wholly_visible = visible.all((1, 3))
    assert torch.equal(_listed_tiles(mask.full_kv_num_blocks, mask.full_kv_indices), wholly_visible)
    assert torch.equal(_listed_tiles(mask.kv_num_blocks, mask.kv_indices), visible.any((1, 3)) & ~wholly_visible)


def dense_flex(q, k, v, mask, scale, cap):
    """Stands in for the compiled `flex._attend`."""
    _assert_tiles_are_listed(q, k, v, mask)
    with mock.patch.object(flex, "flex_attention", _dense_flex_attention):
        return flex._attend(q, k, v, mask, scale, cap)


def uncompiled_flex(q, k, v, mask, scale, cap):
    """Stands in for the compiled `flex._attend` with torch's own reference, which is slow."""
    _assert_tiles_are_listed(q, k, v, mask)
    with mock.patch.multiple(flex_attention, _validate_device=lambda *_: None, _warn_once=lambda *_, **__: None):
        return flex._attend(q, k, v, mask, scale, cap)
