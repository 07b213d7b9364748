"""Prepares the files that are saved beside a trained model's weights, such as its config and its tokenizer."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from deepspeed_alst.models.loading.model import positions_of
from deepspeed_alst.models.loading.rotary import blocks_of
from deepspeed_alst.models.loading.source_files import CONFIG, GENERATION, PROCESSOR_FILES, TOKENIZER, read_source_files
from deepspeed_alst.train.run_state import RunState
from deepspeed_alst.upstream.conversions import DERIVED_GENERATION_CONFIG

_TEMPLATES_FOLDER = "additional_chat_templates/"


class Companions:
    """Holds the files of the `source` model besides its weights, changed only where the run changes the model.

    The files are read before training, so that the end of the run depends on no download. `source_config` is the
    config of `source`, and `config` is the one that is trained.
    """

    def __init__(self, source: str, source_config: PreTrainedConfig, config: PreTrainedConfig, state: RunState) -> None:
        self._files = read_source_files(source)
        self._files.setdefault(GENERATION, GenerationConfig.from_model_config(config).to_json_string().encode())
        self.is_quantized = bool(getattr(source_config, "quantization_config", None))
        self.config_is_changed = config.to_dict() != source_config.to_dict()
        if self.config_is_changed:
            self._replace_config(config)
            self._raise_length_limits(positions_of(source_config), positions_of(config))
        if state.chat_template:
            self._replace_chat_template(state.chat_template)
        if state.new_stops:
            self._add_stop_tokens(state.new_stops)

    def write(self, folder: Path) -> None:
        for name in self._files:
            self.write_file(name, folder)

    def write_file(self, name: str, folder: Path) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(self._files[name])

    def record_dtype(self, dtype: str) -> None:
        """Notes in the config that the saved weights have this `dtype`, and not the source's."""
        with self._editing(CONFIG) as values:
            for config in (values, *_nested_configs(values)):
                for key in ("dtype", "torch_dtype"):
                    if key in config:
                        config[key] = dtype
            values["dtype"] = dtype

    def record_untied_embeddings(self) -> None:
        """Notes in the config that the head does not share its weight with the embedding."""
        with self._editing(CONFIG) as values:
            values["tie_word_embeddings"] = False
            for config in _nested_configs(values):
                if "vocab_size" in config or "tie_word_embeddings" in config:
                    config["tie_word_embeddings"] = False

    def _replace_config(self, config: PreTrainedConfig) -> None:
        """Saves `config`. If the source spells its rotary settings as transformers 4 does, they get both spellings."""
        source_text_values = _text_values(json.loads(self._files[CONFIG]))
        self._files[CONFIG] = config.to_json_string().encode()
        with self._editing(CONFIG) as values:
            text_values = _text_values(values)
            block = dict(blocks_of(text_values).get(None, {}))
            if "rope_theta" in source_text_values and "rope_theta" in block:
                text_values["rope_theta"] = block.pop("rope_theta")
                if block != {"rope_type": "default"}:
                    text_values["rope_scaling"] = block

    def _raise_length_limits(self, old_positions: int | None, new_positions: int | None) -> None:
        """Raises the limits at which the tokenizer would warn of a long prompt and `generate` would stop.

        A limit below the old context was chosen for another reason, and stays.
        """
        if not old_positions or not new_positions:
            return
        for name, key in ((TOKENIZER, "model_max_length"), (GENERATION, "max_length")):
            limit = json.loads(self._files.get(name, "{}")).get(key) or 0
            if old_positions <= limit < new_positions:
                with self._editing(name) as values:
                    values[key] = new_positions

    def _replace_chat_template(self, template: str | Mapping[str, str]) -> None:
        """Removes the source's templates from every file, and saves `template`, which may be several by name."""
        for name in list(self._files):
            if name.startswith(("chat_template.", _TEMPLATES_FOLDER)):
                del self._files[name]
            elif name in (TOKENIZER, *PROCESSOR_FILES):
                with self._editing(name) as values:
                    values.pop("chat_template", None)
        templates = {"default": template} if isinstance(template, str) else template
        for name, text in templates.items():
            file_name = "chat_template.jinja" if name == "default" else f"{_TEMPLATES_FOLDER}{name}.jinja"
            self._files[file_name] = text.encode()

    def _add_stop_tokens(self, tokens: Sequence[int]) -> None:
        with self._editing(GENERATION) as values:
            stops = values.get("eos_token_id") or []
            if isinstance(stops, int):
                stops = [stops]
            values["eos_token_id"] = list(dict.fromkeys([*stops, *tokens]))
            values.pop(DERIVED_GENERATION_CONFIG, None)

    @contextmanager
    def _editing(self, name: str) -> Iterator[dict[str, Any]]:
        """Yields the values of a JSON file. The file keeps its exact bytes unless the block changes a value."""
        values = json.loads(self._files[name])
        yield values
        if values != json.loads(self._files[name]):
            self._files[name] = (json.dumps(values, indent=2) + "\n").encode()


def _text_values(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the part of a config's values that describes the language model."""
    return values.get("text_config") or values


def _nested_configs(values: dict[str, Any]) -> list[dict[str, Any]]:
    return [value for value in values.values() if isinstance(value, dict)]
