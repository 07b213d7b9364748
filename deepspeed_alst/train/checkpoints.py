"""Saves, checks and loads a run's checkpoints, each of which holds DeepSpeed's own files and a `RunState`."""

import re
import shutil
import zipfile
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor, nn

from deepspeed_alst.atomic import discard, flush, publish, writing
from deepspeed_alst.parallel.collectives import gather_objects, raise_on_all_ranks
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.train.run_state import ENGINE_FOLDER, ZERO_STAGE, NewerFormatError, RunState
from deepspeed_alst.upstream.deepspeed_checkpoints import (
    check_every_rank_has_its_files,
    collecting_write_errors,
    convert_to_universal,
    separate_step_counters,
)

_UNIVERSAL_FOLDER = "universal"
_PICKLE_START = b"\x80"  # This byte starts a file in torch's older format, which has no checksums.


class Checkpoints:
    """Manages the `checkpoints/step-N` folders of a run, of which it keeps the newest `keep`.

    A folder gets that name only once every rank has written all of it. All ranks must call `latest`, `save` and `load`.
    """

    def __init__(self, output_dir: Path, world: Group, keep: int) -> None:
        self._folder = output_dir / "checkpoints"
        self._world = world
        self._keep = keep

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def exist(self) -> bool:
        return bool(self._steps())

    def latest(self) -> tuple[RunState | None, list[str]]:
        """Returns the state of the newest whole checkpoint, and a sentence on what is wrong with each newer one.

        The state is None if the run has no checkpoint.
        """
        steps = gather_objects(self._steps(), self._world)[0]  # All ranks go by what rank 0 sees.
        faults: list[str] = []
        for step in reversed(steps):
            state, fault = self._read_on_all_ranks(self.path(step))
            if fault is None:
                return state, faults
            faults.append(fault)
        if faults:
            raise ValueError(
                f"No checkpoint is whole. {' '.join(faults)} Restore one, or start in another --output-dir."
            )
        return None, []

    def save(self, engine: Any, state: RunState, without_frozen_weights: bool) -> None:
        partial = self._folder / "saving"
        try:
            with raise_on_all_ranks(self._world), writing(self._folder):
                if self._world.rank == 0:
                    shutil.rmtree(partial, ignore_errors=True)
                    (partial / ENGINE_FOLDER).mkdir(parents=True)
            self._write_engine_files(engine, partial, without_frozen_weights)
            with raise_on_all_ranks(self._world), writing(self._folder):
                if self._world.rank == 0:
                    replace(state, sizes=_engine_file_sizes(partial)).write(partial)
                    publish(partial, self.path(state.step))
                    for step in self._steps()[: -self._keep]:
                        discard(self.path(step))
        except OSError:
            shutil.rmtree(partial, ignore_errors=True)
            raise

    def load(self, engine: Any, state: RunState) -> None:
        """Loads the checkpoint whose state `latest` returned, and sets the newer, damaged ones aside."""
        checkpoint = self.path(state.step)
        tag = ENGINE_FOLDER
        if engine.load_universal_checkpoint():
            tag = _UNIVERSAL_FOLDER
            with raise_on_all_ranks(self._world), writing(checkpoint):
                _ensure_universal_copy(checkpoint)
        may_lack_frozen_weights = hasattr(engine.module, "peft_config")
        loaded_path, _ = engine.load_checkpoint(
            str(checkpoint), tag, load_lr_scheduler_states=False, load_module_strict=not may_lack_frozen_weights
        )
        if loaded_path is None:
            raise ValueError(f"{checkpoint} lacks DeepSpeed's files. Remove it to resume from the checkpoint before.")
        separate_step_counters(engine)
        with raise_on_all_ranks(self._world):
            if self._world.rank == 0:
                self._set_aside_after(state.step)

    def _steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, in ascending order."""
        matches = [re.fullmatch(r"step-(\d+)", path.name) for path in self._folder.glob("step-*")]
        return sorted(int(match[1]) for match in matches if match)

    def _read_on_all_ranks(self, checkpoint: Path) -> tuple[RunState | None, str | None]:
        """Returns the checkpoint's state and None, or else None and the damage that some rank has found in it."""
        state = fault = None
        with raise_on_all_ranks(self._world):
            try:
                state = read_checked_state(checkpoint, self._world)
            except NewerFormatError:
                raise
            except Exception as error:  # A damaged file can fail in any way.
                fault = f"{checkpoint} is damaged ({error})."
        faults = [text for text in gather_objects(fault, self._world) if text]
        if faults:
            return None, faults[0]
        return state, None

    def _write_engine_files(self, engine: Any, partial: Path, without_frozen_weights: bool) -> None:
        hiding = _hiding_frozen_weights(engine.module) if without_frozen_weights else nullcontext()
        with hiding, collecting_write_errors(engine) as errors:
            engine.save_checkpoint(
                partial, ENGINE_FOLDER, save_latest=False, exclude_frozen_parameters=without_frozen_weights
            )
        with raise_on_all_ranks(self._world), writing(self._folder):
            if errors:
                raise errors[0]
            flush(partial)

    def _set_aside_after(self, last_whole_step: int) -> None:
        """Renames the damaged checkpoints, so that they take no whole one's place among those that are kept."""
        for step in self._steps():
            if step > last_whole_step:
                publish(self.path(step), self.path(step).with_suffix(".damaged"))


def read_checked_state(checkpoint: Path, world: Group) -> RunState:
    """Returns a checkpoint's state, or raises if one of its files is missing or damaged.

    The ranks of `world` share the work of testing the files' checksums, so only one of them may find a fault.
    """
    sizes = _engine_file_sizes(checkpoint)
    for name in list(sizes)[world.rank :: world.size]:
        if not _passes_checksums(checkpoint / ENGINE_FOLDER / name):
            raise ValueError(f"{name} is cut short or changed")
    state = RunState.read(checkpoint)
    for name, saved_size in state.sizes.items():
        if name not in sizes:
            raise ValueError(f"{name} is missing")
        if sizes[name] != saved_size:
            raise ValueError(f"{name} is cut short")
    # Version 1 lists no files, so they are also counted.
    check_every_rank_has_its_files(sizes, state.fixed[ZERO_STAGE], state.world_size)
    return state


def _engine_file_sizes(checkpoint: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in sorted((checkpoint / ENGINE_FOLDER).glob("*.pt"))}


def _passes_checksums(path: Path) -> bool:
    """Tests a file of `torch.save`, which is a zip archive with a checksum for each of its entries."""
    with path.open("rb") as file:
        if file.read(1) == _PICKLE_START:
            return True
        try:
            return zipfile.ZipFile(file).testzip() is None
        except zipfile.BadZipFile:
            return False


def _hiding_frozen_weights(model: nn.Module) -> AbstractContextManager[Any]:
    """Returns a context in which the model's state dict has no frozen weights.

    DeepSpeed's own option to leave them out misses the second name of a tied weight.
    """

    def drop_frozen_weights(module: nn.Module, state: dict[str, Tensor], *hook_details: Any) -> None:
        for name, weight in module.named_parameters(remove_duplicate=False):
            if not weight.requires_grad:
                state.pop(name, None)

    return model.register_state_dict_post_hook(drop_frozen_weights)


def _ensure_universal_copy(checkpoint: Path) -> None:
    """Converts the checkpoint to the format that any number of ranks can load, unless some rank has done so."""
    target = checkpoint / _UNIVERSAL_FOLDER
    with FileLock(checkpoint / "lock"):
        if not target.exists():
            partial = target.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            convert_to_universal(checkpoint / ENGINE_FOLDER, partial)
            publish(partial, target)
