"""Model families and their features."""

import copy
import json
import types
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

import deepspeed_alst
from deepspeed_alst.models.structure.families import EXACT, verdicts
from deepspeed_alst.verifier.verify import verify
from tests.harness import (
    ROOT,
    batch,
    build,
    ds_config,
    fails_everywhere,
    hybrid,
    matches_oracle,
    same_gradients,
    tiny,
    with_lora,
)
from tests.kernel_stand_ins import A100, card
from tests.models.helpers import extended, own_loss, planned_config
from tests.models.test_batches import padded

BATCHES = [batch(2, 11), batch(1, seed=1, documents=[9, 6, 13])]
FAMILIES = ["qwen2", "cohere"]
# Other tests in `make test` train each of these too.
FURTHER_FAMILIES = [
    "qwen3_moe",
    "gemma3",
    "qwen3_5_text",
    "llama",
    "mistral",
    "qwen3",
    "mixtral",
    "gemma2",
    "gemma3_text",
    "phi3",
    "granite",
    "gpt2",
    "gpt_oss",
    "deepseek_v3",
    "qwen3_next",
    "llama4_text",
]


@pytest.mark.parametrize("size", [2, extended(4)])
@pytest.mark.parametrize("family", [*FAMILIES, *map(extended, FURTHER_FAMILIES)])
def test_named_families(ranks, family, size):
    assert verify(ranks(size), AutoConfig.for_model(family), allow_unverified_model=False).text == EXACT


FEATURES = {
    "window": lambda: tiny("mistral", sliding_window=4),
    "window in some layers": lambda: tiny("gemma3_text", layer_types=["sliding_attention", "full_attention"]),
    "soft caps": lambda: tiny("gemma2", attn_logit_softcapping=0.7, final_logit_softcapping=1.3),
    "sinks": lambda: tiny("gpt_oss"),
    "scales": lambda: tiny("granite", logits_scaling=3.0, attention_multiplier=0.4, residual_multiplier=0.6),
    "latent attention": lambda: tiny("deepseek_v3"),
    "linear attention": hybrid,
    "chunks and temperature": lambda: tiny("llama4_text", 4),
}
# `make test` runs these features with a ring, and the others without. `make test-all` runs all of them both ways.
FEATURES_WITH_RING = ("window in some layers", "sinks", "latent attention", "chunks and temperature")


@pytest.mark.parametrize(
    ("feature", "has_ring"),
    [
        *((feature, feature in FEATURES_WITH_RING) for feature in FEATURES),
        *(extended(feature, feature not in FEATURES_WITH_RING) for feature in FEATURES),
    ],
)
def test_features_under_zero3(ranks, feature, has_ring):
    section = {"ring_size": 2, "keep_attention_output": False} if has_ring else {}
    ranks(2).run(matches_oracle, BATCHES, ds_config(2, 3, **section), FEATURES[feature]())


@pytest.mark.parametrize("feature", ["linear attention", extended("sinks")])
def test_replicas_with_other_documents_and_no_checkpointing(ranks, feature):
    config = ds_config(2, 3, activation_checkpointing=False)
    ranks(4).run(matches_oracle, BATCHES + BATCHES[::-1], config, FEATURES[feature]())


@pytest.mark.parametrize(
    ("stage", "section"),
    [
        extended(2, {}),
        (2, {"activation_checkpointing": False}),
        extended(2, {"ring_size": 2}),
        extended(3, {}),
        extended(3, {"activation_checkpointing": False}),
        (3, {"ring_size": 2}),
    ],
    ids=str,
)
def test_router_balance_loss(ranks, stage, section):
    model = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    batches = [batch(2, 9, seed) for seed in range(2)]
    ranks(2).run(matches_oracle, batches, ds_config(2, stage, **section), model, loss=own_loss)


DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "original_max_position_embeddings": 12,
    "short_factor": [1.0] * 8,
    "long_factor": [3.0] * 8,
}


@pytest.mark.parametrize(
    "model",
    [
        tiny(layers=1, max_position_embeddings=12, rope_parameters=DYNAMIC_ROPE),
        tiny("phi3", layers=1, original_max_position_embeddings=12, rope_parameters=LONG_ROPE),
    ],
    ids=["dynamic", "longrope"],
)
def test_rotary_scaling_follows_the_whole_length(ranks, model):
    ranks(2).run(matches_oracle, [batch(1, 21), batch(1, 9), batch(1, 17)], model=model)


def _torch_kernels_called_with(attn_implementation):
    """Returns the kernels of torch that ran. The card is an A100, where flash attention 3 runs only if it is named."""
    plain = build(tiny("mistral", layers=1))
    prepared = copy.deepcopy(plain)
    prepared.config._attn_implementation = attn_implementation
    with card(A100, ["flash_attention_3"], any_dtype=True, side=4) as torch_operators:
        deepspeed_alst.prepare(prepared, planned_config())
        same_gradients(plain, prepared, lambda model: model(**batch()).loss)
    assert prepared.config._attn_implementation == attn_implementation
    return set(torch_operators.calls)


@pytest.mark.parametrize(
    ("attn_implementation", "torch_kernels"),
    [
        ("flash_attention_3", set()),
        ("flex_attention", {"torch_flash"}),
        extended("sdpa", {"torch_flash"}),
        extended("kernels-community/flash-attn2", {"torch_flash"}),  # Without CUDA, no hub kernel is loaded.
    ],
    ids=str,
)
def test_the_flash_package_that_a_model_was_loaded_with_computes(ranks, attn_implementation, torch_kernels):
    assert ranks(2).run(_torch_kernels_called_with, attn_implementation) == [torch_kernels, torch_kernels]


def _compare_dropout_gradient_with_finite_difference(family, section):
    """The two agree only if backward uses the very masks that forward drew."""
    if family == "gpt2":
        model = build(tiny(family, attn_pdrop=0.3, resid_pdrop=0.3)).double()
    else:
        model = with_lora(build(tiny(family)).double(), dropout=0.3)
    deepspeed_alst.prepare(model, ds_config(**section))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    direction = [torch.randn_like(weight) for weight in trained]

    def loss_after_moving(distance, seed=5):
        torch.manual_seed(seed)
        torch._foreach_add_([weight.data for weight in trained], direction, alpha=distance)
        return model(**batch(2, 7)).loss

    loss_with_other_masks = loss_after_moving(0, seed=6).item()
    loss = loss_after_moving(0)
    assert abs(loss.item() - loss_with_other_masks) > 1e-4
    slope = sum((grad * step).sum() for grad, step in zip(torch.autograd.grad(loss, trained), direction, strict=True))
    torch.distributed.all_reduce(slope)
    loss_ahead = loss_after_moving(1e-4).item()
    loss_behind = loss_after_moving(-2e-4).item()
    assert (loss_ahead - loss_behind) / 2e-4 == pytest.approx(slope.item(), rel=2e-3)


@pytest.mark.parametrize(
    ("family", "section"),
    [
        extended("gpt2", {}),
        ("gpt2", {"keep_attention_output": False, "ring_size": 2}),
        ("gpt2", {"activation_checkpointing": False}),
        ("llama", {}),
        extended("llama", {"keep_attention_output": False, "ring_size": 2}),
        extended("llama", {"activation_checkpointing": False}),
    ],
    ids=str,
)
def test_dropout_is_replayed(ranks, family, section):
    ranks(2).run(_compare_dropout_gradient_with_finite_difference, family, section)


class Subclass(LlamaForCausalLM):
    pass


def _prepare(config, **section):
    deepspeed_alst.prepare(build(config), ds_config(**section))


def _train_a_subclass(**section):
    plain = build(tiny(layers=1))
    model = Subclass(tiny(layers=1))
    model.load_state_dict(plain.state_dict())
    deepspeed_alst.prepare(model, planned_config(**section))
    same_gradients(plain, model, lambda model: model(**batch()).loss)


def test_unverified_models_are_refused_by_name(ranks):
    bloom = tiny("bloom", None)
    fails_everywhere(ranks(2), "BloomForCausalLM is not known to train exactly", _prepare, bloom)
    fails_everywhere(ranks(2), "outside transformers' attention", _prepare, bloom, allow_unverified_model=True)
    fails_everywhere(ranks(2), "Subclass is not known", _train_a_subclass)
    ranks(2).run(_train_a_subclass, allow_unverified_model=True)


def test_more_ranks_than_heads_names_a_ring_size(ranks):
    model = tiny(layers=1, num_attention_heads=2, num_key_value_heads=1)
    fails_everywhere(ranks(4), "Set ring_size to 2", _prepare, model, size=4)
    ranks(4).run(matches_oracle, BATCHES, planned_config(4, ring_size=2), model)


def test_table_and_docs_agree():
    page = (ROOT / "docs/models.md").read_text()
    rows = [line.split(" | ") for line in page.splitlines() if line.count(" | ") >= 2]
    documented = {class_name for _, class_name, verdict, *_ in rows if verdict.startswith("exact (")}
    assert documented == {class_name for class_name, verdict in verdicts().items() if verdict == EXACT}
    assert len(documented) >= 80


def _train_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M"
    text = Path(json.__file__).read_text()
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :257]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    config = ds_config(2, 2, zero={"reduce_bucket_size": 30_000_000}, tiled_mlp=50, tiled_loss=50)
    matches_oracle([{"input_ids": ids, "labels": ids}], config, adapt=lambda _: model)


@pytest.mark.extended
def test_smollm2_update_equals_plain_transformers(ranks):
    ranks(2).run(_train_smollm2, timeout=500)


@pytest.mark.parametrize("family", ["opt", "gpt2"])
def test_left_padding_does_not_count_in_positions(ranks, family):
    ranks(2).run(matches_oracle, [padded("left")], planned_config(), tiny(family, layers=1))


@pytest.mark.parametrize("family", ["gemma4_text", extended("gemma3n_text")])
def test_layers_that_share_keys_and_values(ranks, family):
    model = tiny(family, None)
    model.num_hidden_layers = 4
    model.num_kv_shared_layers = 2
    model.layer_types = ["sliding_attention", "full_attention"] * 2
    for config in (ds_config(2, 3), planned_config(), ds_config(activation_checkpointing=False)):
        ranks(2).run(matches_oracle, BATCHES[1:], config, model)


def test_options_that_would_be_inexact_are_refused(ranks):
    fails_everywhere(ranks(2), "configured with layerdrop", _prepare, tiny("opt", layerdrop=0.1))


def _train_with_a_fused_loss_forward():
    def forward(self, input_ids=None, labels=None, skip_logits=None, **kwargs):
        """Like Liger-Kernel's, this forward would bypass the head and the loss function unless told not to."""
        assert skip_logits is False
        return LlamaForCausalLM.forward(self, input_ids, labels=labels, **kwargs)

    plain = build(tiny(layers=1))
    model = copy.deepcopy(plain)
    model.forward = types.MethodType(forward, model)
    deepspeed_alst.prepare(model, ds_config())
    same_gradients(plain, model, lambda model: model(**batch()).loss)


def test_a_forward_patched_with_a_fused_loss(ranks):
    ranks(2).run(_train_with_a_fused_loss_forward)
