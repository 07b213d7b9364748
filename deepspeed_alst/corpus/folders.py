"""This module tells from their names which files of a folder are data, and which split each belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import metadata_load

from deepspeed_alst.corpus.records import ROW_TYPES, file_type

# The hub tells a file's split by these words. The held-out splits come first, so they win where a name has several.
_SPLIT_WORDS = {
    "test": "test|testing|eval|evaluation",
    "validation": "validation|valid|dev|val",
    "train": "train|training",
}
_TYPES_WITH_SPLITS = (*ROW_TYPES, ".txt", ".text", ".raw", ".tokens")
_IMAGE_TYPES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_VIDEO_TYPES = (".mp4", ".mkv", ".webm", ".mov", ".avi", ".m4v", ".mpg", ".mpeg")
_METADATA_NAME = re.compile(r"(readme|licen[cs]e|citation|notice)(\.(md|txt|cff|bib|rst))?|dataset_infos?\.json", re.I)
# A README with one of these keys in its YAML header is a data set's card.
_CARD_KEYS = {"configs", "dataset_info", "task_categories", "size_categories", "pretty_name", "license", "language"}
_NAMES_LISTED = 5


class DataFolder:
    """A `DataFolder` sorts the files of a folder into data and the rest.

    In a folder of rows, or one with a data set's card, the README, the licence and the like are no data. In a folder of
    prose or code, a README and a test are text like any other.

    Attributes:
        has_rows: Whether any file holds rows, as JSON, CSV or a table.
        data_files: The files to read, of all splits.
        left_out: The other files, without the images and videos that rows may name.
    """

    def __init__(self, path: Path, card: dict[str, Any]) -> None:
        self._path = path
        files = list(_walk(path))
        self.has_rows = any(holds_rows(file) for file in files)
        if self.has_rows:
            files = [file for file in files if file_type(file) not in (*_IMAGE_TYPES, *_VIDEO_TYPES)]

        has_card = bool(_CARD_KEYS & card.keys())
        has_loading_script = (path / f"{path.resolve().name}.py").exists()
        self.data_files = files
        if self.has_rows or has_card:
            self.data_files = [file for file in self.data_files if not _METADATA_NAME.fullmatch(file.name)]
        if self.has_rows and (has_card or has_loading_script):
            self.data_files = [file for file in self.data_files if holds_rows(file)]
        self.left_out = sorted(set(files) - set(self.data_files))

    def files_by_split(self) -> dict[str, list[Path]]:
        """Groups the data files by the split that their paths name. A file that names none is training data."""
        named_splits = {
            file: split_named_in(file.relative_to(self._path))
            for file in self.data_files
            if file_type(file) in _TYPES_WITH_SPLITS
        }
        # A text file such as "test.txt" may be mere prose, so its name counts only beside a named training split.
        has_training_split = "train" in named_splits.values()
        splits = defaultdict(list)
        for file in self.data_files:
            split = named_splits.get(file)
            if split is None or not (holds_rows(file) or has_training_split):
                split = "train"
            splits[split].append(file)
        return splits

    def list_names(self, files: Sequence[Path]) -> str:
        """Returns the names of the first few `files`, for a message."""
        names = ", ".join(str(file.relative_to(self._path)) for file in files[:_NAMES_LISTED])
        if len(files) > _NAMES_LISTED:
            names += f" and {len(files) - _NAMES_LISTED:,} more"
        return names


def holds_rows(file: Path) -> bool:
    return file_type(file) in ROW_TYPES


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__pycache__"))


def split_named_in(path: Path) -> str | None:
    """Returns the split that the path names, if any. The outermost part of the path that names one decides."""
    for part in path.parts:
        for split, words in _SPLIT_WORDS.items():
            if re.search(rf"(?<![a-z])({words})(?![a-z])", part, re.I):
                return split
    return None


def read_card(folder: Path) -> dict[str, Any]:
    """Returns the YAML header of the folder's README, or an empty dict."""
    try:
        return metadata_load(folder / "README.md") or {}
    except Exception:  # There is no README, or it has no YAML header.
        return {}


def _walk(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields the files at any depth, without hidden ones. Links are followed, but not in a circle."""
    ancestors = (*ancestors, folder.resolve())
    for path in sorted(folder.iterdir()):
        if is_hidden(path.name):
            continue
        if not path.exists():
            raise ValueError(f"{path} is a broken link. Restore its file, or remove it.")
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in ancestors:
            yield from _walk(path, ancestors)
