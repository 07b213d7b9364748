"""Implements `generate`. Every rank runs transformers' own loop, whose calls of the model are answered sharded."""

import enum
import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from deepspeed_alst.batch.fingerprint import fingerprint
from deepspeed_alst.devices import seeded
from deepspeed_alst.models.forward.cache import ShardedCache
from deepspeed_alst.models.forward.prepared import PreparedModel, prepared_of
from deepspeed_alst.models.points.base import CannotShardGeneration
from deepspeed_alst.models.vision.media import TOKEN_TYPES
from deepspeed_alst.parallel.collectives import gather_or_raise, take_random_state_of_first, tensor_of_first
from deepspeed_alst.runtime.generate_options import GenerateOptions, check_adapters, read_options
from deepspeed_alst.upstream.patching import patch_attribute, temporary_attribute
from deepspeed_alst.zero.hooks import with_only_deepspeed_hooks, without_zero_hooks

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
    # A PEFT model may have defaults of its own.
    defaults = getattr(model, "generation_config", None) or getattr(prepared.model, "generation_config", None)
    with temporary_attribute(prepared.model, "generation_config", defaults):
        if prepared.generate_with_group is not None:
            return prepared.generate_with_group(arguments)
        return generate_sharded(prepared, arguments)


@torch.no_grad()
def generate_sharded(prepared: PreparedModel, arguments: Mapping[str, Any]) -> Any:
    """Implements `generate` for arguments by name. All ranks of the model's group call this."""
    for device in dict.fromkeys([torch.device("cpu"), prepared.device]):
        take_random_state_of_first(prepared.topology.sequence, device)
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
        self._loop_will_call = False
        self._all_have_finished = False

    def run(self, arguments: Mapping[str, Any]) -> Any:
        model, result, checksum = self._prepared.model, None, 0
        try:
            self._options = read_options(model, arguments)
            with self._noting_calls_of_loop():
                result = self._prepared.own_generate(**self._options.for_loop)
            checksum = fingerprint(getattr(result, "sequences", result)[:, -1:])
        except Exception as error:
            if self._all_have_finished:
                raise
            self._own_error = error
        # ZeRO-3's hooks on the model must run as often as on the ranks that go on.
        idle = functools.partial(self._run_passes, _Need.NOTHING, {}, checksum)
        with patch_attribute(model, "forward", idle), with_only_deepspeed_hooks(model):
            while not self._all_have_finished:
                model()
        return result

    def answer(self, call: Mapping[str, Any]) -> CausalLMOutputWithPast:
        """Stands in for the model's forward."""
        self._refuse_calls_of_others()
        self._loop_will_call = False
        if self._cache is not None and call.get("cache") is self._cache:
            logits = self._run_passes(_Need.DECODE, call, fingerprint(call["input_ids"]))
        else:  # Phi-3 also comes here a second time, when its rotary embedding changes.
            logits = self._run_passes(_Need.PREFILL, call, checksum=0)
        assert logits is not None
        # The ranks' kernels may round differently, and all must sample from the very same numbers.
        return CausalLMOutputWithPast(logits=tensor_of_first(logits, self._group), cache=self._cache)

    def free_cache(self) -> None:
        if self._cache is not None:
            self._cache.free()

    @contextmanager
    def _noting_calls_of_loop(self) -> Iterator[None]:
        """The loop prepares the inputs of each of its calls, which tells them from anyone else's."""
        prepare_inputs = self._prepared.model.prepare_inputs_for_generation

        @functools.wraps(prepare_inputs)
        def note_and_prepare(*args: Any, **kwargs: Any) -> Any:
            self._loop_will_call = True
            return prepare_inputs(*args, **kwargs)

        with (
            patch_attribute(self._prepared.model, "prepare_inputs_for_generation", note_and_prepare),
            # The refusal must come before ZeRO-3's hook, in which the other replicas would not join.
            self._prepared.model.register_forward_pre_hook(self._refuse_calls_of_others, prepend=True),
        ):
            yield

    def _refuse_calls_of_others(self, *hook_arguments: Any) -> None:
        if not self._loop_will_call:
            raise CannotShardGeneration(
                "a logits processor, a stopping criterion or a streamer calls the model", "Give it a model of its own."
            )

    def _run_passes(self, need: _Need, call: Mapping[str, Any], checksum: int) -> Tensor | None:
        """Runs the passes that any peer needs, and returns the logits of the one that this rank needs."""
        logits = None
        try:
            needs = self._meet(need, checksum)
            if need is _Need.DECODE:
                logits = self._decode(call)
            elif _Need.DECODE in needs:
                self._decode(None)
            if need is _Need.PREFILL:
                logits = self._prefill(call)
            elif _Need.PREFILL in needs:
                idle_cache = ShardedCache(copies=1)
                self._read_prompts({"input_ids": self._any_tokens(1)}, idle_cache)
                idle_cache.free()
        except Exception:
            self._all_have_finished = True  # The other ranks raise too, or else are beyond reach.
            raise
        self._all_have_finished = needs == {_Need.NOTHING}
        return logits

    def _meet(self, need: _Need, checksum: int) -> set[_Need]:
        """Returns the needs of all peers. It raises on all if one has failed, or if a group's loops have parted."""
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
