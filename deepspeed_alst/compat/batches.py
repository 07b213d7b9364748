"""DeepSpeed's two ways of taking each rank's batch in turn, as shards with `shift_labels`."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.batch.documents import BOUNDARY_KEYS, IGNORE, find_documents
from deepspeed_alst.batch.loader import pool_batches
from deepspeed_alst.compat.tiling import TiledLoss
from deepspeed_alst.parallel.collectives import sum_across
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.upstream.deepspeed import sequence_parallel_group


class UlyssesSPDataLoaderAdapter:
    """Each rank draws its own batches from `dl`. Yields this rank's shard of each, on the CPU."""

    def __init__(self, dl: Iterable[Any], sp_rank: int, sp_group: Any, sp_world_size: int, device: Any) -> None:
        self.dl, self.device = dl, device
        self.sp_rank, self.sp_group, self.sp_world_size = sp_rank, sp_group, sp_world_size
        self.iter: Iterator[Any] = itertools.chain(dl)  # It starts on first use, and so after a `set_epoch`.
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
        """Collective. Add a shard of each rank's next batch, or raise `StopIteration` once no rank has one."""
        group = Group.of(self.sp_group)
        batches = pool_batches(list(itertools.islice(self.iter, 1)), group)
        if not batches:
            self.iter = itertools.chain(self.dl)
            raise StopIteration
        self.micro_batches += (_shard(batch, group) for batch in batches)


class UlyssesSPFwdLossBwdWithLogits:
    """Forward, loss and backward over the batch of each rank of the group. `model` is the engine."""

    def __init__(
        self, model: Any, model_unwrapped: Any, device: Any, num_loss_logit_shards: int | str = "auto", **kwargs: Any
    ) -> None:
        self.model, self.model_unwrapped, self.device, self.kwargs = model, model_unwrapped, device, kwargs
        self.num_loss_logit_shards = num_loss_logit_shards
        self._group = Group.of(sequence_parallel_group())
        self.sp_group, self.sp_world_size, self.sp_rank = self._group.handle, self._group.size, self._group.rank

    def sp_fwd_loss_bwd(self, batch: Mapping[str, Any]) -> float:
        """Leaves the gradient of the mean over all labels of the group's batches, and returns that mean."""
        shards = [_shard(each, self._group) for each in pool_batches([batch], self._group)]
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
            # The engine divides by the accumulation steps, but this call makes up a whole step.
            self.loss = self.compute_loss(labels=None, shift_labels=shift_labels) * weight
            total += self.loss.detach()
            self.loss = self.loss * self.model.gradient_accumulation_steps()
            self.backward()
        return sum_across(total, self._group).item()

    def forward(self, batch: Mapping[str, Any]) -> Any:
        outputs = self.model(**batch, use_cache=False)
        self.logits = outputs.logits
        return outputs

    def compute_loss(self, labels: None, shift_labels: Tensor) -> Tensor:
        """This shard's mean loss. "auto" makes tiles of 1 GiB in fp32."""
        shards = self.num_loss_logit_shards
        shards = shards if isinstance(shards, int) else -(-self.logits.numel() * 4 // 2**30)
        self.loss = TiledLoss.apply(
            self.model_unwrapped.loss_function, self.logits, self.logits.shape[-1], shift_labels, shards
        )
        return self.loss

    def backward(self) -> None:
        self.model.backward(self.loss)


def _shard(batch: Mapping[str, Any], group: Group) -> dict[str, Any]:
    """Rows are filled up to a multiple of the group's size with unlabelled tokens, which no real token sees."""
    documents = find_documents(batch)
    whole = {key: value for key, value in batch.items() if key not in ("labels", "ignore_index", *BOUNDARY_KEYS)}
    whole["position_ids"] = documents.positions
    whole["shift_labels"] = documents.targets(batch)
    rows, length = documents.real.shape
    for key, value in whole.items():
        if isinstance(value, Tensor) and value.shape[:2] == (rows, length):
            filling = value.new_full((rows, -length % group.size, *value.shape[2:]), IGNORE * (key == "shift_labels"))
            whole[key] = torch.cat([value, filling], 1).chunk(group.size, 1)[group.rank].contiguous()
    return whole
