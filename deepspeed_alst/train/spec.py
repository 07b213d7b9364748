"""Works out what a run will do from its flags, its configs, its data and its checkpoint, without loading a weight.

Nothing here runs a collective, so each rank works out the same `RunSpec` on its own.
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from deepspeed_alst.config import PINS, SECTION, Settings, load_config, read_settings, zero_stage
from deepspeed_alst.corpus.bundles import will_share_prefixes
from deepspeed_alst.corpus.mixture import Mixture
from deepspeed_alst.models.loading.lora import Lora
from deepspeed_alst.models.loading.model import load_model_config, positions_of
from deepspeed_alst.models.loading.overrides import with_overrides
from deepspeed_alst.train.compatibility import Compatibility
from deepspeed_alst.train.data import RunData
from deepspeed_alst.train.fill import FilledConfig
from deepspeed_alst.train.model import trained_config
from deepspeed_alst.train.run_state import VERSION, RunState, fixed_by_config, fixed_by_flags


@dataclass(frozen=True)
class Configs:
    """A `Configs` holds the configs that the flags name.

    Attributes:
        given: The DeepSpeed config as the user wrote it.
        filled: The DeepSpeed config as the run uses it.
        source_model: The config of `--model`, before the flags change it.
        group_size: The number of ranks that share one sequence.
    """

    given: dict[str, Any]
    filled: FilledConfig
    source_model: PreTrainedConfig
    group_size: int

    @classmethod
    def from_flags(cls, args: argparse.Namespace) -> "Configs":
        given = load_config(args.deepspeed_config)
        source_model = load_model_config(args.model, args.trust_remote_code)
        filled = FilledConfig(given, args, getattr(source_model.get_text_config(), "hidden_size", None))
        return cls(given, filled, source_model, group_size=read_settings(filled.values).size)


@dataclass(frozen=True)
class RunSpec:
    """A `RunSpec` says what a run trains, on which data, and for how long.

    Attributes:
        model_config: The config of the model that is trained, with the changes that the flags make.
        steps: The last step of the run, which is 0 if it only evaluates.
        fixed: The values that a resumed run may not change, except for the checksum of the weights.
    """

    args: argparse.Namespace
    configs: Configs
    compatibility: Compatibility
    model_config: PreTrainedConfig
    lora: Lora | None
    data: RunData
    rows_per_step: int
    steps: int
    fixed: dict[str, Any]

    @property
    def deepspeed_config(self) -> dict[str, Any]:
        return self.configs.filled.values

    @property
    def longest_document(self) -> int:
        """Returns the most tokens that the model will see in one document."""
        if self.args.eval_needles:
            return self.args.max_length
        return max(rows.longest for rows in self.data.all_corpora)

    def old_context(self) -> int | None:
        """Returns the number of positions that `--extend-context` starts from, or None without that flag."""
        if not self.args.extend_context:
            return None
        return positions_of(with_overrides(self.configs.source_model, self.args.config_overrides))

    def describe(self) -> Iterator[str]:
        """Yields the lines that tell the user what the run will do, and its warnings."""
        yield from self._describe_data()
        yield from self._describe_steps()
        yield from self._describe_context()

    def _describe_data(self) -> Iterator[str]:
        training = self.data.training
        if training is not None:
            yield training.describe()
        if isinstance(training, Mixture):
            yield training.describe_shares(epochs=self.steps * self.rows_per_step / len(training))
        if self.data.evaluation is not None:
            for name, rows in self.data.evaluation.sources.items():
                yield f"For evaluation: {name}: {rows.describe()}"

    def _describe_steps(self) -> Iterator[str]:
        line = f"Steps: {self.steps:,}, of {self.rows_per_step:,} rows."
        changes = self.configs.filled.describe()
        if changes:
            line += f" Set in the config: {changes}."
        yield line
        for warning in self.configs.filled.warnings:
            yield f"Warning: {warning}"

    def _describe_context(self) -> Iterator[str]:
        positions = positions_of(self.model_config)
        old_positions = self.old_context()
        training = self.data.training
        if old_positions:
            yield f"Context: {old_positions:,} → {positions:,} positions."
            if training is not None and training.longest <= old_positions:
                yield (
                    f"Warning: the longest document has {training.longest:,} tokens, so none reaches the new positions."
                )
        elif positions and self.longest_document > positions:
            yield (
                f"Warning: a document has {self.longest_document:,} tokens, and the model only {positions:,} "
                f"positions. Add --extend-context to scale them, or pass --max-length {positions}."
            )


def specify_run(args: argparse.Namespace, configs: Configs, saved: RunState | None, world_size: int) -> RunSpec:
    """Reads the data and completes `configs.filled`. `saved` is the state that the run resumes from, if any."""
    compatibility = saved.compatibility if saved else Compatibility(VERSION)
    filled = configs.filled
    fixed = fixed_by_flags(args) | fixed_by_config(filled.values)
    if saved:
        saved.check_same_run(fixed)  # A changed flag is refused before the data is read, which may take long.
        _adapt_config_to_checkpoint(filled.values, saved, world_size)
    model_config = trained_config(configs.source_model, args, compatibility)
    lora = Lora.from_flags(args, compatibility.peft_chooses_adapters)

    if saved:
        keeps_chats_together = saved.keeps_chats_together
    else:
        keeps_chats_together = will_share_prefixes(read_settings(filled.values), model_config)
    data = RunData.from_flags(args, saved.date if saved else None, compatibility, keeps_chats_together)
    fixed |= data.fixed_values()
    if saved:
        saved.check_same_run(fixed)

    replicas = max(world_size // configs.group_size, 1)
    rows_per_step = filled.settle_batch(replicas, saved.rows_per_step if saved else None)
    steps = _count_steps(args, data, rows_per_step)
    if saved and steps < saved.step:
        raise ValueError(
            f"The run is already at step {saved.step}. Pass --steps {saved.step} or more. To evaluate it, give its "
            "`final` or an exported checkpoint as --model, with another --output-dir."
        )
    filled.settle_steps(max(steps, 1))
    return RunSpec(
        args=args,
        configs=configs,
        compatibility=compatibility,
        model_config=model_config,
        lora=lora,
        data=data,
        rows_per_step=rows_per_step,
        steps=steps,
        fixed=fixed,
    )


def _adapt_config_to_checkpoint(config: dict[str, Any], saved: RunState, world_size: int) -> None:
    if saved.compatibility.pins_tiles:
        defaults = {key: Settings.model_fields[key].default for key in PINS}
        config[SECTION] = defaults | config.get(SECTION, {})
    if saved.world_size != world_size and zero_stage(config) > 0:
        # ZeRO's partitions follow the world size, so another number of ranks needs DeepSpeed's universal format.
        config["checkpoint"] = {**config.get("checkpoint", {}), "load_universal": True}


def _count_steps(args: argparse.Namespace, data: RunData, rows_per_step: int) -> int:
    if args.steps is not None:
        return args.steps
    assert data.training is not None  # Only --steps 0 goes without training data.
    steps = (args.epochs or 1) * len(data.training) / rows_per_step
    return math.ceil(round(steps, 9))  # Rounding keeps a float such as 3.0000000001 from adding a step.
