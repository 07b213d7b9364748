"""Reading records from data files, a little at a time."""

import csv
import glob
import io
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import fsspec
from fsspec.utils import infer_compression
from w3lib.encoding import read_bom

from deepspeed_alst.corpus.limits import LONGEST_ROW, NOT_UTF8, TOO_DEEP, TOO_LONG, is_utf8
from deepspeed_alst.corpus.tables import import_datasets, table_rows

JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".parquet", ".arrow")
ROW_FILES = (*JSON, *TABLES, ".csv", ".tsv")
_CHUNK = 1 << 16
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


class Record(NamedTuple):
    """`value` is JSON in bytes, a row, a text file as an iterator of strings, or the `ValueError` of a bad row."""

    place: str
    value: Any
    size: int = 0
    folder: Path = Path()  # where the paths in it start


class CsvRow(dict[str, str]):
    """`header` says which line gave the names, for an error about them."""

    header: str


def file_type(path: Path) -> str:
    return Path(path.stem if infer_compression(path.name) else path).suffix.lower()


def read_records(path: Path) -> Iterator[Record]:
    """A fault after which no further row can be found is raised."""
    kind = file_type(path)
    if infer_compression(path.name) == "zip":
        raise ValueError(f"{path}: archives are not read. Unpack it.")
    if kind in TABLES:
        yield from dataset_records(str(path), lambda: stream_table(path))
    elif kind in JSON:
        with open_text(path) as text:
            start = text.read(_CHUNK).lstrip()
        yield from _json_values(path) if start.startswith("[") or re.match(r"{\s*\n", start) else _json_lines(path)
    elif kind in ROW_FILES:
        yield from _csv_rows(path)
    else:
        yield Record(str(path), _text(path))


def stream_table(path: Path) -> Any:
    datasets = import_datasets(str(path))
    return datasets.load_dataset(file_type(path)[1:], data_files=glob.escape(str(path)), split="train", streaming=True)


def dataset_records(name: str, load: Any) -> Iterator[Record]:
    """The rows of the `datasets` object that `load()` returns."""
    import_datasets(name)
    number = 0
    try:
        for number, (row, size) in enumerate(table_rows(load()), 1):
            yield Record(f"{name}, row {number}", row, size)
    except (OSError, ValueError) as error:
        raise ValueError(f"{name}, after row {number}: cannot read on ({error}). Is the file whole?") from None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """With plain line feeds, whatever the byte-order mark. Bad bytes pass as surrogates, so errors can name a line."""
    try:
        with fsspec.filesystem("file").open(str(path), compression=infer_compression(path.name)) as raw:
            stream = io.BufferedReader(raw)
            encoding, mark = read_bom(stream.peek(4))
            stream.read(len(mark or b""))
            yield io.TextIOWrapper(stream, encoding or "utf-8", errors="surrogateescape")
    except UnicodeError:
        raise ValueError(f"{path}: {NOT_UTF8}.") from None
    except ValueError:
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        raise ValueError(f"{path}: cannot read on ({error}). Is the file whole?") from None


def _text(path: Path) -> Iterator[str]:
    line = 1
    with open_text(path) as text:
        while chunk := text.read(_CHUNK):
            if not is_utf8(chunk):
                line += list(map(is_utf8, chunk.split("\n"))).index(False)
                raise ValueError(f"{path}, line {line}: {NOT_UTF8}.")
            line += chunk.count("\n")
            yield chunk


def _json_record(place: str, text: str) -> Record:
    """As bytes, since one emoji makes Python hold a whole string at four bytes a character."""
    return Record(place, text.encode(errors="surrogatepass"), len(text))


def _json_lines(path: Path) -> Iterator[Record]:
    with open_text(path) as text:
        for number in itertools.count(1):
            if not (line := text.readline(LONGEST_ROW + 1)):
                return
            if len(line) > LONGEST_ROW:
                yield Record(f"{path}, line {number}", ValueError(TOO_LONG), len(line))
                while line and not line.endswith("\n"):
                    line = text.readline(_CHUNK)
            elif not line.isspace():
                record, line = _json_record(f"{path}, line {number}", line.lstrip("\ufeff")), ""
                yield record


def _json_values(path: Path) -> Iterator[Record]:
    """The items of an array, or indented objects one after another. An array may be far larger than memory."""
    decoder, line, buffer, at, open_array = json.JSONDecoder(), 1, "", 0, False
    with open_text(path) as text:
        while True:
            start = _BETWEEN_ROWS.match(buffer, at).end()  # type: ignore[union-attr]
            line, at = line + buffer.count("\n", at, start), start
            if buffer.startswith("]" if open_array else "[", at):
                open_array, at = not open_array, at + 1
                continue
            try:
                end = decoder.raw_decode(buffer, at)[1]
            except RecursionError:
                raise ValueError(f"{path}, line {line}: {TOO_DEEP}.") from None
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
                if cut_off and len(buffer) - at > LONGEST_ROW:
                    raise ValueError(f"{path}, line {line}: {TOO_LONG}.") from None
                if cut_off and (more := text.read(max(len(buffer) - at, _CHUNK))):
                    buffer, at = buffer[at:] + more, 0
                    continue
                if at == len(buffer) and not open_array:
                    return
                line += buffer.count("\n", at, error.pos)
                cure = "Is the file whole?" if cut_off else "Repair the JSON there."
                raise ValueError(f"{path}, line {line}: {error.msg}. {cure}") from None
            yield _json_record(f"{path}, line {line}", buffer[at:end])
            line, at = line + buffer.count("\n", at, end), end


def _csv_rows(path: Path) -> Iterator[Record]:
    """Every cell stays text, also "NA" and "007", which `datasets` would turn into other values."""
    csv.field_size_limit(LONGEST_ROW)
    with open_text(path) as text:
        lines = iter(lambda: text.readline(LONGEST_ROW + 2), "")
        first, skipped = next(lines, ""), 0
        while first.isspace() or first.startswith("sep="):  # The second is a hint for spreadsheets.
            first, skipped = next(lines, ""), skipped + 1
        delimiter = max("\t,;" if file_type(path) == ".tsv" else ",;\t", key=first.count)
        reader = csv.reader(itertools.chain([first], lines), delimiter=delimiter, strict=True)
        place = f"{path}, line {skipped + 1}"
        header = f"Here line {skipped + 1} was read as the header: if it is a title, remove it"
        try:
            names = [name.strip().lower() for name in next(reader)]
            if not is_utf8(first):
                raise ValueError(f"{place}: {NOT_UTF8}.")
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise ValueError(f"{place}: two columns are named {twice[0]}. Rename one. {header}.")
            place = f"{path}, line {skipped + reader.line_num + 1}"
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield Record(place, _csv_row(names, cells, header), sum(map(len, cells)))
                place = f"{path}, line {skipped + reader.line_num + 1}"
        except csv.Error as error:
            raise ValueError(f"{place}: {error}. Quote a cell that holds quotes, and double those inside it.") from None


def _csv_row(names: list[str], cells: list[str], header: str) -> CsvRow | ValueError:
    if not all(map(is_utf8, cells)):
        return ValueError(NOT_UTF8)
    if any(cells[len(names) :]):
        return ValueError(
            f"{len(cells)} cells stand under {len(names)} names. Quote a cell that holds the separator. {header}"
        )
    row = CsvRow(zip(names, cells, strict=False))
    row.header = header
    return row
