"""The private names of transformers' Trainer."""

from collections.abc import Callable
from typing import Any

import torch

from deepspeed_alst.upstream.patching import require


class TrainerHooks:
    """A mixin that gives a Trainer's private methods public hooks."""

    def recount_items(self, count: Any, batches: list[Any], device: torch.device) -> Any:
        raise NotImplementedError

    def while_counting_tokens(self) -> Any:
        raise NotImplementedError

    def move_input(self, data: Any, move: Callable[[Any], Any]) -> Any:
        raise NotImplementedError

    def _prepare_input(self, data: Any) -> Any:
        return self.move_input(data, super()._prepare_input)  # type: ignore[misc]

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        count = super()._get_num_items_in_batch(batch_samples, device)  # type: ignore[misc]
        return self.recount_items(count, batch_samples, device)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        with self.while_counting_tokens():
            super()._track_num_input_tokens(inputs)  # type: ignore[misc]


def check_trainer(trainer: type) -> None:
    """An override of a method that the Trainer no longer has would never run."""
    private = "_prepare_input", "_get_num_items_in_batch", "_track_num_input_tokens"
    for name in (*private, "get_tp_size", "floating_point_ops"):
        require(trainer, name)
