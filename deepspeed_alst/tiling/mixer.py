"""A mixer in tiles, on all ranks at once. A mixer is a module that is token-wise but for its recurrences.

Tiles run in order and hand each recurrence's state on. Where a document spans ranks, each rank first sums up its own
tokens, and one exchange gives all of them their true first state. Backward does the same with the states' gradients.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepspeed_alst.devices import autocast, without_tf32
from deepspeed_alst.recurrence.base import Recurrence, Summary
from deepspeed_alst.recurrence.spans import Span, Spans, Tile
from deepspeed_alst.tiling.call import TiledCall
from deepspeed_alst.tiling.gradients import GradientSums
from deepspeed_alst.tiling.products import KeptProducts, skip_forward
from deepspeed_alst.tiling.tiles import Locate, Results
from deepspeed_alst.tiling.trace import MixerTrace
from deepspeed_alst.trees import tensors_in

_States = list[Tensor | None]  # one for each recurrence, or their gradients. None is zero.


class _Reached(Exception):
    pass


@dataclass
class _Carry:
    """Advances the recurrences of one run of a tile, and ends the run at the one numbered `stop`."""

    tile: Tile
    entries: Sequence[Tensor | None]
    exits: list[Tensor]
    stop: int | None = None

    def __call__(self, recurrence: Recurrence) -> Tensor:
        if len(self.exits) == self.stop:
            raise _Reached(recurrence)
        entry = self.entries[len(self.exits)] if self.tile.continues else None
        # No leaf goes to a kernel, as the hooks of torch's FLOP counter fail on one.
        out, state = recurrence.over_documents(self.tile.lengths, None if entry is None else entry[:])
        self.exits.append(state)
        return out


class _Graph(NamedTuple):
    leaves: list[Tensor]
    entries: list[Tensor]
    outputs: list[Tensor]  # the results, then the states after the tile


class TiledMixer(TiledCall):
    """Equals this rank's part of `function(advance, *args)` on each whole document alone. All ranks call it together.

    With `keeps_products`, a tile that runs twice in a pass runs the products before its first recurrence once. With
    `keeps_graphs`, backward reruns nothing.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        mixer: nn.Module,
        trace: MixerTrace,
        spans: Spans,
        tile: int,
        locate: Locate,
        keeps_products: bool,
        keeps_graphs: bool = False,
    ) -> None:
        self._trace, self._count, self._sequence = trace, len(trace.states), spans
        # A first convolution sees only the last tokens of the span before it, so only those run again for it.
        self._tail = trace.states[0].reach or 0
        self._spans = spans.mine(tile, self._tail)
        tiles = [tile.tokens for span in self._spans for tile in span.tiles]
        super().__init__(function, [mixer], tiles, spans.shard_length, locate)
        self.whole &= not spans.any_goes_on
        self.results = Results(self.length, locate, "cat", self.whole)
        self._places = {tokens.start: place for place, tokens in enumerate(tiles)}
        self._products, self._keeps_products, self._keeps_graphs = KeptProducts(mixer), keeps_products, keeps_graphs
        self._graphs: dict[int, _Graph] = {}

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Returns, for each recurrence, the states that enter the tiles, and then the spans' transitions."""
        device, entering = inputs[0].device, [[None] * self._count for _ in self._spans]
        transitions = []
        for at in range(self._count if self._sequence.any_goes_on else 0):
            summaries = [self._summary(inputs, *each, at) for each in zip(self._spans, entering, strict=True)]
            transitions.append(torch.stack([summary.transition for summary in summaries]))
            for states, state in zip(entering, self._sequence.entering(self._spans, summaries), strict=True):
                states[at] = state  # type: ignore[call-overload]
        count = len(self.tiles) * self.differentiable
        kept = [torch.zeros(count, *each.offset, dtype=each.dtype, device=device) for each in self._trace.states]
        for span, first in zip(self._spans, entering, strict=True):
            entries: Sequence[Tensor | None] = first
            for tile in span.tiles:
                for room, entry in zip(kept, entries, strict=True):
                    if self.differentiable and entry is not None:
                        room[self._place(tile)] = entry
                entries = self._forward_tile(inputs, tile, entries)
        return [*kept, *transitions]

    def backward(
        self, inputs: Sequence[Tensor], kept: list[Tensor], grads: Sequence[Tensor], sums: GradientSums
    ) -> None:
        self.stored.fetch_earlier(everything=True)
        states, transitions = kept[: self._count], kept[self._count :]
        leaving: list[_States] = [[None] * self._count for _ in self._spans]

        def exchange(at: int, offsets: Sequence[Tensor | None]) -> None:
            zero = self._trace.states[at].zero(inputs[0].device)
            summaries = [
                zero._replace(transition=transition).reversed(zero.offset if offset is None else offset)
                for transition, offset in zip(transitions[at], offsets, strict=True)
            ]
            arrived = self._sequence.entering(self._spans, summaries, backward=True)
            for span, mine, grad in zip(self._spans, leaving, arrived, strict=True):
                mine[at] = grad if span.goes_on else None

        pairs = list(zip(self._spans, leaving, strict=True))
        for at in reversed(range(bool(self._tail), len(transitions))):
            exchange(at, [self._own_gradient(inputs, states, grads, *pair, at) for pair in pairs])
        offsets = [self._backward_span(inputs, states, grads, sums, *pair)[0] for pair in pairs]
        if transitions and self._tail:
            exchange(0, offsets)
            for span, (grad, *_) in pairs:
                if grad is not None:
                    tile = span.tiles[-1]
                    leaves = self.leaves(inputs, tile.tokens, True)
                    _, state = self._up_to(0, _Carry(tile, [], []), leaves).over_documents(tile.lengths, None)
                    sums.add(tile.tokens, leaves, [state], [grad], fresh=False)

    def _summary(self, inputs: Sequence[Tensor], span: Span, entries: Sequence[Tensor | None], at: int) -> Summary:
        """Of the recurrence `at` over the span, given the true first states of those before it."""
        zero = self._trace.states[at].zero(inputs[0].device)
        if not span.goes_on:
            return zero
        restart = max((place for place, tile in enumerate(span.tiles) if tile.restarts), default=None)
        summary, state = None, None
        for tile in span.tiles[-1 if self._tail and not at else restart :]:
            carry = _Carry(tile, entries, [])
            recurrence = self._up_to(at, carry, self.leaves(inputs, tile.tokens, False), self._keeps_products)
            entries = carry.exits
            with autocast(inputs[0].device, None):
                if restart is not None:
                    _, state = recurrence.over_documents(tile.lengths, state if tile.continues else None)
                    continue
                later = recurrence.summary()
                with without_tf32():
                    summary = summary.then(later) if summary else later
        return summary or zero._replace(offset=state)  # type: ignore[arg-type]

    def _forward_tile(self, inputs: Sequence[Tensor], tile: Tile, entries: Sequence[Tensor | None]) -> list[Tensor]:
        with_graph = self._keeps_graphs and self.differentiable
        leaves = self.leaves(inputs, tile.tokens, with_graph)
        entries = [None if entry is None else entry.detach().requires_grad_(with_graph) for entry in entries]
        with torch.set_grad_enabled(with_graph):
            result = self._run(carry := _Carry(tile, entries, []), leaves)
        self.results.add(tile.tokens, result)
        if with_graph:
            self._graphs[self._place(tile)] = _Graph(leaves, tensors_in(entries), [*tensors_in(result), *carry.exits])
        return carry.exits

    def _own_gradient(
        self,
        inputs: Sequence[Tensor],
        states: Sequence[Tensor],
        grads: Sequence[Tensor],
        span: Span,
        exits: _States,
        at: int,
    ) -> Tensor | None:
        """Of the span's first state of the recurrence `at`, given the true `exits` of those after it."""
        restart = next((place for place, tile in enumerate(span.tiles) if tile.restarts), len(span.tiles))
        tiles = [tile for tile in span.tiles[: restart + 1] if tile.continues]
        exits = exits if restart == len(span.tiles) else [None] * self._count
        for tile in reversed(tiles):
            kept = self._graphs.get(self._place(tile))
            graph = kept or self._graph(inputs, states, tile, first_run=True)
            outputs, seeds = self._seeded(graph, tile, grads, exits)
            found = torch.autograd.grad(outputs, graph.entries[at:], seeds, bool(kept), allow_unused=True)
            exits = [*[None] * at, *found]
            del graph, outputs
        return exits[at] if tiles else None

    def _backward_span(
        self,
        inputs: Sequence[Tensor],
        states: Sequence[Tensor],
        grads: Sequence[Tensor],
        sums: GradientSums,
        span: Span,
        exits: _States,
    ) -> _States:
        """Returns the gradients of its first states."""
        for tile in reversed(span.tiles):
            graph = self._graphs.pop(self._place(tile), None) or self._graph(inputs, states, tile, first_run=False)
            entries = graph.entries if tile.continues else []
            found = sums.add(tile.tokens, graph.leaves, *self._seeded(graph, tile, grads, exits), True, also=entries)
            exits = [*found] or [None] * self._count
            del graph
        return exits

    def _graph(self, inputs: Sequence[Tensor], states: Sequence[Tensor], tile: Tile, first_run: bool) -> _Graph:
        leaves = self.leaves(inputs, tile.tokens, True)
        entries = [each[self._place(tile)].detach().requires_grad_() for each in states]
        with skip_forward(self._trace.ends, frozen=first_run):
            result = self._run(carry := _Carry(tile, entries, []), leaves, first_run and self._keeps_products)
        return _Graph(leaves, entries, [*tensors_in(result), *carry.exits])

    def _seeded(
        self, graph: _Graph, tile: Tile, grads: Sequence[Tensor], exits: _States
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs that have a gradient, and those."""
        pairs = zip(graph.outputs, [*self.results.gradients(tile.tokens, grads), *exits], strict=True)
        live = [(output, seed) for output, seed in pairs if seed is not None and output.requires_grad]
        return [output for output, _ in live], [seed for _, seed in live]

    def _up_to(self, at: int, carry: _Carry, leaves: Sequence[Tensor], keep: bool = False) -> Recurrence:
        carry.stop = at
        try:
            self._run(carry, leaves, keep)
        except _Reached as reached:
            return reached.args[0]
        raise self._irregular()

    def _run(self, carry: _Carry, leaves: Sequence[Tensor], keep: bool = False) -> Any:
        place, exchanges = self._place(carry.tile), self._sequence.any_goes_on
        with self._products.of(place, lambda: keep and not carry.exits) if exchanges else nullcontext():
            result = self.run(place, leaves, carry)
        if len(carry.exits) != self._count:
            raise self._irregular()
        return result

    def _place(self, tile: Tile) -> int:
        return self._places[tile.tokens.start]

    def _irregular(self) -> ValueError:
        return ValueError(
            f"{type(self.modules[0]).__name__} does not run the same recurrences for all tokens, so it cannot run in "
            "tiles."
        )
