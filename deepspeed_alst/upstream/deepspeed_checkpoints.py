"""Holds what we rely on of DeepSpeed's checkpoints: their files, its checkpoint engine and its converters.

A `folder` here is the one that DeepSpeed calls a tag, which holds the `*.pt` files of one checkpoint.
"""

import argparse
import contextlib
import io
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import Tensor

from deepspeed_alst.upstream.patching import patch_attribute


@contextlib.contextmanager
def collecting_write_errors(engine: DeepSpeedEngine) -> Iterator[list[Exception]]:
    """Yields a list that gets the errors of writing checkpoint files inside the block, which are then not raised.

    A rank that raised inside `save_checkpoint` would leave the other ranks waiting at DeepSpeed's barriers.
    """
    errors: list[Exception] = []
    save = engine.checkpoint_engine.save

    def save_or_collect(*args: Any, **kwargs: Any) -> None:
        try:
            save(*args, **kwargs)
        except Exception as error:
            errors.append(error)

    with patch_attribute(engine.checkpoint_engine, "save", save_or_collect):
        yield errors


def check_every_rank_has_its_files(file_names: Collection[str], zero_stage: int, world_size: int) -> None:
    """Raises if a rank's file is missing. ZeRO partitions the optimizer's state, and at stage 3 the model's too."""
    partitioned = []
    if zero_stage > 0:
        partitioned.append("optim_states.pt")
    if zero_stage == 3:
        partitioned.append("model_states.pt")
    for ending in partitioned:
        if sum(name.endswith(f"_{ending}") for name in file_names) != world_size:
            raise ValueError(f"a rank's {ending} is missing")


def saved_config(folder: Path) -> Any:
    """Returns the DeepSpeed config with which the checkpoint was saved."""
    return _first_model_states(folder)["ds_config"]


def saved_tensors(folder: Path, zero_stage: int) -> Iterator[tuple[str, Tensor]]:
    """Yields the name and the whole value of each tensor in the model's state dict, in the precision of training."""
    state = _first_model_states(folder)["module"]
    if zero_stage < 3:
        yield from state.items()
        return

    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    # Under ZeRO-3 the state dict has only an empty placeholder for each weight, which is joined from the ranks' parts.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        joined = get_fp32_state_dict_from_zero_checkpoint(str(folder.parent), folder.name, lazy_mode=True)
    for name, tensor in state.items():
        if name in joined:
            yield name, joined[name].contiguous().to(tensor.dtype)
        else:
            yield name, tensor


def _first_model_states(folder: Path) -> dict[str, Any]:
    return torch.load(min(folder.glob("*_model_states.pt")), "cpu", weights_only=False, mmap=True)


def convert_to_universal(folder: Path, target: Path) -> None:
    """Writes the checkpoint to `target` in the universal format, which unlike ZeRO's does not follow the world size."""
    from deepspeed.checkpoint import ds_to_universal

    options = argparse.Namespace(
        input_folder=str(folder),
        output_folder=str(target),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        ds_to_universal.main(options)


def separate_step_counters(engine: DeepSpeedEngine) -> None:
    """Gives each of the optimizer's groups a step counter of its own, after a checkpoint has been loaded.

    ZeRO-3's universal loader gives all groups one tensor for their step, which each of them would then advance.
    """
    for state in engine.basic_optimizer.state.values():
        if isinstance(state.get("step"), Tensor):
            state["step"] = state["step"].clone()


def gradient_clipping(engine: DeepSpeedEngine) -> float | None:
    """Returns the norm at which DeepSpeed's wrapper of the optimizer clips, which loading a checkpoint overwrites."""
    return getattr(engine.optimizer, "clip_grad", None)


def set_gradient_clipping(engine: DeepSpeedEngine, norm: float | None) -> None:
    engine.optimizer.clip_grad = norm
