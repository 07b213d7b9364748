"""Everything a run settles before its first step. A user's mistake is raised on every rank."""

import argparse
import contextlib
import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import torch
from deepspeed.runtime.config import DeepSpeedConfigError
from deepspeed.runtime.zero.utils import ZeRORuntimeException
from filelock import FileLock, Timeout
from pydantic import ValidationError

from deepspeed_alst.atomic import writing
from deepspeed_alst.config import PINS, SECTION, Settings, load_config, read_settings, weight_dtype, zero_stage
from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.packing import PackedRows, corpora
from deepspeed_alst.corpus.version_1 import corpora_of_version_1
from deepspeed_alst.models.loading import load_model_config, weights_checksum
from deepspeed_alst.models.prepared import prepared_of
from deepspeed_alst.parallel.collectives import gather_objects, raise_on_all_ranks
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.parallel.launch import ranks_on_this_node
from deepspeed_alst.runtime.prepare import initialize
from deepspeed_alst.train.checkpoints import Checkpoints
from deepspeed_alst.train.export import Companions
from deepspeed_alst.train.fill import FilledConfig
from deepspeed_alst.train.model import check_positions, load_model, set_up_tower
from deepspeed_alst.train.optimizer import parameter_groups, settings_kept, torch_schedule
from deepspeed_alst.train.report import METRICS
from deepspeed_alst.train.run_state import RunState, dtype_name, fixed_by_config
from deepspeed_alst.train.stalls import StallWatch
from deepspeed_alst.train.verdict import plan_verdict
from deepspeed_alst.upstream.patching import raised_inside

_FIXED_FLAGS = ("max_length", "seed", "lora_rank", "lora_alpha", "lora_targets", "config_overrides", "freeze_tower")
_WEIGHTS = "the checksum of the weights of --model"


@dataclass(frozen=True)
class Run:
    engine: Any
    corpus: PackedRows
    eval_corpus: PackedRows | None
    steps: int
    checkpoints: Checkpoints
    state: RunState
    companions: Companions | None  # on rank 0


def set_up(args: argparse.Namespace, world: Group, stack: contextlib.ExitStack, say: Callable[[str], None]) -> Run:
    output_dir = Path(args.output_dir)
    checkpoints = Checkpoints(output_dir, world, args.keep_checkpoints)
    with raise_on_all_ranks(world):
        given = load_config(args.deepspeed_config)
        model_config = load_model_config(args.model, args.trust_remote_code, args.config_overrides)
        filled = FilledConfig(given, args, getattr(model_config.get_text_config(), "hidden_size", None))
        config = filled.values
        replicas = max(world.size // read_settings(config).size, 1)
        if world.rank == 0:
            with writing(output_dir):
                _claim(output_dir, args.resume, checkpoints, stack)
    with raise_on_all_ranks(world):
        if not (output_dir / "lock").exists():
            raise ValueError(f"--output-dir {output_dir} must be on a file system that all nodes share.")
    stack.enter_context(StallWatch(output_dir / "heartbeats", world))
    saved, faults = checkpoints.latest()
    began_in_version_1 = saved is not None and saved.first_version == 1

    is_whole = saved is None or saved.first_version >= 3  # Earlier runs load no tower of their own, and read no images.
    if began_in_version_1:  # Its dropout masks follow the tiles that it began with.
        config[SECTION] = {key: Settings.model_fields[key].default for key in PINS} | config.get(SECTION, {})

    with raise_on_all_ranks(world):
        fixed = {f"--{key.replace('_', '-')}": getattr(args, key) for key in _FIXED_FLAGS}
        fixed |= {"zero_optimization.stage": zero_stage(config), **fixed_by_config(config)}
        if saved:
            saved.check_same_run(fixed)
        encoder = Encoder.from_flags(args, date.fromisoformat(saved.date) if saved and saved.date else None, is_whole)
        corpus, eval_corpus = (corpora_of_version_1 if began_in_version_1 else corpora)(args, encoder, output_dir)
        fixed["the checksum of --data"] = corpus.summary["checksum"]
        companions = Companions.read(encoder, corpus.summary.get("new_stops", ())) if world.rank == 0 else None
        if saved:
            saved.check_same_run(fixed)
        rows_per_step = filled.settle_batch(replicas, saved.rows_per_step if saved else None)
        steps = args.steps or math.ceil(round((args.epochs or 1) * len(corpus) / rows_per_step, 9))
        if saved and steps < saved.step:
            raise ValueError(f"The run is already at step {saved.step}. Pass --steps {saved.step} or more.")
        filled.settle_steps(steps)
    mine = fixed, steps, args.save_every, args.eval_every, eval_corpus and len(eval_corpus), filled.describe()
    if any(theirs != mine for theirs in gather_objects(mine, world)):
        raise ValueError("The ranks were given different flags or data. Start every node with the same command.")
    if saved and saved.world_size != world.size and zero_stage(config):
        config["checkpoint"] = {**config.get("checkpoint", {}), "load_universal": True}
    per_node = ranks_on_this_node(world)
    if world.rank == 0:
        say(plan_verdict(args, model_config, config, world.size, per_node, corpus))
    say(corpus.describe())
    if eval_corpus:
        say(f"For evaluation: {eval_corpus.describe()}")
    say(
        f"Steps: {steps:,}, of {rows_per_step:,} rows."
        + f" Set in the config: {filled.describe()}." * bool(filled.describe())
    )
    for warning in filled.warnings:
        say(f"Warning: {warning}")

    fresh = RunState(0, rows_per_step, world.size, {}, dtype_name(weight_dtype(config)), corpus.summary.get("date"))
    state = saved or fresh
    torch.manual_seed(args.seed)
    model = load_model(args, model_config, config, getattr(torch, state.dtype), is_whole)
    with raise_on_all_ranks(world):
        has_images = any(each.summary.get("images") for each in (corpus, eval_corpus) if each)
        if is_whole:
            set_up_tower(model, has_images, bool(corpus.summary.get("images")), args.freeze_tower, config)
        fixed[_WEIGHTS] = weights_checksum(args.model)
        state.check_same_run(fixed)
        check_positions(model, max(each.longest for each in (corpus, eval_corpus) if each))
    engine = _start_engine(model, config, parameter_groups(model, began_in_version_1))
    prepared_of(model).state.masks_follow_plan = state.first_version < 4
    if saved:
        _resume(engine, checkpoints, saved, faults, say)
    state = replace(state, world_size=world.size, fixed=fixed)
    return Run(engine, corpus, eval_corpus, steps, checkpoints, state, companions)


def _start_engine(model: Any, config: dict[str, Any], groups: list[Any]) -> Any:
    try:
        return initialize(model=model, config=config, model_parameters=groups, lr_scheduler=torch_schedule(config))[0]
    except Exception as error:
        if raised_inside(error, "deepspeed.ops.op_builder"):
            raise ValueError(
                "DeepSpeed could not compile its own Adam, which needs a C++ compiler and the CUDA toolkit that torch "
                'was built with. Install those, or take torch\'s Adam: add "torch_adam": true to optimizer.params, and '
                f'with offload_optimizer also "zero_force_ds_cpu_optimizer": false. The build said: {error}'
            ) from None
        # DeepSpeed checks its config by assertions, and by calling the optimizer and the schedule with their params.
        raiser = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1].f_globals["__name__"]
        is_refusal = isinstance(error, AssertionError | TypeError | ZeRORuntimeException | DeepSpeedConfigError)
        if not (isinstance(error, ValidationError) or (is_refusal and raiser.startswith("deepspeed."))):
            raise
        raise ValueError(f"DeepSpeed cannot start with this config. Change --deepspeed_config: {error}") from None


def _resume(
    engine: Any, checkpoints: Checkpoints, saved: RunState, faults: list[str], say: Callable[[str], None]
) -> None:
    with settings_kept(engine) as changes:
        checkpoints.load(engine, saved)
    for fault in faults:
        say(f"Warning: {fault} It is set aside, and the run goes on from the checkpoint before.")
    say(f"Resuming after step {saved.step}." + f" The config and flags change {', '.join(changes)}." * bool(changes))
    if _WEIGHTS not in saved.fixed:
        say("The checkpoint does not record its --model. Make sure that it is the one that the run began with.")


def _claim(output_dir: Path, resume: bool, checkpoints: Checkpoints, stack: contextlib.ExitStack) -> None:
    output_dir.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(output_dir / "lock", timeout=0))
    except Timeout:
        raise ValueError(f"Another run is using {output_dir}. Stop it, or choose another --output-dir.") from None
    metrics, has_checkpoint = output_dir / METRICS, checkpoints.exist()
    if (output_dir / "final").exists() and not has_checkpoint:
        raise ValueError(
            f"{output_dir} holds a finished run with no checkpoint to resume. Choose another --output-dir."
        )
    if not resume and (has_checkpoint or (metrics.exists() and metrics.stat().st_size)):
        raise ValueError(f"{output_dir} already holds a run. Pass --resume to go on, or choose another --output-dir.")
