"""Lists the trainers and options of TRL that are exact, and gives each trainer what it needs to be exact."""

import copy
import functools
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import deepspeed
from accelerate.utils import set_seed
from torch import nn

from deepspeed_alst.config import SECTION, Settings, load_config, zero_stage
from deepspeed_alst.integrations.distillation import distillation_loss
from deepspeed_alst.integrations.fused_head import FusedHead
from deepspeed_alst.integrations.generation import GroupGeneration
from deepspeed_alst.integrations.grouping import keep_groups_together
from deepspeed_alst.integrations.leader import LeaderRunner
from deepspeed_alst.integrations.replicas import Replicas
from deepspeed_alst.integrations.sampling import OneDeviceForward, Rollouts, adapt_gkd_sampling
from deepspeed_alst.integrations.vllm import VllmOnReplicas, start_vllm
from deepspeed_alst.models.forward.prepared import PreparedModel, prepared_of
from deepspeed_alst.models.structure.parts import language_model
from deepspeed_alst.runtime.prepare import prepare
from deepspeed_alst.upstream import trl
from deepspeed_alst.upstream.deepspeed import initialize_redirected

# Subclasses of these trainers may count processes themselves, so their accelerator goes on counting ranks.
_COUNTING_RANKS = ("SFTTrainer", "ORPOTrainer", "CPOTrainer")
_WITH_GROUPS = ("GRPOTrainer", "GMPOTrainer", "RLOOTrainer")
_WITH_ROLLOUTS = (*_WITH_GROUPS, "DistillationTrainer")
_WITH_ANY_LOSS_REDUCTION = ("ORPOTrainer", "CPOTrainer")
EXACT_TRAINERS = (*_COUNTING_RANKS, *_WITH_ROLLOUTS, "DPOTrainer", "KTOTrainer", "RewardTrainer", "GKDTrainer")


class TrlSupport:
    """`TrlSupport` adapts one of TRL's trainers for `SequenceParallelMixin`. For any other trainer it does nothing.

    `counts_replicas` tells whether the trainer's accelerator must count a replica as one process, and `samples` tells
    whether the trainer generates text.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._names = trl.trainer_names(type(trainer))
        for name in self._names:
            if name not in EXACT_TRAINERS:
                raise ValueError(
                    f"TRL's {name} cannot be combined with {SECTION}. These can: {', '.join(EXACT_TRAINERS)}."
                )
        self._has_rollouts = any(name in _WITH_ROLLOUTS for name in self._names)
        self.counts_replicas = any(name not in _COUNTING_RANKS for name in self._names)
        self.samples = self._has_rollouts or "GKDTrainer" in self._names
        self._one_device_forward = OneDeviceForward(trainer)
        self._fused_heads: dict[nn.Module, FusedHead] = {}
        self._models: list[PreparedModel] = []

    @contextmanager
    def during_construction(self) -> Iterator[None]:
        """Patches the functions that the trainer's constructor calls, inside the block."""
        trainer_class = type(self._trainer)
        with (
            trl.fused_heads_recorded(trainer_class, self._record_fused_head),
            trl.set_seed_replaced(trainer_class, self._set_seed_by_replica),
            trl.vllm_generation_wrapped(trainer_class, self._start_vllm),
            self.sharding_frozen_models(),
        ):
            yield

    def sharding_frozen_models(self) -> AbstractContextManager[None]:
        """Prepares each reference, teacher or reward model for which the trainer starts an engine inside the block."""
        return trl.prepare_deepspeed_wrapped(type(self._trainer), self._start_frozen_engine)

    def adapt_arguments(self, args: Any, settings: Settings, replicas: Replicas) -> None:
        """Raises `ValueError` for an option that cannot be exact, and sizes the rollouts by replicas."""
        reduces_loss_itself = any(name not in _WITH_ANY_LOSS_REDUCTION for name in self._names)
        if reduces_loss_itself and settings.loss_reduction != "token":
            raise ValueError(f'TRL reduces the loss itself. Set {SECTION}.loss_reduction to "token".')
        self._replicas = replicas
        if getattr(args, "use_transformers_continuous_batching", False):
            raise ValueError(f"use_transformers_continuous_batching cannot be combined with {SECTION}. Remove it.")
        uses_autocast = load_config(args.deepspeed).get("torch_autocast", {}).get("enabled")
        if getattr(args, "cast_lm_head_to_fp32", False) and uses_autocast:
            raise ValueError("cast_lm_head_to_fp32 cannot be combined with the config's torch_autocast. Remove one.")
        if self._has_rollouts and hasattr(args, "steps_per_generation"):
            size_rollouts_by_replicas(args, replicas.count)

    def adapt_trainer(self, settings: Settings, replicas: Replicas) -> None:
        """Takes over the sampling and the distillation loss of the trainer, once it has been constructed."""
        trainer = self._trainer
        if self.samples:
            leader = LeaderRunner(trainer, replicas, self._models)
            generation = GroupGeneration(trainer, leader, self._models)
            if not self._has_rollouts:
                adapt_gkd_sampling(trainer, leader, generation)
            else:
                Rollouts(trainer, replicas, leader, generation).install()
                if trainer.args.use_vllm:
                    VllmOnReplicas(trainer.vllm_generation, replicas, leader).install()
                elif replicas.count > 1:
                    _refuse_tools_with_partitioned_weights(trainer)
        if settings.share_prefixes and any(name in _WITH_GROUPS for name in self._names):
            keep_groups_together(trainer)
        if "DistillationTrainer" in self._names:
            trl.replace_distillation_loss(trainer, functools.partial(distillation_loss, trainer))

    def check_model(self, module: nn.Module) -> None:
        """Refuses a model whose fused head another trainer added, since that head's options are unknown."""
        model = language_model(module)
        if trl.has_fused_head(model.forward) and model not in self._fused_heads:
            raise ValueError("The model has TRL's fused head, which this trainer did not add. Give it a fresh model.")

    def adapt_model(self, module: nn.Module) -> None:
        """Wraps the forward of a model that has just been prepared, as this trainer needs it."""
        model = language_model(module)
        if any(prepared.model is model for prepared in self._models):
            # The model was prepared again, as after precomputing reference log-probabilities. Its wrappers remain.
            self._models[:] = [prepared_of(prepared.model) for prepared in self._models]
            return
        self._models.append(prepared_of(model))
        if self.samples:
            _wrap_forward(model, self._one_device_forward)
        if model in self._fused_heads:
            _wrap_forward(model, self._fused_heads[model])

    def can_tile_gkd_loss(self, compute_loss: Callable[..., Any]) -> bool:
        """Tells whether `compute_loss` is GKD's unchanged loss, which ours can replace. It warns of a changed one."""
        if "GKDTrainer" not in self._names:
            return False
        if trl.is_from_trl(compute_loss) and trl.is_from_trl(self._trainer.generalized_jsd_loss):
            return True
        warnings.warn(
            "This trainer changes GKD's loss, so it gets whole logits on every rank. Compute that loss with "
            "deepspeed_alst.token_losses to save the memory.",
            stacklevel=1,
        )
        return False

    def _start_vllm(self, generation_class: Callable[..., Any], **options: Any) -> Any:
        return start_vllm(self._trainer.args, self._replicas, generation_class, **options)

    def _record_fused_head(self, options: dict[str, Any]) -> None:
        self._fused_heads[options["model"]] = FusedHead(options)

    def _set_seed_by_replica(self, seed: int, device_specific: bool = False, **options: Any) -> None:
        """Replaces accelerate's `set_seed`, which would give each rank of a replica a different seed."""
        if device_specific:
            seed += self._trainer.accelerator.process_index
        set_seed(seed, **options)

    def _start_frozen_engine(self, prepare_deepspeed: Callable[..., Any], model: nn.Module, accelerator: Any) -> Any:
        config = copy.deepcopy(accelerator.state.deepspeed_plugin.deepspeed_config)
        config.get(SECTION, {}).pop("disable_in_eval", None)  # A frozen model is in evaluation mode all the time.
        mpu = prepare(model, config)
        self.adapt_model(model)
        with initialize_redirected(lambda **kwargs: deepspeed.initialize(**kwargs, mpu=mpu)):
            return prepare_deepspeed(model, accelerator)


def size_rollouts_by_replicas(args: Any, replicas: int) -> None:
    """Derives one size of a rollout from the other again, in the config of GRPO or RLOO.

    The config did so as if every rank had batches of its own.
    """
    rows = args.per_device_train_batch_size * replicas
    if args.generation_batch_size != rows * args.steps_per_generation:
        given = trl.given_rollout_size(args)
        if given == "generation_batch_size":
            args.steps_per_generation = args.generation_batch_size // rows
        elif given is None and args.steps_per_generation != args.gradient_accumulation_steps:
            raise ValueError(
                "Cannot tell whether generation_batch_size or steps_per_generation was given. Define the trainer's "
                "class before making its config."
            )
    completions = rows * args.steps_per_generation
    args.generation_batch_size = completions
    if completions % args.num_generations:
        raise ValueError(
            f"The {replicas} replicas sample {completions} completions at a time, which num_generations "
            f"({args.num_generations}) does not divide. Raise gradient_accumulation_steps or the batch size."
        )
    eval_completions = args.per_device_eval_batch_size * replicas
    eval_generations = args.num_generations_eval or args.num_generations
    if args.eval_strategy != "no" and eval_completions % eval_generations:
        raise ValueError(
            f"The {replicas} replicas evaluate {eval_completions} completions at a time, "
            f"which num_generations ({eval_generations}) does not divide. Change per_device_eval_batch_size."
        )


def _refuse_tools_with_partitioned_weights(trainer: Any) -> None:
    stays_partitioned = (
        zero_stage(load_config(trainer.args.deepspeed)) == 3 and not trainer.args.ds3_gather_for_generation
    )
    if stays_partitioned and getattr(trainer, "tools", None) and not getattr(trainer, "rollout_func", None):
        raise ValueError(
            "ds3_gather_for_generation=False cannot be combined with tools and several replicas, as those would "
            "sample a different number of times. Remove it, or set use_vllm."
        )


def _wrap_forward(model: Any, wrapper: Callable[..., Any]) -> None:
    """Makes the model call `wrapper(forward, ...)`. The new forward is a bound method, so a deep copy rebinds it."""
    inner = model.forward.__func__

    @functools.wraps(inner)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return wrapper(types.MethodType(inner, self), *args, **kwargs)

    model.forward = types.MethodType(forward, model)
