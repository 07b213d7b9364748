"""Holds the states of one mixer's recurrences for each row, and advances them by a token."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from deepspeed_alst.decoding.rows import Rows
from deepspeed_alst.parallel.collectives import sum_across
from deepspeed_alst.recurrence.base import Recurrence


class RecurrentStates:
    """`RecurrentStates` do not grow with the tokens, so every rank holds those of all rows."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._states: list[Tensor] = []

    def keep(self, by_place: Mapping[int, Sequence[Tensor]], zeros: Sequence[Tensor]) -> None:
        """Takes the states after the prompts, from this rank's states after some places. This is collective."""
        places, prompt_of_row = self._rows.last_places.unique(return_inverse=True)
        own = [by_place.get(place, zeros) for place in places.tolist()]
        for states in zip(*own, strict=True):
            self._states.append(sum_across(torch.cat(states), self._rows.group)[self._rows.on_device(prompt_of_row)])

    def advance(self, recurrence: Recurrence) -> Tensor:
        """Runs the step's next recurrence, whose tokens are `[1, rows, ...]`, as a batch of single tokens."""
        number = next(self._rows.once_a_step(self, itertools.count))
        tokens = [tensor.transpose(0, 1) for tensor in recurrence.tokens]
        output, state = recurrence.step(tokens, self._states[number], final=True)
        assert state is not None
        self._states[number] = state.to(self._states[number].dtype)
        return output.transpose(0, 1).contiguous()

    def reorder(self, order: Tensor) -> None:
        self._states = [state[order] for state in self._states]
