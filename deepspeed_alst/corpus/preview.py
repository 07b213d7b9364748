"""This module writes what `deepspeed-alst data` prints: some rows with their labels marked, and figures."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.corpus.mixture import Mixture
from deepspeed_alst.corpus.packing import PackedRows

# A run is a stretch of tokens that are all labelled, or all unlabelled.
_DOCUMENTS_SHOWN = 3  # of a row
_RUNS_SHOWN = 12  # of a document
_TOKENS_SHOWN = 60  # at each end of a long run
_BAR_WIDTH = 40


def preview_all(
    training: Any, evaluation: Mapping[str, PackedRows], tokenizer: Any, max_length: int, rows: int, whole: bool
) -> str:
    """Returns the first `rows` rows and the figures of each training source, then the figures of the evaluation data.

    Unless `whole` is set, long rows and long stretches of text are cut short.
    """
    sections = []
    if isinstance(training, Mixture):
        for name, corpus in training.parts.items():
            sections.append(f"{name}:\n\n{_preview(corpus, tokenizer, max_length, rows, whole)}")
        sections.append(training.describe_shares())
    else:
        sections.append(_preview(training, tokenizer, max_length, rows, whole))
    for name, corpus in evaluation.items():
        sections.append(f"Evaluation data: {name}\n\n{_preview(corpus, tokenizer, max_length, rows=0, whole=False)}")
    return "\n\n".join(sections)


def _preview(corpus: PackedRows, tokenizer: Any, max_length: int, rows: int, whole: bool) -> str:
    lines = []
    for row in range(min(rows, len(corpus))):
        lines += [*_row_lines(corpus, row, tokenizer, whole), ""]
    lines += ["Documents by their tokens:", *_histogram(np.load(corpus.folder / "lengths.npy")), ""]
    labels = corpus.summary["labels"]
    packed = corpus.summary["packed_tokens"]
    lines.append(f"Labelled tokens: {labels:,} of {packed:,}, or {labels / packed:.1%}.")
    efficiency = corpus.distinct_tokens / (len(corpus) * max_length)
    lines.append(f"Packing efficiency: {efficiency:.1%} of rows of {max_length:,} tokens.")
    lines.append(corpus.describe())
    return "\n".join(lines)


def _row_lines(corpus: PackedRows, row: int, tokenizer: Any, whole: bool) -> Iterator[str]:
    batch = corpus.batch([row])
    ids = batch["input_ids"][0].numpy()
    labels = batch["labels"][0].numpy()
    starts = np.flatnonzero(batch["position_ids"][0].numpy() == 0)
    labels[starts] = IGNORE  # Nothing predicts a document's first token.
    documents = list(itertools.pairwise([*starts, len(ids)]))
    shown = documents if whole else documents[:_DOCUMENTS_SHOWN]

    tokens = f"{len(ids):,}"
    distinct = sum(bundle.distinct for _, bundle in corpus.bundles(row))
    if distinct < len(ids):
        tokens += f", of which {distinct:,} are distinct"
    yield f"Row {row + 1}. Tokens: {tokens}. Documents: {len(documents):,}. ⟦Trained tokens⟧ are marked."
    for number, (start, stop) in enumerate(shown, start=1):
        yield f"  {number}. {_marked_text(ids[start:stop], labels[start:stop], tokenizer, whole)}"
    if len(shown) < len(documents):
        yield f"  … and {len(documents) - len(shown):,} more."


def _marked_text(ids: np.ndarray, labels: np.ndarray, tokenizer: Any, whole: bool) -> str:
    """Returns a document's text, with its labelled runs in ⟦brackets⟧."""
    changes = np.flatnonzero(np.diff(labels != IGNORE)) + 1
    runs = list(itertools.pairwise([0, *changes, len(ids)]))
    shown = runs if whole else runs[:_RUNS_SHOWN]
    text = ""
    for start, stop in shown:
        if labels[start] == IGNORE:
            text += _run_text(ids[start:stop], tokenizer, whole)
            continue
        text += f"⟦{_run_text(labels[start:stop], tokenizer, whole)}⟧"
        # A stop token may be the label where the history has another token. That token is shown after the brackets.
        if ids[stop - 1] != labels[stop - 1]:
            text += _printable_text(ids[stop - 1 : stop], tokenizer)
    if len(shown) < len(runs):
        text += " …"
    return text


def _run_text(ids: np.ndarray, tokenizer: Any, whole: bool) -> str:
    if whole or len(ids) <= 3 * _TOKENS_SHOWN:
        return _printable_text(ids, tokenizer)
    head = _printable_text(ids[:_TOKENS_SHOWN], tokenizer)
    tail = _printable_text(ids[-_TOKENS_SHOWN:], tokenizer)
    return f"{head} … {len(ids) - 2 * _TOKENS_SHOWN:,} tokens … {tail}"


def _printable_text(ids: np.ndarray, tokenizer: Any) -> str:
    if tokenizer is None:
        return f" {' '.join(map(str, ids))} "
    text = tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)
    # Control characters in the data must not reach the terminal, so they are escaped as in JSON.
    return "".join(character if character.isprintable() else json.dumps(character)[1:-1] for character in text)


def _histogram(lengths: np.ndarray) -> Iterator[str]:
    """Yields the lines of a histogram of the documents' lengths, with a bar for each power of two."""
    powers = np.ceil(np.log2(np.maximum(lengths, 1))).astype(int)
    counts = np.bincount(powers)
    for power in range(int(powers.min()), len(counts)):
        bar = "█" * int(np.ceil(_BAR_WIDTH * counts[power] / counts.max()))
        yield f"  up to {2**power:>11,} {counts[power]:>11,} {bar}".rstrip()
