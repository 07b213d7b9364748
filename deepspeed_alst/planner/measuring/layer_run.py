"""Measures one decoder layer. Its attention and its mixers are taken out, and described on their own."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.attention.blocks import row_height
from deepspeed_alst.attention.call import Attend, AttentionCall
from deepspeed_alst.kernels.base import Capability, Problem, empty_token_major
from deepspeed_alst.kernels.table import KernelChoice
from deepspeed_alst.models.intercept.attention import AttentionRoute, intercept_attention
from deepspeed_alst.models.intercept.mixers import intercept_recurrences, sharded_mixers
from deepspeed_alst.models.intercept.norms import FusedNorms
from deepspeed_alst.models.intercept.recorded import unrecorded
from deepspeed_alst.models.sparse.attention import SparseModule
from deepspeed_alst.models.structure.parts import Parts, indexers_of, mlps_of, sparse_attention_of
from deepspeed_alst.planner.measuring.meta_ledger import MetaLedger, ResultCache
from deepspeed_alst.planner.measuring.profile import (
    AttentionShape,
    IndexerShape,
    LayerProfile,
    Line,
    MixerProfile,
    SkippedProducts,
    SparseShape,
)
from deepspeed_alst.planner.measuring.sparse_run import SparseRun
from deepspeed_alst.planner.measuring.tile_run import TileRun
from deepspeed_alst.recurrence.base import Recurrence
from deepspeed_alst.tiling.functions import widest
from deepspeed_alst.tiling.points import Exchange
from deepspeed_alst.tiling.trace import trace_layer
from deepspeed_alst.trees import tensors_in, token_dim, with_tensors
from deepspeed_alst.upstream.patching import patch_attribute


@dataclass(frozen=True)
class MeasureContext:
    """A `MeasureContext` holds what all measurements of one model share."""

    parts: Parts
    capability: Capability  # of the GPU that the job runs on, or None for a CPU
    kernels: KernelChoice
    gathers_mixers: bool
    fused_scans: bool  # If it is true, a scan runs its Triton package's code, where that is installed.
    cache: ResultCache = field(default_factory=dict)


class LayerRun:
    """A `LayerRun` measures one layer on `tokens` tokens. Two runs give a `LayerProfile`.

    `call(args, kwargs)` runs the layer, and `result` is what that returned. `indexer` describes the model's latest
    indexer, which at first is that of an earlier layer.
    """

    def __init__(
        self,
        context: MeasureContext,
        layer: nn.Module,
        tokens: int,
        call: Callable[..., Any],
        args: Any,
        kwargs: Any,
        indexer: IndexerShape | None,
    ) -> None:
        self._context = context
        self._layer = layer
        self._tokens = tokens
        self._call = functools.partial(call, args, kwargs)
        self._hidden = tensors_in((args, kwargs))[0]
        self._is_sharded = sharded_mixers([layer], context.gathers_mixers)
        self._fused_norms = FusedNorms(_FusedRmsNorm.apply).forwards_in(layer) if context.capability else {}
        self._exchange_points: list[AttentionShape | SparseRun | _MixerRun] = []
        self._mixer_results: dict[nn.Module, Any] = {}
        self._saved_by_mlp = 0

        sparse_modules = [SparseModule(module, context.parts.configs) for module in sparse_attention_of(layer)]
        measured_apart = {weight for mixer in self._is_sharded for weight in mixer.parameters()}
        measured_apart |= {weight for sparse in sparse_modules for weight in sparse.compressor_weights}
        measured_apart |= {weight for indexer in indexers_of(layer) for weight in indexer.parameters()}
        self._tile = TileRun([weight for weight in layer.parameters() if weight not in measured_apart], context.cache)
        self._sparse_runs = [SparseRun(sparse, self._tile, tokens, context.cache, indexer) for sparse in sparse_modules]

        def run(args: Any, kwargs: Any) -> Any:
            with self._intercepted(self._describe_attention, self._measure_mixer):
                return call(args, kwargs)

        with ExitStack() as stack:
            for mlp in mlps_of(layer):
                stack.enter_context(patch_attribute(mlp, "forward", functools.partial(self._measure_mlp, mlp.forward)))
            for sparse, route in zip(sparse_modules, self._sparse_runs, strict=True):
                stack.enter_context(sparse.intercept(route))
            self.result = self._tile.run(run, args, kwargs)
        self._exchange_points += self._sparse_runs
        self.indexer = self._sparse_runs[-1].indexer if self._sparse_runs else indexer

    def profile_with(self, long: "LayerRun") -> LayerProfile:
        """Joins this run, at the short length, with the one at the long length."""
        exchange_points: list[AttentionShape | SparseShape | MixerProfile] = []
        runs_in_tiles = all(self._is_sharded.values())
        for point, long_point in zip(self._exchange_points, long._exchange_points, strict=True):
            if isinstance(point, _MixerRun):
                assert isinstance(long_point, _MixerRun)
                exchange_points.append(point.profile_with(long_point))
                runs_in_tiles = runs_in_tiles and point.has_per_token_arguments
            elif isinstance(point, SparseRun):
                assert isinstance(long_point, SparseRun)
                exchange_points.append(point.profile_with(long_point))
            else:
                exchange_points.append(point)
        return LayerProfile(
            tile=self._tile.profile_with(long._tile),
            hidden_bytes=Line.through(self._hidden.nbytes, long._hidden.nbytes).per_token,
            widest_bytes=widest(self._layer) * self._hidden.itemsize,
            saved_by_mlp=Line.through(self._saved_by_mlp, long._saved_by_mlp),
            exchange_points=exchange_points,
            skipped=self._skipped_products(),
            runs_in_tiles=runs_in_tiles,
            trains=tensors_in(self.result)[0].requires_grad,
        )

    @contextmanager
    def _intercepted(self, attend: Attend, mix: Callable[..., Any]) -> Iterator[None]:
        """Inside the block, attention goes to `attend`, and a mixer's call to `mix(mixer, forward, *args)`."""
        with ExitStack() as stack:
            stack.enter_context(intercept_attention(self._context.parts.configs, AttentionRoute(attend)))
            for mixer in self._is_sharded:
                stack.enter_context(patch_attribute(mixer, "forward", functools.partial(mix, mixer, mixer.forward)))
            for norm, fused_forward in self._fused_norms.items():
                stack.enter_context(patch_attribute(norm, "forward", fused_forward))
            yield

    def _measure_mlp(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        live_before = self._tile.ledger.live
        result = forward(*args, **kwargs)
        self._saved_by_mlp += self._tile.ledger.live - live_before - tensors_in(result)[0].nbytes
        return result

    def _describe_attention(self, call: AttentionCall) -> Tensor:
        """Notes the call's shape, and returns a stand-in for its `[heads, tokens, value_dim]` output."""
        q, k, v = call.q, call.k, call.v
        heads, tokens, key_dim = q.shape
        value_dim = v.shape[2]
        has_softcap, has_dropout = bool(call.softmax.softcap), bool(call.softmax.dropout)
        problem = Problem(self._context.capability, q.dtype, key_dim, value_dim, has_softcap, has_dropout)
        kernels = self._context.kernels(problem, 1, q.device)
        shape = AttentionShape(
            heads=heads,
            kv_heads=len(k),
            problem=problem,
            mask=call.mask,
            general_kernel=kernels.general.name,
            long_kernel=kernels.long.name if kernels.long else None,
            block_height=row_height(kernels.limit, call.mask.window, kernels.general.varlen),
        )
        self._exchange_points.append(shape)
        return self._tile.exchange((q, k, v), empty_token_major(v, heads, tokens, value_dim), saves=True)

    def _measure_mixer(self, mixer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        mixer_run = _MixerRun(self._context, mixer, self._is_sharded[mixer], self._tokens, forward, args, kwargs)
        self._exchange_points.append(mixer_run)
        self._mixer_results[mixer] = mixer_run.result
        return self._stand_in_for_mixer(mixer, forward, *args, **kwargs)

    def _stand_in_for_mixer(self, mixer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Returns what is shaped like the result of a mixer that has been measured, without running the mixer."""
        result = self._mixer_results[mixer]
        output, *other_outputs = tensors_in(result)
        hidden = tensors_in((args, kwargs))[0]
        if not hidden.requires_grad:  # The output may still need a gradient, for the mixer's own weights.
            hidden = hidden.detach().requires_grad_(output.requires_grad)
        stand_in = self._tile.exchange([hidden], torch.empty_like(output), saves=False)
        return with_tensors(result, [stand_in, *(other.detach() for other in other_outputs)])

    def _skipped_products(self) -> SkippedProducts:
        """Traces the layer as a real pass does, to find the GEMMs that its reruns skip."""
        if self._sparse_runs:  # The time of such a layer counts every GEMM, and so is an upper bound.
            return SkippedProducts()

        def run(exchange: Exchange) -> Any:
            with self._intercepted(functools.partial(exchange, "attention"), self._stand_in_for_mixer):
                return self._call()

        with MetaLedger(self._context.cache), unrecorded():
            trace = trace_layer(self._layer, run, lambda site, call: call.ones_like_output(), torch.device("meta"))
        if not trace.sites:
            return SkippedProducts(ends_layer=_flops_per_token(trace.unused(graph_to=[0])))
        if len(trace.sites) > 1:  # The upper bounds for such layers count every GEMM.
            return SkippedProducts()
        attention, end = 0, 1
        projections = trace.feeding[attention]
        return SkippedProducts(
            feeds_attention=_flops_per_token(trace.unused(values_at=[end])),
            ends_projection=_flops_per_token(projections & {*trace.unused(graph_to=[attention])}),
            ends_layer=_flops_per_token({*trace.unused(graph_to=[end])} - projections),
        )


class _MixerRun:
    """A `_MixerRun` measures one call of a mixer at one length, with the scans that the mixer calls."""

    def __init__(
        self,
        context: MeasureContext,
        mixer: nn.Module,
        is_sharded: bool,
        tokens: int,
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
    ) -> None:
        self._tile = TileRun(list(mixer.parameters()), context.cache)
        self._is_sharded = is_sharded
        self._state_bytes = 0
        # The arguments themselves are not held, as the layer's ledger would go on counting them.
        arguments = tensors_in((args, kwargs))
        self._argument_bytes = sum(tensor.nbytes for tensor in arguments)
        self.has_per_token_arguments = all(token_dim(tensor, tokens) is not None for tensor in arguments)
        with ExitStack() as stack:
            if is_sharded:
                stack.enter_context(intercept_recurrences(mixer, self._advance, fused_on_meta=context.fused_scans))
            self.result = self._tile.run(lambda args, kwargs: forward(*args, **kwargs), args, kwargs)

    def profile_with(self, long: "_MixerRun") -> MixerProfile:
        return MixerProfile(
            tile=self._tile.profile_with(long._tile),
            is_sharded=self._is_sharded,
            state_bytes=self._state_bytes,
            argument_bytes=Line.through(self._argument_bytes, long._argument_bytes).per_token,
        )

    def _advance(self, recurrence: Recurrence) -> Tensor:
        """Runs a convolution or a scan over one document, and notes the size of its state."""
        self._tile.note_exchange()
        output, state = recurrence.as_one_document()
        self._state_bytes += state.nbytes
        return output


class _FusedRmsNorm(torch.autograd.Function):
    """Reads and writes what `F.rms_norm` does on CUDA. On `meta`, that function is made of many operators."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, shape: tuple[int], weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return inputs * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        inputs_grad = grad * inputs
        weight_grad = grad.sum_to_size(weight.shape) if weight.requires_grad else None
        return inputs_grad, None, weight_grad, None


def _flops_per_token(linears: Iterable[Any]) -> float:
    return sum(2 * linear.weight.numel() for linear in linears)
