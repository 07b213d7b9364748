"""The checks refuse a model that a user has changed so that it would not train exactly on shards."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface
from transformers.masking_utils import create_causal_mask
from transformers.models.llama import modeling_llama

import deepspeed_alst
from tests.harness import (
    batch,
    build,
    ds_config,
    fails_everywhere,
    oracle_loss,
    pair,
    same_gradients,
    start_engine,
    tiny,
    train,
)
from tests.models.helpers import DOWN_PROJECTION, change_output, extended, loss_on_one_row

MIXES_TOKENS = "mixes tokens"


def running_mean(hidden):
    return hidden.cumsum(1) / torch.arange(1, hidden.shape[1] + 1)[:, None]


def mix_in_backward(hidden):
    if hidden.requires_grad:
        hidden.register_hook(running_mean)
    return hidden


TOKEN_MIXING = {
    "running mean": running_mean,
    "detached mean": lambda hidden: hidden - hidden.mean(1, keepdim=True).detach(),
    "shift": lambda hidden: hidden + 0.05 * hidden.roll(1, 1),
    "last token": lambda hidden: torch.cat([hidden[:, :-1], 2 * hidden[:, -1:]], 1),
    "length": lambda hidden: hidden / hidden.shape[1],
    "gradient": mix_in_backward,
}


def _run_with_mixing_hook(module_name, mixing):
    _, model = pair()
    change_output(model, module_name, TOKEN_MIXING[mixing])
    loss_on_one_row(model)


@pytest.mark.parametrize("name", ["model.embed_tokens", "model.layers.0", DOWN_PROJECTION, "model.norm", "lm_head"])
def test_a_hook_that_mixes_tokens_is_refused_by_name(ranks, name):
    fails_everywhere(ranks(2), f"The module {name},", _run_with_mixing_hook, name, "running mean")


@pytest.mark.parametrize("mixing", [mixing for mixing in TOKEN_MIXING if mixing != "running mean"])
def test_every_kind_of_mixing_is_refused(ranks, mixing):
    fails_everywhere(ranks(2), MIXES_TOKENS, _run_with_mixing_hook, DOWN_PROJECTION, mixing)


def _add_mixing_hook_after_a_step(stage, top):
    model = build(tiny())
    engine = start_engine(model, ds_config(stage=stage, top=top))
    try:
        train(engine, [batch(length=7)])
        change_output(model, DOWN_PROJECTION, TOKEN_MIXING["shift"])
        train(engine, [batch(length=7)])
    finally:
        engine.destroy()


@pytest.mark.parametrize(("stage", "top"), [(0, None), extended(3, None), (3, {"bf16": {"enabled": True}})], ids=str)
def test_mixing_that_is_added_after_the_first_step_is_refused(ranks, stage, top):
    fails_everywhere(ranks(2), MIXES_TOKENS, _add_mixing_hook_after_a_step, stage, top)


class GatedRunningMean(nn.Module):
    """This module starts as the identity, as adapters do."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(1))

    def forward(self, hidden):
        return hidden + self.gate * running_mean(hidden)


def _add_gated_mixing():
    _, model = pair()
    loss_on_one_row(model)
    model.model.layers[0].mlp = nn.Sequential(model.model.layers[0].mlp, GatedRunningMean())
    loss_on_one_row(model)


def test_a_mixing_module_is_refused_while_its_weight_is_zero(ranks):
    fails_everywhere(ranks(2), "model.layers.0.mlp.1,", _add_gated_mixing)


def attend_outside_the_interface(module, hidden_states, **kwargs):
    q = module.q_proj(hidden_states).unflatten(2, (-1, module.head_dim)).transpose(1, 2)
    return module.o_proj(F.scaled_dot_product_attention(q, q, q, is_causal=True).transpose(1, 2).flatten(2)), None


def _run_with_own_attention(**section):
    _, model = pair(**section)
    attention = model.model.layers[1].self_attn
    attention.forward = functools.partial(attend_outside_the_interface, attention)
    loss_on_one_row(model)


@pytest.mark.parametrize("checkpointing", [True, extended(False)])
def test_attention_outside_the_interface_is_refused(ranks, checkpointing):
    fails_everywhere(ranks(2), "layers.1.self_attn", _run_with_own_attention, activation_checkpointing=checkpointing)


def _run_with_registered_attention(sharpness):
    def attention(module, q, k, v, mask, scaling=None, **kwargs):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling * sharpness, enable_gqa=True)
        return out.transpose(1, 2), None

    AttentionInterface.register("registered_by_a_user", attention)
    plain, prepared = pair()
    for model in (plain, prepared):
        model.config._attn_implementation = "registered_by_a_user"
    with torch.inference_mode():
        loss_on_one_row(prepared)
    same_gradients(plain, prepared, loss_on_one_row)


def test_a_registered_attention_function_must_be_plain_attention(ranks):
    ranks(2).run(_run_with_registered_attention, sharpness=1)
    fails_everywhere(ranks(2), "does not compute plain attention", _run_with_registered_attention, sharpness=2)


def _clamp_a_gradient_after_a_pass():
    _, model = pair()
    loss_on_one_row(model)
    model.get_submodule(DOWN_PROJECTION).weight.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    loss_on_one_row(model)


def test_a_weight_s_hook_must_be_linear(ranks):
    fails_everywhere(ranks(2), f"{DOWN_PROJECTION}.weight is not linear", _clamp_a_gradient_after_a_pass)


def _run_with_tf32(mixing):
    _, model = pair()
    change_output(model, "model.layers.0", TOKEN_MIXING[mixing] if mixing else torch.tanh)
    precision_before = torch.backends.fp32_precision
    torch.backends.fp32_precision = "tf32"  # `TrainingArguments(tf32=True)` sets this.
    try:
        loss_on_one_row(model)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.backends.fp32_precision = precision_before
    assert torch.backends.cuda.matmul.fp32_precision == precision_before


def test_the_check_works_with_tf32(ranks):
    ranks(2).run(_run_with_tf32, mixing=None)
    fails_everywhere(ranks(2), MIXES_TOKENS, _run_with_tf32, mixing="last token")


def _run_model_that_needs_autocast(mixing):
    def loss_of(model):
        change_output(model, "model.norm", torch.Tensor.bfloat16)
        change_output(model, "model.layers.0", TOKEN_MIXING[mixing] if mixing else torch.tanh)
        with torch.autocast("cpu"):
            return loss_on_one_row(model).item()

    plain, prepared = pair()
    assert loss_of(prepared) == pytest.approx(loss_of(plain), rel=1e-2)


def test_a_model_that_needs_autocast_is_checked_in_it(ranks):
    ranks(2).run(_run_model_that_needs_autocast, mixing=None)
    fails_everywhere(ranks(2), "module model.layers.0,", _run_model_that_needs_autocast, mixing="last token")


def _run_with_a_penalty_in_forward():
    model = build(tiny())
    own_forward = model.forward

    def forward_with_a_penalty(**kwargs):
        output = own_forward(**kwargs, output_hidden_states=True)
        output.loss = output.loss + output.hidden_states[-1].abs().mean()
        return output

    model.forward = forward_with_a_penalty
    deepspeed_alst.prepare(model, ds_config())
    loss_on_one_row(model)


def _set_a_loss_function_after_prepare():
    _, model = pair()
    model.loss_function = lambda logits, **options: logits.mean()
    loss_on_one_row(model)


def test_a_loss_that_would_see_one_shard_is_refused(ranks):
    fails_everywhere(ranks(2), "adds a term of its own", _run_with_a_penalty_in_forward)
    fails_everywhere(ranks(2), "custom loss_function", _set_a_loss_function_after_prepare)


def _pass_a_tensor_argument(is_used):
    def steer(module, args, kwargs, output):
        return output + kwargs["steering"]

    plain, prepared = pair()
    if is_used:
        prepared.model.layers[0].register_forward_hook(steer, with_kwargs=True)
    same_gradients(plain, prepared, lambda model: model(**batch(1, 23), steering=torch.ones(1, 23, 1)).loss)


def test_a_tensor_argument_is_refused_if_the_model_uses_it(ranks):
    ranks(2).run(_pass_a_tensor_argument, is_used=False)
    fails_everywhere(ranks(2), "steering cannot be sharded", _pass_a_tensor_argument, is_used=True)


# Each takes the number of tokens, and returns further arguments for `create_causal_mask`.
MASK_OVERLAYS = {
    "prefix": lambda length: {"or_mask_function": lambda row, head, query, key: key < 4},
    "window": lambda length: {"and_mask_function": lambda row, head, query, key: query - key < 3},
    "blocks": lambda length: {"block_sequence_ids": torch.arange(length)[None] // 4},
    "no blocks": lambda length: {"block_sequence_ids": torch.full((1, length), -1)},
}


def _run_with_mask_overlay(name):
    def create_overlaid_mask(**options):
        return create_causal_mask(**options, **MASK_OVERLAYS[name](options["inputs_embeds"].shape[1]))

    def loss_of(model):
        return model(**rows).loss if model is prepared else oracle_loss(model, [rows])

    with mock.patch.object(modeling_llama, "create_causal_mask", create_overlaid_mask):
        plain, prepared = pair()
        rows = batch(documents=[9, 14])
        same_gradients(plain, prepared, loss_of)


@pytest.mark.parametrize("name", ["prefix", "window", "blocks"])
def test_mask_overlays_are_refused(ranks, name):
    fails_everywhere(ranks(2), "cannot be sharded", _run_with_mask_overlay, name)


def test_an_overlay_that_changes_nothing_is_exact(ranks):
    ranks(2).run(_run_with_mask_overlay, "no blocks")


def _call_layers_through_their_class():
    _, model = pair()
    for layer in model.model.layers:
        layer._call_impl = functools.partial(type(layer).forward, layer)
    loss_on_one_row(model)


def test_an_interception_that_is_never_reached_is_an_error(ranks):
    fails_everywhere(ranks(2), "was intercepted, but never called", _call_layers_through_their_class)
