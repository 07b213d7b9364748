"""Letting Triton tune a scan's kernels on a call of a real size.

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

_TOKENS = 4096  # enough chunks to fill a GPU


def tune_kernels(recurrence: Recurrence, tuned: set[Hashable]) -> None:
    """Makes each form of call that training makes, unless `tuned` shows that a like recurrence has done so."""
    shapes = [(part.shape[2:], part.dtype) for part in recurrence.tokens]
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
        recurrence.step(recurrence.tokens, None, True)
    return bool(launches)


def _call_every_form(recurrence: Recurrence) -> None:
    """A state that is given or asked for, and a gradient that is, can each select another tuning."""
    long, with_grad = copy.copy(recurrence), torch.is_grad_enabled()
    places = torch.arange(_TOKENS, device=recurrence.tokens[0].device) % recurrence.tokens[0].shape[1]
    long.tokens = tuple(part.detach()[:, places].requires_grad_(with_grad) for part in recurrence.tokens)
    with torch.no_grad(), autocast(places.device, None):
        state = long.summary().offset.clone().requires_grad_(with_grad)
    for first_state in (None, state):
        for final in (False, True):
            results = [part for part in long.step(long.tokens, first_state, final) if part is not None]
            if with_grad:
                torch.autograd.grad(results, long.tokens, list(map(torch.zeros_like, results)), allow_unused=True)
