"""This module makes the rows of runs that began with checkpoint format 1.

Such a run resumes with the labels that it began with, faults included. So what this file computes must never change,
and it does not share the code that reads and labels the rows of newer runs.
"""

import argparse
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.corpus.chunks import TokenChunk
from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.options import DataOptions
from deepspeed_alst.corpus.packing import PackedRows
from deepspeed_alst.corpus.records import JSON_TYPES, TABLE_TYPES, file_type, open_text
from deepspeed_alst.corpus.sources import file_stamp
from deepspeed_alst.corpus.tables import stream_table

_CACHE_FORMAT = 1
# This noncharacter is put inside a special token's spelling in a message, so that the spelling stays text.
_BREAK = "\ufdd0"
_TEXT_PART_SIZE = 1 << 20  # characters


class _LabelledIds(NamedTuple):
    ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class _TextFile:
    parts: Iterator[str]


def corpora_of_version_1(
    args: argparse.Namespace, encoder: Encoder, output_dir: Path
) -> tuple[PackedRows, dict[str, PackedRows]]:
    """Returns the rows to train on, and the rows to evaluate on by their name, as `corpora` does for newer runs."""
    _refuse_newer_flags(args, encoder.options)
    cache = output_dir / "data"
    evaluation = {}
    if args.eval_data:
        evaluation[", ".join(args.eval_data)] = _packed_rows(args.eval_data, encoder, args.max_length, cache)
    return _packed_rows(args.data, encoder, args.max_length, cache), evaluation


def _refuse_newer_flags(args: argparse.Namespace, options: DataOptions) -> None:
    defaults = DataOptions()
    given = [name for name in ("split", "subset", "eval_split") if getattr(args, name)]
    given += [name for name, value in vars(options).items() if value != getattr(defaults, name)]
    if given:
        raise ValueError(
            f"Cannot resume with --{given[0].replace('_', '-')}: this run keeps the labels that it began with in an "
            "earlier release. Drop the flag, or start a new run in another --output-dir."
        )


def _packed_rows(names: Sequence[str], encoder: Encoder, max_length: int, cache: Path) -> PackedRows:
    files = []
    for path in map(Path, names):
        files += _visible_files(path) if path.is_dir() else [path]
    return PackedRows(
        cache,
        key=(_CACHE_FORMAT, encoder.model, max_length, [file_stamp(file) for file in files]),
        max_length=max_length,
        make_chunks=lambda: _chunks(files, _Version1Encoder(encoder)),
        facts={"name": ", ".join(names), "files": len(files)},
    )


def _visible_files(folder: Path) -> list[Path]:
    """Returns a folder's visible files. Unlike in newer runs, linked folders and broken links are passed over."""
    files = []
    for path in sorted(folder.rglob("*")):
        is_hidden = any(name.startswith((".", "__pycache__")) for name in path.relative_to(folder).parts)
        if path.is_file() and not is_hidden:
            files.append(path)
    return files


def _chunks(files: list[Path], encoder: "_Version1Encoder") -> Iterator[TokenChunk]:
    for file in files:
        try:
            for record in _records(file):
                # Every record opens one document, even if it gives no tokens. Its parts then continue that document.
                yield TokenChunk(np.empty((0, 2), np.int32), lengths=[0])
                for ids, labels in encoder.encode(record):
                    yield TokenChunk(np.array([ids, labels], np.int32).T.copy(), continued_length=len(ids))
        except (ValueError, TypeError, TemplateError) as error:
            raise ValueError(f"Cannot resume: {file} is not the data that the run began with ({error}).") from None


def _records(file: Path) -> Iterator[Any]:
    if file_type(file) in TABLE_TYPES:
        yield from stream_table(file)
        return
    with open_text(file) as lines:
        if file_type(file) in JSON_TYPES:
            yield from (json.loads(line.lstrip("\ufeff")) for line in lines if line.strip())
        else:
            yield _TextFile(_text_parts(lines))


def _text_parts(lines: Iterator[str]) -> Iterator[str]:
    part = []
    size = 0
    for line in lines:
        part.append(line)
        size += len(line)
        if size >= _TEXT_PART_SIZE:
            yield "".join(part)
            part = []
            size = 0
    yield "".join(part)


class _Version1Encoder:
    """A `_Version1Encoder` tokenizes and labels records as format 1 did, with the tokenizer of a newer `Encoder`."""

    def __init__(self, encoder: Encoder) -> None:
        self._model = encoder.model
        self._vocabulary = encoder.vocabulary
        self._tokenizer = encoder.tokenizer

    def encode(self, record: Any) -> Iterator[_LabelledIds]:
        """Yields the record's one document, in parts."""
        row = {}
        if isinstance(record, Mapping):
            row = {key: value for key, value in record.items() if value is not None}
        if "input_ids" in row:
            yield self._checked(row["input_ids"], row.get("labels", row["input_ids"]))
            return
        if self._tokenizer is None:
            raise ValueError(f"{self._model} has no tokenizer, so rows need input_ids")

        prompt, completion = row.get("prompt"), row.get("completion")
        if isinstance(record, _TextFile):
            yield from self._text(record.parts)
        elif "messages" in row:
            yield self._chat(row["messages"], row.get("tools"))
        elif isinstance(prompt, list) and isinstance(completion, list):
            yield self._chat(prompt + completion, row.get("tools"), prompt_length=len(prompt))
        elif isinstance(prompt, str) and isinstance(completion, str):
            yield from self._text([prompt + completion], prompt_length=len(prompt))
        elif isinstance(row.get("text"), str):
            yield from self._text([row["text"]])
        else:
            contents = ", ".join(f"{key} ({type(value).__name__})" for key, value in row.items())
            raise ValueError(
                "a row must be an object with text, input_ids, messages, or prompt and completion; "
                f"found {contents or type(record).__name__}"
            )

    def _text(self, parts: Iterable[str], prompt_length: int = 0) -> Iterator[_LabelledIds]:
        """Yields each part, and then an end token. A part's first `prompt_length` characters are not trained on."""
        last_ids: list[int] = []
        for index, text in enumerate(part for part in parts if part):
            trained_ranges = [(prompt_length, len(text))]
            labelled = self._tokenize(text, trained_ranges, add_special_tokens=index == 0, split_special_tokens=True)
            last_ids = labelled.ids
            yield labelled
        eos = self._tokenizer.eos_token_id
        if last_ids and eos is not None and last_ids[-1] != eos:
            yield _LabelledIds([eos], [eos])

    def _chat(self, raw_messages: Any, tools: Any, prompt_length: int = 0) -> _LabelledIds:
        """Labels the answers after the first `prompt_length` messages, without the headers that prompt them."""
        messages = self._read_messages(raw_messages)
        trained = [
            index for index in range(max(prompt_length, 1), len(messages)) if messages[index]["role"] == "assistant"
        ]
        if not trained:
            raise ValueError("there is no assistant turn after a prompt to train on")
        text = self._render(messages, tools)
        trained_ranges = [self._answer_range(text, messages[: index + 1], tools) for index in trained]

        ids: list[int] = []
        labels: list[int] = []
        offset = 0
        for piece in text.split(_BREAK):
            ranges_in_piece = [(start - offset, stop - offset) for start, stop in trained_ranges]
            labelled = self._tokenize(piece, ranges_in_piece, add_special_tokens=False)
            ids += labelled.ids
            labels += labelled.labels
            offset += len(piece) + len(_BREAK)
        return _LabelledIds(ids, labels)

    def _read_messages(self, raw_messages: Any) -> list[dict[str, Any]]:
        is_list = isinstance(raw_messages, list)
        if not is_list or not all(isinstance(raw, Mapping) and "role" in raw for raw in raw_messages):
            raise ValueError("messages must be a list of objects with role and content")
        if not self._tokenizer.chat_template:
            raise ValueError(f"{self._model} has no chat template. Use an instruction-tuned model, or text rows")
        messages = [
            {key: self._with_special_tokens_as_text(value) for key, value in raw.items() if value is not None}
            for raw in raw_messages
        ]
        if not all(isinstance(message.get("content", ""), str) for message in messages):
            raise ValueError("a message's content must be a string")
        return messages

    def _render(self, messages: list[dict[str, Any]], tools: Any, **options: bool) -> str:
        return self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)

    def _answer_range(self, text: str, messages: list[dict[str, Any]], tools: Any) -> tuple[int, int]:
        """Returns where the last of these `messages`, an answer, lies in the `text` of the whole chat."""
        prompt = self._render(messages[:-1], tools, add_generation_prompt=True)
        through_answer = self._render(messages, tools)
        if not text.startswith(prompt):
            raise ValueError("the chat template rewrites earlier turns, so give this row as input_ids and labels")
        if text.startswith(through_answer):
            return len(prompt), len(through_answer)

        # Some templates render a turn differently once it is not the last. It then ends at the next end token.
        eos_token = self._tokenizer.eos_token
        eos_start = text.find(eos_token, len(prompt)) if eos_token else -1
        if eos_start < 0:
            raise ValueError("the chat template hides where a turn ends, so give this row as input_ids and labels")
        return len(prompt), eos_start + len(eos_token)

    def _with_special_tokens_as_text(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return self._special_pattern.sub(lambda match: match[0][0] + _BREAK + match[0][1:], value)

    @functools.cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        spellings = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, spellings)) or "(?!)")

    def _tokenize(self, text: str, trained_ranges: list[tuple[int, int]], **options: bool) -> _LabelledIds:
        """Tokenizes a text, and labels each token that ends inside one of the `trained_ranges` of characters."""
        is_all_trained = trained_ranges == [(0, len(text))]
        encoding = self._tokenizer(text, return_offsets_mapping=not is_all_trained, verbose=False, **options)
        ids = encoding["input_ids"]
        if is_all_trained:
            return self._checked(ids, ids)
        labels = []
        for token, (_, token_end) in zip(ids, encoding["offset_mapping"], strict=True):
            is_trained = any(start < token_end <= stop for start, stop in trained_ranges)
            labels.append(token if is_trained else IGNORE)
        return self._checked(ids, labels)

    def _checked(self, ids: Any, labels: Any) -> _LabelledIds:
        if not isinstance(ids, list) or not isinstance(labels, list) or len(ids) != len(labels):
            raise ValueError("input_ids and labels must be lists of the same length")
        for token in itertools.chain(ids, (label for label in labels if label != IGNORE)):
            if type(token) is not int or not 0 <= token < self._vocabulary:
                raise ValueError(f"{token!r} is not a token id of this model, whose vocabulary has {self._vocabulary}")
        return _LabelledIds(ids, labels)
