"""Which norms are fused on a GPU."""

import copy
from unittest import mock

import pytest
import torch

from deepspeed_alst.models.intercept.norms import FusedNorms
from tests.harness import batch, build, ds_config, matches_oracle, tiny, with_lora
from tests.kernel_stand_ins import card


@pytest.mark.parametrize(
    ("family", "fused_count"),
    [("llama", 2), ("qwen3", 4), ("olmo2", 4), ("gemma2", 0), ("gpt_oss", 2), ("qwen3_next", 0)],
)
def test_only_norms_that_equal_torch_s_are_fused(family, fused_count):
    model = build(tiny(family, None))
    forwards = FusedNorms().forwards_in(model.base_model.layers[0])
    assert len(forwards) == fused_count
    for norm, forward in forwards.items():
        inputs = torch.randn(2, 3, len(norm.weight))
        torch.testing.assert_close(forward(inputs), norm(inputs))
        # An input may have another dtype than the weight.
        assert torch.equal(forward(inputs.bfloat16()), norm(inputs.bfloat16()))


def test_a_norm_that_a_user_changed_is_left_alone():
    layer = build(tiny()).model.layers[0]
    layer.input_layernorm.forward = copy.copy(layer.input_layernorm).forward
    assert list(FusedNorms().forwards_in(layer)) == [layer.post_attention_layernorm]
    with mock.patch.object(type(layer.input_layernorm), "forward", lambda self, inputs: inputs):
        assert not FusedNorms().forwards_in(layer)


def _train_with_fused_norms(family, adapt):
    with card(any_dtype=True, side=4), mock.patch.object(torch, "rms_norm", side_effect=torch.rms_norm) as rms_norm:
        matches_oracle([batch(2, 9)], ds_config(2, 3), tiny(family, layers=1), adapt)
    assert rms_norm.called


@pytest.mark.parametrize(("family", "adapt"), [("qwen3", None), ("llama", with_lora)])
def test_updates_with_fused_norms(ranks, family, adapt):
    ranks(2).run(_train_with_fused_norms, family, adapt)
