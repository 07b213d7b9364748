"""TRL's trainers compute a shared prompt once, and keep the plain trainers' updates."""

from types import SimpleNamespace

import pytest
import torch
import trl

from deepspeed_alst.integrations.grouping import by_prompt
from deepspeed_alst.upstream.trl import loss_is_a_sum_over_rows
from tests.cases import extended
from tests.integrations.test_trainer import assert_same_update
from tests.integrations.test_trl import models as models
from tests.integrations.trl_runs import copies_in_training, fit

# A rollout has three prompts with four answers each, and trains in three micro-batches.
GROUPS = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GRPO", GROUPS),
        extended("DPO", {}),
        extended("RLOO", GROUPS),
        extended("GMPO", GROUPS),
        extended("GRPO", {**GROUPS, "loss_type": "bnpo"}),
        extended("GRPO", {**GROUPS, "entropy_coef": 0.5}),
        extended("GRPO", {**GROUPS, "loss_type": "grpo", "steps_per_generation": 4, "num_iterations": 2}),
        extended("GRPO", {**GROUPS, "steps_per_generation": 6, "num_iterations": 2}),
        extended("GRPO", {**GROUPS, "loss_type": "dr_grpo", "steps_per_generation": 6}),
    ],
    ids=str,
)
def test_updates_equal_the_plain_trainers(ranks, models, tmp_path, name, options):
    options = {"long_prompts": True, "eval_strategy": "no", **options}
    plain = ranks(1).run(fit, name, models, tmp_path / "plain", False, 2, **options)
    ours = ranks(2).run(fit, name, models, tmp_path / "ours", True, 2, **options)
    assert_same_update(ours[0], plain[0])
    assert ours[0].logs[0]["loss"] == pytest.approx(plain[0].logs[0]["loss"], rel=2e-4, abs=2e-5)


@pytest.mark.parametrize(
    ("name", "options", "least"),
    [("GRPO", GROUPS, 0.6), extended("RLOO", GROUPS, 0.6), extended("DPO", {}, 0.35)],
    ids=str,
)
def test_each_micro_batch_holds_whole_groups(ranks, models, tmp_path, name, options, least):
    assert min(ranks(2).run(copies_in_training, name, models, tmp_path, **options)[0]) > least


def test_rows_stay_in_their_optimizer_step_and_images_tell_prompts_apart():
    prompt_ids = torch.tensor([1, 2, 1, 1, 1, 2, 1, 2])[:, None].expand(-1, 20)
    pixels = [torch.tensor([value]) for value in (0.0, 0, 5, 0, 0, 0, 0, 0)]
    batch = {"prompt_ids": prompt_ids, "prompt_mask": torch.ones_like(prompt_ids), "pixel_values": pixels}
    order = by_prompt(batch, torch.arange(8), steps=torch.tensor([0, 0, 0, 0, 1, 1, 1, 1]))
    assert order.tolist() == [0, 3, 1, 2, 4, 6, 5, 7]


@pytest.mark.parametrize(
    "change",
    [
        {"loss_type": "bnpo"},
        {"top_entropy_quantile": 0.2},
        {"_entropy_bonus_enabled": True},
        {"aux_loss_enabled": True},
    ],
    ids=str,
)
def test_a_loss_over_a_whole_micro_batch_keeps_the_shuffle(change):
    usual = {"loss_type": "dapo", "aux_loss_enabled": False}
    assert loss_is_a_sum_over_rows(SimpleNamespace(**usual))
    assert not loss_is_a_sum_over_rows(SimpleNamespace(**usual | change))


def test_a_users_own_loss_keeps_the_shuffle():
    trainer = object.__new__(type("Own", (trl.GRPOTrainer,), {"_compute_loss": print}))
    trainer.aux_loss_enabled = False
    assert not loss_is_a_sum_over_rows(trainer)
