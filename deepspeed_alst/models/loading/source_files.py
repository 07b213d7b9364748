"""The files that belong to a model beside its weights: configs, the tokenizer, the processor and its own code."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_imports

from deepspeed_alst.models.loading.model import source_file

CONFIG, GENERATION, TOKENIZER = "config.json", "generation_config.json", "tokenizer_config.json"
PROCESSOR_FILES = (
    *("preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)
_CONFIGS = (CONFIG, GENERATION, TOKENIZER, *PROCESSOR_FILES)
_OTHERS = ("chat_template.jinja", "chat_template.json", "special_tokens_map.json", "LICENSE", "NOTICE")
# Each class of tokenizer has names of its own. A folder may also hold the user's data, so not every file is taken.
_PATTERNS = (
    *("tokenizer*", "*vocab*", "merges.txt", "added_tokens.json", "tekken.json", "*.model", "*.tiktoken", "*.spm"),
    *("additional_chat_templates/*.jinja", "LICENSE.*", "NOTICE.*"),
)
_FILE_NAME = re.compile(r"(\w[\w-]*/)*\w[\w.-]*\.[a-z]\w*")


def read_source_files(model: str) -> dict[str, bytes]:
    """Returns their contents by name. For a model on the hub, its tokenizer must have been loaded."""
    paths = {name: path for name in (*_CONFIGS, *_OTHERS) if (path := source_file(model, name))}
    folder = next((path.parent for path in paths.values()), Path(model))
    for pattern in _PATTERNS:
        paths |= {path.relative_to(folder).as_posix(): path for path in folder.glob(pattern) if path.is_file()}
    wanted = [each for name in _CONFIGS if name in paths for each in _named_in(json.loads(paths[name].read_bytes()))]
    while wanted:
        name = wanted.pop()
        if name not in paths and (path := source_file(model, name)):
            paths[name] = path
            if name.endswith(".py"):
                wanted += [Path(name).with_name(f"{module}.py").as_posix() for module in get_relative_imports(path)]
    return {name: path.read_bytes() for name, path in sorted(paths.items())}


def _named_in(value: Any, is_class: bool = False) -> Iterator[str]:
    """Yields the names of files that a config's values may refer to."""
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in ("transformers_weights", "added_tokens_decoder", "_name_or_path"):
                yield from _named_in(item, is_class or key == "auto_map")
    elif isinstance(value, list):
        for item in value:
            yield from _named_in(item, is_class)
    elif isinstance(value, str):
        name = f"{value.rpartition('.')[0]}.py" if is_class else value.removeprefix("./")
        if _FILE_NAME.fullmatch(name):
            yield name
