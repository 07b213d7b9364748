"""This module writes a tokenized corpus to disk, and packs its documents into rows.

A document that is longer than a row is split into *pieces*. Any other is one piece. A *bundle* is a
piece, or several of one chat that go into the same row. The cache is a folder with:

- `tokens`: `[tokens, 2]` int32 ids and labels, of all documents end to end.
- `lengths.npy`: the length of each document.
- `pieces.npy`: `[pieces, 2]`, where each piece starts and stops in `tokens`, ordered by row.
- `sharing.npy`: `[pieces, 2]`, how many of a piece's first tokens an earlier piece of its bundle has too, and 1 if
  it is in the bundle of the piece before. A cache from before prefixes were shared lacks this file.
- `rows.npy`: `[rows + 1]`, where each row starts and stops in `pieces.npy`.
- `images`: the files of all images and videos, end to end.
- `images.npy`: `[files, 5]`, with the columns that `MediaColumn` names.
- `summary.json`: counts, warnings and a checksum.
"""

import bisect
import enum
import hashlib
import itertools
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from deepspeed_alst.atomic import publish
from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.corpus.bundles import Bundle, TokenRange, bundled
from deepspeed_alst.corpus.chunks import DataReport, TokenChunk
from deepspeed_alst.corpus.images import MODALITIES

_MOST_OPEN_ROWS = 4096


class MediaColumn(enum.IntEnum):
    """`MediaColumn` names the columns of `images.npy`. A cache from before videos were read lacks the last one."""

    TOKEN_START = 0
    TOKEN_STOP = 1
    BYTE_START = 2
    BYTE_STOP = 3
    MODALITY = 4


class _TokenStream(NamedTuple):
    """A `_TokenStream` describes the `tokens` and `images` that have been written."""

    lengths: np.ndarray
    followers: set[int]
    media_index: np.ndarray
    checksum: str
    report: DataReport


def write_cache(chunks: Iterable[TokenChunk], max_length: int, folder: Path, facts: dict[str, Any]) -> None:
    """Writes the cache `folder`, whole or not at all. `facts` go into its summary, and must have the data's `name`."""
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        stream = _write_tokens(chunks, partial)
        counts = _write_rows(stream, max_length, partial)
        for number, modality in enumerate(MODALITIES):
            counts[f"{modality}s"] = int((stream.media_index[:, MediaColumn.MODALITY] == number).sum())
        warnings = stream.report.warnings()
        if not counts["rows"]:
            raise ValueError(" ".join([f"There is nothing to predict in {facts['name']}.", *warnings]))
        summary = {
            **facts,
            **counts,
            "checksum": stream.checksum,
            "bad_rows": stream.report.bad_rows,
            "notes": [*facts.get("notes", ()), *warnings],
            "new_stops": sorted(stream.report.new_stops),
        }
        (partial / "summary.json").write_text(json.dumps(summary))
        publish(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_tokens(chunks: Iterable[TokenChunk], folder: Path) -> _TokenStream:
    """Writes `tokens`, `images` and `images.npy`. A resumed run compares the checksum, so its order must not change."""
    lengths: list[int] = []
    followers: set[int] = set()
    media_entries = []
    checksum = hashlib.sha256()
    report = DataReport()
    offset = 0
    with open(folder / "tokens", "wb") as token_file, open(folder / "images", "wb") as media_file:
        for chunk in chunks:
            token_bytes = chunk.tokens.reshape(-1).data
            token_file.write(token_bytes)
            checksum.update(token_bytes)
            report.extend(chunk.report)
            if chunk.continued_length:
                lengths[-1] += chunk.continued_length
            followers.update(len(lengths) + index for index in chunk.followers)
            lengths += chunk.lengths
            for start, stop, file in chunk.media:
                byte_start = media_file.tell()
                media_file.write(file.data)
                checksum.update(file.data)
                modality = MODALITIES.index(file.modality)
                media_entries.append((offset + start, offset + stop, byte_start, media_file.tell(), modality))
            offset += len(chunk.tokens)

    length_array = np.array(lengths, np.int64)
    checksum.update(length_array.tobytes())
    media_index = np.array(media_entries, np.int64).reshape(-1, len(MediaColumn))
    np.save(folder / "images.npy", media_index)
    return _TokenStream(length_array, followers, media_index, checksum.hexdigest(), report)


def _write_rows(stream: _TokenStream, max_length: int, folder: Path) -> dict[str, int]:
    """Writes `lengths.npy`, `pieces.npy`, `sharing.npy` and `rows.npy`, and returns the counts for the summary."""
    edges = [0, *stream.lengths.cumsum().tolist()]
    token_count = edges[-1]
    tokens = np.empty((0, 2), np.int32)
    if token_count:  # An empty file cannot be mapped.
        tokens = np.asarray(np.memmap(folder / "tokens", np.int32, "r")).reshape(-1, 2)
    ids, labels = tokens.T
    # These are contiguous, or each search in them would make a copy.
    media_starts = np.ascontiguousarray(stream.media_index[:, MediaColumn.TOKEN_START])
    media_stops = np.ascontiguousarray(stream.media_index[:, MediaColumn.TOKEN_STOP])

    bundles: list[Bundle] = []
    label_count = unlabelled = 0
    firsts = (document for document in range(len(edges)) if document not in stream.followers)
    for first, after_last in itertools.pairwise(firsts):  # These are the documents of one chat, or one other document.
        pieces = []
        for start, stop in itertools.pairwise(edges[first : after_last + 1]):
            for piece_start, piece_stop in _split_document(start, stop, max_length, media_starts, media_stops):
                # Nothing predicts a piece's first token, so its label does not count.
                count = int(np.count_nonzero(labels[piece_start + 1 : piece_stop] != IGNORE))
                label_count += count
                if count:
                    pieces.append((piece_start, piece_stop))
                else:
                    unlabelled += 1
        if after_last - first > 1:
            bundles += bundled(pieces, ids, max_length)
        else:
            bundles += [Bundle(pieces=(piece,), shared=(0,)) for piece in pieces]
    rows = _pack(bundles, max_length)

    in_order = [bundle for row in rows for bundle in row]
    sharing = ((shared, index > 0) for bundle in in_order for index, shared in enumerate(bundle.shared))
    np.save(folder / "pieces.npy", np.array([piece for bundle in in_order for piece in bundle.pieces], np.int64))
    np.save(folder / "sharing.npy", np.fromiter(sharing, np.dtype((np.int64, 2))))
    np.save(folder / "rows.npy", np.cumsum([0, *(sum(len(bundle.pieces) for bundle in row) for row in rows)]))
    np.save(folder / "lengths.npy", stream.lengths)
    return {
        "documents": len(stream.lengths),
        "tokens": token_count,
        "rows": len(rows),
        "labels": label_count,
        "split": int((stream.lengths > max_length).sum()),
        "unlabelled": unlabelled,
        "packed_tokens": sum(sum(bundle.lengths) for bundle in bundles),
        "distinct_tokens": sum(bundle.distinct for bundle in bundles),
    }


def _split_document(
    start: int, stop: int, max_length: int, media_starts: np.ndarray, media_stops: np.ndarray
) -> Iterator[TokenRange]:
    """Yields the pieces of a document, each of at most `max_length` tokens.

    A piece starts on the last token of the one before, so that every label is predicted once. That shared token is
    never part of an image or a video.
    """
    while stop - start > max_length:
        shared = _last_text_token(start + max_length - 1, media_starts, media_stops)
        if shared <= start:
            raise ValueError("Some images in a row, with no text between them, are longer than it. Raise --max-length.")
        yield start, shared + 1
        start = shared
    yield start, stop


def _last_text_token(position: int, media_starts: np.ndarray, media_stops: np.ndarray) -> int:
    """Returns the last position, up to this one, that lies in no image or video."""
    while True:
        latest_file = np.searchsorted(media_starts, position, "right") - 1
        if latest_file < 0 or position >= media_stops[latest_file]:
            return position
        position = int(media_starts[latest_file]) - 1


def _pack(bundles: list[Bundle], max_length: int) -> list[list[Bundle]]:
    """Puts each bundle into the fullest row that can hold it. Saved runs rely on this order, so it must not change."""
    rows: list[list[Bundle]] = []
    open_rows: list[tuple[int, int]] = []  # the free tokens and the number of each row, sorted
    for bundle in bundles:
        length = bundle.distinct
        best_fit = bisect.bisect_left(open_rows, (length, 0))
        if best_fit < len(open_rows):
            free, row = open_rows.pop(best_fit)
        else:
            free, row = max_length, len(rows)
            rows.append([])
        rows[row].append(bundle)
        free -= length
        if free > 1:  # A piece with a label has at least two tokens.
            bisect.insort(open_rows, (free, row))
            del open_rows[:-_MOST_OPEN_ROWS]  # The fullest rows are closed, which bounds the time for each piece.
    return rows
