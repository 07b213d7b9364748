"""Running a model's own decoder layers on a shard: tiled, checkpointed and offloaded as the plan says."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepspeed_alst.activations.offload import Offload
from deepspeed_alst.activations.plan import Plan
from deepspeed_alst.activations.stored import StoredLayer
from deepspeed_alst.attention.sharded import Attend, AttentionCall, MaskSpec, ShardedSequence
from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.config import Settings
from deepspeed_alst.devices import autocast_dtype
from deepspeed_alst.models.forward.mixer_runner import MixerRunner
from deepspeed_alst.models.intercept.attention import AttentionRoute, intercept_attention
from deepspeed_alst.models.intercept.positions import true_indices, without_own_checkpointing
from deepspeed_alst.models.intercept.recorded import unrecorded, with_recordings
from deepspeed_alst.models.state import Findings, ModelState
from deepspeed_alst.models.structure.parts import indexes_tokens, mixers_of, mlps_of
from deepspeed_alst.tiling.call import TiledCall
from deepspeed_alst.tiling.functions import widest
from deepspeed_alst.tiling.graph import KeptGraph
from deepspeed_alst.tiling.layer import TiledLayer
from deepspeed_alst.tiling.mixer_layer import MixerAndAttentionLayer, MixerLayer
from deepspeed_alst.tiling.tiles import cut, tile_tokens
from deepspeed_alst.tiling.trace import LayerTrace, few_tokens, trace_layer, traced_tokens
from deepspeed_alst.trees import tensors_in, token_dim
from deepspeed_alst.upstream.patching import Calls, patch_attribute
from deepspeed_alst.upstream.torch import identity
from deepspeed_alst.zero.hooks import patch_forward, without_zero_hooks

Forward = Callable[..., Any]


class LayerRunner:
    """What all layers share for one batch."""

    def __init__(
        self,
        settings: Settings,
        plan: Plan,
        layout: Layout,
        findings: Findings,
        state: ModelState,
        device: torch.device,
    ) -> None:
        self.settings, self.layout, self.state, self._device = settings, layout, state, device
        self.findings, self.parts = findings, findings.parts
        self.on_cpu = state.kernels.capability(device) is None
        self.plan = plan
        self.calls: weakref.WeakValueDictionary[int, TiledCall] = weakref.WeakValueDictionary()  # by layer
        self.latest: _Result | None = None
        self.mixers = MixerRunner(layout, findings, state, plan.tiling)
        self.offload = self._offload_for(plan) if torch.is_grad_enabled() else None
        self.sequence = ShardedSequence(layout.topology, layout.boundaries, state.kernels, plan.tiling.head_chunks)

    def replan(self, plan: Plan, may_retile: bool) -> None:
        """Changes to a leaner plan between forward and backward. Other tiles would draw other random numbers."""
        has_other_tiles, earlier = plan.tiling != self.plan.tiling, self.plan
        self.plan, self.offload = plan, self.offload or self._offload_for(plan)
        self.sequence.head_chunks, self.mixers.keeps_products = plan.tiling.head_chunks, plan.tiling.keeps_products
        for index, tiled in sorted(self.calls.items()):
            keep = plan.layers[index]
            loses_graph = earlier.layers[index].everything and not keep.everything
            if loses_graph and isinstance(tiled, KeptGraph):
                tiled.drop()
            if may_retile and not keep.everything and (loses_graph or has_other_tiles):
                tiled.hand_over_to(tiled.rebuilt_as(everything=False))
            tiled.stored_layer.follow(keep, self.offload)

    def finish_offload(self) -> None:
        """Waits for the checkpoints that are on their way out. Raises `OSError` if one could not be stored."""
        if self.offload:
            self.offload.finish()

    def _offload_for(self, plan: Plan) -> Offload | None:
        if not any(keep.spills for keep in plan.layers):
            return None
        return Offload(self.settings.activation_offload.nvme_path, self.state.copier)

    @functools.cached_property
    def indices_in_documents(self) -> Tensor:
        return self.layout.indices_in_documents().to(self._device, non_blocking=True)

    def intercept(self, index: int, calls: Calls) -> AbstractContextManager[None]:
        """Inside the block, this layer's forward takes and returns a shard."""
        layer = self.parts.layers[index]
        forward = calls.counted(_ShardedLayer(self, index))
        if not self.settings.activation_checkpointing:  # Its children are called once each, as ZeRO-3 expects.
            return patch_attribute(layer, "forward", forward)
        return patch_forward(layer, forward)

    def tiled_forward(self, module: nn.Module, sized_like: nn.Module | None = None) -> Forward:
        """What stands in for the forward of a token-wise module. Its tiles are those of `sized_like`, if given."""
        forward = self.fused_norms(module).get(module, module.forward)

        def tiled(*args: Any, **kwargs: Any) -> Any:
            tiles = self.tiles(sized_like or module, tensors_in((args, kwargs))[0].itemsize)

            def run(function: Forward) -> Any:
                return TiledCall(function, [module], tiles, self.layout.shard_length, token_dim)(args, kwargs)

            return with_recordings(lambda args, kwargs: forward(*args, **kwargs), run)

        return tiled

    def fused_norms(self, module: nn.Module) -> dict[nn.Module, Forward]:
        if self.on_cpu:  # Torch has no fused kernel for a CPU.
            return {}
        return self.findings.get(("fused norms", module), lambda: self.state.norms.forwards_in(module))

    def tiles(self, module: nn.Module, itemsize: int) -> list[slice]:
        return cut(self.layout.shard_length, self.tile_size(module, itemsize))

    def tile_size(self, module: nn.Module, itemsize: int) -> int:
        tiling, width = self.plan.tiling, self.findings.get(("widest", module), lambda: widest(module)) * itemsize
        return tile_tokens(tiling.layer, self.layout.shard_length, width, self.on_cpu, tiling.shrink[0])


class _Result(NamedTuple):
    """The layer that ran last, and what tells its result from any other tensor."""

    index: int  # type: ignore[assignment]
    call: TiledCall
    identity: Any


class _Traces(NamedTuple):
    layer: LayerTrace
    mixer_call: Any = None  # its arguments on the few tokens, if the layer can run in tiles around that call


class _ShardedLayer:
    """Stands in for `layer.forward`. On `[1, shard, hidden]`, it equals this rank's part of the layer's result."""

    def __init__(self, runner: LayerRunner, index: int) -> None:
        self._runner, self._index = runner, index
        self._layer = layer = runner.parts.layers[index]
        self._forward, self._norms, self._tuned = layer.forward, runner.fused_norms(layer), indexes_tokens(layer)
        self._mixers = {
            mixer: mixer.forward for mixer in runner.findings.get(("mixers", layer), lambda: mixers_of(layer))
        }
        self._skips_attention = runner.settings.debug_skip_attention and layer is not runner.parts.layers[-1]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = args, kwargs, self._runner.indices_in_documents if self._tuned else None
        runner, hidden = self._runner, tensors_in(inputs)[0]
        if not runner.settings.activation_checkpointing:
            return self._run_whole(self._run, False, None, *inputs)
        is_gathered = not all(runner.mixers.sharded[mixer] for mixer in self._mixers)
        # A layer that keeps everything is traced too, as a later pass may need its room.
        traces = None if len(self._mixers) > 1 or is_gathered else self._traces(inputs)

        def checkpointed(run: Forward) -> Any:
            keep = runner.plan.layers[self._index]
            build = functools.partial(self._tiled, run, traces, hidden.itemsize)
            tiled = build(keep.everything)
            tiled.stored, tiled.rebuilt_as = self._stored(hidden), build
            result = tiled(*inputs)
            if tiled.differentiable:
                tiled.stored_layer.follow(keep, runner.offload)
                runner.calls[self._index] = tiled
                runner.latest = _Result(self._index, tiled, identity(tensors_in(result)[0]))
            return result

        return with_recordings(self._run, checkpointed)

    def _stored(self, hidden: Tensor) -> StoredLayer:
        latest, self._runner.latest = self._runner.latest, None
        keep = self._runner.plan.layers[self._index]
        if latest is None:
            return StoredLayer(self._index, keep, None, None)
        follows = (latest.index, latest.identity) == (self._index - 1, identity(hidden))
        return StoredLayer(self._index, keep, latest.call.stored_layer, latest.call.rerun if follows else None)

    def _run(self, attend: Attend, args: Any, kwargs: Any, indices: Tensor | None) -> Any:
        """The layer's own code, on any tokens. Backward calls this too, after the pass has ended."""
        if self._skips_attention:
            attend = functools.partial(_attend_to_self, attend)
        with ExitStack() as stack:
            attend = stack.enter_context(true_indices(self._tuned, indices, attend))
            stack.enter_context(intercept_attention(self._runner.parts.configs, AttentionRoute(attend)))
            stack.enter_context(without_own_checkpointing([self._layer]))
            for norm, fused in self._norms.items():
                stack.enter_context(patch_attribute(norm, "forward", fused))
            return self._forward(*args, **kwargs)

    def _tiled(self, run: Forward, traces: _Traces | None, itemsize: int, everything: bool) -> TiledCall:
        layer, sequence, tiles = self._layer, self._runner.sequence, self._runner.tiles(self._layer, itemsize)
        length = sequence.shard_length
        if everything:
            return KeptGraph(functools.partial(self._run_whole, run, True), layer, length, token_dim)
        if not traces or traces.layer.attention_calls > 1 or (self._mixers and traces.mixer_call is None):
            whole = functools.partial(self._run_whole, run, False, None)
            return TiledCall(whole, [layer], [slice(0, length)], length, token_dim)
        trace, call = traces
        arguments: Any = run, layer, trace, tiles, token_dim, sequence
        if not trace.attention_calls:
            run = functools.partial(run, self._refuse_attention)
            arguments = run, [layer], tiles, length, token_dim, "cat", trace.ends_layer
        if call is None:
            return (TiledLayer if trace.attention_calls else TiledCall)(*arguments)
        ((mixer, forward),) = self._mixers.items()
        tiled = self._runner.mixers.tiled(mixer, forward, call, self._runner.tile_size(layer, itemsize))
        trains = [part.requires_grad for part in tensors_in(call)]
        return (MixerAndAttentionLayer if trace.attention_calls else MixerLayer)(tiled, trains, *arguments)

    def _run_whole(self, run: Forward, everything: bool, seed: int | None, *inputs: Any) -> Any:
        """The layer on the whole shard, with only its MLP and its mixers tiled. `seed` is for attention's dropout."""
        runner = self._runner
        if runner.state.masks_follow_plan:
            seed = None
        keeps_graphs = everything or not (runner.settings.activation_checkpointing or runner.settings.tiled_mlp)
        with ExitStack() as stack:
            for mlp in mlps_of(self._layer) if runner.settings.tiled_mlp and not everything else ():
                stack.enter_context(patch_forward(mlp, runner.tiled_forward(mlp)))
            for mixer, forward in self._mixers.items():
                calls = stack.enter_context(Calls(f"The forward of {type(mixer).__name__}"))
                tile = runner.tile_size(self._layer, tensors_in(inputs)[0].itemsize)
                sharded = functools.partial(runner.mixers.run, mixer, forward, tile, keeps_graphs)
                stack.enter_context(patch_forward(mixer, calls.counted(sharded)))
            return run(functools.partial(runner.sequence.attend, seed=seed), *inputs)

    def _traces(self, inputs: Any) -> _Traces:
        length, tensors = self._runner.layout.shard_length, tensors_in(inputs)
        calls: list[Any] = []  # of the mixer, and None for attention

        def watched(mixer: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            calls.append(few_tokens((args, kwargs), traced_tokens(length)))
            return self._runner.mixers.on_few_tokens(mixer, forward, args, kwargs)

        def run(attend: Attend) -> Any:
            def noted(call: AttentionCall) -> Tensor:
                calls.append(None)
                return attend(call)

            return self._run(noted, *few_tokens(inputs, length))

        def trace() -> _Traces:
            with ExitStack() as stack:
                stack.enter_context(without_zero_hooks([self._layer]))
                stack.enter_context(unrecorded())
                for mixer, forward in self._mixers.items():
                    stack.enter_context(patch_attribute(mixer, "forward", functools.partial(watched, mixer, forward)))
                found = trace_layer(self._layer, run, tensors[0].device)
            first, *later = calls or [None]
            by_token = all(token_dim(part, traced_tokens(length)) is not None for part in tensors_in(first))
            return _Traces(found, first if by_token and not any(later) else None)

        circumstances = traced_tokens(length), *((part.requires_grad, part.dtype) for part in tensors)
        return self._runner.findings.get((self._layer, *circumstances, autocast_dtype(tensors[0].device)), trace)

    def _refuse_attention(self, call: AttentionCall) -> Tensor:
        raise ValueError(
            f"{type(self._layer).__name__} calls attention for some tokens only, so it cannot run in tiles."
        )


def _attend_to_self(attend: Attend, call: AttentionCall) -> Tensor:
    """Uses the memory of attention, in linear time."""
    return attend(call._replace(mask=MaskSpec(window=1)))
