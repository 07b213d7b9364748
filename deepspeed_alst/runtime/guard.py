"""Checks each training pass, and applies `on_nonfinite` when a loss or a gradient is NaN or infinite."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import Tensor, nn

from deepspeed_alst.models.structure.parts import find_parts, language_model
from deepspeed_alst.parallel.collectives import gather_ints, gather_or_raise
from deepspeed_alst.parallel.groups import Group, local_device
from deepspeed_alst.parallel.mpu import Mpu
from deepspeed_alst.upstream.deepspeed import (
    enable_overflow_check,
    engine_of,
    is_guarded,
    mark_guarded,
    overflow_reported,
    wrap_backward,
    wrap_model_step,
)
from deepspeed_alst.zero.hooks import prefetch_at_least, weight_count

MOST_SKIPS_IN_A_ROW = 10
_ADVICE = 'Check the data and the learning rate, or set sequence_parallel.on_nonfinite to "skip".'
logger = logging.getLogger("deepspeed_alst")


class PassChecks:
    """`PassChecks` runs before and after each training forward pass of `root`, the module given to `prepare`."""

    def __init__(self, root: nn.Module, mpu: Mpu, fp16: bool) -> None:
        self._root = root
        self._mpu = mpu
        self._fp16 = fp16
        self._passes = 0
        self._weights_in_largest_layer = max(map(weight_count, find_parts(language_model(root)).layers))

    def before(self) -> None:
        """Refuses an engine that was set up wrongly, and lets ZeRO-3 prefetch a whole layer."""
        engine = engine_of(self._root)
        if engine is None:
            return
        settings = self._mpu.settings
        if engine.sequence_parallel_size != settings.size:
            raise ValueError(
                "The engine does not know about sequence parallelism, so it would scale gradients wrongly. "
                "Pass the result of prepare() to deepspeed.initialize(mpu=...)."
            )
        if settings.on_nonfinite == "skip" and not is_guarded(engine):
            raise ValueError('on_nonfinite "skip" needs deepspeed_alst.guard_steps(engine) after deepspeed.initialize.')
        prefetch_at_least(engine, self._weights_in_largest_layer)

    def replicas_meet(self) -> bool:
        """Tells whether the replicas must wait for each other in this pass.

        Below ZeRO-2, replicas exchange nothing before a step's last micro-batch, and a loop over `wrap_loader` is sure
        to reach that micro-batch. Other loops may gather metrics after each micro-batch, and must find all ranks there.
        """
        engine = engine_of(self._root)
        if engine is None or self._mpu.replicas == 1 or not self._mpu.is_inside_step:
            return True
        return engine.zero_optimization_stage() >= 2 or engine.is_gradient_accumulation_boundary()

    def after(self, local: Tensor | None, loss: Tensor | None, error: Exception | None, group: Group) -> None:
        """Raises on all ranks of `group` if any has an `error` or a loss that is not finite. All of them call this.

        `local` is this rank's part of `loss`.
        """
        engine = engine_of(self._root)
        steps_done = engine.global_steps if engine else self._passes // self._mpu.accumulation_steps
        self._passes += 1
        reports = gather_or_raise(group, error, [self._must_raise_for(local), self._must_raise_for(loss)])
        bad_parts, bad_sums = zip(*reports, strict=True)
        # One bad part spoils the sum on every rank of a replica, so the parts show where the fault began.
        culprits = _name_ranks(group, bad_parts) or _name_ranks(group, bad_sums)
        if culprits:
            raise FloatingPointError(f"The loss is NaN or infinite at step {steps_done + 1} on {culprits}. {_ADVICE}")

    def _must_raise_for(self, loss: Tensor | None) -> bool:
        if loss is None or self._mpu.settings.on_nonfinite != "raise" or self._fp16:
            return False
        return not loss.isfinite().item()


def guard_steps(engine: DeepSpeedEngine) -> None:
    """Applies `on_nonfinite` to the gradients, and to any loss that is given to `engine.backward`.

    A bad step changes neither weights nor optimizer state, and adds one to `engine.skipped_steps`. Under fp16 this
    function does nothing, because the loss scaler already skips such steps.
    """
    if not isinstance(getattr(engine, "mpu", None), Mpu):
        raise ValueError("guard_steps takes an engine made by deepspeed.initialize(mpu=prepare(model, config)).")
    if is_guarded(engine):
        return
    if engine.mpu.settings.on_nonfinite != "ignore" and not uses_fp16(engine.config) and engine.optimizer is not None:
        guard = _StepGuard(engine)
        wrap_backward(engine, guard.backward)
        wrap_model_step(engine, guard.take_step)
        enable_overflow_check(engine)
    mark_guarded(engine)


def uses_fp16(config: dict[str, Any]) -> bool:
    """Tells whether a DeepSpeed config trains in fp16, by its weights or by autocast, and so has a loss scaler."""
    if config.get("fp16", {}).get("enabled") is True:
        return True
    autocast = config.get("torch_autocast", {})
    return bool(autocast.get("enabled")) and str(autocast.get("dtype")) in ("float16", "fp16", "torch.float16")


class _StepGuard:
    """A `_StepGuard` drops bad steps through DeepSpeed's overflow path, which knows each ZeRO stage's buffers."""

    def __init__(self, engine: DeepSpeedEngine) -> None:
        self._engine = engine
        self._skips_in_a_row = 0
        self._had_bad_loss = torch.zeros((), dtype=torch.bool, device=local_device())

    def backward(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Runs the engine's `backward`, and notes a loss that is not finite without waiting for the device."""
        is_finite = loss.detach().isfinite().all()
        self._had_bad_loss |= ~is_finite
        # A bad loss can have finite gradients. The factor spoils them, so that the step is dropped all the same.
        factor = torch.where(is_finite, 1.0, torch.nan).to(loss.dtype)
        return backward(loss * factor, *args, **kwargs)

    def take_step(self, take_step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Runs the engine's optimizer step, and raises or warns if the step was dropped."""
        engine = self._engine
        if engine.optimizer is engine.basic_optimizer:
            # In fp32 without ZeRO, the optimizer has no wrapper of DeepSpeed's that would check the gradients.
            with overflow_reported(engine, self._any_rank_has_bad_gradients()):
                take_step(*args, **kwargs)
        else:
            take_step(*args, **kwargs)
        if engine.was_step_applied():
            self._skips_in_a_row = 0
        else:
            self._report_dropped_step()

    def _any_rank_has_bad_gradients(self) -> bool:
        grads = [param.grad for param in self._engine.module.parameters() if param.grad is not None]
        is_bad = not torch.nn.utils.get_total_norm(grads).isfinite()
        return any(self._flags_of_all_ranks(is_bad))

    def _report_dropped_step(self) -> None:
        engine = self._engine
        culprits = _name_ranks(engine.mpu.world, self._flags_of_all_ranks(bool(self._had_bad_loss)))
        self._had_bad_loss.zero_()
        self._skips_in_a_row += 1
        if culprits:
            fault = f"The loss is NaN or infinite at step {engine.global_steps} on {culprits}"
        else:
            fault = f"A gradient is NaN or infinite at step {engine.global_steps}"
        if engine.mpu.settings.on_nonfinite == "raise":
            raise FloatingPointError(f"{fault}. No weight was changed. {_ADVICE}")
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"{fault}, and that makes {self._skips_in_a_row} skipped steps in a row. "
                "Resume from an earlier checkpoint with a lower learning rate, or check the data."
            )
        if engine.global_rank == 0:
            logger.warning("%s. The step is skipped (%d so far).", fault, engine.skipped_steps)

    def _flags_of_all_ranks(self, flag: bool) -> list[int]:
        return [values[0] for values in gather_ints([flag], self._engine.mpu.world)]


def _name_ranks(group: Group, flags: Sequence[int]) -> str:
    """Returns text such as "rank 1, rank 3" for the group's ranks whose flag is set, or "" if there are none."""
    return ", ".join(f"rank {rank}" for rank, flag in zip(group.ranks, flags, strict=True) if flag)
