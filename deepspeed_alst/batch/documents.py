"""The documents of a whole batch, and the target of each position. All on the CPU."""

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
    """Three `[batch, seq]` tensors."""

    real: Tensor  # false on padding
    starts: Tensor  # true on each document's first token
    positions: Tensor

    def targets(self, batch: Mapping[str, Any]) -> Tensor:
        """Returns what each position predicts, or `IGNORE`. No position predicts the start of a document."""
        shift_labels, ignore = batch.get("shift_labels"), ignored_label(batch)
        if shift_labels is None:
            shift_labels = F.pad(like(batch.get("labels"), self.real, "labels")[:, 1:].long(), (0, 1), value=ignore)
        shift_labels = like(shift_labels, self.real, "shift_labels").long()
        targets = shift_labels.masked_fill(F.pad(self.starts[:, 1:], (0, 1)) | (shift_labels == ignore), IGNORE)
        self.check_padding(targets)
        return targets

    def check_padding(self, targets: Tensor) -> None:
        if (targets[~self.real] != IGNORE).any():
            raise ValueError("Some labels lie on padding. Set labels to -100 wherever attention_mask is 0.")

    def last_tokens(self, ids: Tensor | None, padding_id: int | None) -> Tensor:
        """`[batch, 1]`: the slot of each row's last real token that is not `padding_id`."""
        rows, length = self.real.shape
        counts = self.real if ids is None or padding_id is None else self.real & (ids.cpu() != padding_id)
        return ((torch.arange(length) * counts).argmax(1) + torch.arange(rows) * length)[:, None]

    def weights(self, targets: Tensor, reduction: str) -> tuple[Tensor, int]:
        """The weight of each position's loss, and the count that divides the weighted sum."""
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
    """Read padding and packing from a batch in any of the forms that transformers' collators write."""
    real = _real_tokens(batch)
    rows, length = real.shape
    starts = ~F.pad(real[:, :-1], (1, 0))
    if ((starts & real).sum(1) > 1).any():
        raise ValueError("attention_mask has zeros between ones. Pad on the left or right, or remove those tokens.")
    marked = torch.zeros_like(real)
    if batch.get("seq_idx") is not None:
        marked[:, 1:] |= like(batch["seq_idx"], real, "seq_idx").diff() != 0
    if batch.get("cu_seq_lens_q") is not None:
        edges = batch["cu_seq_lens_q"].flatten().cpu().long()
        if edges[-1] != real.numel() or edges[0] != 0 or (edges.diff() < 0).any():
            raise ValueError(f"cu_seq_lens_q must rise from 0 to the batch's {real.numel()} tokens.")
        marked.view(-1)[edges[edges < real.numel()]] = True
    positions = batch.get("position_ids")
    if isinstance(positions, Tensor) and positions.dim() == 3:
        # Rotary axes do not rise inside an image. Of four, transformers takes the first for plain positions.
        positions = positions[0] if len(positions) == 4 else None
    if positions is None:
        column = torch.arange(length).expand(rows, -1)
        positions = column - (column * ((starts | marked) & real)).cummax(1).values
    else:
        shared = isinstance(positions, Tensor) and positions.shape == (1, length)
        positions = like(positions.expand(rows, -1) if shared else positions, real, "position_ids").long()
        # A forward jump starts a document in transformers only when there is no mask.
        steps = positions.diff()
        marked[:, 1:] |= steps != 1 if batch.get("attention_mask") is None else steps < 1
    return Documents(real, (starts | marked) & real, positions)


def like(value: Any, model: Tensor, name: str) -> Tensor:
    """`value` on the CPU, if it is a tensor with an entry for each token."""
    if not isinstance(value, Tensor) or value.shape != model.shape:
        got = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"{name} must be a tensor shaped like the tokens, {list(model.shape)}, but is {got}.")
    return value.cpu()


def _real_tokens(batch: Mapping[str, Any]) -> Tensor:
    ids, embeds, mask = (batch.get(key) for key in ("input_ids", "inputs_embeds", "attention_mask"))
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
