"""Finds the documents of a whole batch, and the target of each position. All of this runs on the CPU."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORE = -100
BOUNDARY_KEYS = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
MEDIA = re.compile("pixel|image|video|audio|input_features|input_values|encoder_hidden|cross_attention")


@dataclass(frozen=True)
class Documents:
    """Describes the documents of a batch in three `[batch, seq]` tensors.

    Attributes:
        real: False on padding.
        starts: True on each document's first token.
        positions: The position id of each token.
    """

    real: Tensor
    starts: Tensor
    positions: Tensor

    def edges(self) -> list[int]:
        """Returns where each document starts among the real tokens end to end, and then their number."""
        starts = self.starts[self.real]
        return [*starts.nonzero().flatten().tolist(), len(starts)]

    def targets(self, batch: Mapping[str, Any]) -> Tensor:
        """Returns what each position predicts, or `IGNORE`. No position predicts the start of a document."""
        ignore = ignored_label(batch)
        if batch.get("shift_labels") is None:
            labels = like(batch.get("labels"), self.real, "labels").long()
            targets = F.pad(labels[:, 1:], (0, 1), value=ignore)
        else:
            targets = like(batch["shift_labels"], self.real, "shift_labels").long()
        ends_document = F.pad(self.starts[:, 1:], (0, 1))
        targets = targets.masked_fill(ends_document | (targets == ignore), IGNORE)
        self.check_padding(targets)
        return targets

    def check_padding(self, targets: Tensor) -> None:
        if (targets[~self.real] != IGNORE).any():
            raise ValueError("Some labels lie on padding. Set labels to -100 wherever attention_mask is 0.")

    def last_tokens(self, ids: Tensor | None, padding_id: int | None) -> Tensor:
        """Returns the index in the flattened batch of each row's last real token but `padding_id`, as `[batch, 1]`."""
        rows, length = self.real.shape
        candidates = self.real
        if ids is not None and padding_id is not None:
            candidates = candidates & (ids.cpu() != padding_id)
        columns = torch.where(candidates, torch.arange(length), 0).argmax(1)
        return (columns + torch.arange(rows) * length)[:, None]

    def weights(self, targets: Tensor, reduction: str) -> tuple[Tensor, int]:
        """Returns the weight of each position's loss, and the count that divides the weighted sum."""
        labelled = (targets != IGNORE).float()
        if reduction == "token":
            return labelled, int(torch.count_nonzero(labelled))
        document = self.starts.flatten().cumsum(0).view_as(targets)
        counts = torch.bincount(document[targets != IGNORE], minlength=int(document.max()) + 1)
        return labelled / counts.clamp(min=1)[document], int(torch.count_nonzero(counts))


def ignored_label(batch: Mapping[str, Any]) -> int:
    """Returns the label that this batch uses for tokens without a loss."""
    ignore = batch.get("ignore_index")
    return IGNORE if ignore is None else int(ignore)


def find_documents(batch: Mapping[str, Any]) -> Documents:
    """Reads padding and packing from a batch, in any of the forms that transformers' collators write."""
    real = _real_tokens(batch)
    starts = real & ~F.pad(real[:, :-1], (1, 0))
    if (starts.sum(1) > 1).any():
        raise ValueError("attention_mask has zeros between ones. Pad on the left or right, or remove those tokens.")
    starts |= real & _declared_starts(batch, real)
    positions = _given_positions(batch, real)
    if positions is None:
        columns = torch.arange(real.shape[1]).expand_as(real)
        latest_start = torch.where(starts, columns, 0).cummax(1).values
        return Documents(real, starts, columns - latest_start)
    if batch.get("attention_mask") is None:
        restarts = positions.diff() != 1
    else:  # With a mask, transformers does not take a forward jump for the start of a document.
        restarts = positions.diff() < 1
    starts[:, 1:] |= real[:, 1:] & restarts
    return Documents(real, starts, positions)


def _declared_starts(batch: Mapping[str, Any], real: Tensor) -> Tensor:
    """Returns where `seq_idx` or `cu_seq_lens_q` start a document, `[batch, seq]`."""
    starts = torch.zeros_like(real)
    if batch.get("seq_idx") is not None:
        starts[:, 1:] |= like(batch["seq_idx"], real, "seq_idx").diff() != 0
    if batch.get("cu_seq_lens_q") is not None:
        edges = batch["cu_seq_lens_q"].flatten().cpu().long()
        if edges[-1] != real.numel() or edges[0] != 0 or (edges.diff() < 0).any():
            raise ValueError(f"cu_seq_lens_q must rise from 0 to the batch's {real.numel()} tokens.")
        starts.view(-1)[edges[edges < real.numel()]] = True
    return starts


def _given_positions(batch: Mapping[str, Any], real: Tensor) -> Tensor | None:
    """Returns the batch's plain position ids as `[batch, seq]`, if it has any."""
    positions = batch.get("position_ids")
    if positions is None:
        return None
    if isinstance(positions, Tensor) and positions.dim() == 3:
        # Rotary axes do not rise inside an image. Of four axes, transformers takes the first for plain positions.
        if len(positions) != 4:
            return None
        positions = positions[0]
    if isinstance(positions, Tensor) and positions.shape == (1, real.shape[1]):
        positions = positions.expand_as(real)
    return like(positions, real, "position_ids").long()


def like(value: Any, tokens: Tensor, name: str) -> Tensor:
    """Returns the argument `name` on the CPU, after checking that it has the shape of `tokens`."""
    if not isinstance(value, Tensor) or value.shape != tokens.shape:
        got = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"{name} must be a tensor shaped like the tokens, {list(tokens.shape)}, but is {got}.")
    return value.cpu()


def _real_tokens(batch: Mapping[str, Any]) -> Tensor:
    ids, embeds, mask = batch.get("input_ids"), batch.get("inputs_embeds"), batch.get("attention_mask")
    if (ids is None) == (embeds is None):
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
    tokens, dims = (ids, 2) if embeds is None else (embeds, 3)
    if not isinstance(tokens, Tensor) or tokens.dim() != dims or not tokens.numel():
        raise ValueError("input_ids must be a non-empty [batch, seq] tensor (inputs_embeds: [batch, seq, hidden]).")
    everything = torch.ones(tokens.shape[:2], dtype=torch.bool)
    if mask is None:
        return everything
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        raise ValueError(
            "A 4-D or custom attention_mask cannot be sharded. Pass a 2-D [batch, seq] mask for padding, "
            "and position_ids that restart at each packed document."
        )
    return like(mask, everything, "attention_mask").bool()
