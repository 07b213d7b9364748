"""Tests how a DeepSpeed config is completed from the flags, and how its "auto" values are filled in."""

import copy
import types

import pytest
from transformers import TrainingArguments
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from deepspeed_alst.train.arguments import parse
from deepspeed_alst.train.fill import FilledConfig


def auto(*keys):
    return dict.fromkeys(keys, "auto")


FOR_THE_TRAINER = {
    **auto("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "bf16": {"enabled": False},
    "optimizer": {"type": "AdamW", "params": auto("lr", "betas", "eps", "weight_decay")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": auto("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"),
    },
    "zero_optimization": {
        "stage": 3,
        **auto("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"),
    },
}


def filling(config, *flags):
    args = parse(["--deepspeed_config=c", "--model=m", "--data=d", "--output-dir=o", "--max-length=9", *flags])
    return FilledConfig(config, args, 48)


def filled(config, *flags, replicas=1):
    result = filling(config, *flags)
    rows = result.settle_batch(replicas, None)
    result.settle_steps(70)
    return {**result.values, "train_batch_size": rows}


def test_auto_is_filled_as_the_trainer_does(tmp_path):
    options = {"learning_rate": 3e-4, "weight_decay": 0.1, "warmup_steps": 7}
    args = TrainingArguments(tmp_path, per_device_train_batch_size=1, use_cpu=True, **options)
    theirs = HfTrainerDeepSpeedConfig(copy.deepcopy(FOR_THE_TRAINER))
    theirs.trainer_config_process(args)
    theirs.trainer_config_finalize(args, types.SimpleNamespace(config=types.SimpleNamespace(hidden_size=48)), 70)
    flags = (f"--{key.replace('_', '-')}={value}" for key, value in options.items())
    assert filled(FOR_THE_TRAINER, *flags) == theirs.config


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (("auto", "auto", "auto"), (2, 1, 1)),
        ((16, "auto", "auto"), (16, 1, 8)),
        ((16, "auto", 2), (16, 4, 2)),
        (("auto", 3, "auto"), (6, 3, 1)),
        (("auto", "auto", 4), (8, 1, 4)),
    ],
)
def test_batch_sizes(given, expected):
    keys = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    result = filled(dict(zip(keys, given, strict=True)), replicas=2)
    assert tuple(map(result.get, keys)) == expected


def test_flags_win_over_the_config():
    config = {
        "optimizer": {"type": "AdamW", "params": {"lr": 1, "weight_decay": 1}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 1, "warmup_num_steps": 1}},
    }
    result = filled(config, "--learning-rate=0.5", "--weight-decay=0", "--warmup-steps=9")
    assert result["optimizer"]["params"] == {"lr": 0.5, "weight_decay": 0}
    assert result["scheduler"]["params"] == {"warmup_max_lr": 0.5, "warmup_num_steps": 9, "total_num_steps": 70}
    assert filled({}, "--warmup-steps=9")["scheduler"]["params"]["warmup_num_steps"] == 9


@pytest.mark.parametrize(
    ("config", "flag", "message"),
    [
        ({"optimizer": {"type": "auto"}}, "--seed=0", 'optimizer.type is "auto"'),
        ({"optimizer": {"params": {}}}, "--seed=0", 'optimizer must be an object with a "type"'),
        ({"scheduler": "cosine"}, "--seed=0", 'scheduler must be an object with a "type"'),
        ({"train_batch_size": "8"}, "--seed=0", "train_batch_size is '8'; use a whole number"),
        ({"gradient_accumulation_steps": 0}, "--seed=0", "gradient_accumulation_steps is 0"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": "1e-4"}}}, "--seed=0", "lr is the text '1e-4'"),
        ({"scheduler": {"type": "WarmupCosineLR", "params": {"cos_min_ratio": "0.1"}}}, "--seed=0", "is the text"),
        ({"scheduler": {"type": "OneCycle"}}, "--learning-rate=1", "sets the rate itself"),
        ({"scheduler": {"type": "OneCycle"}}, "--warmup-steps=1", "needs no scheduler, or one of"),
    ],
)
def test_what_cannot_be_filled_is_refused(config, flag, message):
    with pytest.raises(ValueError, match=message):
        filled(config, flag)


def test_a_schedule_does_not_replace_the_rate_in_silence():
    decay, optimizer = {"scheduler": {"type": "WarmupDecayLR"}}, {"optimizer": {"type": "SGD", "params": {"lr": 1e-5}}}
    assert filled(decay)["scheduler"]["params"]["warmup_max_lr"] == 2e-5 and not filling(decay).warnings
    assert "rises to 0.001" in filling(decay | optimizer).warnings[0]
    other = optimizer | {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.5}}}
    assert "rises to 0.5" in filling(other).warnings[0] and not filling(other, "--learning-rate=1").warnings


def test_a_resumed_run_says_that_it_keeps_its_rows():
    same, changed = (filling({"gradient_accumulation_steps": steps}) for steps in (2, 8))
    assert same.settle_batch(1, 2) == changed.settle_batch(1, 2) == 2
    assert not same.warnings and "give 8 rows a step, but a resumed run keeps its 2" in changed.warnings[0]


@pytest.mark.parametrize("alpha", ["0", "nan"])
def test_an_alpha_that_would_not_be_used_is_refused(alpha):
    with pytest.raises(SystemExit):
        filling({}, "--lora-rank=2", f"--lora-alpha={alpha}")
