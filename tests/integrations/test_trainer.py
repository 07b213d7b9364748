"""Trainers on four ranks at size 2, against the plain ones on two ranks: one device for each replica."""

import functools
import os
from unittest import mock

import datasets
import pytest
import torch
import transformers
import trl
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState

import deepspeed_alst
from tests.commands import DOCUMENTS
from tests.harness import assert_close, build, fails_everywhere, since, tiny, watch_logits, weights

ROWS = [{"input_ids": ids[:24], "labels": ids[:24]} for ids in DOCUMENTS[:14]]
COMPARED = ("loss", "eval_loss", "eval_rows", "eval_mean_logit", "grad_norm", "learning_rate", "epoch", "step")
TRL_METRICS = ("entropy", "mean_token_accuracy", "num_tokens", "eval_entropy")


class SFTTrainer(deepspeed_alst.SequenceParallelMixin, trl.SFTTrainer):
    pass


def on_cpu_ranks(function):
    """Without an accelerator, accelerate counts one process unless it is told the back end."""

    @functools.wraps(function)
    def wrapped(*args, **kwargs):
        import deepspeed

        deepspeed.utils.groups.mpu = None  # as in a new process
        AcceleratorState._reset_state(reset_partial_state=True)
        backend = mock.patch.object(
            PartialState, "_prepare_backend", lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
        )
        with backend, mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true"):
            try:
                return function(*args, **kwargs)
            finally:
                transformers.integrations.deepspeed.unset_hf_deepspeed_config()

    return wrapped


def collate(rows):
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    labels = pad([torch.tensor(row["labels"]) for row in rows], padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "labels": labels, "attention_mask": (labels >= 0).long()}


def _metrics(result):
    return {"rows": len(result.label_ids), "mean_logit": result.predictions[result.label_ids != -100].mean()}


@on_cpu_ranks
def _fit(folder, ours, stage, tokenizer=None, resume=None, evaluate_first=False, most_logits=None, **options):
    model = build(tiny())
    config = dict.fromkeys(
        ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"
    )
    config |= {"gradient_clipping": "auto", "bf16": {"enabled": "auto"}}
    config["zero_optimization"] = {
        "stage": stage,
        "reduce_bucket_size": "auto",
        "stage3_param_persistence_threshold": 0,
    }
    config["sequence_parallel"] = {"size": 2, "tiled_mlp": 7, "tiled_loss": 9}
    arguments = {
        **{"output_dir": folder, "deepspeed": config, "report_to": [], "disable_tqdm": True, "bf16": False},
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "per_device_eval_batch_size": 2},
        **{"optim": "sgd", "learning_rate": 0.25, "max_grad_norm": 100.0, "num_train_epochs": 2, "warmup_steps": 1},
        **{
            "logging_steps": 1,
            "eval_strategy": "epoch",
            "save_steps": 3,
            "include_num_input_tokens_seen": "all",
            **options,
        },
    }
    start, sizes = weights(model), watch_logits(model)
    if tokenizer:
        rows = datasets.Dataset.from_list(ROWS)
        trainer = (SFTTrainer if ours else trl.SFTTrainer)(
            model,
            trl.SFTConfig(**arguments),
            train_dataset=rows,
            eval_dataset=rows.select(range(5)),
            processing_class=transformers.AutoTokenizer.from_pretrained(tokenizer),
        )
    else:
        trainer = (deepspeed_alst.Trainer if ours else transformers.Trainer)(
            model,
            transformers.TrainingArguments(**arguments),
            collate,
            ROWS,
            ROWS[:5],
            compute_metrics=None if options.get("prediction_loss_only") else _metrics,
        )
    if evaluate_first:
        trainer.evaluate()
    trainer.train(resume_from_checkpoint=resume)
    assert most_logits is None or 0 < max(sizes) <= most_logits
    keys = (*COMPARED, *TRL_METRICS, "num_input_tokens_seen")
    logs = [{key: entry[key] for key in keys if key in entry} for entry in trainer.state.log_history]
    return logs, {name: change.tolist() for name, change in since(start, model).items()}


def assert_same_run(got, expected):
    assert len(got[0]) == len(expected[0]) == 7
    for mine, theirs in zip(got[0], expected[0], strict=True):
        assert mine == pytest.approx(theirs, rel=1e-4)
    assert_close(*({name: torch.tensor(change) for name, change in run[1].items()} for run in (got, expected)))


@pytest.mark.parametrize("stage", [0, 3])
def test_trainer_and_its_resume(ranks, tmp_path, stage):
    expected = ranks(2).run(_fit, tmp_path / "plain", False, stage)[0]
    assert_same_run(ranks(4).run(_fit, tmp_path / "ours", True, stage)[0], expected)
    assert_same_run(
        ranks(4).run(_fit, tmp_path / "again", True, stage, resume=str(tmp_path / "ours/checkpoint-3"))[0], expected
    )


def test_sft_trainer(ranks, tmp_path, model_folder):
    expected = ranks(2).run(_fit, tmp_path / "plain", False, 2, model_folder)[0]
    assert_same_run(ranks(4).run(_fit, tmp_path / "ours", True, 2, model_folder)[0], expected)


@pytest.mark.parametrize("sft", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_label_smoothing(ranks, tmp_path, model_folder, sft):
    options = {"tokenizer": model_folder if sft else None, "label_smoothing_factor": 0.2, "prediction_loss_only": True}
    expected = ranks(2).run(_fit, tmp_path / "plain", False, 2, **options)[0]
    assert_same_run(ranks(4).run(_fit, tmp_path / "ours", True, 2, most_logits=9, **options)[0], expected)


def test_training_after_an_evaluation_names_the_cure(ranks, tmp_path):
    fails_everywhere(ranks(2), "eval_on_start=True", _fit, tmp_path, True, 3, evaluate_first=True)
    logs = ranks(2).run(_fit, tmp_path, True, 2, eval_on_start=True, max_steps=1)[0][0]
    assert logs[0]["step"] == 0 and logs[0]["eval_loss"] > 0 and logs[-1]["step"] == 1


def test_inexact_arguments_are_refused(ranks, tmp_path):
    fails_everywhere(ranks(2), "neftune_noise_alpha cannot", _fit, tmp_path, True, 2, neftune_noise_alpha=5.0)
    fails_everywhere(ranks(2), "TrainingArguments(deepspeed=config)", _fit, tmp_path, True, 2, deepspeed=None)
