"""Puts the answers to one prompt into the same micro-batch of GRPO or RLOO, where the prompt is computed once.

The trainers shuffle a rollout and sort it by length. Rows are moved only within the same optimizer steps, and only if
the loss is a sum over rows, so every update stays the same.
"""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.batch.forest import SHORTEST_SHARED
from deepspeed_alst.upstream import trl

logger = logging.getLogger("deepspeed_alst")


def keep_groups_together(trainer: Any) -> None:
    """Patches a GRPO or RLOO trainer to order its rollouts by prompt, if that changes no update."""
    if _has_dropout(trainer.model):  # Nothing would be shared, and the rows would get other masks.
        return
    # Otherwise an epoch can end in a short step, after which TRL's count of micro-batches misses the steps' edges.
    fewer, more = sorted([trainer.args.steps_per_generation, trainer.args.gradient_accumulation_steps])
    if more % fewer == 0 and trl.loss_is_a_sum_over_rows(trainer):
        trl.reorder_rollouts(trainer, by_prompt)
    elif trainer.args.process_index == 0 and trainer.args.steps_per_generation > 1:
        logger.info(
            "The answers to a prompt stay shuffled, as sorting them could change the update with these settings. "
            "docs/sharing.md says how to have each prompt computed once."
        )


def by_prompt(batch: dict[str, Any], order: Tensor, steps: Tensor) -> Tensor:
    """Returns `order` with the rows of each value of `steps` sorted by their prompt, and otherwise as they were."""
    if batch["prompt_mask"].sum(1).max() < SHORTEST_SHARED:
        return order
    numbers: dict[tuple[bytes, ...], int] = {}
    prompts = []
    for row in order.tolist():
        # Prompts with the same text may differ in their images.
        pixels = batch["pixel_values"][row].flatten()[::997].float() if "pixel_values" in batch else torch.empty(0)
        key = tuple(part.cpu().numpy().tobytes() for part in (batch["prompt_ids"][row], pixels))
        prompts.append(numbers.setdefault(key, len(numbers)))
    return order[(steps * len(order) + torch.tensor(prompts)).argsort(stable=True)]


def _has_dropout(model: nn.Module) -> bool:
    for module in model.modules():
        rate = module.p if isinstance(module, nn.Dropout) else getattr(module, "attention_dropout", 0)
        if isinstance(rate, float) and rate > 0:
            return True
    return False
