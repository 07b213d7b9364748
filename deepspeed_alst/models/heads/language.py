"""What turns a shard's last hidden states into the whole batch's results."""

import functools
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_alst.activations.plan import Tiling
from deepspeed_alst.devices import accumulation_dtype
from deepspeed_alst.loss.head import Head, PerToken
from deepspeed_alst.models.heads.logits import DeferredLogits
from deepspeed_alst.models.inputs import ShardedInputs
from deepspeed_alst.models.queries import TeacherQuery, TokenQuery
from deepspeed_alst.parallel.collectives import assemble, sum_across
from deepspeed_alst.upstream.torch import patch_call
from deepspeed_alst.upstream.transformers import with_loss_function


class ShardedHead(Protocol):
    """A model's head, for one pass. `local_result` is this rank's part of the loss, which shows where a NaN began."""

    local_result: Tensor | None

    def intercept(self, stack: ExitStack) -> dict[str, Any]:
        """Take over the head until `stack` closes. Returns the arguments for the model's forward."""

    def finish(self, fields: dict[str, Any]) -> None:
        """Replace the head's fields in the model's output with those of the whole batch. Collective."""


class LanguageModelHead:
    """Gives `loss` and `logits`, `[batch, seq, vocabulary]`, or in their place the answer to a query.

    `errors` gets those of a user's function, which other ranks may not see.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        module: nn.Module,
        inputs: ShardedInputs,
        tiling: Tiling,
        on_cpu: bool,
        errors: list[Exception],
    ) -> None:
        self._errors = errors
        self._model, self._module, self._inputs, self._tiling, self._on_cpu = model, module, inputs, tiling, on_cpu
        self._wants_loss = inputs.has_labels and inputs.query is None
        self._deferring = ExitStack()
        self.local_result: Tensor | None = None

    def intercept(self, stack: ExitStack) -> dict[str, Any]:
        stack.enter_context(with_loss_function(self._model, self._loss))
        stack.enter_context(self._deferring)
        # No hook sees this call of the head, ZeRO-3's included. They see the real one.
        self._deferring.enter_context(patch_call(self._module, DeferredLogits))
        return self._inputs.kwargs | ({"labels": self._inputs.targets[None]} if self._wants_loss else {})

    def finish(self, fields: dict[str, Any]) -> None:
        deferred = fields.pop("logits", None)
        if not isinstance(deferred, DeferredLogits) or (self._wants_loss and self.local_result is None):
            raise ValueError(
                f"{type(self._model).__name__} does not compute its loss through its head and loss_function."
            )
        if isinstance(query := self._inputs.query, TeacherQuery):
            head, hidden = self._head(deferred)
            query.answer, fields["logits"] = head.as_teacher(hidden), hidden.new_empty(0)
        elif query is not None:
            fields["logits"] = self._per_token(deferred, query)
        elif not self._wants_loss or self._tiling.loss is False:
            fields["logits"] = self._logits(deferred)
        if self._wants_loss and not self._inputs.count:
            fields["loss"] = fields["loss"] * 0  # Router losses too.

    def _head(self, logits: DeferredLogits) -> tuple[Head, Tensor]:
        head = Head(self._module, logits.finisher(), self._tiling.loss, self._on_cpu, self._tiling.shrink[1])
        return head, logits.hidden.squeeze(0)

    def _loss(self, logits: DeferredLogits, *args: Any, **kwargs: Any) -> Tensor:
        self._deferring.close()
        (head, hidden), inputs = self._head(logits), self._inputs
        self.local_result = head.loss(hidden, inputs.targets, inputs.weights)
        divisor = inputs.divisor if inputs.count and inputs.divisor is not None else max(inputs.count, 1)
        total = sum_across(self.local_result, inputs.layout.topology.sequence)
        return total / torch.as_tensor(divisor).to(total).reshape(())

    def _per_token(self, logits: DeferredLogits, query: TokenQuery) -> Tensor:
        head, hidden = self._head(logits)
        function = functools.partial(_noting_errors, query.function, self._errors) if query.may_fail else query.function
        local = head.per_token(function, hidden, self._inputs.targets, query.teacher)
        self.local_result = local.detach().sum()
        return self._inputs.layout.unshard(local)

    def _logits(self, logits: DeferredLogits) -> Tensor:
        (head, hidden), layout = self._head(logits), self._inputs.layout
        slots = layout.all_slots() if self._inputs.kept_slots is None else self._inputs.kept_slots
        rows, places = layout.find(slots.flatten())
        local = head.logits(hidden[rows.to(hidden.device)])
        return assemble(local, places, slots.numel(), layout.topology.sequence).view(*slots.shape, local.shape[1])


def _noting_errors(function: PerToken, errors: list[Exception], logits: Tensor, *more: Tensor) -> Tensor:
    try:
        return function(logits, *more)
    except Exception as error:
        if torch.is_grad_enabled():  # This is the rerun in backward, after which nothing reads `errors`.
            raise
        errors.append(error)
        return logits.new_zeros(len(logits), 1, dtype=accumulation_dtype(logits.dtype))
