"""Defines the mpu ("model parallel unit"), which is the object that tells DeepSpeed how ranks are grouped."""

from collections.abc import Mapping
from typing import Any

from deepspeed_alst.config import Settings, accumulation_steps
from deepspeed_alst.parallel.groups import Topology, strided_group, world_group
from deepspeed_alst.parallel.launch import ranks_on_this_node


class Mpu:
    """An `Mpu` holds this rank's process groups. `prepare` returns one, for `deepspeed.initialize(mpu=...)`.

    DeepSpeed calls the `get_` methods. To DeepSpeed, a data-parallel worker is one replica, ZeRO partitions over all
    ranks (the "sequence data parallel" group), and there is no model parallelism.

    It has no `get_data_parallel_group` on purpose: ZeRO-3 would partition over that group and corrupt the update.
    """

    # DeepSpeed sums gradients over the ranks of a sequence if this attribute exists.
    initialize_sequence_parallel = True

    def __init__(self, settings: Settings, config: Mapping[str, Any]) -> None:
        self.settings = settings
        self.world = world_group()
        size = settings.size
        ulysses_size = size // settings.ring_size
        if self.world.size % size:
            divisors = [n for n in range(1, self.world.size + 1) if self.world.size % n == 0]
            raise ValueError(
                f"sequence_parallel.size {size} must divide the world size {self.world.size}. "
                f"Use one of {divisors}, or launch a multiple of {size} ranks."
            )
        self.topology = Topology(
            sequence=strided_group(size),
            ulysses=strided_group(ulysses_size),
            ring=strided_group(size // ulysses_size, stride=ulysses_size),
        )
        self.replicas = self.world.size // size
        self.ranks_on_node = ranks_on_this_node(self.world)
        self.accumulation_steps = accumulation_steps(config, self.replicas)
        self.has_prompt = False  # whether a learned prompt comes before each row
        self.predicts_tokens = True  # whether labels are next tokens, and not classes
        self.is_inside_step = False  # whether `wrap_loader` has more micro-batches of the present step to give
        self._this_rank_alone = strided_group(1)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Mpu":
        return self  # A copy of a prepared model stays in the same groups.

    def get_sequence_parallel_group(self) -> Any:
        return self.topology.sequence.handle

    def get_sequence_parallel_rank(self) -> int:
        return self.topology.sequence.rank

    def get_sequence_parallel_world_size(self) -> int:
        return self.topology.sequence.size

    def get_data_parallel_rank(self) -> int:
        return self.world.rank // self.topology.sequence.size

    def get_data_parallel_world_size(self) -> int:
        return self.replicas

    def get_sequence_data_parallel_group(self) -> Any:
        return self.world.handle

    def get_sequence_data_parallel_rank(self) -> int:
        return self.world.rank

    def get_sequence_data_parallel_world_size(self) -> int:
        return self.world.size

    def get_model_parallel_group(self) -> Any:
        return self._this_rank_alone.handle

    def get_model_parallel_rank(self) -> int:
        return 0

    def get_model_parallel_world_size(self) -> int:
        return 1
