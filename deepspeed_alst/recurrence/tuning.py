"""Lets Triton tune a scan's kernels on a call of a real size.

The autotuners of flash-linear-attention and mamba-ssm leave the length out of their keys, and save their choice to
disk. So the first call decides, and ours would be a trace of three tokens, a short document or a shard's last tokens.
"""

import copy
from collections.abc import Hashable

import torch
from torch import Tensor

from deepspeed_alst.devices import autocast
from deepspeed_alst.recurrence.base import Recurrence
from deepspeed_alst.upstream.torch import without_dispatch_modes
from deepspeed_alst.upstream.triton import skip_triton_launches

_TUNING_TOKENS = 4096  # So many tokens make enough chunks to fill a GPU.


def tune_kernels(recurrence: Recurrence, tuned: set[Hashable]) -> None:
    """Makes each form of call that training will make, unless `tuned` shows that a like recurrence has done so."""
    shapes = [(tensor.shape[2:], tensor.dtype) for tensor in recurrence.tokens]
    key = type(recurrence), torch.is_grad_enabled(), *shapes
    if not recurrence.tokens[0].is_cuda or key in tuned:
        return
    with without_dispatch_modes():
        if _launches_triton(recurrence):
            _call_every_form(recurrence)
    tuned.add(key)


def _launches_triton(recurrence: Recurrence) -> bool:
    launches: list[list[Tensor]] = []
    with torch.no_grad(), skip_triton_launches(launches.append):
        recurrence.step(recurrence.tokens, None, final=True)
    return bool(launches)


def _call_every_form(recurrence: Recurrence) -> None:
    """Calls the kernel with and without a first state and a last one, since each can select another tuning."""
    with_grad, device = torch.is_grad_enabled(), recurrence.tokens[0].device
    repeated = torch.arange(_TUNING_TOKENS, device=device) % recurrence.tokens[0].shape[1]
    long = copy.copy(recurrence)
    long.tokens = tuple(tensor.detach()[:, repeated].requires_grad_(with_grad) for tensor in recurrence.tokens)
    with torch.no_grad(), autocast(device, None):
        state = long.summary().offset.clone().requires_grad_(with_grad)
    for first_state in (None, state):
        for final in (False, True):
            results = [tensor for tensor in long.step(long.tokens, first_state, final) if tensor is not None]
            if with_grad:
                torch.autograd.grad(results, long.tokens, list(map(torch.zeros_like, results)), allow_unused=True)
