"""Runs the trial on small blocks that a fused kernel must pass before it runs a model's attention."""

from dataclasses import replace

import torch
from torch import Tensor

from deepspeed_alst.devices import autocast
from deepspeed_alst.kernels.base import Block, Kernel, Problem, SoftmaxOptions
from deepspeed_alst.kernels.math import MathKernel

_TOLERANCE = 0.03
_QUERY_HEADS = 4
_KV_HEADS = 2


def try_out(kernel: Kernel, problem: Problem, device: torch.device, plain_blocks_only: bool = False) -> None:
    """Raises unless `kernel` agrees with `MathKernel`, forward and backward.

    With `plain_blocks_only`, the kernel sees only blocks that have no window and whose sides are powers of two.
    """
    generator = torch.Generator().manual_seed(0)

    def random_heads(heads: int, tokens: int, dim: int) -> Tensor:
        """Returns a view of half the heads of a larger tensor, so that its strides are like those in training."""
        whole = torch.randn(tokens, 2 * heads, dim, generator=generator).to(device, problem.dtype)
        return whole.transpose(0, 1)[heads:]

    softmax = SoftmaxOptions(scale=problem.key_dim**-0.5, softcap=1.0 if problem.softcap else None)
    with torch.no_grad(), autocast(device, None):
        for block in _trial_blocks(kernel, plain_blocks_only):
            rows, columns = block.shape
            q = random_heads(_QUERY_HEADS, rows, problem.key_dim)
            grad = random_heads(_QUERY_HEADS, rows, problem.value_dim)
            k = random_heads(_KV_HEADS, columns, problem.key_dim)
            v = random_heads(_KV_HEADS, columns, problem.value_dim)
            _compare(kernel, grad, q, k, v, block, softmax)
            if problem.dropout:
                _check_dropout(kernel, q, k, v, block, replace(softmax, dropout=0.5, seed=1))


def _trial_blocks(kernel: Kernel, plain_blocks_only: bool) -> list[Block]:
    def block(queries: int, keys: int, causal: bool, left: int | None = None, edges: tuple[int, ...] = ()) -> Block:
        return Block(slice(0, queries), slice(0, keys), causal, left, edges)

    blocks = [block(256, 256, causal=True), block(128, 256, causal=False)]
    if plain_blocks_only:
        return blocks
    blocks += [
        block(9, 9, causal=True),
        block(9, 9, causal=True, left=2),
        block(9, 5, causal=False),
        block(5, 9, causal=False, left=1),
        block(1, 9, causal=False),  # FlashAttention has a path of its own for one query.
    ]
    if kernel.varlen:
        blocks.append(block(9, 9, causal=True, left=3, edges=(0, 1, 7, 9)))
    return blocks


def _compare(
    kernel: Kernel, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, softmax: SoftmaxOptions
) -> None:
    reference = MathKernel()
    out, lse = reference.forward(q, k, v, block, softmax)
    # Backward must use the output and log-sum-exp that it is given, which in training are not the block's own.
    backward_arguments = (grad, q, k, v, (out / 2).to(v.dtype), lse + 1, block, softmax)
    results = [*kernel.forward(q, k, v, block, softmax), *kernel.backward(*backward_arguments)]
    expected_results = [out, lse, *reference.backward(*backward_arguments)]
    for result, expected in zip(results, expected_results, strict=True):
        is_close = result.shape == expected.shape and (result - expected).norm() <= _TOLERANCE * expected.norm()
        if not is_close:
            raise ValueError("its result differs from plain attention")


def _check_dropout(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, block: Block, softmax: SoftmaxOptions) -> None:
    """Raises unless forward and backward draw the same dropout mask.

    The output is linear in `v`. So with `out` as its own gradient, `<dv, v>` equals `<out, out>` if the masks agree.
    """
    out, lse = kernel.forward(q, k, v, block, softmax)
    _, _, dv = kernel.backward(out.to(v.dtype), q, k, v, out.to(v.dtype), lse, block, softmax)
    expected = out.float().square().sum()
    is_close = ((dv.float() * v).sum() - expected).abs() <= _TOLERANCE * expected
    if not is_close:
        raise ValueError("its backward does not replay its dropout")
