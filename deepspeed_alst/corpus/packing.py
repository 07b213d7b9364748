"""This module serves the packed rows of a tokenized corpus as batches. `cache` describes the files that it reads."""

import abc
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from deepspeed_alst.atomic import writing
from deepspeed_alst.corpus.build import encode_all
from deepspeed_alst.corpus.bundles import Bundle, TokenRange
from deepspeed_alst.corpus.cache import MediaColumn, write_cache
from deepspeed_alst.corpus.chunks import TokenChunk
from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.images import MODALITIES, MediaProcessor
from deepspeed_alst.corpus.media_files import MediaFile
from deepspeed_alst.corpus.sources import SelectedData, Selection

_CACHE_FORMAT = 2  # This is part of the cache's key, so a new format makes a new cache.
_OPTIONAL_COUNTS = {
    "images": "Images",
    "videos": "Videos",
    "split": "Documents longer than a row, and so split",
    "unlabelled": "Documents or parts with nothing to predict, and so left out",
}


class StoredBundle(NamedTuple):
    """A `StoredBundle` is a bundle, with the corpus that has its tokens."""

    corpus: "PackedRows"
    bundle: Bundle


class Rows(abc.ABC):
    """`Rows` are numbered rows to train on. Each row is a few documents, or pieces of long ones.

    Attributes:
        media: The processor of the rows' images and videos, if the model takes any.
        summary: Counts, warnings and the data's `checksum`.
        row_tokens: `[rows]`, the number of tokens in each row, with every copy of a shared prefix.
        longest: The number of tokens in the longest document or piece.
    """

    media: MediaProcessor | None = None
    summary: dict[str, Any]
    row_tokens: np.ndarray
    longest: int

    def __len__(self) -> int:
        return len(self.row_tokens)

    @abc.abstractmethod
    def bundles(self, row: int) -> list[StoredBundle]:
        """Returns the bundles of a row."""

    @abc.abstractmethod
    def describe(self) -> str:
        """Returns the counts and the warnings, for the user."""

    @abc.abstractmethod
    def largest_media_inputs(self) -> dict[str, Any]:
        """Returns the model's inputs for the image or video with the most tokens, or an empty dict if there is none."""

    def batch(self, rows: Sequence[int]) -> dict[str, Tensor]:
        """Returns the rows end to end as one `[1, tokens]` batch, with positions that restart at each document."""
        return self.batch_of([stored for row in rows for stored in self.bundles(row)])

    def batch_of(self, bundles: Sequence[StoredBundle]) -> dict[str, Tensor]:
        """Returns these bundles as one batch, as `batch` does for rows."""
        documents = []
        files = []
        for corpus, bundle in bundles:
            documents += [corpus.tokens[start:stop] for start, stop in bundle.pieces]
            files += corpus.files_in(bundle.pieces)
        ids, labels = torch.from_numpy(np.concatenate(documents)).long().T
        positions = torch.cat([torch.arange(len(document)) for document in documents])
        batch = {"input_ids": ids[None], "labels": labels[None], "position_ids": positions[None]}
        if self.media and files:
            batch |= self.media.model_inputs(files, batch["input_ids"])
        return batch

    def order(self, seed: int, start: int) -> Iterator[int]:
        """Yields row numbers without end, shuffled anew each epoch, after skipping `start`. All ranks get the same."""
        row_count = len(self.row_tokens)
        epoch, skipped = divmod(start, row_count)
        while True:
            permutation = np.random.default_rng([seed, epoch]).permutation(row_count)
            yield from map(int, permutation[skipped:])
            epoch += 1
            skipped = 0


class PackedRows(Rows):
    """`PackedRows` reads rows of at most `max_length` distinct tokens from a folder in `cache`, named after `key`.

    If there is no such folder, it is written from `make_chunks()`, with `facts` in its summary. The folder holds a copy
    of each image and video, so a run does not depend on files that may change.

    Attributes:
        tokens: `[tokens, 2]` ids and labels of all documents end to end, mapped from disk.
        largest_image_tokens: The number of tokens of the largest image or video, or 0.
    """

    def __init__(
        self,
        cache: Path,
        key: Any,
        max_length: int,
        make_chunks: Callable[[], Iterable[TokenChunk]],
        facts: dict[str, Any],
    ) -> None:
        self.folder = cache / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        with writing(cache):
            cache.mkdir(parents=True, exist_ok=True)
            # A lock, unlike a collective, does not time out while one rank reads a large corpus.
            with FileLock(cache / "lock"):
                if not self.folder.exists():
                    write_cache(make_chunks(), max_length, self.folder, facts)

        self.summary = json.loads((self.folder / "summary.json").read_text())
        self.tokens = np.memmap(self.folder / "tokens", np.int32, "r").reshape(-1, 2)
        self._pieces = np.load(self.folder / "pieces.npy", mmap_mode="r")
        self._row_edges = np.load(self.folder / "rows.npy", mmap_mode="r")
        if "distinct_tokens" in self.summary:
            self._sharing = np.load(self.folder / "sharing.npy", mmap_mode="r")
        else:
            self._sharing = np.broadcast_to(0, self._pieces.shape)
        piece_lengths = self._pieces[:, 1] - self._pieces[:, 0]
        self.row_tokens = np.add.reduceat(piece_lengths, self._row_edges[:-1])
        self.longest = int(piece_lengths.max())

        if self.summary.get("images") or self.summary.get("videos"):
            self._media_index = np.load(self.folder / "images.npy", mmap_mode="r")
        else:  # A cache from before images were read has no such file.
            self._media_index = np.empty((0, len(MediaColumn)), np.int64)
        self.largest_image_tokens = int(self._media_token_counts().max(initial=0))

    def bundles(self, row: int) -> list[StoredBundle]:
        in_row = slice(self._row_edges[row], self._row_edges[row + 1])
        pieces = [(start, stop) for start, stop in self._pieces[in_row].tolist()]
        shared, follows = self._sharing[in_row].T.tolist()
        starts = [index for index in range(len(pieces)) if not follows[index]]
        return [
            StoredBundle(self, Bundle(pieces[start:stop], shared[start:stop]))
            for start, stop in itertools.pairwise([*starts, len(pieces)])
        ]

    @property
    def distinct_tokens(self) -> int:
        """Returns the number of tokens in all rows, with a chat's shared prefixes counted once."""
        return self.summary.get("distinct_tokens", int(self.row_tokens.sum()))

    def token_stream(self, size: int) -> Iterator[np.ndarray]:
        """Yields the ids of all documents end to end, `size` at a time."""
        for start in range(0, len(self.tokens), size):
            yield self.tokens[start : start + size, 0]

    def describe(self) -> str:
        counts = "Files: {files:,}. Documents: {documents:,}. Tokens: {tokens:,}. Rows: {rows:,}.".format(
            **self.summary
        )
        if self.distinct_tokens < self.row_tokens.sum():
            counts += f" Distinct tokens, with each chat's shared prefixes counted once: {self.distinct_tokens:,}."
        for key, title in _OPTIONAL_COUNTS.items():
            if self.summary.get(key):
                counts += f" {title}: {self.summary[key]:,}."
        warnings = [f"Warning: {note}" for note in self.summary.get("notes", ())]
        return "\n".join([counts, *warnings])

    def largest_media_inputs(self) -> dict[str, Any]:
        if not (self.media and len(self._media_index)):
            return {}
        file = self._read_file(int(self._media_token_counts().argmax()))
        return self.media.model_inputs([file], ids=torch.empty(1, 0))

    def files_in(self, pieces: Sequence[TokenRange]) -> list[MediaFile]:
        """Returns the images and videos whose tokens lie in these ranges."""
        if not len(self._media_index):
            return []
        index_ranges = np.searchsorted(self._media_index[:, MediaColumn.TOKEN_START], pieces)
        return [self._read_file(index) for start, stop in index_ranges for index in range(start, stop)]

    def _read_file(self, index: int) -> MediaFile:
        entry = self._media_index[index]
        has_modality = len(entry) > MediaColumn.MODALITY
        modality = MODALITIES[entry[MediaColumn.MODALITY]] if has_modality else "image"
        with open(self.folder / "images", "rb") as file:
            file.seek(entry[MediaColumn.BYTE_START])
            return MediaFile(modality, file.read(entry[MediaColumn.BYTE_STOP] - entry[MediaColumn.BYTE_START]))

    def _media_token_counts(self) -> np.ndarray:
        return self._media_index[:, MediaColumn.TOKEN_STOP] - self._media_index[:, MediaColumn.TOKEN_START]


class Corpus(PackedRows):
    """A `Corpus` holds the packed rows of some files, folders or data sets. It tokenizes them unless cached."""

    def __init__(
        self, names: Sequence[str], encoder: Encoder, max_length: int, cache: Path, selection: Selection | None = None
    ) -> None:
        data = SelectedData(names, selection or Selection())
        self.media = encoder.media
        self.stamps = data.stamps
        super().__init__(
            cache,
            key=(_CACHE_FORMAT, encoder.cache_key(), max_length, data.stamps, data.notes),
            max_length=max_length,
            make_chunks=lambda: encode_all(data.records(), encoder, max_length),
            facts={
                "name": ", ".join(names),
                "files": len(data.inputs),
                "notes": data.notes,
                "date": encoder.today.isoformat(),
            },
        )
