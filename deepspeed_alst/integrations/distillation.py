"""The losses of TRL's distillation trainers, on tiles. Their own need whole logits or an unsharded decoder."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.loss.divergence import Divergence
from deepspeed_alst.models.queries import TokenQuery
from deepspeed_alst.runtime.logprobs import per_token

_NOT_FOR_THE_MODEL = (
    *("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask"),
    *("teacher_id", "num_items_in_batch", "num_images", "num_tiles"),
)


def gkd_loss(trainer: Any, engine: nn.Module, inputs: Mapping[str, Any], count: Any) -> Tensor:
    """Equals `GKDTrainer.compute_loss`."""
    batch = {key: inputs[key] for key in ("input_ids", "attention_mask", "labels")}
    trainer.teacher_model.eval()
    total = per_token(engine, TokenQuery(Divergence(trainer.beta)), trainer.teacher_model, batch)[..., 0].sum()
    return total / ((batch["labels"][:, 1:] != IGNORE).sum().clamp(min=1) if count is None else count).to(total)


def distillation_loss(trainer: Any, engine: nn.Module, inputs: Mapping[str, Any], count: Any) -> tuple[Tensor, ...]:
    """As in `DistillationTrainer`: the loss, the summed entropy, the tokens, and each teacher's sum and tokens."""
    ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
    mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
    scored = torch.cat([0 * inputs["prompt_mask"], inputs["completion_mask"] * inputs.get("tool_mask", 1)], 1).bool()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~scored, IGNORE)}
    media = {key: value for key, value in inputs.items() if key not in _NOT_FOR_THE_MODEL}
    query, sums, counts = TokenQuery(Divergence(trainer.beta, trainer.temperature)), [], []
    for name, teacher in trainer.teacher_models.items():
        rows = [row for row, its in enumerate(inputs.get("teacher_id", [None] * len(ids))) if its == name]
        # Replicas make the same passes, so a teacher without rows gets one with no label.
        unlabelled = {"input_ids": ids.new_zeros(1, 2), "labels": ids.new_full((1, 2), IGNORE)}
        its_batch = {key: value[rows] for key, value in batch.items()} | media if rows else unlabelled
        teacher.eval()
        sums.append(per_token(engine, query, teacher, its_batch).sum((0, 1)))
        counts.append(scored[rows].sum())
    (divergences, entropies), tokens = torch.stack(sums).unbind(1), torch.stack(counts)
    loss = divergences.sum() / (tokens.sum().clamp(min=1) if count is None else count)
    return loss, entropies.detach().sum(), tokens.sum(), torch.stack([divergences.detach(), tokens])
