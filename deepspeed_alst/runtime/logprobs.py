"""Computes per-token results without whole logits, for losses that users write themselves."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.devices import accumulation_dtype
from deepspeed_alst.loss.head import Teacher
from deepspeed_alst.loss.logprobs import Logprobs
from deepspeed_alst.models.forward.prepared import prepared_of
from deepspeed_alst.models.queries import QUERY, TeacherQuery, TokenQuery


def token_logprobs(
    engine: nn.Module,
    input_ids: Tensor | None = None,
    labels: Tensor | None = None,
    *,
    temperature: float = 1.0,
    return_entropy: bool = False,
    **batch: Any,
) -> Any:
    """Returns `[batch, seq]` on every rank, where entry t is log p(labels[t] | the tokens before t).

    Entries are 0 where the label is -100, on padding, and at a document's start. `labels` defaults to `input_ids`.
    `engine` may be a prepared model. With `return_entropy`, the result is a pair: the log-probabilities and the
    entropies. Whole logits are never held.
    """
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature is {temperature}; use a positive number.")
    statistics = ("entropy",) if return_entropy else ()
    query = TokenQuery(Logprobs(temperature, statistics))
    values = query_tokens(engine, query, {**batch, "input_ids": input_ids, "labels": labels})
    if return_entropy:
        return values[..., 0].contiguous(), values[..., 1]
    return values[..., 0]


def token_losses(
    engine: nn.Module, fn: Callable[..., Tensor], teacher: nn.Module | None = None, **batch: Any
) -> Tensor:
    """Returns `[batch, seq]` on every rank, where entry t is `fn` of the logits that predict `labels[t]`.

    `fn(logits, labels)` takes a tile's `[tokens, vocabulary]` and `[tokens]`, and returns `[tokens]`. With a prepared
    `teacher`, the teacher's logits are a third argument. Entries are 0 where the label is -100, on padding, and at a
    document's start. Whole logits are never held.
    """
    if not callable(fn):
        raise ValueError(
            f"token_losses takes a function of logits and labels after the engine, not {type(fn).__name__}."
        )
    query = TokenQuery(functools.partial(_call_user_function, fn), may_fail=True)
    return query_tokens(engine, query, batch, teacher)[..., 0]


def query_tokens(
    engine: nn.Module, query: TokenQuery, batch: dict[str, Any], teacher: nn.Module | None = None
) -> Tensor:
    """Runs the model with `query`, and returns the answer as `[batch, seq, columns]`, aligned with the labels."""
    prepared_of(engine)  # This raises for a model that is not prepared.
    labels = _labels_without_padding(batch)
    inputs = {key: value for key, value in batch.items() if key != "labels"}
    inputs["return_dict"] = True
    if teacher is not None:
        query = replace(query, teacher=_run_teacher(teacher, engine, inputs))
    output = engine(**inputs, labels=labels, **{QUERY: query})
    values = getattr(output, "logits", None)
    if values is None:
        raise ValueError(
            "The module does not return its language model's output. Call this inside its forward, on that model."
        )
    # Position t predicts token t + 1, so the values move one place to the right.
    return nn.functional.pad(values[:, :-1], (0, 0, 1, 0))


def _labels_without_padding(batch: dict[str, Any]) -> Tensor:
    """Returns the batch's labels, or else its token ids, with -100 wherever the attention mask is 0."""
    labels = batch.get("labels")
    if labels is None:
        labels = batch.get("input_ids")
    if labels is None or batch.get("shift_labels") is not None:
        raise ValueError("Per-token results need `labels`, unshifted, or `input_ids` to take them from.")
    mask = batch.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == labels.shape:
        labels = labels.masked_fill(mask.to(labels.device) == 0, IGNORE)
    return labels


@torch.no_grad()
def _run_teacher(teacher: nn.Module, student: nn.Module, inputs: dict[str, Any]) -> Teacher:
    """Runs the teacher on the student's shards, and returns what is needed to make its logits tile by tile."""
    prepared_teacher, prepared_student = prepared_of(teacher), prepared_of(student)
    teacher_mpu, student_mpu = prepared_teacher.mpu, prepared_student.mpu
    if teacher_mpu.topology != student_mpu.topology or teacher_mpu.has_prompt or student_mpu.has_prompt:
        raise ValueError(
            "A teacher must have the student's shards. Prepare both with the same size and ring_size, and without a "
            "learned prompt."
        )
    query = TeacherQuery(prepared_student.topology)
    teacher(**{**inputs, "use_cache": False, QUERY: query})
    if query.answer is None:
        raise ValueError("The teacher's forward must pass its keyword arguments on to its language model.")
    return query.answer


def _call_user_function(fn: Callable[..., Tensor], logits: Tensor, labels: Tensor, *teacher_logits: Tensor) -> Tensor:
    """Calls `fn` on one tile, in fp32 or wider, and returns its checked result as `[tokens, 1]`."""
    dtype = accumulation_dtype(logits.dtype)
    losses = fn(logits.to(dtype), labels, *(tensor.to(dtype) for tensor in teacher_logits))
    if not isinstance(losses, Tensor) or losses.shape != labels.shape:
        returned = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise ValueError(f"fn must return a loss for each token, shaped {list(labels.shape)}, but returned {returned}.")
    return losses.to(dtype)[:, None]
