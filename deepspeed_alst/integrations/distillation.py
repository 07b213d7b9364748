"""Computes the losses of TRL's distillation trainers on tiles. TRL's own need whole logits or an unsharded decoder."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.loss.divergence import Divergence
from deepspeed_alst.models.queries import TokenQuery
from deepspeed_alst.runtime.logprobs import query_tokens

# Every other key of a `DistillationTrainer`'s batch describes its images, and is passed to the model.
_TRAINER_KEYS = (
    "prompt_ids",
    "prompt_mask",
    "completion_ids",
    "completion_mask",
    "tool_mask",
    "teacher_id",
    "num_items_in_batch",
    "num_images",
    "num_tiles",
)


def gkd_loss(trainer: Any, engine: nn.Module, inputs: Mapping[str, Any], num_items_in_batch: Any) -> Tensor:
    """Returns the loss that `GKDTrainer.compute_loss` would return."""
    batch = {key: inputs[key] for key in ("input_ids", "attention_mask", "labels")}
    trainer.teacher_model.eval()
    query = TokenQuery(Divergence(trainer.beta))
    total = query_tokens(engine, query, batch, trainer.teacher_model)[..., 0].sum()
    if num_items_in_batch is None:
        num_items_in_batch = (batch["labels"][:, 1:] != IGNORE).sum().clamp(min=1)
    return total / num_items_in_batch.to(total)


def distillation_loss(
    trainer: Any, engine: nn.Module, inputs: Mapping[str, Any], num_items_in_batch: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the four values that a `DistillationTrainer` expects from its loss.

    They are the loss, the student's summed entropy, the number of scored tokens, and a `[2, teachers]` tensor with each
    teacher's summed divergence and number of scored tokens.
    """
    ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
    mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
    written_by_model = inputs["completion_mask"] * inputs.get("tool_mask", 1)
    is_scored = torch.cat([torch.zeros_like(inputs["prompt_mask"]), written_by_model], 1).bool()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~is_scored, IGNORE)}
    media = {key: value for key, value in inputs.items() if key not in _TRAINER_KEYS}
    teacher_ids = inputs.get("teacher_id", [None] * len(ids))

    query = TokenQuery(Divergence(trainer.beta, trainer.temperature))
    sums, counts = [], []
    for name, teacher in trainer.teacher_models.items():
        rows = [row for row, teacher_id in enumerate(teacher_ids) if teacher_id == name]
        if rows:
            teacher_batch = {key: value[rows] for key, value in batch.items()} | media
        else:
            # All replicas must make the same passes, so a teacher without rows gets a row without labels.
            teacher_batch = {"input_ids": ids.new_zeros(1, 2), "labels": ids.new_full((1, 2), IGNORE)}
        teacher.eval()
        sums.append(query_tokens(engine, query, teacher_batch, teacher).sum((0, 1)))
        counts.append(is_scored[rows].sum())

    divergences, entropies = torch.stack(sums).unbind(1)
    tokens = torch.stack(counts)
    if num_items_in_batch is None:
        num_items_in_batch = tokens.sum().clamp(min=1)
    loss = divergences.sum() / num_items_in_batch
    return loss, entropies.detach().sum(), tokens.sum(), torch.stack([divergences.detach(), tokens])
