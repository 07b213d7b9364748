"""Implements the heads of classifiers and of bare decoders.

The model's own code pools the scores and computes the loss.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_alst.models.heads.base import ShardedHead
from deepspeed_alst.models.inputs import ShardedInputs
from deepspeed_alst.models.structure.parts import Parts, backbone_of, padding_id_of
from deepspeed_alst.parallel.collectives import assemble
from deepspeed_alst.trees import tensors_in
from deepspeed_alst.upstream.patching import intercept

_GATHERED_FIELDS = ("last_hidden_state", "hidden_states", "router_logits")


class BareHead(ShardedHead):
    """A `BareHead` gives a decoder without a head the whole batch's `last_hidden_state`, `[batch, seq, width]`."""

    def __init__(self, inputs: ShardedInputs) -> None:
        self._inputs = inputs
        self.local_result: Tensor | None = None

    def intercept(self, stack: ExitStack) -> dict[str, Any]:
        return self._inputs.kwargs

    def finish(self, fields: dict[str, Any]) -> None:
        for name, value in fields.items():
            if name not in _GATHERED_FIELDS and tensors_in(value):
                raise ValueError(
                    f"This model returns {name}, which it would compute from one shard. Load it with a head."
                )
        fields["last_hidden_state"] = self._inputs.layout.unshard(fields["last_hidden_state"][0])


class Classifier(ShardedHead):
    """A `Classifier` has each rank score the tokens that it owns, and gathers only the scores.

    The model is called on a dummy batch that has only the scored tokens: all tokens, or with a pooled head one of each
    row. Its backbone runs on the real shard instead, and its head returns the whole batch's scores.
    """

    def __init__(self, model: PreTrainedModel, parts: Parts, inputs: ShardedInputs) -> None:
        self._backbone = backbone_of(model)
        self._head_module = parts.head
        self._padding_id = padding_id_of(model)
        self._inputs = inputs
        self._scored_slots = inputs.layout.all_slots() if inputs.kept_slots is None else inputs.kept_slots
        self._rows_in_shard, self._places_in_result = inputs.layout.find(self._scored_slots.flatten())
        self.local_result: Tensor | None = None

    def intercept(self, stack: ExitStack) -> dict[str, Any]:
        on_shard = functools.partial(self._run_backbone_on_shard, self._backbone.forward)
        stack.enter_context(intercept(self._backbone, "forward", on_shard))
        stack.enter_context(self._head_module.register_forward_hook(self._gather_scores))
        # The tokens to pool are chosen already, so any id but the padding's will do.
        dummy_id = 1 if self._padding_id == 0 else 0
        dummy_ids = torch.full_like(self._scored_slots, dummy_id, device=self._inputs.device)
        arguments = {"input_ids": dummy_ids, "return_dict": True}
        if self._inputs.labels.classes is not None:
            arguments["labels"] = self._inputs.labels.classes
        return arguments

    def finish(self, fields: dict[str, Any]) -> None:
        """Does nothing, as the model has computed its fields from the whole batch's scores."""

    def _run_backbone_on_shard(self, forward: Callable[..., Any], *dummy_args: Any, **dummy_kwargs: Any) -> Any:
        """Returns the backbone's output, with the last hidden states of only those tokens that this rank scores."""
        output = forward(**self._inputs.kwargs)
        output.last_hidden_state = output.last_hidden_state[:, self._rows_in_shard.to(self._inputs.device)]
        return output

    def _gather_scores(self, module: nn.Module, args: Any, scores: Tensor) -> Tensor:
        """Turns this rank's `[1, scored tokens, classes]` into `[batch, scored tokens of a row, classes]`."""
        self.local_result = scores.detach().sum()
        group = self._inputs.layout.topology.sequence
        all_scores = assemble(scores[0], self._places_in_result, self._scored_slots.numel(), group)
        return all_scores.view(*self._scored_slots.shape, -1)
