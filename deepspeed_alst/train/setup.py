"""Does everything that comes before a run's first step. A user's mistake is raised on every rank."""

import argparse
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from deepspeed_alst.atomic import writing
from deepspeed_alst.config import weight_dtype
from deepspeed_alst.models.forward.prepared import prepared_of
from deepspeed_alst.models.loading.model import weights_checksum
from deepspeed_alst.parallel.collectives import gather_objects, raise_on_all_ranks, share_first
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.parallel.launch import ranks_on_this_node
from deepspeed_alst.recipe import write_recipe
from deepspeed_alst.train.checkpoints import Checkpoints
from deepspeed_alst.train.companions import Companions
from deepspeed_alst.train.engine import start_engine, try_config
from deepspeed_alst.train.export import ModelWriter
from deepspeed_alst.train.forecast import Forecast, forecast
from deepspeed_alst.train.model import check_positions, describe_trained_weights, load_model, set_up_tower
from deepspeed_alst.train.optimizer import keeping_hyperparameters
from deepspeed_alst.train.output_dir import claim_output_dir
from deepspeed_alst.train.run_state import WEIGHTS_CHECKSUM, RunState, dtype_name
from deepspeed_alst.train.spec import Configs, RunSpec, specify_run
from deepspeed_alst.train.stalls import StallWatch

Say = Callable[[str], None]  # A `Say` prints a line for the user, on rank 0 only.


@dataclass(frozen=True)
class Run:
    """A `Run` is ready for its next step.

    Attributes:
        state: The state from which the run starts or resumes.
        writer: Writes the trained model. Only rank 0 has one, and only if the run trains.
        omits_frozen_weights: Whether checkpoints leave out the frozen weights, which `--model` can give back.
    """

    spec: RunSpec
    engine: Any
    state: RunState
    checkpoints: Checkpoints
    writer: ModelWriter | None
    omits_frozen_weights: bool
    forecast: Forecast


def set_up(args: argparse.Namespace, world: Group, stack: contextlib.ExitStack, say: Say) -> Run:
    """Prepares the run that `args` describe. All ranks must call this function.

    The cheap checks come first, so that most mistakes are found before a large model has loaded. The lock on the output
    folder and the watch for stalled ranks last until `stack` is closed.
    """
    output_dir = Path(args.output_dir)
    checkpoints = Checkpoints(output_dir, world, args.keep_checkpoints)
    with raise_on_all_ranks(world):
        configs = Configs.from_flags(args)
    claim_output_dir(output_dir, args.resume, checkpoints, world, stack)
    stack.enter_context(StallWatch(output_dir / "heartbeats", world))

    saved, checkpoint_faults = checkpoints.latest()
    with raise_on_all_ranks(world):
        spec = specify_run(args, configs, saved, world.size)
    _check_ranks_agree(spec, world)
    run_forecast = _announce(spec, world, say)
    try_config(spec.deepspeed_config)

    state = _starting_state(spec, saved, world.size)
    torch.manual_seed(args.seed)
    model = load_model(args, spec.model_config, spec.deepspeed_config, state)
    with raise_on_all_ranks(world):
        writer = _make_writer(spec, model, state) if world.rank == 0 and spec.steps else None
    with raise_on_all_ranks(world):  # This block stands apart, so that no rank adds adapters if rank 0 has failed.
        model = _choose_trained_weights(spec, model)
        state = replace(state, fixed=spec.fixed | {WEIGHTS_CHECKSUM: weights_checksum(args.model)})
        if saved:
            saved.check_same_run(state.fixed)
        check_positions(model, spec.longest_document)
    omits_frozen_weights = _may_omit_frozen_weights(spec, writer, world)
    if spec.steps:
        say(describe_trained_weights(model))

    engine = start_engine(model, spec.deepspeed_config, spec.compatibility)
    prepared_of(model).state.masks_follow_plan = spec.compatibility.dropout_follows_plan
    prepared_of(model).state.balances_ring = spec.compatibility.balances_load
    if saved:
        _resume(engine, checkpoints, saved, checkpoint_faults, say)
    with raise_on_all_ranks(world), writing(output_dir):
        if world.rank == 0:
            write_recipe(args, configs.given, output_dir)
    return Run(
        spec=spec,
        engine=engine,
        state=state,
        checkpoints=checkpoints,
        writer=writer,
        omits_frozen_weights=omits_frozen_weights,
        forecast=run_forecast,
    )


def _check_ranks_agree(spec: RunSpec, world: Group) -> None:
    """Refuses ranks that would train on different data or run different collectives, which would hang them."""
    summary = {
        "fixed": spec.fixed,
        "steps": spec.steps,
        "save_every": spec.args.save_every,
        "eval_every": spec.args.eval_every,
        "eval_needles": spec.args.eval_needles,
        "rows": [len(rows) for rows in spec.data.all_corpora],
        "config_changes": spec.configs.filled.describe(),
    }
    if any(other != summary for other in gather_objects(summary, world)):
        raise ValueError("The ranks were given different flags or data. Start every node with the same command.")


def _announce(spec: RunSpec, world: Group, say: Say) -> Forecast:
    """Tells the user whether the run fits and what it will do. Rank 0 makes the forecast, and only for training."""
    ranks_on_node = ranks_on_this_node(world)
    run_forecast = Forecast("")
    if world.rank == 0 and spec.data.training is not None:
        run_forecast = forecast(spec, spec.data.training, world.size, ranks_on_node)
        say(run_forecast.text)
    for line in spec.describe():
        say(line)
    return share_first(run_forecast, world)


def _starting_state(spec: RunSpec, saved: RunState | None, world_size: int) -> RunState:
    """Returns the `saved` state or that of a new run, with what an export needs to know of the present flags."""
    state = saved or RunState(
        step=0,
        rows_per_step=spec.rows_per_step,
        world_size=world_size,
        fixed=spec.fixed,
        dtype=dtype_name(weight_dtype(spec.deepspeed_config)),
        date=spec.data.all_corpora[0].summary.get("date"),
        keeps_chats_together=spec.data.encoder.keeps_chats_together,
    )
    model_path = Path(spec.args.model)
    return replace(
        state,
        world_size=world_size,
        model=str(model_path.resolve()) if model_path.exists() else spec.args.model,
        chat_template=spec.data.encoder.tokenizer.chat_template if spec.args.chat_template else None,
        new_stops=spec.data.stop_tokens(),
    )


def _make_writer(spec: RunSpec, model: Any, state: RunState) -> ModelWriter:
    source = spec.args.model
    return ModelWriter(source, model, Companions(source, spec.configs.source_model, spec.model_config, state))


def _choose_trained_weights(spec: RunSpec, model: Any) -> Any:
    """Adds the LoRA adapters, and freezes the parts of the vision tower that the run does not train."""
    if spec.lora:
        model = spec.lora.applied_to(model).train()
    if spec.compatibility.loads_vision_tower:
        set_up_tower(
            model,
            modalities=spec.data.modalities,
            trains_on_media=spec.data.trains_on_media,
            freeze_tower=spec.args.freeze_tower,
            config=spec.deepspeed_config,
        )
    return model


def _may_omit_frozen_weights(spec: RunSpec, writer: ModelWriter | None, world: Group) -> bool:
    """Tells every rank whether a checkpoint needs only the LoRA adapters.

    A weight that `--model` lacks is initialized at random, so only a checkpoint can give it back.
    """
    if not spec.lora:
        return False
    source_lacks_weights = share_first(writer is not None and writer.source_lacks_weights, world)
    return not source_lacks_weights


def _resume(engine: Any, checkpoints: Checkpoints, saved: RunState, checkpoint_faults: list[str], say: Say) -> None:
    with keeping_hyperparameters(engine) as changes:
        checkpoints.load(engine, saved)
    for fault in checkpoint_faults:
        say(f"Warning: {fault} It is set aside, and the run goes on from the checkpoint before.")
    line = f"Resuming after step {saved.step}."
    if changes:
        line += f" The config and flags change {', '.join(changes)}."
    say(line)
    if WEIGHTS_CHECKSUM not in saved.fixed:
        say("The checkpoint does not record its --model. Make sure that it is the one that the run began with.")
