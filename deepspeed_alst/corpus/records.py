"""This module holds what all readers of data files share: the `Record` that they yield, file types, and `open_text`."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import fsspec
from fsspec.utils import infer_compression

from deepspeed_alst.corpus.limits import NOT_UTF8

JSON_TYPES = (".jsonl", ".ndjson", ".json")
TABLE_TYPES = (".parquet", ".arrow")
CSV_TYPES = (".csv", ".tsv")
ROW_TYPES = (*JSON_TYPES, *TABLE_TYPES, *CSV_TYPES)  # A file of any other type is one text document.

# A file that starts with none of these is UTF-8. An XML declaration shows the byte order as a byte-order mark does.
_UTF16_STARTS = {
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    "<?".encode("utf-16-le"): "utf-16-le",
    "<?".encode("utf-16-be"): "utf-16-be",
}


class Record(NamedTuple):
    """A `Record` is one row of a data file, or one whole text file.

    Attributes:
        place: Where the record is, for messages, such as "a.jsonl, line 3".
        value: Unparsed JSON as bytes, a row as a dict, a text file as an iterator of strings, or the `ValueError` that
            says why the row is bad.
        size: About how many characters the record has.
        folder: The folder at which the record's relative paths of images and videos start.
    """

    place: str
    value: Any
    size: int = 0
    folder: Path = Path()


class CsvRow(dict[str, str]):
    """A `CsvRow` also has a `header_hint`, which tells the user in an error which line gave the columns' names."""

    header_hint: str


def file_type(path: Path) -> str:
    """Returns the file's suffix in lower case, ignoring compression: ".jsonl" for "a.JSONL.gz"."""
    if infer_compression(path.name):
        path = Path(path.stem)
    return path.suffix.lower()


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a text file that may be compressed. The text has plain line feeds and no byte-order mark.

    Invalid UTF-8 bytes become surrogates, so that a reader can find them with `is_utf8` and name their line.
    """
    try:
        with fsspec.filesystem("file").open(str(path), compression=infer_compression(path.name)) as file:
            stream = io.BufferedReader(file)
            yield io.TextIOWrapper(stream, _encoding_of(stream.peek()), errors="surrogateescape")
    except UnicodeError:
        raise ValueError(f"{path}: {NOT_UTF8}.") from None
    except ValueError:  # A reader has raised this, and has named the line.
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        raise ValueError(f"{path}: cannot read on ({error}). Is the file whole?") from None


def _encoding_of(first_bytes: bytes) -> str:
    for start, encoding in _UTF16_STARTS.items():
        if first_bytes.startswith(start):
            return encoding
    return "utf-8-sig"
