"""Implements a loader that gives the ranks of a group the same batches, and counts each optimizer step's labels."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.batch.documents import BOUNDARY_KEYS, IGNORE, MEDIA, find_documents, ignored_label
from deepspeed_alst.batch.sources import Sharing, most_batches_of_a_replica, read_sharing, replica_batches, sampler_of
from deepspeed_alst.parallel.collectives import gather_ints, gather_or_raise, raise_on_all_ranks
from deepspeed_alst.parallel.mpu import Mpu
from deepspeed_alst.upstream.patching import patch_attribute

_LABEL_KEYS = ("labels", "shift_labels")
_UNKNOWN_LENGTH = -1
_FILLER_TOKENS = 2


def wrap_loader(loader: Iterable[Any], mpu: Mpu, per_rank: bool | None = None) -> "StepLoader":
    """Wraps any iterable of batches, so that a step's gradient is that of the mean over all its labels.

    All ranks call this together. With `per_rank=True`, each rank draws its own batches, and its group takes them in
    turn. With `False`, the ranks of a group already draw the same ones. With `None`, the loader's sampler decides.
    """
    with raise_on_all_ranks(mpu.world):
        if per_rank is None:
            sharing = read_sharing(loader, mpu)
        elif per_rank:
            sharing = Sharing.NONE
        else:
            sharing = Sharing.REPLICA
    return StepLoader(loader, mpu, sharing)


class StepLoader:
    """Yields the micro-batches of whole optimizer steps. A last step that is short is filled up with empty batches."""

    def __init__(self, loader: Iterable[Any], mpu: Mpu, sharing: Sharing) -> None:
        self.loader = loader
        self._mpu = mpu
        self._sharing = sharing
        self._lengths = [length for (length,) in gather_ints([_length_of(loader)], mpu.world)]

    def __len__(self) -> int:
        if _UNKNOWN_LENGTH in self._lengths:
            raise TypeError("The wrapped loader has no len().")
        count = most_batches_of_a_replica(self._lengths, self._sharing, self._mpu)
        return math.ceil(count / self._mpu.accumulation_steps) * self._mpu.accumulation_steps

    def set_epoch(self, epoch: int) -> None:
        """Passes the epoch to the loader or its sampler, for a new shuffle."""
        for owner in (self.loader, sampler_of(self.loader)):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        mpu = self._mpu
        batches = replica_batches(self.loader, self._sharing, mpu)
        latest_batch = None
        while True:
            drawn = self._draw_step(batches)
            if drawn is None:
                return
            step, label_count = drawn
            if step:
                latest_batch = step[-1]
            step += [_filler(latest_batch) for _ in range(mpu.accumulation_steps - len(step))]
            # DeepSpeed divides by replicas and accumulation steps, so each batch is told its share of the count.
            share = label_count / (mpu.replicas * mpu.accumulation_steps)
            for index, batch in enumerate(step):
                if self._has_labels(batch):
                    batch = {**batch, "num_items_in_batch": share}
                with patch_attribute(mpu, "is_inside_step", index < len(step) - 1):
                    yield batch

    def _draw_step(self, batches: Iterator[Any]) -> tuple[list[Any], int] | None:
        """Returns this replica's next micro-batches and all replicas' number of labels, or None at the data's end."""
        mpu = self._mpu
        error, step, label_count = None, [], 0
        try:
            step = list(itertools.islice(batches, mpu.accumulation_steps))
            label_count = sum(count_labels(batch, mpu) for batch in step if self._has_labels(batch))
        except Exception as caught:
            error = caught
        has_unlabelled = not all(map(self._has_labels, step))
        reports = gather_or_raise(mpu.world, error, [len(step), label_count, has_unlabelled])
        step_lengths, label_counts, unlabelled = zip(*reports, strict=True)
        if not any(step_lengths):
            return None
        if any(unlabelled) and min(step_lengths) < mpu.accumulation_steps:
            raise ValueError(
                "The data ends inside an optimizer step, and batches without `labels` cannot be filled in, nor a "
                "classifier's. Give every replica the same number of batches, a multiple of "
                "gradient_accumulation_steps."
            )
        one_rank_of_each_replica = slice(None, None, mpu.settings.size)
        return step, sum(label_counts[one_rank_of_each_replica])

    def _has_labels(self, batch: Any) -> bool:
        """Tells whether the batch has labels for tokens. A classifier's are left out, as its loss takes no count."""
        if not isinstance(batch, Mapping) or not self._mpu.predicts_tokens:
            return False
        return any(batch.get(key) is not None for key in _LABEL_KEYS)


def count_labels(batch: Mapping[str, Any], mpu: Mpu) -> int:
    """Counts the labelled tokens of a batch, or with the reduction "sample" its documents that have any."""
    reduction = mpu.settings.loss_reduction
    if mpu.has_prompt and batch.get("labels") is not None:  # A learned prompt predicts each row's first token too.
        labelled = (batch["labels"] != IGNORE) & (batch["labels"] != ignored_label(batch))
        if batch.get("attention_mask") is not None:
            labelled &= batch["attention_mask"] != 0
        if reduction == "sample":
            labelled = labelled.any(1)
        return int(labelled.sum())
    documents = find_documents(batch)
    _, count = documents.weights(documents.targets(batch), reduction)
    return count


def _length_of(loader: Iterable[Any]) -> int:
    if not isinstance(loader, Sized):
        return _UNKNOWN_LENGTH
    try:
        return len(loader)
    except TypeError:  # A DataLoader over a stream has the method but no answer.
        return _UNKNOWN_LENGTH


def _filler(batch: Any) -> dict[str, Any]:
    """Returns a batch that adds nothing to a step. It has the keys and rows of `batch`, as the user's loop expects."""
    if batch is None:
        batch = dict.fromkeys(("input_ids", "labels"), torch.zeros(1, _FILLER_TOKENS, dtype=torch.long))
    filler = {}
    for key, value in batch.items():
        if key in (*BOUNDARY_KEYS, "attention_mask") or MEDIA.search(key):
            continue
        if not isinstance(value, Tensor) or value.dim() < 2:
            filler[key] = value
        elif key == "position_ids":  # They may have rotary axes before their rows.
            filler[key] = value[..., :_FILLER_TOKENS].clone()
        else:
            filler[key] = value[:, :_FILLER_TOKENS].clone()
    if any(map(MEDIA.search, batch)) and "input_ids" in filler:
        filler["input_ids"].zero_()  # They may be placeholders of the images that were left out.
    for key in _LABEL_KEYS:
        if filler.get(key) is not None:
            filler[key].fill_(IGNORE)
            if "attention_mask" in batch:
                filler["attention_mask"] = torch.ones_like(filler[key])
    return filler
