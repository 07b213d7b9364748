"""A model's config and files, as the commands' flags name them."""

import copy
import difflib
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import cached_file

from deepspeed_alst.models.loading import rotary
from deepspeed_alst.models.structure.families import model_class
from deepspeed_alst.models.structure.parts import find_parts

_SAMPLES, _SAMPLE_BYTES = 256, 4096
_OLD_ROTARY_KEYS = ("rope_scaling", "rope_theta")  # as model cards still write them


def load_model_config(
    model: str, trust_remote_code: bool, overrides: Mapping[str, Any] | None = None, literally: bool = False
) -> PreTrainedConfig:
    """Returns the config with `overrides`. Unless they are taken `literally`, the rotary settings are made to agree."""
    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise ValueError(
                f"--model {model} needs its own Python files. Read them, then pass --trust-remote-code."
            ) from None
        cause = "has no usable config.json" if Path(model).is_dir() else "is no folder, and did not load as a hub name"
        raise ValueError(f"--model {model} {cause}: {error}") from None
    if not overrides:
        return config
    try:
        return _overridden(config, overrides, literally)
    except ValueError as error:
        raise ValueError(f"--config-overrides: {str(error).rstrip('.')}.") from None


def with_context(config: PreTrainedConfig, length: int, method: str, trust_remote_code: bool) -> PreTrainedConfig:
    """Returns the config with its rotary positions scaled to `length`."""
    values, text = _values_of(config)
    try:
        rotary.extend(text, length, method)
        wanted = copy.deepcopy(rotary.blocks_of(text))
        extended = _rebuilt(config, values)
        _check_scaling(extended, wanted, trust_remote_code)
    except ValueError as error:
        raise ValueError(f"--extend-context on {config.model_type}: {str(error).rstrip('.')}.") from None
    return extended


def positions_of(config: PreTrainedConfig) -> int | None:
    """Returns the most tokens that the model takes in one document, if it has a limit."""
    text = config.get_text_config()
    return rotary.context_length({**text.to_dict(), rotary.POSITIONS: getattr(text, rotary.POSITIONS, None)})


def source_file(model: str, name: str) -> Path | None:
    """A file of the model's folder or of its repository on the hub, if it has that."""
    try:
        found = cached_file(model, name)
    except OSError:
        return None
    return Path(found) if found else None


def weights_checksum(model: str) -> str:
    """Of samples from all through the weight files, once they are loaded. It does not depend on where they lie."""
    folder, checksum = (source_file(model, "config.json") or Path(model)).parent, hashlib.sha256()
    for path in sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                checksum.update(file.read(_SAMPLE_BYTES))
    return checksum.hexdigest()[:16]


def _overridden(config: PreTrainedConfig, overrides: Mapping[str, Any], literally: bool) -> PreTrainedConfig:
    (values, text), before, given = _values_of(config), _values_of(config)[1], set[str]()
    for key, value in copy.deepcopy(dict(overrides)).items():
        owner = text if key in text or key not in values else values
        key = config.get_text_config().attribute_map.get(key, key)
        if key not in owner and key not in _OLD_ROTARY_KEYS:
            nearest = difflib.get_close_matches(key, owner, n=1, cutoff=0)[0]
            raise ValueError(f"the model's config has no {key}. The nearest key is {nearest}")
        if owner.get(key) is text and isinstance(value, dict):  # such as text_config
            for inner_key, inner_value in value.items():
                _override(text, inner_key, inner_value, literally)
            given |= value.keys()
        else:
            _override(owner, key, value, literally)
            given.add(key)
    if not literally:
        rotary.reconcile(text, before, rotary.POSITIONS in given)
    return _rebuilt(config, values)


def _override(owner: dict[str, Any], key: str, value: Any, literally: bool) -> None:
    if key in _OLD_ROTARY_KEYS and "rope_parameters" in owner:
        key, value = "rope_parameters", value if key == "rope_scaling" else {key: value}
    elif key in _OLD_ROTARY_KEYS and key not in owner:
        raise ValueError(f"the model's config has no {key}, as it has no rotary positions")
    if key == "rope_parameters":
        owner[key] = rotary.merge_blocks(owner.get(key), value, drops_stale_keys=not literally)
    else:
        owner[key] = _merged(owner.get(key), value)


def _values_of(config: PreTrainedConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the config as a dict, and the part of that dict which describes the language model."""

    def text_in(owner: PreTrainedConfig, values: dict[str, Any]) -> dict[str, Any] | None:
        if owner is config.get_text_config():
            return values
        inner = (key for key in values if isinstance(getattr(owner, key, None), PreTrainedConfig))
        return next(filter(None, (text_in(getattr(owner, key), values[key]) for key in inner)), None)

    values = config.to_dict()
    return values, text_in(config, values) or values


def _rebuilt(config: PreTrainedConfig, values: dict[str, Any]) -> PreTrainedConfig:
    """The config is made anew, so that transformers checks the values and derives others from them."""
    try:
        return type(config).from_dict(values)
    except Exception as error:  # Each validator has errors of its own.
        raise ValueError(f"transformers refuses the result: {error}") from None


def _check_scaling(config: PreTrainedConfig, wanted: Mapping[Any, Any], trust_remote_code: bool) -> None:
    """Some families rewrite their rotary settings, and some have settings that no module reads."""
    blocks = rotary.blocks_of(config.get_text_config().to_dict())
    if any(blocks[kind].get(key) != value for kind in wanted for key, value in wanted[kind].items()):
        raise ValueError("this family sets its rotary scaling itself. Give your own with --config-overrides")
    try:
        with torch.device("meta"):
            model = model_class(config).from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
    except Exception as error:
        raise ValueError(f"this family cannot be built with scaled positions ({error})") from None
    if not any(hasattr(module, "rope_type") for module in find_parts(model).decoder.modules()):
        raise ValueError("no module of this model reads its rotary settings. Pass --no-extend-context")


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new
