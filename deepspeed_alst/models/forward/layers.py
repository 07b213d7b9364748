"""Runs a model's decoder layers on a shard, tiled, checkpointed and offloaded as the plan says."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepspeed_alst.activations.offload import Offload
from deepspeed_alst.activations.plan import Plan
from deepspeed_alst.activations.stored import StoredLayer
from deepspeed_alst.models.forward.layer_code import LayerCode
from deepspeed_alst.models.forward.tiler import Tiler
from deepspeed_alst.models.intercept.recorded import with_recordings
from deepspeed_alst.models.intercept.shared_kv import with_shared_kv
from deepspeed_alst.models.points.base import PassContext
from deepspeed_alst.tiling.layer import LayerRunner
from deepspeed_alst.tiling.rerun import RngState
from deepspeed_alst.trees import tensors_in
from deepspeed_alst.upstream.patching import Calls, patch_attribute
from deepspeed_alst.upstream.torch import identity
from deepspeed_alst.zero.hooks import patch_forward


class _LatestLayer(NamedTuple):
    """Holds the layer that ran last, and what tells its result from any other tensor."""

    number: int
    runner: LayerRunner
    result_identity: Any


class DecoderLayers:
    """Takes over the forward of every decoder layer for one batch, and links the layers' checkpoints."""

    def __init__(self, context: PassContext, tiler: Tiler) -> None:
        self._context = context
        self._tiler = tiler
        self._offload = self._offload_for(context.plan) if torch.is_grad_enabled() else None
        # Autograd owns the runners, which must go when it frees their graph. The key is the layer's index.
        self._runners: weakref.WeakValueDictionary[int, LayerRunner] = weakref.WeakValueDictionary()
        self._latest: _LatestLayer | None = None

    def intercept(self, index: int, calls: Calls) -> AbstractContextManager[None]:
        """Inside the block, this layer's forward takes and returns a shard, `[1, shard, hidden]`."""
        layer: nn.Module = self._context.findings.parts.layers[index]
        code = LayerCode(layer, self._context, self._tiler)
        forward = calls.counted(functools.partial(self._forward, index, code))
        if self._context.settings.activation_checkpointing:
            return patch_forward(layer, forward)
        return patch_attribute(layer, "forward", forward)  # Its children are called once each, as ZeRO-3 expects.

    def finish(self) -> None:
        """Ends the forward pass. Raises `OSError` if a checkpoint could not be offloaded."""
        self._latest = None
        self._context.for_later_layers.clear()
        if self._offload:
            self._offload.finish()

    def replan(self, plan: Plan) -> None:
        """Changes to a leaner plan between forward and backward."""
        context, earlier = self._context, self._context.plan
        context.plan = plan
        context.sequence.head_chunks = plan.tiling.head_chunks
        self._offload = self._offload or self._offload_for(plan)
        for index, runner in sorted(self._runners.items()):
            keep = plan.layers[index]
            if not keep.everything:
                runner.drop_graph()
                needs_other_tiles = earlier.layers[index].everything or plan.tiling != earlier.tiling
                if needs_other_tiles and not context.draws_random:
                    runner.retile()
            runner.stored.follow(keep, self._offload)

    def _forward(self, index: int, code: LayerCode, /, *args: Any, **kwargs: Any) -> Any:
        if not self._context.settings.activation_checkpointing:
            return code.run_without_checkpointing(args, kwargs)

        def run(args: Any, kwargs: Any) -> Any:
            return with_recordings(code.run, functools.partial(self._checkpointed, index, code, args, kwargs))

        return with_shared_kv(run, args, kwargs)

    def _checkpointed(self, index: int, code: LayerCode, args: Any, kwargs: Any, function: Callable[..., Any]) -> Any:
        """Runs a layer through its runner. `function` is `code.run`, and also returns what transformers records."""
        hidden, keep = tensors_in((args, kwargs))[0], self._context.plan.layers[index]
        rng = RngState(hidden.device)
        inputs = args, kwargs, code.extra_inputs(args, kwargs, rng, keep.everything)
        # A layer that keeps everything is traced too, as a later pass may need its memory.
        trace = code.trace(inputs)
        make_program = functools.partial(code.program, function, trace, hidden.itemsize, rng)
        runner = LayerRunner(code.layer, make_program, self._new_store(index, hidden), rng)
        runner.weights_without_gradient = code.weights_without_gradient
        result = runner(*inputs)
        if runner.differentiable:
            runner.stored.follow(keep, self._offload)
            self._runners[index] = runner
            self._latest = _LatestLayer(index, runner, identity(tensors_in(result)[0]))
        return result

    def _new_store(self, index: int, hidden: Tensor) -> StoredLayer:
        latest, self._latest = self._latest, None
        keep = self._context.plan.layers[index]
        if latest is None:
            return StoredLayer(index, keep, earlier=None, rebuild=None)
        rebuild = None
        if latest.number == index - 1 and latest.result_identity == identity(hidden):
            rebuild = latest.runner.rerun
        return StoredLayer(index, keep, latest.runner.stored, rebuild)

    def _offload_for(self, plan: Plan) -> Offload | None:
        if not any(keep.offloads for keep in plan.layers):
            return None
        return Offload(self._context.settings.activation_offload.nvme_path, self._context.state.copier)
