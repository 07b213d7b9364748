"""From one record to its documents of token ids and labels."""

import argparse
import copy
import functools
import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoModelForImageTextToText, AutoTokenizer

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.corpus.chats import passages
from deepspeed_alst.corpus.examples import FIELDS, Chat, Completion, Text, Tokenized, read_example
from deepspeed_alst.corpus.files import open_text
from deepspeed_alst.corpus.images import Image, Images
from deepspeed_alst.corpus.limits import NOT_UTF8, is_utf8, parse_json
from deepspeed_alst.corpus.replies import Replies
from deepspeed_alst.corpus.tags import MediaRules
from deepspeed_alst.corpus.template import ChatTemplate, map_strings
from deepspeed_alst.corpus.tokens import BREAK, Tokens
from deepspeed_alst.models.loading.model import load_model_config, source_file
from deepspeed_alst.models.loading.source_files import PROCESSOR_FILES, read_source_files
from deepspeed_alst.models.structure.families import model_class

_SPELLED_SPECIAL = "Texts that spell a special token, which stays text (--parse-special-tokens makes it that token)"
_LFS_POINTER = "version https://git-lfs.github.com/spec/"
_JSON_OBJECT = re.compile(r'[\s\[]*{\s*"')


@dataclass(frozen=True)
class DataOptions:
    """The flags of these names."""

    columns: Mapping[str, str] = field(default_factory=dict)
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    parse_special_tokens: bool = False
    long_chats: str = "split"
    skip_bad_rows: bool = False

    def __post_init__(self) -> None:
        for name in self.columns.keys() - FIELDS:
            raise ValueError(f"--columns takes FIELD=COLUMN, and {name} is no field. They are {', '.join(FIELDS)}.")


@dataclass
class Encoded:
    documents: list[np.ndarray]  # `[tokens, 2]`: ids and labels
    has_prompts: bool = False
    notes: list[str] = field(default_factory=list)
    stops: set[int] = field(default_factory=set)  # that end answers, but would not end generation
    images: Sequence[Image] = ()  # Each document has the first so many.


class Encoder:
    """Data that is already ids needs no tokenizer. `today` is the date that chat templates print.

    `placeholders` has the model's token for each modality that it takes. With `before_format_5`, pictures, tags and the
    cache's name are as they were for such runs.
    """

    def __init__(
        self,
        model: str,
        vocabulary: int,
        options: DataOptions | None = None,
        trust_remote_code: bool = False,
        today: date | None = None,
        placeholders: Mapping[str, int] | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
        before_format_5: bool = False,
    ) -> None:
        self.model, self.vocabulary, self.options = model, vocabulary, options or DataOptions()
        self.today, self._no_tokenizer = today or date.today(), ""
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
        except (OSError, ValueError, TypeError, ImportError) as error:
            self.tokenizer, self._no_tokenizer = None, f" ({str(error).splitlines()[0]})"
        # A folder without tokenizer files may load as a tokenizer that knows only special tokens.
        if self.tokenizer is not None and len(self.tokenizer) <= len(self.tokenizer.all_special_ids) + 1:
            self.tokenizer = None
        self.images, self._rules, self._before_format_5 = None, MediaRules(), before_format_5
        if placeholders:
            self.images = Images(model, placeholders, trust_remote_code, processor_kwargs or {}, before_format_5)
            self._rules = MediaRules(tuple(placeholders), is_refused=not before_format_5)
        elif processor_kwargs:
            raise ValueError("--processor-kwargs is for images and videos, and --model takes only text.")
        if self.tokenizer is not None and self.images and getattr(self.images.processor, "chat_template", None):
            self.tokenizer.chat_template = self.images.processor.chat_template
        if self.options.chat_template:
            self._require_tokenizer()
            self.tokenizer.chat_template = _load_template(self.options.chat_template)
        self._replies = functools.lru_cache(16)(self._make_replies)

    @classmethod
    def from_flags(
        cls, args: argparse.Namespace, today: date | None = None, first_version: int | None = None
    ) -> "Encoder":
        """`first_version` is the format in which a resumed run began. Images came with 3, and videos with 5."""
        options = DataOptions(**{each.name: getattr(args, each.name) for each in fields(DataOptions)})
        config, version = load_model_config(args.model, args.trust_remote_code), first_version or math.inf
        placeholders = {}
        has_tower = version >= 3 and model_class(config) is AutoModelForImageTextToText
        if has_tower and getattr(config, "image_token_id", None) is not None:
            placeholders["image"] = config.image_token_id
            if version >= 5 and getattr(config, "video_token_id", None) is not None:
                placeholders["video"] = config.video_token_id
        vocabulary, kwargs = config.get_text_config().vocab_size, args.processor_kwargs
        return cls(args.model, vocabulary, options, args.trust_remote_code, today, placeholders, kwargs, version < 5)

    def with_columns(self, columns: Mapping[str, str]) -> "Encoder":
        other = copy.copy(self)
        other.options = replace(self.options, columns=columns)
        return other

    @functools.cached_property
    def tokens(self) -> Tokens:
        self._require_tokenizer()
        return Tokens(self.tokenizer, _stop_tokens(self.model))

    def recipe(self) -> Any:
        """What the tokens depend on, besides the data."""
        tokenizer = self.tokenizer
        details = tokenizer and (len(tokenizer), tokenizer.chat_template, tokenizer.eos_token, _stop_tokens(self.model))
        recipe = self.model, self.vocabulary, self.options, details
        if self._before_format_5:
            return (*recipe, "with images") if self.images else recipe
        return *recipe, _checksum(read_source_files(self.model).values()), self.images and self.images.options

    def processor_checksum(self) -> str:
        """A processor's settings can change the pixels, and leave the tokens as they are."""
        return _checksum(content for name, content in read_source_files(self.model).items() if name in PROCESSOR_FILES)

    def encode(self, value: Any, folder: Path = Path()) -> Encoded:
        """`value` is JSON in bytes, a row, or `Text`, with paths from `folder`. A bad one raises `ValueError`."""
        notes: list[str] = []
        if isinstance(value, bytes):
            value = _parsed(value.decode(errors="surrogatepass"))
        if isinstance(value, Text) and value.is_first:
            if value.text.startswith(_LFS_POINTER):
                raise ValueError("this file only points to data in Git LFS. Fetch that with `git lfs pull`")
            if _JSON_OBJECT.match(value.text):
                notes.append("Files that look like JSON, and are trained on as plain text (name rows .jsonl)")
        example = (
            value
            if isinstance(value, Text)
            else read_example(value, self.options.columns, self.vocabulary, notes, self._rules)
        )
        if isinstance(example, Tokenized):
            return Encoded(example.documents, notes=notes)
        if isinstance(example, Chat):
            encoded = self._chat(example, notes, folder)
        else:
            encoded = Encoded([self._text(example, notes)], isinstance(example, Completion), notes)
        for document in encoded.documents:
            tokens = document[~self.images.is_placeholder(document)] if self.images and encoded.images else document
            if (largest := tokens.max(initial=0)) >= self.vocabulary:
                raise ValueError(f"{largest} is not a token id of this model, whose vocabulary has {self.vocabulary}")
        return encoded

    def _text(self, example: Text | Completion, notes: list[str]) -> np.ndarray:
        tokens, parse = self.tokens, self.options.parse_special_tokens
        prompt, part = (example.prompt, Text(example.completion)) if isinstance(example, Completion) else ("", example)
        if not (prompt or part.text):
            return np.empty((0, 2), np.int32)
        if not parse and (tokens.special.search(part.text) or tokens.special.search(prompt)):
            notes.append(_SPELLED_SPECIAL)
        parts = [tokens.ids(prompt, parse)] if prompt else []
        parts.append(tokens.ids(part.text, parse, continues=bool(prompt) or not part.is_first))
        if part.is_first and parts[0][: len(tokens.start)].tolist() != tokens.start:
            parts.insert(0, np.array(tokens.start, np.int32))
        unlabelled = sum(map(len, parts[:-1])) if prompt else 0
        if part.is_last and tokens.eos is not None and not (parse and self._ends_itself(part.text)):
            parts.append(np.array([tokens.eos], np.int32))
        document = np.concatenate(parts).repeat(2).reshape(-1, 2)
        document[:unlabelled, 1] = IGNORE
        return document

    def _ends_itself(self, text: str) -> bool:
        end = text[-200:].rstrip()
        marks = list(self.tokens.added.finditer(end))
        return bool(marks) and marks[-1].end() == len(end) and self.tokens.added_ids[marks[-1][0]] in self.tokens.stops

    def _chat(self, chat: Chat, notes: list[str], folder: Path) -> Encoded:
        tokens = self.tokens
        if not self.tokenizer.chat_template:
            raise ValueError(f"{self.model} has no chat template. Give one with --chat-template, or use text rows")
        kwargs = json.dumps({**self.options.chat_template_kwargs, **chat.template_kwargs})
        replies = self._replies(self.tokenizer.get_chat_template(None, chat.tools), kwargs)
        for name in self.options.chat_template_kwargs:
            if name not in replies.template.source:
                notes.append(f"Chats whose template has no variable {name}, which --chat-template-kwargs sets")
        if chat.tools and not replies.template.lists_tools:
            notes.append("Chats with a list of tools that the chat template does not show to the model")
        if not self.options.parse_special_tokens:
            messages = [
                map_strings(each, self._in_answer if each["role"] == "assistant" else self._as_text)
                for each in chat.messages
            ]
            chat = replace(chat, messages=messages, tools=map_strings(chat.tools, self._as_text))
        encoded = Encoded([], True, notes, images=self.images.read(chat.images, folder) if self.images else [])
        answers = 0
        for passage in passages(chat, replies):
            answers += len(passage.replies)
            if self.images and encoded.images:
                passage = self.images.expanded(passage, chat.messages[: chat.trained[answers - 1]], encoded.images)
            encoded.documents += map(self._started, tokens.documents(passage))
            encoded.stops |= {reply.stop for _, reply in passage.replies} - tokens.stops
        for stop in self.tokenizer.convert_ids_to_tokens(sorted(encoded.stops)):
            notes.append(f"Chats with answers that end in {stop}, which becomes a stop token of the trained model")
        if len(encoded.documents) > 1:
            notes.append("Chats that became several documents, so that each answer follows its own prompt")
        return encoded

    def _started(self, document: np.ndarray) -> np.ndarray:
        """With the start token that a processor adds where the template has written none."""
        start = self.tokens.start
        if document[: len(start), 0].tolist() == start or not (self.images and self.images.adds_special_tokens):
            return document
        return np.concatenate([np.array([(each, IGNORE) for each in start], document.dtype), document])

    def _make_replies(self, source: str, kwargs: str) -> Replies:
        variables = {**self.tokenizer.special_tokens_map, **json.loads(kwargs)}
        return Replies(ChatTemplate(source, variables, self.today), self.tokens)

    def _as_text(self, text: str) -> str:
        return self.tokens.special.sub(lambda found: found[0][0] + BREAK + found[0][1:], text)

    def _in_answer(self, text: str) -> str:
        """Here think tags are the model's own."""
        return self._as_text(text).replace(f"<{BREAK}think>", "<think>").replace(f"<{BREAK}/think>", "</think>")

    def _require_tokenizer(self) -> None:
        if self.tokenizer is None:
            raise ValueError(f"{self.model} has no tokenizer{self._no_tokenizer}, so rows need input_ids")


def _checksum(contents: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(contents)).hexdigest()[:16]


def _parsed(line: str) -> Any:
    if not is_utf8(line):
        raise ValueError(NOT_UTF8)
    try:
        return parse_json(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg}. Put one JSON object on each line") from None


def _stop_tokens(model: str) -> list[int]:
    """Those of `generate()`."""
    path = source_file(model, "generation_config.json") or source_file(model, "config.json")
    stops = json.loads(path.read_bytes()).get("eos_token_id") if path else None
    return [stops] if isinstance(stops, int) else list(stops or ())


def _load_template(name: str) -> Any:
    if Path(name).is_file():
        with open_text(Path(name)) as text:
            source = text.read()
        if name.lower().endswith(".json"):
            source = parse_json(source).get("chat_template")
    elif "{%" in name:
        source = name
    else:
        try:
            source = AutoTokenizer.from_pretrained(name, trust_remote_code=False).chat_template
        except (OSError, ValueError) as error:
            raise ValueError(f"--chat-template {name} is no file, and did not load as a model: {error}") from None
    if not source or isinstance(source, list):
        raise ValueError(f"--chat-template {name} holds no single chat template. Name a .jinja file.")
    return source
