"""What we assume of TRL's trainers."""

import inspect
import re

import pytest
import trl
from trl.trainer import sft_trainer

from deepspeed_alst.upstream import trl as upstream
from tests.harness import build, tiny


def test_add_fused_lm_head():
    model = build(tiny())
    assert "add_fused_lm_head(" in inspect.getsource(trl.SFTTrainer.__init__)
    assert not upstream.has_fused_head(model.forward)
    calls = []
    with upstream.fused_heads_added(trl.SFTTrainer, calls.append):
        sft_trainer.add_fused_lm_head(model)
    assert upstream.has_fused_head(model.forward)
    assert {"temperature", "cast_lm_head_to_fp32", "outputs"} <= calls[0].keys()


def test_fused_output():
    fields = dict.fromkeys(["log_probs", "entropy", "is_top1", "label_mask", "aux_loss"], 1)
    assert dict(upstream.fused_output(**fields)) == fields


@pytest.mark.parametrize("trainer", [trl.GRPOTrainer, trl.RLOOTrainer, trl.DistillationTrainer])
def test_a_rollout_gathers_only_through_names_that_we_replace(trainer):
    roll_out = inspect.getsource(getattr(trainer, upstream.ROLL_OUT))
    assert f"self.{upstream.GENERATE}(" in roll_out
    assert trainer is trl.DistillationTrainer or f"self.{upstream.REWARDS}(" in roll_out
    for name in ("compute_loss", "_compute_loss", "log", "_prepare_inputs"):
        assert not re.search(r"(?<![.\w])gather(_object)?\(", inspect.getsource(getattr(trainer, name)))


def test_the_config_notes_which_size_was_given(tmp_path):
    upstream.note_rollout_sizes(trl.RLOOTrainer)
    for name in ("generation_batch_size", "steps_per_generation"):
        assert upstream.given_rollout_size(trl.RLOOConfig(tmp_path, bf16=False, **{name: 8})) == name
