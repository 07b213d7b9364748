"""Encoding all records, on all cores, into one stream of documents."""

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.corpus.encode import Encoded, Encoder
from deepspeed_alst.corpus.examples import Text
from deepspeed_alst.corpus.files import Record
from deepspeed_alst.corpus.images import MediaFile

_BAD_ROWS_SHOWN = 10
_BATCH = 1 << 18  # characters
_MOST_WORKERS = 64
_LONG_CHATS = {
    "split": "Chats longer than a row, whose later parts are trained without their prompt (see --long-chats)",
    "truncate": "Chats longer than a row, whose ends are not trained on",
    "skip": "Chats longer than a row, and so left out",
}


@dataclass
class Findings:
    """What a user should know. A note has its count and its first place."""

    notes: dict[str, tuple[int, str]] = field(default_factory=dict)
    bad_rows: int = 0
    faults: list[str] = field(default_factory=list)  # of the first bad rows
    stops: set[int] = field(default_factory=set)

    def note(self, text: str, place: str, count: int = 1) -> None:
        before, first = self.notes.get(text, (0, place))
        self.notes[text] = before + count, first

    def add(self, other: "Findings") -> None:
        for text, (count, place) in other.notes.items():
            self.note(text, place, count)
        self.bad_rows += other.bad_rows
        self.faults = (self.faults + other.faults)[:_BAD_ROWS_SHOWN]
        self.stops |= other.stops

    def sentences(self) -> list[str]:
        lines = [f"{text}: {count:,}, first at {place}." for text, (count, place) in self.notes.items()]
        if self.bad_rows:
            which = " The first ones:" * (self.bad_rows > len(self.faults))
            lines.append("\n  ".join([f"Bad rows skipped: {self.bad_rows:,}.{which}", *self.faults]))
        return lines


@dataclass
class Batch:
    """Documents end to end. A negative length, `~n`, is `n` more tokens of the document before."""

    tokens: np.ndarray
    lengths: list[int]
    findings: Findings = field(default_factory=Findings)
    size: int = 0  # of the records
    images: list[tuple[int, int, MediaFile]] = field(default_factory=list)  # where each starts and stops, and its file


def encode_all(records: Iterable[Record], encoder: Encoder, max_length: int) -> Iterator[Batch]:
    """In the order of the records. The first bad row raises `ValueError`, unless such rows are skipped."""
    batches, work = _batches(_cut_texts(records, encoder)), _Work(encoder, max_length)
    start = list(itertools.islice(batches, 3))
    cores = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1, _MOST_WORKERS)
    workers = cores if len(start) > 2 and cores > 1 else 0
    if workers and encoder.tokenizer is not None:
        _ = encoder.tokens  # made once, before the workers are forked
    # The loader keeps order, reads only a little ahead, and notices a worker that dies.
    loader = DataLoader(
        work,
        batch_size=None,
        sampler=itertools.chain((start.pop(0) for _ in range(len(start))), batches),
        collate_fn=lambda batch: batch,
        num_workers=workers,
        worker_init_fn=lambda _: os.environ.update(TOKENIZERS_PARALLELISM="false"),
        multiprocessing_context="fork" if workers else None,
        generator=torch.Generator(),
    )
    with tqdm(desc="Tokenizing", unit="B", unit_scale=True, delay=1, mininterval=1, dynamic_ncols=True) as bar:
        for batch in loader:
            if batch.findings.faults and not encoder.options.skip_bad_rows:
                raise ValueError(f"{batch.findings.faults[0]} --skip-bad-rows would leave such rows out.")
            bar.update(batch.size)
            yield batch


class _Work(Dataset[Batch]):
    """Indexed by a list of records."""

    def __init__(self, encoder: Encoder, max_length: int) -> None:
        self._encoder, self._max_length = encoder, max_length

    def __getitem__(self, records: Any) -> Batch:
        documents, lengths, findings = [np.empty((0, 2), np.int32)], [], Findings()
        images, count = list[tuple[int, int, MediaFile]](), 0
        for place, value, _, folder in records:
            try:
                if isinstance(value, ValueError):
                    raise value
                encoded = self._fitted(self._encoder.encode(value, folder))
                images += self._placed(encoded, count)
            except ValueError as error:
                findings.add(Findings(bad_rows=1, faults=[f"{place}: {error}."]))
                continue
            for text in encoded.notes:
                findings.note(text, place)
            findings.stops |= encoded.stops
            documents += encoded.documents
            count += sum(map(len, encoded.documents))
            continues = isinstance(value, Text) and not value.is_first
            lengths += [~len(each) if continues else len(each) for each in encoded.documents]
        return Batch(np.concatenate(documents), lengths, findings, sum(record.size for record in records), images)

    def _placed(self, encoded: Encoded, count: int) -> list[tuple[int, int, MediaFile]]:
        """Its images, when `count` tokens come before it."""
        found, reader = [], self._encoder.images
        for document in encoded.documents:
            spans = reader.spans(document[:, 0], encoded.images) if reader and encoded.images else []
            for (start, stop), image in zip(spans, encoded.images, strict=False):
                if stop - start + 2 > self._max_length:
                    raise ValueError(
                        f"{image.file.in_words} takes {stop - start:,} tokens, and is never split. Raise --max-length, "
                        "or have the processor make fewer with --processor-kwargs"
                    )
                found.append((count + start, count + stop, image.file))
            count += len(document)
        return found

    def _fitted(self, encoded: Encoded) -> Encoded:
        policy, longest = self._encoder.options.long_chats, max(map(len, encoded.documents), default=0)
        if not encoded.documents:
            encoded.notes.append("Chats with no answer to train on")
        if not encoded.has_prompts or longest <= self._max_length:
            return encoded
        if policy == "error":
            raise ValueError(
                f"this chat has {longest:,} tokens, and a row {self._max_length:,}. Raise --max-length, or change "
                "--long-chats"
            )
        if policy != "split":
            encoded.documents = [_truncated(each, self._max_length) for each in encoded.documents if policy != "skip"]
        encoded.notes.append(_LONG_CHATS[policy])
        return encoded


def _truncated(document: np.ndarray, length: int) -> np.ndarray:
    return document[: np.flatnonzero(document[:length, 1] != IGNORE).max(initial=0) + 1]


def _cut_texts(records: Iterable[Record], encoder: Encoder) -> Iterator[Record]:
    """A text file becomes several records, so that all cores share it."""
    for record in records:
        if not isinstance(record.value, Iterator):
            yield record
            continue
        pieces = encoder.tokens.pieces(record.value, _BATCH) if encoder.tokenizer else itertools.islice(record.value, 1)
        marked = itertools.chain([next(pieces, "")], pieces, [None])
        for at, (piece, following) in enumerate(itertools.pairwise(marked)):
            yield Record(record.place, Text(piece or "", at == 0, following is None), len(piece or ""))


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += record.size + 32
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
