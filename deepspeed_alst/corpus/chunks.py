"""This module holds what the tokenizing workers hand back: chunks of the token stream, and a report for the user."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from deepspeed_alst.corpus.media_files import MediaFile

_BAD_ROWS_SHOWN = 10


@dataclass
class DataReport:
    """A `DataReport` collects what the user should know about some records.

    Attributes:
        notes: For each warning, how many records have it, and the place of the first.
        bad_rows: How many rows could not be encoded.
        errors: The messages of the first few bad rows.
        new_stops: The tokens that end answers, but at which the model's `generate()` would not stop.
    """

    notes: dict[str, tuple[int, str]] = field(default_factory=dict)
    bad_rows: int = 0
    errors: list[str] = field(default_factory=list)
    new_stops: set[int] = field(default_factory=set)

    def add_note(self, text: str, place: str, count: int = 1) -> None:
        earlier_count, first_place = self.notes.get(text, (0, place))
        self.notes[text] = (earlier_count + count, first_place)

    def add_bad_row(self, place: str, error: ValueError) -> None:
        self.bad_rows += 1
        if len(self.errors) < _BAD_ROWS_SHOWN:
            self.errors.append(f"{place}: {error}.")

    def extend(self, later: "DataReport") -> None:
        """Adds the report of the records that follow."""
        for text, (count, place) in later.notes.items():
            self.add_note(text, place, count)
        self.bad_rows += later.bad_rows
        self.errors = (self.errors + later.errors)[:_BAD_ROWS_SHOWN]
        self.new_stops |= later.new_stops

    def warnings(self) -> list[str]:
        warnings = [f"{text}: {count:,}, first at {place}." for text, (count, place) in self.notes.items()]
        if self.bad_rows:
            heading = f"Bad rows skipped: {self.bad_rows:,}."
            if self.bad_rows > len(self.errors):
                heading += " The first ones:"
            warnings.append("\n  ".join([heading, *self.errors]))
        return warnings


class PlacedMedia(NamedTuple):
    """`PlacedMedia` is an image or a video with the range of its placeholders among a chunk's tokens."""

    start: int
    stop: int
    file: MediaFile


@dataclass
class TokenChunk:
    """A `TokenChunk` is one stretch of a corpus's token stream, in which documents lie end to end.

    Attributes:
        tokens: `[tokens, 2]` ids and labels.
        lengths: The length of each document that starts in this chunk.
        followers: The indices in `lengths` of the documents that should stay with the one before, as a chat's do.
        continued_length: How many of the first tokens still belong to the last document of the chunk before.
        media: The images and videos among the tokens.
        report: The warnings and bad rows of the chunk's records.
        input_size: About how many characters those records have, for the progress bar.
    """

    tokens: np.ndarray
    lengths: list[int] = field(default_factory=list)
    followers: list[int] = field(default_factory=list)
    continued_length: int = 0
    media: list[PlacedMedia] = field(default_factory=list)
    report: DataReport = field(default_factory=DataReport)
    input_size: int = 0
