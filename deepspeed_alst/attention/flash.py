"""Fused variable-length kernels for CUDA: torch's own, and those with the interface of flash-attention 2 or 3."""

import inspect
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.attention.blocks import Block
from deepspeed_alst.attention.kernels import Gradients, Kernel, Scores, same_width


class VarlenKernel(Kernel):
    """Translates a block into flash attention's arguments, by the names that its packages use."""

    limit = 32768
    varlen = True

    def __init__(self, name: str, forward: Callable[[dict[str, Any]], Any], backward: Callable[[dict[str, Any]], Any]):
        self.name, self._forward, self._backward = name, forward, backward

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, scores: Scores) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self._forward(_arguments(block, scores, q=q, k=k, v=v))
        return out.transpose(0, 1)[..., : v.shape[2]], lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, block: Block, scores: Scores
    ) -> Gradients:
        arguments = _arguments(block, scores, q=q, k=k, v=v, out=out, dout=grad)
        grads = self._backward({**arguments, "softmax_lse": lse.contiguous()})
        dq, dk, dv = (part.transpose(0, 1) for part in grads)
        return dq[..., : q.shape[2]], dk[..., : k.shape[2]], dv[..., : v.shape[2]]


def torch_kernel() -> VarlenKernel:
    """The flash attention built into torch. It has no soft cap."""

    def common(given: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "dropout_p", "causal")
        window = {name: given[name] for name in ("window_size_left", "window_size_right")}
        return [given[name] for name in names], {"scale": given["softmax_scale"], **window}

    def forward(given: dict[str, Any]) -> Any:
        sizes, options = common(given)
        return torch.ops.aten._flash_attention_forward(given["q"], given["k"], given["v"], *sizes, False, **options)

    def backward(given: dict[str, Any]) -> Any:
        sizes, options = common(given)
        tensors = [given[name] for name in ("dout", "q", "k", "v", "out", "softmax_lse")]
        no_dropout = torch.empty(2, dtype=torch.uint64, device=given["q"].device)
        return torch.ops.aten._flash_attention_backward(*tensors, *sizes, no_dropout, no_dropout, **options)

    return VarlenKernel("torch's flash attention", forward, backward)


def package_kernel(varlen_func: Callable[..., Any]) -> VarlenKernel:
    """The kernel behind a package's `flash_attn_varlen_func`, with the backward function that lies beside it."""

    def backward(given: dict[str, Any]) -> Any:
        module = sys.modules[varlen_func.__module__]
        function = getattr(module, "_flash_attn_varlen_backward", None) or module._flash_attn_backward
        grads = {f"d{name}": torch.empty_like(given[name]) for name in "qkv"}
        _call_by_name(function, {**given, **grads})
        return grads.values()

    return VarlenKernel(varlen_func.__module__, lambda given: _call_by_name(varlen_func, given), backward)


def _call_by_name(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    # Signatures differ between releases, and a torch custom op keeps its own in `_init_fn`.
    names = inspect.signature(getattr(function, "_init_fn", function)).parameters
    return function(**{name: value for name, value in given.items() if name in names})


def _arguments(block: Block, scores: Scores, **tensors: Tensor) -> dict[str, Any]:
    q, k = tensors["q"], tensors["k"]
    if not block.cache:
        for side, length in (("q", q.shape[1]), ("k", k.shape[1])):
            edges = block.edges or (0, length)
            block.cache[f"cu_seqlens_{side}"] = torch.tensor(edges, dtype=torch.int32).to(q.device, non_blocking=True)
            block.cache[f"max_seqlen_{side}"] = max(last - first for first, last in itertools.pairwise(edges))
    left, right = -1 if block.left is None else block.left, 0 if block.causal else -1
    padded = same_width(*tensors.values(), multiple=8)
    return {
        **{name: part.transpose(0, 1).contiguous() for name, part in zip(tensors, padded, strict=True)},
        **block.cache,
        "softmax_scale": scores.scale,
        "softcap": scores.softcap or 0.0,
        "causal": block.causal,
        "is_causal": block.causal,
        "window_size": (left, right),
        "window_size_left": left,
        "window_size_right": right,
        "dropout_p": 0.0,
        "alibi_slopes": None,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "return_attn_probs": True,
    }
