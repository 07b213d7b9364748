"""What is saved beside a trained model's weights: the source's files, changed only where the run changed the model."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from deepspeed_alst.models.loading.model import positions_of
from deepspeed_alst.models.loading.rotary import blocks_of
from deepspeed_alst.models.loading.source_files import CONFIG, GENERATION, PROCESSOR_FILES, TOKENIZER, read_source_files
from deepspeed_alst.train.run_state import RunState

_TEMPLATES = "additional_chat_templates/"


class Companions:
    """Reads the files before training, so that its end depends on no download.

    `source_config` is that of `source`, and `config` the one that is trained.
    """

    def __init__(self, source: str, source_config: PreTrainedConfig, config: PreTrainedConfig, state: RunState) -> None:
        self._files = read_source_files(source)
        self._files.setdefault(GENERATION, GenerationConfig.from_model_config(config).to_json_string().encode())
        self.is_quantized = bool(getattr(source_config, "quantization_config", None))
        self.has_other_config = config.to_dict() != source_config.to_dict()
        if self.has_other_config:
            self._set_config(config)
            self._raise_limits(positions_of(source_config), positions_of(config))
        if state.chat_template:
            self._set_template(state.chat_template)
        if state.new_stops:
            with self._editing(GENERATION) as values:
                stops = values.get("eos_token_id") or []
                stops = [stops] if isinstance(stops, int) else stops
                values["eos_token_id"] = list(dict.fromkeys([*stops, *state.new_stops]))
                values.pop("_from_model_config", None)

    def write(self, folder: Path, only: str | None = None) -> None:
        for name in [only] if only else self._files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self._files[name])

    def describe_weights(self, dtype: str | None, is_untied: bool) -> None:
        """Notes in the config that the weights have another `dtype` than the source's, or are no longer tied."""
        if not (dtype or is_untied):
            return
        with self._editing(CONFIG) as values:
            nested = [inner for inner in values.values() if isinstance(inner, dict)]
            for config in (values, *nested):
                if dtype:
                    config.update(dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, dtype))
                if is_untied and (config is values or config.keys() & {"vocab_size", "tie_word_embeddings"}):
                    config["tie_word_embeddings"] = False
            if dtype:
                values["dtype"] = dtype

    def _set_config(self, config: PreTrainedConfig) -> None:
        """Where the source spells its rotary settings as transformers 4 does, readers of that spelling get them too."""
        source, self._files[CONFIG] = json.loads(self._files[CONFIG]), config.to_json_string().encode()
        with self._editing(CONFIG) as values:
            old, new = (each.get("text_config") or each for each in (source, values))
            block = dict(blocks_of(new).get(None, {}))
            if "rope_theta" in old and "rope_theta" in block:
                new["rope_theta"] = block.pop("rope_theta")
                if block != {"rope_type": "default"}:
                    new["rope_scaling"] = block

    def _raise_limits(self, old: int | None, new: int | None) -> None:
        """Otherwise the tokenizer would warn of a longer prompt, and `generate` stop at the old length."""
        if not (old and new):
            return
        for name, key in ((TOKENIZER, "model_max_length"), (GENERATION, "max_length")):
            limit = json.loads(self._files.get(name, "{}")).get(key) or 0
            if min(old, new) <= limit < new:
                with self._editing(name) as values:
                    values[key] = new

    def _set_template(self, template: str | Mapping[str, str]) -> None:
        for name in list(self._files):
            if name.startswith(("chat_template.", _TEMPLATES)):
                del self._files[name]
            elif name in (TOKENIZER, *PROCESSOR_FILES):
                with self._editing(name) as values:
                    values.pop("chat_template", None)
        for name, text in ({"default": template} if isinstance(template, str) else template).items():
            self._files["chat_template.jinja" if name == "default" else f"{_TEMPLATES}{name}.jinja"] = text.encode()

    @contextmanager
    def _editing(self, name: str) -> Iterator[dict[str, Any]]:
        values = json.loads(self._files[name])
        yield values
        if values != json.loads(self._files[name]):
            self._files[name] = (json.dumps(values, indent=2) + "\n").encode()
