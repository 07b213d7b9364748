"""The transformers Trainer, with one replica where it would have one device."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.trainer_pt_utils import LabelSmoother

from deepspeed_alst.batch.loader import count_labels
from deepspeed_alst.config import SECTION, Settings, load_config
from deepspeed_alst.integrations.accelerator import Replicas, attach, launch_settings
from deepspeed_alst.integrations.distillation import gkd_loss
from deepspeed_alst.integrations.pixels import moved_but_for_pixels
from deepspeed_alst.integrations.smoothing import TiledSmoother, smooth_next_tokens
from deepspeed_alst.integrations.trl import TrlSupport
from deepspeed_alst.models.forward.prepared import prepared_of
from deepspeed_alst.models.queries import QUERY
from deepspeed_alst.models.structure.parts import language_model
from deepspeed_alst.runtime.prepare import initialize
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.upstream.trainer import TrainerHooks, check_trainer
from deepspeed_alst.upstream.trl import note_rollout_sizes

_SMOOTHING = (
    "transformers.trainer",
    "trl.trainer.sft_trainer",
)  # Their losses hand the model's output to the smoother.


class SequenceParallelMixin(TrainerHooks):
    """List it before any Trainer class: `class Mine(SequenceParallelMixin, SFTTrainer)`.

    The Trainer already knows ranks that share a batch and a loss, as tensor parallelism, so they are declared as that.
    TRL's other trainers count processes in many places, so their accelerator counts replicas.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        note_rollout_sizes(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_trainer(transformers.Trainer)
        self._engine_only_evaluates = self._wants_only_loss = False
        self._trl = TrlSupport(self)
        with self._trl.building():
            super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self: Any) -> None:
        self._settings = _check_arguments(self.args)
        self._replicas = Replicas(self._settings.size)
        self._trl.check(self.args, self._settings, self._replicas)
        self.args.accelerator_config.dispatch_batches = False
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        accelerator = self.accelerator
        attach(accelerator, self._replicas, self._start_engine, self._trl.counts_replicas)
        self.gather_function = functools.partial(
            accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        _count_replicas_in_batch_size(self.args, accelerator.state.deepspeed_plugin.hf_ds_config, self._settings.size)

    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._engine_only_evaluates:
            raise ValueError(
                "evaluate() or predict() before train() made a DeepSpeed engine that cannot train. "
                "Set eval_on_start=True in the training arguments instead."
            )
        return super().train(*args, **kwargs)  # type: ignore[misc]

    def evaluate(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._trl.freezing():
            return super().evaluate(*args, **kwargs)  # type: ignore[misc]

    def get_tp_size(self: Any) -> int:
        return 1 if self._trl.counts_replicas else self._settings.size

    def get_total_train_batch_size(self: Any, args: Any) -> int:
        return super().get_total_train_batch_size(args) * self.get_tp_size() // self._settings.size  # type: ignore[misc]

    def floating_point_ops(self: Any, inputs: dict[str, Any]) -> float:
        return super().floating_point_ops(inputs) / self._settings.size  # type: ignore[misc]

    def compute_loss(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Losses that would take whole logits are computed on tiles, unless the caller wants those logits."""
        compute = super().compute_loss  # type: ignore[misc]
        call = dict(zip(("return_outputs", "num_items_in_batch"), args, strict=False)) | kwargs
        if not call.get("return_outputs") and self._trl.has_own_gkd_loss(compute):
            return gkd_loss(self, model, inputs, call.get("num_items_in_batch"))
        wants_logits = call.get("return_outputs") and not self._wants_only_loss
        with ExitStack() as stack:
            smooths = compute.__module__ in _SMOOTHING and self._smooths(inputs)
            if smooths and wants_logits:
                shifting = functools.partial(smooth_next_tokens, self.label_smoother)
                stack.enter_context(patch_attribute(self, "label_smoother", shifting))
            elif smooths:
                smoother = TiledSmoother(self.label_smoother.epsilon, inputs, self._settings.loss_reduction)
                stack.enter_context(patch_attribute(self, "label_smoother", smoother))
                inputs = {**inputs, QUERY: smoother.query}
            return compute(model, inputs, *args, **kwargs)

    def prediction_step(
        self: Any, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        with ExitStack() as stack:
            stack.enter_context(patch_attribute(self, "_wants_only_loss", prediction_loss_only))
            if not prediction_loss_only:  # Metrics and predictions need the logits.
                mpu = prepared_of(self.model).mpu
                stack.enter_context(
                    patch_attribute(mpu, "settings", mpu.settings.model_copy(update={"tiled_loss": False}))
                )
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)  # type: ignore[misc]

    def move_input(self: Any, data: Any, move: Callable[[Any], Any]) -> Any:
        if self._trl.samples or not self.is_deepspeed_enabled:  # Sampling needs all pixels on one device.
            return move(data)
        return moved_but_for_pixels(data, move, self.accelerator.state.deepspeed_plugin.hf_ds_config.dtype())

    def recount_items(self: Any, count: Any, batches: list[Any], device: torch.device) -> Tensor | None:
        """Counts what is scored: no label across documents, and documents if the loss is by sample."""
        if count is None or not (mpu := prepared_of(self.model).mpu).predicts_tokens:
            return count
        count = torch.tensor(sum(count_labels(batch, mpu) for batch in batches)).to(device)
        return self._replicas.reduce(count) if self.args.average_tokens_across_devices else count

    def while_counting_tokens(self: Any) -> AbstractContextManager[None]:
        return patch_attribute(self.accelerator, "gather", self._replicas.gather)

    def _smooths(self: Any, inputs: Any) -> bool:
        """A module of the user's around the model may read its logits, so it gets them whole."""
        if type(self.label_smoother) is not LabelSmoother or self.compute_loss_func or inputs.get("labels") is None:
            return False
        is_bare = self.model is language_model(self.model) or hasattr(self.model, "get_base_model")
        return is_bare and prepared_of(self.model).mpu.predicts_tokens

    def _start_engine(self: Any, **kwargs: Any) -> Any:
        self._engine_only_evaluates = not self.is_in_train
        self._trl.check_model(kwargs["model"])
        result = initialize(**kwargs)
        self._trl.adopt(kwargs["model"])
        return result


class Trainer(SequenceParallelMixin, transformers.Trainer):
    """`transformers.Trainer` for a DeepSpeed config with a `sequence_parallel` section."""


def _check_arguments(args: Any) -> Settings:
    if not args.deepspeed:
        raise ValueError(f"This Trainer needs TrainingArguments(deepspeed=config), with a {SECTION} section in it.")
    settings = launch_settings(args.deepspeed, args.world_size)
    unsupported = {
        "neftune_noise_alpha": args.neftune_noise_alpha,
        "parallelism_config": args.parallelism_config,
        "auto_find_batch_size": args.auto_find_batch_size,
        "torch_compile": args.torch_compile,
        'train_sampling_strategy="batch_rebalance"': args.train_sampling_strategy == "batch_rebalance",
    }
    for name, value in unsupported.items():
        if value:
            raise ValueError(f"{name} cannot be combined with {SECTION}. Remove it from the training arguments.")
    return settings


def _count_replicas_in_batch_size(args: Any, config: Any, size: int) -> None:
    """TrainingArguments filled in, or checked, `train_batch_size` as if every rank had batches of its own."""
    expected = args.world_size // size * args.per_device_train_batch_size * args.gradient_accumulation_steps
    given = load_config(args.deepspeed).get("train_batch_size", "auto")
    if given not in ("auto", expected):
        raise ValueError(f'train_batch_size is {given}, but the replicas take {expected} rows a step. Use "auto".')
    config.config["train_batch_size"] = expected
    config.mismatches = [line for line in config.mismatches if not line.startswith("- ds train_batch_size=")]
