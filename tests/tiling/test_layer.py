"""The layer runner, on layers with any exchange points in any order."""

import functools
import itertools
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.lfm2.modeling_lfm2 import Lfm2ShortConv
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

import deepspeed_alst
from deepspeed_alst.activations.plan import EVERYTHING, NOT_STORED, LayerPlan, Plan, Tiling
from deepspeed_alst.attention.sharded import Attention
from deepspeed_alst.models import points
from deepspeed_alst.models.forward.prepared import prepared_of
from deepspeed_alst.planner.job.budget import Budget
from tests.harness import (
    Shapes,
    assert_close,
    batch,
    build,
    ds_config,
    gradients,
    matches_oracle,
    oracle_loss,
    pair,
    same_gradients,
    tiny,
)
from tests.tiling import running_mean

DOCUMENTS = batch(documents=[6, 1, 15])
SHARD = 11


class ChainLayer(GradientCheckpointingLayer):
    """Has a residual block for each letter of `kinds`, and an MLP after each block.

    The blocks are attention (A), a gated delta net (M), a short convolution (C) and a running mean (R).
    """

    def __init__(self, config, index, kinds):
        super().__init__()
        self.kinds = kinds
        for number, kind in enumerate(kinds):
            if kind == "A":
                block = qwen.Qwen3NextAttention(config, index)
            elif kind == "M":
                block = qwen.Qwen3NextGatedDeltaNet(config, index)
            elif kind == "C":
                block = Lfm2ShortConv(tiny("lfm2"), index)
            else:
                block = running_mean.RunningMean()
            self.add_module(f"block_{number}", block)
            self.add_module(f"norm_{number}", qwen.Qwen3NextRMSNorm(config.hidden_size))
            self.add_module(f"mlp_{number}", qwen.Qwen3NextMLP(config, config.intermediate_size))

    def forward(self, hidden, position_embeddings, attention_mask=None, **kwargs):
        for number, kind in enumerate(self.kinds):
            block = getattr(self, f"block_{number}")
            normed = getattr(self, f"norm_{number}")(hidden)
            if kind == "A":
                mixed, _ = block(normed, position_embeddings=position_embeddings, attention_mask=attention_mask)
            else:
                mixed = block(normed)
            hidden = hidden + mixed
            hidden = hidden + getattr(self, f"mlp_{number}")(hidden.tanh())
        return hidden


def chain_config(**overrides):
    return tiny("qwen3_next", layer_types=["full_attention"] * 2, **overrides)


def with_chains(kinds, model):
    torch.manual_seed(0)
    for index in range(len(model.model.layers)):
        model.model.layers[index] = ChainLayer(model.config, index, kinds)
    return model


def following(keeps, tile):
    """Has every pass use this plan."""
    plan = Plan(tuple(keeps), Tiling(tile, 4, None))
    return mock.patch.object(Budget, "plan", lambda *args, **kwargs: plan)


KEEPS = {
    "outputs kept": [LayerPlan(), LayerPlan()],
    "outputs recomputed": [LayerPlan(attention_from=NOT_STORED)] * 2,
    "input rebuilt from kept outputs": [LayerPlan(), LayerPlan(input_from=1)],
    "outputs kept by a rerun": [LayerPlan(attention_from=1), LayerPlan(input_from=1)],
    "graphs kept": [EVERYTHING] * 2,
}


def _every_plan_is_exact(kinds):
    plain, prepared = (with_chains(kinds, build(chain_config())) for _ in range(2))
    deepspeed_alst.prepare(prepared, ds_config())
    expected = gradients(plain, oracle_loss(plain, [DOCUMENTS]))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cannot be sharded")
        for keeps, tile in itertools.product(KEEPS.values(), (4, SHARD)):
            with following(keeps, tile):
                assert_close(gradients(prepared, prepared(**DOCUMENTS).loss, summed=True), expected)


@pytest.mark.parametrize(
    "kinds", ["CAA", *(pytest.param(kinds, marks=pytest.mark.extended) for kinds in ("AM", "AA", "MM", "AMA", "MAC"))]
)
def test_every_plan_gives_exact_gradients(ranks, kinds):
    ranks(2).run(_every_plan_is_exact, kinds)


@pytest.mark.parametrize(
    ("stage", "section"), [(3, {}), (2, {"ring_size": 2, "keep_attention_output": False})], ids=str
)
def test_updates_on_packed_documents(ranks, stage, section):
    adapt = functools.partial(with_chains, "ACA")
    ranks(2).run(matches_oracle, [DOCUMENTS, batch(seed=1)], ds_config(2, stage, **section), chain_config(), adapt)


def _work_of_a_step(kinds, is_released_run=False, **overrides):
    """Returns the most tokens in a tensor of the MLP's width, and how often attention ran forward."""
    model = with_chains(kinds, build(chain_config(intermediate_size=52, **overrides))).train()
    deepspeed_alst.prepare(model, ds_config())
    prepared_of(model).state.masks_follow_plan = is_released_run
    with following(KEEPS["outputs kept"], 4):
        model(**DOCUMENTS).loss.backward()  # This has the model checked and traced.
        spy = mock.patch.object(Attention, "forward", autospec=True, side_effect=Attention.forward)
        with Shapes() as shapes, spy as attention:
            model(**DOCUMENTS).loss.backward()
    activations = [shape for shape in shapes.made if len(shape) == 3 and shape[2] == model.config.intermediate_size]
    return max(shape[1] for shape in activations), attention.call_count


@pytest.mark.parametrize(("kinds", "attention_calls"), [("AA", 4), ("AM", 2)])
def test_such_layers_run_in_tiles_and_attend_once(ranks, kinds, attention_calls):
    assert ranks(2).run(_work_of_a_step, kinds)[0] == (4, attention_calls)


@pytest.mark.parametrize("family", ["diffllama", "longcat_flash"])
def test_published_families_that_attend_twice(ranks, family):
    ranks(2).run(matches_oracle, [DOCUMENTS, batch(seed=1)], ds_config(2, 3), tiny(family))


def _sinks_gradient_of_an_earlier_call():
    plain, prepared = pair(model=tiny("gpt_oss"))
    for model in (plain, prepared):
        for layer in model.model.layers:
            layer.self_attn.forward = functools.partial(_attend_twice, layer.self_attn.forward)
    same_gradients(plain, prepared, lambda model: model(**batch(), use_cache=False).loss)


def _attend_twice(forward, hidden_states, **kwargs):
    first, _ = forward(hidden_states=hidden_states, **kwargs)
    return forward(hidden_states=hidden_states + first, **kwargs)


def test_sinks_get_the_gradients_of_both_calls(ranks):
    ranks(2).run(_sinks_gradient_of_an_earlier_call)


def _dropout_under_plans(plans):
    """Returns the gradients under each plan, from the same seed."""
    model = with_chains("AA", build(chain_config(attention_dropout=0.3))).train()
    deepspeed_alst.prepare(model, ds_config())
    results = []
    for keeps, tile in plans:
        torch.manual_seed(3)
        with following(keeps, tile):
            results.append(gradients(model, model(**DOCUMENTS).loss))
    return results


def test_dropout_masks_do_not_depend_on_what_is_kept(ranks):
    (first, *others), _ = ranks(2).run(_dropout_under_plans, [(keeps, SHARD) for keeps in KEEPS.values()])
    for other in others:
        torch.testing.assert_close(other, first)


def _seeds_of_attention():
    with mock.patch.object(Attention, "__init__", autospec=True, side_effect=Attention.__init__) as made:
        _dropout_under_plans([(KEEPS["graphs kept"], SHARD)])
    return {call.args[2] for call in made.call_args_list}


def test_each_call_of_attention_draws_its_own_mask(ranks):
    assert len(ranks(2).run(_seeds_of_attention)[0]) == 4


def test_a_released_run_with_dropout_keeps_such_layers_whole(ranks):
    """Tiles would draw other masks than the run began with."""
    assert ranks(2).run(_work_of_a_step, "AA", is_released_run=True, attention_dropout=0.3)[0] == (SHARD, 8)


class IrregularAttention(nn.Module):
    """Calls the attention that it wraps a second time, but only on a tile of four tokens."""

    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, hidden_states, **kwargs):
        if hidden_states.shape[1] == 4:
            self.attention(hidden_states, **kwargs)
        return self.attention(hidden_states, **kwargs)


def _irregular_layer():
    _, model = pair(tiled_mlp=4)
    model.model.layers[0].self_attn = IrregularAttention(model.model.layers[0].self_attn)
    with pytest.raises(ValueError, match="LlamaDecoderLayer does not call attention and its mixers alike"):
        model(**DOCUMENTS)


def test_a_layer_whose_points_depend_on_its_tile_is_refused(ranks):
    ranks(2).run(_irregular_layer)


def _with_a_new_kind():
    with pytest.raises(ValueError, match=r"block_1.* mixes tokens"):
        _work_of_a_step("AR")
    with mock.patch.object(points, "_KINDS", [*points._KINDS, running_mean]):
        _every_plan_is_exact("ARA")
        return _work_of_a_step("AR")


def test_a_new_kind_of_point_needs_only_its_own_file(ranks):
    assert ranks(2).run(_with_a_new_kind)[0] == (4, 2)


def _with_a_mean_inside_each_mlp(model):
    for layer in model.model.layers:
        layer.mlp.act_fn = running_mean.RunningMean()
    return model


def _with_a_site_inside_the_mlp(checkpointing):
    config = ds_config(activation_checkpointing=checkpointing)
    with mock.patch.object(points, "_KINDS", [*points._KINDS, running_mean]):
        matches_oracle([DOCUMENTS], config, tiny(layers=1), _with_a_mean_inside_each_mlp)


@pytest.mark.parametrize("checkpointing", [True, False])
def test_a_site_may_lie_inside_the_mlp(ranks, checkpointing):
    ranks(2).run(_with_a_site_inside_the_mlp, checkpointing)
