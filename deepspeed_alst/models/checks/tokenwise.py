"""Verifying that a model mixes tokens only where we can follow: in its attention and in its recurrences.

Shards and tiles show all other code only some of the tokens. So with those two made token-wise, the model must give a
token the same logits and gradient whichever tokens it is run with. The check runs on this rank alone, on a few tokens
and stand-in weights, so ZeRO-3 gathers nothing, and a parameter that starts at zero hides nothing.
"""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_alst.attention.sharded import AttentionCall
from deepspeed_alst.devices import autocast, autocast_dtype, without_tf32
from deepspeed_alst.models.checks.own_attention import OwnAttention
from deepspeed_alst.models.checks.stand_ins import (
    WithoutRandomness,
    attend_token_wise,
    stand_in_weights,
    token_wise_stand_ins,
)
from deepspeed_alst.models.intercept.attention import AttentionRoute, intercept_attention
from deepspeed_alst.models.intercept.mixers import has_known_kernels
from deepspeed_alst.models.intercept.recorded import unrecorded
from deepspeed_alst.models.state import other_hooks
from deepspeed_alst.models.structure.parts import HeadKind, find_parts, mixers_of
from deepspeed_alst.trees import tensors_in, token_dim
from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.upstream.transformers import with_loss_function
from deepspeed_alst.zero.hooks import without_zero_hooks

_TOKENS = 11
_HALVES = slice(0, None, 2), slice(1, None, 2)  # Every token gets other neighbours, another index and another length.
_TOLERANCE, _TOLERANCE_IN_HALF_PRECISION = 1e-3, 0.1
_JUMP = 8  # times the largest error so far
_LIBRARIES = ("transformers.", "peft.", "accelerate.", "deepspeed.", "deepspeed_alst.")


class Checked(NamedTuple):
    """What the check has found of a model that passes it."""

    obstacle: str | None = None  # a fault inside a mixer, which must then run on the gathered sequence
    draws_random: bool = False  # as with dropout


def check_token_wise(
    model: PreTrainedModel, forward: Callable[..., Any], arguments: Callable[[Tensor, Tensor], Mapping[str, Any]]
) -> Checked:
    """Raises `ValueError`, naming the first module at fault. `arguments(ids, positions)` makes a call of `forward`."""
    weight, operators = next(model.get_input_embeddings().parameters()), WithoutRandomness()

    def find(inside_mixers: bool) -> str | None:
        check = functools.partial(_Check, model, forward, arguments, operators)
        try:
            return check(torch.float32, None).fault(inside_mixers)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # Some code works only in the precision that it trains in. Any other error comes again.
            return check(weight.dtype, autocast_dtype(weight.device)).fault(inside_mixers)

    obstacle = None
    if any(has_known_kernels(mixer) for layer in find_parts(model).layers for mixer in mixers_of(layer)):
        try:
            if not (fault := find(inside_mixers=True)):
                return Checked(None, operators.drew_random)
            obstacle = f"{fault} mixes tokens"
        except (ValueError, TypeError) as error:
            obstacle = str(error)
    if fault := find(inside_mixers=False):
        raise ValueError(
            f"{fault} mixes tokens. Using their number or their index counts too, as it would see only a shard or "
            "a tile. Make it token-wise, and attend only through transformers' attention interface."
        )
    return Checked(obstacle, operators.drew_random)


def hooks_that_see_tiles(model: PreTrainedModel) -> list[str]:
    """The modules inside decoder layers that have a hook of the user's."""
    inside = {part for layer in find_parts(model).layers for part in layer.modules() if part is not layer}
    return [
        name
        for name, part in model.named_modules()
        for hook in (other_hooks(part).values() if part in inside else ())
        if not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_LIBRARIES)
    ]


@dataclass
class _Run:
    """Tensors are `[tokens, ...]`. `outputs` has those of each module, in the order of their calls."""

    logits: Tensor
    gradient: Tensor | None  # at the embeddings, of the first half's logits
    outputs: dict[str, Tensor] = field(default_factory=dict)


class _Check:
    def __init__(
        self,
        model: PreTrainedModel,
        forward: Callable[..., Any],
        arguments: Callable[[Tensor, Tensor], Mapping[str, Any]],
        operators: WithoutRandomness,
        dtype: torch.dtype,
        autocast_to: torch.dtype | None,
    ) -> None:
        self._model, self._forward, self._arguments, self._dtype = model, forward, arguments, dtype
        self._parts, self._embedding = find_parts(model), model.get_input_embeddings()
        self._device = next(self._embedding.parameters()).device
        self._own_attention = OwnAttention(model)
        self._operators, self._autocast, self._asked_for_loss = operators, autocast_to, False

    def fault(self, inside_mixers: bool) -> str | None:
        with_grad = torch.is_grad_enabled()
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(with_grad))
            stack.enter_context(stand_in_weights(self._model, self._dtype, self._device))
            stack.enter_context(without_zero_hooks([self._model]))
            stack.enter_context(token_wise_stand_ins(self._parts, _TOKENS - 1, inside_mixers))
            stack.enter_context(with_loss_function(self._model, self._no_loss))
            stack.enter_context(autocast(self._device, self._autocast))
            stack.enter_context(without_tf32())
            stack.enter_context(unrecorded())
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            # A hook may act on its first call only, and rounding may tip a choice. A fault shows on other tokens too.
            return self._first_fault(seed=0) and self._first_fault(seed=1)

    def _attend(self, call: AttentionCall) -> Tensor:
        self._operators.drew_random |= bool(call.softmax.dropout)
        return attend_token_wise(call)

    def _no_loss(self, *args: Any, **kwargs: Any) -> Tensor:
        self._asked_for_loss = True
        return torch.zeros((), device=self._device)

    def _first_fault(self, seed: int) -> str | None:
        vocabulary = whole_shape(next(self._embedding.parameters()))[0]
        generator = torch.Generator().manual_seed(seed)
        ids = torch.randint(min(3, vocabulary - 1), min(vocabulary, 100), (_TOKENS,), generator=generator)
        if self._parts.head_kind is HeadKind.POOLED:  # It would skip a padding token.
            padding = getattr(self._model.config.get_text_config(), "pad_token_id", None)
            ids = ids if padding is None else ids.masked_fill(ids == padding, padding - 1)
        whole = self._run(ids, slice(None), _HALVES[0])
        for half, seeded in zip(_HALVES, (slice(None), None), strict=True):
            part = self._run(ids, half, seeded)
            rough = self._operators.saw_half_precision
            tolerance, noise = _TOLERANCE_IN_HALF_PRECISION if rough else _TOLERANCE, 0.0
            if (final := _error(whole.logits[half], part.logits)) > tolerance:
                errors = {
                    n: _error(out[half], part.outputs[n]) for n, out in whole.outputs.items() if n in part.outputs
                }
                for name, error in [*errors.items(), (None, final)]:
                    # In half precision, rounding grows past any tolerance over many layers. A fault is a jump.
                    if error > max(tolerance, _JUMP * noise * rough):
                        return f"The module {name}, or a hook on it or the code before it," if name else "The model"
                    noise = max(noise, error)
            if whole.gradient is not None:
                mine = whole.gradient[half].nan_to_num(0, 0, 0)  # Values that are not finite are the guard's to report.
                allowed = max(tolerance, _JUMP * final * rough)
                if mine.any() if part.gradient is None else _error(mine, part.gradient) > allowed:
                    return "The backward pass of the model, or a hook in it,"
        return None

    def _run(self, ids: Tensor, tokens: slice, seeded: slice | None) -> _Run:
        """The model on some of the tokens. The logits of the `seeded` ones among these get a gradient."""
        ids, positions = (part[None, tokens].to(self._device) for part in (ids, torch.arange(len(ids))))
        outputs: dict[str, Tensor] = {}
        nudges: list[Tensor] = []
        scores: list[Tensor] = []
        self._operators.saw_half_precision = False

        def nudge(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            nudges.append(torch.zeros_like(output, requires_grad=True))
            return output + nudges[-1]

        def record(name: str, output: Any) -> None:
            for tensor in tensors_in(output)[:1]:
                if tensor.is_floating_point() and (dim := token_dim(tensor, ids.shape[1])) is not None:
                    outputs.setdefault(name, tensor.detach().movedim(dim, 0).clone())

        with ExitStack() as stack:
            route = AttentionRoute(self._attend, positions, observe=self._own_attention.compare)
            stack.enter_context(intercept_attention(self._parts.configs, route))
            stack.enter_context(self._embedding.register_forward_hook(nudge, prepend=True))
            for name, part in list(self._model.named_modules())[1:]:
                stack.enter_context(part.register_forward_hook(lambda _, __, output, name=name: record(name, output)))
            stack.enter_context(self._parts.head.register_forward_hook(lambda _, __, output: scores.append(output)))
            stack.enter_context(self._operators)
            output = self._forward(**self._arguments(ids, positions))
            logits = self._per_token(output, scores)
            if self._asked_for_loss and output.loss.nan_to_num(0, 0, 0) and output.get("aux_loss") is None:
                raise ValueError(
                    "The model's forward adds a term of its own to the loss, which each rank would compute from its "
                    "shard. Compute it from the model's results instead, such as its hidden_states."
                )
            if seeded is None or not (nudges and logits.requires_grad):
                return _Run(logits.detach(), None, outputs)
            weights = torch.arange(logits.shape[1], device=self._device).sin()
            (gradient,) = torch.autograd.grad((logits[seeded] * weights).sum(), nudges[:1])
        return _Run(logits.detach(), gradient[0], outputs)

    def _per_token(self, output: Any, scores: list[Tensor]) -> Tensor:
        """`[tokens, ...]`. `scores` are the results of the head's calls."""
        kind = self._parts.head_kind
        if kind in (HeadKind.LANGUAGE, HeadKind.NONE):
            return output["logits" if kind is HeadKind.LANGUAGE else "last_hidden_state"][0]
        if len(scores) == 1 and scores[0].dim() == 3:
            expected = scores[0][:, -1] if kind is HeadKind.POOLED else scores[0]
            if _error(output.logits, expected) == 0:
                return scores[0][0]
        raise ValueError(
            f"The logits of {type(self._model).__name__} are not its head's results for each token, or for the last "
            "one. Wrap AutoModel in your own module, and pool there."
        )


def _error(got: Tensor, expected: Tensor) -> float:
    """That of the worst token, relative to the mean size of a token's values."""
    if got.shape != expected.shape:
        return math.inf
    got, expected = (part.reshape(len(part), -1).float().nan_to_num(0, 0, 0) for part in (got, expected))
    return float((got - expected).norm(dim=1).max() / expected.norm(dim=1).mean().clamp(min=1e-30))
