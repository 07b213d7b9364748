"""The private names of TRL's trainers. TRL is imported only if such a trainer is in use."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from deepspeed_alst.upstream.patching import patch_attribute, require

FLAG = "fused_lm_head"  # the argument by which a trainer asks a model for log-probabilities
ROLL_OUT, GENERATE, REWARDS = "_generate_and_score_completions", "_generate", "_calculate_rewards"
MAYBE_GENERATE = "_maybe_generate"
SCORING_ENVIRONMENTS = "_env_reward_types"  # the classes whose `get_reward` Distillation logs after a rollout
_RECORDS = ("_metrics", "_pending_metrics")
_GIVEN = "_rollout_size_given"
_ALIASES = ("trl.experimental.kto", "trl.experimental.distillation")  # Their trainers only warn that they have moved.


def trainer_names(trainer: type) -> list[str]:
    """TRL's trainers that it derives from. One that changes a trainer of the same name has its module's too."""
    kinds = [kind for kind in trainer.__mro__ if is_own(kind) and kind.__module__ not in _ALIASES]
    kinds = [kind for kind in kinds if kind.__name__.endswith("Trainer") and kind.__name__ != "_BaseTrainer"]
    return [
        f"{kind.__module__}.{kind.__name__}" if kind.__name__ == kind.__mro__[1].__name__ else kind.__name__
        for kind in kinds
    ]


def is_own(code: Any) -> bool:
    return code.__module__.startswith("trl.")


@contextmanager
def wrapped(trainer: type, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, the modules of TRL that define the trainer call `wrapper(function, ...)` for this function."""
    with ExitStack() as stack:
        for module in {sys.modules[kind.__module__] for kind in trainer.__mro__ if is_own(kind)}:
            if name in vars(module):
                stack.enter_context(patch_attribute(module, name, functools.partial(wrapper, vars(module)[name])))
        yield


def replaced(trainer: type, name: str, function: Callable[..., Any]) -> AbstractContextManager[None]:
    return wrapped(trainer, name, lambda _, *args, **kwargs: function(*args, **kwargs))


def wrap_method(trainer: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on this instance calls `wrapper(method, ...)`."""
    setattr(trainer, name, functools.partial(wrapper, require(trainer, name)))


def fused_heads_added(trainer: type, note: Callable[[dict[str, Any]], None]) -> AbstractContextManager[None]:
    """`note` gets the arguments of each call of `add_fused_lm_head` by this trainer's code."""

    def add_and_note(add: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(add).bind(*args, **kwargs)
        bound.apply_defaults()
        note(bound.arguments)
        add(*args, **kwargs)

    return wrapped(trainer, "add_fused_lm_head", add_and_note)


def has_fused_head(forward: Callable[..., Any]) -> bool:
    return FLAG in inspect.signature(getattr(forward, "__func__", forward), follow_wrapped=False).parameters


def fused_output(**fields: Any) -> Any:
    from trl.trainer.utils import FusedCausalLMOutput

    return FusedCausalLMOutput(**fields)


def replace_distillation_loss(trainer: Any, loss: Callable[..., Any]) -> None:
    """`DistillationTrainer` then calls `loss(engine, inputs, num_items_in_batch)`."""
    for name in ("_compute_loss", "_get_last_hidden_state"):
        if not is_own(require(trainer, name)):
            raise ValueError(
                f"This trainer overrides {name}, which runs the decoder unsharded. Override compute_loss instead, with "
                "deepspeed_alst.token_losses."
            )
    require(trainer, "_forward_redirection")
    trainer._forward_redirection = lambda engine, module, method, student, *args: loss(engine, *args)


@contextmanager
def weights_gathered(trainer: Any) -> Iterator[None]:
    """Collective. Under ZeRO-3 it gathers as the trainer would to sample, which then needs no other rank."""
    from trl.models import unwrap_model_for_generation

    args, plugin = trainer.args, trainer.accelerator.state.deepspeed_plugin
    options = {"gradient_checkpointing_kwargs": args.gradient_checkpointing_kwargs}
    with ExitStack() as stack:
        if plugin.zero_stage == 3 and args.ds3_gather_for_generation:
            stack.enter_context(unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator, **options))
        stack.enter_context(patch_attribute(plugin, "zero_stage", 0))
        yield


def records_of(trainer: Any) -> Any:
    """What the trainer has counted for its next log."""
    return trainer.state.num_input_tokens_seen, {
        name: vars(trainer)[name] for name in _RECORDS if name in vars(trainer)
    }


def set_records(trainer: Any, records: Any) -> None:
    trainer.state.num_input_tokens_seen = records[0]
    vars(trainer).update(records[1])


def replace_environments(trainer: Any, factory: Callable[[], Any]) -> None:
    trainer.environment_factories = dict.fromkeys(trainer.environment_factories, factory)
    trainer._environment_pool = {name: [] for name in require(trainer, "_environment_pool")}


def note_rollout_sizes(trainer: type) -> None:
    """Have the trainer's config class note which size its user gave. It derives the other, and keeps no trace."""
    for kind in (kind for kind in trainer.__mro__ if is_own(kind) and kind.__name__ in ("GRPOTrainer", "RLOOTrainer")):
        config = require(sys.modules[kind.__module__], kind.__name__.replace("Trainer", "Config"))
        if is_own(config.__post_init__):
            config.__post_init__ = _noting_sizes(config.__post_init__)


def given_rollout_size(args: Any) -> str | None:
    """None if the config was made before `note_rollout_sizes`."""
    return vars(args).get(_GIVEN)


def _noting_sizes(finish: Callable[[Any], None]) -> Callable[[Any], None]:
    def note_and_finish(args: Any) -> None:
        vars(args)[_GIVEN] = "steps_per_generation" if args.generation_batch_size is None else "generation_batch_size"
        finish(args)

    return note_and_finish
