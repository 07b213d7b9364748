"""Implements DeepSpeed's two helpers that have a group take each rank's batch in turn, as shards."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.batch.documents import BOUNDARY_KEYS, IGNORE, find_documents
from deepspeed_alst.batch.sources import pool_batches
from deepspeed_alst.compat.tiling import TiledLoss
from deepspeed_alst.parallel.collectives import sum_across
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.upstream.deepspeed import sequence_parallel_group

_AUTO_TILE_BYTES = 2**30


class UlyssesSPDataLoaderAdapter:
    """Each rank draws its own batches from `dl`, and the adapter yields this rank's shard of each, on the CPU."""

    def __init__(self, dl: Iterable[Any], sp_rank: int, sp_group: Any, sp_world_size: int, device: Any) -> None:
        self.dl = dl
        self.sp_rank = sp_rank
        self.sp_group = sp_group
        self.sp_world_size = sp_world_size
        self.device = device
        # `chain` calls `iter(dl)` only when the first batch is drawn, and so after any `set_epoch`.
        self.iter: Iterator[Any] = itertools.chain(dl)
        self.micro_batches: deque[dict[str, Any]] = deque()

    def __len__(self) -> int:
        return len(self.dl) * self.sp_world_size  # type: ignore[arg-type]

    def __iter__(self) -> "UlyssesSPDataLoaderAdapter":
        return self

    def __next__(self) -> dict[str, Any]:
        if not self.micro_batches:
            self.refill()
        return self.micro_batches.popleft()

    def refill(self) -> None:
        """Queues a shard of each rank's next batch. All ranks must call it.

        Once no rank has a batch left, it rewinds `dl` and raises `StopIteration`.
        """
        group = Group.of(self.sp_group)
        batches = pool_batches(list(itertools.islice(self.iter, 1)), group)
        if not batches:
            self.iter = itertools.chain(self.dl)
            raise StopIteration
        self.micro_batches.extend(_shard(batch, group) for batch in batches)


class UlyssesSPFwdLossBwdWithLogits:
    """Runs forward, the loss and backward on the batch of each rank of the group. `model` is the engine."""

    def __init__(
        self, model: Any, model_unwrapped: Any, device: Any, num_loss_logit_shards: int | str = "auto", **kwargs: Any
    ) -> None:
        self.model = model
        self.model_unwrapped = model_unwrapped
        self.device = device
        self.kwargs = kwargs
        self.num_loss_logit_shards = num_loss_logit_shards
        self._group = Group.of(sequence_parallel_group())
        self.sp_group = self._group.handle
        self.sp_world_size = self._group.size
        self.sp_rank = self._group.rank

    def sp_fwd_loss_bwd(self, batch: Mapping[str, Any]) -> float:
        """Returns the mean loss over all labels of the group's batches, and backpropagates it."""
        shards = [_shard(pooled, self._group) for pooled in pool_batches([batch], self._group)]
        counts = torch.stack([(shard["shift_labels"] != IGNORE).sum() for shard in shards]).to(self.device)
        weights = counts / sum_across(counts.sum(), self._group).clamp(min=1)
        total = torch.zeros((), device=self.device)
        for shard, weight in zip(shards, weights, strict=True):
            self.model.set_gradient_accumulation_boundary(shard is shards[-1])
            inputs = {
                key: value.to(self.device) if isinstance(value, Tensor) else value for key, value in shard.items()
            }
            shift_labels = inputs.pop("shift_labels")
            self.forward(inputs)
            self.loss = self.compute_loss(labels=None, shift_labels=shift_labels) * weight
            total += self.loss.detach()
            # The engine divides by the accumulation steps, but this call makes up a whole step.
            self.loss = self.loss * self.model.gradient_accumulation_steps()
            self.backward()
        return sum_across(total, self._group).item()

    def forward(self, batch: Mapping[str, Any]) -> Any:
        outputs = self.model(**batch, use_cache=False)
        self.logits = outputs.logits
        return outputs

    def compute_loss(self, labels: None, shift_labels: Tensor) -> Tensor:
        """Returns the mean loss of this rank's shard, computed on tiles of its logits."""
        tiles = self.num_loss_logit_shards
        if not isinstance(tiles, int):  # It is "auto".
            fp32_bytes = self.logits.numel() * 4
            tiles = math.ceil(fp32_bytes / _AUTO_TILE_BYTES)
        self.loss = TiledLoss.apply(
            self.model_unwrapped.loss_function, self.logits, self.logits.shape[-1], shift_labels, tiles
        )
        return self.loss

    def backward(self) -> None:
        self.model.backward(self.loss)


def _shard(batch: Mapping[str, Any], group: Group) -> dict[str, Any]:
    """Returns this rank's shard of a batch, with `position_ids` and `shift_labels`.

    Rows are first padded to a multiple of the group's size with unlabelled tokens, which no real token attends to.
    """
    documents = find_documents(batch)
    whole = {key: value for key, value in batch.items() if key not in ("labels", "ignore_index", *BOUNDARY_KEYS)}
    whole["position_ids"] = documents.positions
    whole["shift_labels"] = documents.targets(batch)
    rows, length = documents.real.shape
    shard = dict(whole)
    for key, value in whole.items():
        if isinstance(value, Tensor) and value.shape[:2] == (rows, length):
            padding_value = IGNORE if key == "shift_labels" else 0
            padding = value.new_full((rows, -length % group.size, *value.shape[2:]), padding_value)
            shard[key] = torch.cat([value, padding], 1).chunk(group.size, 1)[group.rank].contiguous()
    return shard
