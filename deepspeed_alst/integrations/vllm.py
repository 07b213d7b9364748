"""Runs TRL's vLLM back end beside sequence parallelism, in its server mode and in its colocate mode.

TRL's `VLLMGeneration` expects every rank to call it with prompts of its own. So it is shown the real ranks, and a
replica's prompts are dealt out among its ranks. Each prompt is then sampled once.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from accelerate.utils import is_peft_model
from transformers import PreTrainedConfig

from deepspeed_alst.integrations.leader import LeaderRunner
from deepspeed_alst.integrations.replicas import Replicas
from deepspeed_alst.integrations.vllm_server import connect
from deepspeed_alst.parallel.collectives import (
    gather_objects,
    gather_or_raise,
    raise_on_all_ranks,
    share_first,
    take_random_state_of_first,
)
from deepspeed_alst.parallel.groups import Group, strided_group, world_group
from deepspeed_alst.upstream import trl
from deepspeed_alst.upstream.patching import wrap_method

_SHARE_OF_DDP_TIMEOUT = 0.9  # A request must fail before the ranks that wait for it do.


def start_vllm(args: Any, replicas: Replicas, generation_class: Callable[..., Any], **options: Any) -> Any:
    """Takes the place of `VLLMGeneration(**options)` in a trainer's constructor. All ranks call this."""
    options["accelerator"] = _CountingRanks(options["accelerator"])
    if options["mode"] == "colocate":
        rows_of_replica = options["max_num_seqs"] // options["tensor_parallel_size"]
        if args.vllm_tensor_parallel_size == 1:
            args.vllm_tensor_parallel_size = largest_engine(options["model"].config, replicas.members.size)
        options["tensor_parallel_size"] = args.vllm_tensor_parallel_size
        options["max_num_seqs"] = math.ceil(rows_of_replica / replicas.members.size) * args.vllm_tensor_parallel_size
    connect_in_time = functools.partial(connect, request_seconds=_SHARE_OF_DDP_TIMEOUT * args.ddp_timeout)
    with raise_on_all_ranks(world_group()), trl.vllm_client_wrapped(connect_in_time):
        return generation_class(**options)


def largest_engine(config: PreTrainedConfig, size: int) -> int:
    """Returns the largest divisor of `size` among which vLLM can split the model's heads."""
    text_config = config.get_text_config()
    heads = getattr(text_config, "num_attention_heads", size)
    kv_heads = getattr(text_config, "num_key_value_heads", None) or heads
    common = math.gcd(heads, size)
    divisors = [ranks for ranks in range(1, common + 1) if common % ranks == 0]
    return max(ranks for ranks in divisors if kv_heads % ranks == 0 or ranks % kv_heads == 0)


class VllmOnReplicas:
    """`VllmOnReplicas` has all ranks of a replica join its leader's calls of a `VLLMGeneration`."""

    def __init__(self, generation: Any, replicas: Replicas, leader: LeaderRunner) -> None:
        self._generation = generation
        self._members = replicas.members
        self._has_server = generation.mode == "server"
        self._own_generate = generation.generate
        self._own_sync_weights = generation.sync_weights
        self._engine = Group() if self._has_server else strided_group(generation.tensor_parallel_size)
        self._samples_in_step = self._has_server or _engines_wait_for_each_other(generation, replicas.members.size)
        self._generate_on_replica = leader.on_whole_replica(self._generate)
        self._sync_weights_on_replica = leader.on_whole_replica(self._sync_weights)

    def install(self) -> None:
        """Patches the `VLLMGeneration` instance, for good."""
        generation = self._generation
        generation.generate = self._call_generate
        generation.sync_weights = functools.partial(self._sync_weights_on_replica, joins_replicas=True)
        if hasattr(generation, "vllm_client"):
            wrap_method(generation.vllm_client, "update_named_params", _send_or_drain)

    def _call_generate(self, prompts: list[Any], images: Any, num_generations: int, profiler: Any = None) -> Any:
        message = prompts, images, num_generations
        return self._generate_on_replica(*message, joins_replicas=self._samples_in_step, profiler=profiler)

    def _generate(self, prompts: list[Any], images: Any, num_generations: int, profiler: Any = None) -> tuple[Any, ...]:
        share = math.ceil(len(prompts) / self._members.size)
        own = slice(self._members.rank * share, (self._members.rank + 1) * share)
        own_images = None if images is None else images[own]
        sample = functools.partial(self._own_generate, prompts[own], own_images, num_generations, profiler)
        result = _with_errors_of_first_rank(sample) if self._has_server else self._on_engine(sample)
        return tuple(map(_joined, zip(*gather_objects(result, self._members), strict=True)))

    def _on_engine(self, sample: Callable[[], Any]) -> Any:
        # Each rank of an engine samples for itself, from these generators. Only a leader's rewards draw from them.
        np.random.set_state(share_first(np.random.get_state(), self._engine))
        device = self._generation.accelerator.device
        if device.type != "cpu":
            take_random_state_of_first(self._engine, device)
        result = error = None
        try:
            result = sample()
        except ValueError as refusal:  # One of a replica's engines may have refused a prompt.
            error = refusal
        gather_or_raise(self._members, error)
        return result

    def _sync_weights(self) -> None:
        with raise_on_all_ranks(world_group()) if self._has_server else nullcontext():
            self._own_sync_weights()


def _engines_wait_for_each_other(generation: Any, size: int) -> bool:
    """Tells whether a colocated `generate` has a collective beyond its replica."""
    ranks = generation.tensor_parallel_size
    spans_replicas = size % ranks != 0
    has_barrier = ranks > 1 and is_peft_model(generation.model)
    gathers_weights = generation.enable_sleep_mode and generation.accelerator.state.deepspeed_plugin.zero_stage == 3
    return spans_replicas or has_barrier or gathers_weights


class _CountingRanks:
    """Shows the trainer's accelerator, which counts replicas, as one that counts ranks."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self.num_processes = world_group().size
        self.process_index = world_group().rank

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def wait_for_everyone(self) -> None:
        """Does nothing, as a rank that has failed would not come. The ranks meet to share their errors instead."""


def _with_errors_of_first_rank(sample: Callable[[], Any]) -> Any:
    """Only the first rank asks the server. The others wait for its broadcast, and learn of its error there."""
    has_met = False

    def meet_and_broadcast(broadcast: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal has_met
        has_met = True
        gather_or_raise(world_group(), None)
        return broadcast(*args, **kwargs)

    try:
        with trl.vllm_broadcast_wrapped(meet_and_broadcast):
            return sample()
    except Exception as error:
        if not has_met:
            gather_or_raise(world_group(), error)
        raise


def _send_or_drain(send: Callable[..., None], metadata: Any, named_weights: Iterator[Any]) -> None:
    """Goes through all weights even if the server fails, as the other ranks wait in ZeRO-3's gather of each."""
    try:
        send(metadata, named_weights)
    finally:
        for _ in named_weights:
            pass


def _joined(by_rank: Sequence[list[Any] | None]) -> list[Any] | None:
    lists = [items for items in by_rank if items is not None]
    if len(lists) < len(by_rank):
        return None
    return list(itertools.chain.from_iterable(lists))
