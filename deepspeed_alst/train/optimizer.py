"""Builds the optimizer's parameter groups and torch's schedules, and keeps their settings across a resume."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import lr_scheduler

from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.upstream.deepspeed_checkpoints import gradient_clipping, set_gradient_clipping

_HYPERPARAMETERS = ("lr", "initial_lr", "weight_decay", "betas", "eps", "momentum")


def parameter_groups(model: nn.Module, decay_all: bool) -> list[Any]:
    """Returns a group of the trainable matrices, and one without weight decay of the norms, biases and other vectors.

    With `decay_all`, it returns the trainable parameters themselves, which the optimizer takes as one group.
    """
    trainable = [param for param in model.parameters() if param.requires_grad]
    if decay_all:
        return trainable
    undecayed_ids = set()
    for module in model.modules():
        is_norm = "norm" in type(module).__name__.lower()
        for name, param in module.named_parameters(recurse=False):
            if is_norm or "bias" in name or len(whole_shape(param)) < 2:
                undecayed_ids.add(id(param))
    groups: list[dict[str, Any]] = [
        {"params": [param for param in trainable if id(param) not in undecayed_ids]},
        {"params": [param for param in trainable if id(param) in undecayed_ids], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def torch_schedule(config: Mapping[str, Any]) -> Callable[[Any], Any] | None:
    """Returns a function that builds the config's schedule for an optimizer, if the schedule is one of torch's.

    Left to itself, DeepSpeed would build such a schedule on ZeRO's wrapper of the optimizer, which torch refuses.
    """
    section = config.get("scheduler") or {}
    schedule_class = getattr(lr_scheduler, section.get("type", ""), None)
    if schedule_class is None:
        return None
    return functools.partial(schedule_class, **section.get("params", {}))


@contextmanager
def keeping_hyperparameters(engine: Any) -> Iterator[list[str]]:
    """Keeps the config's rate, decay and clipping, which a checkpoint that is loaded in the block would overwrite.

    After the block, the schedule is where an unbroken run of this config would have it, and the yielded list describes
    each value that differs from the checkpoint's.
    """
    configured = _hyperparameters(engine)
    configured_clipping = gradient_clipping(engine)
    changes: list[str] = []
    yield changes

    saved = _hyperparameters(engine)[0]
    saved_clipping = gradient_clipping(engine)
    if saved_clipping != configured_clipping:
        set_gradient_clipping(engine, configured_clipping)
        changes.append(f"gradient_clipping {saved_clipping} to {configured_clipping}")
    for group, values in zip(engine.basic_optimizer.param_groups, configured, strict=True):
        group.update(values)
    if engine.lr_scheduler:
        with warnings.catch_warnings(action="ignore"):  # torch warns of a schedule that steps before its optimizer.
            for _ in range(engine.global_steps - engine.skipped_steps):
                engine.lr_scheduler.step()
    for key, value in _hyperparameters(engine)[0].items():
        if key in saved and saved[key] != value:
            changes.append(f"{key} {saved[key]} to {value}")


def _hyperparameters(engine: Any) -> list[dict[str, Any]]:
    """Returns a copy of the hyperparameters of each of the optimizer's groups."""
    groups = engine.basic_optimizer.param_groups
    return [{key: copy.deepcopy(group[key]) for key in _HYPERPARAMETERS if key in group} for group in groups]
