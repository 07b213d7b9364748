"""Measuring one decoder layer, with attention and its mixers taken out and described on their own."""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.attention.blocks import row_height
from deepspeed_alst.attention.sharded import Attend, AttentionCall
from deepspeed_alst.kernels.base import Capability, Problem, empty_token_major
from deepspeed_alst.kernels.table import KernelChoice
from deepspeed_alst.models.intercept.attention import AttentionRoute, intercept_attention
from deepspeed_alst.models.intercept.mixers import intercept_recurrences, sharded_mixers
from deepspeed_alst.models.intercept.norms import FusedNorms
from deepspeed_alst.models.intercept.recorded import unrecorded
from deepspeed_alst.models.structure.parts import Parts, mlps_of
from deepspeed_alst.planner.meta import MetaLedger
from deepspeed_alst.planner.profile import AttentionShape, LayerProfile, Line, MixerProfile, SkippedProducts
from deepspeed_alst.planner.sampling import Sample
from deepspeed_alst.recurrence.base import Recurrence
from deepspeed_alst.tiling.functions import widest
from deepspeed_alst.tiling.trace import trace_layer
from deepspeed_alst.trees import tensors_in, with_tensors
from deepspeed_alst.upstream.patching import patch_attribute


@dataclass(frozen=True)
class Setting:
    """What all measurements of one model share. `layouts` is the `MetaLedger`'s cache."""

    parts: Parts
    capability: Capability
    kernels: KernelChoice
    gathers_mixers: bool
    fused_scans: bool
    layouts: dict[Hashable, Any]


class LayerSample:
    """One layer at one length. `call(args, kwargs)` runs it, and `result` is what that returned."""

    def __init__(self, setting: Setting, layer: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._setting, self._layer, self._call, self._inputs = setting, layer, call, (args, kwargs)
        self._is_sharded = sharded_mixers([layer], setting.gathers_mixers)
        inside_mixers = {weight for mixer in self._is_sharded for weight in mixer.parameters()}
        self._tile = Sample([weight for weight in layer.parameters() if weight not in inside_mixers], setting.layouts)
        self._norms = FusedNorms(_FusedRmsNorm.apply).forwards_in(layer) if setting.capability else {}
        self._attention: list[AttentionShape] = []
        self._mixers: dict[nn.Module, _MixerSample] = {}
        self._saved_by_mlp, self._mixer_comes_late = 0, False
        with ExitStack() as stack:
            for mlp in mlps_of(layer):
                stack.enter_context(patch_attribute(mlp, "forward", functools.partial(self._run_mlp, mlp.forward)))
            self.result = self._tile.run(functools.partial(self._run, self._attend, self._mix), args, kwargs)

    def profile_with(self, long: "LayerSample") -> LayerProfile:
        """Joins this run, at the short length, with the one at the long length."""
        first, hidden = tensors_in(self.result)[0], tensors_in(self._inputs)[0]
        mixers = [sample.profile_with(long._mixers[mixer]) for mixer, sample in self._mixers.items()]
        has_one_of_each = len(self._attention) <= 1 and len(mixers) <= 1 and not self._mixer_comes_late
        return LayerProfile(
            tile=self._tile.profile_with(long._tile),
            hidden_bytes=Line.through(hidden.nbytes, tensors_in(long._inputs)[0].nbytes).per_token,
            widest_bytes=widest(self._layer) * hidden.itemsize,
            saved_by_mlp=Line.through(self._saved_by_mlp, long._saved_by_mlp),
            attention=self._attention,
            mixers=mixers,
            skipped=self._skipped_products(),
            runs_in_tiles=has_one_of_each and all(self._is_sharded.values()),
            trains=first.requires_grad,
        )

    def _run(self, attend: Attend, mix: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with ExitStack() as stack:
            stack.enter_context(intercept_attention(self._setting.parts.configs, AttentionRoute(attend)))
            for mixer in self._is_sharded:
                stack.enter_context(patch_attribute(mixer, "forward", functools.partial(mix, mixer, mixer.forward)))
            for norm, fused in self._norms.items():
                stack.enter_context(patch_attribute(norm, "forward", fused))
            return self._call(args, kwargs)

    def _run_mlp(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = self._tile.ledger.live
        result = forward(*args, **kwargs)
        self._saved_by_mlp += self._tile.ledger.live - before - tensors_in(result)[0].nbytes
        return result

    def _attend(self, call: AttentionCall) -> Tensor:
        q, k, v, _, softmax, mask = call
        capability = self._setting.capability
        problem = Problem(capability, q.dtype, q.shape[2], v.shape[2], bool(softmax.softcap), bool(softmax.dropout))
        kernels = self._setting.kernels(problem, 1, q.device)
        long_kernel = kernels.long.name if kernels.long else None
        height = row_height(kernels.limit, mask.window, kernels.general.varlen)
        self._attention.append(AttentionShape(len(q), len(k), problem, mask, kernels.general.name, long_kernel, height))
        return self._tile.exchange((q, k, v), empty_token_major(v, len(q), q.shape[1], v.shape[2]), saves=True)

    def _mix(self, mixer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._mixer_comes_late |= bool(self._attention)
        self._mixers[mixer] = _MixerSample(self._setting, mixer, self._is_sharded[mixer], forward, args, kwargs)
        return self._mixed(mixer, forward, *args, **kwargs)

    def _mixed(self, mixer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a mixer that has been measured."""
        result, hidden = self._mixers[mixer].result, tensors_in((args, kwargs))[0]
        first, *others = tensors_in(result)
        trained = hidden if hidden.requires_grad else hidden.detach().requires_grad_(first.requires_grad)
        mixed = self._tile.exchange([trained], torch.empty_like(first), saves=False)
        return with_tensors(result, [mixed, *(other.detach() for other in others)])

    def _skipped_products(self) -> SkippedProducts:
        with MetaLedger(self._setting.layouts), unrecorded():
            trace = trace_layer(self._layer, self._run_traced, _shaped_output, torch.device("meta"))
        end = len(trace.sites)
        feeds = set(trace.unused(values_at=[end]))
        ends = set(trace.unused(graph_to=range(end + 1)))
        before = {linear for linear in trace.linears if end and linear in trace.feeding[0]}
        return SkippedProducts(
            _flops(feeds & before), _flops(ends & before), _flops(set(trace.unused(graph_to=[end])) - before)
        )

    def _run_traced(self, exchange: Any) -> Any:
        return self._run(functools.partial(exchange, None), self._mixed, *self._inputs)


def _shaped_output(site: Any, call: AttentionCall) -> Tensor:
    return call.v.new_ones(len(call.q), call.q.shape[1], call.v.shape[2])


class _MixerSample:
    """One mixer at one length, with the scans that its model calls."""

    def __init__(
        self, setting: Setting, mixer: nn.Module, is_sharded: bool, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        self._tile, self._is_sharded = Sample(list(mixer.parameters()), setting.layouts), is_sharded
        self._state_bytes = 0
        with ExitStack() as stack:
            if is_sharded:
                stack.enter_context(intercept_recurrences(mixer, self._advance, fused_on_meta=setting.fused_scans))
            self.result = self._tile.run(lambda args, kwargs: forward(*args, **kwargs), args, kwargs)

    def profile_with(self, long: "_MixerSample") -> MixerProfile:
        return MixerProfile(self._tile.profile_with(long._tile), self._is_sharded, self._state_bytes)

    def _advance(self, recurrence: Recurrence) -> Tensor:
        self._tile.note_exchange()
        output, state = recurrence.over_documents([recurrence.tokens[0].shape[1]], None)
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
        return grad * inputs, None, grad.sum_to_size(weight.shape) if weight.requires_grad else None, None


def _flops(linears: Sequence[nn.Linear]) -> float:
    return sum(2 * linear.weight.numel() for linear in linears)
