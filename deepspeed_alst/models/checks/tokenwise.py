"""Checks that a model mixes tokens only where a sharded pass can follow: in its attention and its recurrences.

Shards and tiles show all other code only some of the tokens. So once those two are made token-wise, the model must give
a token the same logits and gradient whichever other tokens it is run with. The check runs on this rank alone, on a few
tokens and stand-in weights. So ZeRO-3 gathers nothing, and a parameter that starts at zero hides nothing.
"""

import functools
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from deepspeed_alst.devices import autocast, autocast_dtype, without_tf32
from deepspeed_alst.models.checks.stand_ins import WithoutRandomness, stand_in_weights, token_wise_stand_ins
from deepspeed_alst.models.checks.trial import (
    MakeArguments,
    TrialResult,
    TrialRunner,
    worst_token_error,
    zero_nonfinite,
)
from deepspeed_alst.models.intercept.mixers import has_known_kernels
from deepspeed_alst.models.intercept.recorded import unrecorded
from deepspeed_alst.models.structure.parts import HeadKind, find_parts, mixers_of, padding_id_of
from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.upstream.transformers import with_loss_function
from deepspeed_alst.zero.hooks import without_zero_hooks

_TOKENS = 11
# In a run on only the even or only the odd tokens, a token has other neighbours, another index and another length.
_EVEN_TOKENS = slice(0, None, 2)
_ODD_TOKENS = slice(1, None, 2)
_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 0.1
_JUMP_FACTOR = 8
# Powers of two change no rounding.
_TINY_LOSS = 2.0**-40
_LARGE_LOSS = -(2.0**10)
_Result = TypeVar("_Result")


class CheckResult(NamedTuple):
    """A `CheckResult` holds what the token-wise check has learned about a model that passes it."""

    mixer_obstacle: str | None  # This describes a fault inside a mixer. Mixers must then run on the gathered sequence.
    draws_random: bool  # The model draws random numbers, as it does with dropout.


def check_token_wise(model: PreTrainedModel, forward: Callable[..., Any], make_arguments: MakeArguments) -> CheckResult:
    """Raises `ValueError`, naming the first module at fault, if `forward` mixes tokens outside attention and mixers."""
    operators = WithoutRandomness()
    make_runner = functools.partial(TrialRunner, model, forward, make_arguments, operators)

    # Mixers can be sharded only if their code around the convolutions and scans is token-wise too.
    mixer_obstacle = None
    if any(has_known_kernels(mixer) for layer in find_parts(model).layers for mixer in mixers_of(layer)):
        try:
            culprit = _find_culprit(model, make_runner, inside_mixers=True)
        except (ValueError, TypeError) as error:
            mixer_obstacle = str(error)
        else:
            if culprit is None:
                return CheckResult(mixer_obstacle=None, draws_random=operators.drew_random)
            mixer_obstacle = f"{culprit} mixes tokens"

    culprit = _find_culprit(model, make_runner, inside_mixers=False)
    if culprit is not None:
        raise ValueError(
            f"{culprit} mixes tokens. Using their number or their index counts too, as it would see only a shard or "
            "a tile. Make it token-wise, and attend only through transformers' attention interface."
        )
    return CheckResult(mixer_obstacle=mixer_obstacle, draws_random=operators.drew_random)


def has_linear_backward(
    model: PreTrainedModel, forward: Callable[..., Any], make_arguments: MakeArguments, inside_mixers: bool
) -> bool:
    """Tells whether backward is linear in the gradient, as it is unless a hook or a function clips or normalizes one.

    Only then may the gradients of a token's copies be added before they pass through the model.
    """
    make_runner = functools.partial(TrialRunner, model, forward, make_arguments, WithoutRandomness())
    return _run_trial(model, make_runner, inside_mixers, _gradient_scales)


def _find_culprit(model: PreTrainedModel, make_runner: Callable[[], TrialRunner], inside_mixers: bool) -> str | None:
    """Returns the code that mixes tokens, worded as the subject of a sentence, or None if there is none."""

    def compare_twice(runner: TrialRunner) -> str | None:
        if _compare_with_halves(runner, seed=0) is None:
            return None
        # A hook may act on its first call only, and rounding may tip a choice. A real fault shows on other tokens too.
        return _compare_with_halves(runner, seed=1)

    return _run_trial(model, make_runner, inside_mixers, compare_twice)


def _run_trial(
    model: PreTrainedModel,
    make_runner: Callable[[], TrialRunner],
    inside_mixers: bool,
    trial: Callable[[TrialRunner], _Result],
) -> _Result:
    """Returns the result of `trial` on stand-in weights, in fp32 if the model can run in that."""
    weight = next(model.get_input_embeddings().parameters())
    try:
        return _run_in_precision(trial, make_runner(), inside_mixers, torch.float32, autocast_to=None)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # Some code works only in the precision that it trains in. Any other error will come again.
        return _run_in_precision(trial, make_runner(), inside_mixers, weight.dtype, autocast_dtype(weight.device))


def _run_in_precision(
    trial: Callable[[TrialRunner], _Result],
    runner: TrialRunner,
    inside_mixers: bool,
    dtype: torch.dtype,
    autocast_to: torch.dtype | None,
) -> _Result:
    is_grad_enabled = torch.is_grad_enabled()  # Leaving inference mode would turn gradients on.
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(is_grad_enabled))
        stack.enter_context(stand_in_weights(runner.model, dtype, runner.device))
        stack.enter_context(without_zero_hooks([runner.model]))
        stack.enter_context(token_wise_stand_ins(runner.parts, _TOKENS - 1, inside_mixers))
        stack.enter_context(with_loss_function(runner.model, runner.zero_loss))
        stack.enter_context(autocast(runner.device, autocast_to))
        stack.enter_context(without_tf32())
        stack.enter_context(unrecorded())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        return trial(runner)


def _gradient_scales(runner: TrialRunner) -> bool:
    """Tells whether a tiny loss, never clipped, and a large one of the other sign get the same gradient, scaled."""
    ids, positions = _random_ids(runner, seed=0), torch.arange(_TOKENS)
    tiny = runner.run(ids, positions, backward_from=slice(None), loss_scale=_TINY_LOSS)
    large = runner.run(ids, positions, backward_from=slice(None), loss_scale=_LARGE_LOSS)
    if tiny.embedding_gradient is None or large.embedding_gradient is None:
        return True
    error = worst_token_error(tiny.embedding_gradient / _TINY_LOSS, large.embedding_gradient / _LARGE_LOSS)
    return error <= _allowed_error(large, earlier_error=0.0)


def _compare_with_halves(runner: TrialRunner, seed: int) -> str | None:
    """Runs some tokens together, then the even and the odd ones apart. Returns the culprit if the results differ.

    Backward starts from the logits of the even tokens only, so the odd tokens must get no gradient.
    """
    ids = _random_ids(runner, seed)
    positions = torch.arange(_TOKENS)
    together = runner.run(ids, positions, backward_from=_EVEN_TOKENS)
    even = runner.run(ids[_EVEN_TOKENS], positions[_EVEN_TOKENS], backward_from=slice(None))
    culprit = _compare(together, even, _EVEN_TOKENS)
    if culprit is not None:
        return culprit
    odd = runner.run(ids[_ODD_TOKENS], positions[_ODD_TOKENS], backward_from=None)
    return _compare(together, odd, _ODD_TOKENS)


def _random_ids(runner: TrialRunner, seed: int) -> Tensor:
    vocabulary = whole_shape(next(runner.model.get_input_embeddings().parameters()))[0]
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(min(3, vocabulary - 1), min(vocabulary, 100), (_TOKENS,), generator=generator)
    if runner.parts.head_kind is HeadKind.POOLED:
        padding_id = padding_id_of(runner.model)
        if padding_id is not None:  # A pooled head would skip a padding token.
            ids = ids.masked_fill(ids == padding_id, padding_id - 1)
    return ids


def _compare(together: TrialResult, apart: TrialResult, tokens: slice) -> str | None:
    """Returns the culprit if the `tokens` of the run `together` got other results than in their run `apart`."""
    logits_error = worst_token_error(together.logits[tokens], apart.logits)
    if logits_error > _allowed_error(apart, earlier_error=0.0):
        culprit = _first_module_at_fault(together, apart, tokens, logits_error)
        if culprit is not None:
            return culprit

    if together.embedding_gradient is None:
        return None
    gradient = zero_nonfinite(together.embedding_gradient[tokens])
    if apart.embedding_gradient is None:
        differs = bool(gradient.any())
    else:
        differs = worst_token_error(gradient, apart.embedding_gradient) > _allowed_error(apart, logits_error)
    return "The backward pass of the model, or a hook in it," if differs else None


def _first_module_at_fault(together: TrialResult, apart: TrialResult, tokens: slice, logits_error: float) -> str | None:
    """Finds where an error in the logits began. Returns None if rounding explains it."""
    earlier_error = 0.0
    for name, output in together.module_outputs.items():
        if name in apart.module_outputs:
            error = worst_token_error(output[tokens], apart.module_outputs[name])
            if error > _allowed_error(apart, earlier_error):
                return f"The module {name}, or a hook on it or the code before it,"
            earlier_error = max(earlier_error, error)
    return "The model" if logits_error > _allowed_error(apart, earlier_error) else None


def _allowed_error(result: TrialResult, earlier_error: float) -> float:
    """Returns the largest error that rounding explains, given the largest error at any earlier point in the model."""
    if not result.used_half_precision:
        return _TOLERANCE
    # In half precision, rounding grows past any tolerance over many layers. So only a jump counts as a fault.
    return max(_HALF_PRECISION_TOLERANCE, _JUMP_FACTOR * earlier_error)
