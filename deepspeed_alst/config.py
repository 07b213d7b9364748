"""Loads a DeepSpeed config, and validates its `sequence_parallel` section."""

import base64
import difflib
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import hjson
import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from deepspeed_alst.flags import size_in_bytes

SECTION = "sequence_parallel"
# A user who sets one of these keys pins that choice, which the planner would otherwise make.
PINS = ("activation_checkpointing", "keep_attention_output", "tiled_mlp", "tiled_loss", "attention_head_chunks")
ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

_Count = Annotated[int, Field(ge=1)]
_BACKENDS = (
    "flash_attention_3",
    "flash_attention_4",
    "cudnn",
    "flash_attention_2",
    "torch_flash",
    "efficient",
    "flex",
    "cpu",
    "math",
)
# These descriptions are shared by several fields.
_COUNT = "a whole number, 1 or more"
_BOOL = "true or false"
_TILE = "true, false, or a number of tokens per tile"

# Hjson would take `True`, and the rest of its line, for text. The pattern matches such a constant, and also each quoted
# string, so that it never matches inside one.
_STRING_OR_PYTHON_CONSTANT = re.compile(
    r'(?P<string>"(?:[^"\\\n]|\\.)*")|(?<![\w./-])(?P<constant>True|False|None)(?=[ \t]*(?:[,}\]#\r\n]|//|$))'
)
_JSON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def _as_bytes(value: Any) -> Any:
    """Converts a size such as "40GB" or 4e10 to an `int`. Any other value is left for the field's own error."""
    size = size_in_bytes(value) if isinstance(value, str) else value
    if isinstance(size, float) and math.isfinite(size):
        return int(size)
    return value


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class OffloadSettings(_Section):
    """`OffloadSettings` says where activation checkpoints wait for the backward pass."""

    device: Literal["none", "auto", "cpu", "nvme"] = Field(
        default="none", description='"none", "auto", "cpu" or "nvme"'
    )
    nvme_path: str | None = Field(default=None, description="the path of a folder")

    @model_validator(mode="after")
    def _path_goes_with_nvme(self) -> "OffloadSettings":
        path_is_missing = self.device == "nvme" and not self.nvme_path
        path_is_unused = self.device in ("none", "cpu") and self.nvme_path
        if path_is_missing or path_is_unused:
            raise ValueError('"device": "nvme" needs "nvme_path", and that needs "nvme" or "auto"')
        return self


class Settings(_Section):
    """`Settings` is the validated `sequence_parallel` section.

    Each field's description completes the sentence "use ..." in an error message. A key in `PINS` pins a choice only
    if the user set it, that is, if it is in `model_fields_set`.
    """

    size: _Count = Field(default=1, description=_COUNT)
    ring_size: _Count = Field(default=1, description=_COUNT)
    activation_memory: Literal["auto"] | Annotated[_Count, BeforeValidator(_as_bytes)] = Field(
        default="auto", description='"auto", a number of bytes, or a size such as "40GB"'
    )
    tiled_mlp: bool | _Count = Field(default=True, description=_TILE)
    tiled_loss: bool | _Count = Field(default=True, description=_TILE)
    activation_checkpointing: bool = Field(default=True, description=_BOOL)
    keep_attention_output: bool = Field(default=True, description=_BOOL)
    attention_head_chunks: Literal["auto"] | _Count = Field(default="auto", description=f'"auto" or {_COUNT}')
    attention_backend: str = Field(
        default="auto",
        pattern=f"^(auto|{'|'.join(_BACKENDS)}|[^/]+/[^/]+)$",
        description=f'"auto", one of {", ".join(_BACKENDS)}, or the name of a hub kernel',
    )
    activation_offload: OffloadSettings = Field(
        default=OffloadSettings(), description='an object such as {"device": "cpu"}'
    )
    share_prefixes: Literal["auto", False] = Field(default="auto", description='"auto" or false')
    loss_reduction: Literal["token", "sample"] = Field(default="token", description='"token" or "sample"')
    on_nonfinite: Literal["raise", "skip", "ignore"] = Field(default="raise", description='"raise", "skip" or "ignore"')
    disable_in_eval: bool = Field(default=False, description=_BOOL)
    debug_skip_attention: bool = Field(default=False, description=_BOOL)
    allow_unverified_model: bool = Field(default=False, description=_BOOL)

    @model_validator(mode="after")
    def _keys_agree(self) -> "Settings":
        if self.size % self.ring_size:
            raise ValueError(f"ring_size {self.ring_size} must divide size {self.size}")
        if self.activation_offload.device != "none" and not self.activation_checkpointing:
            raise ValueError("activation_offload moves checkpoints, so it needs activation_checkpointing: true")
        return self


def load_config(source: ConfigSource) -> dict[str, Any]:
    """Reads a DeepSpeed config from a mapping, a JSON or Hjson file, or base64 text."""
    if isinstance(source, Mapping):
        return _with_booleans(source)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"The DeepSpeed config must be a dict or a file's path, not {type(source).__name__}.")
    if os.path.isfile(source):
        try:
            config = _parse(Path(source).read_bytes())
        except ValueError as error:
            raise ValueError(f"Cannot read the DeepSpeed config {source}: {error}") from None
    else:
        try:
            config = _parse(base64.urlsafe_b64decode(os.fspath(source)))
        except ValueError:
            raise ValueError(f"The DeepSpeed config {os.fspath(source)!r} is not a file. Check the path.") from None
    return _with_booleans(config)


def read_settings(config: Mapping[str, Any]) -> Settings:
    """Returns the validated section of a loaded config, or raises a `ValueError` that names the key to change."""
    try:
        settings = Settings.model_validate(_find_section(config))
    except ValidationError as error:
        # A field whose type is a union fails once for each member, with the same explanation.
        explanations = dict.fromkeys(map(_explain, error.errors()))
        raise ValueError(" ".join(explanations)) from None
    _refuse_other_parallelism(config)
    _refuse_loss_scaling_without_zero(config)
    return settings


def zero_stage(config: Mapping[str, Any]) -> int:
    zero = config.get("zero_optimization", {})
    if isinstance(zero, Mapping):
        return zero.get("stage", 0)
    return int(zero)  # DeepSpeed reads `"zero_optimization": true` as stage 1.


def weight_dtype(config: Mapping[str, Any]) -> torch.dtype:
    """Returns the dtype to which the engine casts the model's weights."""
    for key, dtype in (("bf16", torch.bfloat16), ("bfloat16", torch.bfloat16), ("fp16", torch.float16)):
        if config.get(key, {}).get("enabled"):
            return dtype
    return torch.float32


def compute_dtype(config: Mapping[str, Any]) -> torch.dtype:
    """Returns the dtype in which GEMMs run: autocast's if it is enabled, and otherwise the weights'."""
    autocast = config.get("torch_autocast", {})
    if not autocast.get("enabled"):
        return weight_dtype(config)
    return torch.bfloat16 if "bf" in str(autocast.get("dtype")) else torch.float16


def accumulation_steps(config: Mapping[str, Any], replicas: int) -> int:
    """Returns the number of micro-batches in an optimizer step, by DeepSpeed's rule."""
    steps = config.get("gradient_accumulation_steps")
    if isinstance(steps, int):
        return steps
    batch_size = config.get("train_batch_size")
    micro_batch_size = config.get("train_micro_batch_size_per_gpu")
    if isinstance(batch_size, int) and isinstance(micro_batch_size, int):
        return max(batch_size // (micro_batch_size * replicas), 1)
    return 1


def _parse(raw: bytes) -> dict[str, Any]:
    """Parses JSON or Hjson in any Unicode encoding, and accepts Python's spelling of the three constants."""
    text = raw.decode(json.detect_encoding(raw))
    text = _STRING_OR_PYTHON_CONSTANT.sub(lambda match: match["string"] or _JSON_CONSTANTS[match["constant"]], text)
    config = hjson.loads(text, object_pairs_hook=_without_repeats)
    if not isinstance(config, dict) or not config:
        raise ValueError("it must hold one JSON object with DeepSpeed's keys")
    return config


def _find_section(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the section's raw values. DeepSpeed's top-level `sequence_parallel_size` counts as its `size`."""
    size_key = f"{SECTION}_size"
    if SECTION not in config:
        misspellings = difflib.get_close_matches(SECTION, [key for key in config if key != size_key], cutoff=0.85)
        if misspellings:
            raise ValueError(f"Unknown config key {misspellings[0]!r}. Did you mean {SECTION!r}?")
    section = config.get(SECTION, {})
    if not isinstance(section, Mapping):
        raise ValueError(f'{SECTION} is {section!r}; use an object such as {{"size": 8}}.')
    if size_key not in config:
        return dict(section)
    size = config[size_key]
    if section.get("size", size) != size:
        raise ValueError(f"{size_key} is {size} but {SECTION}.size is {section['size']}. Keep one of them.")
    return {"size": size, **section}


def _refuse_other_parallelism(config: Mapping[str, Any]) -> None:
    clashes = {
        "tensor_parallel.autotp_size": config.get("tensor_parallel", {}).get("autotp_size", 0) > 1,
        "expert_parallel.enabled": config.get("expert_parallel", {}).get("enabled"),
        "compile.deepcompile": config.get("compile", {}).get("deepcompile"),
        "data_parallel_size": "data_parallel_size" in config,
    }
    for key, is_set in clashes.items():
        if is_set:
            raise ValueError(f"{key} cannot be combined with {SECTION}. Remove it from the config.")


def _refuse_loss_scaling_without_zero(config: Mapping[str, Any]) -> None:
    fp16 = config.get("fp16", {})
    if fp16.get("enabled") is True and fp16.get("loss_scale") != 1 and not zero_stage(config):
        raise ValueError(
            "At ZeRO stage 0 DeepSpeed divides fp16 gradients by a loss scale that it never applied, so updates come "
            "out too small. Use stage 1 or higher, or bf16."
        )


def _with_booleans(values: Mapping[str, Any], path: str = "") -> dict[str, Any]:
    """Returns a copy in which text such as "false" is a boolean. `path` is the dotted prefix for error messages.

    Python takes any such text as true, and DeepSpeed parses it for some keys only.
    """
    result = dict(values)
    for key, value in values.items():
        if isinstance(value, Mapping) and key != SECTION:
            result[key] = _with_booleans(value, f"{path}{key}.")
        elif _is_boolean_as_text(key, value):
            try:
                result[key] = TypeAdapter(bool).validate_python(value)
            except ValidationError:
                raise ValueError(f"{path}{key} is {value!r}; use true or false.") from None
    return result


def _is_boolean_as_text(key: str, value: Any) -> bool:
    if not isinstance(value, str):
        return False
    return value.lower() in ("true", "false") or (key == "enabled" and value != "auto")


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object, and refuses a repeated key, whose last value would otherwise win in silence."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice")
        result[key] = value
    return result


def _explain(error: Mapping[str, Any]) -> str:
    """Turns one of pydantic's errors into a sentence that names the key and says what to use."""
    path = [str(part) for part in error["loc"]]
    if error["type"] == "value_error":  # One of the validators above wrote this message.
        return f"{'.'.join([SECTION, *path])}: {error['ctx']['error']}."
    if len(path) > 1 and path[0] == "activation_offload":
        fields, key = OffloadSettings.model_fields, path[1]
        name = f"{SECTION}.activation_offload.{key}"
    else:
        fields, key = Settings.model_fields, path[0]
        name = f"{SECTION}.{key}"
    if error["type"] == "extra_forbidden":
        nearest = difflib.get_close_matches(key, fields, n=1, cutoff=0)[0]
        return f"Unknown config key {name}. The nearest valid key is {nearest!r}."
    return f"{name} is {error['input']!r}; use {fields[key].description}."
