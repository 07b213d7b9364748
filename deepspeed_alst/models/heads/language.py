"""Implements the head of a language model, which computes the loss, the logits or a query's answer from a shard."""

import functools
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_alst.activations.plan import Tiling
from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.devices import accumulation_dtype
from deepspeed_alst.loss.head import Head, PerToken, Teacher
from deepspeed_alst.models.heads.base import ShardedHead
from deepspeed_alst.models.heads.logits import DeferredLogits
from deepspeed_alst.models.inputs import ShardedInputs
from deepspeed_alst.models.labels import TokenLabels
from deepspeed_alst.models.queries import TeacherQuery, TokenQuery
from deepspeed_alst.parallel.collectives import assemble, sum_across
from deepspeed_alst.upstream.torch import patch_call
from deepspeed_alst.upstream.transformers import with_loss_function


class LanguageModelHead(ShardedHead):
    """A `LanguageModelHead` gives the `loss` and the `logits`, `[batch, seq, vocabulary]`, or the answer to a query.

    When the model calls its head `module`, it gets `DeferredLogits` in place of a tensor. The module really runs later,
    in tiles. An error of a user's function, which other ranks may not see, is added to `errors`.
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
        self._model = model
        self._module = module
        self._inputs = inputs
        self._tiling = tiling
        self._on_cpu = on_cpu
        self._errors = errors
        self._wants_loss = inputs.has_labels and inputs.query is None
        self._deferral = ExitStack()  # Closing it gives the head module its real call back.
        self.local_result: Tensor | None = None

    def intercept(self, stack: ExitStack) -> dict[str, Any]:
        stack.enter_context(with_loss_function(self._model, self._loss))
        stack.enter_context(self._deferral)
        # No hook sees the deferred call of the head, not even those of ZeRO-3. Hooks see the real calls.
        self._deferral.enter_context(patch_call(self._module, DeferredLogits))
        arguments = dict(self._inputs.kwargs)
        if self._wants_loss:
            # Any labels make the model call its loss function, and ours has the real ones.
            arguments["labels"] = torch.full((1, self._inputs.layout.shard_length), IGNORE)
        return arguments

    def finish(self, fields: dict[str, Any]) -> None:
        deferred = fields.pop("logits", None)
        skipped_loss_function = self._wants_loss and self.local_result is None
        if not isinstance(deferred, DeferredLogits) or skipped_loss_function:
            raise ValueError(
                f"{type(self._model).__name__} does not compute its loss through its head and loss_function."
            )
        query = self._inputs.query
        if isinstance(query, TeacherQuery):
            query.answer = self._tiled_head(deferred).as_teacher(deferred.hidden.squeeze(0), self._inputs.layout)
            fields["logits"] = deferred.hidden.new_empty(0)
        elif isinstance(query, TokenQuery):
            fields["logits"] = self._answer(deferred, query)
        elif not self._wants_loss or self._tiling.loss is False:
            fields["logits"] = self._whole_logits(deferred)
        if self._wants_loss and not self._labels.count:
            fields["loss"] = fields["loss"] * 0  # A batch without labels has no router loss either.

    @property
    def _labels(self) -> TokenLabels:
        labels = self._inputs.labels.tokens
        if labels is None:
            raise ValueError("A loss or a per-token result needs labels. Pass labels or shift_labels.")
        return labels

    def _tiled_head(self, deferred: DeferredLogits) -> Head:
        return Head(self._module, deferred.finisher(), self._tiling.loss, self._on_cpu, self._tiling.shrink[1])

    def _loss(self, logits: DeferredLogits, *args: Any, **kwargs: Any) -> Tensor:
        """Stands in for the model's `loss_function`, and returns the whole batch's loss on every rank."""
        self._deferral.close()
        labels = self._labels
        self.local_result = self._tiled_head(logits).loss(
            self._predicting_states(logits), labels.targets, labels.weights
        )
        total = sum_across(self.local_result, self._inputs.layout.topology.sequence)
        return total / torch.as_tensor(labels.divisor).to(total).reshape(())

    def _answer(self, deferred: DeferredLogits, query: TokenQuery) -> Tensor:
        """Returns the query's results for the whole batch, `[batch, seq, columns]`."""
        function = query.function
        if query.may_fail:
            function = functools.partial(_call_and_record_errors, function, self._errors)
        layout, labels = self._inputs.layout, self._labels
        teacher = query.teacher and self._aligned(query.teacher)
        hidden = self._predicting_states(deferred)
        others = [] if query.by_position is None else [self._by_prediction(query.by_position, hidden.device)]
        local_results = self._tiled_head(deferred).per_token(function, hidden, labels.targets, teacher, *others)
        self.local_result = local_results.detach().sum()
        by_slot = local_results[labels.predictions.to(hidden.device)]
        results = assemble(by_slot, labels.own_slots, layout.real.numel(), layout.topology.sequence)
        return results.view(*layout.real.shape, local_results.shape[1])

    def _predicting_states(self, deferred: DeferredLogits) -> Tensor:
        """Returns the last hidden state for each of this rank's predictions, `[predictions, width]`."""
        hidden, rows = deferred.hidden.squeeze(0), self._labels.rows
        return hidden if rows is None else hidden[rows.to(hidden.device)]

    def _by_prediction(self, by_position: Tensor, device: torch.device) -> Tensor:
        """Returns the entry of `[batch, seq, ...]` for each of this rank's predictions."""
        labels = self._labels
        slots = torch.zeros_like(labels.targets).index_copy_(0, labels.predictions, labels.own_slots)
        return by_position.flatten(0, 1)[slots.to(by_position.device)].to(device)

    def _aligned(self, teacher: Teacher) -> Teacher:
        """Returns the teacher with a hidden state for each of this rank's predictions. This may be a collective."""
        layout, labels = self._inputs.layout, self._labels
        if not layout.copies and not teacher.layout.copies and layout.ring_spans == teacher.layout.ring_spans:
            return teacher
        by_slot = teacher.layout.send_to(layout, teacher.hidden, labels.labelled_slots)
        hidden = by_slot.new_zeros(len(labels.targets), by_slot.shape[1])
        hidden[labels.predictions.to(hidden.device)] = by_slot
        return replace(teacher, hidden=hidden)

    def _whole_logits(self, deferred: DeferredLogits) -> Tensor:
        """Returns the logits of the whole batch's kept tokens, `[batch, kept, vocabulary]`."""
        layout = self._inputs.layout
        slots = layout.all_slots() if self._inputs.kept_slots is None else self._inputs.kept_slots
        rows_in_shard, places_in_result = layout.find(slots.flatten())
        hidden = deferred.hidden.squeeze(0)
        if layout.copies:
            distinct_rows, copy_of = rows_in_shard.unique(return_inverse=True)
            local_logits = self._tiled_head(deferred).logits(hidden[distinct_rows.to(hidden.device)])
            local_logits = local_logits[copy_of.to(hidden.device)]
        else:
            local_logits = self._tiled_head(deferred).logits(hidden[rows_in_shard.to(hidden.device)])
        logits = assemble(local_logits, places_in_result, slots.numel(), layout.topology.sequence)
        return logits.view(*slots.shape, local_logits.shape[1])


def _call_and_record_errors(function: PerToken, errors: list[Exception], logits: Tensor, *args: Tensor) -> Tensor:
    """Calls a user's function on a tile. If it fails, this returns zeros, so that the rank stays in step."""
    try:
        return function(logits, *args)
    except Exception as error:
        if torch.is_grad_enabled():  # This is the recompute in backward, after which nothing reads `errors`.
            raise
        errors.append(error)
        return logits.new_zeros(len(logits), 1, dtype=accumulation_dtype(logits.dtype))
