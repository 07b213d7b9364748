"""What `deepspeed-alst data` prints."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.corpus.mixture import Mixture
from deepspeed_alst.corpus.packing import PackedRows

_DOCUMENTS_SHOWN, _RUNS_SHOWN, _RUN_ENDS, _BAR = 3, 12, 60, 40


def preview_all(
    training: Any, evaluation: Mapping[str, PackedRows], tokenizer: Any, max_length: int, rows: int, whole: bool
) -> str:
    if isinstance(training, Mixture):
        parts = training.parts.items()
        texts = [f"{name}:\n\n{preview(part, tokenizer, max_length, rows, whole)}" for name, part in parts]
        texts.append(training.describe_shares())
    else:
        texts = [preview(training, tokenizer, max_length, rows, whole)]
    for name, corpus in evaluation.items():
        texts.append(f"Evaluation data: {name}\n\n{preview(corpus, tokenizer, max_length, 0, False)}")
    return "\n\n".join(texts)


def preview(corpus: PackedRows, tokenizer: Any, max_length: int, rows: int, whole: bool) -> str:
    """The first `rows`, then the figures. Unless `whole`, long rows and stretches of text are cut short."""
    summary, lines = corpus.summary, []
    for row in range(min(rows, len(corpus))):
        batch = corpus.batch([row])
        ids, labels, positions = (batch[key][0].numpy() for key in ("input_ids", "labels", "position_ids"))
        starts = np.flatnonzero(positions == 0)
        labels[starts] = IGNORE  # Nothing predicts a document's first token.
        documents = list(zip(np.split(ids, starts[1:]), np.split(labels, starts[1:]), strict=True))
        shown = documents if whole else documents[:_DOCUMENTS_SHOWN]
        lines.append(
            f"Row {row + 1}. Tokens: {len(ids):,}. Documents: {len(documents):,}. ⟦Trained tokens⟧ are marked."
        )
        lines += (f"  {number}. {_marked(*each, tokenizer, whole)}" for number, each in enumerate(shown, 1))
        lines += [f"  … and {len(documents) - len(shown):,} more."] * (len(shown) < len(documents)) + [""]
    lines += ["Documents by their tokens:", *_histogram(np.load(corpus.folder / "lengths.npy")), ""]
    packed = summary["packed_tokens"]
    lines.append(f"Labelled tokens: {summary['labels']:,} of {packed:,}, or {summary['labels'] / packed:.1%}.")
    lines.append(f"Packing efficiency: {packed / (len(corpus) * max_length):.1%} of rows of {max_length:,} tokens.")
    return "\n".join([*lines, corpus.describe()])


def _marked(ids: np.ndarray, labels: np.ndarray, tokenizer: Any, whole: bool) -> str:
    """Where a label is not the token that stands there, the label is shown in the marks and the token after them."""
    edges = [0, *(np.flatnonzero(np.diff(labels != IGNORE)) + 1), len(ids)]
    runs = list(itertools.pairwise(edges))
    parts = []
    for start, stop in runs if whole else runs[:_RUNS_SHOWN]:
        if labels[start] == IGNORE:
            parts.append(_text(ids[start:stop], tokenizer, whole))
        else:
            replaced = ids[stop - 1 : stop] if ids[stop - 1] != labels[stop - 1] else ids[:0]
            parts.append(f"⟦{_text(labels[start:stop], tokenizer, whole)}⟧{_text(replaced, tokenizer, whole)}")
    return "".join(parts) + " …" * (len(parts) < len(runs))


def _text(ids: np.ndarray, tokenizer: Any, whole: bool) -> str:
    if len(ids) > 3 * _RUN_ENDS and not whole:
        first, last = (_text(part, tokenizer, True) for part in (ids[:_RUN_ENDS], ids[-_RUN_ENDS:]))
        return f"{first} … {len(ids) - 2 * _RUN_ENDS:,} tokens … {last}"
    if tokenizer is None:
        return "".join(f" {each} " for each in ids).replace("  ", " ")
    text = tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)
    # Control characters in data must not reach the terminal.
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text)


def _histogram(lengths: np.ndarray) -> Iterator[str]:
    """In powers of two."""
    counts = np.bincount(np.ceil(np.log2(np.maximum(lengths, 1))).astype(int))
    for power in range(int(np.flatnonzero(counts)[0]), len(counts)):
        bar = "█" * int(np.ceil(_BAR * counts[power] / counts.max()))
        yield f"  up to {2**power:>11,} {counts[power]:>11,} {bar}".rstrip()
