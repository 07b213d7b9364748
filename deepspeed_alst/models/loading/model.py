"""Reads the config and finds the files of the model that `--model` names, which is a folder or a name on the hub."""

import copy
import hashlib
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import cached_file

from deepspeed_alst.models.loading import rotary
from deepspeed_alst.models.structure.families import model_class

_SAMPLES_PER_FILE = 256
_SAMPLE_BYTES = 4096


def load_model_config(model: str, trust_remote_code: bool) -> PreTrainedConfig:
    try:
        return AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise ValueError(
                f"--model {model} needs its own Python files. Read them, then pass --trust-remote-code."
            ) from None
        if Path(model).is_dir():
            raise ValueError(f"--model {model} has no usable config.json: {error}") from None
        raise ValueError(f"--model {model} is no folder, and did not load as a hub name: {error}") from None


def build_skeleton(config: PreTrainedConfig, trust_remote_code: bool, auto_class: Any = None) -> Any:
    """Builds the model on the `meta` device, where it has its modules and the shapes of its weights but no values.

    By default `auto_class` is the one that the training command loads the model with.
    """
    auto_class = auto_class or model_class(config)
    with torch.device("meta"):
        return auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def positions_of(config: PreTrainedConfig) -> int | None:
    """Returns the most tokens that the model takes in one document, if it has a limit."""
    text_config = config.get_text_config()
    values = text_config.to_dict()
    # Some families store this value under another key, which only the attribute resolves.
    values[rotary.POSITIONS] = getattr(text_config, rotary.POSITIONS, None)
    return rotary.context_length(values)


def source_file(model: str, name: str) -> Path | None:
    """Returns the path of a file in the model's folder or its repository on the hub, or None if there is none."""
    try:
        path = cached_file(model, name)
    except OSError:
        return None
    return Path(path) if path else None


def weights_checksum(model: str) -> str:
    """Returns a checksum of samples from all through the model's weight files, wherever those files lie.

    A model from the hub must have been loaded first, so that its files are in the cache.
    """
    folder = (source_file(model, "config.json") or Path(model)).parent
    paths = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    checksum = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        stride = max(size // _SAMPLES_PER_FILE, _SAMPLE_BYTES)
        with path.open("rb") as file:
            for start in range(0, size, stride):
                file.seek(start)
                checksum.update(file.read(_SAMPLE_BYTES))
    return checksum.hexdigest()[:16]
