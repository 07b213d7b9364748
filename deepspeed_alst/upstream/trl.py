"""Holds the private names of TRL's trainers, and our patches of them. It imports TRL only once a trainer needs it.

A patch of one of TRL's modules is a context manager, which lasts for one call of one of our trainers. Other patches
change a single trainer instance. Only `record_rollout_sizes` lasts for the process, and it only observes.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepspeed_alst.upstream.accelerate import zero_3_hidden
from deepspeed_alst.upstream.patching import patch_attribute, require, wrap_method

FUSED_HEAD_FLAG = "fused_lm_head"  # By this keyword argument a trainer asks a model for log-probabilities.
_GIVEN_ROLLOUT_SIZE = "_rollout_size_given"
_LOSSES_BY_ROW = ("grpo", "sapo", "dr_grpo", "cispo", "dapo", "vespo", "luspo")
_LIBRARIES = ("trl.", "transformers.", "deepspeed_alst.")
_METRICS = ("_metrics", "_pending_metrics")
# The trainers in these modules only warn that they have moved, and derive from the real ones.
_ALIAS_MODULES = ("trl.experimental.kto", "trl.experimental.distillation")


def is_from_trl(class_or_function: Any) -> bool:
    return class_or_function.__module__.startswith("trl.")


def trainer_names(trainer_class: type) -> list[str]:
    """Returns the names of TRL's trainers among the class and its bases.

    A trainer that derives from another of the same name is a different trainer, so its name includes its module.
    """
    names = []
    for base in filter(is_from_trl, trainer_class.__mro__):
        name = base.__name__
        if base.__module__ in _ALIAS_MODULES or name == "_BaseTrainer" or not name.endswith("Trainer"):
            continue
        if name == base.__mro__[1].__name__:
            name = f"{base.__module__}.{name}"
        names.append(name)
    return names


# Patches of the functions that TRL's modules import


@contextmanager
def _function_wrapped(trainer_class: type, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, the modules of TRL that define the trainer call `wrapper(function, ...)` for a function."""
    modules = {sys.modules[base.__module__] for base in trainer_class.__mro__ if is_from_trl(base)}
    with ExitStack() as stack:
        for module in modules:
            if name in vars(module):
                stack.enter_context(patch_attribute(module, name, functools.partial(wrapper, vars(module)[name])))
        yield


def _function_replaced(trainer_class: type, name: str, function: Callable[..., Any]) -> AbstractContextManager[None]:
    return _function_wrapped(trainer_class, name, lambda _, *args, **kwargs: function(*args, **kwargs))


def gather_replaced(trainer_class: type, gather: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replaces `accelerate.utils.gather` in the trainer's code, inside the block."""
    return _function_replaced(trainer_class, "gather", gather)


def gather_object_replaced(trainer_class: type, gather_object: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replaces `accelerate.utils.gather_object` in the trainer's code, inside the block."""
    return _function_replaced(trainer_class, "gather_object", gather_object)


def set_seed_replaced(trainer_class: type, set_seed: Callable[..., None]) -> AbstractContextManager[None]:
    """Replaces `set_seed(seed, device_specific=...)` in the trainer's code, inside the block."""
    return _function_replaced(trainer_class, "set_seed", set_seed)


def prepare_deepspeed_wrapped(trainer_class: type, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Inside the block, the trainer calls `wrapper(prepare_deepspeed, model, accelerator)` for each frozen model."""
    return _function_wrapped(trainer_class, "prepare_deepspeed", wrapper)


def fused_heads_recorded(trainer_class: type, record: Callable[[dict[str, Any]], None]) -> AbstractContextManager[None]:
    """Inside the block, `record` gets the arguments, by name, of each of the trainer's calls of `add_fused_lm_head`."""

    def record_and_add(add_fused_lm_head: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(add_fused_lm_head).bind(*args, **kwargs)
        call.apply_defaults()
        record(call.arguments)
        add_fused_lm_head(*args, **kwargs)

    return _function_wrapped(trainer_class, "add_fused_lm_head", record_and_add)


# vLLM


def vllm_generation_wrapped(trainer_class: type, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Inside the block, the trainer calls `wrapper(VLLMGeneration, **options)` to start its vLLM back end."""
    return _function_wrapped(trainer_class, "VLLMGeneration", wrapper)


def vllm_client_wrapped(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Inside the block, that back end calls `wrapper(VLLMClient, **options)` to connect to its server."""
    return _wrapped_in_vllm_generation("VLLMClient", wrapper)


def vllm_broadcast_wrapped(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Inside the block, that back end calls `wrapper(broadcast_object_list, ...)` to share the server's answer."""
    return _wrapped_in_vllm_generation("broadcast_object_list", wrapper)


def _wrapped_in_vllm_generation(name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    from trl.generation import vllm_generation

    return patch_attribute(vllm_generation, name, functools.partial(wrapper, require(vllm_generation, name)))


# The fused head


def has_fused_head(forward: Callable[..., Any]) -> bool:
    """Tells whether a model's `forward` is the one that `add_fused_lm_head` installs."""
    function = getattr(forward, "__func__", forward)
    return FUSED_HEAD_FLAG in inspect.signature(function, follow_wrapped=False).parameters


def fused_output(**fields: Any) -> Any:
    """Returns the output object that a trainer expects from a fused head."""
    from trl.trainer.utils import FusedCausalLMOutput

    return FusedCausalLMOutput(**fields)


# The size of a rollout


def record_rollout_sizes(trainer_class: type) -> None:
    """Makes every later config of a GRPO or RLOO trainer record which size of a rollout its user gave.

    The config derives either of `generation_batch_size` and `steps_per_generation` from the other, and keeps no trace
    of which. It is made before the trainer, so no patch that lasts for a call of the trainer could see that.
    """
    for base in filter(is_from_trl, trainer_class.__mro__):
        if base.__name__ in ("GRPOTrainer", "RLOOTrainer"):
            config_class = require(sys.modules[base.__module__], base.__name__.replace("Trainer", "Config"))
            if is_from_trl(config_class.__post_init__):
                config_class.__post_init__ = _recording_rollout_size(config_class.__post_init__)


def given_rollout_size(args: Any) -> str | None:
    """Returns the name of the size that counts in this config, or None if it was made before the recording began."""
    return vars(args).get(_GIVEN_ROLLOUT_SIZE)


def _recording_rollout_size(post_init: Callable[[Any], None]) -> Callable[[Any], None]:
    def record_and_finish(args: Any) -> None:
        given = "steps_per_generation" if args.generation_batch_size is None else "generation_batch_size"
        vars(args)[_GIVEN_ROLLOUT_SIZE] = given
        post_init(args)

    return record_and_finish


# Patches of one trainer instance


def wrap_rollout(trainer: Any, wrapper: Callable[..., Any]) -> None:
    """Makes GRPO, RLOO or Distillation call `wrapper(method, inputs)` to sample and score a batch of prompts."""
    wrap_method(trainer, "_generate_and_score_completions", wrapper)


def reorder_rollouts(trainer: Any, reorder: Callable[[dict[str, Any], Tensor, Tensor], Tensor]) -> None:
    """Lets `reorder(batch, order, steps)` change the order in which GRPO or RLOO cuts a rollout into micro-batches.

    `order` is the trainer's own permutation of the rows. Two of its entries have the same number in `steps` if they
    train in the same optimizer steps, and those numbers never fall.
    """

    def permute_in_our_order(permute: Callable[..., Any], batch: dict[str, Any], order: Tensor) -> Any:
        args = trainer.args
        period = args.steps_per_generation * trainer.num_iterations
        micro_batches = (
            trainer._step - trainer._step % period + torch.arange(len(order)) // args.per_device_train_batch_size
        )
        iterations = range(0, period, args.steps_per_generation)
        steps = torch.stack([(micro_batches + first) // args.gradient_accumulation_steps for first in iterations])
        return permute(batch, reorder(batch, order, steps.sum(0)))

    def prepare_inputs(method: Callable[..., Any], *args: Any) -> Any:
        with _function_wrapped(type(trainer), "permute_sequence_dict", permute_in_our_order):
            return method(*args)

    wrap_method(trainer, "_prepare_inputs", prepare_inputs)


def loss_is_a_sum_over_rows(trainer: Any) -> bool:
    """Tells whether a step of GRPO or RLOO has the same loss however its rows are divided among its micro-batches."""
    users_classes = [base for base in type(trainer).__mro__ if not base.__module__.startswith(_LIBRARIES)]
    for owner in (trainer, *users_classes):
        if vars(owner).keys() & {"compute_loss", "_compute_loss", "training_step"}:
            return False
    # The others take a mean or a quantile over the tokens of one micro-batch.
    return (
        getattr(trainer, "loss_type", "grpo") in _LOSSES_BY_ROW
        and getattr(trainer, "top_entropy_quantile", 1.0) == 1.0
        and not getattr(trainer, "_entropy_bonus_enabled", False)
        and not trainer.aux_loss_enabled
    )


def wrap_generation(trainer: Any, wrapper: Callable[..., Any]) -> None:
    """Makes a rollout call `wrapper(method, prompts)` to sample its completions."""
    wrap_method(trainer, "_generate", wrapper)


def wrap_reward_calculation(trainer: Any, wrapper: Callable[..., Any]) -> None:
    """Makes a rollout call `wrapper(method, ...)` to get its rewards, shaped `[completions, reward functions]`."""
    wrap_method(trainer, "_calculate_rewards", wrapper)


def wrap_gkd_sampling_choice(trainer: Any, wrapper: Callable[..., Any]) -> None:
    """Makes GKD call `wrapper(method, inputs)` to decide, with Python's `random`, whether it samples a batch."""
    wrap_method(trainer, "_maybe_generate", wrapper)


def wrap_gkd_generation(trainer: Any, wrapper: Callable[..., Any]) -> None:
    """Makes GKD call `wrapper(method, ...)` to sample a batch, which the method returns as a tuple of tensors."""
    wrap_method(trainer, "generate_on_policy_outputs", wrapper)


def reward_functions_replaced(trainer: Any, functions: Sequence[Any]) -> AbstractContextManager[None]:
    return patch_attribute(trainer, "reward_funcs", functions)


def replace_distillation_loss(trainer: Any, loss: Callable[..., Any]) -> None:
    """Makes a `DistillationTrainer` call `loss(engine, inputs, num_items_in_batch)` in place of `_compute_loss`."""
    for name in ("_compute_loss", "_get_last_hidden_state"):
        if not is_from_trl(require(trainer, name)):
            raise ValueError(
                f"This trainer overrides {name}, which runs the decoder unsharded. Override compute_loss instead, with "
                "deepspeed_alst.token_losses."
            )
    require(trainer, "_forward_redirection")
    trainer._forward_redirection = lambda engine, module, method, student, *args: loss(engine, *args)


@contextmanager
def weights_gathered(trainer: Any) -> Iterator[None]:
    """Gathers the policy's ZeRO-3 weights inside the block, so that replicas can sample apart. All ranks call this.

    The trainer would gather them itself when it samples, so the block also hides ZeRO-3 from the trainer.
    """
    from trl.models import unwrap_model_for_generation

    args, accelerator = trainer.args, trainer.accelerator
    with ExitStack() as stack:
        if accelerator.state.deepspeed_plugin.zero_stage == 3 and args.ds3_gather_for_generation:
            gathering = unwrap_model_for_generation(
                trainer.model_wrapped, accelerator, gradient_checkpointing_kwargs=args.gradient_checkpointing_kwargs
            )
            stack.enter_context(gathering)
        stack.enter_context(zero_3_hidden(accelerator))
        yield


class LogState(NamedTuple):
    """A `LogState` holds what a trainer has counted for its next log entry. `metrics` is keyed by attribute name."""

    tokens_seen: int
    metrics: dict[str, Any]


def log_state(trainer: Any) -> LogState:
    metrics = {name: vars(trainer)[name] for name in _METRICS if name in vars(trainer)}
    return LogState(tokens_seen=trainer.state.num_input_tokens_seen, metrics=metrics)


def set_log_state(trainer: Any, state: LogState) -> None:
    trainer.state.num_input_tokens_seen = state.tokens_seen
    vars(trainer).update(state.metrics)


def replace_environment_factories(trainer: Any, factory: Callable[[], Any]) -> None:
    """Makes the trainer build every environment with `factory`, and drops the environments that it has built."""
    trainer.environment_factories = dict.fromkeys(trainer.environment_factories, factory)
    trainer._environment_pool = {name: [] for name in require(trainer, "_environment_pool")}


def set_environments(trainer: Any, environments: list[Any]) -> None:
    """Replaces the environments of the present rollout, of which the trainer has one for each prompt."""
    trainer.environments = environments


def scoring_environment_classes(trainer: Any) -> list[type]:
    """Returns the environment classes whose `get_reward` a `DistillationTrainer` logs after each rollout."""
    return require(trainer, "_env_reward_types")


def set_scoring_environment_classes(trainer: Any, classes: list[type]) -> None:
    trainer._env_reward_types = classes
