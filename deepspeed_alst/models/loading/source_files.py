"""This module reads the files that belong to a model beside its weights: configs, tokenizer, processor and own code."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_imports

from deepspeed_alst.models.loading.model import source_file

CONFIG = "config.json"
GENERATION = "generation_config.json"
TOKENIZER = "tokenizer_config.json"
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
_CONFIG_FILES = (CONFIG, GENERATION, TOKENIZER, *PROCESSOR_FILES)
_OTHER_FILES = ("chat_template.jinja", "chat_template.json", "special_tokens_map.json", "LICENSE", "NOTICE")
# Each class of tokenizer has names of its own. A folder may also hold the user's data, so not every file is taken.
_PATTERNS = (
    "tokenizer*",
    "*vocab*",
    "merges.txt",
    "added_tokens.json",
    "tekken.json",
    "*.model",
    "*.tiktoken",
    "*.spm",
    "additional_chat_templates/*.jinja",
    "LICENSE.*",
    "NOTICE.*",
)
# The values of these keys may look like names of files, and are the weights, tokens or the model's own path.
_KEYS_WITHOUT_SOURCE_FILES = ("transformers_weights", "added_tokens_decoder", "_name_or_path")
_RELATIVE_FILE_NAME = re.compile(r"(\w[\w-]*/)*\w[\w.-]*\.[a-z]\w*")


def read_source_files(model: str) -> dict[str, bytes]:
    """Returns the content of each of the model's files but its weights, by name, in sorted order.

    For a model on the hub, its tokenizer must have been loaded, since patterns match only files that are downloaded.
    Each call then asks the hub about a dozen names.
    """
    paths = {}
    for name in (*_CONFIG_FILES, *_OTHER_FILES):
        if path := source_file(model, name):
            paths[name] = path
    folder = next((path.parent for path in paths.values()), Path(model))
    for pattern in _PATTERNS:
        for path in folder.glob(pattern):
            if path.is_file():
                paths[path.relative_to(folder).as_posix()] = path
    _add_referenced_files(model, paths)
    return {name: path.read_bytes() for name, path in sorted(paths.items())}


def _add_referenced_files(model: str, paths: dict[str, Path]) -> None:
    """Adds to `paths` the files that the configs name, and the modules that any Python files among those import."""
    pending: list[str] = []
    for name in _CONFIG_FILES:
        if name in paths:
            pending += _file_names_in(json.loads(paths[name].read_bytes()))
    while pending:
        name = pending.pop()
        if name in paths:
            continue
        if path := source_file(model, name):
            paths[name] = path
            if name.endswith(".py"):
                pending += [Path(name).with_name(f"{module}.py").as_posix() for module in get_relative_imports(path)]


def _file_names_in(value: Any, in_auto_map: bool = False) -> Iterator[str]:
    """Yields the names of files that a config's values may refer to. In `auto_map`, a value is "module.Class"."""
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in _KEYS_WITHOUT_SOURCE_FILES:
                yield from _file_names_in(item, in_auto_map or key == "auto_map")
    elif isinstance(value, list):
        for item in value:
            yield from _file_names_in(item, in_auto_map)
    elif isinstance(value, str):
        if in_auto_map:
            name = f"{value.rpartition('.')[0]}.py"
        else:
            name = value.removeprefix("./")
        if _RELATIVE_FILE_NAME.fullmatch(name):
            yield name
