"""Implements `generate`. Every rank runs transformers' own loop, whose calls of the model are answered sharded."""

import enum
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from deepspeed_alst.batch.fingerprint import fingerprint
from deepspeed_alst.devices import seeded
from deepspeed_alst.models.forward.cache import ShardedCache
from deepspeed_alst.models.forward.prepared import PreparedModel, prepared_of
from deepspeed_alst.models.vision.media import TOKEN_TYPES
from deepspeed_alst.parallel.collectives import gather_or_raise, share_first, tensor_of_first
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.runtime.generate_options import GenerateOptions, check_adapters, read_options
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.zero.hooks import without_zero_hooks

# The loop completes these arguments, and repeats them for each row of a prompt.
_BY_ROW = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", *TOKEN_TYPES)


def generate(
    model: nn.Module, inputs: Tensor | None = None, generation_config: GenerationConfig | None = None, **kwargs: Any
) -> Any:
    """Returns what `model.generate` would on one device, from a prompt and a KV cache that are sharded.

    Every rank of a group calls this with the same arguments, and takes over the random state of the group's first rank.
    While ZeRO-3 has partitioned the weights, all replicas must call it together. An output with
    `return_dict_in_generate` has no cache.

    Args:
        model: A prepared model, or an engine or PEFT model around one.
        inputs: The prompts' token ids, padded on the left. Like all further arguments, it is that of `model.generate`.
        generation_config: The defaults for the options among the further arguments.
    """
    prepared = prepared_of(model)
    check_adapters(model)
    arguments = {"inputs": inputs, "generation_config": generation_config, **kwargs}
    if prepared.generate_with_group is not None:
        return prepared.generate_with_group(arguments)
    return generate_sharded(prepared, arguments)


@torch.no_grad()
def generate_sharded(prepared: PreparedModel, arguments: Mapping[str, Any]) -> Any:
    """Implements `generate` for arguments by name. All ranks of the model's group call this."""
    _take_random_state_of_first(prepared.topology.sequence, prepared.device)
    generation = _Generation(prepared)
    with ExitStack() as stack:
        if not generation.joins_replicas:
            stack.enter_context(without_zero_hooks([prepared.model]))
        stack.enter_context(patch_attribute(prepared, "answer_generation", generation.answer))
        stack.callback(generation.free_cache)
        result = generation.run(arguments)
    if isinstance(result, Mapping) and "cache" in result:
        return type(result)(**{name: value for name, value in result.items() if name != "cache"})
    return result


class _Need(enum.IntEnum):
    """Says what a rank's loop needs next."""

    NOTHING = 0
    PREFILL = 1
    DECODE = 2


class _Generation:
    """Answers the calls of the model in one `generate`. The ranks meet before each, to share errors and their needs.

    ZeRO-3 gathers weights over all ranks. So there the meeting `joins_replicas`, and a replica runs every kind of pass
    that any other needs.
    """

    _options: GenerateOptions

    def __init__(self, prepared: PreparedModel) -> None:
        self._prepared = prepared
        self._group = prepared.topology.sequence
        self.joins_replicas = prepared.has_partitioned_weights() and not prepared.is_alone
        self._peers = prepared.mpu.world if self.joins_replicas else self._group
        self._cache: ShardedCache | None = None
        self._latest_call: Mapping[str, Any] = {}
        self._own_error: Exception | None = None
        self._has_finished = False
        self._all_have_finished = False

    def run(self, arguments: Mapping[str, Any]) -> Any:
        result = None
        try:
            self._options = read_options(self._prepared.model, arguments)
            result = self._prepared.own_generate(**self._options.for_loop)
        except Exception as error:
            if self._all_have_finished:
                raise
            self._own_error = error
        self._has_finished = True
        while not self._all_have_finished:
            call = {"input_ids": self._any_tokens(1)}
            if self.joins_replicas:  # ZeRO-3's hooks on the model must run as often as on the other ranks.
                self._prepared.model(**call)
            else:
                self.answer(call)
        return result

    def answer(self, call: Mapping[str, Any]) -> CausalLMOutputWithPast:
        """Stands in for the model's forward."""
        try:
            need = self._need_of(call)
            needs = self._meet(need, call)
            logits = None
            if _Need.DECODE in needs:
                logits = self._decode(call if need is _Need.DECODE else None)
            if need is _Need.PREFILL:
                logits = self._prefill(call)
            elif _Need.PREFILL in needs:
                idle_cache = ShardedCache(copies=1)
                self._read_prompts({"input_ids": self._any_tokens(1)}, idle_cache)
                idle_cache.free()
        except Exception:
            self._all_have_finished = True  # The meeting and the passes raise on all ranks.
            raise
        self._all_have_finished = needs == {_Need.NOTHING}
        if need is _Need.NOTHING:
            return CausalLMOutputWithPast()
        assert logits is not None
        # The ranks' kernels may round differently, and all must sample from the very same numbers.
        return CausalLMOutputWithPast(logits=tensor_of_first(logits, self._group), cache=self._cache)

    def free_cache(self) -> None:
        if self._cache is not None:
            self._cache.free()

    def _need_of(self, call: Mapping[str, Any]) -> _Need:
        if self._has_finished:
            return _Need.NOTHING
        if self._cache is not None and call.get("cache") is self._cache:
            return _Need.DECODE
        return _Need.PREFILL  # Phi-3 also comes here a second time, when its rotary embedding changes.

    def _meet(self, need: _Need, call: Mapping[str, Any]) -> set[_Need]:
        """Returns the needs of all peers. It raises on all if one has failed, or if a group's loops have parted."""
        checksum = fingerprint(call["input_ids"]) if need is _Need.DECODE else 0
        reports = gather_or_raise(self._peers, self._own_error, [need, checksum])
        for rank, report in enumerate(reports):
            first = rank - rank % self._group.size
            if report != reports[first]:
                raise ValueError(
                    f"Ranks {self._peers.ranks[first]} and {self._peers.ranks[rank]} share a sequence, but picked "
                    "different tokens or stopped at different ones. Give every rank of a group the same arguments, "
                    "with logits processors and stopping criteria that act alike on all."
                )
        return {_Need(need) for need, _ in reports}

    def _prefill(self, call: Mapping[str, Any]) -> Tensor:
        copies = self._options.copies if self._cache is None else 1
        prompts = {name: value for name, value in self._options.for_model.items() if name not in _BY_ROW}
        for name in _BY_ROW:
            if call.get(name) is not None:
                has_axes = name == "position_ids" and call[name].dim() == 3
                prompts[name] = call[name][:, ::copies] if has_axes else call[name][::copies]
        self.free_cache()
        self._cache = ShardedCache(copies)
        logits = self._read_prompts(prompts, self._cache)
        self._latest_call = {"input_ids": self._any_tokens(len(logits) * copies)}
        return logits.repeat_interleave(copies, 0)

    def _read_prompts(self, call: Mapping[str, Any], cache: ShardedCache) -> Tensor:
        with seeded(self._prepared.device, 0):  # A sharded pass draws seeds, which must not move the sampler's stream.
            return self._prepared.prefill({**call, "logits_to_keep": 1}, cache, self.joins_replicas)

    def _decode(self, call: Mapping[str, Any] | None) -> Tensor:
        """Without a call it repeats the latest, whose positions the model is sure to have, for the other replicas."""
        assert self._cache is not None
        if call is not None:
            self._latest_call = {name: call.get(name) for name in _BY_ROW}
        return self._prepared.decode(self._latest_call, self._cache)

    def _any_tokens(self, rows: int) -> Tensor:
        return torch.zeros(rows, 1, dtype=torch.long, device=self._prepared.device)


def _take_random_state_of_first(group: Group, device: torch.device) -> None:
    torch.set_rng_state(share_first(torch.get_rng_state(), group))
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.set_rng_state(share_first(module.get_rng_state(device), group), device)
