"""Runs one forward pass of a model's own code on a shard, with the results of the whole batch."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from deepspeed_alst.activations.plan import Plan
from deepspeed_alst.attention.sequence import ShardedSequence
from deepspeed_alst.attention.sharded import attend_shard
from deepspeed_alst.config import Settings
from deepspeed_alst.models.forward.layers import DecoderLayers
from deepspeed_alst.models.forward.tiler import Tiler
from deepspeed_alst.models.heads.base import ShardedHead
from deepspeed_alst.models.heads.classifiers import BareHead, Classifier
from deepspeed_alst.models.heads.language import LanguageModelHead
from deepspeed_alst.models.inputs import ShardedInputs
from deepspeed_alst.models.intercept.attention import AttentionRoute, intercept_attention
from deepspeed_alst.models.intercept.positions import global_positions
from deepspeed_alst.models.points.base import PassContext
from deepspeed_alst.models.state import ModelState
from deepspeed_alst.models.structure.parts import HeadKind
from deepspeed_alst.models.vision.tower import FEATURES
from deepspeed_alst.models.vision.tower_pass import TowerPass, tie
from deepspeed_alst.trees import token_dim
from deepspeed_alst.upstream.patching import Calls, patch_attribute
from deepspeed_alst.zero.hooks import patch_forward

# These fields of a model's output would describe only this rank's images, so they are left out.
_SHARD_ONLY_FIELDS = ("image_outputs", "video_outputs", "image_hidden_states")


class ShardedPass:
    """Runs a model's forward on one batch, with stand-ins for its layers and its head that last for this pass only.

    `errors` collects the faults that other ranks may not see, for the caller to raise on all of them together.
    `draws_random` says whether the model uses random numbers, as for dropout.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        inputs: ShardedInputs,
        settings: Settings,
        state: ModelState,
        plan: Plan,
        draws_random: bool,
    ) -> None:
        layout = inputs.layout
        self._model = model
        self._inputs = inputs
        self._layout = layout
        self._parts = inputs.findings.parts
        sequence = ShardedSequence(
            layout.topology, layout.segments, state.kernels, plan.tiling.head_chunks, inputs.two_way, layout.ring_spans
        )
        self.context = PassContext(
            settings, layout, sequence, inputs.findings, state, plan, draws_random, inputs.device
        )
        self._tiler = Tiler(self.context, inputs.device)
        self._model_is_decoder = self._parts.decoder is model  # Then the decoder's hooks lie outside this pass.
        self.layers = DecoderLayers(self.context, self._tiler)
        self.errors: list[Exception] = []
        self.head = self._new_head()

    def run(self, forward: Callable[..., Any]) -> Any:
        """Calls `forward`, which is the model's own, and returns its output for the whole batch. This is collective."""
        with ExitStack() as stack:
            self._encode_media(stack)  # This comes first, as the vision encoder runs its own attention.
            self._intercept_decoder(stack)
            output = forward(**self.head.intercept(stack))
        if self._model_is_decoder:
            self._gather_router_logits(self._parts.decoder, (), output)
        fields = {name: value for name, value in output.items() if name not in _SHARD_ONLY_FIELDS}
        self.head.finish(fields)
        if "hidden_states" in fields:
            fields["hidden_states"] = tuple(map(self._gather_hidden_states, fields["hidden_states"]))
        try:
            self.layers.finish()
        except OSError as error:
            self.errors.append(error)
        return type(output)(**fields)

    def _new_head(self) -> ShardedHead:
        parts, inputs = self._parts, self._inputs
        if parts.head_kind is HeadKind.LANGUAGE:
            tiling = self.context.plan.tiling
            return LanguageModelHead(self._model, parts.head, inputs, tiling, self._tiler.on_cpu, self.errors)
        if parts.head_kind is HeadKind.NONE:
            return BareHead(inputs)
        return Classifier(self._model, parts, inputs)

    def _encode_media(self, stack: ExitStack) -> None:
        """Encodes any images and videos, and gives the model their features in place of pixels until `stack` closes."""
        inputs = self._inputs
        if not (inputs.tower and inputs.runs_tower):
            return
        tower = TowerPass(inputs.tower, inputs.media, self._layout, self.context.plan.tower, self.errors)
        features, outputs = tower.run(inputs.device)
        kwargs = dict(inputs.kwargs)
        if outputs:
            kwargs[FEATURES] = outputs
        if "inputs_embeds" in kwargs:
            kwargs["inputs_embeds"] = tie(kwargs["inputs_embeds"], features)
        stack.enter_context(patch_attribute(inputs, "kwargs", kwargs))
        embedding = self._model.get_input_embeddings()
        stack.enter_context(embedding.register_forward_hook(lambda module, args, output: tie(output, features)))

    def _intercept_decoder(self, stack: ExitStack) -> None:
        """Has the decoder run on a shard until `stack` closes."""
        parts, name = self._parts, type(self._parts.decoder).__name__
        # The decoder builds its masks through this route. Each layer then routes its attention itself.
        attend = functools.partial(attend_shard, self.context.sequence)
        stack.enter_context(
            intercept_attention(parts.configs, AttentionRoute(attend, self._inputs.positions, self.errors))
        )
        stack.enter_context(global_positions(parts, self._inputs.last_position))
        # The layers share one count, since a model may skip some, such as those that attend to images.
        layer_calls = stack.enter_context(Calls(f"The forward of each layer of {name}"))
        for index in range(len(parts.layers)):
            stack.enter_context(self.layers.intercept(index, layer_calls))
        if self.context.settings.tiled_mlp:
            for norm in parts.norms:
                stack.enter_context(patch_forward(norm, self._tiler.tiled_forward(norm, sized_like=parts.layers[-1])))
        if not self._model_is_decoder:
            decoder_calls = stack.enter_context(Calls(f"The call of {name}"))
            stack.enter_context(parts.decoder.register_forward_hook(decoder_calls.counted(self._gather_router_logits)))

    def _gather_router_logits(self, module: Any, args: Any, output: Any) -> None:
        """Gives the model every real token's router logits, since its balance loss is not a sum over shards."""
        if getattr(output, "router_logits", None):
            slots = self._layout.real_slots()
            output.router_logits = tuple(
                self._layout.unshard(logits.flatten(0, -2), slots) for logits in output.router_logits
            )

    def _gather_hidden_states(self, states: Tensor | None) -> Tensor | None:
        """Turns `[..., 1, shard, ...]` into `[..., batch, seq, ...]`."""
        if states is None:
            return None
        dim = token_dim(states, self._layout.shard_length)
        assert dim, "Hidden states have a batch dimension before their tokens."
        tokens_first = states.squeeze(dim - 1).movedim(dim - 1, 0)
        return self._layout.unshard(tokens_first).movedim((0, 1), (dim - 1, dim))
