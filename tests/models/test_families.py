"""Model families and their features."""

import copy
import functools
import json
import types
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

import deepspeed_alst
from deepspeed_alst.models.structure.families import verdicts
from deepspeed_alst.verifier.verify import verify
from tests.harness import (
    ROOT,
    batch,
    build,
    ds_config,
    fails_everywhere,
    gradients,
    hybrid,
    matches_oracle,
    same_gradients,
    tiny,
    with_lora,
)
from tests.models.test_batches import padded

NAMED = [
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral", "gemma2", "gemma3_text", "phi3", "granite"),
    *("cohere", "gpt2", "gpt_oss", "deepseek_v3", "qwen3_next", "qwen3_5_text", "llama4_text", "gemma3"),
]
BATCHES = [batch(2, 19), batch(1, seed=1, documents=[9, 6, 13])]


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.extended)])
@pytest.mark.parametrize("family", NAMED)
def test_named_families(ranks, family, size):
    assert verify(ranks(size), AutoConfig.for_model(family), allow_unverified_model=False)[0] == "exact"


@pytest.mark.parametrize(
    "model",
    [
        tiny("mistral", sliding_window=4),
        tiny("gemma3_text", layer_types=["sliding_attention", "full_attention"]),
        tiny("gemma2", attn_logit_softcapping=0.7, final_logit_softcapping=1.3),
        tiny("gpt_oss"),
        tiny("granite", logits_scaling=3.0, attention_multiplier=0.4, residual_multiplier=0.6),
        tiny("deepseek_v3"),
        hybrid(),
        tiny("llama4_text", 4),
    ],
    ids=lambda config: config.model_type,
)
@pytest.mark.parametrize("section", [{}, {"ring_size": 2, "keep_attention_output": False}], ids=str)
def test_features_under_zero3(ranks, model, section):
    ranks(2).run(matches_oracle, BATCHES, ds_config(2, 3, **section), model)


@pytest.mark.parametrize("model", [hybrid(), tiny("gpt_oss")], ids=["hybrid", "gpt_oss"])
def test_replicas_with_other_documents_and_no_checkpointing(ranks, model):
    config = ds_config(2, 3, activation_checkpointing=False)
    ranks(4).run(matches_oracle, BATCHES + BATCHES[::-1], config, model)


def own_loss(model, batches):
    return model(**batches[0], use_cache=False).loss


@pytest.mark.parametrize("section", [{}, {"activation_checkpointing": False}, {"ring_size": 2}], ids=str)
@pytest.mark.parametrize("stage", [2, 3])
def test_router_balance_loss(ranks, stage, section):
    model = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    ranks(2).run(
        matches_oracle, [batch(2, 13, seed) for seed in range(3)], ds_config(2, stage, **section), model, loss=own_loss
    )


@pytest.mark.parametrize(
    "model",
    [
        tiny(max_position_embeddings=12, rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}),
        tiny(
            "phi3",
            original_max_position_embeddings=12,
            rope_parameters={
                **{"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 12},
                **{"short_factor": [1.0] * 8, "long_factor": [3.0] * 8},
            },
        ),
    ],
    ids=["dynamic", "longrope"],
)
def test_rotary_scaling_follows_the_whole_length(ranks, model):
    ranks(2).run(matches_oracle, [batch(1, 21), batch(1, 9), batch(1, 17)], model=model)


def _with_backend(name):
    plain = build(tiny("mistral"))
    prepared = copy.deepcopy(plain)
    prepared.config._attn_implementation = name
    deepspeed_alst.prepare(prepared, ds_config())
    same_gradients(plain, prepared, lambda model: model(**batch()).loss)
    assert prepared.config._attn_implementation == name


@pytest.mark.parametrize(
    "name", ["sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "kernels-community/flash-attn2"]
)
def test_back_ends_are_accepted(ranks, name):
    ranks(2).run(_with_backend, name)


def _dropout_is_replayed(family, section):
    """The gradient must be that of the very masks that forward drew, which a finite difference shows."""
    options = {"attn_pdrop": 0.3, "resid_pdrop": 0.3} if family == "gpt2" else {}
    model = build(tiny(family, **options)).double()
    model = model if options else with_lora(model, dropout=0.3)
    deepspeed_alst.prepare(model, ds_config(**section))
    params = [param for param in model.parameters() if param.requires_grad]
    directions = [torch.randn_like(param) for param in params]

    def loss_at(step, seed=5):
        torch.manual_seed(seed)
        torch._foreach_add_([param.data for param in params], directions, alpha=step)
        return model(**batch(2, 13)).loss

    assert abs(loss_at(0, seed=6) - loss_at(0)) > 1e-4
    slope = sum((g * d).sum() for g, d in zip(torch.autograd.grad(loss_at(0), params), directions, strict=True))
    torch.distributed.all_reduce(slope)
    assert (loss_at(1e-4) - loss_at(-2e-4)).item() / 2e-4 == pytest.approx(slope.item(), rel=2e-3)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "section", [{}, {"keep_attention_output": False, "ring_size": 2}, {"activation_checkpointing": False}], ids=str
)
def test_dropout_is_replayed(ranks, family, section):
    ranks(2).run(_dropout_is_replayed, family, section)


class Subclass(LlamaForCausalLM):
    pass


def _prepare(make, **section):
    model = make(tiny()) if isinstance(make, type) else build(make)
    deepspeed_alst.prepare(model, ds_config(**section))
    return len(gradients(model, model(**batch()).loss))


def test_unverified_models_are_refused_by_name(ranks):
    fails_everywhere(ranks(2), "BloomForCausalLM is not known to train exactly", _prepare, tiny("bloom", None))
    fails_everywhere(
        ranks(2), "outside transformers' attention", _prepare, tiny("bloom", None), allow_unverified_model=True
    )
    fails_everywhere(ranks(2), "Subclass is not known", _prepare, Subclass)
    assert ranks(2).run(_prepare, Subclass, allow_unverified_model=True) == [21, 21]


def test_more_ranks_than_heads_names_a_ring_size(ranks):
    model = tiny(num_attention_heads=2, num_key_value_heads=1)
    fails_everywhere(ranks(4), "Set ring_size to 2", _prepare, model, size=4)
    ranks(4).run(matches_oracle, BATCHES, ds_config(4, ring_size=2), model)


def test_table_and_docs_agree():
    page = (ROOT / "docs/models.md").read_text()
    rows = [line.split(" | ") for line in page.splitlines() if line.count(" | ") >= 2]
    documented = {row[1] for row in rows if row[2].startswith("exact (")}
    assert documented == {name for name, verdict in verdicts().items() if verdict == "exact"}
    assert len(documented) >= 80


def _real_model():
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M"
    ids = AutoTokenizer.from_pretrained(name)(Path(json.__file__).read_text(), return_tensors="pt").input_ids[:, :257]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    config = ds_config(2, 2, zero={"reduce_bucket_size": 30_000_000}, tiled_mlp=50, tiled_loss=50)
    matches_oracle([{"input_ids": ids, "labels": ids}], config, adapt=lambda _: model)


@pytest.mark.extended
def test_smollm2_update_equals_plain_transformers(ranks):
    ranks(2).run(_real_model, timeout=500)


@pytest.mark.parametrize("family", ["opt", "ctrl", "gemma2"])
def test_frozen_mlps_pass_gradients_on(ranks, family):
    """With no weight gradient to show it, a ReLU hides from the probe that the product before it is needed."""
    adapt = functools.partial(with_lora, target_modules=["q_proj", "v_proj", "Wq", "Wv"])
    ranks(2).run(matches_oracle, BATCHES, model=tiny(family), adapt=adapt)


@pytest.mark.parametrize("family", ["opt", "gpt2"])
def test_left_padding_does_not_count_in_positions(ranks, family):
    ranks(2).run(matches_oracle, [padded("left")], model=tiny(family))


@pytest.mark.parametrize("family", ["gemma4_text", "gemma3n_text"])
def test_layers_that_share_keys_and_values(ranks, family):
    model = tiny(family, None)
    model.num_hidden_layers = 4
    model.num_kv_shared_layers, model.layer_types = 2, ["sliding_attention", "full_attention"] * 2
    fails_everywhere(ranks(2), "activation_checkpointing to false", _prepare, model)
    ranks(2).run(matches_oracle, BATCHES[1:], ds_config(activation_checkpointing=False), model)


def test_options_that_would_be_inexact_are_refused(ranks):
    fails_everywhere(ranks(2), "configured with layerdrop", _prepare, tiny("opt", layerdrop=0.1))


def _with_a_fused_loss_forward():
    def forward(self, input_ids=None, labels=None, skip_logits=None, **kwargs):
        """Like Liger-Kernel's, it would go past the head and the loss function unless told not to."""
        assert skip_logits is False
        return LlamaForCausalLM.forward(self, input_ids, labels=labels, **kwargs)

    plain, model = build(tiny()), build(tiny())
    model.forward = types.MethodType(forward, model)
    deepspeed_alst.prepare(model, ds_config())
    same_gradients(plain, model, lambda model: model(**batch()).loss)


def test_a_forward_patched_with_a_fused_loss(ranks):
    ranks(2).run(_with_a_fused_loss_forward)
