"""Computes the Trainer's label smoothing on tiles, or on whole logits for a caller that wants the logits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from deepspeed_alst.batch.documents import find_documents
from deepspeed_alst.loss.logprobs import Logprobs
from deepspeed_alst.models.queries import TokenQuery


def smooth_next_tokens(smoother: Callable[..., Tensor], output: Any, labels: Tensor, **options: Any) -> Tensor:
    """Calls the Trainer's `smoother` on whole logits, and always has it shift the labels.

    The Trainer shifts labels only for the model classes that it lists, and that list lacks most image-text models.
    """
    options["shift_labels"] = True
    return smoother(output, labels, **options)


@dataclass(frozen=True)
class TiledSmoother:
    """A `TiledSmoother` stands in for the Trainer's `LabelSmoother`, for one batch.

    The model gets `query`, and so returns each token's smoothed loss in place of its logits. Calling the smoother then
    only averages those losses. `reduction` is the config's `loss_reduction`.
    """

    epsilon: float
    batch: Mapping[str, Any]
    reduction: str

    @property
    def query(self) -> TokenQuery:
        # The Trainer withholds the labels from the model when it smooths, so the query carries them.
        return TokenQuery(_SmoothedLoss(self.epsilon), labels=self.batch["labels"])

    def __call__(
        self, output: Any, labels: Tensor, shift_labels: bool = True, num_items_in_batch: Any = None
    ) -> Tensor:
        losses = output.logits[..., 0]  # [batch, seq]
        documents = find_documents(self.batch)
        targets = documents.targets({**self.batch, "labels": labels})
        weights, count = documents.weights(targets, self.reduction)
        if count and num_items_in_batch is not None:
            divisor = num_items_in_batch
        else:
            divisor = max(count, 1)
        return (losses * weights.to(losses.device)).sum() / divisor


@dataclass(frozen=True)
class _SmoothedLoss:
    """Maps logits `[tokens, vocabulary]` to `cross_entropy(..., label_smoothing=epsilon)`, shaped `[tokens, 1]`."""

    epsilon: float

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        # The mean log-probability is the target's, less the amount by which the target's logit exceeds the mean logit.
        logits = logits.float()
        margin = logits.gather(1, targets[:, None]) - logits.mean(1, keepdim=True)
        return self.epsilon * margin - Logprobs()(logits.clone(), targets)
