"""What happens when a loss or a gradient is not finite."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import Tensor, nn

from deepspeed_alst.models.structure.parts import find_parts, language_model
from deepspeed_alst.parallel.collectives import gather_ints, gather_or_raise
from deepspeed_alst.parallel.groups import Group, local_device
from deepspeed_alst.parallel.mpu import Mpu
from deepspeed_alst.upstream.deepspeed import engine_of, wrap_model_step
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.zero.hooks import prefetch_at_least, weight_count

MOST_SKIPS_IN_A_ROW = 10
_GUARD = "_step_guard"
_CURE = 'Check the data and the learning rate, or set sequence_parallel.on_nonfinite to "skip".'
logger = logging.getLogger("deepspeed_alst")


class PassChecks:
    """The checks around each training pass of `root`, the module that was given to `prepare`."""

    def __init__(self, root: nn.Module, mpu: Mpu, fp16: bool) -> None:
        self._root, self._mpu, self._fp16 = root, mpu, fp16
        self._passes = 0
        self._layer_weights = max(map(weight_count, find_parts(language_model(root)).layers))

    def before(self) -> None:
        engine, settings = engine_of(self._root), self._mpu.settings
        if engine is None:
            return
        if engine.sequence_parallel_size != settings.size:
            raise ValueError(
                "The engine does not know about sequence parallelism, so it would scale gradients wrongly. "
                "Pass the result of prepare() to deepspeed.initialize(mpu=...)."
            )
        if settings.on_nonfinite == "skip" and _GUARD not in vars(engine):
            raise ValueError('on_nonfinite "skip" needs deepspeed_alst.guard_steps(engine) after deepspeed.initialize.')
        prefetch_at_least(engine, self._layer_weights)

    def replicas_meet(self) -> bool:
        """Tells whether the replicas must wait for each other in this pass.

        Below ZeRO-2 they exchange nothing before a step's last micro-batch. A loop over `wrap_loader` is sure to reach
        that one. Other trainers gather metrics at each micro-batch, and must find all ranks there.
        """
        engine = engine_of(self._root)
        if engine is None or self._mpu.replicas == 1 or not self._mpu.is_inside_step:
            return True
        return engine.zero_optimization_stage() >= 2 or engine.is_gradient_accumulation_boundary()

    def after(self, local: Tensor | None, loss: Tensor | None, error: Exception | None, group: Group) -> None:
        """All ranks of `group` call this. `local` is this rank's part of `loss`, which shows where a fault began."""
        engine = engine_of(self._root)
        step = (engine.global_steps if engine else self._passes // self._mpu.accumulation_steps) + 1
        self._passes += 1
        watching = self._mpu.settings.on_nonfinite == "raise" and not self._fp16
        flags = [watching and value is not None and not value.isfinite().item() for value in (local, loss)]
        for column in zip(*gather_or_raise(group, error, flags), strict=True):
            if any(column):
                ranks = ", ".join(f"rank {rank}" for rank, flag in zip(group.ranks, column, strict=True) if flag)
                raise FloatingPointError(f"The loss is NaN or infinite at step {step} on {ranks}. {_CURE}")


def guard_steps(engine: DeepSpeedEngine) -> None:
    """Apply `on_nonfinite` to gradients and to any loss given to `engine.backward`.

    A bad step changes neither weights nor optimizer state, and adds one to `engine.skipped_steps`. Under fp16 this does
    nothing, as the loss scaler already skips such steps.
    """
    if not isinstance(getattr(engine, "mpu", None), Mpu):
        raise ValueError("guard_steps takes an engine made by deepspeed.initialize(mpu=prepare(model, config)).")
    if _GUARD not in vars(engine):
        active = engine.mpu.settings.on_nonfinite != "ignore" and not uses_fp16(engine.config)
        vars(engine)[_GUARD] = _StepGuard(engine) if active and engine.optimizer is not None else None


def uses_fp16(config: dict[str, Any]) -> bool:
    autocast = config.get("torch_autocast", {})
    scaled_autocast = autocast.get("enabled") and str(autocast.get("dtype")) in ("float16", "fp16", "torch.float16")
    return config.get("fp16", {}).get("enabled") is True or bool(scaled_autocast)


class _StepGuard:
    """Drops steps through DeepSpeed's overflow path, which knows each stage's buffers."""

    def __init__(self, engine: DeepSpeedEngine) -> None:
        self._engine, self._skips_in_a_row = engine, 0
        self._bad_loss = torch.zeros((), dtype=torch.bool, device=local_device())
        self._backward, engine.backward = engine.backward, self.backward
        self._take_step = wrap_model_step(engine, self.take_step)
        if hasattr(engine.optimizer, "check_grad_overflow"):
            engine.optimizer.check_grad_overflow = True

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        finite = loss.detach().isfinite().all()
        self._bad_loss |= ~finite
        # A bad loss can have finite gradients. Spoil them, so that the step is dropped all the same.
        return self._backward(loss * torch.where(finite, 1.0, torch.nan).to(loss.dtype), *args, **kwargs)

    def take_step(self, *args: Any, **kwargs: Any) -> None:
        engine = self._engine
        with self._plain_optimizer_check():
            self._take_step(*args, **kwargs)
        if engine.was_step_applied():
            self._skips_in_a_row = 0
            return
        flags = gather_ints([bool(self._bad_loss)], engine.mpu.world)
        self._bad_loss.zero_()
        ranks = ", ".join(f"rank {rank}" for rank, (flag,) in enumerate(flags) if flag)
        fault = f"is NaN or infinite at step {engine.global_steps}"
        fault = f"The loss {fault} on {ranks}" if ranks else f"A gradient {fault}"
        self._skips_in_a_row += 1
        if engine.mpu.settings.on_nonfinite == "raise":
            raise FloatingPointError(f"{fault}. No weight was changed. {_CURE}")
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"{fault}, and that makes {self._skips_in_a_row} skipped steps in a row. "
                "Resume from an earlier checkpoint with a lower learning rate, or check the data."
            )
        if engine.global_rank == 0:
            logger.warning("%s. The step is skipped (%d so far).", fault, engine.skipped_steps)

    def _plain_optimizer_check(self) -> AbstractContextManager[None]:
        """Without ZeRO in fp32 the engine calls the optimizer itself, and then reads `overflow` off it."""
        optimizer = self._engine.optimizer
        if optimizer is not self._engine.basic_optimizer:
            return nullcontext()
        grads = [param.grad for param in self._engine.module.parameters() if param.grad is not None]
        bad = not torch.nn.utils.get_total_norm(grads).isfinite()
        optimizer.overflow = any(flag for (flag,) in gather_ints([bad], self._engine.mpu.world))
        return patch_attribute(optimizer, "step", lambda: None) if optimizer.overflow else nullcontext()
