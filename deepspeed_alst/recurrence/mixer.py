"""Runs a mixer in tiles, on all ranks at once. A mixer is a module that is token-wise but for its recurrences.

Tiles run in order, and each hands the state of every recurrence on to the next. Where a document spans ranks or a
tree branches, each span of tokens is first summarized, and one exchange for each recurrence gives all spans their true
first state. Backward does the same with the states' gradients.

The recurrences are numbered from 0 in the order of their calls.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepspeed_alst.devices import autocast, without_tf32
from deepspeed_alst.recurrence.base import Recurrence, Summary
from deepspeed_alst.recurrence.spans import ScanTile, Span, Spans
from deepspeed_alst.recurrence.trace import MixerTrace
from deepspeed_alst.tiling.call import TiledCall
from deepspeed_alst.tiling.gradients import GradientSums
from deepspeed_alst.tiling.products import KeptProducts, skip_forward
from deepspeed_alst.tiling.rerun import RngState
from deepspeed_alst.trees import tensors_in, token_dim

# This has a state, or a state's gradient, for each recurrence. None stands for zero.
_States = Sequence[Tensor | None]


class _Stopped(Exception):
    """Ends a tile's run at a recurrence, and carries that recurrence."""


class _Carry:
    """Advances the recurrences in one run of a tile, from `first_states`. It ends the run at the recurrence `stop`."""

    def __init__(self, tile: ScanTile, first_states: _States, stop: int | None = None) -> None:
        self.tile = tile
        self.last_states: list[Tensor] = []
        self._first_states = first_states
        self._stop = stop

    def __call__(self, recurrence: Recurrence) -> Tensor:
        number = len(self.last_states)
        if number == self._stop:
            raise _Stopped(recurrence)
        state = self._first_states[number] if self.tile.continues else None
        if state is not None:
            state = state[:]  # No leaf goes to a kernel, as the hooks of torch's FLOP counter fail on one.
        output, state = recurrence.over_documents(self.tile.lengths, state)
        self.last_states.append(state)
        return output


class _TileGraph(NamedTuple):
    """A `_TileGraph` is the autograd graph of one tile.

    Its `outputs` are the mixer's results, and then the states after the tile.
    """

    leaves: list[Tensor]
    first_states: list[Tensor]
    outputs: list[Tensor]


class _BackwardInputs(NamedTuple):
    """Holds what backward is given. `first_states` has a tensor for each recurrence, with a row for each tile."""

    inputs: Sequence[Tensor]
    first_states: Sequence[Tensor]
    result_grads: Sequence[Tensor]


class TiledMixer(TiledCall):
    """Equals this rank's part of `function(advance, *args)` on each whole document alone. All ranks call it together.

    With `keeps_products`, a tile that runs twice in a pass runs the GEMMs before its first recurrence only once. With
    `keeps_graphs`, backward reruns nothing. Forward gives `keep_last_states` the states after each of this rank's
    spans, by the span's last place, and states of zeros.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        mixer: nn.Module,
        trace: MixerTrace,
        spans: Spans,
        *,
        tile_size: int,
        keeps_products: bool,
        keeps_graphs: bool = False,
        rng: RngState | None = None,
        keep_last_states: Callable[[dict[int, Any], list[Tensor]], None] | None = None,
    ) -> None:
        self._keep_last_states = keep_last_states
        self._trace = trace
        self._recurrence_count = len(trace.states)
        self._all_spans = spans
        # A first convolution sees only the last tokens of the span before it, so only those run again for it.
        self._tail = trace.states[0].reach or 0
        self._spans = spans.own(tile_size, self._tail)
        tiles = [tile.tokens for span in self._spans for tile in span.tiles]
        super().__init__(function, [mixer], tiles, spans.shard_length, token_dim, rng=rng)
        self._index_by_start = {tokens.start: index for index, tokens in enumerate(tiles)}
        self._products = KeptProducts(mixer)
        self._keeps_products = keeps_products
        self._keeps_graphs = keeps_graphs
        self._graphs: dict[int, _TileGraph] = {}

    @property
    def has_one_tile(self) -> bool:
        # Where a document spans ranks, even a single tile is backpropagated more than once.
        return super().has_one_tile and not self._all_spans.any_goes_on

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Returns each recurrence's states before the tiles, and then the spans' transitions, if ranks exchange."""
        states_by_span, transitions = self._exchange_states(inputs)
        rows = len(self.tiles) if self.differentiable else 0
        kept = [
            torch.zeros(rows, *shape.offset, dtype=shape.dtype, device=inputs[0].device) for shape in self._trace.states
        ]
        last_states = {}
        for span, states in zip(self._spans, states_by_span, strict=True):
            for tile in span.tiles:
                for kept_states, state in zip(kept, states, strict=True):
                    if self.differentiable and state is not None:
                        kept_states[self._index(tile)] = state
                states = self._forward_tile(inputs, tile, states)
            if self._keep_last_states:
                last_states[span.last_place] = states
        if self._keep_last_states:
            self._keep_last_states(last_states, [shape.zero(inputs[0].device).offset for shape in self._trace.states])
        return [*kept, *transitions]

    def backward(
        self, inputs: Sequence[Tensor], kept: list[Tensor], grads: Sequence[Tensor], sums: GradientSums
    ) -> None:
        given = _BackwardInputs(inputs, kept[: self._recurrence_count], grads)
        transitions = kept[self._recurrence_count :]
        # For each span, these are the gradients of the states after it, which come from later spans.
        last_grads: list[list[Tensor | None]] = [[None] * self._recurrence_count for _ in self._spans]
        spans = list(zip(self._spans, last_grads, strict=True))
        # A first convolution's gradient touches only the tail of the span before, so it can wait for the main pass.
        first_exchanged = 1 if self._tail else 0
        for number in reversed(range(first_exchanged, len(transitions))):
            own_grads = [self._own_state_gradient(given, span, state_grads, number) for span, state_grads in spans]
            self._exchange_gradients(number, transitions[number], own_grads, last_grads)
        own_grads = [self._backward_span(given, span, state_grads, sums)[0] for span, state_grads in spans]
        if transitions and self._tail:
            self._exchange_gradients(0, transitions[0], own_grads, last_grads)
            for span, state_grads in spans:
                if state_grads[0] is not None:
                    self._backward_tail(inputs, span.tiles[-1], state_grads[0], sums)

    def _exchange_states(self, inputs: Sequence[Tensor]) -> tuple[Sequence[_States], list[Tensor]]:
        """Returns the true first states of each span, and for each recurrence the spans' transitions."""
        states_by_span: list[list[Tensor | None]] = [[None] * self._recurrence_count for _ in self._spans]
        transitions: list[Tensor] = []
        if not self._all_spans.any_goes_on:
            return states_by_span, transitions
        for number in range(self._recurrence_count):
            summaries = [
                self._summarize(inputs, span, states, number)
                for span, states in zip(self._spans, states_by_span, strict=True)
            ]
            transitions.append(torch.stack([summary.transition for summary in summaries]))
            first_states = self._all_spans.first_states(self._spans, summaries)
            for states, state in zip(states_by_span, first_states, strict=True):
                states[number] = state
        return states_by_span, transitions

    def _summarize(self, inputs: Sequence[Tensor], span: Span, states: _States, number: int) -> Summary:
        """Summarizes one recurrence over a span, given the true first `states` of the recurrences before it."""
        device = inputs[0].device
        zero = self._trace.states[number].zero(device)
        if not span.goes_on:
            return zero
        # If a document starts in the span, the state after it is known, and the tiles before that start do not matter.
        restarts = [index for index, tile in enumerate(span.tiles) if tile.restarts]
        if self._tail and number == 0:
            tiles = span.tiles[-1:]
        else:
            tiles = span.tiles[max(restarts, default=0) :]
        summary, last_state = None, None
        for tile in tiles:
            carry = _Carry(tile, states, stop=number)
            recurrence = self._run_to_stop(carry, self.leaves(inputs, tile.tokens, False), self._keeps_products)
            states = carry.last_states
            with autocast(device, None):
                if restarts:
                    _, last_state = recurrence.over_documents(tile.lengths, last_state if tile.continues else None)
                elif summary is None:
                    summary = recurrence.summary()
                else:
                    later = recurrence.summary()
                    with without_tf32():
                        summary = summary.then(later)
        if last_state is not None:
            return zero._replace(offset=last_state)
        assert summary is not None
        return summary

    def _forward_tile(self, inputs: Sequence[Tensor], tile: ScanTile, states: _States) -> list[Tensor]:
        """Adds the tile's result to `results`, and returns the states after it."""
        with_graph = self._keeps_graphs and self.differentiable
        leaves = self.leaves(inputs, tile.tokens, with_graph)
        states = [None if state is None else state.detach().requires_grad_(with_graph) for state in states]
        carry = _Carry(tile, states)
        with torch.set_grad_enabled(with_graph):
            result = self._run(carry, leaves)
        self.results.add(tile.tokens, result)
        if with_graph:
            outputs = [*tensors_in(result), *carry.last_states]
            self._graphs[self._index(tile)] = _TileGraph(leaves, tensors_in(states), outputs)
        return carry.last_states

    def _exchange_gradients(
        self, number: int, transitions: Tensor, own_grads: _States, last_grads: list[list[Tensor | None]]
    ) -> None:
        """Fills in one recurrence's `last_grads`, given the gradient that each span's own outputs give its state."""
        zero = self._trace.states[number].zero(transitions.device)
        summaries = [
            zero._replace(transition=transition).reversed(zero.offset if grad is None else grad)
            for transition, grad in zip(transitions, own_grads, strict=True)
        ]
        for state_grads, grad in zip(last_grads, self._all_spans.last_gradients(self._spans, summaries), strict=True):
            state_grads[number] = grad

    def _own_state_gradient(
        self, given: _BackwardInputs, span: Span, last_grads: _States, number: int
    ) -> Tensor | None:
        """Returns the gradient of one recurrence's first state, given the true `last_grads` of the later ones."""
        tiles = []  # The first state reaches only these.
        for tile in span.tiles:
            if tile.continues:
                tiles.append(tile)
            if tile.restarts:
                last_grads = [None] * self._recurrence_count
                break
        if not tiles:
            return None
        for tile in reversed(tiles):
            is_kept = self._index(tile) in self._graphs
            graph = self._graphs[self._index(tile)] if is_kept else self._rerun(given, tile, only_states=True)
            roots, seeds = self._roots_and_seeds(given, graph, tile, last_grads)
            grads = torch.autograd.grad(roots, graph.first_states[number:], seeds, is_kept, allow_unused=True)
            last_grads = [*[None] * number, *grads]
            del graph, roots  # The next tile must not run while this one's tensors are alive.
        return last_grads[number]

    def _backward_span(self, given: _BackwardInputs, span: Span, last_grads: _States, sums: GradientSums) -> _States:
        """Adds the span's gradients to `sums`, and returns the gradients of its first states."""
        for tile in reversed(span.tiles):
            graph = self._graphs.pop(self._index(tile), None) or self._rerun(given, tile, only_states=False)
            roots, seeds = self._roots_and_seeds(given, graph, tile, last_grads)
            if tile.continues:
                last_grads = sums.add(tile.tokens, graph.leaves, roots, seeds, fresh=True, also=graph.first_states)
            else:
                sums.add(tile.tokens, graph.leaves, roots, seeds, fresh=True)
                last_grads = [None] * self._recurrence_count
            del graph, roots, seeds
        return last_grads

    def _backward_tail(self, inputs: Sequence[Tensor], tile: ScanTile, state_grad: Tensor, sums: GradientSums) -> None:
        """Backpropagates the gradient of the first convolution's state into the tokens that make up that state."""
        leaves = self.leaves(inputs, tile.tokens, with_grad=True)
        convolution = self._run_to_stop(_Carry(tile, [], stop=0), leaves)
        _, state = convolution.over_documents(tile.lengths, None)
        sums.add(tile.tokens, leaves, [state], [state_grad], fresh=False)

    def _rerun(self, given: _BackwardInputs, tile: ScanTile, only_states: bool) -> _TileGraph:
        """Builds a tile's graph again. With `only_states`, it gives no weight a gradient, and another run follows."""
        leaves = self.leaves(given.inputs, tile.tokens, with_grad=True)
        states = [kept[self._index(tile)].detach().requires_grad_() for kept in given.first_states]
        carry = _Carry(tile, states)
        with skip_forward(self._trace.unused_in_backward, frozen=only_states):
            result = self._run(carry, leaves, keeps_products=only_states and self._keeps_products)
        return _TileGraph(leaves, states, [*tensors_in(result), *carry.last_states])

    def _roots_and_seeds(
        self, given: _BackwardInputs, graph: _TileGraph, tile: ScanTile, last_grads: _States
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns those outputs of a tile that have a gradient, and their gradients."""
        grads = [*self.results.gradients(tile.tokens, given.result_grads), *last_grads]
        roots, seeds = [], []
        for output, grad in zip(graph.outputs, grads, strict=True):
            if grad is not None and output.requires_grad:
                roots.append(output)
                seeds.append(grad)
        return roots, seeds

    def _run_to_stop(self, carry: _Carry, leaves: Sequence[Tensor], keeps_products: bool = False) -> Recurrence:
        try:
            self._run(carry, leaves, keeps_products)
        except _Stopped as stopped:
            return stopped.args[0]
        raise self._irregular()

    def _run(self, carry: _Carry, leaves: Sequence[Tensor], keeps_products: bool = False) -> Any:
        index = self._index(carry.tile)
        with ExitStack() as stack:
            if self._all_spans.any_goes_on:  # Otherwise no tile runs twice.
                stack.enter_context(self._products.during_run(index, lambda: keeps_products and not carry.last_states))
            result = self.run(index, leaves, carry)
        if len(carry.last_states) != self._recurrence_count:
            raise self._irregular()
        return result

    def _index(self, tile: ScanTile) -> int:
        return self._index_by_start[tile.tokens.start]

    def _irregular(self) -> ValueError:
        return ValueError(
            f"{type(self.modules[0]).__name__} does not run the same recurrences for all tokens, so it cannot run in "
            "tiles."
        )
