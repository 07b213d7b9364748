"""Which inputs to store, and when, so that backward is fastest within a given memory.

This is the dynamic program of optimal checkpointing (Beaumont et al., arXiv 1911.13214), with attention's output as one
more thing that a rerun may store.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deepspeed_alst.activations.plan import FORWARD, NEVER, Keep


@dataclass(frozen=True)
class Link:
    """A layer of the chain. Memory is in whole units, and `free` is what the earlier layers' stores may take."""

    rerun: float  # seconds
    attend: float  # more seconds of its backward, if attention's output is not stored
    attention: int  # the size of that output, or 0 if forward keeps it
    free: int
    free_with_attention: int


def schedule(links: Sequence[Link], size: int, spilled: int, free_at_end: int) -> list[Keep] | None:
    """None if nothing fits. An input takes `size`, but for the first `spilled` that forward stores.

    `attention_from` is set only for outputs that a rerun stores. Both fields count from the chain's start.
    """
    if min(link.free if link.attention == 0 else max(link.free, link.free_with_attention) for link in links) < 0:
        return None
    count, chain = len(links), _Chain(links, size)
    # Forward's own stores cost no rerun. `best[i, n]` is the time from layer i on, if its input is the n-th of them.
    used = np.maximum(np.arange(count + 1) - spilled, 0) * size
    columns, beyond = np.minimum(used, chain.units - 1), np.where(used < chain.units, 0, np.inf)
    best, following = np.full((count, count + 2), np.inf), np.zeros((count, count + 1), int)
    for first in reversed(range(count)):
        options = chain.seconds[: count - first, first][:, columns] + beyond
        options[:-1] += best[first + 1 :, 1:]
        options[-1, used > free_at_end] = np.inf
        best[first, :-1], following[first] = options.min(0), first + 1 + options.argmin(0)
    if best[0, 1] == np.inf:
        return None
    first, stored = 0, 1
    while first < count:
        stop = int(following[first, stored])
        chain.input_from[first] = FORWARD
        chain.unfold(first, stop - 1, int(used[stored]))
        first, stored = stop, stored + 1
    return [Keep(False, *each) for each in zip(chain.input_from, chain.attention_from, strict=True)]


class _Chain:
    """`seconds[n, i, m]` is the least time for the backward of layers i to i + n, from layer i's input alone.

    `m` is the memory that is taken already, with that input.
    """

    def __init__(self, links: Sequence[Link], size: int) -> None:
        self._links, self._size, count = links, size, len(links)
        self.input_from, self.attention_from = [NEVER] * count, [NEVER] * count
        rerun, attend, attention, free, free_with_attention = (
            np.array(column)[:, None] for column in zip(*(vars(link).values() for link in links), strict=True)
        )
        most = count * size + int(attention.sum())
        self.units = units = min(int(max(free.max(), free_with_attention.max())) + size, most) + 1
        taken, elapsed = np.arange(units), np.cumsum([0, *rerun[:, 0]], dtype=np.float32)
        others = np.maximum(taken - size, 0)
        table = np.full((count, count, units + size + int(attention.max())), np.inf, np.float32)
        table[0, :, :units] = np.where(others <= free, attend, np.inf)
        with_attention = np.where((others <= free_with_attention) & (attention > 0), rerun, np.inf)
        for span in range(1, count):
            firsts, steps = np.arange(count - span), np.arange(1, span + 1)[:, None]
            options = table[span - steps, firsts + steps, size : size + units]
            options += table[:span, : count - span, :units]
            options += (elapsed[firsts + steps] - elapsed[firsts])[..., None]
            both = with_attention[firsts] + table[span - 1, firsts[:, None] + 1, taken + size + attention[firsts]]
            table[span, firsts, :units] = np.minimum(options.min(0), both)
        self._table, self._elapsed, self._with_attention = table, elapsed, with_attention
        self.seconds = table[:, :, :units]

    def unfold(self, first: int, last: int, taken: int) -> None:
        """Note the stores of the best way from `first` to `last`."""
        while first < last:
            step = self._best_step(first, last - first, taken)
            if step:
                self.unfold(first, first + step - 1, taken)
            else:
                self.attention_from[first] = last
                taken += self._links[first].attention
            first, taken = first + max(step, 1), taken + self._size
            self.input_from[first] = last

    def _best_step(self, first: int, span: int, taken: int) -> int:
        """Returns how far the next stored input is, or 0 if it is the next layer's and attention's output goes too."""
        table, steps, later = self._table, np.arange(1, span + 1), taken + self._size
        options = table[span - steps, first + steps, later] + table[:span, first, taken]
        options += self._elapsed[first + steps] - self._elapsed[first]
        both = self._with_attention[first, taken] + table[span - 1, first + 1, later + self._links[first].attention]
        return int(np.argmin([both, *options]))
