"""Works out which ranks draw the same batches from a loader, and gives each replica its own."""

import enum
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from deepspeed_alst.batch.fingerprint import fingerprint
from deepspeed_alst.parallel.collectives import gather_objects, gather_or_raise
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.parallel.mpu import Mpu
from deepspeed_alst.upstream.torch import tree_map_only


class Sharing(enum.Enum):
    """Says which ranks draw the same batches from their loaders."""

    NONE = enum.auto()  # Each rank draws its own, and its group takes them in turn.
    REPLICA = enum.auto()  # The ranks of a sequence-parallel group draw the same.
    WORLD = enum.auto()  # All ranks draw the same, and the replicas take them in turn.


def read_sharing(loader: Any, mpu: Mpu) -> Sharing:
    """Reads the sharing off the loader's sampler."""
    sampler = sampler_of(loader)
    if isinstance(sampler, DistributedSampler):
        split = (sampler.num_replicas, sampler.rank)
        if split == (mpu.replicas, mpu.get_data_parallel_rank()):
            return Sharing.REPLICA
        if split == (mpu.world.size, mpu.world.rank):
            return Sharing.NONE
    elif isinstance(sampler, SequentialSampler | RandomSampler):
        return Sharing.WORLD
    elif mpu.settings.size == 1:
        return Sharing.REPLICA
    raise ValueError(
        f"wrap_loader cannot tell how this {type(loader).__name__} divides data among ranks. Pass per_rank=True if "
        "each rank draws its own batches, or per_rank=False if the ranks of a sequence-parallel group draw the same."
    )


def sampler_of(loader: Any) -> Any:
    """Returns the sampler of a torch or DeepSpeed loader, or None."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    if batch_sampler is not None:
        return getattr(batch_sampler, "sampler", batch_sampler)
    return getattr(loader, "data_sampler", getattr(loader, "sampler", None))


def most_batches_of_a_replica(lengths: Sequence[int], sharing: Sharing, mpu: Mpu) -> int:
    """Counts the batches of the replica that has the most, given the length of every rank's loader."""
    size = mpu.settings.size
    if sharing is Sharing.NONE:
        return max(sum(lengths[first : first + size]) for first in range(0, len(lengths), size))
    if sharing is Sharing.WORLD:
        return math.ceil(max(lengths) / mpu.replicas)
    return max(lengths)


def replica_batches(loader: Iterable[Any], sharing: Sharing, mpu: Mpu) -> Iterator[Any]:
    """Yields this replica's batches. Every rank draws until its group has run out, so that the collectives match."""
    group = mpu.topology.sequence
    batches_per_draw = mpu.replicas if sharing is Sharing.WORLD else 1
    batches = (batch for batch in loader)  # DeepSpeed's loader would start over at each iter().
    while True:
        error, drawn = None, []
        try:
            drawn = list(itertools.islice(batches, batches_per_draw))
        except Exception as caught:
            error = caught
        if sharing is Sharing.NONE:
            gather_or_raise(group, error)
            drawn = pool_batches(drawn, group)
            yield from drawn
        elif sharing is Sharing.REPLICA:
            _check_same_draw(drawn, error, group)
            yield from drawn
        else:
            _check_same_draw(drawn, error, mpu.world)
            yield from drawn[mpu.get_data_parallel_rank() :: mpu.replicas]
        if len(drawn) < batches_per_draw:
            return


def pool_batches(batches: list[Any], group: Group) -> list[Any]:
    """Returns the batches of all ranks of the group, on the CPU and in rank order."""
    plain = [dict(batch) if isinstance(batch, Mapping) else batch for batch in batches]
    by_rank = gather_objects(tree_map_only(Tensor, Tensor.cpu, plain), group)
    return list(itertools.chain.from_iterable(by_rank))


def _check_same_draw(drawn: list[Any], error: Exception | None, group: Group) -> None:
    checksums = {checksum for (checksum,) in gather_or_raise(group, error, [fingerprint(drawn)])}
    if len(checksums) > 1:
        raise ValueError(
            f"Ranks {list(group.ranks)} should draw the same batches but drew different ones. "
            "Seed their shuffles alike, or pass per_rank=True to wrap_loader if each rank has its own data."
        )
