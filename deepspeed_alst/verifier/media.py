"""The cases by which images and videos are verified."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.verifier.samples import Batch, Samples, packed, padded

# What some processors add to every batch of a modality. The samples would pass without it, and a real batch would not.
UNSHARDED = {
    "image": ("pixel_values_local", "moe_mm_token_type_ids"),
    "video": ("video_compression_mask", "moe_mm_token_type_ids"),
}


def media_cases(plain: Any, modality: str) -> list[tuple[dict[str, Any], list[Batch]]]:
    """Batches, each with its documents. In the second, the later shards have no image."""
    samples = Samples(plain)
    other = "image" if samples.mix(modality, "image") else modality
    first = [
        samples.document(3, modality, 2, other, modality, 4),
        samples.document(5),
        samples.document(modality, 3),
    ]
    second = [samples.document(2, modality, 3), samples.document(61)]
    options = {"output_router_logits": False} if hasattr(plain.config.get_text_config(), "output_router_logits") else {}
    return [({**packed(first), **options}, first), ({**padded(second, "left"), **options}, second)]


def loss_apart(plain: Any, documents: list[Batch]) -> Tensor:
    """The mean over all labels, with each document run alone."""
    losses = []
    for document in documents:
        labels = document["labels"][0, 1:]
        logits = plain(**{key: value for key, value in document.items() if key != "labels"}, use_cache=False).logits
        losses.append(F.cross_entropy(logits[0, :-1].float(), labels, reduction="none")[labels != IGNORE])
    return torch.cat(losses).mean()
