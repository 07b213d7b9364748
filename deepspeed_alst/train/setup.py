"""Everything a run settles before its first step. A user's mistake is raised on every rank."""

import argparse
import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from transformers import PreTrainedConfig

from deepspeed_alst.atomic import writing
from deepspeed_alst.config import PINS, SECTION, Settings, load_config, read_settings, weight_dtype, zero_stage
from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.images import MODALITIES
from deepspeed_alst.corpus.mixture import Mixture, corpora
from deepspeed_alst.corpus.packing import Rows
from deepspeed_alst.corpus.version_1 import corpora_of_version_1
from deepspeed_alst.models.forward.prepared import prepared_of
from deepspeed_alst.models.loading.lora import Lora
from deepspeed_alst.models.loading.model import load_model_config, positions_of, weights_checksum
from deepspeed_alst.parallel.collectives import gather_objects, raise_on_all_ranks, share_first
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.parallel.launch import ranks_on_this_node
from deepspeed_alst.recipe import write_recipe
from deepspeed_alst.train.checkpoints import Checkpoints
from deepspeed_alst.train.companions import Companions
from deepspeed_alst.train.engine import start_engine, try_config
from deepspeed_alst.train.evaluation import Evaluation
from deepspeed_alst.train.export import ModelWriter
from deepspeed_alst.train.fill import FilledConfig
from deepspeed_alst.train.model import check_positions, count_weights, load_model, set_up_tower, trained_config
from deepspeed_alst.train.needles import make_needles
from deepspeed_alst.train.optimizer import settings_kept
from deepspeed_alst.train.report import METRICS
from deepspeed_alst.train.run_state import VERSION, WEIGHTS, RunState, dtype_name, fixed_by_config
from deepspeed_alst.train.stalls import StallWatch
from deepspeed_alst.train.verdict import Forecast, forecast

_FIXED_FLAGS = (
    *("max_length", "seed", "lora_rank", "lora_alpha", "lora_targets", "freeze_tower"),
    *("config_overrides", "extend_context", "weights", "processor_kwargs"),
)
Say = Callable[[str], None]


@dataclass(frozen=True)
class Run:
    engine: Any
    corpus: Rows | None  # unless the run only evaluates
    evaluation: Evaluation | None
    steps: int
    checkpoints: Checkpoints
    state: RunState
    old_context: int | None  # if the run extends it
    writer: ModelWriter | None  # on rank 0
    forecast: Forecast


def set_up(args: argparse.Namespace, world: Group, stack: contextlib.ExitStack, say: Say) -> Run:
    output_dir = Path(args.output_dir)
    checkpoints = Checkpoints(output_dir, world, args.keep_checkpoints)
    with raise_on_all_ranks(world):
        given, source_config = load_config(args.deepspeed_config), load_model_config(args.model, args.trust_remote_code)
        filled = FilledConfig(given, args, getattr(source_config.get_text_config(), "hidden_size", None))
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
    version = saved.first_version if saved else VERSION
    if version == 1:  # Its dropout masks follow the tiles that it began with.
        config[SECTION] = {key: Settings.model_fields[key].default for key in PINS} | config.get(SECTION, {})

    with raise_on_all_ranks(world):
        fixed = {f"--{key.replace('_', '-')}": getattr(args, key) for key in _FIXED_FLAGS}
        fixed |= {"zero_optimization.stage": zero_stage(config), **fixed_by_config(config)}
        if saved:
            saved.check_same_run(fixed)
        model_config, lora = trained_config(args, version), Lora.from_flags(args, as_peft_chooses=version < 5)
        encoder = Encoder.from_flags(args, date.fromisoformat(saved.date) if saved and saved.date else None, version)
        corpus, evaluation = _read_data(args, encoder, version)
        everything = [*([corpus] if corpus else []), *(evaluation.sources.values() if evaluation else ())]
        fixed |= _fixed_by_data(corpus, encoder)
        if saved:
            saved.check_same_run(fixed)
        rows_per_step = filled.settle_batch(replicas, saved.rows_per_step if saved else None)
        steps = args.steps or 0
        if corpus and args.steps is None:
            steps = math.ceil(round((args.epochs or 1) * len(corpus) / rows_per_step, 9))
        if saved and steps < saved.step:
            raise ValueError(
                f"The run is already at step {saved.step}. Pass --steps {saved.step} or more. To evaluate it, give its "
                "`final` or an exported checkpoint as --model, with another --output-dir."
            )
        filled.settle_steps(max(steps, 1))
    mine = fixed, steps, args.save_every, args.eval_every, args.eval_needles, [*map(len, everything)], filled.describe()
    if any(theirs != mine for theirs in gather_objects(mine, world)):
        raise ValueError("The ranks were given different flags or data. Start every node with the same command.")
    if saved and saved.world_size != world.size and zero_stage(config):
        config["checkpoint"] = {**config.get("checkpoint", {}), "load_universal": True}

    per_node, predicted = ranks_on_this_node(world), Forecast("")
    if world.rank == 0 and corpus:
        predicted = forecast(args, model_config, config, world.size, per_node, corpus)
        say(predicted.text)
    _describe_run(corpus, evaluation, steps, rows_per_step, filled, say)
    longest = max(each.longest for each in everything)
    if args.eval_needles:
        longest = args.max_length
    old_context = _describe_context(args, model_config, longest, corpus, say)
    try_config(config)

    fresh = RunState(
        0, rows_per_step, world.size, {}, dtype_name(weight_dtype(config)), everything[0].summary.get("date")
    )
    state = replace(saved or fresh, **_for_export(args, encoder, corpus))
    torch.manual_seed(args.seed)
    model = load_model(args, model_config, config, getattr(torch, state.dtype), version)
    with raise_on_all_ranks(world):
        writer = None
        if world.rank == 0 and steps:
            writer = ModelWriter(args.model, model, Companions(args.model, source_config, model_config, state))
    with raise_on_all_ranks(world):  # Apart, so that no rank adds adapters while the first has failed.
        if lora:
            model = lora.applied_to(model).train()
        if version >= 3:
            reads = [kind for kind in MODALITIES if any(each.summary.get(f"{kind}s") for each in everything)]
            set_up_tower(model, reads, _has_media(corpus), args.freeze_tower, config)
        fixed[WEIGHTS] = weights_checksum(args.model)
        state.check_same_run(fixed)
        check_positions(model, longest)
    if lora:  # A weight that --model lacks is random, so only a checkpoint can give it back.
        checkpoints.leaves_out_frozen_weights = not share_first(writer and writer.source_lacks_weights, world)
    if steps:
        say(count_weights(model))
    engine = start_engine(model, config, version)
    prepared_of(model).state.masks_follow_plan = version < 4
    if saved:
        _resume(engine, checkpoints, saved, faults, say)
    with raise_on_all_ranks(world), writing(output_dir):
        if world.rank == 0:
            write_recipe(args, given, output_dir)
    state = replace(state, world_size=world.size, fixed=fixed)
    return Run(engine, corpus, evaluation, steps, checkpoints, state, old_context, writer, predicted)


def _read_data(args: argparse.Namespace, encoder: Encoder, version: int) -> tuple[Rows | None, Evaluation | None]:
    if args.steps == 0:
        args = argparse.Namespace(**vars(args) | {"sources": []})
    corpus, sources = (corpora_of_version_1 if version == 1 else corpora)(args, encoder, Path(args.output_dir))
    needles = make_needles(sources.values(), encoder.tokens, args.max_length) if args.eval_needles else []
    return corpus, Evaluation(sources, needles) if sources else None


def _has_media(corpus: Rows | None) -> bool:
    return corpus is not None and any(corpus.summary.get(f"{modality}s") for modality in MODALITIES)


def _fixed_by_data(corpus: Rows | None, encoder: Encoder) -> dict[str, Any]:
    fixed = {"the checksum of --data": corpus.summary["checksum"]} if corpus else {}
    if _has_media(corpus):
        fixed["the checksum of the processor of --model"] = encoder.processor_checksum()
    return fixed


def _for_export(args: argparse.Namespace, encoder: Encoder, corpus: Rows | None) -> Mapping[str, Any]:
    """Returns the fields of the run state that say what a saved model needs beside its weights."""
    stops = list(corpus.summary.get("new_stops", ())) if corpus else []
    return {
        "model": str(Path(args.model).resolve()) if Path(args.model).exists() else args.model,
        "chat_template": encoder.tokenizer.chat_template if args.chat_template else None,
        "new_stops": [*sorted(encoder.tokens.stops), *stops] if stops else [],
    }


def _describe_run(
    corpus: Rows | None, evaluation: Evaluation | None, steps: int, rows_per_step: int, filled: FilledConfig, say: Say
) -> None:
    if corpus:
        say(corpus.describe())
    if isinstance(corpus, Mixture):
        say(corpus.describe_shares(epochs=steps * rows_per_step / len(corpus)))
    if evaluation:
        for name, rows in evaluation.sources.items():
            say(f"For evaluation: {name}: {rows.describe()}")
    changes = f" Set in the config: {filled.describe()}." if filled.describe() else ""
    say(f"Steps: {steps:,}, of {rows_per_step:,} rows.{changes}")
    for warning in filled.warnings:
        say(f"Warning: {warning}")


def _describe_context(
    args: argparse.Namespace, config: PreTrainedConfig, longest: int, corpus: Rows | None, say: Say
) -> int | None:
    """Returns the context that `--extend-context` starts from."""
    positions = positions_of(config)
    if args.extend_context:
        old = positions_of(load_model_config(args.model, args.trust_remote_code, args.config_overrides))
        say(f"Context: {old:,} → {positions:,} positions.")
        if old and corpus and corpus.longest <= old:
            say(f"Warning: the longest document has {corpus.longest:,} tokens, so none reaches the new positions.")
        return old
    if positions and longest > positions:
        say(
            f"Warning: a document has {longest:,} tokens, and the model only {positions:,} positions. Add "
            f"--extend-context to scale them, or pass --max-length {positions}."
        )
    return None


def _resume(
    engine: Any, checkpoints: Checkpoints, saved: RunState, faults: list[str], say: Callable[[str], None]
) -> None:
    with settings_kept(engine) as changes:
        checkpoints.load(engine, saved)
    for fault in faults:
        say(f"Warning: {fault} It is set aside, and the run goes on from the checkpoint before.")
    say(f"Resuming after step {saved.step}." + f" The config and flags change {', '.join(changes)}." * bool(changes))
    if WEIGHTS not in saved.fixed:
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
    has_steps = metrics.exists() and '"learning_rate"' in metrics.read_text()  # An evaluation alone is made again.
    if not resume and (has_checkpoint or has_steps):
        raise ValueError(f"{output_dir} already holds a run. Pass --resume to go on, or choose another --output-dir.")
