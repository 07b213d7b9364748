"""Finds which layer inputs to store, and when, so that backward is fastest within a given memory.

This is the dynamic program of optimal checkpointing (Beaumont et al., arXiv 1911.13214), with attention's output as one
more thing that a rerun may store. Memory is counted in whole units, whose size the caller picks.

The inputs that the forward pass stores cut the layers into *stretches*. Backward works through one stretch at a time,
from its first input alone. `_Stretches` has the least time of every possible stretch, and `schedule` picks the cuts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deepspeed_alst.activations.plan import IN_FORWARD, NOT_STORED, LayerPlan


@dataclass(frozen=True)
class ChainLayer:
    """A `ChainLayer` holds what the dynamic program knows of one layer."""

    rerun_seconds: float  # to run its forward again
    attend_seconds: float  # what its backward takes longer if attention's output is not stored
    attention_units: int  # the size of that output, or 0 if the forward pass keeps it anyway
    free_units: int  # what the earlier layers' stores may take during its backward
    free_units_with_attention: int  # the same, if a rerun has stored its attention's output


def schedule(
    layers: Sequence[ChainLayer], input_units: int, offloaded: int, free_at_end: int
) -> list[LayerPlan] | None:
    """Returns what each layer stores and when, or None if nothing fits.

    Each stored input takes `input_units`, except for the first `offloaded` that the forward pass stores. At the end of
    forward, the stored inputs may take `free_at_end` units. In the result, `attention_from` is set only for outputs
    that a rerun stores, and layers are numbered from the start of `layers`.
    """
    if not all(map(_backward_fits, layers)):
        return None
    count = len(layers)
    stretches = _Stretches(layers, input_units)

    # `taken[n]` is the memory of the first n inputs that the forward pass stores. These stores cost no rerun.
    taken = np.maximum(np.arange(count + 1) - offloaded, 0) * input_units
    columns = np.minimum(taken, stretches.units - 1)
    too_large = np.where(taken < stretches.units, 0, np.inf)
    # If layer i's input is the n-th such store, `best[i, n]` is the least time for the layers from i on, and
    # `next_start[i, n]` is the layer at which the next stretch then starts.
    best = np.full((count, count + 2), np.inf)
    next_start = np.zeros((count, count + 1), int)
    for start in reversed(range(count)):
        options = stretches.seconds[: count - start, start][:, columns] + too_large  # [stretch's length - 1, n]
        options[:-1] += best[start + 1 :, 1:]
        options[-1, taken > free_at_end] = np.inf  # The longest stretch is the last one.
        best[start, :-1] = options.min(0)
        next_start[start] = start + 1 + options.argmin(0)
    if best[0, 1] == np.inf:
        return None

    start, stored = 0, 1
    while start < count:
        stop = int(next_start[start, stored])
        stretches.input_from[start] = IN_FORWARD
        stretches.note_stores(start, stop - 1, int(taken[stored]))
        start = stop
        stored += 1
    stores = zip(stretches.input_from, stretches.attention_from, strict=True)
    return [LayerPlan(input_from=input_from, attention_from=attention_from) for input_from, attention_from in stores]


def _backward_fits(layer: ChainLayer) -> bool:
    """Tells whether the layer's backward fits if the earlier layers store nothing."""
    return layer.free_units >= 0 or (layer.attention_units > 0 and layer.free_units_with_attention >= 0)


class _Stretches:
    """`seconds[n, i, m]` is the least time for the backward of layers i to i + n, from layer i's input alone.

    `m` is the memory that is taken already, with that input, and is below `units`. The time is infinite if the layers
    do not fit. A stretch of several layers begins in one of two ways:

    - It reruns some layers and stores the input that this gives. That leaves two shorter stretches.
    - It reruns its first layer, and stores both that layer's attention output and the next input.
    """

    def __init__(self, layers: Sequence[ChainLayer], input_units: int) -> None:
        count = len(layers)
        self._layers = layers
        self._input_units = input_units
        self.input_from = [NOT_STORED] * count
        self.attention_from = [NOT_STORED] * count

        # These arrays are `[layers, 1]`.
        rerun = np.array([[layer.rerun_seconds] for layer in layers])
        attend = np.array([[layer.attend_seconds] for layer in layers])
        attention = np.array([[layer.attention_units] for layer in layers])
        free = np.array([[layer.free_units] for layer in layers])
        free_with_attention = np.array([[layer.free_units_with_attention] for layer in layers])

        most_free = int(max(free.max(), free_with_attention.max())) + input_units
        all_stores = count * input_units + int(attention.sum())
        self.units = units = min(most_free, all_stores) + 1
        taken = np.arange(units)
        taken_by_earlier = np.maximum(taken - input_units, 0)
        # `_elapsed[j] - _elapsed[i]` is the time to rerun layers i to j - 1.
        self._elapsed = np.cumsum([0, *rerun[:, 0]], dtype=np.float32)
        # This is the time of a layer's rerun that stores attention's output, where its backward then fits.
        fits_with_attention = (taken_by_earlier <= free_with_attention) & (attention > 0)
        self._rerun_storing_attention = np.where(fits_with_attention, rerun, np.inf)

        # The table is wider than `units`, so that a look-up with one more store finds infinity.
        table = np.full((count, count, units + input_units + int(attention.max())), np.inf, np.float32)
        table[0, :, :units] = np.where(taken_by_earlier <= free, attend, np.inf)
        for span in range(1, count):
            starts = np.arange(count - span)
            steps = np.arange(1, span + 1)[:, None]  # how far from the start the next stored input is
            storing_input = table[span - steps, starts + steps, input_units : input_units + units]  # [step, start, m]
            storing_input += table[:span, : count - span, :units]
            storing_input += (self._elapsed[starts + steps] - self._elapsed[starts])[..., None]
            later_layers = table[span - 1, starts[:, None] + 1, taken + input_units + attention[starts]]
            storing_both = self._rerun_storing_attention[starts] + later_layers
            table[span, starts, :units] = np.minimum(storing_input.min(0), storing_both)
        self._table = table
        self.seconds = table[:, :, :units]

    def note_stores(self, start: int, last: int, taken: int) -> None:
        """Notes the fastest way through layers `start` to `last` in `input_from` and `attention_from`."""
        while start < last:
            step = self._best_step(start, last - start, taken)
            if step == 0:
                self.attention_from[start] = last
                taken += self._layers[start].attention_units
                start += 1
            else:
                self.note_stores(start, start + step - 1, taken)
                start += step
            self.input_from[start] = last
            taken += self._input_units

    def _best_step(self, start: int, span: int, taken: int) -> int:
        """Returns how far the next stored input is, or 0 if it is the next layer's and attention's output is stored."""
        table = self._table
        steps = np.arange(1, span + 1)
        with_input = taken + self._input_units
        storing_input = table[span - steps, start + steps, with_input] + table[:span, start, taken]
        storing_input += self._elapsed[start + steps] - self._elapsed[start]
        with_both = with_input + self._layers[start].attention_units
        storing_both = self._rerun_storing_attention[start, taken] + table[span - 1, start + 1, with_both]
        return int(np.argmin([storing_both, *storing_input]))
