"""TRL's trainers that sample. A replica's first rank samples and scores as its one device would, and tells the rest."""

import collections
import copy
import functools
import pickle
import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.devices import seeded
from deepspeed_alst.integrations.accelerator import Replicas
from deepspeed_alst.models.forward.prepared import PreparedModel
from deepspeed_alst.parallel.collectives import gather_or_raise, share_first
from deepspeed_alst.parallel.groups import world_group
from deepspeed_alst.upstream import trl
from deepspeed_alst.upstream.patching import patch_attribute, require
from deepspeed_alst.zero.hooks import without_zero_hooks


class Sampling:
    """`models` are the trainer's prepared models. The list may grow."""

    def __init__(self, trainer: Any, replicas: Replicas, models: Sequence[PreparedModel]) -> None:
        self._trainer, self._replicas, self._models = trainer, replicas, models
        self._passes: collections.Counter[int] = collections.Counter()
        self._stopped, self._has_prompts = False, True
        self._scoring: dict[type, type] = {}

    def take_over_rollouts(self) -> None:
        """For GRPO, RLOO and Distillation."""
        trainer = self._trainer
        trl.wrap_method(trainer, trl.ROLL_OUT, self._roll_out)
        trl.wrap_method(trainer, trl.GENERATE, self._generate)
        if hasattr(trainer, "reward_funcs"):
            trl.wrap_method(trainer, trl.REWARDS, self._rewards)
        elif kinds := require(trainer, trl.SCORING_ENVIRONMENTS):
            self._scoring = {kind: type(kind.__name__, (_Scored,), {}) for kind in kinds}
            setattr(trainer, trl.SCORING_ENVIRONMENTS, list(self._scoring.values()))
        if self._replicas.members.rank and getattr(trainer, "environment_factories", None):
            trl.replace_environments(trainer, _IdleEnvironment)

    def take_over_gkd(self) -> None:
        trl.wrap_method(self._trainer, trl.MAYBE_GENERATE, self._with_one_coin)
        trl.wrap_method(self._trainer, "generate_on_policy_outputs", self._generate_tensors)

    def as_on_one_device(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wraps a model's forward. It counts left padding in positions, and leaves the sampler's random numbers."""
        ids, mask = kwargs.get("input_ids"), kwargs.get("attention_mask")
        if isinstance(ids, Tensor) and isinstance(mask, Tensor) and mask.shape == ids.shape:
            kwargs.setdefault("position_ids", torch.arange(ids.shape[1], device=ids.device)[None])
        step = self._trainer.state.global_step
        self._passes = collections.Counter({step: self._passes[step] + 1})
        with seeded(torch.device("cpu"), hash((self._trainer.args.seed, step, self._passes[step])) % 2**63):
            return forward(*args, **kwargs)

    def _roll_out(self, roll_out: Callable[..., Any], *args: Any) -> Any:
        with ExitStack() as stack:
            stack.enter_context(trl.replaced(type(self._trainer), "gather", self._replicas.gather))
            stack.enter_context(trl.replaced(type(self._trainer), "gather_object", self._replicas.gather_object))
            self._has_prompts = False
            try:
                return roll_out(*args)
            except Exception as error:
                if not self._has_prompts:  # An environment failed, on a first rank alone.
                    gather_or_raise(world_group(), error)
                raise

    def _generate(self, generate: Callable[..., Any], prompts: Any) -> Any:
        if not self._has_prompts:
            self._has_prompts = True
            gather_or_raise(world_group(), None)
        if getattr(self._trainer, "environment_factories", None):  # Their observations are part of the prompts.
            prompts[:] = share_first(prompts, self._replicas.members)
        with trl.weights_gathered(self._trainer):
            outcome = self._attempt(functools.partial(generate, prompts))
        # The dict holds a rollout's extra fields. Only reward functions read those, and they may not pickle.
        result = self._share(*outcome, lambda result: [{} if isinstance(part, dict) else part for part in result])
        if self._scoring:
            self._score_environments()
        return result

    def _score_environments(self) -> None:
        """Distillation asks them for rewards on every rank, so it gets stand-ins with the first rank's answers."""
        trainer, kinds, stand_ins = self._trainer, list(self._scoring), list(self._scoring.values())

        def ask() -> list[Any]:
            return [
                (kinds.index(type(each)), each.get_reward()) if type(each) in kinds else None
                for each in trainer.environments
            ]

        trainer.environments = [each and stand_ins[each[0]](each[1]) for each in self._share(*self._attempt(ask))]

    def _rewards(self, calculate: Callable[..., Tensor], *args: Any) -> Tensor:
        """Reward models run sharded. Functions run once, as they may be random or paid for."""
        trainer = self._trainer

        def of_kind(models: bool) -> Tensor:
            chosen = [each if isinstance(each, nn.Module) == models else _no_reward for each in trainer.reward_funcs]
            with patch_attribute(trainer, "reward_funcs", chosen), trl.replaced(type(trainer), "gather", Tensor.cpu):
                return calculate(*args)

        rewards = of_kind(True) + self._share(*self._attempt(lambda: of_kind(False)))
        return self._replicas.gather(rewards.to(trainer.accelerator.device))

    def _with_one_coin(self, maybe_generate: Callable[..., Any], inputs: Any) -> Any:
        random.setstate(share_first(random.getstate(), world_group()))
        return maybe_generate(inputs)

    def _generate_tensors(self, generate: Callable[..., Any], *args: Any) -> list[Tensor]:
        tensors = self._share(*self._attempt(lambda: [each.cpu() for each in generate(*args)]))
        return [each.to(self._trainer.accelerator.device) for each in tensors]

    def _attempt(self, work: Callable[[], Any]) -> tuple[Any, Exception | None]:
        """Its result or its error, on a replica's first rank. An error stops other replicas at their next gather."""
        if self._replicas.members.rank:
            return None, None
        result, error, self._stopped = None, None, False
        with ExitStack() as stack:
            stack.enter_context(patch_attribute(self._replicas, "before", self._check_others))
            # One of ZeRO-3's hooks stays while weights are gathered, and it would wait for all ranks.
            stack.enter_context(without_zero_hooks([self._trainer.model, *(each.model for each in self._models)]))
            for model in self._models:
                stack.enter_context(patch_attribute(model, "is_alone", True))
            try:
                result = work()
            except Exception as caught:
                error = caught
        if not self._stopped:
            with suppress(Exception):  # `_share` raises it.
                gather_or_raise(self._replicas.peers, error)
        return result, error

    def _check_others(self) -> None:
        self._stopped = True
        gather_or_raise(self._replicas.peers, None)
        self._stopped = False

    def _share(self, result: Any, error: Exception | None, for_others: Callable[[Any], Any] = copy.copy) -> Any:
        """Collective. With the result go the metrics, and the random state by which TRL then shuffles the batch."""
        message, is_first = b"", not self._replicas.members.rank
        if is_first and error is None:
            try:
                message = pickle.dumps((for_others(result), trl.records_of(self._trainer), torch.get_rng_state()))
            except Exception as caught:
                error = caught
        gather_or_raise(world_group(), error)
        message = share_first(message, self._replicas.members)
        if not is_first:
            result, records, state = pickle.loads(message)
            trl.set_records(self._trainer, records)
            torch.set_rng_state(state)
        return result


class _IdleEnvironment:
    def reset(self, **row: Any) -> None:
        pass


class _Scored:
    def __init__(self, reward: float | None) -> None:
        self.get_reward = lambda: reward


def _no_reward(prompts: Sequence[Any], **more: Any) -> list[float]:
    return [0.0] * len(prompts)
