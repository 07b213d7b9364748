"""A loader that gives the ranks of a group the same batches, and counts each optimizer step's labels."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from deepspeed_alst.batch.documents import BOUNDARY_KEYS, IGNORE, MEDIA, find_documents, ignored_label
from deepspeed_alst.batch.fingerprint import fingerprint
from deepspeed_alst.parallel.collectives import gather_ints, gather_objects, gather_or_raise, raise_on_all_ranks
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.parallel.mpu import Mpu
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.upstream.torch import tree_map_only

_LABEL_KEYS = ("labels", "shift_labels")


def wrap_loader(loader: Iterable[Any], mpu: Mpu, per_rank: bool | None = None) -> "StepLoader":
    """Wrap any iterable of batches so that a step's gradient is that of the mean over all its labels. Collective.

    `per_rank=True`: each rank draws its own batches, and the group takes them in turn. `False`: the ranks of a group
    already draw the same ones. `None`: read this off the loader's sampler.
    """
    with raise_on_all_ranks(mpu.world):
        source = _read_sampler(loader, mpu) if per_rank is None else "rank" if per_rank else "replica"
    return StepLoader(loader, mpu, source)


class StepLoader:
    """Yields whole optimizer steps. `source` says who draws distinct batches: a "rank", "replica" or "world"."""

    def __init__(self, loader: Iterable[Any], mpu: Mpu, source: str) -> None:
        self.loader, self._mpu, self._source = loader, mpu, source
        try:
            length = len(loader) if isinstance(loader, Sized) else -1
        except TypeError:  # A DataLoader over a stream has the method but no answer.
            length = -1
        self._lengths = [report[0] for report in gather_ints([length], mpu.world)]

    def __len__(self) -> int:
        if min(self._lengths) < 0:
            raise TypeError("The wrapped loader has no len().")
        size, steps = self._mpu.settings.size, self._mpu.accumulation_steps
        count = max(self._lengths)
        if self._source == "rank":
            count = max(sum(self._lengths[first : first + size]) for first in range(0, len(self._lengths), size))
        elif self._source == "world":
            count = -(-count // self._mpu.replicas)
        return -(-count // steps) * steps

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch to the loader or its sampler, for a new shuffle."""
        for part in (self.loader, _sampler(self.loader)):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        mpu = self._mpu
        batches = self._replica_batches()
        last: Any = None
        while True:
            error, count, step = None, 0, []
            try:
                step = list(itertools.islice(batches, mpu.accumulation_steps))
                count = sum(count_labels(batch, mpu) for batch in step if self._has_labels(batch))
            except Exception as caught:
                error = caught
            reports = gather_or_raise(mpu.world, error, [len(step), count, not all(map(self._has_labels, step))])
            lengths, counts, unlabelled = zip(*reports, strict=True)
            if not any(lengths):
                return
            if any(unlabelled) and min(lengths) < mpu.accumulation_steps:
                raise ValueError(
                    "The data ends inside an optimizer step, and batches without `labels` cannot be filled in, nor a "
                    "classifier's. Give every replica the same number of batches, a multiple of "
                    "gradient_accumulation_steps."
                )
            last = step[-1] if step else last
            # DeepSpeed divides by replicas and accumulation steps, so each batch is told its share of the count.
            share = sum(counts[:: mpu.settings.size]) / (mpu.replicas * mpu.accumulation_steps)
            step += [_filler(last) for _ in range(mpu.accumulation_steps - len(step))]
            for place, batch in enumerate(step, 1):
                with patch_attribute(mpu, "is_inside_step", place < len(step)):
                    yield {**batch, "num_items_in_batch": share} if self._has_labels(batch) else batch

    def _has_labels(self, batch: Any) -> bool:
        """A classifier's own loss takes no count."""
        keys = _LABEL_KEYS if isinstance(batch, Mapping) and self._mpu.predicts_tokens else ()
        return any(batch.get(key) is not None for key in keys)

    def _replica_batches(self) -> Iterator[Any]:
        """This replica's batches. Every rank draws until all have run out, so that the collectives match."""
        mpu, group = self._mpu, self._mpu.topology.sequence
        at_once = mpu.replicas if self._source == "world" else 1
        draws = (batch for batch in self.loader)  # DeepSpeed's loader would start over at each iter().
        while True:
            error, drawn = None, []
            try:
                drawn = list(itertools.islice(draws, at_once))
            except Exception as caught:
                error = caught
            if self._source == "rank":
                gather_or_raise(group, error)
                drawn = pool_batches(drawn, group)
            elif len({report[0] for report in gather_or_raise(self._sharing, error, [fingerprint(drawn)])}) > 1:
                raise ValueError(
                    f"Ranks {list(self._sharing.ranks)} should draw the same batches but drew different ones. "
                    "Seed their shuffles alike, or pass per_rank=True to wrap_loader if each rank has its own data."
                )
            yield from drawn[mpu.get_data_parallel_rank() :: mpu.replicas] if self._source == "world" else drawn
            if len(drawn) < at_once:
                return

    @property
    def _sharing(self) -> Group:
        return self._mpu.world if self._source == "world" else self._mpu.topology.sequence


def pool_batches(batches: list[Any], group: Group) -> list[Any]:
    """The batches of all ranks of the group, on the CPU, in rank order."""
    plain = [dict(batch) if isinstance(batch, Mapping) else batch for batch in batches]
    return [batch for part in gather_objects(tree_map_only(Tensor, Tensor.cpu, plain), group) for batch in part]


def count_labels(batch: Mapping[str, Any], mpu: Mpu) -> int:
    """The labelled tokens of a batch, or for "sample" its documents that have any."""
    reduction = mpu.settings.loss_reduction
    if mpu.has_prompt and batch.get("labels") is not None:  # It predicts each row's first token too.
        labelled = (batch["labels"] != IGNORE) & (batch["labels"] != ignored_label(batch))
        if batch.get("attention_mask") is not None:
            labelled &= batch["attention_mask"] != 0
        return int((labelled.any(1) if reduction == "sample" else labelled).sum())
    documents = find_documents(batch)
    return documents.weights(documents.targets(batch), reduction)[1]


def _filler(batch: Any) -> dict[str, Any]:
    """A batch that adds nothing, to complete a step. It keeps the keys and rows that the user's loop expects."""
    if batch is None:
        batch = dict.fromkeys(("input_ids", "labels"), torch.zeros(1, 2, dtype=torch.long))
    filler = {
        key: (value[..., :2] if key == "position_ids" else value[:, :2]).clone()
        if isinstance(value, Tensor) and value.dim() > 1
        else value
        for key, value in batch.items()
        if key not in (*BOUNDARY_KEYS, "attention_mask") and not MEDIA.search(key)
    }
    if any(map(MEDIA.search, batch)) and "input_ids" in filler:
        filler["input_ids"].zero_()  # They may be placeholders.
    for key in _LABEL_KEYS:
        if filler.get(key) is not None:
            filler[key].fill_(IGNORE)
            if "attention_mask" in batch:
                filler["attention_mask"] = torch.ones_like(filler[key])
    return filler


def _sampler(loader: Any) -> Any:
    batch_sampler = getattr(loader, "batch_sampler", None)
    if batch_sampler is not None:
        return getattr(batch_sampler, "sampler", batch_sampler)
    return getattr(loader, "data_sampler", getattr(loader, "sampler", None))


def _read_sampler(loader: Any, mpu: Mpu) -> str:
    sampler = _sampler(loader)
    if isinstance(sampler, DistributedSampler):
        split = (sampler.num_replicas, sampler.rank)
        if split == (mpu.replicas, mpu.get_data_parallel_rank()):
            return "replica"
        if split == (mpu.world.size, mpu.world.rank):
            return "rank"
    elif isinstance(sampler, SequentialSampler | RandomSampler):
        return "world"
    elif mpu.settings.size == 1:
        return "replica"
    raise ValueError(
        f"wrap_loader cannot tell how this {type(loader).__name__} divides data among ranks. Pass per_rank=True if "
        "each rank draws its own batches, or per_rank=False if the ranks of a sequence-parallel group draw the same."
    )
