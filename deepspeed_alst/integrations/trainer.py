"""Makes the transformers Trainer, and its subclasses, treat each replica as they would treat one device."""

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
from deepspeed_alst.integrations.accelerator import adapt_accelerator, settings_for_launch
from deepspeed_alst.integrations.distillation import gkd_loss
from deepspeed_alst.integrations.pixels import move_all_but_pixels
from deepspeed_alst.integrations.replicas import Replicas
from deepspeed_alst.integrations.smoothing import TiledSmoother, smooth_next_tokens
from deepspeed_alst.integrations.trl import TrlSupport
from deepspeed_alst.models.forward.prepared import prepared_of
from deepspeed_alst.models.queries import QUERY
from deepspeed_alst.models.structure.parts import language_model
from deepspeed_alst.runtime.prepare import initialize
from deepspeed_alst.upstream import trainer as upstream
from deepspeed_alst.upstream.accelerate import count_cpu_ranks, gather_replaced
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.upstream.trl import record_rollout_sizes


class SequenceParallelMixin(upstream.TrainerHooks):
    """This mixin gives a Trainer sequence parallelism. List it first: `class Long(SequenceParallelMixin, SFTTrainer)`.

    The Trainer already knows ranks that share a batch and a loss, from tensor parallelism, so the mixin declares a
    replica's ranks to be tensor-parallel. Most of TRL's trainers count processes in many other places. For those, the
    accelerator counts a replica as one process instead.
    """

    _replicas: Replicas

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        record_rollout_sizes(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        upstream.check_trainer(transformers.Trainer)
        count_cpu_ranks()
        self._engine_only_evaluates = False
        self._wants_only_loss = False
        self._trl = TrlSupport(self)
        with self._trl.during_construction():
            super().__init__(*args, **kwargs)
        self._trl.adapt_trainer(self._settings, self._replicas)

    def create_accelerator_and_postprocess(self: Any) -> None:
        """Checks the training arguments, and adapts the accelerator that the Trainer's constructor builds here."""
        self._settings = _checked_settings(self.args)
        self._replicas = Replicas(self._settings.size)
        self._trl.adapt_arguments(self.args, self._settings, self._replicas)
        upstream.disable_batch_dispatch(self.args)
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        adapt_accelerator(
            self.accelerator, self._replicas, self._start_engine, counts_replicas=self._trl.counts_replicas
        )
        upstream.rebind_gather_function(self)
        upstream.set_train_batch_size(self, _checked_train_batch_size(self.args, self._replicas.count))

    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._engine_only_evaluates:
            raise ValueError(
                "evaluate() or predict() before train() made a DeepSpeed engine that cannot train. "
                "Set eval_on_start=True in the training arguments instead."
            )
        return super().train(*args, **kwargs)  # type: ignore[misc]

    def evaluate(self: Any, *args: Any, **kwargs: Any) -> Any:
        # DPO and KTO may start an engine here, to precompute the reference's log-probabilities for a new data set.
        with self._trl.sharding_frozen_models():
            return super().evaluate(*args, **kwargs)  # type: ignore[misc]

    def get_tp_size(self: Any) -> int:
        """Returns how many of the accelerator's processes share a batch."""
        return 1 if self._trl.counts_replicas else self._settings.size

    def get_total_train_batch_size(self: Any, args: Any) -> int:
        """Returns the rows in an optimizer step. The Trainer counts a batch for every `get_tp_size()` ranks."""
        rows = super().get_total_train_batch_size(args)  # type: ignore[misc]
        return rows * self.get_tp_size() // self._settings.size

    def floating_point_ops(self: Any, inputs: dict[str, Any]) -> float:
        """Returns this rank's share of a micro-batch's operations, which the Trainer sums over all ranks."""
        return super().floating_point_ops(inputs) / self._settings.size  # type: ignore[misc]

    def compute_loss(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Computes GKD's loss and label smoothing on tiles, unless the caller wants the whole logits."""
        compute_loss = super().compute_loss  # type: ignore[misc]
        options = dict(zip(("return_outputs", "num_items_in_batch"), args, strict=False)) | kwargs
        if not options.get("return_outputs") and self._trl.can_tile_gkd_loss(compute_loss):
            return gkd_loss(self, model, inputs, options.get("num_items_in_batch"))
        if not (upstream.calls_label_smoother(compute_loss) and self._can_replace_label_smoother(inputs)):
            return compute_loss(model, inputs, *args, **kwargs)

        smoother: Callable[..., Tensor]
        if options.get("return_outputs") and not self._wants_only_loss:
            smoother = functools.partial(smooth_next_tokens, self.label_smoother)
        else:
            smoother = TiledSmoother(self.label_smoother.epsilon, inputs, self._settings.loss_reduction)
            inputs = {**inputs, QUERY: smoother.query}
        with upstream.label_smoother_replaced(self, smoother):
            return compute_loss(model, inputs, *args, **kwargs)

    def prediction_step(
        self: Any, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """Turns off the tiled loss for a step whose logits are wanted, as metrics and predictions want them."""
        with ExitStack() as stack:
            # The Trainer asks `compute_loss` for the model's outputs even when it will use only the loss.
            stack.enter_context(patch_attribute(self, "_wants_only_loss", prediction_loss_only))
            if not prediction_loss_only:
                mpu = prepared_of(self.model).mpu
                with_whole_logits = mpu.settings.model_copy(update={"tiled_loss": False})
                stack.enter_context(patch_attribute(mpu, "settings", with_whole_logits))
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)  # type: ignore[misc]

    def move_input(self: Any, data: Any, move: Callable[[Any], Any]) -> Any:
        """Moves a batch to the device, but leaves its pixels on the host unless the trainer samples."""
        if self._trl.samples or not self.is_deepspeed_enabled:  # Sampling needs all pixels on one device.
            return move(data)
        return move_all_but_pixels(data, move, self.accelerator.state.deepspeed_plugin.hf_ds_config.dtype())

    def recount_items(self: Any, count: Any, batches: list[Any], device: torch.device) -> Tensor | None:
        """Counts what a step's loss averages over: labels within documents, or documents if the loss is by sample."""
        if count is None:
            return None
        mpu = prepared_of(self.model).mpu
        if not mpu.predicts_tokens:
            return count
        count = torch.tensor(sum(count_labels(batch, mpu) for batch in batches)).to(device)
        return self._replicas.reduce(count) if self.args.average_tokens_across_devices else count

    def while_counting_tokens(self: Any) -> AbstractContextManager[None]:
        """Makes the Trainer count each replica's input tokens once, and not once for each rank."""
        return gather_replaced(self.accelerator, self._replicas.gather)

    def _can_replace_label_smoother(self: Any, inputs: Any) -> bool:
        """Tells whether the Trainer's own `LabelSmoother` would score this batch's next-token logits."""
        if type(self.label_smoother) is not LabelSmoother or self.compute_loss_func or inputs.get("labels") is None:
            return False
        # A module of the user's around the language model may read the logits, so it must get them whole.
        is_bare_or_peft = self.model is language_model(self.model) or hasattr(self.model, "get_base_model")
        return is_bare_or_peft and prepared_of(self.model).mpu.predicts_tokens

    def _start_engine(self: Any, **kwargs: Any) -> Any:
        """Takes the place of `deepspeed.initialize` for the model that is trained."""
        self._engine_only_evaluates = not self.is_in_train
        self._trl.check_model(kwargs["model"])
        result = initialize(**kwargs)
        self._trl.adapt_model(kwargs["model"])
        return result


class Trainer(SequenceParallelMixin, transformers.Trainer):
    """This is `transformers.Trainer` for a DeepSpeed config with a `sequence_parallel` section."""


def _checked_settings(args: Any) -> Settings:
    """Returns the section of the arguments' DeepSpeed config, and refuses training arguments that cannot be exact."""
    if not args.deepspeed:
        raise ValueError(f"This Trainer needs TrainingArguments(deepspeed=config), with a {SECTION} section in it.")
    settings = settings_for_launch(args.deepspeed, args.world_size)
    unsupported = {
        "neftune_noise_alpha": args.neftune_noise_alpha,
        "parallelism_config": args.parallelism_config,
        "auto_find_batch_size": args.auto_find_batch_size,
        "torch_compile": args.torch_compile,
        'train_sampling_strategy="batch_rebalance"': args.train_sampling_strategy == "batch_rebalance",
    }
    for name, is_set in unsupported.items():
        if is_set:
            raise ValueError(f"{name} cannot be combined with {SECTION}. Remove it from the training arguments.")
    return settings


def _checked_train_batch_size(args: Any, replicas: int) -> int:
    """Returns the rows that the replicas take in a step, and refuses a DeepSpeed config that names another number.

    `TrainingArguments` has filled in, or checked, `train_batch_size` as if every rank had batches of its own.
    """
    expected = replicas * args.per_device_train_batch_size * args.gradient_accumulation_steps
    given = load_config(args.deepspeed).get("train_batch_size", "auto")
    if given not in ("auto", expected):
        raise ValueError(f'train_batch_size is {given}, but the replicas take {expected} rows a step. Use "auto".')
    return expected
