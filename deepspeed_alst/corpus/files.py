"""This module reads the records of a data file, a little at a time.

JSON, CSV and text are read with the standard library and not with `datasets`, which is optional, changes values to fit
one type for each column, and can neither name nor skip a bad line.
"""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from fsspec.utils import infer_compression

from deepspeed_alst.corpus.limits import LONGEST_ROW, NOT_UTF8, TOO_DEEP, TOO_LONG, is_utf8
from deepspeed_alst.corpus.records import CSV_TYPES, JSON_TYPES, TABLE_TYPES, CsvRow, Record, file_type, open_text
from deepspeed_alst.corpus.tables import dataset_records, stream_table

_READ_SIZE = 1 << 16  # characters
_ARRAY_OR_INDENTED_OBJECT = re.compile(r"\[|{\s*\n")
_BETWEEN_JSON_VALUES = re.compile(r"[\s,\ufeff]*")
# The end of a buffer may cut a number, a word or an escape, and the parser then points to where that one starts.
_LONGEST_JSON_ATOM = 16


def read_records(path: Path) -> Iterator[Record]:
    """Yields the records of one file.

    A bad row is yielded as a record that holds its error, so that it can be skipped. A fault after which no further
    row can be found raises `ValueError`.
    """
    if infer_compression(path.name) == "zip":
        raise ValueError(f"{path}: archives are not read. Unpack it.")
    suffix = file_type(path)
    if suffix in TABLE_TYPES:
        yield from dataset_records(str(path), lambda: stream_table(path))
    elif suffix in JSON_TYPES:
        yield from _json_records(path)
    elif suffix in CSV_TYPES:
        yield from _csv_records(path)
    else:
        yield Record(str(path), _text_blocks(path))


def _text_blocks(path: Path) -> Iterator[str]:
    line_number = 1
    with open_text(path) as file:
        while block := file.read(_READ_SIZE):
            if not is_utf8(block):
                valid_lines = list(itertools.takewhile(is_utf8, block.split("\n")))
                raise ValueError(f"{path}, line {line_number + len(valid_lines)}: {NOT_UTF8}.")
            line_number += block.count("\n")
            yield block


def _json_records(path: Path) -> Iterator[Record]:
    """Chooses a reader by the file's first characters, since any of the JSON suffixes may hold either form."""
    with open_text(path) as file:
        beginning = file.read(_READ_SIZE).lstrip()
    with open_text(path) as file:
        if _ARRAY_OR_INDENTED_OBJECT.match(beginning):
            yield from _JsonValueReader(path, file).records()
        else:
            yield from _json_lines(path, file)


def _json_record(place: str, text: str) -> Record:
    # The record holds bytes, since one emoji makes Python store a whole string at four bytes a character.
    return Record(place, text.encode(errors="surrogatepass"), len(text))


def _json_lines(path: Path, file: TextIO) -> Iterator[Record]:
    line_number = 0
    while line := file.readline(LONGEST_ROW + 1):
        line_number += 1
        place = f"{path}, line {line_number}"
        if len(line) > LONGEST_ROW:
            yield Record(place, ValueError(TOO_LONG), len(line))
            while line and not line.endswith("\n"):  # The rest of the line is passed over.
                line = file.readline(_READ_SIZE)
        elif not line.isspace():
            record = _json_record(place, line.lstrip("\ufeff"))  # Joined files have a byte-order mark in the middle.
            del line  # A long row would otherwise be held twice while it is encoded.
            yield record


class _JsonValueReader:
    """A `_JsonValueReader` reads the items of a JSON array, or indented objects that follow one another.

    The array may be far larger than memory, so only a buffer around the current item is held.
    """

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path = path
        self._file = file
        self._buffer = ""
        self._position = 0  # in the buffer
        self._line_number = 1  # of that position

    def records(self) -> Iterator[Record]:
        decoder = json.JSONDecoder()
        in_array = False
        while True:
            self._skip_separators()
            if self._buffer.startswith("]" if in_array else "[", self._position):
                in_array = not in_array
                self._position += 1
                continue
            try:
                end = decoder.raw_decode(self._buffer, self._position)[1]
            except RecursionError:
                raise ValueError(f"{self._place}: {TOO_DEEP}.") from None
            except json.JSONDecodeError as error:
                is_cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _LONGEST_JSON_ATOM
                if is_cut_off and self._extend_buffer():
                    continue
                if self._position == len(self._buffer) and not in_array:
                    return
                self._advance_to(error.pos)
                advice = "Is the file whole?" if is_cut_off else "Repair the JSON there."
                raise ValueError(f"{self._place}: {error.msg}. {advice}") from None
            yield _json_record(self._place, self._buffer[self._position : end])
            self._advance_to(end)

    @property
    def _place(self) -> str:
        return f"{self._path}, line {self._line_number}"

    def _skip_separators(self) -> None:
        if separators := _BETWEEN_JSON_VALUES.match(self._buffer, self._position):
            self._advance_to(separators.end())

    def _advance_to(self, position: int) -> None:
        self._line_number += self._buffer.count("\n", self._position, position)
        self._position = position

    def _extend_buffer(self) -> bool:
        """Reads more of the file, and returns whether there was any."""
        unread = len(self._buffer) - self._position
        if unread > LONGEST_ROW:
            raise ValueError(f"{self._place}: {TOO_LONG}.") from None
        # Each attempt parses the item from its start. Doubling the buffer keeps the total time linear.
        text = self._file.read(max(unread, _READ_SIZE))
        if not text:
            return False
        self._buffer = self._buffer[self._position :] + text
        self._position = 0
        return True


def _csv_records(path: Path) -> Iterator[Record]:
    """Yields the rows of a CSV file. Every cell stays text, also "NA" and "007"."""
    csv.field_size_limit(LONGEST_ROW)
    with open_text(path) as file:
        lines = iter(lambda: file.readline(LONGEST_ROW + 2), "")
        header_line, header_number = _find_header(lines)
        header_hint = f"Here line {header_number} was read as the header: if it is a title, remove it"
        # The header's most frequent delimiter is taken. In a tie, the first one here wins.
        delimiters = "\t,;" if file_type(path) == ".tsv" else ",;\t"
        delimiter = max(delimiters, key=header_line.count)
        reader = csv.reader(itertools.chain([header_line], lines), delimiter=delimiter, strict=True)

        # A row may span several lines, so its place is worked out before it is read.
        place = f"{path}, line {header_number}"
        try:
            names = [name.strip().lower() for name in next(reader)]
            if not is_utf8(header_line):
                raise ValueError(f"{place}: {NOT_UTF8}.")
            if repeated := [name for name in names if name and names.count(name) > 1]:
                raise ValueError(f"{place}: two columns are named {repeated[0]}. Rename one. {header_hint}.")
            place = f"{path}, line {header_number + reader.line_num}"
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield Record(place, _csv_row(names, cells, header_hint), sum(map(len, cells)))
                place = f"{path}, line {header_number + reader.line_num}"
        except csv.Error as error:
            raise ValueError(f"{place}: {error}. Quote a cell that holds quotes, and double those inside it.") from None


def _find_header(lines: Iterator[str]) -> tuple[str, int]:
    """Returns a CSV file's header line and its number. Blank lines and a spreadsheet's "sep=" hint may come first."""
    line = next(lines, "")
    line_number = 1
    while line.isspace() or line.startswith("sep="):
        line = next(lines, "")
        line_number += 1
    return line, line_number


def _csv_row(names: list[str], cells: list[str], header_hint: str) -> CsvRow | ValueError:
    """Returns the row, or the error that makes it a bad row."""
    if not all(map(is_utf8, cells)):
        return ValueError(NOT_UTF8)
    if any(cells[len(names) :]):
        return ValueError(
            f"{len(cells)} cells stand under {len(names)} names. Quote a cell that holds the separator. {header_hint}"
        )
    row = CsvRow(zip(names, cells, strict=False))
    row.header_hint = header_hint
    return row
