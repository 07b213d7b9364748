"""This module reads what tokenizing needs from a model's folder or repository, beside its tokenizer."""

import functools
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from deepspeed_alst.corpus.limits import parse_json
from deepspeed_alst.corpus.records import open_text
from deepspeed_alst.models.loading.model import source_file
from deepspeed_alst.models.loading.source_files import CONFIG, GENERATION, PROCESSOR_FILES, read_source_files


class FileChecksums(NamedTuple):
    """`FileChecksums` cover all of a model's files but its weights, and its processor's files alone."""

    all_files: str
    processor_files: str


class ModelFiles:
    """`ModelFiles` reads a model's files on first use and only once, since on the hub each file costs a request."""

    def __init__(self, model: str) -> None:
        self._model = model

    @functools.cached_property
    def checksums(self) -> FileChecksums:
        contents = read_source_files(self._model)
        return FileChecksums(
            all_files=_checksum(contents.values()),
            processor_files=_checksum(content for name, content in contents.items() if name in PROCESSOR_FILES),
        )

    @functools.cached_property
    def stop_tokens(self) -> list[int]:
        """Returns the ids at which the model's `generate()` stops."""
        path = source_file(self._model, GENERATION) or source_file(self._model, CONFIG)
        if path is None:
            return []
        stops = json.loads(path.read_bytes()).get("eos_token_id")
        if isinstance(stops, int):
            return [stops]
        return list(stops or ())


def load_chat_template(name: str) -> Any:
    """Returns the template that `--chat-template` gives: a file, the Jinja text itself, or a model that has one."""
    if Path(name).is_file():
        with open_text(Path(name)) as file:
            template = file.read()
        if name.lower().endswith(".json"):
            template = parse_json(template).get("chat_template")
    elif "{%" in name:
        template = name
    else:
        try:
            template = AutoTokenizer.from_pretrained(name, trust_remote_code=False).chat_template
        except (OSError, ValueError) as error:
            raise ValueError(f"--chat-template {name} is no file, and did not load as a model: {error}") from None
    if not template or isinstance(template, list):
        raise ValueError(f"--chat-template {name} holds no single chat template. Name a .jinja file.")
    return template


def _checksum(contents: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(contents)).hexdigest()[:16]
