"""Compares TRL's trainers, with two ranks in each replica, to the plain ones with one rank for each replica."""

import functools
import importlib
import pkgutil
import string
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import trl
import trl.experimental

import deepspeed_alst
from deepspeed_alst import SequenceParallelMixin
from deepspeed_alst.integrations.trl import EXACT_TRAINERS, TrlSupport, size_rollouts_by_replicas
from deepspeed_alst.models.forward.prepared import PreparedModel
from deepspeed_alst.verifier.ranks import RankError
from tests.harness import fails_everywhere
from tests.integrations.test_trainer import assert_same_update
from tests.integrations.trl_runs import (
    assert_trl_is_unchanged,
    checks_of_the_model,
    classes_of,
    fit,
    most_logits_at_once,
    save_models,
    trl_code,
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    save_models(folder)
    return folder


def broken_reward(prompts, **other_columns):
    return [0.0] * (len(prompts) if dist.get_rank() == 0 else 1)


def rollout(prompts, trainer):
    """Samples from the policy, and counts the prompts that this rank was given."""
    trainer.prompts_rolled_out += len(prompts)
    prompt_ids = trainer.processing_class(prompts)["input_ids"]
    completion_ids = []
    with trl.models.unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator) as model:
        for ids in prompt_ids:
            tokens = model.generate(torch.tensor([ids]), do_sample=True, min_new_tokens=4, max_new_tokens=4)
            completion_ids.append(tokens[0, len(ids) :].tolist())
    return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None, "unpicklable": lambda: None}


def sharded_rollout(prompts, trainer):
    """Samples with our `generate` if the trainer has the mixin."""
    generate = trainer.model.generate
    if isinstance(trainer, SequenceParallelMixin):
        generate = functools.partial(deepspeed_alst.generate, trainer.model)
    batch = trainer.processing_class(prompts, padding=True, padding_side="left", return_tensors="pt")
    with trl.models.unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator):
        tokens = generate(**batch, do_sample=True, min_new_tokens=4, max_new_tokens=4)
    prompt_ids = trainer.processing_class(prompts)["input_ids"]
    return {"prompt_ids": prompt_ids, "completion_ids": tokens[:, -4:].tolist(), "logprobs": None}


def broken_rollout(prompts, trainer):
    if dist.get_rank() > 0:
        raise OSError("The sampler is down.")
    return rollout(prompts, trainer)


def uneven_rollout(prompts, trainer):
    if dist.get_rank() > 0:
        sharded_rollout(prompts, trainer)
    return sharded_rollout(prompts, trainer)


def rollout_without_adapter(prompts, trainer):
    with trainer.model.disable_adapter():
        return sharded_rollout(prompts, trainer)


class Observing:
    def reset(self, **row):
        return string.ascii_lowercase[torch.randint(26, ())]


class Scoring(Observing):
    def get_reward(self):
        return torch.rand(()).item()


class Unscorable(Observing):
    def get_reward(self):
        raise OSError("The judge is down.")


class Crashing:
    def reset(self, **row):
        raise OSError("The sandbox is down.")


def case(name, stage, *, replicas, marks=(), **options):
    label = "-".join([name, f"zero{stage}", f"replicas{replicas}", *options])
    return pytest.param(name, stage, replicas, options, marks=marks, id=label)


def extended_case(name, stage, **options):
    return case(name, stage, replicas=2, marks=pytest.mark.extended, **options)


# Without this section the default plan runs, which keeps everything for so small a model.
TILED = {"tiled_mlp": 17}
ONE_MICRO_BATCH = {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 4}

# Every trainer has a case here. One replica already shows a trainer that counts ranks. Two replicas also check the
# gathers between replicas: with an accelerator that counts ranks, with one that counts replicas, and in rollouts.
CASES = [
    case("SFT", 2, replicas=2),
    case("DPO", 3, replicas=2, use_weighting=True, loss_type=["sigmoid", "sft"], section=TILED),
    case("GRPO", 3, replicas=2, steps_per_generation=1, entropy_coef=0.1, temperature=0.8),
    case("Distillation", 3, replicas=1, beta=0.3, temperature=0.8, two_teachers=True),
    case("KTO", 2, replicas=1, lora=True, **ONE_MICRO_BATCH),
    case("GMPO", 2, replicas=1, **ONE_MICRO_BATCH),
    case("RLOO", 1, replicas=1, **ONE_MICRO_BATCH),
    case("Reward", 3, replicas=1, **ONE_MICRO_BATCH),
    case("GKD", 2, replicas=1, seq_kd=True, **ONE_MICRO_BATCH),
    case("ORPO", 0, replicas=1, **ONE_MICRO_BATCH),
    case("CPO", 2, replicas=1, **ONE_MICRO_BATCH),
]
EXTENDED_CASES = [
    extended_case("SFT", 2, model="no_experts", section=TILED),
    extended_case("DPO", 3, lora=True, section=TILED),
    extended_case("DPO", 0, model="experts", section=TILED),
    extended_case("DPO", 2, model="no_experts", section=TILED),
    extended_case("DPO", 2),
    # Against its own precomputed values a policy ties, and rounding decides the first step's rewards/accuracies.
    extended_case("DPO", 2, precompute_ref_log_probs=True, ref_model="teacher"),
    extended_case("DPO", 3, sync_ref_model=True, ref_model_sync_steps=1, section={**TILED, "ring_size": 2}),
    extended_case("KTO", 2, section=TILED),
    extended_case("KTO", 3, precompute_ref_log_probs=True, section=TILED),
    extended_case("GRPO", 2, rollout_func=rollout, generation_batch_size=16, loss_type="grpo", section=TILED),
    extended_case("GRPO", 3, rollout_func=rollout),
    extended_case("GRPO", 3, rollout_func=sharded_rollout, lora=True),
    extended_case("GRPO", 2, generation_kwargs={"max_time": 1e6}),  # The leader then samples alone.
    extended_case("GRPO", 3, lora=True, num_iterations=2, top_entropy_quantile=0.73, section=TILED),
    extended_case("GRPO", 0, model="gpt2", scale_rewards="batch", loss_type="bnpo", log_completions=True),
    extended_case("GRPO", 2, cast_lm_head_to_fp32=True, section={**TILED, "disable_in_eval": True}),
    extended_case("GRPO", 3, environment_factory=Observing),
    extended_case("GRPO", 2, environment_factory=Scoring),
    extended_case("GMPO", 2, section=TILED),
    extended_case("RLOO", 3, lora=True, normalize_advantages=True, section=TILED),
    extended_case("Reward", 2, lora=True, center_rewards_coefficient=0.1, section=TILED),
    extended_case("GKD", 3, seq_kd=True, section=TILED),
    extended_case("GKD", 2, lmbda=0.0, beta=0.0),
    extended_case("Distillation", 3, beta=0.3, temperature=0.8, two_teachers=True, section=TILED),
    extended_case("Distillation", 2, beta=1.0, lora=True),
    extended_case("Distillation", 2, environment_factory=Scoring),
    extended_case("ORPO", 2, section=TILED),
    extended_case("CPO", 2, section=TILED),
]


def assert_same_runs(ours, plain):
    """Compares every rank's log with the plain trainer's, and the first rank's update."""
    assert len(plain[0].logs) == 4  # There are two steps, an evaluation and a summary.
    for run in ours:
        for entry, expected_entry in zip(run.logs, plain[0].logs, strict=True):
            assert entry == pytest.approx(expected_entry, rel=2e-4, abs=2e-5, nan_ok=True)
    assert_same_update(ours[0], plain[0])


@pytest.mark.parametrize(("name", "stage", "replicas", "options"), CASES + EXTENDED_CASES)
def test_updates_and_metrics_equal_the_plain_trainers(ranks, models, tmp_path, name, stage, replicas, options):
    plain = ranks(replicas).run(fit, name, models, tmp_path / "plain", False, stage, timeout=120, **options)
    ours = ranks(2 * replicas).run(fit, name, models, tmp_path / "ours", True, stage, timeout=120, **options)
    assert_same_runs(ours, plain)
    # Only the first rank of each replica calls a `rollout_func`.
    assert [run.prompts_rolled_out for run in ours[::2]] == [run.prompts_rolled_out for run in plain]
    assert not any(run.prompts_rolled_out for run in ours[1::2])


@pytest.mark.extended
def test_sampling_from_partitioned_weights(ranks, models, tmp_path):
    """The plain trainer gathers its weights, as its backward fails after it has sampled without."""
    plain = ranks(2).run(fit, "GRPO", models, tmp_path, False, 3, long_prompts=True)
    ours = ranks(4).run(fit, "GRPO", models, tmp_path, True, 3, long_prompts=True, ds3_gather_for_generation=False)
    assert_same_runs(ours, plain)


@pytest.mark.extended
@pytest.mark.parametrize(("name", "stage"), [("DPO", 3), ("GRPO", 2), ("GRPO", 3), ("GKD", 2), ("Reward", 2)])
def test_a_resumed_run_equals_the_plain_trainers(ranks, models, tmp_path, name, stage):
    def resumed(pool, folder, ours):
        pool.run(fit, name, models, folder, ours, stage, save_strategy="steps", save_steps=1)
        return pool.run(fit, name, models, folder, ours, stage, resume=str(folder / "checkpoint-1"))

    assert_same_runs(resumed(ranks(4), tmp_path / "ours", True), resumed(ranks(2), tmp_path / "plain", False))


@pytest.mark.extended
@pytest.mark.parametrize("name", ["DPO", "KTO", "Reward", "GKD", "GRPO", "RLOO", "Distillation"])
def test_in_bf16(ranks, models, tmp_path, name):
    options = {"max_steps": 1, "eval_strategy": "no"}
    if name == "GKD":
        options["lmbda"] = 0.0
    ours = ranks(4).run(fit, name, models, tmp_path, True, 3, bf16=True, section=TILED, **options)[0]
    plain = ranks(2).run(fit, name, models, tmp_path, False, 3, bf16=True, **options)[0]
    assert_same_update(ours, plain, tolerance=0.2)
    if name == "GKD":  # Plain GKD computes its divergence in bf16, which puts it some percent away from fp32's.
        plain = ranks(2).run(fit, name, models, tmp_path, False, 3, **options)[0]
    assert ours.logs[0]["loss"] == pytest.approx(plain.logs[0]["loss"], rel=0.03)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["DPO", "KTO", "GRPO", "RLOO", "GKD", "Distillation"])
def test_no_model_makes_more_than_a_tile_of_logits(ranks, models, tmp_path, name):
    """The token-wise check makes logits for 11 tokens, and sampling makes them for one token of each row."""
    ours = ranks(4).run(most_logits_at_once, name, models, tmp_path, True, 3)
    plain = ranks(2).run(most_logits_at_once, name, models, tmp_path, False, 3)
    assert max(ours) <= 11 < max(plain)


@pytest.mark.parametrize(
    ("stage", "options", "message"),
    [
        (2, {"use_transformers_continuous_batching": True}, "continuous_batching cannot"),
        (2, {"section": {"loss_reduction": "sample"}}, "loss_reduction"),
        (2, {"num_generations": 8}, "sample 4 completions at a time"),
    ],
    ids=["continuous_batching", "loss_reduction", "num_generations"],
)
def test_inexact_options_are_refused(ranks, models, tmp_path, stage, options, message):
    fails_everywhere(ranks(2), message, fit, "GRPO", models, tmp_path, True, stage, eval_strategy="no", **options)


@pytest.mark.parametrize(
    "name",
    ["GRPO", *(pytest.param(name, marks=pytest.mark.extended) for name in ("RLOO", "GKD", "Distillation", "DPO"))],
)
def test_later_steps_do_not_check_the_model_again(ranks, models, tmp_path, name):
    early, late = (ranks(2).run(checks_of_the_model, name, models, tmp_path, steps)[0] for steps in (2, 4))
    assert 0 < early == late


def extended_fault(name, stage, message, **options):
    return pytest.param(name, stage, options, message, marks=pytest.mark.extended, id=f"{name}-{message}")


@pytest.mark.parametrize(
    ("name", "stage", "options", "message"),
    [
        pytest.param("GRPO", 3, {"rollout_func": broken_rollout}, "The sampler is down", id="GRPO-rollout_func"),
        extended_fault("GRPO", 2, "returned 1 rewards", reward=broken_reward),
        extended_fault("GRPO", 3, "The sandbox is down", environment_factory=Crashing),
        extended_fault("GRPO", 3, "ZeRO-3 has partitioned", rollout_func=rollout, ds3_gather_for_generation=False),
        extended_fault("GRPO", 3, "same order", rollout_func=uneven_rollout, ds3_gather_for_generation=False, beta=0.0),
        extended_fault("GRPO", 2, "on one rank only", rollout_func=rollout_without_adapter, lora=True),
        extended_fault("GRPO", 2, "The judge is down", environment_factory=Unscorable),
        extended_fault("Distillation", 2, "The judge is down", environment_factory=Unscorable),
    ],
)
def test_faults_in_a_rollout_reach_every_rank(ranks, models, tmp_path, name, stage, options, message):
    fails_everywhere(ranks(4), message, fit, name, models, tmp_path, True, stage, eval_strategy="no", **options)


def _fit_with_a_rank_that_runs_out_of_memory(*args):
    def decode(*args):
        if dist.get_rank() == 0:
            raise torch.OutOfMemoryError("The card is full.")
        raise SystemError("The launcher ends this rank.")

    with mock.patch.object(PreparedModel, "decode", decode):
        fit(*args)


@pytest.mark.extended
def test_a_rank_that_fails_alone_in_sampling_starts_no_further_collective(ranks, models, tmp_path):
    with pytest.raises(RankError) as failure:
        ranks(2).run(_fit_with_a_rank_that_runs_out_of_memory, "GRPO", models, tmp_path, True, 2, timeout=60)
    assert failure.value.errors == ["OutOfMemoryError: The card is full.", "SystemError: The launcher ends this rank."]


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
@pytest.mark.parametrize(
    ("given", "expected"),
    [({"generation_batch_size": 32}, (32, 8)), ({"steps_per_generation": 4}, (16, 4)), ({}, (8, 2))],
)
def test_the_given_size_of_a_rollout_is_kept(tmp_path, monkeypatch, name, given, expected):
    trainer_class, config_class = classes_of(name)
    type("Long", (SequenceParallelMixin, trainer_class), {})
    monkeypatch.setattr(config_class, "world_size", 4)
    config = config_class(tmp_path, bf16=False, per_device_train_batch_size=2, gradient_accumulation_steps=2, **given)
    for _ in range(2):  # A second trainer may get the same config.
        size_rollouts_by_replicas(config, replicas=2)
        assert (config.generation_batch_size, config.steps_per_generation) == expected


def test_a_size_of_unknown_origin_is_refused():
    config = SimpleNamespace(
        per_device_train_batch_size=2, gradient_accumulation_steps=2, generation_batch_size=32, steps_per_generation=4
    )
    with pytest.raises(ValueError, match="Define the trainer's class before"):
        size_rollouts_by_replicas(config, replicas=2)


def _all_trainers():
    modules = [trl]
    for package in pkgutil.iter_modules(trl.experimental.__path__, "trl.experimental."):
        if package.ispkg and "openreward" not in package.name:
            modules.append(importlib.import_module(package.name))
    return {getattr(module, name) for module in modules for name in dir(module) if name.endswith("Trainer")}


def _is_alias_of(trainer, originals):
    """Tells whether the trainer only gives another import path to one of `originals`."""
    adds_methods = any("__" not in name for name in vars(trainer))
    return trainer.__base__ in originals and not adds_methods and "bema" not in trainer.__module__


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_trainer_is_tested_or_refused():
    trainers = _all_trainers()
    tested = {classes_of(case.values[0])[0] for case in CASES}
    assert {trainer.__name__ for trainer in tested} == set(EXACT_TRAINERS)
    assert len(trainers) > len(tested)
    for trainer in trainers:
        with_mixin = type("Long", (SequenceParallelMixin, trainer), {})
        if trainer in tested or _is_alias_of(trainer, tested):
            TrlSupport(object.__new__(with_mixin))
        else:
            with pytest.raises(ValueError, match=f"{trainer.__name__} cannot be combined"):
                with_mixin()


def test_defining_a_trainer_class_leaves_trl_as_it_was():
    """`fit` checks the same after building and after training, in every run above."""
    trainers = [trl.GRPOTrainer, trl.RLOOTrainer, trl.DPOTrainer]
    before = trl_code()
    assert "_prepare_inputs" in before[trl.GRPOTrainer]
    for trainer in trainers:
        type("Long", (SequenceParallelMixin, trainer), {})
    assert_trl_is_unchanged(before)
