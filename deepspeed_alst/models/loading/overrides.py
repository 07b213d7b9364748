"""Applies `--config-overrides` and `--extend-context` to a model's config.

Both edit the config as a dict, and return a new config that is built from that dict.
"""

import copy
import difflib
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from deepspeed_alst.models.loading import rotary
from deepspeed_alst.models.loading.model import build_skeleton
from deepspeed_alst.models.structure.parts import find_parts

# transformers 5 has `rope_parameters` in place of these keys, but model cards still write them.
_OLD_ROTARY_KEYS = ("rope_scaling", "rope_theta")


def with_overrides(config: PreTrainedConfig, overrides: Mapping[str, Any], literally: bool = False) -> PreTrainedConfig:
    """Returns the config with `overrides`. Unless they are taken `literally`, the rotary settings are made to agree."""
    if not overrides:
        return config
    values, text_values = _as_dicts(config)
    text_values_before = copy.deepcopy(text_values)
    try:
        given_keys = _apply_overrides(config, values, text_values, overrides, literally)
        if not literally:
            rotary.reconcile(text_values, text_values_before, length_is_given=rotary.POSITIONS in given_keys)
        return _rebuilt(config, values)
    except ValueError as error:
        raise ValueError(f"--config-overrides: {str(error).rstrip('.')}.") from None


def with_context(config: PreTrainedConfig, length: int, method: str, trust_remote_code: bool) -> PreTrainedConfig:
    """Returns the config with its rotary positions scaled to `length`. `method` is "auto", "yarn" or "linear"."""
    values, text_values = _as_dicts(config)
    try:
        rotary.extend(text_values, length, method)
        wanted_blocks = copy.deepcopy(rotary.blocks_of(text_values))
        extended = _rebuilt(config, values)
        _check_scaling_is_kept(extended, wanted_blocks)
        _check_scaling_is_read(extended, trust_remote_code)
    except ValueError as error:
        raise ValueError(f"--extend-context on {config.model_type}: {str(error).rstrip('.')}.") from None
    return extended


def _as_dicts(config: PreTrainedConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the config as a dict, and the part of that dict which describes the language model.

    For a model that takes only text, the two are the same object.
    """
    values = config.to_dict()
    return values, _find_text_values(config, values, config.get_text_config()) or values


def _find_text_values(
    config: PreTrainedConfig, values: dict[str, Any], text_config: PreTrainedConfig
) -> dict[str, Any] | None:
    """Searches `config`, whose dict is `values`, at any depth for `text_config`, and returns the dict of that."""
    if config is text_config:
        return values
    for key in values:
        child = getattr(config, key, None)
        if isinstance(child, PreTrainedConfig):
            text_values = _find_text_values(child, values[key], text_config)
            if text_values:
                return text_values
    return None


def _rebuilt(config: PreTrainedConfig, values: dict[str, Any]) -> PreTrainedConfig:
    """Builds a new config of the same class, so that transformers checks `values` and derives others from them."""
    try:
        return type(config).from_dict(values)
    except Exception as error:  # Each validator has errors of its own.
        raise ValueError(f"transformers refuses the result: {error}") from None


def _apply_overrides(
    config: PreTrainedConfig,
    values: dict[str, Any],
    text_values: dict[str, Any],
    overrides: Mapping[str, Any],
    literally: bool,
) -> set[str]:
    """Writes `overrides` into the config's dicts, and returns the keys that they set.

    A key belongs to the language model, unless only the outer config has it.
    """
    given_keys: set[str] = set()
    for spelling, value in copy.deepcopy(dict(overrides)).items():
        owner = values if spelling in values and spelling not in text_values else text_values
        key = config.get_text_config().attribute_map.get(spelling, spelling)
        if key not in owner and key not in _OLD_ROTARY_KEYS:
            nearest = difflib.get_close_matches(key, owner, n=1, cutoff=0)[0]
            raise ValueError(f"the model's config has no {key}. The nearest key is {nearest}")
        names_the_text_config = owner.get(key) is text_values
        if names_the_text_config and isinstance(value, dict):
            for text_key, text_value in value.items():
                _set_value(text_values, text_key, text_value, literally)
                given_keys.add(text_key)
        else:
            _set_value(owner, key, value, literally)
            given_keys.add(key)
    return given_keys


def _set_value(owner: dict[str, Any], key: str, value: Any, literally: bool) -> None:
    """Merges one override into the dict `owner`. An old rotary key is translated if the config has the new one."""
    if key in _OLD_ROTARY_KEYS and "rope_parameters" in owner:
        if key == "rope_theta":
            value = {"rope_theta": value}
        key = "rope_parameters"
    elif key in _OLD_ROTARY_KEYS and key not in owner:
        raise ValueError(f"the model's config has no {key}, as it has no rotary positions")
    if key == "rope_parameters":
        owner[key] = rotary.merge_blocks(owner.get(key), value, drops_stale_keys=not literally)
    else:
        owner[key] = _merged(owner.get(key), value)


def _merged(old: Any, new: Any) -> Any:
    """Merges dicts key by key, at any depth. Any other `new` value replaces the `old` one."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def _check_scaling_is_kept(config: PreTrainedConfig, wanted_blocks: Mapping[str | None, rotary.Block]) -> None:
    """Refuses a family whose config class rewrites the rotary settings that it is given."""
    blocks = rotary.blocks_of(config.get_text_config().to_dict())
    for layer_type, wanted in wanted_blocks.items():
        if any(blocks[layer_type].get(key) != value for key, value in wanted.items()):
            raise ValueError("this family sets its rotary scaling itself. Give your own with --config-overrides")


def _check_scaling_is_read(config: PreTrainedConfig, trust_remote_code: bool) -> None:
    """Refuses a family whose config has rotary settings that no module reads."""
    try:
        model = build_skeleton(config, trust_remote_code)
    except Exception as error:
        raise ValueError(f"this family cannot be built with scaled positions ({error})") from None
    if not any(hasattr(module, "rope_type") for module in find_parts(model).decoder.modules()):
        raise ValueError("no module of this model reads its rotary settings. Pass --no-extend-context")
