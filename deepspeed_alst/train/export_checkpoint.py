"""`deepspeed-alst export`: from a checkpoint to the folder that the run would have saved at that step."""

import argparse
import contextlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch import Tensor

from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.models.loading.lora import Lora
from deepspeed_alst.models.loading.model import load_model_config, weights_checksum
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.train.checkpoints import Checkpoints
from deepspeed_alst.train.companions import Companions
from deepspeed_alst.train.export import ModelWriter, save_model
from deepspeed_alst.train.model import load_model, trained_config
from deepspeed_alst.train.run_state import ENGINE, FILE, WEIGHTS, RunState


def export_checkpoint(checkpoint: Path, folder: Path, model: str | None, trust_remote_code: bool) -> int:
    """Returns the step. `checkpoint` is a `step-N` folder, or a run's output folder for its newest."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} is not empty. Name a new folder.")
    checkpoint, state = _find(checkpoint)
    if not (model := model or state.model):
        raise ValueError("This checkpoint does not record the model that its run began from. Name it with --model.")
    flags = {name.removeprefix("--").replace("-", "_"): value for name, value in state.fixed.items()}
    given = {"model": model, "trust_remote_code": trust_remote_code, "attn_implementation": None}
    args = argparse.Namespace(**{"extend_context": None, **flags, **given})

    source_config, config = load_model_config(model, trust_remote_code), trained_config(args, state.first_version)
    Encoder(model, 0, trust_remote_code=trust_remote_code)  # It fetches the tokenizer's files.
    loaded = load_model(args, config, None, getattr(torch, state.dtype), state.first_version)
    if state.fixed.get(WEIGHTS) not in (None, weights_checksum(model)):
        raise ValueError(f"The run did not begin from the weights of {model}. Name its model with --model.")
    writer = ModelWriter(model, loaded, Companions(model, source_config, config, state))
    if lora := Lora.from_flags(args, as_peft_chooses=state.first_version < 5):
        loaded = lora.applied_to(loaded)

    tensors = loaded.state_dict(keep_vars=True)
    for name, value in _saved_tensors(checkpoint, state):
        if name not in tensors or tensors[name].shape != value.shape:
            raise ValueError(f"The checkpoint's {name} does not fit {model}. Name the run's model with --model.")
        tensors[name].data = value
    save_model(loaded, writer, folder.absolute(), Group())
    return state.step


def _find(path: Path) -> tuple[Path, RunState]:
    if (path / FILE).exists():
        try:
            return path, Checkpoints(path, Group(), keep=1).checked(path)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} cannot be exported: {error}") from None
    checkpoints = Checkpoints(path.parent if path.name == "checkpoints" else path, Group(), keep=1)
    state, faults = checkpoints.latest()
    for fault in faults:
        print(f"Warning: {fault} The checkpoint before it is exported.", file=sys.stderr)
    if state is None:
        raise ValueError(
            f"{path} holds no checkpoint. Name a run's --output-dir, or a checkpoints/step-N folder in it."
        )
    return checkpoints.path(state.step), state


def _saved_tensors(checkpoint: Path, state: RunState) -> Iterator[tuple[str, Tensor]]:
    """Yields them in the precision that they had in training. Under ZeRO-3 they are joined from the ranks' parts."""
    path = min((checkpoint / ENGINE).glob("*_model_states.pt"))
    saved = torch.load(path, "cpu", weights_only=False, mmap=True)["module"]
    if state.fixed["zero_optimization.stage"] < 3:
        yield from saved.items()
        return
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        whole = get_fp32_state_dict_from_zero_checkpoint(str(checkpoint), ENGINE, lazy_mode=True)
    for name, placeholder in saved.items():
        yield name, whole[name].contiguous().to(placeholder.dtype) if name in whole else placeholder
