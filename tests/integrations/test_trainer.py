"""Compares our Trainer, with two ranks in each replica, to the plain Trainer with one rank for each replica."""

from typing import NamedTuple

import datasets
import pytest
import torch
import transformers
import trl

import deepspeed_alst
from tests.commands import DOCUMENTS
from tests.harness import assert_close, build, fails_everywhere, since, tiny, watch_logits, weights
from tests.launching import on_cpu_ranks
from tests.vision import letter_tokenizer

ROWS = [{"input_ids": ids[:24], "labels": ids[:24]} for ids in DOCUMENTS[:14]]
LOSS_TILE = 9
TRAINER_METRICS = ("loss", "eval_loss", "grad_norm", "learning_rate", "epoch", "step", "num_input_tokens_seen")
SFT_METRICS = ("entropy", "mean_token_accuracy", "num_tokens", "eval_entropy")
COMPARED = (*TRAINER_METRICS, *SFT_METRICS, "eval_rows", "eval_mean_logit")


class SFTTrainer(deepspeed_alst.SequenceParallelMixin, trl.SFTTrainer):
    pass


class Run(NamedTuple):
    """A `Run` is what one rank reports of a training run: its log, and each parameter's update as a NumPy array."""

    logs: list
    update: dict
    prompts_rolled_out: int = 0


def update_since(start, model):
    return {name: change.numpy() for name, change in since(start, model).items()}


def assert_same_update(got, expected, **options):
    updates = [{name: torch.tensor(change) for name, change in run.update.items()} for run in (got, expected)]
    assert_close(*updates, **options)


def auto_config(stage, section, reduce_bucket_size="auto"):
    """Returns a DeepSpeed config that leaves to the Trainer all that it can fill in."""
    return {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": reduce_bucket_size,
            "stage3_param_persistence_threshold": 0,
        },
        "sequence_parallel": {"size": 2, **section},
    }


def collate(rows):
    labels = [torch.tensor(row["labels"]) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "labels": labels, "attention_mask": (labels >= 0).long()}


def _metrics(result):
    return {"rows": len(result.label_ids), "mean_logit": result.predictions[result.label_ids != -100].mean()}


def _build_trainer(model, folder, ours, stage, sft, options):
    """On two replicas, an epoch has a whole step and a short one, and the last evaluation batch is short too."""
    arguments = {
        "output_dir": folder,
        "deepspeed": auto_config(stage, {"tiled_loss": LOSS_TILE}),
        "report_to": [],
        "disable_tqdm": True,
        "bf16": False,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "per_device_eval_batch_size": 2,
        "optim": "sgd",
        "learning_rate": 0.25,
        "max_grad_norm": 100.0,
        "num_train_epochs": 2,
        "warmup_steps": 1,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "include_num_input_tokens_seen": "all",
        **options,
    }
    if sft:
        trainer_class = SFTTrainer if ours else trl.SFTTrainer
        rows = datasets.Dataset.from_list(ROWS)
        return trainer_class(
            model,
            trl.SFTConfig(**arguments),
            train_dataset=rows,
            eval_dataset=rows.select(range(5)),
            processing_class=letter_tokenizer(),
        )
    trainer_class = deepspeed_alst.Trainer if ours else transformers.Trainer
    return trainer_class(
        model,
        transformers.TrainingArguments(**arguments),
        data_collator=collate,
        train_dataset=ROWS,
        eval_dataset=ROWS[:5],
        compute_metrics=None if options.get("prediction_loss_only") else _metrics,
    )


@on_cpu_ranks
def _fit(folder, ours, stage, sft=False, resume=None, evaluate_first=False, **options):
    model = build(tiny(layers=1))
    start = weights(model)
    tokens_per_head_call = watch_logits(model)
    trainer = _build_trainer(model, folder, ours, stage, sft, options)
    if evaluate_first:
        trainer.evaluate()
    trainer.train(resume_from_checkpoint=resume)
    if ours and options.get("prediction_loss_only"):
        assert 0 < max(tokens_per_head_call) <= LOSS_TILE
    logs = [{key: entry[key] for key in COMPARED if key in entry} for entry in trainer.state.log_history]
    return Run(logs, update_since(start, model))


def assert_same_run(got, expected, log_entries=7):
    assert len(got.logs) == log_entries
    for entry, expected_entry in zip(got.logs, expected.logs, strict=True):
        assert entry == pytest.approx(expected_entry, rel=1e-4)
    assert_same_update(got, expected)


@pytest.mark.parametrize("stage", [pytest.param(0, marks=pytest.mark.extended), 3])
def test_trainer_and_its_resume(ranks, tmp_path, stage):
    expected = ranks(2).run(_fit, tmp_path / "plain", False, stage)[0]
    unbroken = ranks(4).run(_fit, tmp_path / "ours", True, stage, save_strategy="steps", save_steps=3)[0]
    assert_same_run(unbroken, expected)
    resumed = ranks(4).run(_fit, tmp_path / "again", True, stage, resume=str(tmp_path / "ours/checkpoint-3"))[0]
    assert_same_run(resumed, expected)


@pytest.mark.extended
@pytest.mark.parametrize("options", [{}, {"label_smoothing_factor": 0.2, "prediction_loss_only": True}], ids=str)
def test_sft_trainer_over_two_epochs(ranks, tmp_path, options):
    expected = ranks(2).run(_fit, tmp_path / "plain", False, 2, sft=True, **options)[0]
    assert_same_run(ranks(4).run(_fit, tmp_path / "ours", True, 2, sft=True, **options)[0], expected)


def test_label_smoothing(ranks, tmp_path):
    options = {"label_smoothing_factor": 0.2, "prediction_loss_only": True, "num_train_epochs": 1, "warmup_steps": 0}
    expected = ranks(2).run(_fit, tmp_path / "plain", False, 0, **options)[0]
    assert_same_run(ranks(4).run(_fit, tmp_path / "ours", True, 0, **options)[0], expected, log_entries=4)


def test_training_after_an_evaluation_names_the_cure(ranks, tmp_path):
    fails_everywhere(ranks(2), "eval_on_start=True", _fit, tmp_path, True, 3, evaluate_first=True)
    options = {"eval_on_start": True, "eval_strategy": "no", "max_steps": 1, "gradient_accumulation_steps": 1}
    logs = ranks(2).run(_fit, tmp_path, True, 2, **options)[0].logs
    assert logs[0]["step"] == 0 and logs[0]["eval_loss"] > 0
    assert logs[-1]["step"] == 1


def test_inexact_arguments_are_refused(ranks, tmp_path):
    fails_everywhere(ranks(2), "neftune_noise_alpha cannot", _fit, tmp_path, True, 2, neftune_noise_alpha=5.0)
    fails_everywhere(ranks(2), "TrainingArguments(deepspeed=config)", _fit, tmp_path, True, 2, deepspeed=None)
