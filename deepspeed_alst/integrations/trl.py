"""Which of TRL's trainers and options are exact, and what each trainer needs for that."""

import copy
import functools
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import deepspeed
from accelerate.utils import set_seed
from torch import nn

from deepspeed_alst.config import SECTION, Settings, load_config, zero_stage
from deepspeed_alst.integrations.accelerator import Replicas, engine_started_by
from deepspeed_alst.integrations.distillation import distillation_loss
from deepspeed_alst.integrations.fused_head import FusedHead
from deepspeed_alst.integrations.sampling import Sampling
from deepspeed_alst.models.forward.prepared import PreparedModel, prepared_of
from deepspeed_alst.models.structure.parts import language_model
from deepspeed_alst.runtime.prepare import prepare
from deepspeed_alst.upstream import trl

# Subclasses of these trainers may count processes themselves, so their accelerator goes on counting ranks.
_BY_RANKS = ("SFTTrainer", "ORPOTrainer", "CPOTrainer")
_ROLLING_OUT = ("GRPOTrainer", "GMPOTrainer", "RLOOTrainer", "DistillationTrainer")
EXACT = (*_BY_RANKS, *_ROLLING_OUT, "DPOTrainer", "KTOTrainer", "RewardTrainer", "GKDTrainer")


class TrlSupport:
    """What a trainer gets from the mixin if it is one of TRL's. For any other, all of this does nothing."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._names = trainer, trl.trainer_names(type(trainer))
        for name in (name for name in self._names if name not in EXACT):
            raise ValueError(f"TRL's {name} cannot be combined with {SECTION}. These can: {', '.join(EXACT)}.")
        self.counts_replicas = not {*self._names} <= {*_BY_RANKS}
        self._rolls_out = bool({*self._names} & {*_ROLLING_OUT})
        self.samples = self._rolls_out or "GKDTrainer" in self._names
        self._fused_heads: dict[nn.Module, FusedHead] = {}
        self._models: list[PreparedModel] = []
        self._sampling: Sampling | None = None

    @contextmanager
    def building(self) -> Iterator[None]:
        """Around the trainer's constructor."""
        with ExitStack() as stack:
            stack.enter_context(trl.fused_heads_added(type(self._trainer), self._note_fused_head))
            stack.enter_context(trl.replaced(type(self._trainer), "set_seed", self._set_seed))
            stack.enter_context(self.freezing())
            yield
        self._take_over()

    def freezing(self) -> Any:
        """Inside the block, the models that TRL runs without training them are sharded too."""
        return trl.wrapped(type(self._trainer), "prepare_deepspeed", self._frozen_engine)

    def check(self, args: Any, settings: Settings, replicas: Replicas) -> None:
        """Raise `ValueError` for an option that cannot be exact. The batch of rollouts is counted by replicas."""
        if self.samples:
            self._sampling = Sampling(self._trainer, replicas, self._models)
        if {*self._names} - {"ORPOTrainer", "CPOTrainer"} and settings.loss_reduction != "token":
            raise ValueError(f'TRL reduces the loss itself. Set {SECTION}.loss_reduction to "token".')
        for name in ("use_vllm", "use_transformers_continuous_batching") if self._rolls_out else ():
            if getattr(args, name, False):
                raise ValueError(f"{name} cannot be combined with {SECTION}. Remove it, or sample in a rollout_func.")
        autocasts = load_config(args.deepspeed).get("torch_autocast", {}).get("enabled")
        if getattr(args, "cast_lm_head_to_fp32", False) and autocasts:
            raise ValueError("cast_lm_head_to_fp32 cannot be combined with the config's torch_autocast. Remove one.")
        if self._rolls_out and hasattr(args, "steps_per_generation"):
            _count_replicas_in_rollouts(args, replicas.peers.size)

    def check_model(self, module: nn.Module) -> None:
        model = language_model(module)
        if trl.has_fused_head(model.forward) and model not in self._fused_heads:
            raise ValueError("The model has TRL's fused head, which this trainer did not add. Give it a fresh model.")

    def adopt(self, module: nn.Module) -> None:
        """`module` has been prepared."""
        model = language_model(module)
        if any(each.model is model for each in self._models):
            self._models[:] = [prepared_of(each.model) for each in self._models]
            return
        self._models.append(prepared_of(model))
        for wrapper in (self._sampling and self._sampling.as_on_one_device, self._fused_heads.get(model)):
            if wrapper:
                _wrap_forward(model, wrapper)

    def has_own_gkd_loss(self, compute_loss: Callable[..., Any]) -> bool:
        """Whether `compute_loss` is GKD's, so that ours can stand for it."""
        if "GKDTrainer" not in self._names:
            return False
        if not (own := trl.is_own(compute_loss) and trl.is_own(self._trainer.generalized_jsd_loss)):
            warnings.warn(
                "This trainer changes GKD's loss, so it gets whole logits on every rank. Compute that loss with "
                "deepspeed_alst.token_losses to save the memory.",
                stacklevel=1,
            )
        return own

    def _take_over(self) -> None:
        trainer = self._trainer
        if self._sampling and not self._rolls_out:
            self._sampling.take_over_gkd()
        if self._sampling and self._rolls_out:
            partitioned = zero_stage(load_config(trainer.args.deepspeed)) == 3
            if partitioned and not (trainer.args.ds3_gather_for_generation or getattr(trainer, "rollout_func", None)):
                raise ValueError(
                    f"ds3_gather_for_generation=False cannot be combined with {SECTION}, as one rank of a replica "
                    "samples. Remove it, or sample elsewhere in a rollout_func."
                )
            self._sampling.take_over_rollouts()
        if "DistillationTrainer" in self._names:
            trl.replace_distillation_loss(trainer, functools.partial(distillation_loss, trainer))

    def _note_fused_head(self, options: dict[str, Any]) -> None:
        self._fused_heads[options["model"]] = FusedHead(options)

    def _set_seed(self, seed: int, device_specific: bool = False, **options: Any) -> None:
        set_seed(seed + (self._trainer.accelerator.process_index if device_specific else 0), **options)

    def _frozen_engine(self, prepare_deepspeed: Callable[..., Any], model: nn.Module, accelerator: Any) -> Any:
        config = copy.deepcopy(accelerator.state.deepspeed_plugin.deepspeed_config)
        config.get(SECTION, {}).pop("disable_in_eval", None)  # Such a model is in evaluation mode all the time.
        mpu = prepare(model, config)
        self.adopt(model)
        with engine_started_by(lambda **kwargs: deepspeed.initialize(**kwargs, mpu=mpu)):
            return prepare_deepspeed(model, accelerator)


def _wrap_forward(model: Any, wrapper: Callable[..., Any]) -> None:
    inner = model.forward.__func__

    @functools.wraps(inner)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return wrapper(types.MethodType(inner, self), *args, **kwargs)

    model.forward = types.MethodType(forward, model)


def _count_replicas_in_rollouts(args: Any, replicas: int) -> None:
    """The config took one of its two sizes, and derived the other as if every rank had batches of its own."""
    rows, given = args.per_device_train_batch_size * replicas, trl.given_rollout_size(args)
    if args.generation_batch_size == rows * args.steps_per_generation:
        given = "steps_per_generation"
    elif given is None and args.steps_per_generation != args.gradient_accumulation_steps:
        raise ValueError(
            "Cannot tell whether generation_batch_size or steps_per_generation was given. Define the trainer's class "
            "before making its config."
        )
    if given == "generation_batch_size":
        args.steps_per_generation = args.generation_batch_size // rows
    args.generation_batch_size = rows * args.steps_per_generation
    if args.generation_batch_size % args.num_generations:
        raise ValueError(
            f"The {replicas} replicas sample {args.generation_batch_size} completions at a time, which num_generations "
            f"({args.num_generations}) does not divide. Raise gradient_accumulation_steps or the batch size."
        )
    in_eval = args.num_generations_eval or args.num_generations
    if args.eval_strategy != "no" and args.per_device_eval_batch_size * replicas % in_eval:
        raise ValueError(
            f"The {replicas} replicas evaluate {args.per_device_eval_batch_size * replicas} completions at a time, "
            f"which num_generations ({in_eval}) does not divide. Change per_device_eval_batch_size."
        )
