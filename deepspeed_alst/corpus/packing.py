"""A tokenized corpus on disk, packed into rows."""

import abc
import bisect
import hashlib
import itertools
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from deepspeed_alst.atomic import publish, writing
from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.corpus.build import Batch, Findings, encode_all
from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.images import MODALITIES, Images, MediaFile
from deepspeed_alst.corpus.sources import Selection, Sources

_FORMAT = 2  # part of the cache's name, so a new format makes a new cache
_OPEN_ROWS = 4096


class Rows(abc.ABC):
    """Numbered rows to train on. `row_tokens` has their lengths, and `longest` that of the longest document or part."""

    images: Images | None = None
    summary: dict[str, Any]
    row_tokens: np.ndarray
    longest: int

    def __len__(self) -> int:
        return len(self.row_tokens)

    @abc.abstractmethod
    def locate(self, row: int) -> tuple["PackedRows", np.ndarray]:
        """Returns the corpus that stores the row, and where each of its documents starts and stops there."""

    @abc.abstractmethod
    def describe(self) -> str: ...

    @abc.abstractmethod
    def largest_image(self) -> dict[str, Any]:
        """Returns what the model takes, beside tokens, for the image or video that has the most, if there is one."""

    def batch(self, rows: Sequence[int]) -> dict[str, Tensor]:
        """Returns the rows end to end as one, with positions that restart at each document."""
        located = [self.locate(row) for row in rows]
        documents = [corpus.tokens[start:stop] for corpus, pieces in located for start, stop in pieces]
        ids, labels = torch.from_numpy(np.concatenate(documents)).long().T
        positions = torch.cat([torch.arange(len(document)) for document in documents])
        batch = {"input_ids": ids[None], "labels": labels[None], "position_ids": positions[None]}
        if self.images and (files := [file for corpus, pieces in located for file in corpus.files_in(pieces)]):
            batch |= self.images.inputs(files, ids[None])
        return batch

    def document_lengths(self, rows: Sequence[int]) -> list[int]:
        return [int(stop - start) for row in rows for start, stop in self.locate(row)[1]]

    def order(self, seed: int, start: int) -> Iterator[int]:
        """Yields rows without end, shuffled anew each epoch, from the `start`-th on. All ranks get the same."""
        count = len(self.row_tokens)
        epoch, place = divmod(start, count)
        while True:
            yield from map(int, np.random.default_rng([seed, epoch]).permutation(count)[place:])
            epoch, place = epoch + 1, 0


class PackedRows(Rows):
    """Rows of at most `max_length` tokens, made from `batches()` unless `cache` has them under `key`.

    The cache holds a copy of each image, so a run does not depend on files that may change.
    """

    def __init__(
        self, cache: Path, key: Any, max_length: int, batches: Callable[[], Iterable[Batch]], facts: dict[str, Any]
    ) -> None:
        self.folder = cache / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        with writing(cache):
            cache.mkdir(parents=True, exist_ok=True)
            # A lock, unlike a collective, does not time out while one rank reads a large corpus.
            with FileLock(cache / "lock"):
                if not self.folder.exists():
                    _build(batches(), max_length, self.folder, facts)
        self.summary = json.loads((self.folder / "summary.json").read_text())
        self.tokens = np.memmap(self.folder / "tokens", np.int32, "r").reshape(-1, 2)  # ids and labels
        self._pieces, self._row_edges = (np.load(self.folder / f"{name}.npy", "r") for name in ("pieces", "rows"))
        lengths = np.diff(self._pieces)[:, 0]
        self.row_tokens, self.longest = np.add.reduceat(lengths, self._row_edges[:-1]), int(lengths.max())
        has_media = self.summary.get("images") or self.summary.get("videos")
        # Each has its first and last token and byte, and its modality, which caches without videos may lack.
        self._media = np.load(self.folder / "images.npy", "r") if has_media else np.empty((0, 5), np.int64)
        self.largest_image_tokens = int(np.diff(self._media[:, :2]).max(initial=0))

    def locate(self, row: int) -> tuple["PackedRows", np.ndarray]:
        return self, self._pieces[self._row_edges[row] : self._row_edges[row + 1]]

    def token_stream(self, size: int) -> Iterator[np.ndarray]:
        """Yields the ids of all documents end to end, `size` at a time."""
        for start in range(0, len(self.tokens), size):
            yield self.tokens[start : start + size, 0]

    def describe(self) -> str:
        text = "Files: {files:,}. Documents: {documents:,}. Tokens: {tokens:,}. Rows: {rows:,}."
        if self.summary.get("images"):
            text += " Images: {images:,}."
        if self.summary.get("videos"):
            text += " Videos: {videos:,}."
        if self.summary["split"]:
            text += " Documents longer than a row, and so split: {split:,}."
        if self.summary["unlabelled"]:
            text += " Documents or parts with nothing to predict, and so left out: {unlabelled:,}."
        return "\n".join([text.format(**self.summary), *(f"Warning: {note}" for note in self.summary.get("notes", ()))])

    def largest_image(self) -> dict[str, Any]:
        if not (self.images and len(self._media)):
            return {}
        spans = self._media[:, :2]
        return self.images.inputs(self.files_in(spans[[np.diff(spans).argmax()]]), torch.empty(1, 0))

    def files_in(self, pieces: np.ndarray) -> list[MediaFile]:
        """Returns the images and videos whose tokens lie in these pieces."""
        if not len(self._media):
            return []
        content, files = np.memmap(self.folder / "images", np.uint8, "r"), []
        for first, last in np.searchsorted(self._media[:, 0], pieces):
            for start, stop, *modality in self._media[first:last, 2:]:
                files.append(MediaFile(MODALITIES[modality[0] if modality else 0], content[start:stop].tobytes()))
        return files


class Corpus(PackedRows):
    """The rows of these files, folders or data sets. A document is cut only if it is longer than a row."""

    def __init__(
        self, names: Sequence[str], encoder: Encoder, max_length: int, cache: Path, selection: Selection | None = None
    ) -> None:
        sources = Sources(names, selection or Selection())
        key = _FORMAT, encoder.recipe(), max_length, sources.stamps, sources.notes
        facts = {"name": ", ".join(names), "files": len(sources.parts), "notes": sources.notes}
        self.images = encoder.images
        facts["date"] = encoder.today.isoformat()
        super().__init__(cache, key, max_length, lambda: encode_all(sources.records(), encoder, max_length), facts)


def _build(batches: Iterable[Batch], max_length: int, folder: Path, facts: dict[str, Any]) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        lengths, images, checksum, findings = _write_tokens(batches, partial)
        counts = _write_rows(lengths, images, max_length, partial)
        counts |= {f"{name}s": int((images[:, 4] == number).sum()) for number, name in enumerate(MODALITIES)}
        if not counts["rows"]:
            raise ValueError(" ".join([f"There is nothing to predict in {facts['name']}.", *findings.sentences()]))
        summary = {**facts, **counts, "checksum": checksum, "bad_rows": findings.bad_rows}
        summary |= {"notes": [*facts.get("notes", ()), *findings.sentences()], "new_stops": sorted(findings.stops)}
        (partial / "summary.json").write_text(json.dumps(summary))
        publish(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_tokens(batches: Iterable[Batch], folder: Path) -> tuple[np.ndarray, np.ndarray, str, Findings]:
    """Returns the documents' lengths, the index of images and videos, a checksum of all, and the findings."""
    lengths: list[int] = []
    checksum, findings, images, count = hashlib.sha256(), Findings(), [], 0
    with open(folder / "tokens", "wb") as out, open(folder / "images", "wb") as files:
        for batch in batches:
            data = batch.tokens.reshape(-1).data
            out.write(data)
            checksum.update(data)
            findings.add(batch.findings)
            for length in batch.lengths:
                lengths.append(length if length >= 0 else lengths.pop() + ~length)
            for start, stop, image in batch.images:
                place = files.tell(), files.tell() + len(image.data)
                images.append((count + start, count + stop, *place, MODALITIES.index(image.modality)))
                files.write(image.data)
                checksum.update(image.data)
            count += batch.tokens.size // 2
    array, index = np.array(lengths, np.int64), np.array(images, np.int64).reshape(-1, 5)
    checksum.update(array.tobytes())
    np.save(folder / "images.npy", index)
    return array, index, checksum.hexdigest(), findings


def _pieces(start: int, stop: int, max_length: int, images: np.ndarray) -> Iterator[tuple[int, int]]:
    """A piece starts on the last token of the one before, so that every label is predicted once. That is no image's."""
    while stop - start > max_length:
        last = start + max_length - 1
        while (at := np.searchsorted(images[:, 0], last, "right")) and last < images[at - 1, 1]:
            last = int(images[at - 1, 0]) - 1
        if last <= start:
            raise ValueError("Some images in a row, with no text between them, are longer than it. Raise --max-length.")
        yield start, last + 1
        start = last
    yield start, stop


def _write_rows(lengths: np.ndarray, images: np.ndarray, max_length: int, folder: Path) -> dict[str, int]:
    edges = [0, *lengths.cumsum().tolist()]
    stored = np.asarray(np.memmap(folder / "tokens", np.int32, "r"))[1::2] if edges[-1] else np.empty(0)
    images = np.asfortranarray(images)
    pieces = [piece for span in itertools.pairwise(edges) for piece in _pieces(*span, max_length, images)]
    labels = [int(np.count_nonzero(stored[start + 1 : stop] != IGNORE)) for start, stop in pieces]
    useful = list(itertools.compress(pieces, labels))
    rows = _pack(useful, max_length)
    np.save(folder / "pieces.npy", np.array([piece for row in rows for piece in row], np.int64))
    np.save(folder / "rows.npy", np.cumsum([0, *map(len, rows)]))
    np.save(folder / "lengths.npy", lengths)
    return {
        **{"documents": len(lengths), "tokens": edges[-1], "rows": len(rows), "labels": sum(labels)},
        **{"split": int((lengths > max_length).sum()), "unlabelled": len(pieces) - len(useful)},
        "packed_tokens": sum(stop - start for start, stop in useful),
    }


def _pack(pieces: list[tuple[int, int]], max_length: int) -> list[list[tuple[int, int]]]:
    """Each piece goes into the fullest row that has room for it. Saved runs rely on this order."""
    rows: list[list[tuple[int, int]]] = []
    rooms: list[tuple[int, int]] = []  # free tokens and row, sorted
    for start, stop in pieces:
        place = bisect.bisect_left(rooms, (stop - start, 0))
        room, row = rooms.pop(place) if place < len(rooms) else (max_length, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append((start, stop))
        if room - (stop - start) > 1:
            bisect.insort(rooms, (room - (stop - start), row))
            del rooms[:-_OPEN_ROWS]
    return rows
