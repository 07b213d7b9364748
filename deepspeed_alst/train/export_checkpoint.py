"""Implements `deepspeed-alst export`, which turns a checkpoint into the folder that the run would have saved then."""

import argparse
import sys
from pathlib import Path

from torch import nn

from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.flags import attribute_of
from deepspeed_alst.models.loading.lora import Lora
from deepspeed_alst.models.loading.model import load_model_config, weights_checksum
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.train.checkpoints import Checkpoints, read_checked_state
from deepspeed_alst.train.companions import Companions
from deepspeed_alst.train.export import ModelWriter, save_model
from deepspeed_alst.train.model import load_model, trained_config
from deepspeed_alst.train.run_state import (
    ENGINE_FOLDER,
    FIXED_FLAGS,
    STATE_FILE,
    WEIGHTS_CHECKSUM,
    ZERO_STAGE,
    RunState,
)
from deepspeed_alst.upstream.deepspeed_checkpoints import saved_tensors


def export_checkpoint(path: Path, folder: Path, source: str | None, trust_remote_code: bool) -> int:
    """Writes a checkpoint's model to `folder` in this process alone, and returns the checkpoint's step.

    `path` is a `step-N` folder, or a run's output folder for its newest checkpoint. `source` is the model that the run
    began from, which by default is the one that the checkpoint records.
    """
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} is not empty. Name a new folder.")
    checkpoint, state = _find_checkpoint(path)
    source = source or state.model
    if not source:
        raise ValueError("This checkpoint does not record the model that its run began from. Name it with --model.")
    args = _flags_of_run(state, source, trust_remote_code)

    source_config = load_model_config(source, trust_remote_code)
    model_config = trained_config(source_config, args, state.compatibility)
    Encoder(source, 0, trust_remote_code=trust_remote_code)  # This fetches the tokenizer's files for `Companions`.
    model = load_model(args, model_config, None, state)
    if state.fixed.get(WEIGHTS_CHECKSUM) not in (None, weights_checksum(source)):
        raise ValueError(f"The run did not begin from the weights of {source}. Name its model with --model.")
    writer = ModelWriter(source, model, Companions(source, source_config, model_config, state))
    lora = Lora.from_flags(args, state.compatibility.peft_chooses_adapters)
    if lora:
        model = lora.applied_to(model)

    _load_trained_values(model, checkpoint, state, source)
    save_model(model, writer, folder.absolute(), Group())
    return state.step


def _find_checkpoint(path: Path) -> tuple[Path, RunState]:
    """Returns the folder and the state of the checkpoint that `path` names, once its files have been checked."""
    if (path / STATE_FILE).exists():
        try:
            return path, read_checked_state(path, Group())
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} cannot be exported: {error}") from None
    output_dir = path.parent if path.name == "checkpoints" else path
    checkpoints = Checkpoints(output_dir, Group(), keep=1)
    state, faults = checkpoints.latest()
    for fault in faults:
        print(f"Warning: {fault} The checkpoint before it is exported.", file=sys.stderr)
    if state is None:
        raise ValueError(
            f"{path} holds no checkpoint. Name a run's --output-dir, or a checkpoints/step-N folder in it."
        )
    return checkpoints.path(state.step), state


def _flags_of_run(state: RunState, source: str, trust_remote_code: bool) -> argparse.Namespace:
    """Returns the flags that shaped the run's model. One that the checkpoint's version did not have is None."""
    recorded = {attribute_of(flag): state.fixed.get(flag) for flag in FIXED_FLAGS}
    return argparse.Namespace(**recorded, model=source, trust_remote_code=trust_remote_code, attn_implementation=None)


def _load_trained_values(model: nn.Module, checkpoint: Path, state: RunState, source: str) -> None:
    tensors = model.state_dict(keep_vars=True)
    for name, value in saved_tensors(checkpoint / ENGINE_FOLDER, state.fixed[ZERO_STAGE]):
        if name not in tensors or tensors[name].shape != value.shape:
            raise ValueError(f"The checkpoint's {name} does not fit {source}. Name the run's model with --model.")
        tensors[name].data = value
