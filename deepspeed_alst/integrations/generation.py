"""Lets a leader that samples for its replica call in the other ranks, so that the generation is sharded."""

import functools
import inspect
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

from deepspeed_alst.batch.fingerprint import fingerprint
from deepspeed_alst.devices import autocast_dtype
from deepspeed_alst.integrations.leader import LeaderRunner
from deepspeed_alst.models.forward.prepared import PreparedModel
from deepspeed_alst.models.points.base import CannotShardGeneration
from deepspeed_alst.models.state import hooks_except_zero3
from deepspeed_alst.parallel.collectives import gather_ints
from deepspeed_alst.runtime.generate import generate_sharded
from deepspeed_alst.runtime.generate_options import check_adapters
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.upstream.transformers import is_own_hook

_POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[1:]


class GroupGeneration:
    """`GroupGeneration` serves the trainer's prepared `models`, which is a live list in the same order on all ranks."""

    def __init__(self, trainer: Any, leader: LeaderRunner, models: Sequence[PreparedModel]) -> None:
        self._trainer = trainer
        self._leader = leader
        self._models = models
        self._generate_on_replica = leader.on_whole_replica(self._generate)

    @contextmanager
    def offered(self, replaces_own_generate: bool) -> Iterator[None]:
        """Inside the block, a leader's `deepspeed_alst.generate` is sharded, and if asked so is `model.generate`."""
        with ExitStack() as stack:
            for prepared in self._models:
                with_group = functools.partial(self._call_in_group, prepared)
                stack.enter_context(patch_attribute(prepared, "generate_with_group", with_group))
                if replaces_own_generate:
                    reroute = functools.partial(self._sharded_if_exact, prepared)
                    stack.enter_context(patch_attribute(prepared, "reroute_generate", reroute))
            yield

    def _sharded_if_exact(
        self, prepared: PreparedModel, unsharded: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        try:
            check_adapters(self._trainer.model)
            return self._call_in_group(prepared, dict(zip(_POSITIONAL, args, strict=False)) | kwargs)
        except CannotShardGeneration as refusal:
            if prepared.has_partitioned_weights():
                raise
            warnings.warn(
                f"One rank of each replica samples alone, and holds the whole KV cache, as {refusal.reason}.",
                stacklevel=1,
            )
        return unsharded(*args, **kwargs)

    def _call_in_group(self, prepared: PreparedModel, arguments: dict[str, Any]) -> Any:
        sent = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in arguments.items()}
        streamer = sent.pop("streamer", None)
        try:
            pickle.dumps([value for value in sent.values() if not isinstance(value, Tensor)])
        except Exception as error:
            raise CannotShardGeneration(
                f"its arguments cannot be sent to the other ranks ({error})", "Define them at the top of a module."
            ) from error
        # TRL gives the leader's model another generation config for the time of a rollout.
        message = self._models.index(prepared), prepared.model.generation_config, sent
        joins_replicas = prepared.has_partitioned_weights()
        return self._generate_on_replica(*message, joins_replicas=joins_replicas, streamer=streamer)

    def _generate(self, index: int, defaults: Any, sent: dict[str, Any], streamer: Any = None) -> Any:
        prepared = self._models[index]
        _check_same_model(prepared)
        arguments = {**sent, "streamer": streamer}
        for name, value in sent.items():
            if isinstance(value, Tensor) and not name.startswith("pixel_values"):
                arguments[name] = value.to(prepared.device)
        with patch_attribute(prepared.model, "generation_config", defaults):
            return generate_sharded(prepared, arguments)


def _check_same_model(prepared: PreparedModel) -> None:
    """Refuses a model that the leader has changed in its rollout, which the other ranks do not run."""
    model, sequence = prepared.model, prepared.mpu.topology.sequence
    first_entries = torch.cat([weight.detach().flatten()[:4].float().cpu() for weight in model.parameters()])
    state = [str(autocast_dtype(prepared.device)), first_entries.tolist(), *map(_state_of, model.modules())]
    group = prepared.mpu.world if prepared.has_partitioned_weights() else sequence
    checksums = gather_ints([fingerprint(state)], group)
    if any(checksum != checksums[rank - rank % sequence.size] for rank, checksum in enumerate(checksums)):
        raise CannotShardGeneration(
            "the rollout has changed the model's mode, adapters, hooks, weights or autocast on one rank only",
            "Make the change on all ranks, or use model.generate.",
        )


def _state_of(module: nn.Module) -> list[Any]:
    hooks = sum(not is_own_hook(hook) for hook in hooks_except_zero3(module).values())
    if not hasattr(type(module), "disable_adapters") or isinstance(module, PreTrainedModel):
        return [module.training, hooks]
    adapters = [getattr(module, name, None) for name in ("disable_adapters", "active_adapters", "scaling")]
    return [module.training, hooks, *adapters]
