"""Checkpoints of a run: DeepSpeed's own files, and a run state beside them."""

import argparse
import contextlib
import io
import re
import shutil
import zipfile
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor, nn

from deepspeed_alst.atomic import discard, flush, publish, writing
from deepspeed_alst.parallel.collectives import gather_objects, raise_on_all_ranks
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.train.run_state import ENGINE, NewerFormatError, RunState
from deepspeed_alst.upstream.patching import patch_attribute

_PICKLE = b"\x80"  # starts a file in torch's older format, which has no checksums


class Checkpoints:
    """`step-N` folders. One has that name only once every rank has written all of it."""

    def __init__(self, output_dir: Path, world: Group, keep: int) -> None:
        self.folder, self._world, self._keep = output_dir / "checkpoints", world, keep
        self.leaves_out_frozen_weights = False

    def exist(self) -> bool:
        return bool(self._steps())

    def latest(self) -> tuple[RunState | None, list[str]]:
        """Collective. The newest checkpoint that is whole, and what is wrong with each newer one."""
        faults: list[str] = []
        for step in reversed(gather_objects(self._steps(), self._world)[0]):
            state, fault = None, None
            with raise_on_all_ranks(self._world):
                try:
                    state = self.checked(self.path(step))
                except NewerFormatError:
                    raise
                except Exception as error:  # A damaged file can fail in any way.
                    fault = f"{self.path(step)} is damaged ({error})."
            if (fault := next(filter(None, gather_objects(fault, self._world)), None)) is None:
                return state, faults
            faults.append(fault)
        if faults:
            raise ValueError(
                f"No checkpoint is whole. {' '.join(faults)} Restore one, or start in another --output-dir."
            )
        return None, []

    def save(self, engine: Any, state: RunState) -> None:
        """Collective."""
        partial, errors, write = self.folder / "saving", [], engine.checkpoint_engine.save

        def write_and_go_on(*args: Any, **kwargs: Any) -> None:
            try:
                write(*args, **kwargs)
            except Exception as error:  # The other ranks wait for this one at DeepSpeed's barriers.
                errors.append(error)

        try:
            with raise_on_all_ranks(self._world), writing(self.folder):
                if self._world.rank == 0:
                    shutil.rmtree(partial, ignore_errors=True)
                    (partial / ENGINE).mkdir(parents=True)
            with (
                patch_attribute(engine.checkpoint_engine, "save", write_and_go_on),
                self._dropping_frozen_weights(engine.module),
            ):
                engine.save_checkpoint(
                    partial, ENGINE, save_latest=False, exclude_frozen_parameters=self.leaves_out_frozen_weights
                )
            with raise_on_all_ranks(self._world), writing(self.folder):
                if errors:
                    raise errors[0]
                flush(partial)
            with raise_on_all_ranks(self._world), writing(self.folder):
                if self._world.rank == 0:
                    sizes = {path.name: path.stat().st_size for path in sorted((partial / ENGINE).glob("*.pt"))}
                    replace(state, sizes=sizes).write(partial)
                    publish(partial, self.path(state.step))
                    for step in self._steps()[: -self._keep]:
                        discard(self.path(step))
        except OSError:
            shutil.rmtree(partial, ignore_errors=True)
            raise

    def load(self, engine: Any, state: RunState) -> None:
        """Collective. An engine set to load universal checkpoints gets one, converted on first need.

        Newer checkpoints are damaged. They are renamed, so that they take no whole one's place among those kept.
        """
        folder, tag = self.path(state.step), ENGINE
        if engine.load_universal_checkpoint():
            tag = "universal"
            with raise_on_all_ranks(self._world), writing(folder), FileLock(folder / "lock"):
                if not (folder / tag).exists():
                    _convert(folder / ENGINE, folder / tag)
        options = {"load_lr_scheduler_states": False, "load_module_strict": not hasattr(engine.module, "peft_config")}
        if engine.load_checkpoint(str(folder), tag, **options)[0] is None:
            raise ValueError(f"{folder} lacks DeepSpeed's files. Remove it to resume from the checkpoint before.")
        # ZeRO-3's universal loader gives all groups one tensor for their step, which each would then advance.
        for values in engine.basic_optimizer.state.values():
            if isinstance(values.get("step"), Tensor):
                values["step"] = values["step"].clone()
        with raise_on_all_ranks(self._world):
            for step in self._steps() if self._world.rank == 0 else ():
                if step > state.step:
                    publish(self.path(step), self.path(step).with_suffix(".damaged"))

    def checked(self, folder: Path) -> RunState:
        """The ranks share the work of reading all files against their checksums."""
        files = sorted((folder / ENGINE).glob("*.pt"))
        for path in files[self._world.rank :: self._world.size]:
            with path.open("rb") as file:
                try:
                    whole = file.read(1) == _PICKLE or zipfile.ZipFile(file).testzip() is None
                except zipfile.BadZipFile:
                    whole = False
            if not whole:
                raise ValueError(f"{path.name} is cut short or changed")
        state, sizes = RunState.read(folder), {path.name: path.stat().st_size for path in files}
        for name in (name for name, size in state.sizes.items() if sizes.get(name) != size):
            raise ValueError(f"{name} is {'cut short' if name in sizes else 'missing'}")
        stage = state.fixed["zero_optimization.stage"]
        for kind, is_partitioned in (("optim", stage > 0), ("model", stage == 3)):  # Version 1 lists no files.
            if is_partitioned and sum(name.endswith(f"_{kind}_states.pt") for name in sizes) != state.world_size:
                raise ValueError(f"a rank's {kind}_states.pt is missing")
        return state

    def _dropping_frozen_weights(self, model: nn.Module) -> AbstractContextManager[Any]:
        """DeepSpeed's own option misses the second name of a tied weight."""

        def drop(module: nn.Module, state: dict[str, Tensor], *details: Any) -> None:
            for name, weight in module.named_parameters(remove_duplicate=False):
                if self.leaves_out_frozen_weights and not weight.requires_grad:
                    state.pop(name, None)

        return model.register_state_dict_post_hook(drop)

    def _steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"


def _convert(source: Path, target: Path) -> None:
    """ZeRO's partitions follow the world size. DeepSpeed's universal format does not."""
    from deepspeed.checkpoint import ds_to_universal

    partial = target.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    options = argparse.Namespace(
        input_folder=str(source),
        output_folder=str(partial),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        ds_to_universal.main(options)
    publish(partial, target)
