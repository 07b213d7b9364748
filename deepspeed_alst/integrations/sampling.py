"""Adapts the TRL trainers that sample from a model.

A replica's first rank, its leader, runs the rollout as the replica's one device would, and the other ranks get the
result. They join the leader only to generate.
"""

import functools
import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from deepspeed_alst.devices import seeded
from deepspeed_alst.integrations.generation import GroupGeneration
from deepspeed_alst.integrations.leader import LeaderRunner
from deepspeed_alst.integrations.replicas import Replicas
from deepspeed_alst.parallel.collectives import gather_or_raise, share_first
from deepspeed_alst.parallel.groups import world_group
from deepspeed_alst.upstream import trl


class OneDeviceForward:
    """A `OneDeviceForward` wraps the forward of a sampling trainer's models, so that they act as on one device.

    Left padding counts in the positions, as it does in a plain model. Each pass also draws its random numbers from a
    seed of its own, which leaves the sampler's random stream untouched.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._step: int | None = None
        self._passes_in_step = 0

    def __call__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        ids, mask = kwargs.get("input_ids"), kwargs.get("attention_mask")
        if isinstance(ids, Tensor) and isinstance(mask, Tensor) and mask.shape == ids.shape:
            kwargs.setdefault("position_ids", torch.arange(ids.shape[1], device=ids.device)[None])
        with seeded(torch.device("cpu"), self._next_seed()):
            return forward(*args, **kwargs)

    def _next_seed(self) -> int:
        """Returns a seed that depends on the step and the pass within it, so that a resumed run draws the same."""
        step = self._trainer.state.global_step
        if step != self._step:
            self._step = step
            self._passes_in_step = 0
        self._passes_in_step += 1
        return hash((self._trainer.args.seed, step, self._passes_in_step)) % 2**63


def adapt_gkd_sampling(trainer: Any, leader: LeaderRunner, generation: GroupGeneration) -> None:
    """Makes all ranks of a `GKDTrainer` agree on whether to sample a batch, and has the leaders lead the sampling."""

    def choose_alike(choose: Callable[..., Any], inputs: Any) -> Any:
        random.setstate(share_first(random.getstate(), world_group()))
        return choose(inputs)

    def generate_on_leader(generate: Callable[..., Any], *args: Any) -> list[Tensor]:
        with generation.offered(replaces_own_generate=True):
            tensors = leader.run(lambda: [tensor.cpu() for tensor in generate(*args)])
        return [tensor.to(trainer.accelerator.device) for tensor in tensors]

    trl.wrap_gkd_sampling_choice(trainer, choose_alike)
    trl.wrap_gkd_generation(trainer, generate_on_leader)


class Rollouts:
    """`Rollouts` adapts the rollouts of GRPO, RLOO and Distillation.

    In a rollout the trainer resets its environments, samples completions, and computes their rewards. Those three
    steps run on the leaders. The rest, such as reward models and log-probabilities, runs sharded on all ranks.
    """

    def __init__(self, trainer: Any, replicas: Replicas, leader: LeaderRunner, generation: GroupGeneration) -> None:
        self._generation = generation
        self._trainer = trainer
        self._replicas = replicas
        self._leader = leader
        self._has_environments = bool(getattr(trainer, "environment_factories", None))
        self._is_resetting_environments = False
        # Distillation logs the rewards of these environment classes. Each has a stand-in class at the same index.
        self._scoring_classes: list[type] = []
        self._stand_in_classes: list[type] = []

    def install(self) -> None:
        """Patches the trainer instance, for good."""
        trainer = self._trainer
        trl.wrap_rollout(trainer, self._roll_out)
        trl.wrap_generation(trainer, self._generate)
        if hasattr(trainer, "reward_funcs"):
            trl.wrap_reward_calculation(trainer, self._calculate_rewards)
        else:
            self._scoring_classes = trl.scoring_environment_classes(trainer)
            # A stand-in has its original's name, under which the trainer logs the reward.
            self._stand_in_classes = [type(cls.__name__, (_ScoredEnvironment,), {}) for cls in self._scoring_classes]
            trl.set_scoring_environment_classes(trainer, self._stand_in_classes)
        if self._has_environments and not self._replicas.is_leader:
            trl.replace_environment_factories(trainer, _IdleEnvironment)

    def _roll_out(self, roll_out: Callable[..., Any], *args: Any) -> Any:
        trainer_class = type(self._trainer)
        self._is_resetting_environments = True
        with (
            trl.gather_replaced(trainer_class, self._replicas.gather),
            trl.gather_object_replaced(trainer_class, self._replicas.gather_object),
        ):
            try:
                return roll_out(*args)
            except Exception as error:
                if self._is_resetting_environments:
                    # Only a leader has real environments. The other ranks wait for this news in `_generate`.
                    gather_or_raise(world_group(), error)
                raise

    def _generate(self, generate: Callable[..., Any], prompts: Any) -> Any:
        if self._is_resetting_environments:
            self._is_resetting_environments = False
            gather_or_raise(world_group(), None)
        if self._has_environments:  # The leader's environments have added their observations to its prompts.
            prompts[:] = share_first(prompts, self._replicas.members)
        # vLLM gathers the weights that it is sent itself. A `rollout_func` may rely on an unsharded `model.generate`.
        gathering = nullcontext() if self._trainer.args.use_vllm else trl.weights_gathered(self._trainer)
        has_own_rollout = getattr(self._trainer, "rollout_func", None) is not None
        with gathering, self._generation.offered(replaces_own_generate=not has_own_rollout):
            outcome = self._leader.attempt(functools.partial(generate, prompts))
        result = self._leader.share(outcome, for_other_ranks=_without_extra_fields)
        if self._scoring_classes:
            self._replace_environments_by_their_rewards()
        return result

    def _replace_environments_by_their_rewards(self) -> None:
        """Gives every rank stand-ins with the leader's rewards, since Distillation calls `get_reward` on all ranks."""
        stand_ins: list[Any] = []
        for class_index, reward in self._leader.run(self._environment_rewards):
            if class_index is None:
                stand_ins.append(None)
            else:
                stand_ins.append(self._stand_in_classes[class_index](reward))
        trl.set_environments(self._trainer, stand_ins)

    def _environment_rewards(self) -> list[tuple[int | None, float | None]]:
        """Returns each environment's index in the scoring classes and its reward, or two Nones if it has no reward."""
        rewards: list[tuple[int | None, float | None]] = []
        for environment in self._trainer.environments:
            if type(environment) in self._scoring_classes:
                rewards.append((self._scoring_classes.index(type(environment)), environment.get_reward()))
            else:
                rewards.append((None, None))
        return rewards

    def _calculate_rewards(self, calculate: Callable[..., Tensor], *args: Any) -> Tensor:
        """Returns the rewards of all replicas, shaped `[completions, reward functions]`.

        Reward models run sharded. Reward functions run on the leader alone, because they may be random or paid for.
        """
        trainer = self._trainer

        def rewards_from(scorers: list[Any]) -> Tensor:
            # The trainer ends by gathering the rewards. That step only moves them here, and one gather follows below.
            with trl.reward_functions_replaced(trainer, scorers), trl.gather_replaced(type(trainer), Tensor.cpu):
                return calculate(*args)

        models = [scorer if isinstance(scorer, nn.Module) else _zero_reward for scorer in trainer.reward_funcs]
        functions = [_zero_reward if isinstance(scorer, nn.Module) else scorer for scorer in trainer.reward_funcs]
        rewards = rewards_from(models) + self._leader.run(lambda: rewards_from(functions))
        return self._replicas.gather(rewards.to(trainer.accelerator.device))


class _IdleEnvironment:
    """The ranks other than the leader have this in place of each real environment."""

    def reset(self, **row: Any) -> None:
        pass


class _ScoredEnvironment:
    """This stand-in for an environment repeats the reward that the leader's real environment gave."""

    def __init__(self, reward: float | None) -> None:
        self._reward = reward

    def get_reward(self) -> float | None:
        return self._reward


def _without_extra_fields(generated: Sequence[Any]) -> list[Any]:
    """Empties the dict of a rollout's extra fields, which only reward functions read and which may not pickle."""
    return [{} if isinstance(part, dict) else part for part in generated]


def _zero_reward(prompts: Sequence[Any], **other_columns: Any) -> list[float]:
    return [0.0] * len(prompts)
