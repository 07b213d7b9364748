"""This module turns one record into its documents of token ids and labels."""

import argparse
import copy
import functools
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoModelForImageTextToText, AutoTokenizer

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.corpus.chats import ChatRenderer
from deepspeed_alst.corpus.examples import Chat, Completion, Example, Pretokenized, Text, read_example
from deepspeed_alst.corpus.images import MediaExpansion, MediaProcessor
from deepspeed_alst.corpus.limits import NOT_UTF8, is_utf8, parse_json
from deepspeed_alst.corpus.model_files import ModelFiles, load_chat_template
from deepspeed_alst.corpus.options import DataOptions
from deepspeed_alst.corpus.passages import label_passage
from deepspeed_alst.corpus.replies import ReplyRenderer
from deepspeed_alst.corpus.tags import MediaRules
from deepspeed_alst.corpus.template import ChatTemplate
from deepspeed_alst.corpus.texts import text_document
from deepspeed_alst.corpus.tokens import BREAK, TextTokenizer
from deepspeed_alst.models.loading.model import load_model_config
from deepspeed_alst.models.structure.families import model_class

_LFS_POINTER = "version https://git-lfs.github.com/spec/"
_JSON_OBJECT = re.compile(r'[\s\[]*{\s*"')


@dataclass
class EncodedRecord:
    """An `EncodedRecord` holds the documents that one record gives.

    Attributes:
        documents: Each is `[tokens, 2]`: ids and labels.
        has_prompts: Whether the record is a chat or a completion, so that splitting it would part answers from prompts.
        notes: Warnings for the user.
        new_stops: The tokens that end its answers, but at which the model's `generate()` would not stop.
        media: The chat's images and videos. Each document holds the first few of them, or all.
    """

    documents: list[np.ndarray]
    has_prompts: bool = False
    notes: list[str] = field(default_factory=list)
    new_stops: set[int] = field(default_factory=set)
    media: Sequence[MediaExpansion] = ()


class Encoder:
    """An `Encoder` tokenizes and labels records for one model. Rows that hold `input_ids` need no tokenizer.

    Args:
        model: The model's folder, or its name on the hub.
        vocabulary: The number of token ids that the model has.
        today: The date that chat templates print.
        placeholders: The model's placeholder token for each modality that it takes.
        processor_kwargs: Options for the processor of images and videos.
        before_format_5: Whether pictures, stray tags and the cache's key are treated as they were for runs that began
            before checkpoint format 5.
        keeps_chats_together: Whether the documents of a chat go into one row, where a common beginning counts once.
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
        keeps_chats_together: bool = False,
    ) -> None:
        self.model = model
        self.vocabulary = vocabulary
        self.options = options or DataOptions()
        self.today = today or date.today()
        self.keeps_chats_together = keeps_chats_together
        self._before_format_5 = before_format_5
        self._files = ModelFiles(model)
        self.tokenizer, self._tokenizer_error = _load_tokenizer(model, trust_remote_code)

        self.media: MediaProcessor | None = None
        self._media_rules = MediaRules()
        if placeholders:
            self.media = MediaProcessor(
                model, placeholders, trust_remote_code, processor_kwargs or {}, pictures_as_stored=before_format_5
            )
            self._media_rules = MediaRules(tuple(placeholders), refuses_stray_tags=not before_format_5)
        elif processor_kwargs:
            raise ValueError("--processor-kwargs is for images and videos, and --model takes only text.")

        if self.options.chat_template:
            self._require_tokenizer()
            self.tokenizer.chat_template = load_chat_template(self.options.chat_template)
        elif self.tokenizer is not None and self.media and getattr(self.media.processor, "chat_template", None):
            self.tokenizer.chat_template = self.media.processor.chat_template
        # Probing a template is slow, and rows may differ in their template and its variables.
        self._reply_renderer = functools.lru_cache(16)(self._make_reply_renderer)

    @classmethod
    def from_flags(
        cls,
        args: argparse.Namespace,
        today: date | None = None,
        first_version: int | None = None,
        keeps_chats_together: bool = False,
    ) -> "Encoder":
        """Returns the encoder for a command's flags. `first_version` is the checkpoint format that a run began with."""
        options = DataOptions.from_flags(args)
        config = load_model_config(args.model, args.trust_remote_code)
        version = first_version or math.inf
        return cls(
            args.model,
            vocabulary=config.get_text_config().vocab_size,
            options=options,
            trust_remote_code=args.trust_remote_code,
            today=today,
            placeholders=_placeholder_tokens(config, version),
            processor_kwargs=args.processor_kwargs,
            before_format_5=version < 5,
            keeps_chats_together=keeps_chats_together,
        )

    def with_columns(self, columns: Mapping[str, str]) -> "Encoder":
        """Returns an encoder for a source with other column names. It shares all that this one has loaded."""
        other = copy.copy(self)
        other.options = replace(self.options, columns=columns)
        return other

    @functools.cached_property
    def text_tokenizer(self) -> TextTokenizer:
        self._require_tokenizer()
        return TextTokenizer(self.tokenizer, self._files.stop_tokens)

    def cache_key(self) -> tuple[Any, ...]:
        """Returns all that the tokens depend on, besides the data. Saved runs find their cache by its `repr`."""
        tokenizer = self.tokenizer
        tokenizer_key = None
        if tokenizer is not None:
            tokenizer_key = (len(tokenizer), tokenizer.chat_template, tokenizer.eos_token, self._files.stop_tokens)
        key: tuple[Any, ...] = (self.model, self.vocabulary, self.options, tokenizer_key)
        if self.keeps_chats_together:
            key = (*key, "chats together")
        if self._before_format_5:
            return (*key, "with images") if self.media else key
        processor_options = self.media.options if self.media else None
        return (*key, self._files.checksums.all_files, processor_options)

    def processor_checksum(self) -> str:
        """Returns a checksum of the processor's files, whose settings can change the pixels but not the tokens."""
        return self._files.checksums.processor_files

    def encode(self, value: Any, folder: Path = Path()) -> EncodedRecord:
        """Encodes JSON in bytes, a row as a dict, or a `Text`. A bad one raises `ValueError`.

        Relative paths of images and videos start at `folder`.
        """
        notes: list[str] = []
        example = self._read_example(value, notes)
        if isinstance(example, Pretokenized):
            return EncodedRecord(example.documents, notes=notes)
        if isinstance(example, Chat):
            encoded = self._encode_chat(example, notes, folder)
        else:
            document = text_document(example, self.text_tokenizer, self.options.parse_special_tokens, notes)
            encoded = EncodedRecord([document], has_prompts=isinstance(example, Completion), notes=notes)
        self._check_vocabulary(encoded)
        return encoded

    def _read_example(self, value: Any, notes: list[str]) -> Example:
        if isinstance(value, Text):
            if value.is_first:
                _check_start_of_text_file(value.text, notes)
            return value
        row = _parse_row(value) if isinstance(value, bytes) else value
        return read_example(row, self.options.columns, self.vocabulary, notes, self._media_rules)

    def _check_vocabulary(self, encoded: EncodedRecord) -> None:
        """Raises `ValueError` for an id that the tokenizer knows and the model does not."""
        for document in encoded.documents:
            ids = document
            if self.media and encoded.media:  # A placeholder is never looked up, so it may lie outside the vocabulary.
                ids = document[~self.media.is_placeholder(document)]
            largest = ids.max(initial=0)
            if largest >= self.vocabulary:
                raise ValueError(f"{largest} is not a token id of this model, whose vocabulary has {self.vocabulary}")

    def _encode_chat(self, chat: Chat, notes: list[str], folder: Path) -> EncodedRecord:
        replies = self._reply_renderer_for(chat, notes)
        if not self.options.parse_special_tokens:
            chat = _with_special_tokens_as_text(chat, self.text_tokenizer)
        encoded = EncodedRecord([], has_prompts=True, notes=notes)
        if self.media:
            encoded.media = self.media.expansions(chat.media, folder)

        answers_done = 0
        for passage in ChatRenderer(chat, replies).passages():
            answers_done += len(passage.replies)
            if self.media and encoded.media:
                history = chat.messages[: chat.trained[answers_done - 1]]
                passage = self.media.expand_passage(passage, history, encoded.media)
            encoded.documents += [
                self._with_start_token(document) for document in label_passage(passage, self.text_tokenizer)
            ]
            encoded.new_stops |= {reply.stop for _, reply in passage.replies} - self.text_tokenizer.stops

        for stop in self.tokenizer.convert_ids_to_tokens(sorted(encoded.new_stops)):
            notes.append(f"Chats with answers that end in {stop}, which becomes a stop token of the trained model")
        if len(encoded.documents) > 1:
            notes.append("Chats that became several documents, so that each answer follows its own prompt")
        return encoded

    def _reply_renderer_for(self, chat: Chat, notes: list[str]) -> ReplyRenderer:
        """Returns the renderer of this chat's template and variables, and notes what the template would ignore."""
        self._require_tokenizer()
        if not self.tokenizer.chat_template:
            raise ValueError(f"{self.model} has no chat template. Give one with --chat-template, or use text rows")
        variables = {**self.options.chat_template_kwargs, **chat.template_kwargs}
        replies = self._reply_renderer(self.tokenizer.get_chat_template(None, chat.tools), json.dumps(variables))
        for name in self.options.chat_template_kwargs:
            if name not in replies.template.source:
                notes.append(f"Chats whose template has no variable {name}, which --chat-template-kwargs sets")
        if chat.tools and not replies.template.shows_tools:
            notes.append("Chats with a list of tools that the chat template does not show to the model")
        return replies

    def _make_reply_renderer(self, template_source: str, variables_as_json: str) -> ReplyRenderer:
        variables = {**self.tokenizer.special_tokens_map, **json.loads(variables_as_json)}
        return ReplyRenderer(ChatTemplate(template_source, variables, self.today), self.text_tokenizer)

    def _with_start_token(self, document: np.ndarray) -> np.ndarray:
        """Adds the start token to a chat whose template has written none, if the model's processor would add it."""
        start = self.text_tokenizer.start
        if document[: len(start), 0].tolist() == start or not (self.media and self.media.adds_special_tokens):
            return document
        unlabelled_start = np.array([(token, IGNORE) for token in start], document.dtype)
        return np.concatenate([unlabelled_start, document])

    def _require_tokenizer(self) -> None:
        if self.tokenizer is None:
            raise ValueError(f"{self.model} has no tokenizer{self._tokenizer_error}, so rows need input_ids")


def _load_tokenizer(model: str, trust_remote_code: bool) -> tuple[Any, str]:
    """Returns the model's tokenizer or `None`, and the reason in brackets if loading it failed."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, TypeError, ImportError) as error:
        return None, f" ({str(error).splitlines()[0]})"
    # A folder without tokenizer files may load as a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        return None, ""
    return tokenizer, ""


def _placeholder_tokens(config: Any, version: float) -> dict[str, int]:
    """Returns the model's placeholder for each modality. Images came with checkpoint format 3, and videos with 5."""
    has_tower = version >= 3 and model_class(config) is AutoModelForImageTextToText
    if not has_tower or getattr(config, "image_token_id", None) is None:
        return {}
    placeholders = {"image": config.image_token_id}
    if version >= 5 and getattr(config, "video_token_id", None) is not None:
        placeholders["video"] = config.video_token_id
    return placeholders


def _parse_row(data: bytes) -> Any:
    text = data.decode(errors="surrogatepass")
    if not is_utf8(text):
        raise ValueError(NOT_UTF8)
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg}. Put one JSON object on each line") from None


def _check_start_of_text_file(text: str, notes: list[str]) -> None:
    if text.startswith(_LFS_POINTER):
        raise ValueError("this file only points to data in Git LFS. Fetch that with `git lfs pull`")
    if _JSON_OBJECT.match(text):
        notes.append("Files that look like JSON, and are trained on as plain text (name rows .jsonl)")


def _with_special_tokens_as_text(chat: Chat, tokens: TextTokenizer) -> Chat:
    """Returns the chat with a `BREAK` in every special token's spelling, so that only the template's own are parsed."""

    def escape(text: str) -> str:
        return tokens.special_pattern.sub(lambda match: match[0][0] + BREAK + match[0][1:], text)

    def escape_in_answer(text: str) -> str:
        # In an answer, think tags are the model's own.
        return escape(text).replace(f"<{BREAK}think>", "<think>").replace(f"<{BREAK}/think>", "</think>")

    messages = [
        _map_strings(message, escape_in_answer if message["role"] == "assistant" else escape)
        for message in chat.messages
    ]
    return replace(chat, messages=messages, tools=_map_strings(chat.tools, escape))


def _map_strings(value: Any, function: Callable[[str], str]) -> Any:
    """Returns a copy of a JSON value with `function` applied to every string, the keys too."""
    if isinstance(value, dict):
        return {function(key): _map_strings(item, function) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, function) for item in value]
    if isinstance(value, str):
        return function(value)
    return value
