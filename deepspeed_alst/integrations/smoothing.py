"""The Trainer's label smoothing: on tiles, unless the caller wants whole logits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from deepspeed_alst.batch.documents import find_documents
from deepspeed_alst.loss.logprobs import Logprobs
from deepspeed_alst.models.queries import TokenQuery


def smooth_next_tokens(smoother: Callable[..., Tensor], output: Any, labels: Tensor, **options: Any) -> Tensor:
    """On whole logits. The Trainer shifts labels only for classes that it lists, and lacks most image-text ones."""
    return smoother(output, labels, **options | {"shift_labels": True})


@dataclass(frozen=True)
class TiledSmoother:
    """Stands in for the `LabelSmoother`, for one batch. The model gets no labels then, so `query` has them."""

    epsilon: float
    batch: Mapping[str, Any]
    reduction: str

    @property
    def query(self) -> TokenQuery:
        return TokenQuery(_Smoothed(self.epsilon), labels=self.batch["labels"])

    def __call__(
        self, output: Any, labels: Tensor, shift_labels: bool = True, num_items_in_batch: Any = None
    ) -> Tensor:
        documents, losses = find_documents(self.batch), output.logits[..., 0]
        weights, count = documents.weights(documents.targets({**self.batch, "labels": labels}), self.reduction)
        divisor = num_items_in_batch if count and num_items_in_batch is not None else max(count, 1)
        return (losses * weights.to(losses.device)).sum() / divisor


@dataclass(frozen=True)
class _Smoothed:
    epsilon: float

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        # The mean log-probability is the target's, less the amount by which the target's logit exceeds the mean logit.
        logits = logits.float()
        margin = logits.gather(1, targets[:, None]) - logits.mean(1, keepdim=True)
        return self.epsilon * margin - Logprobs()(logits.clone(), targets)
