"""Implements a mixer as an exchange point.

It runs in tiles where we know its kernels, and otherwise on the gathered sequence.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.attention.call import AttentionCall
from deepspeed_alst.attention.sequence import ShardedSequence
from deepspeed_alst.attention.sharded import attend_shard
from deepspeed_alst.batch.segments import Segments
from deepspeed_alst.decoding.rows import Rows
from deepspeed_alst.decoding.states import RecurrentStates
from deepspeed_alst.devices import autocast, autocast_dtype
from deepspeed_alst.models.intercept.attention import AttentionRoute, intercept_attention
from deepspeed_alst.models.intercept.mixers import has_known_kernels, intercept_recurrences
from deepspeed_alst.models.intercept.recorded import unrecorded
from deepspeed_alst.models.points.base import (
    CannotShardGeneration,
    Example,
    PassContext,
    PointFactory,
    PointOptions,
    Site,
)
from deepspeed_alst.models.structure.parts import Parts, mixers_of
from deepspeed_alst.parallel.groups import Topology
from deepspeed_alst.recurrence.base import Advance, Recurrence
from deepspeed_alst.recurrence.gathered import run_gathered
from deepspeed_alst.recurrence.mixer import TiledMixer
from deepspeed_alst.recurrence.spans import Spans
from deepspeed_alst.recurrence.trace import MixerTrace, trace_mixer
from deepspeed_alst.recurrence.tuning import tune_kernels
from deepspeed_alst.tiling.gradients import GradientSums
from deepspeed_alst.tiling.points import ExchangePoint
from deepspeed_alst.tiling.rerun import RngState
from deepspeed_alst.tiling.tiles import JoinedResults
from deepspeed_alst.tiling.trace import few_tokens
from deepspeed_alst.trees import at, tensors_in, token_dim, with_tensors
from deepspeed_alst.upstream.patching import Calls, patch_attribute
from deepspeed_alst.upstream.triton import skip_triton_launches
from deepspeed_alst.zero.hooks import patch_forward, without_zero_hooks


def sites_in(layer: nn.Module, parts: Parts) -> list[Site]:
    return [MixerSite(mixer, parts) for mixer in mixers_of(layer)]


class MixerSite(Site):
    """A `MixerSite` is one mixer of a layer. A call is the pair of its forward's arguments and keyword arguments."""

    def __init__(self, mixer: nn.Module, parts: Parts) -> None:
        super().__init__(mixer)
        self._forward = mixer.forward
        self._configs = parts.configs
        self._has_known_kernels = has_known_kernels(mixer)

    @contextmanager
    def intercept(self, handle: Callable[[Any], Any], context: PassContext, extra_inputs: None) -> Iterator[None]:
        with Calls(f"The forward of {type(self.module).__name__}") as calls:
            forward = calls.counted(lambda *args, **kwargs: handle((args, kwargs)))
            with patch_forward(self.module, forward):
                yield

    def made_token_wise(self, looks_inside: bool) -> AbstractContextManager[Any]:
        if looks_inside and self._has_known_kernels:
            return patch_attribute(self.module, "forward", self._with_token_wise_recurrences)
        return patch_attribute(self.module, "forward", _PassThrough(self._forward))

    def runs_in_tiles(self, context: PassContext) -> bool:
        return self._has_known_kernels and not context.state.gathers_mixers

    def accepts(self, example: Example) -> bool:
        if len(tensors_in(example.result)) != 1:
            return False
        return all(token_dim(tensor, example.tokens) is not None for tensor in tensors_in(example.call))

    def on_few_tokens(self, call: Any, context: PassContext) -> Any:
        return self._on_tile(_tuned_first(lambda recurrence: recurrence.as_one_document()[0], context), *call)

    def point_factory(self, example: Example, context: PassContext, options: PointOptions) -> PointFactory:
        assert options.rng is not None
        trace, rng = self._trace(example.call, example.tokens, context), options.rng.fork(options.ordinal)
        return lambda: MixerPoint(self._tiled(trace, context, options.tile_size, rng=rng), example)

    def on_whole_shard(self, call: Any, context: PassContext, options: PointOptions, keeps_graph: bool) -> Any:
        if self.runs_in_tiles(context):
            trace = self._trace(call, context.layout.shard_length, context)
            return self._tiled(trace, context, options.tile_size, keeps_graphs=keeps_graph)(*call)

        def attend(attention_call: AttentionCall) -> Tensor:  # The mixer may attend too, and has one whole document.
            document = Segments.of_documents([0, attention_call.q.shape[1]])
            return attend_shard(ShardedSequence(Topology(), document, context.state.kernels), attention_call)

        with without_zero_hooks([self.module]), intercept_attention(self._configs, AttentionRoute(attend)):
            return run_gathered(self._forward, context.layout, *call)

    def new_cache(self, context: PassContext, rows: Rows) -> "_MixerCache":
        if not self.runs_in_tiles(context):
            raise CannotShardGeneration(
                f"{type(self.module).__name__} runs on the gathered sequence", "Use model.generate."
            )
        return _MixerCache(self.module, self._on_tile, rows)

    def _tiled(
        self,
        trace: MixerTrace,
        context: PassContext,
        tile_size: int,
        keeps_graphs: bool = False,
        rng: RngState | None = None,
    ) -> TiledMixer:
        layout = context.layout
        stops = [] if context.rows is None else (context.rows.last_places + 1).tolist()
        spans = context.shared(Spans, lambda: Spans(layout.topology, layout.segments, layout.ring_spans, stops))
        return TiledMixer(
            self._on_tile,
            self.module,
            trace,
            spans,
            tile_size=tile_size,
            keeps_products=context.plan.tiling.keeps_products,
            keeps_graphs=keeps_graphs,
            rng=rng,
            keep_last_states=context.caches[self].keep if context.caches else None,
        )

    def _on_tile(self, advance: Advance, args: Any, kwargs: Any) -> Any:
        with intercept_recurrences(self.module, advance), unrecorded():
            return self._forward(*args, **kwargs)

    def _trace(self, call: Any, length: int, context: PassContext) -> MixerTrace:
        """Returns the mixer's trace for calls like this one, which has `length` tokens."""
        tensors = tensors_in(call)
        device = tensors[0].device

        def run(advance: Advance) -> Any:
            return self._on_tile(_tuned_first(advance, context), *few_tokens(call, length))

        def trace() -> MixerTrace:
            with without_zero_hooks([self.module]):
                return trace_mixer(self.module, run, device)

        forms = [(tensor.requires_grad, tensor.dtype) for tensor in tensors]
        return context.findings.get((self.module, autocast_dtype(device), *forms), trace)

    def _with_token_wise_recurrences(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the mixer's own code, with a token-wise function in place of each convolution and scan."""
        name = type(self.module).__name__
        has_recurrence = False

        def advance(recurrence: Recurrence) -> Tensor:
            nonlocal has_recurrence
            has_recurrence = True
            # The scale depends on every input, so that a fault before any of them shows in the output.
            values = recurrence.tokens[recurrence.values]
            means = [tensor.tanh().reshape(*tensor.shape[:2], -1).mean(2) for tensor in recurrence.tokens]
            scale = torch.as_tensor(sum(means)).cos().to(values.dtype)
            return values * scale.view(1, -1, *[1] * (values.ndim - 2))

        def refuse_attention(call: AttentionCall) -> Tensor:
            raise ValueError(f"{name} calls attention too")

        with (
            intercept_recurrences(self.module, advance),
            intercept_attention(self._configs, AttentionRoute(refuse_attention)),
        ):
            result = self._forward(*args, **kwargs)
        if not has_recurrence:
            raise ValueError(f"{name} calls none of transformers' convolutions and scans")
        return result


class _MixerCache(RecurrentStates):
    """Holds a mixer's states. `run(advance, args, kwargs)` is its forward, with `advance` for its recurrences."""

    def __init__(self, mixer: nn.Module, run: Callable[..., Any], rows: Rows) -> None:
        super().__init__(rows)
        self._mixer = mixer
        self._run = run

    def intercept(self) -> AbstractContextManager[None]:
        return patch_forward(self._mixer, self._forward)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        with without_zero_hooks([self._mixer]):
            return self._run(self.advance, args, kwargs)


class MixerPoint(ExchangePoint):
    """Joins the layer's tiles into the mixer's input for the shard. The mixer then runs in tiles of its own.

    It keeps its output, and the states from which each of its tiles can be recomputed.
    """

    def __init__(self, mixer: TiledMixer, example: Example) -> None:
        self._mixer = mixer
        self._example = example
        self._output_dim = token_dim(tensors_in(example.result)[0], example.tokens)
        self._inputs = JoinedResults(mixer.length, token_dim)
        self._output_grad = JoinedResults(mixer.length, token_dim)
        self._states: list[Tensor] = []

    def put(self, tile: slice, call: Any) -> None:
        self._inputs.add(tile, call)

    def forward(
        self, order: Sequence[slice], keep: bool, backward_follows: bool
    ) -> tuple[Iterator[Tensor], list[Tensor]]:
        self._states = self._mixer.forward(self._take_inputs(differentiable=keep or backward_follows))
        (output,) = self._mixer.results.take()
        if keep:
            return self._tiles_of(output, order), [output, *self._states]
        return self._tiles_of(output, order), []

    def restore(self, kept: list[Tensor], order: Sequence[slice]) -> Iterator[Tensor]:
        output, *self._states = kept
        self._mixer.results.dims = [self._output_dim]
        return self._tiles_of(output, order)

    def as_result(self, output: Tensor) -> Any:
        return with_tensors(self._example.result, [output.clone()])  # Some layers write into their mixer's output.

    def put_gradient(self, tile: slice, call: Any, output: Tensor, grad: Tensor) -> None:
        self._output_grad.add(tile, grad)

    def backward(
        self, tiles: Sequence[slice], calls: Iterable[tuple[slice, Any]], sums: GradientSums
    ) -> Iterator[Sequence[Tensor | None]]:
        # The inputs are computed again only now, when the memory of the output is free for them.
        for tile, call in calls:
            self.put(tile, call)
            del call
        mixer, inputs = self._mixer, self._take_inputs(differentiable=True)
        grads = self._output_grad.take()
        mixer_sums = sums.nested(inputs, mixer.dims, mixer.has_one_tile)
        if len(tiles) > 1:  # A single tile's gradient is autograd's own tensor, which the residual's may share.
            mixer.reuse_gradient(grads[0], inputs[0], mixer_sums)
        mixer.backward(inputs, self._states, grads, mixer_sums)
        self._states = []
        return _by_tile(mixer_sums.take_inputs(), mixer.dims, tiles)

    def _take_inputs(self, differentiable: bool) -> list[Tensor]:
        inputs = self._inputs.take()
        needs_grad = [tensor.requires_grad for tensor in tensors_in(self._example.call)]
        self._mixer.bind(with_tensors(self._inputs.structure, inputs), needs_grad, differentiable)
        return inputs

    def _tiles_of(self, output: Tensor, order: Sequence[slice]) -> Iterator[Tensor]:
        return (output[at(self._output_dim, tile)] for tile in order)


def _by_tile(
    grads: Sequence[Tensor | None], dims: Sequence[int | None], tiles: Sequence[slice]
) -> Iterator[Sequence[Tensor | None]]:
    for tile in tiles:
        yield [None if grad is None else grad[at(dim, tile)] for grad, dim in zip(grads, dims, strict=True)]


def _tuned_first(advance: Advance, context: PassContext) -> Advance:
    """A trace is the first call of a model's scans, and must not be the call that Triton tunes them for."""

    def tune_and_advance(recurrence: Recurrence) -> Tensor:
        tune_kernels(recurrence, context.state.tuned_scans)
        return advance(recurrence)

    return tune_and_advance


class _PassThrough:
    """Stands in for the forward of a mixer that will see whole documents, and so need not be checked."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._first_result: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden = tensors_in((args, kwargs))[0]
        if self._first_result is None:
            # Only the form of the result matters, and a launch would tune the scans for these few tokens. CUDA's
            # kernels take no fp32.
            precision = autocast(hidden.device, torch.bfloat16 if hidden.is_cuda else None)
            with torch.no_grad(), precision, skip_triton_launches(lambda tensors: None):
                self._first_result = self._forward(*args, **kwargs)
        if isinstance(self._first_result, tuple):
            return hidden.tanh(), *[None] * (len(self._first_result) - 1)
        return hidden.tanh()
