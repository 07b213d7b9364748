"""Claims `--output-dir` for one run, so that no run overwrites another."""

import contextlib
from pathlib import Path

from filelock import FileLock, Timeout

from deepspeed_alst.atomic import writing
from deepspeed_alst.parallel.collectives import raise_on_all_ranks
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.train.checkpoints import Checkpoints
from deepspeed_alst.train.metrics import METRICS_FILE

FINAL_FOLDER = "final"
_LOCK_FILE = "lock"


def claim_output_dir(
    output_dir: Path, resume: bool, checkpoints: Checkpoints, world: Group, stack: contextlib.ExitStack
) -> None:
    """Makes the folder, and locks it until `stack` is closed. All ranks must call this function."""
    with raise_on_all_ranks(world), writing(output_dir):
        if world.rank == 0:
            output_dir.mkdir(parents=True, exist_ok=True)
            _lock(output_dir, stack)
            _refuse_to_overwrite(output_dir, resume, has_checkpoint=checkpoints.exist())
    with raise_on_all_ranks(world):
        if not (output_dir / _LOCK_FILE).exists():
            raise ValueError(f"--output-dir {output_dir} must be on a file system that all nodes share.")


def _lock(output_dir: Path, stack: contextlib.ExitStack) -> None:
    try:
        stack.enter_context(FileLock(output_dir / _LOCK_FILE, timeout=0))
    except Timeout:
        raise ValueError(f"Another run is using {output_dir}. Stop it, or choose another --output-dir.") from None


def _refuse_to_overwrite(output_dir: Path, resume: bool, has_checkpoint: bool) -> None:
    if (output_dir / FINAL_FOLDER).exists() and not has_checkpoint:
        raise ValueError(
            f"{output_dir} holds a finished run with no checkpoint to resume. Choose another --output-dir."
        )
    # Only a training step logs a learning rate. A folder that holds nothing but an evaluation may be used again.
    metrics = output_dir / METRICS_FILE
    has_trained = metrics.exists() and '"learning_rate"' in metrics.read_text()
    if not resume and (has_checkpoint or has_trained):
        raise ValueError(f"{output_dir} already holds a run. Pass --resume to go on, or choose another --output-dir.")
