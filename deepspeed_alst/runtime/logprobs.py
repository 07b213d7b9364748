"""Per-token results, for losses that users write themselves."""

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
    """`[batch, seq]` on every rank: entry t is log p(labels[t] | the tokens before t). Never holds full logits.

    Entries are 0 where the label is -100, on padding, and at a document's start. `labels` defaults to `input_ids`.
    `engine` may be a prepared model. With `return_entropy`, returns the log-probabilities and the entropies.
    """
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature is {temperature}; use a positive number.")
    query = TokenQuery(Logprobs(temperature, ("entropy",) if return_entropy else ()))
    values = per_token(engine, query, None, {**batch, "input_ids": input_ids, "labels": labels})
    return (values[..., 0].contiguous(), values[..., 1]) if return_entropy else values[..., 0]


def token_losses(
    engine: nn.Module, fn: Callable[..., Tensor], teacher: nn.Module | None = None, **batch: Any
) -> Tensor:
    """`[batch, seq]` on every rank: entry t is `fn` of the logits that predict `labels[t]`. Never holds full logits.

    `fn(logits, labels)` takes a tile's `[tokens, vocabulary]` and `[tokens]`, and returns `[tokens]`. With a prepared
    `teacher`, its logits are a third argument. Entries are 0 where those of `token_logprobs` are.
    """
    if not callable(fn):
        raise ValueError(
            f"token_losses takes a function of logits and labels after the engine, not {type(fn).__name__}."
        )
    return per_token(engine, TokenQuery(functools.partial(_one_column, fn), may_fail=True), teacher, batch)[..., 0]


def per_token(engine: nn.Module, query: TokenQuery, teacher: nn.Module | None, batch: dict[str, Any]) -> Tensor:
    """`[batch, seq, columns]`: the query's answer, moved from each position to the token that it predicts."""
    prepared_of(engine)
    labels = batch.get("input_ids") if batch.get("labels") is None else batch["labels"]
    if labels is None or batch.get("shift_labels") is not None:
        raise ValueError("Per-token results need `labels`, unshifted, or `input_ids` to take them from.")
    mask = batch.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == labels.shape:
        labels = labels.masked_fill(mask.to(labels.device) == 0, IGNORE)
    batch = {key: value for key, value in batch.items() if key != "labels"} | {"return_dict": True}
    if teacher is not None:
        query = replace(query, teacher=_ask_teacher(teacher, engine, batch))
    values = getattr(engine(**batch, labels=labels, **{QUERY: query}), "logits", None)
    if values is None:
        raise ValueError(
            "The module does not return its language model's output. Call this inside its forward, on that model."
        )
    return nn.functional.pad(values[:, :-1], (0, 0, 1, 0))


@torch.no_grad()
def _ask_teacher(teacher: nn.Module, student: nn.Module, batch: dict[str, Any]) -> Teacher:
    its, mine = prepared_of(teacher), prepared_of(student)
    if its.mpu.topology != mine.mpu.topology or its.mpu.has_prompt or mine.mpu.has_prompt:
        raise ValueError(
            "A teacher must have the student's shards. Prepare both with the same size and ring_size, and without a "
            "learned prompt."
        )
    query = TeacherQuery(mine.topology)
    teacher(**{**batch, "use_cache": False, QUERY: query})
    if query.answer is None:
        raise ValueError("The teacher's forward must pass its keyword arguments on to its language model.")
    return query.answer


def _one_column(fn: Callable[..., Tensor], logits: Tensor, labels: Tensor, *teacher_logits: Tensor) -> Tensor:
    wide = accumulation_dtype(logits.dtype)
    losses = fn(logits.to(wide), labels, *(each.to(wide) for each in teacher_logits))
    if not isinstance(losses, Tensor) or losses.shape != labels.shape:
        got = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise ValueError(f"fn must return a loss for each token, shaped {list(labels.shape)}, but returned {got}.")
    return losses.to(wide)[:, None]
