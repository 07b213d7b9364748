"""Checks what we assume of TRL's trainers."""

import inspect
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import trl
from trl.experimental.gkd import GKDTrainer
from trl.trainer import sft_trainer

from deepspeed_alst.upstream import trl as upstream
from tests.harness import build, tiny

WITH_ROLLOUTS = [trl.GRPOTrainer, trl.RLOOTrainer, trl.DistillationTrainer]


def test_add_fused_lm_head():
    model = build(tiny(layers=1))
    assert "add_fused_lm_head(" in inspect.getsource(trl.SFTTrainer.__init__)
    assert not upstream.has_fused_head(model.forward)
    calls = []
    with upstream.fused_heads_recorded(trl.SFTTrainer, calls.append):
        sft_trainer.add_fused_lm_head(model)
    assert upstream.has_fused_head(model.forward)
    assert {"temperature", "cast_lm_head_to_fp32", "outputs"} <= calls[0].keys()


def test_fused_output():
    fields = dict.fromkeys(["log_probs", "entropy", "is_top1", "label_mask", "aux_loss"], 1)
    assert dict(upstream.fused_output(**fields)) == fields


@pytest.mark.parametrize(
    ("patch", "name"),
    [
        (upstream.gather_replaced, "gather"),
        (upstream.gather_object_replaced, "gather_object"),
        (upstream.set_seed_replaced, "set_seed"),
        (upstream.prepare_deepspeed_wrapped, "prepare_deepspeed"),
    ],
)
def test_a_patch_of_a_module_lasts_for_its_block_even_after_an_error(patch, name):
    module = sys.modules[trl.GRPOTrainer.__module__]
    original = getattr(module, name)
    with pytest.raises(KeyError), patch(trl.GRPOTrainer, lambda *args: "ours"):
        assert getattr(module, name)() == "ours"
        raise KeyError
    assert getattr(module, name) is original


@pytest.mark.parametrize(
    ("trainer_class", "wrap"),
    [
        *((trainer_class, upstream.wrap_rollout) for trainer_class in WITH_ROLLOUTS),
        *((trainer_class, upstream.wrap_generation) for trainer_class in WITH_ROLLOUTS),
        (trl.GRPOTrainer, upstream.wrap_reward_calculation),
        (trl.RLOOTrainer, upstream.wrap_reward_calculation),
        (GKDTrainer, upstream.wrap_gkd_sampling_choice),
        (GKDTrainer, upstream.wrap_gkd_generation),
    ],
)
def test_a_trainer_calls_the_methods_that_we_wrap(trainer_class, wrap):
    trainer = object.__new__(trainer_class)
    wrap(trainer, print)
    (name,) = vars(trainer)
    assert re.search(rf"self\.{name}\b", inspect.getsource(sys.modules[trainer_class.__module__]))


@pytest.mark.parametrize("trainer_class", WITH_ROLLOUTS)
def test_a_trainer_gathers_over_all_ranks_only_inside_a_rollout(trainer_class):
    rollout = inspect.getsource(trainer_class._generate_and_score_completions)
    assert "self._generate(" in rollout
    assert trainer_class is trl.DistillationTrainer or "self._calculate_rewards(" in rollout
    for name in ("compute_loss", "_compute_loss", "log", "_prepare_inputs"):
        assert not re.search(r"(?<![.\w])gather(_object)?\(", inspect.getsource(getattr(trainer_class, name)))


@pytest.mark.parametrize(
    ("trainer_class", "names"),
    [
        (trl.GRPOTrainer, ["reward_funcs", "_metrics", "_pending_metrics", "environments", "_environment_pool"]),
        (trl.GRPOTrainer, ["_step", "loss_type", "top_entropy_quantile", "_entropy_bonus_enabled", "aux_loss_enabled"]),
        (trl.RLOOTrainer, ["reward_funcs", "_metrics", "_step", "num_iterations", "aux_loss_enabled"]),
        (trl.DistillationTrainer, ["_env_reward_types", "_forward_redirection", "environments", "_environment_pool"]),
    ],
)
def test_a_trainer_has_the_attributes_that_we_set(trainer_class, names):
    source = inspect.getsource(sys.modules[trainer_class.__module__])
    assert [name for name in names if not re.search(rf"self\.{name}(: .*)? = ", source)] == []


@pytest.mark.parametrize("name", ["generation_batch_size", "steps_per_generation"])
def test_recording_the_size_of_a_rollout_changes_no_config(tmp_path, name):
    upstream.record_rollout_sizes(trl.GRPOTrainer)
    (plain_post_init,) = inspect.getclosurevars(trl.GRPOConfig.__post_init__).nonlocals.values()
    config = trl.GRPOConfig(tmp_path, bf16=False, **{name: 16})
    with mock.patch.object(trl.GRPOConfig, "__post_init__", plain_post_init):
        plain = trl.GRPOConfig(tmp_path, bf16=False, **{name: 16})
    assert (upstream.given_rollout_size(config), upstream.given_rollout_size(plain)) == (name, None)
    assert config.to_dict() == plain.to_dict()


@pytest.mark.parametrize("trainer_class", [trl.GRPOTrainer, trl.RLOOTrainer])
def test_a_rollout_is_cut_into_micro_batches_after_one_last_permutation(trainer_class):
    calls = re.findall(r"\w+_dict(?=\()", inspect.getsource(trainer_class._prepare_inputs))
    assert calls == ["shuffle_sequence_dict", "permute_sequence_dict", "split_tensor_dict"]


def test_a_changed_distillation_loss_is_refused():
    trainer = SimpleNamespace(_compute_loss=lambda: None)
    with pytest.raises(ValueError, match="overrides _compute_loss"):
        upstream.replace_distillation_loss(trainer, print)
