"""Reads from a model call what its head is to compute: the labels, and the tokens that get logits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import slice_logits_to_keep

from deepspeed_alst.batch.documents import IGNORE, Documents, like
from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.models.structure.parts import HeadKind, is_unquantized
from deepspeed_alst.upstream.deepspeed import whole_shape


@dataclass(frozen=True)
class TokenLabels:
    """`TokenLabels` list what this rank's head predicts. The loss is the weighted sum over all ranks, over `divisor`.

    A plain batch has one prediction for each row of the shard. A shared token has one for each of its targets.
    All tensors are on the CPU.

    Attributes:
        rows: The row of the shard that makes each prediction, or None if there is one prediction for each row.
        targets: The token that each prediction is scored on, or `IGNORE`.
        weights: The weight of each prediction's loss.
        labelled_slots: The whole batch's slots that have a target.
        own_slots: Those of them that this rank owns.
        predictions: The index of the prediction for each of `own_slots`.
        count: The whole batch's number of labelled tokens, or of labelled documents if each is averaged alone.
    """

    rows: Tensor | None
    targets: Tensor
    weights: Tensor
    labelled_slots: Tensor
    own_slots: Tensor
    predictions: Tensor
    count: int
    divisor: int | Tensor


@dataclass(frozen=True)
class Labels:
    """`Labels` say what the head is to compute in one call. A field that does not apply is None."""

    tokens: TokenLabels | None = None  # These are a language model's labels.
    classes: Tensor | None = None  # These are a classifier's labels, for the whole batch.
    kept_slots: Tensor | None = None  # Only the tokens in these slots get logits. None means that all tokens do.


def read_token_labels(
    call: Mapping[str, Any],
    documents: Documents,
    layout: Layout,
    reduction: str,
    vocabulary: int | None,
    merges_copies: bool,
) -> Labels:
    """Reads a language model's `labels` or `shift_labels`, its `num_items_in_batch` and its `logits_to_keep`.

    With `merges_copies`, the copies of a token that have the same target make one prediction.
    """
    kept_slots = _kept_slots(call.get("logits_to_keep", 0), layout)
    if "labels" not in call and "shift_labels" not in call:
        return Labels(kept_slots=kept_slots)
    if kept_slots is not None and kept_slots.shape != documents.real.shape:
        raise ValueError("logits_to_keep cannot be combined with labels. Set unwanted labels to -100 instead.")

    targets = documents.targets(call)
    check_token_ids(targets[targets != IGNORE], "labels", vocabulary, hint=", or -100 to skip")
    weights, count = documents.weights(targets, reduction)
    labelled_slots = (targets != IGNORE).flatten().nonzero().flatten()
    own_rows, own = layout.find(labelled_slots)
    own_slots = labelled_slots[own]
    own_targets = targets.flatten()[own_slots]

    rows: Tensor | None
    if not layout.copies:
        rows, predictions = None, own_rows
    elif merges_copies:
        row_stride = int(targets.max()) + 1
        distinct, predictions = (own_rows * row_stride + own_targets).unique(return_inverse=True)
        rows = distinct // row_stride
    else:
        rows, predictions = own_rows, torch.arange(len(own_rows))
    prediction_count = layout.shard_length if rows is None else len(rows)
    tokens = TokenLabels(
        rows=rows,
        targets=torch.full((prediction_count,), IGNORE).index_copy_(0, predictions, own_targets),
        weights=weights.new_zeros(prediction_count).index_add_(0, predictions, weights.flatten()[own_slots]),
        labelled_slots=labelled_slots,
        own_slots=own_slots,
        predictions=predictions,
        count=count,
        divisor=_divisor(count, call.get("num_items_in_batch")),
    )
    return Labels(tokens=tokens, kept_slots=kept_slots)


def read_class_labels(
    call: Mapping[str, Any], documents: Documents, kind: HeadKind, padding_id: int | None, device: torch.device
) -> Labels:
    """Reads a classifier's `labels`. A pooled head scores only the last token of each row."""
    classes = call["labels"].to(device) if "labels" in call else None
    if kind is HeadKind.POOLED:
        return Labels(classes=classes, kept_slots=documents.last_tokens(call.get("input_ids"), padding_id))
    if "labels" in call:
        documents.check_padding(like(call["labels"], documents.real, "labels"))
    return Labels(classes=classes)


def vocabulary_of(head: nn.Module) -> int | None:
    """Returns the number of logits that the head gives a token, or None if the head does not tell."""
    if not hasattr(head, "out_features"):
        return None
    # PEFT gives a tied copy of the head its sizes in the wrong order, so an unquantized weight is the better source.
    # It is found among the parameters because ZeRO-3 would gather a weight that is looked up by name.
    matrix = next((weight for weight in head.parameters() if len(whole_shape(weight)) == 2), None)
    if matrix is not None and is_unquantized(matrix):
        return whole_shape(matrix)[0]
    return getattr(head, "out_features", None)


def check_token_ids(ids: Tensor, argument: str, vocabulary: int | None, hint: str = "") -> None:
    """Raises `ValueError` unless all `ids`, which come from the call's `argument`, lie in the vocabulary."""
    if ids.is_floating_point():
        raise ValueError(f"{argument} must hold integers, not {ids.dtype}.")
    outside = ids[(ids < 0) | (ids >= (vocabulary or torch.inf))]
    if len(outside):
        raise ValueError(
            f"{argument} holds {int(outside[0])}, outside the model's vocabulary of {vocabulary}. "
            f"Use ids from 0 up{hint}, and check that the tokenizer belongs to this model."
        )


def _kept_slots(logits_to_keep: Any, layout: Layout) -> Tensor | None:
    """Returns the slots that `logits_to_keep` selects, or None if it selects all of them in order."""
    if isinstance(logits_to_keep, Tensor):
        logits_to_keep = logits_to_keep.cpu()
    all_slots = layout.all_slots()
    # transformers' function takes hidden states, so the slots pose as states of width 1.
    kept_slots = slice_logits_to_keep(all_slots[..., None], logits_to_keep)[..., 0]
    return None if torch.equal(kept_slots, all_slots) else kept_slots


def _divisor(count: int, num_items_in_batch: int | Tensor | None) -> int | Tensor:
    if not count:
        return 1
    if num_items_in_batch is None:
        return count
    if not num_items_in_batch > 0:
        raise ValueError(f"num_items_in_batch is {num_items_in_batch}, but this batch alone has {count} labels.")
    return num_items_in_batch
