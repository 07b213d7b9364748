"""Wraps torch's built-in FlashAttention-2 (aten/src/ATen/native/transformers/cuda/flash_attn/flash_api.cpp)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deepspeed_alst.kernels.flash import FlashKernel
from deepspeed_alst.upstream.flash_attention import Arguments
from deepspeed_alst.upstream.torch import flash_attention, flash_attention_backward


class TorchFlashKernel(FlashKernel):
    name = "torch_flash"
    capabilities = range(8, 13)

    def call_forward(self, arguments: Arguments) -> Sequence[Tensor]:
        return flash_attention(return_debug_mask=False, **_shared_arguments(arguments))

    def call_backward(self, arguments: Arguments) -> Sequence[Tensor]:
        unused_rng_state = arguments["q"].new_empty(2, dtype=torch.uint64)
        return flash_attention_backward(
            grad_out=arguments["dout"],
            out=arguments["out"],
            logsumexp=arguments["softmax_lse"],
            rng_state=unused_rng_state,
            unused=unused_rng_state,
            **_shared_arguments(arguments),
        )


def _shared_arguments(arguments: Arguments) -> Arguments:
    """Returns the arguments that torch's forward and backward operators both take, under torch's names."""
    return {
        "query": arguments["q"],
        "key": arguments["k"],
        "value": arguments["v"],
        "cum_seq_q": arguments["cu_seqlens_q"],
        "cum_seq_k": arguments["cu_seqlens_k"],
        "max_q": arguments["max_seqlen_q"],
        "max_k": arguments["max_seqlen_k"],
        "dropout_p": arguments["dropout_p"],
        "is_causal": arguments["causal"],
        "scale": arguments["softmax_scale"],
        "window_size_left": arguments["window_size_left"],
        "window_size_right": arguments["window_size_right"],
    }
