"""Runs a model on a few tokens, with attention made token-wise, and records what the token-wise check compares."""

import functools
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_alst.attention.call import AttentionCall
from deepspeed_alst.models.checks.own_attention import OwnAttentionCheck
from deepspeed_alst.models.checks.stand_ins import WithoutRandomness, attend_token_wise
from deepspeed_alst.models.intercept.attention import AttentionRoute, intercept_attention
from deepspeed_alst.models.structure.parts import HeadKind, find_parts
from deepspeed_alst.trees import tensors_in, token_dim

# Takes token ids and positions, each `[1, tokens]`, and returns the arguments for a call of the model on them.
MakeArguments = Callable[[Tensor, Tensor], Mapping[str, Any]]


@dataclass(frozen=True)
class TrialResult:
    """A `TrialResult` holds what one run of the model gave. All its tensors are `[tokens, ...]`."""

    logits: Tensor  # A classifier has its scores here, and a bare decoder its last hidden states.
    embedding_gradient: Tensor | None
    module_outputs: dict[str, Tensor]  # These are by module name, in the order in which the modules returned.
    used_half_precision: bool


class TrialRunner:
    """A `TrialRunner` runs the model's own `forward` on a few tokens. It must be made before attention is intercepted.

    The caller puts `zero_loss` in the place of the model's loss function, so any other loss is a term of the model's.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        forward: Callable[..., Any],
        make_arguments: MakeArguments,
        operators: WithoutRandomness,
    ) -> None:
        self.model = model
        self.parts = find_parts(model)
        self.device = next(model.get_input_embeddings().parameters()).device
        self._forward = forward
        self._make_arguments = make_arguments
        self._operators = operators
        self._own_attention = OwnAttentionCheck(model)
        self._has_called_loss_function = False

    def zero_loss(self, *args: Any, **kwargs: Any) -> Tensor:
        self._has_called_loss_function = True
        return torch.zeros((), device=self.device)

    def run(self, ids: Tensor, positions: Tensor, backward_from: slice | None, loss_scale: float = 1.0) -> TrialResult:
        """Runs the model on `[tokens]` ids and positions, then backward from the logits at `backward_from`."""
        ids = ids[None].to(self.device)
        positions = positions[None].to(self.device)
        recorder = _Recorder(ids.shape[1])
        route = AttentionRoute(self._attend, positions, observe=self._own_attention.compare)
        self._operators.saw_half_precision = False
        with ExitStack() as stack:
            stack.enter_context(intercept_attention(self.parts.configs, route))
            recorder.hook(stack, self.model, self.parts.head)
            stack.enter_context(self._operators)

            output = self._forward(**self._make_arguments(ids, positions))
            logits = self._per_token_results(output, recorder.head_outputs)
            self._check_no_own_loss(output)

            gradient = None
            if backward_from is not None and recorder.embedding_probes and logits.requires_grad:
                column_weights = torch.arange(logits.shape[1], device=self.device).sin()
                objective = (logits[backward_from] * column_weights).sum() * loss_scale
                (batch_gradient,) = torch.autograd.grad(objective, recorder.embedding_probes[0])
                gradient = batch_gradient[0]
        return TrialResult(
            logits=logits.detach(),
            embedding_gradient=gradient,
            module_outputs=recorder.module_outputs,
            used_half_precision=self._operators.saw_half_precision,
        )

    def _attend(self, call: AttentionCall) -> Tensor:
        if call.softmax.dropout:
            self._operators.drew_random = True
        return attend_token_wise(call)

    def _check_no_own_loss(self, output: Any) -> None:
        """Raises `ValueError` if the model adds anything to its loss function's result, other than a router's term."""
        if self._has_called_loss_function and zero_nonfinite(output.loss) != 0 and output.get("aux_loss") is None:
            raise ValueError(
                "The model's forward adds a term of its own to the loss, which each rank would compute from its "
                "shard. Compute it from the model's results instead, such as its hidden_states."
            )

    def _per_token_results(self, output: Any, head_outputs: list[Tensor]) -> Tensor:
        """Returns the model's result for each token, `[tokens, ...]`."""
        kind = self.parts.head_kind
        if kind is HeadKind.LANGUAGE:
            return output["logits"][0]
        if kind is HeadKind.NONE:
            return output["last_hidden_state"][0]
        if len(head_outputs) == 1 and head_outputs[0].dim() == 3:
            scores = head_outputs[0]
            expected_logits = scores[:, -1] if kind is HeadKind.POOLED else scores
            if worst_token_error(output.logits, expected_logits) == 0:
                return scores[0]
        raise ValueError(
            f"The logits of {type(self.model).__name__} are not its head's results for each token, or for the last "
            "one. Wrap AutoModel in your own module, and pool there."
        )


class _Recorder:
    """A `_Recorder` hooks a model's modules for one run on `length` tokens, and keeps what they return."""

    def __init__(self, length: int) -> None:
        self._length = length
        self.module_outputs: dict[str, Tensor] = {}
        self.head_outputs: list[Tensor] = []
        # Zeros that are added to the embeddings. They get the embeddings' gradient, though no weight is trained.
        self.embedding_probes: list[Tensor] = []

    def hook(self, stack: ExitStack, model: PreTrainedModel, head: nn.Module) -> None:
        stack.enter_context(model.get_input_embeddings().register_forward_hook(self._add_probe, prepend=True))
        for name, module in model.named_modules():
            if module is not model:
                stack.enter_context(module.register_forward_hook(functools.partial(self._record_output, name)))
        stack.enter_context(head.register_forward_hook(self._record_head_output))

    def _add_probe(self, module: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
        probe = torch.zeros_like(embeddings, requires_grad=True)
        self.embedding_probes.append(probe)
        return embeddings + probe

    def _record_output(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        tensors = tensors_in(output)
        if not tensors or not tensors[0].is_floating_point():
            return
        dim = token_dim(tensors[0], self._length)
        if dim is not None:
            self.module_outputs.setdefault(name, tensors[0].detach().movedim(dim, 0).clone())

    def _record_head_output(self, module: nn.Module, args: Any, output: Tensor) -> None:
        self.head_outputs.append(output)


def worst_token_error(got: Tensor, expected: Tensor) -> float:
    """Returns the largest distance between two `[tokens, ...]` tensors at any token, over a token's mean norm."""
    if got.shape != expected.shape:
        return math.inf
    got = zero_nonfinite(got.reshape(len(got), -1).float())
    expected = zero_nonfinite(expected.reshape(len(expected), -1).float())
    return float((got - expected).norm(dim=1).max() / expected.norm(dim=1).mean().clamp(min=1e-30))


def zero_nonfinite(tensor: Tensor) -> Tensor:
    """Hides NaN and infinity from the check. Reporting them is the job of the guard."""
    return tensor.nan_to_num(nan=0, posinf=0, neginf=0)
