"""Picking the fastest kernel that is right for the tensors at hand."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.attention.blocks import Block
from deepspeed_alst.attention.cpu import CpuKernel
from deepspeed_alst.attention.flash import VarlenKernel, package_kernel, torch_kernel
from deepspeed_alst.attention.kernels import Kernel, MathKernel, Scores

# Queries, keys, causal, window. Flash attention has a path of its own for one query.
_TRIALS = ((9, 9, True, None), (9, 9, True, 2), (9, 5, False, None), (5, 9, False, 1), (1, 9, False, None))


class KernelChoice:
    """On CUDA: the user's flash package, else torch's, else plain products. A fused kernel must pass a trial first."""

    def __init__(self, varlen_func: Callable[..., Any] | None = None) -> None:
        self._fused = ([package_kernel(varlen_func)] if varlen_func else []) + [torch_kernel()]
        self._math = MathKernel(limit=512)
        self._cpu = CpuKernel()
        self._chosen: dict[tuple[Any, ...], Kernel] = {}

    def __call__(self, q: Tensor, v: Tensor, scores: Scores) -> Kernel:
        if scores.dropout:
            return self._math
        if q.device.type == "cpu":
            return self._math if scores.softcap else self._cpu
        key = (q.dtype, q.shape[2], v.shape[2], bool(scores.softcap))
        if key not in self._chosen:
            self._chosen[key] = self.first_right(q, v, scores)
        return self._chosen[key]

    def first_right(self, q: Tensor, v: Tensor, scores: Scores) -> Kernel:
        """The first fused kernel that agrees with plain products on heads of this dtype and width."""
        faults = []
        for kernel in self._fused:
            try:
                _try_out(kernel, self._math, q, v, Scores(q.shape[2] ** -0.5, 1.0 if scores.softcap else None))
                return kernel
            except Exception as error:  # Packages signal an unsupported card, dtype or width in many ways.
                faults.append(f"{kernel.name}: {str(error).strip().splitlines()[0] if str(error) else repr(error)}")
        warnings.warn(
            f"No fused attention kernel fits, so attention is exact but slow. {'; '.join(faults)}. "
            "Train in bf16, and for soft caps load the model with a flash attention back end.",
            stacklevel=2,
        )
        return self._math


def _try_out(kernel: VarlenKernel, reference: Kernel, like_q: Tensor, like_v: Tensor, scores: Scores) -> None:
    generator = torch.Generator().manual_seed(0)

    def draw(heads: int, length: int, like: Tensor) -> Tensor:
        return torch.randn(heads, length, like.shape[2], generator=generator).to(like)

    for rows, columns, causal, left in _TRIALS:
        block = Block(slice(0, rows), slice(0, columns), causal, left)
        inputs = draw(2, rows, like_q), draw(1, columns, like_q), draw(1, columns, like_v)
        out, lse = reference.forward(*inputs, block, scores)
        state = (draw(2, rows, like_v), *inputs, out.to(like_v.dtype), lse)
        got = (*kernel.forward(*inputs, block, scores), *kernel.backward(*state, block, scores))
        for mine, theirs in zip(got, (out, lse, *reference.backward(*state, block, scores)), strict=True):
            if mine.shape != theirs.shape or not (mine - theirs).norm() <= 0.03 * theirs.norm():
                raise ValueError("its result differs from plain attention")
