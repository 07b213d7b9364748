"""The heads of classifiers and of bare decoders. The model's own code pools, and computes the loss."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_alst.models.inputs import ShardedInputs
from deepspeed_alst.models.structure.parts import Parts, backbone_of
from deepspeed_alst.parallel.collectives import assemble
from deepspeed_alst.trees import tensors_in
from deepspeed_alst.upstream.patching import intercept

_GATHERED = ("last_hidden_state", "hidden_states", "router_logits")


class BareHead:
    """Gives `last_hidden_state`, `[batch, seq, width]`."""

    def __init__(self, inputs: ShardedInputs) -> None:
        self._inputs = inputs
        self.local_result: Tensor | None = None

    def intercept(self, stack: ExitStack) -> dict[str, Any]:
        return self._inputs.kwargs

    def finish(self, fields: dict[str, Any]) -> None:
        for name in (name for name, value in fields.items() if name not in _GATHERED and tensors_in(value)):
            raise ValueError(f"This model returns {name}, which it would compute from one shard. Load it with a head.")
        fields["last_hidden_state"] = self._inputs.layout.unshard(fields["last_hidden_state"][0])


class Classifier:
    """Each rank scores the tokens that it owns, and only the scores are gathered.

    The model is shown a batch of the scored tokens alone: all of them, or with a pooled head one of each row.
    """

    def __init__(self, model: PreTrainedModel, parts: Parts, inputs: ShardedInputs) -> None:
        self._backbone, self._module, self._inputs = backbone_of(model), parts.head, inputs
        self._slots = inputs.layout.all_slots() if inputs.kept_slots is None else inputs.kept_slots
        self._rows, self._places = inputs.layout.find(self._slots.flatten())
        self.local_result: Tensor | None = None

    def intercept(self, stack: ExitStack) -> dict[str, Any]:
        on_shard = functools.partial(self._own_states, self._backbone.forward)
        stack.enter_context(intercept(self._backbone, "forward", on_shard))
        stack.enter_context(self._module.register_forward_hook(self._gather))
        labels = {} if self._inputs.class_labels is None else {"labels": self._inputs.class_labels}
        # Any id but the padding's, as the tokens to pool are chosen already.
        ids = torch.full_like(self._slots, self._inputs.padding_id == 0, device=self._inputs.device)
        return {"input_ids": ids, "return_dict": True, **labels}

    def finish(self, fields: dict[str, Any]) -> None:
        pass

    def _own_states(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(**self._inputs.kwargs)
        output.last_hidden_state = output.last_hidden_state[:, self._rows.to(self._inputs.device)]
        return output

    def _gather(self, module: nn.Module, args: Any, scores: Tensor) -> Tensor:
        self.local_result = scores.detach().sum()
        whole = assemble(scores[0], self._places, self._slots.numel(), self._inputs.layout.topology.sequence)
        return whole.view(*self._slots.shape, -1)
