"""Learns from a few tokens which recurrences a mixer has."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepspeed_alst.devices import autocast
from deepspeed_alst.recurrence.base import Advance, Recurrence, Summary
from deepspeed_alst.tiling.trace import trace_layer


class StateShape(NamedTuple):
    """Describes the `Summary` of a recurrence, and has its `reach`."""

    transition: torch.Size
    offset: torch.Size
    dtype: torch.dtype
    dense: bool
    reach: int | None

    def zero(self, device: torch.device) -> Summary:
        """Returns the summary that turns every state into zero."""
        transition = torch.zeros(self.transition, dtype=self.dtype, device=device)
        offset = torch.zeros(self.offset, dtype=self.dtype, device=device)
        return Summary(transition, offset, self.dense)


class MixerTrace(NamedTuple):
    """Has the state of each of a mixer's recurrences in order, and the linears whose results backward does not need."""

    states: Sequence[StateShape]
    unused_in_backward: Sequence[nn.Linear]


def trace_mixer(mixer: nn.Module, run: Callable[[Advance], Any], device: torch.device) -> MixerTrace:
    """Traces `run(advance)`, which runs the mixer on a few tokens."""
    states = []

    def advance(recurrence: Recurrence) -> Tensor:
        with autocast(device, None):
            transition, offset, dense = recurrence.summary()
        states.append(StateShape(transition.shape, offset.shape, offset.dtype, dense, recurrence.reach))
        output, _ = recurrence.as_one_document(offset.detach().requires_grad_())
        return output

    trace = trace_layer(mixer, lambda exchange: run(advance), stand_in=_no_exchange, device=device)
    return MixerTrace(states, trace.unused(graph_to=[0]))


def _no_exchange(site: Any, call: Any) -> Any:
    raise AssertionError("A mixer has no exchange points of its own.")
