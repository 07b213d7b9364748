"""Tests how `--config-overrides` and `--extend-context` change a model's config."""

import pytest
from transformers import AutoConfig

from deepspeed_alst.models.loading.model import load_model_config, positions_of
from deepspeed_alst.models.loading.overrides import with_context, with_overrides
from deepspeed_alst.models.loading.rotary import blocks_of
from tests.harness import tiny

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0}


def overridden(folder, config, overrides):
    config.save_pretrained(folder)
    return with_overrides(load_model_config(str(folder), trust_remote_code=False), overrides)


@pytest.mark.parametrize("given", [{"rope_parameters": YARN}, {"rope_scaling": {"type": "yarn", "factor": 4.0}}])
def test_rotary_scaling_keeps_the_base(tmp_path, given):
    config = tiny(rope_parameters={"rope_type": "default", "rope_theta": 777.0})
    assert overridden(tmp_path, config, given).rope_parameters.items() >= {**YARN, "rope_theta": 777.0}.items()


def test_each_type_of_layer_has_its_own_scaling(tmp_path):
    config = tiny("gemma3_text", None)
    got = overridden(tmp_path, config, {"rope_parameters": {"full_attention": YARN}}).rope_parameters
    assert got["full_attention"]["factor"] == 4
    assert got["sliding_attention"] == config.rope_parameters["sliding_attention"]
    with pytest.raises(ValueError, match="Put yours under"):
        overridden(tmp_path, config, {"rope_parameters": YARN})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_position_embedding": 9}, "nearest key is max_position_embeddings"),
        ({"rope_parameters": {"factor": 4}}, "needs a rope_type"),
        ({"hidden_size": "wide"}, "transformers refuses"),
    ],
)
def test_overrides_that_would_do_nothing_are_refused(tmp_path, given, message):
    with pytest.raises(ValueError, match=message):
        overridden(tmp_path, tiny(), given)


LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, ORIGINAL: 8, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def with_positions(length, family="llama", **block):
    options = {"rope_parameters": {"rope_theta": 100.0, **block}} if block else {}
    return tiny(family, max_position_embeddings=length, **options)


@pytest.mark.parametrize(
    ("before", "given", "length", "block"),
    [
        ({}, {"rope_parameters": YARN}, 64, {**YARN, ORIGINAL: 16}),
        ({}, {"rope_parameters": YARN, "max_position_embeddings": 64}, 64, {**YARN, ORIGINAL: 16}),
        ({}, {"rope_parameters": {"rope_type": "yarn"}, "max_position_embeddings": 64}, 64, {**YARN, ORIGINAL: 16}),
        ({}, {"rope_parameters": {**YARN, ORIGINAL: 8}}, 32, {**YARN, ORIGINAL: 8}),
        ({}, {"rope_scaling": {"type": "linear", "factor": 2.0}}, 32, {"rope_type": "linear", "factor": 2.0}),
        ({}, {"max_position_embeddings": 9}, 9, {"rope_type": "default"}),
        ({**YARN, ORIGINAL: 4}, {"rope_parameters": {"factor": 8.0}}, 32, {**YARN, "factor": 8.0, ORIGINAL: 4}),
        (LLAMA_3, {"rope_parameters": {"factor": 16.0}}, 32, {**LLAMA_3, "factor": 16.0}),
        (LLAMA_3, {"rope_parameters": {**YARN, ORIGINAL: 16}}, 64, {**YARN, ORIGINAL: 16}),
    ],
)
def test_overrides_leave_a_config_that_agrees_with_itself(tmp_path, before, given, length, block):
    config = overridden(tmp_path, with_positions(16, **before), given)
    assert config.max_position_embeddings == length
    assert {key: value for key, value in config.rope_parameters.items() if key != "rope_theta"} == block


@pytest.mark.parametrize(
    ("before", "given", "message"),
    [
        (LLAMA_3, {"rope_parameters": YARN}, "already scaled with llama3.*--extend-context"),
        ({}, {"rope_parameters": YARN, "max_position_embeddings": 99}, "gives 64, but max_position_embeddings is 99"),
        ({**YARN, ORIGINAL: 4}, {"max_position_embeddings": 99}, "gives 16, but"),
    ],
)
def test_overrides_that_contradict_each_other_are_refused(tmp_path, before, given, message):
    with pytest.raises(ValueError, match=message):
        overridden(tmp_path, with_positions(16, **before), given)


def test_overrides_leave_the_source_s_config_as_it_was():
    source = with_positions(16)
    before = source.to_dict()
    with_context(with_overrides(source, {"rope_parameters": YARN}), 128, "auto", False)
    with_context(source, 128, "auto", False)
    assert source.to_dict() == before


def test_overrides_reach_a_nested_text_config(tmp_path):
    whole = AutoConfig.for_model("qwen2_5_vl")
    for given in ({"rope_parameters": YARN}, {"text_config": {"rope_parameters": YARN}}):
        text = overridden(tmp_path, whole, given).text_config
        assert text.max_position_embeddings == 4 * text.rope_parameters[ORIGINAL] == 4 * positions_of(whole)


@pytest.mark.parametrize(
    ("before", "method", "expected"),
    [
        ({}, "auto", {**YARN, ORIGINAL: 16}),
        ({}, "linear", {"rope_type": "linear", "factor": 4.0}),
        ({**YARN, ORIGINAL: 4, "beta_fast": 9.0}, "auto", {**YARN, "factor": 16.0, ORIGINAL: 4, "beta_fast": 9.0}),
        ({**YARN, "factor": 2.0, ORIGINAL: 16}, "yarn", {**YARN, ORIGINAL: 16}),
        (LLAMA_3, "auto", {**LLAMA_3, "factor": 32.0}),
    ],
)
def test_a_context_is_extended(before, method, expected):
    config = with_context(with_positions(16, **before), 64, method, False)
    assert positions_of(config) == config.max_position_embeddings == 64
    assert {key: value for key, value in config.rope_parameters.items() if key != "rope_theta"} == expected


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "qwen3_vl", "gpt_oss", "deepseek_v3", "llama4", "gemma4"])
def test_published_configs_are_extended(family):
    before = AutoConfig.for_model(family)
    after = with_context(before, 4 * positions_of(before), "auto", False)
    assert positions_of(after) == after.get_text_config().max_position_embeddings == 4 * positions_of(before)
    old = blocks_of(before.get_text_config().to_dict())
    new = blocks_of(after.get_text_config().to_dict())
    for layer_type, block in new.items():
        assert (block == old[layer_type]) == (layer_type == "sliding_attention")
        assert block.keys() >= old[layer_type].keys()


@pytest.mark.parametrize(
    ("config", "method", "message"),
    [
        (lambda: with_positions(64), "auto", "already takes 64 positions"),
        (lambda: with_positions(16, **LLAMA_3), "yarn", "already scaled with llama3"),
        (lambda: with_positions(16, rope_type="dynamic", factor=2.0), "auto", "rotary type dynamic"),
        (lambda: with_positions(16, "gpt2"), "auto", "gpt2: this model has no rotary positions"),
        (lambda: with_positions(16, "phi3"), "auto", "on phi3: "),
        (lambda: with_positions(16, "granitemoehybrid"), "auto", "on granitemoehybrid: "),
    ],
)
def test_what_cannot_be_extended_is_refused_by_name(config, method, message):
    with pytest.raises(ValueError, match=message):
        with_context(config(), 64, method, False)
