"""Reads and writes `run_state.json`, the file that a checkpoint holds beside DeepSpeed's own files."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from deepspeed_alst.config import load_config, weight_dtype, zero_stage
from deepspeed_alst.flags import attribute_of
from deepspeed_alst.train.compatibility import Compatibility
from deepspeed_alst.upstream.deepspeed_checkpoints import saved_config

VERSION = 6
STATE_FILE = "run_state.json"
ENGINE_FOLDER = "engine"  # DeepSpeed's files lie in this folder of a checkpoint.

# These are keys of `RunState.fixed`. Messages print them, so they are spelled as a user would say them.
ZERO_STAGE = "zero_optimization.stage"
DATA_CHECKSUM = "the checksum of --data"
PROCESSOR_CHECKSUM = "the checksum of the processor of --model"
WEIGHTS_CHECKSUM = "the checksum of the weights of --model"
FIXED_FLAGS = (
    "--max-length",
    "--seed",
    "--lora-rank",
    "--lora-alpha",
    "--lora-targets",
    "--freeze-tower",
    "--config-overrides",
    "--extend-context",
    "--weights",
    "--processor-kwargs",
)


class NewerFormatError(ValueError):
    """A checkpoint has a format version that this release does not know."""


@dataclass(frozen=True)
class RunState:
    """A `RunState` holds what a run needs to go on from a step, besides the weights and the optimizer's state.

    It has no position in the data and no random state, because both derive from the seed and the step.

    Attributes:
        fixed: The values that a resumed run may not change, by the name under which a user would change them.
        dtype: The dtype in which the weights are loaded.
        date: The date that chat templates print.
        first_version: The format version in which the run began. See `Compatibility`.
        keeps_chats_together: Whether a chat's documents share a row. A resumed run keeps the rows that it began with.
        sizes: The size in bytes of each of DeepSpeed's files.
        model: The run's `--model`. With it and the next two, a checkpoint can be exported without the run's flags.
        chat_template: The template that replaces the model's own, if any.
        new_stops: The tokens at which the trained model must stop generating, if the data adds any to the model's own.
    """

    step: int
    rows_per_step: int
    world_size: int
    fixed: dict[str, Any]
    dtype: str
    date: str | None = None
    first_version: int = VERSION
    keeps_chats_together: bool = False
    sizes: dict[str, int] = field(default_factory=dict)
    model: str | None = None
    chat_template: str | dict[str, str] | None = None
    new_stops: list[int] = field(default_factory=list)

    @classmethod
    def read(cls, checkpoint: Path) -> "RunState":
        """Reads the state of a checkpoint folder, in the present format or an earlier one."""
        values = json.loads((checkpoint / STATE_FILE).read_text())
        version = values.pop("version")
        if version not in range(1, VERSION + 1):
            raise NewerFormatError(
                f"{checkpoint / STATE_FILE} has format version {version}, and this release reads up to {VERSION}. "
                "Upgrade deepspeed_alst."
            )
        if version == 1:
            values = _completed_version_1(values, checkpoint)
        return cls(**values)

    def write(self, checkpoint: Path) -> None:
        (checkpoint / STATE_FILE).write_text(json.dumps({"version": VERSION, **asdict(self)}, indent=2))

    @property
    def compatibility(self) -> Compatibility:
        return Compatibility(self.first_version)

    def check_same_run(self, fixed: Mapping[str, Any]) -> None:
        """Raises if a resuming run's `fixed` values differ from this state's. One that this state lacks is accepted."""
        for flag in self.compatibility.refused_flags:
            if fixed.get(flag):
                raise ValueError(f"Cannot resume: the run began without {flag}. Start a new run from its `final`.")
        for name, value in fixed.items():
            if name in self.fixed and self.fixed[name] != value:
                message = f"Cannot resume: {name} was {self.fixed[name]!r} and is now {value!r}. "
                if name == DATA_CHECKSUM:
                    message += "It also depends on the data flags and on the tokenizer of --model. "
                raise ValueError(message + "Restore it, or start a new run in another --output-dir.")


def fixed_by_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the values of the flags that a resumed run may not change."""
    return {flag: getattr(args, attribute_of(flag)) for flag in FIXED_FLAGS}


def fixed_by_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values of the DeepSpeed config under which alone DeepSpeed's saved state is of use."""
    return {
        ZERO_STAGE: zero_stage(config),
        "the precision": dtype_name(weight_dtype(config)),
        "optimizer.type": config["optimizer"]["type"].lower(),
    }


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _completed_version_1(values: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """Adds the values that version 1 did not record, from the config that DeepSpeed saved in its own file."""
    config = saved_config(checkpoint / ENGINE_FOLDER)
    fixed = values["fixed"] | fixed_by_config(load_config(config)) | {"--config-overrides": {}}
    # The dtype comes from the config as it was written, because version 1 took any text under "enabled" for true.
    return values | {"fixed": fixed, "dtype": dtype_name(weight_dtype(config)), "first_version": 1}
