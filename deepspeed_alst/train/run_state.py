"""`run_state.json`, in its present format and from earlier ones."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from deepspeed_alst.config import load_config, weight_dtype

VERSION = 5
FILE = "run_state.json"
WEIGHTS = "the checksum of the weights of --model"  # its name among the fixed values
ENGINE = "engine"  # the folder of DeepSpeed's files


class NewerFormatError(ValueError):
    pass


@dataclass(frozen=True)
class RunState:
    """With the step, this fixes the rest of a run: data order and random numbers derive from the seed."""

    step: int
    rows_per_step: int
    world_size: int
    fixed: dict[str, Any]  # what a resumed run must share, by the name that a user would change it under
    dtype: str  # in which the weights are loaded
    date: str | None = None  # that chat templates print
    # A run keeps the labels, optimizer groups, model class, dropout masks, adapters and pictures that it began with.
    first_version: int = VERSION
    sizes: dict[str, int] = field(default_factory=dict)  # of DeepSpeed's files
    # With these, a checkpoint can be exported without the run's flags.
    model: str | None = None
    chat_template: str | dict[str, str] | None = None  # in place of the model's own
    new_stops: list[int] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "RunState":
        values = json.loads((folder / FILE).read_text())
        version = values.pop("version")
        if version not in range(1, VERSION + 1):
            raise NewerFormatError(
                f"{folder / FILE} has format version {version}, and this release reads up to {VERSION}. "
                "Upgrade deepspeed_alst."
            )
        return cls(**(_from_version_1(values, folder) if version == 1 else values))

    def write(self, folder: Path) -> None:
        (folder / FILE).write_text(json.dumps({"version": VERSION, **asdict(self)}, indent=2))

    def check_same_run(self, fixed: dict[str, Any]) -> None:
        if self.first_version < 5:
            for flag in ("--extend-context", "--weights", "--processor-kwargs"):
                if fixed.get(flag):
                    raise ValueError(f"Cannot resume: the run began without {flag}. Start a new run from its `final`.")
        for name in (name for name in fixed if self.fixed.get(name, fixed[name]) != fixed[name]):
            raise ValueError(
                f"Cannot resume: {name} was {self.fixed[name]!r} and is now {fixed[name]!r}. "
                f"{'It also depends on the data flags and on the tokenizer of --model. ' * name.endswith('--data')}"
                "Restore it, or start a new run in another --output-dir."
            )


def fixed_by_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """What the saved state is of no use without."""
    return {"the precision": dtype_name(weight_dtype(config)), "optimizer.type": config["optimizer"]["type"].lower()}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _from_version_1(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """It recorded less, but DeepSpeed's file has the config. It took any text under "enabled" for true."""
    path = min((folder / ENGINE).glob("*_model_states.pt"))
    config = torch.load(path, "cpu", weights_only=False, mmap=True)["ds_config"]
    fixed = values["fixed"] | fixed_by_config(load_config(config)) | {"--config-overrides": {}}
    return values | {"fixed": fixed, "dtype": dtype_name(weight_dtype(config)), "first_version": 1}
