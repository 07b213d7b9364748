"""One forward pass of a model's own code on a shard, with whole-batch results."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from deepspeed_alst.activations.plan import Plan
from deepspeed_alst.config import Settings
from deepspeed_alst.models.forward.layers import LayerRunner
from deepspeed_alst.models.heads.classifiers import BareHead, Classifier
from deepspeed_alst.models.heads.language import LanguageModelHead, ShardedHead
from deepspeed_alst.models.inputs import ShardedInputs
from deepspeed_alst.models.intercept.attention import AttentionRoute, intercept_attention
from deepspeed_alst.models.intercept.positions import global_positions
from deepspeed_alst.models.state import ModelState
from deepspeed_alst.models.structure.parts import HeadKind
from deepspeed_alst.models.vision.tower import FEATURES
from deepspeed_alst.models.vision.tower_pass import TowerPass, tie
from deepspeed_alst.trees import token_dim
from deepspeed_alst.upstream.patching import Calls, patch_attribute
from deepspeed_alst.zero.hooks import patch_forward

_OF_THE_SHARD = ("image_outputs", "video_outputs", "image_hidden_states")


class ShardedPass:
    """Every change to the model lasts for this pass only. `errors` gets the faults that other ranks may not see."""

    def __init__(
        self, model: PreTrainedModel, inputs: ShardedInputs, settings: Settings, state: ModelState, plan: Plan
    ) -> None:
        self._parts, self._inputs, self._layout, self._settings = inputs.findings.parts, inputs, inputs.layout, settings
        self.runner = LayerRunner(settings, plan, inputs.layout, inputs.findings, state, inputs.device)
        self.runner.sequence.two_way = inputs.two_way
        self._model, self._tower_plan = model, plan.tower
        self.errors: list[Exception] = []
        self._is_decoder = self._parts.decoder is model  # Then its hooks lie outside this pass.
        self.head = self._head_of(model, plan)

    def _head_of(self, model: PreTrainedModel, plan: Plan) -> ShardedHead:
        parts, inputs = self._parts, self._inputs
        if parts.head_kind is HeadKind.LANGUAGE:
            return LanguageModelHead(model, parts.head, inputs, plan.tiling, self.runner.on_cpu, self.errors)
        return BareHead(inputs) if parts.head_kind is HeadKind.NONE else Classifier(model, parts, inputs)

    def run(self, forward: Callable[..., Any]) -> Any:
        with ExitStack() as stack:
            self._encode_media(stack)
            self._intercept(stack)
            output = forward(**self.head.intercept(stack))
        if self._is_decoder:
            self._gather_router_logits(self._parts.decoder, (), output)
        fields = {name: value for name, value in output.items() if name not in _OF_THE_SHARD}
        self.head.finish(fields)
        if "hidden_states" in fields:
            fields["hidden_states"] = tuple(map(self._whole_states, fields["hidden_states"]))
        self.runner.latest = None  # It would tie the runner and the last layer's call into a cycle.
        try:
            self.runner.finish_offload()
        except OSError as error:
            self.errors.append(error)
        return type(output)(**fields)

    def _encode_media(self, stack: ExitStack) -> None:
        """Before attention is intercepted, as the tower runs its own."""
        inputs = self._inputs
        if inputs.tower and inputs.runs_tower:
            tower = TowerPass(inputs.tower, inputs.media, self._layout, self._tower_plan, self.errors)
            features, outputs = tower.run(inputs.device)
            stack.enter_context(
                patch_attribute(inputs, "kwargs", inputs.kwargs | ({FEATURES: outputs} if outputs else {}))
            )
            if "inputs_embeds" in inputs.kwargs:
                inputs.kwargs["inputs_embeds"] = tie(inputs.kwargs["inputs_embeds"], features)
            embedding = self._model.get_input_embeddings()
            stack.enter_context(embedding.register_forward_hook(lambda _, __, output: tie(output, features)))

    def _intercept(self, stack: ExitStack) -> None:
        parts, runner, name = self._parts, self.runner, type(self._parts.decoder).__name__
        route = AttentionRoute(runner.sequence.attend, self._inputs.positions, self.errors)
        stack.enter_context(intercept_attention(parts.configs, route))
        stack.enter_context(global_positions(parts, self._inputs.last_position))
        # A model may skip some layers, such as those that attend to images, or a norm.
        layers = stack.enter_context(Calls(f"The forward of each layer of {name}"))
        for index in range(len(parts.layers)):
            stack.enter_context(runner.intercept(index, layers))
        for norm in parts.norms if self._settings.tiled_mlp else ():
            stack.enter_context(patch_forward(norm, runner.tiled_forward(norm, parts.layers[-1])))
        if not self._is_decoder:
            decoder = stack.enter_context(Calls(f"The call of {name}"))
            stack.enter_context(parts.decoder.register_forward_hook(decoder.counted(self._gather_router_logits)))

    def _gather_router_logits(self, module: Any, args: Any, output: Any) -> None:
        """The balance loss is not a sum over shards, so the model gets every real token's routing to compute it."""
        if getattr(output, "router_logits", None):
            slots = self._layout.real_slots()
            output.router_logits = tuple(
                self._layout.unshard(part.flatten(0, -2), slots) for part in output.router_logits
            )

    def _whole_states(self, states: Tensor | None) -> Tensor | None:
        if states is None:
            return None
        dim = token_dim(states, self._layout.shard_length)
        assert dim, "Hidden states have a batch dimension before their tokens."
        return self._layout.unshard(states.squeeze(dim - 1).movedim(dim - 1, 0)).movedim((0, 1), (dim - 1, dim))
