"""This module encodes all records, on all cores, into one stream of documents."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.corpus.chunks import PlacedMedia, TokenChunk
from deepspeed_alst.corpus.encode import EncodedRecord, Encoder
from deepspeed_alst.corpus.examples import Text
from deepspeed_alst.corpus.records import Record
from deepspeed_alst.corpus.tags import WITH_ARTICLE

_JOB_SIZE = 1 << 18  # A worker gets records of about this many characters at a time.
_RECORD_OVERHEAD = 32  # Each record counts as this many more, so that a job of tiny records stays small too.
_FEWEST_JOBS_FOR_WORKERS = 3
_MOST_WORKERS = 64
_LONG_CHAT_NOTES = {
    "split": "Chats longer than a row, whose later parts are trained without their prompt (see --long-chats)",
    "truncate": "Chats longer than a row, whose ends are not trained on",
    "skip": "Chats longer than a row, and so left out",
}


def encode_all(records: Iterable[Record], encoder: Encoder, max_length: int) -> Iterator[TokenChunk]:
    """Yields the records' tokens in order. The first bad row raises `ValueError`, unless such rows are skipped."""
    jobs = _grouped_into_jobs(_with_text_files_in_pieces(records, encoder))
    workers, jobs = _choose_worker_count(jobs)
    if workers and encoder.tokenizer is not None:
        _ = encoder.text_tokenizer  # This is built once, before the workers are forked.
    # A `DataLoader` serves as the pool, since it keeps order, reads only a little ahead, and notices a dead worker.
    loader = DataLoader(
        _JobEncoder(encoder, max_length),
        batch_size=None,
        sampler=jobs,
        collate_fn=lambda chunk: chunk,
        num_workers=workers,
        worker_init_fn=lambda _: os.environ.update(TOKENIZERS_PARALLELISM="false"),
        multiprocessing_context="fork" if workers else None,
        generator=torch.Generator(),  # Without its own, the loader would draw from the run's random stream.
    )
    with tqdm(desc="Tokenizing", unit="B", unit_scale=True, delay=1, mininterval=1, dynamic_ncols=True) as progress:
        for chunk in loader:
            if chunk.report.errors and not encoder.options.skip_bad_rows:
                raise ValueError(f"{chunk.report.errors[0]} --skip-bad-rows would leave such rows out.")
            progress.update(chunk.input_size)
            yield chunk


def _choose_worker_count(jobs: Iterator[list[Record]]) -> tuple[int, Iterator[list[Record]]]:
    """Returns how many workers to fork, which is none for little data or one core, and all the `jobs` again."""
    first_jobs = list(itertools.islice(jobs, _FEWEST_JOBS_FOR_WORKERS))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    workers = 0
    if cores > 1 and len(first_jobs) == _FEWEST_JOBS_FOR_WORKERS:
        workers = min(cores, _MOST_WORKERS)
    # The chain would hold a list to the end, whereas an exhausted iterator lets go of the records.
    return workers, itertools.chain(iter(first_jobs), jobs)


class _JobEncoder(Dataset[TokenChunk]):
    """A `_JobEncoder` is what the workers run. It is a `Dataset` whose index is a job: a list of records."""

    def __init__(self, encoder: Encoder, max_length: int) -> None:
        self._encoder = encoder
        self._max_length = max_length

    def __getitem__(self, records: Any) -> TokenChunk:
        chunk = TokenChunk(np.empty((0, 2), np.int32), input_size=sum(record.size for record in records))
        documents = [chunk.tokens]
        token_count = 0
        for record in records:
            try:
                encoded = self._encode(record)
                chunk.media += self._place_media(encoded, offset=token_count)
            except ValueError as error:
                chunk.report.add_bad_row(record.place, error)
                continue
            for note in encoded.notes:
                chunk.report.add_note(note, record.place)
            chunk.report.new_stops |= encoded.new_stops

            lengths = [len(document) for document in encoded.documents]
            is_later_piece = isinstance(record.value, Text) and not record.value.is_first
            if encoded.has_prompts and self._encoder.keeps_chats_together:
                chunk.followers += range(len(chunk.lengths) + 1, len(chunk.lengths) + len(lengths))
            if not is_later_piece:
                chunk.lengths += lengths
            elif chunk.lengths:
                chunk.lengths[-1] += sum(lengths)
            else:
                chunk.continued_length += sum(lengths)
            documents += encoded.documents
            token_count += sum(lengths)
        chunk.tokens = np.concatenate(documents)
        return chunk

    def _encode(self, record: Record) -> EncodedRecord:
        if isinstance(record.value, ValueError):
            raise record.value
        encoded = self._encoder.encode(record.value, record.folder)
        if not encoded.documents:
            encoded.notes.append("Chats with no answer to train on")
        elif encoded.has_prompts:
            self._apply_long_chats_policy(encoded)
        return encoded

    def _apply_long_chats_policy(self, encoded: EncodedRecord) -> None:
        """Does what `--long-chats` says if a document is longer than a row. Splitting is left to the packing."""
        longest = max(map(len, encoded.documents))
        if longest <= self._max_length:
            return
        policy = self._encoder.options.long_chats
        if policy == "error":
            raise ValueError(
                f"this chat has {longest:,} tokens, and a row {self._max_length:,}. Raise --max-length, or change "
                "--long-chats"
            )
        if policy == "skip":
            encoded.documents = []
        elif policy == "truncate":
            encoded.documents = [_truncated(document, self._max_length) for document in encoded.documents]
        encoded.notes.append(_LONG_CHAT_NOTES[policy])

    def _place_media(self, encoded: EncodedRecord, offset: int) -> list[PlacedMedia]:
        """Returns where the record's images and videos lie in a chunk in which `offset` tokens come before it."""
        processor = self._encoder.media
        if not (processor and encoded.media):
            return []
        placed = []
        for document in encoded.documents:
            ranges = processor.token_ranges(document[:, 0], encoded.media)
            for (start, stop), expansion in zip(ranges, encoded.media, strict=False):
                # A document is split only on text, so a row must also hold a token before the image and one after it.
                if stop - start + 2 > self._max_length:
                    raise ValueError(
                        f"{WITH_ARTICLE[expansion.file.modality]} takes {stop - start:,} tokens, and is never split. "
                        "Raise --max-length, or have the processor make fewer with --processor-kwargs"
                    )
                placed.append(PlacedMedia(offset + start, offset + stop, expansion.file))
            offset += len(document)
        return placed


def _truncated(document: np.ndarray, max_length: int) -> np.ndarray:
    """Returns the document up to its last label within `max_length` tokens."""
    last_label = np.flatnonzero(document[:max_length, 1] != IGNORE).max(initial=0)
    return document[: last_label + 1]


def _with_text_files_in_pieces(records: Iterable[Record], encoder: Encoder) -> Iterator[Record]:
    """Yields the records, with each text file cut into several records of `Text`, so that all cores share it."""
    for record in records:
        if not isinstance(record.value, Iterator):
            yield record
            continue
        if encoder.tokenizer is None:  # One block is enough for the encoder to report the file as a bad row.
            pieces: Iterator[str] = itertools.islice(record.value, 1)
        else:
            pieces = encoder.text_tokenizer.split_stream(record.value, _JOB_SIZE)
        piece = next(pieces, "")
        is_first = True
        for next_piece in pieces:
            yield Record(record.place, Text(piece, is_first, is_last=False), len(piece))
            piece = next_piece
            is_first = False
        yield Record(record.place, Text(piece, is_first, is_last=True), len(piece))


def _grouped_into_jobs(records: Iterable[Record]) -> Iterator[list[Record]]:
    job = []
    size = 0
    for record in records:
        job.append(record)
        size += record.size + _RECORD_OVERHEAD
        if size >= _JOB_SIZE:
            yield job
            job = []
            size = 0
    if job:
        yield job
