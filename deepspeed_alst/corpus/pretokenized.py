"""This module reads rows that already hold `input_ids`, with their labels, masks and document boundaries."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.corpus.fields import FIELDS, LABEL_MASKS, list_value

# A field of such a name looks as if it should change the labels.
_LABEL_LIKE_NAME = re.compile(r"shift_labels|(?!special_tokens)\w+_masks?")
_INT64_LIMIT = 2**63


def read_token_ids(fields: Mapping[str, Any], vocabulary: int, notes: list[str]) -> list[np.ndarray]:
    """Returns the row's documents without padding, each as `[tokens, 2]` ids and labels.

    Warnings for the user are added to `notes`.
    """
    for name in sorted(fields.keys() - FIELDS):
        if _LABEL_LIKE_NAME.fullmatch(name):
            notes.append(
                f"Rows whose `{name}` is not applied (only `labels` and masks such as --columns loss_mask=NAME are)"
            )
    ids = _integers(fields, "input_ids")
    labels = _labels(fields, ids)
    unpadded = _unpadded_indices(fields, len(ids))
    tokens = np.stack([ids, labels], axis=1)[unpadded]
    _check_vocabulary(tokens, vocabulary)
    if _seem_shifted(ids, labels):
        notes.append("Rows whose labels seem shifted already, and are shifted again (put each at its own token)")
    return np.split(tokens.astype(np.int32), _document_starts(fields, len(ids), unpadded))


def _labels(fields: Mapping[str, Any], ids: np.ndarray) -> np.ndarray:
    if "labels" in fields:
        labels = _integers(fields, "labels", len(ids))
    else:
        labels = ids.copy()
    for name in LABEL_MASKS:
        if name in fields:
            labels[~_mask(fields, name, len(ids))] = IGNORE
    return labels


def _unpadded_indices(fields: Mapping[str, Any], length: int) -> np.ndarray:
    if "attention_mask" not in fields:
        return np.arange(length)
    indices = np.flatnonzero(_mask(fields, "attention_mask", length))
    if (np.diff(indices) != 1).any():
        raise ValueError("attention_mask has zeros between ones. Pad on the left or right")
    return indices


def _check_vocabulary(tokens: np.ndarray, vocabulary: int) -> None:
    ids, labels = tokens.T
    used = np.concatenate([ids, labels[labels != IGNORE]])
    unknown = used[(used < 0) | (used >= vocabulary)]
    if len(unknown):
        raise ValueError(f"{unknown[0]} is not a token id of this model, whose vocabulary has {vocabulary}")


def _seem_shifted(ids: np.ndarray, labels: np.ndarray) -> bool:
    """Returns whether every label equals the next token, and not every label also equals its own."""
    labelled = np.flatnonzero(labels[:-1] != IGNORE)
    return bool((labels[labelled] == ids[labelled + 1]).all() and (labels[labelled] != ids[labelled]).any())


def _document_starts(fields: Mapping[str, Any], length: int, unpadded: np.ndarray) -> list[int]:
    """Returns where each document but the first starts among the unpadded tokens."""
    if "position_ids" in fields:
        positions = _integers(fields, "position_ids", length)[unpadded]
        return (np.flatnonzero(np.diff(positions) != 1) + 1).tolist()
    if "seq_lengths" in fields:
        lengths = _integers(fields, "seq_lengths")
        if lengths.sum() != len(unpadded):
            raise ValueError(f"seq_lengths add up to {lengths.sum()}, but the row has {len(unpadded)} tokens")
        return np.cumsum(lengths)[:-1].tolist()
    return []


def _integers(
    fields: Mapping[str, Any], name: str, length: int | None = None, types: tuple[type, ...] = (int,)
) -> np.ndarray:
    """Returns a field as an int64 array. It must be a flat list of these `types`, of this `length` if given."""
    values = list_value(fields[name], name)
    if length is not None and len(values) != length:
        raise ValueError(f"input_ids and {name} must be lists of the same length")
    if not set(map(type, values)).issubset(types) or max(map(abs, values), default=0) >= _INT64_LIMIT:
        culprit = next(value for value in values if type(value) not in types or abs(value) >= _INT64_LIMIT)
        raise ValueError(f"{name} must be a flat list of token ids or other small integers, but holds {culprit!r:.40}")
    return np.array(values, np.int64)


def _mask(fields: Mapping[str, Any], name: str, length: int) -> np.ndarray:
    mask = _integers(fields, name, length, types=(int, bool, float))
    # The array has lost any fractions, so the values are checked as they were given.
    if not set(list_value(fields[name], name)) <= {0, 1}:
        raise ValueError(f"{name} must hold only 0 and 1")
    return mask.astype(bool)
