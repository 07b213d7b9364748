"""Holds the private names of transformers' Trainer, and our patches of a Trainer and its arguments."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from deepspeed_alst.upstream.patching import patch_attribute, require

_OVERRIDDEN_METHODS = (
    "_prepare_input",
    "_get_num_items_in_batch",
    "_track_num_input_tokens",
    "get_tp_size",
    "floating_point_ops",
)
_MODULES_THAT_CALL_THE_SMOOTHER = ("transformers.trainer", "trl.trainer.sft_trainer")


class TrainerHooks:
    """This mixin overrides three private methods of the Trainer, and calls a public hook from each."""

    def recount_items(self, count: Any, batches: list[Any], device: torch.device) -> Any:
        """Returns the number by which a step's summed loss is divided, given the Trainer's own `count`."""
        raise NotImplementedError

    def while_counting_tokens(self) -> Any:
        """Returns the context in which the Trainer adds a micro-batch to `num_input_tokens_seen`."""
        raise NotImplementedError

    def move_input(self, data: Any, move: Callable[[Any], Any]) -> Any:
        """Returns `data` on the training device. `move` is the Trainer's own way to put it there."""
        raise NotImplementedError

    def _prepare_input(self, data: Any) -> Any:
        return self.move_input(data, super()._prepare_input)  # type: ignore[misc]

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        count = super()._get_num_items_in_batch(batch_samples, device)  # type: ignore[misc]
        return self.recount_items(count, batch_samples, device)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        with self.while_counting_tokens():
            super()._track_num_input_tokens(inputs)  # type: ignore[misc]


def check_trainer(trainer_class: type) -> None:
    """Raises `UpstreamError` if the Trainer lacks a method that we override, since the override would never run."""
    for name in _OVERRIDDEN_METHODS:
        require(trainer_class, name)


def disable_batch_dispatch(args: Any) -> None:
    """Turns off `dispatch_batches` in the `TrainingArguments` from which the Trainer builds its accelerator."""
    args.accelerator_config.dispatch_batches = False


def rebind_gather_function(trainer: Any) -> None:
    """Makes evaluation use the accelerator's present `gather_for_metrics`. The Trainer keeps the one it first saw."""
    require(trainer, "gather_function")
    trainer.gather_function = functools.partial(
        trainer.accelerator.gather_for_metrics, use_gather_object=trainer.args.eval_use_gather_object
    )


def set_train_batch_size(trainer: Any, rows: int) -> None:
    """Sets `train_batch_size` in the Trainer's DeepSpeed config, and drops the Trainer's complaint about that key."""
    config = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
    config.config["train_batch_size"] = rows
    config.mismatches = [line for line in config.mismatches if not line.startswith("- ds train_batch_size=")]


def calls_label_smoother(compute_loss: Callable[..., Any]) -> bool:
    """Tells whether this `compute_loss` is known to hand the model's output to `trainer.label_smoother`."""
    return compute_loss.__module__ in _MODULES_THAT_CALL_THE_SMOOTHER


def label_smoother_replaced(trainer: Any, smoother: Callable[..., Any]) -> AbstractContextManager[None]:
    return patch_attribute(trainer, "label_smoother", smoother)
