"""The rows of runs that began with checkpoint format 1.

Such a run resumes with the labels that it began with, faults included. So what this file computes must never change.
"""

import argparse
import functools
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.corpus.build import Batch
from deepspeed_alst.corpus.encode import DataOptions, Encoder
from deepspeed_alst.corpus.files import JSON, TABLES, file_type, open_text, stream_table
from deepspeed_alst.corpus.packing import PackedRows
from deepspeed_alst.corpus.sources import stamp, visible_files

Tokens = tuple[list[int], list[int]]  # ids and labels
# A noncharacter, put inside a special token's spelling in a user's message so that it stays text.
_BREAK = "\ufdd0"
_TEXT_PART = 1 << 20


def corpora_of_version_1(
    args: argparse.Namespace, encoder: Encoder, output_dir: Path
) -> tuple[PackedRows, dict[str, PackedRows]]:
    """Like `corpora`."""
    chosen = {key: getattr(args, key) for key in ("split", "subset", "eval_split")}
    chosen |= {key: value != getattr(DataOptions(), key) for key, value in vars(encoder.options).items()}
    for key in filter(chosen.get, chosen):
        raise ValueError(
            f"Cannot resume with --{key.replace('_', '-')}: this run keeps the labels that it began with in an earlier "
            "release. Drop the flag, or start a new run in another --output-dir."
        )
    common = encoder, args.max_length, output_dir / "data"
    evaluation = {", ".join(args.eval_data): _rows(args.eval_data, *common)} if args.eval_data else {}
    return _rows(args.data, *common), evaluation


def _rows(names: Sequence[str], encoder: Encoder, max_length: int, cache: Path) -> PackedRows:
    files = [file for path in map(Path, names) for file in (visible_files(path) if path.is_dir() else [path])]
    key = 1, encoder.model, max_length, list(map(stamp, files))
    facts = {"name": ", ".join(names), "files": len(files)}
    return PackedRows(cache, key, max_length, lambda: _batches(files, _Encoder(encoder)), facts)


def _batches(files: list[Path], encoder: "_Encoder") -> Iterator[Batch]:
    for file in files:
        try:
            for record in _records(file):
                yield Batch(np.empty((0, 2), np.int32), [0])
                for ids, labels in encoder.encode(record):
                    yield Batch(np.array([ids, labels], np.int32).T.copy(), [~len(ids)])
        except (ValueError, TypeError, TemplateError) as error:
            raise ValueError(f"Cannot resume: {file} is not the data that the run began with ({error}).") from None


@dataclass(frozen=True)
class _TextFile:
    parts: Iterator[str]


def _records(file: Path) -> Iterator[Any]:
    if file_type(file) in TABLES:
        yield from stream_table(file)
        return
    with open_text(file) as lines:
        if file_type(file) in JSON:
            yield from (json.loads(line.lstrip("\ufeff")) for line in lines if line.strip())
        else:
            yield _TextFile(_parts(lines))


def _parts(lines: Iterator[str]) -> Iterator[str]:
    part, size = [], 0
    for line in lines:
        part.append(line)
        size += len(line)
        if size >= _TEXT_PART:
            yield "".join(part)
            part, size = [], 0
    yield "".join(part)


class _Encoder:
    def __init__(self, encoder: Encoder) -> None:
        self.model, self.vocabulary, self.tokenizer = encoder.model, encoder.vocabulary, encoder.tokenizer

    def encode(self, record: Any) -> Iterator[Tokens]:
        """One document, in parts."""
        row = {key: value for key, value in record.items() if value is not None} if isinstance(record, Mapping) else {}
        if "input_ids" in row:
            yield self._checked(row["input_ids"], row.get("labels", row["input_ids"]))
            return
        if self.tokenizer is None:
            raise ValueError(f"{self.model} has no tokenizer, so rows need input_ids")
        if isinstance(record, _TextFile):
            yield from self._text((part, len(part)) for part in record.parts)
        elif "messages" in row:
            yield self._chat(row["messages"], 0, row.get("tools"))
        elif isinstance(row.get("prompt"), list) and isinstance(row.get("completion"), list):
            yield self._chat(row["prompt"] + row["completion"], len(row["prompt"]), row.get("tools"))
        elif isinstance(row.get("prompt"), str) and isinstance(row.get("completion"), str):
            yield from self._text(iter([(row["prompt"] + row["completion"], len(row["completion"]))]))
        elif isinstance(row.get("text"), str):
            yield from self._text(iter([(row["text"], len(row["text"]))]))
        else:
            found = ", ".join(f"{key} ({type(value).__name__})" for key, value in row.items()) or type(record).__name__
            raise ValueError(
                f"a row must be an object with text, input_ids, messages, or prompt and completion; found {found}"
            )

    def _text(self, parts: Iterator[tuple[str, int]]) -> Iterator[Tokens]:
        """Each part comes with how many of its last characters are trained on."""
        eos = self.tokenizer.eos_token_id
        ids: list[int] = []
        for index, (text, trained) in enumerate(part for part in parts if part[0]):
            spans = [(len(text) - trained, len(text))]
            ids, labels = self._tokens(text, spans, add_special_tokens=index == 0, split_special_tokens=True)
            yield ids, labels
        if ids and eos is not None and ids[-1] != eos:
            yield [eos], [eos]

    def _chat(self, messages: Any, first_trained: int, tools: Any) -> Tokens:
        """Assistant turns from `first_trained` on are trained on, without the headers that prompt them."""
        if not isinstance(messages, list) or not all(isinstance(turn, Mapping) and "role" in turn for turn in messages):
            raise ValueError("messages must be a list of objects with role and content")
        if not self.tokenizer.chat_template:
            raise ValueError(f"{self.model} has no chat template. Use an instruction-tuned model, or text rows")
        turns = [{key: self._as_text(value) for key, value in turn.items() if value is not None} for turn in messages]
        if not all(isinstance(turn.get("content", ""), str) for turn in turns):
            raise ValueError("a message's content must be a string")
        trained = [at for at, turn in enumerate(turns) if turn["role"] == "assistant" and at >= max(first_trained, 1)]
        if not trained:
            raise ValueError("there is no assistant turn after a prompt to train on")
        render = functools.partial(self.tokenizer.apply_chat_template, tools=tools, tokenize=False)
        text, spans = render(turns), []
        for at in trained:
            before, through = render(turns[:at], add_generation_prompt=True), render(turns[: at + 1])
            if not text.startswith(before):
                raise ValueError("the chat template rewrites earlier turns, so give this row as input_ids and labels")
            spans.append((len(before), len(through) if text.startswith(through) else self._turn_end(text, len(before))))
        ids: list[int] = []
        labels: list[int] = []
        offset = 0
        for piece in text.split(_BREAK):
            more = self._tokens(
                piece, [(start - offset, stop - offset) for start, stop in spans], add_special_tokens=False
            )
            ids, labels, offset = ids + more[0], labels + more[1], offset + len(piece) + 1
        return ids, labels

    def _turn_end(self, text: str, start: int) -> int:
        """For templates that render a turn differently once it is not the last."""
        end = text.find(self.tokenizer.eos_token or _BREAK * 2, start)
        if end < 0:
            raise ValueError("the chat template hides where a turn ends, so give this row as input_ids and labels")
        return end + len(self.tokenizer.eos_token)

    def _as_text(self, value: Any) -> Any:
        return (
            self._special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
            if isinstance(value, str)
            else value
        )

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        tokens = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def _tokens(self, text: str, spans: list[tuple[int, int]], **options: bool) -> Tokens:
        """A token is labelled if it ends inside one of the character `spans`."""
        everything = spans == [(0, len(text))]
        found = self.tokenizer(text, return_offsets_mapping=not everything, verbose=False, **options)
        ids = found["input_ids"]
        if everything:
            return self._checked(ids, ids)
        inside = (any(start < end <= stop for start, stop in spans) for _, end in found["offset_mapping"])
        return self._checked(
            ids, [token if is_inside else IGNORE for token, is_inside in zip(ids, inside, strict=True)]
        )

    def _checked(self, ids: Any, labels: Any) -> Tokens:
        if not isinstance(ids, list) or not isinstance(labels, list) or len(ids) != len(labels):
            raise ValueError("input_ids and labels must be lists of the same length")
        for token in itertools.chain(ids, (label for label in labels if label != IGNORE)):
            if type(token) is not int or not 0 <= token < self.vocabulary:
                raise ValueError(f"{token!r} is not a token id of this model, whose vocabulary has {self.vocabulary}")
        return ids, labels
