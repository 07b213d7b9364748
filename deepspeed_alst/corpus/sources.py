"""From the names that a user gives to the files and data sets that are read."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import metadata_load

from deepspeed_alst.corpus.files import ROW_FILES, Record, dataset_records, file_type, read_records
from deepspeed_alst.corpus.tables import import_datasets

# The words by which the hub tells a file's split.
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_HAVE_SPLITS = (*ROW_FILES, ".txt", ".text", ".raw", ".tokens")
_PICTURES: tuple[str, ...] = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_PICTURES += (".mp4", ".mkv", ".webm", ".mov", ".avi", ".m4v", ".mpg", ".mpeg")
_METADATA = re.compile(r"(readme|licen[cs]e|citation|notice)(\.(md|txt|cff|bib|rst))?|dataset_infos?\.json", re.I)
_CARD_KEYS = {"configs", "dataset_info", "task_categories", "size_categories", "pretty_name", "license", "language"}


@dataclass(frozen=True)
class Selection:
    """Which part of a data set to read. By default that is its training split, or for evaluation a held-out one."""

    split: str | None = None
    subset: str | None = None
    for_evaluation: bool = False

    @property
    def flag(self) -> str:
        return "--eval-split" if self.for_evaluation else "--split"


class Sources:
    """`stamps` changes when the data does. `notes` say what is left out."""

    def __init__(self, names: Sequence[str], selection: Selection) -> None:
        self.selection = selection
        self.parts: list[Path | tuple[str, Any]] = []  # files, and named `datasets` objects
        self.stamps: list[Any] = []
        self.notes: list[str] = []
        self._folders = [Path(name) for name in names if Path(name).is_dir()]
        for name in names:
            path = Path(name)
            if not path.exists():
                self._add_from_hub(name)
            elif path.is_dir():
                self._add_folder(path)
            elif not path.is_file():
                raise ValueError(f"{path} is a pipe or a device, which cannot be read twice. Save the data in a file.")
            else:
                self._add_files([path])
                if not selection.for_evaluation and _split_of(Path(path.name)) in ("validation", "test"):
                    self.notes.append(f"{path} is trained on, though its name is that of a held-out split.")
        if not self.parts:
            raise ValueError(f"There are no data files in {', '.join(names)}.")
        if (selection.split or selection.subset) and all(Path(name).is_file() for name in names):
            raise ValueError(f"{selection.flag} and --subset choose among a data set's files. Name its folder instead.")

    def records(self) -> Iterator[Record]:
        for part in self.parts:
            if isinstance(part, Path):
                yield from (each._replace(folder=part.parent) for each in read_records(part))
            else:
                folder = next((each for each in self._folders if part[0].startswith(str(each))), Path())
                yield from (
                    each._replace(folder=folder) for each in dataset_records(part[0], lambda part=part: part[1])
                )

    def _add_files(self, files: Sequence[Path]) -> None:
        self.parts += files
        self.stamps += map(stamp, files)

    def _add_dataset(self, name: str, loaded: Any) -> None:
        for split, dataset in loaded.items() if isinstance(loaded, dict) else [(None, loaded)]:
            self.parts.append((f"{name} ({split})" if split else name, dataset))
            self.stamps += [name, split, *(stamp(Path(file["filename"])) for file in dataset.cache_files)]

    def _add_from_hub(self, name: str) -> None:
        check_path(name)
        missing = f"The data path {name} does not exist"
        datasets = import_datasets(f"{missing}. If it is a data set on the hub")
        try:
            splits = datasets.get_dataset_split_names(name, self.selection.subset)
        except Exception as error:  # The hub's client has errors of its own.
            raise ValueError(f"{missing}, and did not load as a data set on the hub: {_in_our_flags(error)}") from None
        chosen = self._choose(name, splits)
        self._add_dataset(
            name, {each: datasets.load_dataset(name, self.selection.subset, split=each) for each in chosen}
        )

    def _add_folder(self, folder: Path) -> None:
        name, card = str(folder), _card(folder)
        if (folder / "dataset_dict.json").exists():
            splits = import_datasets(name).load_from_disk(name)
            self._add_dataset(name, {each: splits[each] for each in self._choose(name, splits)})
        elif (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
            self._add_dataset(name, import_datasets(name).load_from_disk(name))
        elif "configs" in card:
            try:
                files = import_datasets(name).load_dataset_builder(name, self.selection.subset).config.data_files
            except (ValueError, OSError) as error:
                raise ValueError(f"{folder / 'README.md'}: {_in_our_flags(error)}") from None
            self._add_files([Path(file) for each in self._choose(name, files) for file in files[each]])
        elif self.selection.subset:
            raise ValueError(f"--subset needs a data set whose card lists `configs`, and {folder} has none.")
        else:
            self._add_by_name(folder, bool(_CARD_KEYS & card.keys()))

    def _add_by_name(self, folder: Path, has_card: bool) -> None:
        """In a folder of prose or code, a README and a test are text like any other."""
        everything = list(_walk(folder))
        has_rows = any(file_type(file) in ROW_FILES for file in everything)
        everything = [file for file in everything if not (has_rows and file_type(file) in _PICTURES)]  # Rows name them.
        files = [file for file in everything if not ((has_card or has_rows) and _METADATA.fullmatch(file.name))]
        if has_rows and (has_card or (folder / f"{folder.resolve().name}.py").exists()):  # The second is a loader.
            files = [file for file in files if file_type(file) in ROW_FILES]
        if left_out := sorted(set(everything) - set(files)):
            self.notes.append(f"{folder}: left out as no data: {_listed(left_out, folder)}. Name a file to read it.")
        named = {file: _split_of(file.relative_to(folder)) for file in files if file_type(file) in _HAVE_SPLITS}
        splits = defaultdict(set)
        for file in files:
            believed = file_type(file) in ROW_FILES or "train" in named.values()
            splits[(named.get(file) if believed else None) or "train"].add(file)
        chosen = sorted(file for each in self._choose(str(folder), splits) for file in splits[each]) if files else []
        if has_rows and (texts := [file for file in chosen if file_type(file) not in ROW_FILES]):
            self.notes.append(f"{folder}: read as plain text, beside the rows: {_listed(texts, folder)}.")
        self._add_files(chosen)

    def _choose(self, name: str, splits: Collection[str]) -> list[str]:
        wanted, flag, for_evaluation = self.selection.split, self.selection.flag, self.selection.for_evaluation
        defaults = ["validation", "test"] if for_evaluation else ["train"]
        if wanted == "all":
            return list(splits)
        candidates = [wanted] if wanted else defaults + list(splits) * (len(splits) == 1)
        chosen = next((each for each in candidates if each in splits), None)
        if chosen is None:
            raise ValueError(f"{name} has no split {wanted or defaults[0]}. Give {flag} one of {', '.join(splits)}.")
        if others := [each for each in splits if each != chosen]:
            self.notes.append(f"{name}: read the split {chosen}, and left out {', '.join(others)}. See {flag}.")
        elif not (wanted or for_evaluation or chosen == "train"):
            self.notes.append(f"{name}: its only split, {chosen}, is trained on.")
        return [chosen]


def check_path(name: str) -> None:
    """Raises if nothing has this path, and it cannot be the name of a data set on the hub."""
    path = Path(name)
    beside_a_folder = "/" in name and path.parent.is_dir()
    is_hub_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and file_type(path) not in (*ROW_FILES, ".txt")
    if not path.exists() and (beside_a_folder or not is_hub_name):
        raise ValueError(f"The data path {name} does not exist.")


def visible_files(folder: Path) -> list[Path]:
    """As runs of version 1 list a folder: like `_walk`, but blind to linked folders and broken links."""
    files = (file for file in sorted(folder.rglob("*")) if file.is_file())
    return [f for f in files if not any(part.startswith((".", "__pycache__")) for part in f.relative_to(folder).parts)]


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__pycache__"))


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Files at any depth, without hidden ones and Python's caches. Links are followed, but not in a circle."""
    above = (*above, folder.resolve())
    for path in sorted(path for path in folder.iterdir() if not is_hidden(path.name)):
        if not path.exists():
            raise ValueError(f"{path} is a broken link. Restore its file, or remove it.")
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in above:
            yield from _walk(path, above)


def _listed(files: Sequence[Path], folder: Path) -> str:
    more = f" and {len(files) - 5:,} more" if len(files) > 5 else ""
    return ", ".join(str(file.relative_to(folder)) for file in files[:5]) + more


def stamp(file: Path) -> tuple[str, int, int]:
    return str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns


def _split_of(path: Path) -> str | None:
    """The outermost part of the path that names a split decides, and in it a held-out split comes first."""
    for part in path.parts:
        for split, words in reversed(_SPLIT_WORDS.items()):
            if re.search(rf"(?<![a-z])({words})(?![a-z])", part, re.I):
                return split
    return None


def _card(folder: Path) -> dict[str, Any]:
    try:
        return metadata_load(folder / "README.md") or {}
    except Exception:  # There is no README, or it has no YAML header.
        return {}


def _in_our_flags(error: Exception) -> str:
    text = str(error).partition("\nExample of usage")[0]
    return f"{text}. Pass one as --subset." if "available configs" in text else text
