"""CPU stand-ins for the FlashAttention packages. Each function has its original's signature."""

import types

import torch

from tests.kernels.reference import flash_backward, flash_forward


def flash_2():
    """Returns a module like that of flash_attn 2.8.3."""

    def _flash_attn_varlen_forward(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal,
        window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None, return_softmax=False,
        block_table=None, leftpad_k=None, seqused_k=None, zero_tensors=False,
    ):  # fmt: skip
        assert dropout_p == 0 and cu_seqlens_q is not None
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        window = window_size_left, window_size_right
        return *flash_forward(q, k, v, lengths, softmax_scale, causal, window, softcap), None, None

    def _flash_attn_varlen_backward(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
        softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes, deterministic,
        rng_state=None, zero_tensors=False,
    ):  # fmt: skip
        assert dropout_p == 0 and alibi_slopes is None
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        window = window_size_left, window_size_right
        grads = flash_backward(dout, q, k, v, out, softmax_lse, lengths, softmax_scale, causal, window, softcap)
        torch._foreach_copy_([dq, dk, dv], grads)

    return _module(_flash_attn_varlen_forward, _flash_attn_varlen_backward, custom_ops=True)


def flash_3():
    """Returns a module like the hopper package's since its functions became custom operators."""

    def _flash_attn_forward(
        q, k, v, k_new=None, v_new=None, qv=None, out_=None, cu_seqlens_q=None, cu_seqlens_k=None, seqused_q=None,
        max_seqlen_q=None, max_seqlen_k=None, softmax_scale=None, causal=False, window_size_left=-1,
        window_size_right=-1, attention_chunk=0, softcap=0.0, num_splits=1,
    ):  # fmt: skip
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        window = window_size_left, window_size_right
        return *flash_forward(q, k, v, lengths, softmax_scale, causal, window, softcap), None, None

    def _flash_attn_backward(
        dout, q, k, v, out, softmax_lse, cu_seqlens_q=None, cu_seqlens_k=None, sequed_q=None, sequed_k=None,
        max_seqlen_q=None, max_seqlen_k=None, dq=None, dk=None, dv=None, softmax_scale=None, is_causal=False,
        window_size_left=-1, window_size_right=-1, softcap=0.0, deterministic=False, sm_margin=0,
    ):  # fmt: skip
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        window = window_size_left, window_size_right
        grads = flash_backward(dout, q, k, v, out, softmax_lse, lengths, softmax_scale, is_causal, window, softcap)
        torch._foreach_copy_([dq, dk, dv], grads)

    return _module(_flash_attn_forward, _flash_attn_backward, custom_ops=True)


def older_flash_3():
    """Returns a module like the hopper package's as of flash_attn 2.8.3, whose optional tensors have no defaults."""

    def _flash_attn_forward(
        q, k, v, k_new, v_new, qv, out, cu_seqlens_q, cu_seqlens_k, cu_seqlens_k_new, seqused_q, seqused_k,
        max_seqlen_q, max_seqlen_k, page_table, softmax_scale, causal, window_size=(-1, -1), softcap=0.0,
    ):  # fmt: skip
        assert k_new is out is seqused_q is page_table is None
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return flash_forward(q, k, v, lengths, softmax_scale, causal, window_size, softcap)

    def _flash_attn_backward(
        dout, q, k, v, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k, max_seqlen_q, max_seqlen_k,
        dq, dk, dv, softmax_scale, causal, window_size=(-1, -1), softcap=0.0, deterministic=False, sm_margin=0,
    ):  # fmt: skip
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        grads = flash_backward(dout, q, k, v, out, softmax_lse, lengths, softmax_scale, causal, window_size, softcap)
        torch._foreach_copy_([dq, dk, dv], grads)

    return _module(_flash_attn_forward, _flash_attn_backward)


def flash_4():
    """Returns a module like that of flash-attn-4 4.0.0b43."""

    def as_pair(causal, left, right):
        assert right is None and (left is None or left >= 0)
        return -1 if left is None else left, 0 if causal else -1

    def _flash_attn_fwd(
        q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, seqused_q=None, seqused_k=None, max_seqlen_q=None,
        max_seqlen_k=None, softmax_scale=None, causal=False, softcap=None, window_size_left=None,
        window_size_right=None, learnable_sink=None, return_lse=False, out=None, lse=None,
    ):  # fmt: skip
        assert out is lse is None
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        window = as_pair(causal, window_size_left, window_size_right)
        out, lse = flash_forward(q, k, v, lengths, softmax_scale, causal, window, softcap)
        return out, lse if return_lse else None, None, None, None

    def _flash_attn_bwd(
        q, k, v, out, dout, lse, softmax_scale=None, causal=False, softcap=0.0, window_size_left=None,
        window_size_right=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
        deterministic=False, dq=None, dk=None, dv=None, dlse=None,
    ):  # fmt: skip
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        window = as_pair(causal, window_size_left, window_size_right)
        grads = flash_backward(dout, q, k, v, out, lse, lengths, softmax_scale, causal, window, softcap)
        torch._foreach_copy_([dq, dk, dv], grads)
        return dq, dk, dv

    return _module(_flash_attn_fwd, _flash_attn_bwd)


def _module(*functions, custom_ops=False):
    def custom_op(function):
        """Hides the function's signature, as `torch.library.custom_op` does."""

        def call(*args, **kwargs):
            return function(*args, **kwargs)

        call._init_fn = function
        return call

    module = types.SimpleNamespace()
    for function in functions:
        setattr(module, function.__name__, custom_op(function) if custom_ops else function)
    return module


PACKAGES = {
    "flash_attention_2": ("flash_attn.flash_attn_interface", flash_2),
    "flash_attention_3": ("flash_attn_interface", flash_3),
    "flash_attention_4": ("flash_attn.cute.interface", flash_4),
}
