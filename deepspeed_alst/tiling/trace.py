"""Learns from a few tokens which exchange points a layer has, and which of its GEMMs a rerun can skip.

A tile runs its layer more than once, and not every run needs every result. A linear module is skipped only if no
operator carries its result to what the run is for. It then returns NaN, so that a use which the trace has missed shows
in the loss.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.devices import seeded
from deepspeed_alst.tiling.dataflow import Dataflow
from deepspeed_alst.tiling.points import Exchange
from deepspeed_alst.tiling.products import plain_linears
from deepspeed_alst.trees import at, tensors_in, token_dim, with_tensors
from deepspeed_alst.upstream.patching import patch_attribute

_TRACED_TOKENS = 3  # Some code takes another path for a single token.


@dataclass(frozen=True)
class LayerTrace:
    """Holds what one run of a layer on a few tokens has shown.

    Attributes:
        sites: The caller of each exchange point, in the order of the calls.
        linears: The linear modules that ran outside the points. There are none if the layer branches on its values.
        feeding: For each point and then for the layer's end, the linears whose results reach it, not through a point.
        saved_for_end: The linears whose results are needed to backpropagate from the end down to the points.
        saved_for_any: The linears whose results are needed to backpropagate from the end or from any point.
        left_elsewhere: The linears whose results outlast the layer and its graph, or reach code outside torch.
    """

    sites: Sequence[Any] = ()
    linears: Sequence[nn.Linear] = ()
    feeding: Sequence[Set[Hashable]] = (frozenset(),)
    saved_for_end: Set[Hashable] = frozenset()
    saved_for_any: Set[Hashable] = frozenset()
    left_elsewhere: Set[Hashable] = frozenset()

    def unused(self, values_at: Iterable[int] = (), graph_to: Iterable[int] = ()) -> list[nn.Linear]:
        """Returns the linears that a run can skip.

        The run must give true inputs to the points `values_at`, and will be backpropagated from the points `graph_to`.
        The number after the last point stands for the layer's end.
        """
        end = len(self.sites)
        needed = set(self.left_elsewhere)
        for number in graph_to:
            needed |= self.saved_for_end if number == end else self.saved_for_any & self.feeding[number]
        for number in values_at:
            needed |= self.feeding[number]
        return [linear for linear in self.linears if linear not in needed]


def traced_tokens(length: int) -> int:
    """Returns the number of tokens in a trace, for a shard of `length`."""
    return min(length, _TRACED_TOKENS)


def few_tokens(arguments: Any, length: int) -> Any:
    """Returns a copy of nested `arguments`, with only the first few of their `length` tokens and no earlier graph."""
    copies = []
    for tensor in tensors_in(arguments):
        leaf = tensor.detach()[at(token_dim(tensor, length), slice(traced_tokens(length)))]
        copies.append(leaf.requires_grad_(tensor.requires_grad).clone())
    return with_tensors(arguments, copies)


def trace_layer(
    layer: nn.Module, run: Callable[[Exchange], Any], stand_in: Exchange, device: torch.device
) -> LayerTrace:
    """Traces `run(exchange)`, which runs the layer on a few tokens and calls `exchange` at each point.

    `stand_in(site, call)` gives something that is shaped like a point's result. Its values are not used.
    """
    tracer = _Tracer(stand_in)
    dataflow = tracer.dataflow
    with ExitStack() as stack:
        for linear in plain_linears(layer):
            stack.enter_context(patch_attribute(linear, "forward", partial(tracer.run_linear, linear)))
        stack.enter_context(seeded(device, 0))
        # Backward needs just what the graph keeps alive, provided that no outer hook stores it elsewhere.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        with dataflow.following():
            results = tensors_in(run(tracer.exchange))
        feeding = [*tracer.feeding, dataflow.marks_of(results)]
        graph_of_end = [result.grad_fn for result in results]
    del results
    # A mark stays in use while its memory is alive, so dropping one graph shows what the other one holds.
    saved_for_any = dataflow.marks_in_use()
    tracer.graphs_of_points.clear()
    saved_for_end = dataflow.marks_in_use()
    del graph_of_end
    linears = [] if dataflow.read_by_host else list(tracer.linears)
    return LayerTrace(tracer.sites, linears, feeding, saved_for_end, saved_for_any, dataflow.marks_in_use())


class _Tracer:
    """Marks the result of each linear module, and notes which marks reach each point."""

    def __init__(self, stand_in: Exchange) -> None:
        self.dataflow = Dataflow()
        self.linears: dict[nn.Linear, None] = {}  # This is an ordered set.
        self.sites: list[Any] = []
        self.feeding: list[set[Hashable]] = []
        self.graphs_of_points: list[Any] = []
        self._stand_in = stand_in
        self._is_inside_point = False

    def run_linear(self, linear: nn.Linear, *args: Any, **kwargs: Any) -> Tensor:
        result = nn.Linear.forward(linear, *args, **kwargs)
        if not self._is_inside_point:
            self.dataflow.mark(result, linear)
            self.linears[linear] = None
        return result

    def exchange(self, site: Any, call: Any) -> Any:
        inputs = tensors_in(call)
        self.sites.append(site)
        self.feeding.append(self.dataflow.marks_of(inputs))
        self.graphs_of_points += [tensor.grad_fn for tensor in inputs]
        # A point's own code never runs in the layer's tiles, so it may branch on values.
        with (
            patch_attribute(self, "_is_inside_point", True),
            patch_attribute(self.dataflow, "read_by_host", self.dataflow.read_by_host),
        ):
            result = self._stand_in(site, call)
        # New tensors carry no marks and no graph, just as the outputs that a tile is handed.
        outputs = [
            torch.ones(output.shape, dtype=output.dtype, device=output.device, requires_grad=torch.is_grad_enabled())
            for output in tensors_in(result)
        ]
        return with_tensors(result, [output.clone() for output in outputs])
