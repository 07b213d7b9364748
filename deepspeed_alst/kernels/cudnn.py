"""Wraps cuDNN's fused attention, called through torch's operators (aten/src/ATen/native/cudnn/MHA.cpp).

Torch builds a cuDNN graph for each new shape and stride of q, k and v, which takes far longer than running the graph.
So this kernel pads the number of queries and of keys to powers of two. A graph also fixes the layout of the output, of
its gradient and of the log-sum-exp, though the graph's cache key leaves them out. So those three are always dense.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from deepspeed_alst.kernels.base import (
    HALF,
    Block,
    Gradients,
    Kernel,
    Problem,
    SoftmaxOptions,
    padded,
    round_up,
    score_bias,
    token_major,
    unpadded_gradients,
)
from deepspeed_alst.upstream.torch import cudnn_attention, cudnn_attention_backward

_SHORTEST_SIDE = 128  # Before cuDNN 9.15.1, backward can be wrong for lengths that are no multiple of this.
_WIDTH_ALIGNMENT = 8
_HIDDEN = -65504.0  # The bias of a hidden key is finite, as in the masks that torch itself gives cuDNN.


class CudnnKernel(Kernel):
    """This kernel is made for unmasked blocks whose sides are powers of two.

    It pads and masks any other block, which wastes work.
    """

    name = "cudnn"
    limit = 131072
    capabilities = range(8, 13)
    dtypes = HALF

    def refusal(self, problem: Problem) -> str | None:
        if reason := super().refusal(problem):
            return reason
        widest = _widest_head(problem)
        if max(problem.key_dim, problem.value_dim) > widest:
            return f"it takes heads of at most {widest} on this card"
        if torch.are_deterministic_algorithms_enabled():
            return "its backward is not deterministic, and torch.use_deterministic_algorithms is on"
        if not torch.backends.cuda.cudnn_sdp_enabled():
            return "torch.backends.cuda.enable_cudnn_sdp turned it off"
        return None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, softmax: SoftmaxOptions) -> tuple[Tensor, Tensor]:
        bias = _bias(block, q)
        out, lse, *_ = cudnn_attention(
            query=_operand(q),
            key=_operand(k),
            value=_operand(v),
            attn_bias=bias,
            compute_log_sumexp=True,
            dropout_p=0.0,
            is_causal=block.causal and bias is None,
            return_debug_mask=False,
            scale=softmax.scale,
        )
        return out[0, :, : q.shape[1], : v.shape[2]], lse[0, :, : q.shape[1], 0]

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
        bias = _bias(block, q)
        rows, columns = map(_padded_side, block.shape)
        padded_lse = F.pad(lse, (0, rows - q.shape[1])).contiguous()[None, ..., None]
        unused_rng_state = q.new_empty((), dtype=torch.int64)
        grads = cudnn_attention_backward(
            grad_out=_operand(token_major(grad)),
            query=_operand(q),
            key=_operand(k),
            value=_operand(v),
            out=_operand(token_major(out)),
            logsumexp=padded_lse,
            philox_seed=unused_rng_state,
            philox_offset=unused_rng_state,
            attn_bias=bias,
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=rows,
            max_k=columns,
            dropout_p=0.0,
            is_causal=block.causal and bias is None,
            scale=softmax.scale,
        )
        return unpadded_gradients(grads, q, k, v)


def _widest_head(problem: Problem) -> int:
    assert problem.capability is not None
    major = problem.capability[0]
    if major == 9:  # Hopper
        return 256
    if major == 10 and (problem.key_dim, problem.value_dim) == (192, 128):  # Blackwell, with DeepSeek's heads
        return 192
    return 128


def _padded_side(tokens: int) -> int:
    next_power_of_two = 1 << (tokens - 1).bit_length()
    return max(next_power_of_two, _SHORTEST_SIDE)


def _operand(part: Tensor) -> Tensor:
    """Pads `part` to `[1, heads, side, dim]`, with the strides of one row of a `[batch, tokens, heads, dim]` tensor."""
    part = padded(part, _padded_side(part.shape[1]), round_up(part.shape[2], _WIDTH_ALIGNMENT))
    return part.transpose(0, 1)[None].transpose(1, 2)


def _bias(block: Block, like: Tensor) -> Tensor | None:
    """Returns the padded block's `[1, 1, queries, keys]` mask, or None if cuDNN needs no mask for it.

    cuDNN's causal diagonal starts at the top left. A causal block is square, so that diagonal is the block's own, and
    it hides the padded keys too.
    """
    rows, columns = map(_padded_side, block.shape)
    has_padded_keys = columns != block.shape[1]
    if block.left is None and (block.causal or not has_padded_keys):
        return None
    return score_bias(block, like, _HIDDEN, (rows, columns))[None, None]
