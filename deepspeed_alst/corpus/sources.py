"""This module resolves the names that a user gives to the files and data sets that are read."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from deepspeed_alst.corpus.files import read_records
from deepspeed_alst.corpus.folders import DataFolder, holds_rows, read_card, split_named_in
from deepspeed_alst.corpus.records import ROW_TYPES, Record, file_type
from deepspeed_alst.corpus.tables import dataset_records, import_datasets

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@dataclass(frozen=True)
class Selection:
    """A `Selection` says which part of a data set to read.

    The default is the training split or, `for_evaluation`, a held-out one.
    """

    split: str | None = None
    subset: str | None = None
    for_evaluation: bool = False

    @property
    def flag(self) -> str:
        """Returns the flag that sets `split`, for messages."""
        return "--eval-split" if self.for_evaluation else "--split"


class _LoadedDataset(NamedTuple):
    name: str
    dataset: Any  # a `datasets.Dataset`


class SelectedData:
    """`SelectedData` finds the files and data sets that a `Selection` picks from some paths or names on the hub.

    Attributes:
        inputs: The files and data sets, in the order in which they are read.
        stamps: Values that change when the data does. They are part of the cache's key.
        notes: Sentences that tell the user what is left out. They are part of the cache's key too.
    """

    def __init__(self, names: Sequence[str], selection: Selection) -> None:
        self.inputs: list[Path | _LoadedDataset] = []
        self.stamps: list[Any] = []
        self.notes: list[str] = []
        self._selection = selection
        self._folders = [Path(name) for name in names if Path(name).is_dir()]
        for name in names:
            self._add(name)
        if not self.inputs:
            raise ValueError(f"There are no data files in {', '.join(names)}.")
        if (selection.split or selection.subset) and all(Path(name).is_file() for name in names):
            raise ValueError(f"{selection.flag} and --subset choose among a data set's files. Name its folder instead.")

    def records(self) -> Iterator[Record]:
        """Yields the records of all inputs, each with the folder at which its relative paths start."""
        for file_or_dataset in self.inputs:
            if isinstance(file_or_dataset, Path):
                for record in read_records(file_or_dataset):
                    yield record._replace(folder=file_or_dataset.parent)
            else:
                yield from self._dataset_records(file_or_dataset)

    def _dataset_records(self, loaded: _LoadedDataset) -> Iterator[Record]:
        # A data set from the hub has no folder, so its paths start at the working directory.
        folder = next((folder for folder in self._folders if loaded.name.startswith(str(folder))), Path())
        for record in dataset_records(loaded.name, lambda: loaded.dataset):
            yield record._replace(folder=folder)

    def _add(self, name: str) -> None:
        path = Path(name)
        if not path.exists():
            self._add_from_hub(name)
        elif path.is_dir():
            self._add_folder(path)
        elif path.is_file():
            self._add_files([path])
            if not self._selection.for_evaluation and split_named_in(Path(path.name)) in ("validation", "test"):
                self.notes.append(f"{path} is trained on, though its name is that of a held-out split.")
        else:
            raise ValueError(f"{path} is a pipe or a device, which cannot be read twice. Save the data in a file.")

    def _add_files(self, files: Sequence[Path]) -> None:
        self.inputs += files
        self.stamps += map(file_stamp, files)

    def _add_dataset(self, name: str, split: str | None, dataset: Any) -> None:
        self.inputs.append(_LoadedDataset(f"{name} ({split})" if split else name, dataset))
        self.stamps += [name, split]
        self.stamps += [file_stamp(Path(file["filename"])) for file in dataset.cache_files]

    def _add_from_hub(self, name: str) -> None:
        check_path(name)
        missing = f"The data path {name} does not exist"
        datasets = import_datasets(f"{missing}. If it is a data set on the hub")
        subset = self._selection.subset
        try:
            splits = datasets.get_dataset_split_names(name, subset)
        except Exception as error:  # The hub's client has errors of its own.
            raise ValueError(f"{missing}, and did not load as a data set on the hub: {_reworded(error)}") from None
        for split in self._choose_splits(name, splits):
            self._add_dataset(name, split, datasets.load_dataset(name, subset, split=split))

    def _add_folder(self, folder: Path) -> None:
        name = str(folder)
        card = read_card(folder)
        if (folder / "dataset_dict.json").exists():  # `DatasetDict.save_to_disk` wrote this folder.
            splits = import_datasets(name).load_from_disk(name)
            for split in self._choose_splits(name, splits):
                self._add_dataset(name, split, splits[split])
        elif (folder / "state.json").exists() and (
            folder / "dataset_info.json"
        ).exists():  # `Dataset.save_to_disk` did.
            self._add_dataset(name, None, import_datasets(name).load_from_disk(name))
        elif "configs" in card:
            self._add_files_listed_in_card(folder)
        elif self._selection.subset:
            raise ValueError(f"--subset needs a data set whose card lists `configs`, and {folder} has none.")
        else:
            self._add_files_by_name(folder, card)

    def _add_files_listed_in_card(self, folder: Path) -> None:
        name = str(folder)
        try:
            builder = import_datasets(name).load_dataset_builder(name, self._selection.subset)
        except (ValueError, OSError) as error:
            raise ValueError(f"{folder / 'README.md'}: {_reworded(error)}") from None
        files_by_split = builder.config.data_files
        for split in self._choose_splits(name, files_by_split):
            self._add_files([Path(file) for file in files_by_split[split]])

    def _add_files_by_name(self, path: Path, card: dict[str, Any]) -> None:
        folder = DataFolder(path, card)
        if folder.left_out:
            names = folder.list_names(folder.left_out)
            self.notes.append(f"{path}: left out as no data: {names}. Name a file to read it.")
        if not folder.data_files:
            return
        files_by_split = folder.files_by_split()
        splits = self._choose_splits(str(path), files_by_split)
        files = sorted(file for split in splits for file in files_by_split[split])
        text_files = [file for file in files if not holds_rows(file)]
        if folder.has_rows and text_files:
            self.notes.append(f"{path}: read as plain text, beside the rows: {folder.list_names(text_files)}.")
        self._add_files(files)

    def _choose_splits(self, name: str, splits: Collection[str]) -> list[str]:
        """Returns which of a data set's `splits` to read, and notes those that are left out."""
        selection = self._selection
        if selection.split == "all":
            return list(splits)
        if selection.split:
            candidates = [selection.split]
        else:
            candidates = ["validation", "test"] if selection.for_evaluation else ["train"]
            if len(splits) == 1:  # The only split is read, whatever its name.
                candidates += splits
        chosen = next((split for split in candidates if split in splits), None)
        if chosen is None:
            raise ValueError(f"{name} has no split {candidates[0]}. Give {selection.flag} one of {', '.join(splits)}.")

        if others := [split for split in splits if split != chosen]:
            self.notes.append(
                f"{name}: read the split {chosen}, and left out {', '.join(others)}. See {selection.flag}."
            )
        elif chosen != "train" and not selection.split and not selection.for_evaluation:
            self.notes.append(f"{name}: its only split, {chosen}, is trained on.")
        return [chosen]


def check_path(name: str) -> None:
    """Raises `ValueError` if nothing has this path, and it cannot be the name of a data set on the hub."""
    path = Path(name)
    if path.exists():
        return
    is_in_local_folder = "/" in name and path.parent.is_dir()
    is_data_file = file_type(path) in (*ROW_TYPES, ".txt")
    if is_in_local_folder or is_data_file or not _HUB_NAME.fullmatch(name):
        raise ValueError(f"The data path {name} does not exist.")


def file_stamp(file: Path) -> tuple[str, int, int]:
    """Returns the file's real path, size and time of change, which stand for its content in a cache's key."""
    status = file.stat()
    return str(file.resolve()), status.st_size, status.st_mtime_ns


def _reworded(error: Exception) -> str:
    """Returns the message of an error from `datasets`, with our flag in place of its example in Python."""
    message = str(error).partition("\nExample of usage")[0]
    if "available configs" in message:
        message += ". Pass one as --subset."
    return message
