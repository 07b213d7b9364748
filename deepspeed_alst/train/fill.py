"""Completes a DeepSpeed config from the flags, and fills in "auto" as the transformers Trainer does."""

import argparse
import copy
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from deepspeed_alst.config import SECTION, accumulation_steps

_AUTO = "auto"
_DEFAULT_RATE = 2e-5
_DEFAULT_OPTIMIZER = {"type": "AdamW", "params": {"lr": _AUTO, "weight_decay": _AUTO, "torch_adam": True}}
_DEFAULT_PEAK_OF_WARMUP_DECAY = 1e-3  # This is DeepSpeed's default for `warmup_max_lr` in WarmupDecayLR.

# These are keys of the config, with dots between the levels.
_RATE = "optimizer.params.lr"
_PEAK_RATE = "scheduler.params.warmup_max_lr"
_SCHEDULE = "scheduler.type"
_TOTAL_BATCH = "train_batch_size"
_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_ACCUMULATION = "gradient_accumulation_steps"

_NUMERIC_KEY = re.compile(r"[._](lr|betas|eps|decay|momentum|steps|ratio|size|rate|gamma|min|max|clipping)$")
# For these keys "auto" is refused, because DeepSpeed's default would turn the feature off.
_KEYS_WITHOUT_AUTO = ("stage", "type", "device")

_WARMUP_SCHEDULES = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR")
_SCHEDULES_WITH_OWN_RATE = ("OneCycle", "LRRangeTest", "OneCycleLR", "CyclicLR")
_TOTAL_STEPS_KEYS = {
    "WarmupDecayLR": "total_num_steps",
    "WarmupCosineLR": "total_num_steps",
    "CosineAnnealingLR": "T_max",
}


class FilledConfig:
    """A `FilledConfig` holds the completed config in `values`, and the `warnings` that the user should see.

    The constructor settles everything but the batch sizes and the number of steps. Those depend on the checkpoint and
    the data, so the caller goes on with `settle_batch` and `settle_steps`.
    """

    def __init__(self, config: Mapping[str, Any], args: argparse.Namespace, hidden_size: int | None) -> None:
        self.values = copy.deepcopy(dict(config))
        self.warnings: list[str] = []
        self._changes: dict[str, Any] = {}
        if not self.values.get("optimizer"):
            self.values["optimizer"] = copy.deepcopy(_DEFAULT_OPTIMIZER)
        self._check_types()
        self._micro_batch_is_auto = self._get(_MICRO_BATCH) == _AUTO
        self._unwrap_single_rates()
        self._apply_flags(args)
        self._fill_autos(hidden_size)
        self._warn_if_schedule_overrides_rate()

    def settle_batch(self, replicas: int, saved_rows: int | None) -> int:
        """Sets the micro-batch size and the accumulation steps, and returns the number of rows in an optimizer step.

        A resumed run keeps its `saved_rows`, so accumulation makes up for a change in the number of replicas.
        """
        config = self.values
        accumulation = accumulation_steps(config, replicas)
        accumulation_is_given = _ACCUMULATION in config
        total_batch = config.pop(_TOTAL_BATCH, None)
        if total_batch and not accumulation_is_given and self._micro_batch_is_auto:
            config[_MICRO_BATCH] = 1  # Micro-batches of one row take the least memory.
        elif _MICRO_BATCH not in config:
            config[_MICRO_BATCH] = max(total_batch // (accumulation * replicas), 1) if total_batch else 1
        micro_batch = config[_MICRO_BATCH]
        rows_per_pass = micro_batch * replicas

        configured_rows = total_batch or rows_per_pass * accumulation
        rows = saved_rows or configured_rows
        if rows != configured_rows:
            self.warnings.append(
                f"The config's batch sizes give {configured_rows:,} rows a step, but a resumed run keeps its {rows:,}. "
                "To change that, start a new run from its `final`."
            )
        contradicts_accumulation = not saved_rows and accumulation_is_given and rows != rows_per_pass * accumulation
        if contradicts_accumulation or rows % rows_per_pass:
            parts = f"{replicas} replicas with micro-batches of {micro_batch}"
            if contradicts_accumulation:
                parts += f" and {accumulation} accumulation steps"
            raise ValueError(
                f"A step of {rows} rows does not divide into {parts}. Change the batch sizes or sequence_parallel.size."
            )
        config[_ACCUMULATION] = rows // rows_per_pass
        return rows

    def settle_steps(self, steps: int) -> None:
        """Gives the run's number of steps to a schedule that needs a total and has none."""
        key = _TOTAL_STEPS_KEYS.get(self._get(_SCHEDULE))
        if key and self._get(f"scheduler.params.{key}") is None:
            self._set(f"scheduler.params.{key}", steps)

    def describe(self) -> str:
        """Lists the values that have been filled in or taken from a flag. The text is empty if there are none."""
        return ", ".join(f"{key} {json.dumps(value)}" for key, value in self._changes.items())

    def _check_types(self) -> None:
        """Refuses values on which DeepSpeed would fail far from the cause, and on some of them only at a late step."""
        for section in ("optimizer", "scheduler"):
            if self.values.get(section) and not isinstance(self._get(f"{section}.type"), str):
                raise ValueError(f'{section} must be an object with a "type", and maybe "params". Or leave it out.')
        for key in (_TOTAL_BATCH, _MICRO_BATCH, _ACCUMULATION):
            value = self._get(key)
            if value not in (None, _AUTO) and not (isinstance(value, int) and value > 0):
                raise ValueError(f'{key} is {value!r}; use a whole number, 1 or more, or "auto".')
        keys = ["gradient_clipping"]
        for section in ("optimizer.params", "scheduler.params"):
            keys += [f"{section}.{key}" for key in self._get(section) or ()]
        for key in keys:
            value = self._get(key)
            if _NUMERIC_KEY.search(key) and isinstance(value, str) and value != _AUTO:
                raise ValueError(f'{key} is the text {value!r}; use a number without quotes, or "auto".')

    def _unwrap_single_rates(self) -> None:
        """Turns a schedule's list of one rate into a number. A list needs a rate for each group, and we make two."""
        params = self._get("scheduler.params") or {}
        for key, value in params.items():
            if key.endswith(("_lr", "_lrs")) and isinstance(value, list) and len(value) == 1:
                params[key] = value[0]

    def _apply_flags(self, args: argparse.Namespace) -> None:
        if args.warmup_steps and not self.values.get("scheduler"):
            self._set("scheduler", {"type": "WarmupLR", "params": {"warmup_type": "linear"}})
        schedule = self._get(_SCHEDULE)
        if args.learning_rate is not None:
            if schedule in _SCHEDULES_WITH_OWN_RATE:
                raise ValueError(
                    f"The scheduler {schedule} sets the rate itself. Change it there, not with --learning-rate."
                )
            self._set(_RATE, args.learning_rate)
            if schedule in ("WarmupLR", "WarmupDecayLR"):
                self._set(_PEAK_RATE, args.learning_rate)
        if args.weight_decay is not None:
            self._set("optimizer.params.weight_decay", args.weight_decay)
        if args.warmup_steps is not None and schedule:
            if schedule not in _WARMUP_SCHEDULES:
                raise ValueError(f"--warmup-steps needs no scheduler, or one of {', '.join(_WARMUP_SCHEDULES)}.")
            self._set("scheduler.params.warmup_num_steps", max(args.warmup_steps, 1))

    def _fill_autos(self, hidden_size: int | None) -> None:
        """Replaces each "auto" with the Trainer's value, or else removes its key so that DeepSpeed's default holds."""
        if self._get(_SCHEDULE) == "WarmupDecayLR" and self._get(_RATE) == _AUTO and self._get(_PEAK_RATE) is None:
            self._set(_PEAK_RATE, _AUTO)  # Otherwise DeepSpeed's default peak would replace the rate that we choose.
        auto_values = self._auto_values(hidden_size)
        for path in list(_paths_to_autos(self.values)):
            key = ".".join(path)
            if path[-1] in _KEYS_WITHOUT_AUTO:
                raise ValueError(f'{key} is "auto", which nothing here can choose. Give it a value.')
            if key in auto_values:
                self._set(key, auto_values[key])
            else:
                del self._section(path[:-1])[path[-1]]

    def _auto_values(self, hidden_size: int | None) -> dict[str, Any]:
        """Returns the value that "auto" stands for, by key."""
        given_rates = [rate for rate in (self._get(_RATE), self._get(_PEAK_RATE)) if rate not in (None, _AUTO)]
        rate = given_rates[0] if given_rates else _DEFAULT_RATE
        gpu_has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
        uses_bf16 = gpu_has_bf16 and self._get("fp16.enabled") is not True
        values = {
            "bf16.enabled": uses_bf16,
            "bfloat16.enabled": uses_bf16,
            "fp16.enabled": False,
            "gradient_clipping": 1.0,
            _RATE: rate,
            "optimizer.params.weight_decay": 0.0,
            "optimizer.params.betas": [0.9, 0.999],
            "optimizer.params.eps": 1e-8,
            "scheduler.params.warmup_min_lr": 0,
            _PEAK_RATE: rate,
            "scheduler.params.warmup_num_steps": 1,  # DeepSpeed refuses 0.
        }
        if hidden_size:
            values["zero_optimization.reduce_bucket_size"] = hidden_size**2
            values["zero_optimization.stage3_prefetch_bucket_size"] = int(0.9 * hidden_size**2)
            values["zero_optimization.stage3_param_persistence_threshold"] = 10 * hidden_size
        return values

    def _warn_if_schedule_overrides_rate(self) -> None:
        """A warm-up schedule overwrites the optimizer's rate, so a change to that rate alone would do nothing."""
        rate = self._get(_RATE)
        schedule = self._get(_SCHEDULE)
        peak = self._get(_PEAK_RATE)
        if not peak and schedule == "WarmupDecayLR":
            peak = _DEFAULT_PEAK_OF_WARMUP_DECAY
        if rate and peak and peak != rate:
            self.warnings.append(
                f"{schedule} rises to {peak}, whatever {_RATE} says ({rate}). "
                f"Set {_PEAK_RATE}, or pass --learning-rate."
            )

    def _get(self, key: str) -> Any:
        """Returns the value of a dotted key, or None if the config lacks it."""
        value: Any = self.values
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def _set(self, key: str, value: Any) -> None:
        """Sets a dotted key, and notes the change for `describe`."""
        *path, name = key.split(".")
        self._section(path)[name] = value
        self._changes[key] = copy.deepcopy(value)

    def _section(self, path: Sequence[str]) -> dict[str, Any]:
        """Returns the nested dict at `path`, which is created if the config lacks it."""
        section = self.values
        for name in path:
            section = section.setdefault(name, {})
        return section


def _paths_to_autos(values: Mapping[str, Any]) -> Iterator[list[str]]:
    """Yields the keys that lead to each "auto". Our own section is skipped, since "auto" is a real setting there."""
    for key, value in values.items():
        if value == _AUTO:
            yield [key]
        elif isinstance(value, dict) and key != SECTION:
            for path in _paths_to_autos(value):
                yield [key, *path]
