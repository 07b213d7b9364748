"""Makes the batches on which a model is verified, each with the loss and gradients of plain transformers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from deepspeed_alst.batch.documents import IGNORE
from deepspeed_alst.verifier.samples import ModelArguments, Samples, collate_packed, collate_padded, with_other_ending
from deepspeed_alst.verifier.shrink import VOCABULARY


class Case(NamedTuple):
    """A `Case` holds a batch, and the loss and gradients that a prepared model must give on it."""

    batch: dict[str, Any]
    loss: float
    gradients: dict[str, Tensor]


def packed_text_case(plain: PreTrainedModel) -> Case:
    """Returns a case of a row with three documents and a left-padded row. The reference runs each document alone.

    Three of the documents have a common beginning, which a prepared model computes once.
    """
    document_lengths = [21, 5, 19, 40]
    ids = _random_rows(length=45)
    ids[0, 26:43] = ids[1, 5:22] = ids[0, :17]
    mask = torch.ones_like(ids)
    mask[1, :5] = 0
    real_positions = torch.cat([torch.arange(length) for length in document_lengths])
    batch = {
        "input_ids": ids,
        "attention_mask": mask,
        "position_ids": torch.zeros_like(ids).masked_scatter(mask.bool(), real_positions),
        "labels": ids.masked_fill(mask == 0, IGNORE),
    }
    documents = [{"input_ids": row[None], "labels": row[None]} for row in ids[mask.bool()].split(document_lengths)]
    return _case_against_documents(plain, batch, documents)


def padded_text_case(plain: PreTrainedModel) -> Case:
    """Returns a case of padded rows without positions. The reference is the model's loss, routers included."""
    ids = _random_rows(length=23)
    mask = torch.ones_like(ids)
    mask[0, 14:] = 0
    if not _ignores_padding(plain, ids, mask):  # Kolibri's indexer assumes that any padding is on the left.
        mask = mask.flip(1)
    follows_a_token = mask.bool() & F.pad(mask, (1, -1)).bool()
    batch: dict[str, Any] = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(follows_a_token, IGNORE)}
    if any("experts" in name or "moe" in name for name, _ in plain.named_parameters()):
        batch["output_router_logits"] = True
    loss = plain(**batch, use_cache=False).loss
    return Case(batch=batch, loss=loss.item(), gradients=gradients_of(plain, loss))


def media_cases(plain: PreTrainedModel, modality: str) -> list[Case]:
    """Returns a packed and a padded case with images or videos. In the padded one, only the first shard has any."""
    samples = Samples(plain)
    second_modality = modality
    if modality == "video" and samples.can_mix_images_and_videos():
        second_modality = "image"
    packed_documents = [
        samples.document(3, modality, 2, second_modality, modality, 9),
        samples.document(5),
        samples.document(modality, 3),
    ]
    packed_documents.append(with_other_ending(packed_documents[0], 2))  # Its media are then encoded once.
    padded_documents = [samples.document(2, modality, 3), samples.document(61)]
    return [
        _case_against_documents(plain, collate_packed(packed_documents), packed_documents),
        _case_against_documents(plain, collate_padded(padded_documents, "left"), padded_documents),
    ]


def loss_of_separate_documents(plain: nn.Module, documents: Sequence[ModelArguments]) -> Tensor:
    """Returns the mean loss over the labels of all documents, with each document run alone."""
    losses = []
    for document in documents:
        arguments = {name: value for name, value in document.items() if name != "labels"}
        logits = plain(**arguments, use_cache=False).logits[0, :-1]
        targets = document["labels"][0, 1:]
        losses.append(F.cross_entropy(logits.float(), targets, reduction="none")[targets != IGNORE])
    return torch.cat(losses).mean()


def gradients_of(model: nn.Module, loss: Tensor) -> dict[str, Tensor]:
    """Runs backward from `loss`, and returns each weight's gradient by name. An unused weight gets zeros."""
    model.zero_grad()
    loss.backward()
    return {
        name: torch.zeros_like(weight) if weight.grad is None else weight.grad
        for name, weight in model.named_parameters()
    }


def _case_against_documents(plain: PreTrainedModel, batch: dict[str, Any], documents: Sequence[ModelArguments]) -> Case:
    if hasattr(plain.config.get_text_config(), "output_router_logits"):
        batch = {**batch, "output_router_logits": False}  # A router's balance loss is not a sum over documents.
    loss = loss_of_separate_documents(plain, documents)
    return Case(batch=batch, loss=loss.item(), gradients=gradients_of(plain, loss))


@torch.no_grad()
def _ignores_padding(plain: PreTrainedModel, ids: Tensor, mask: Tensor) -> bool:
    """Tells whether the model gives the first row the same logits with its padding as without."""
    real = mask[0].bool()
    padded = plain(input_ids=ids, attention_mask=mask, use_cache=False).logits[0, real]
    alone = plain(input_ids=ids[:1, real], use_cache=False).logits[0]
    return torch.allclose(padded, alone, rtol=1e-3, atol=1e-3)


def _random_rows(length: int) -> Tensor:
    return torch.randint(3, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(length))
