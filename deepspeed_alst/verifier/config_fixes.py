"""Fixes some families' configs after shrinking: sizes that must agree, and values left to the checkpoint.

A fix takes the values of the shrunken config, and returns the values to change.
"""

from collections.abc import Callable
from typing import Any

ConfigValues = dict[str, Any]
ConfigFix = Callable[[ConfigValues], ConfigValues]


def _cohere_compass(values: ConfigValues) -> ConfigValues:
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2]}
    return {"rope_parameters": values["rope_parameters"] or dict.fromkeys(values["layer_types"], rope)}


def _dbrx(values: ConfigValues) -> ConfigValues:
    attention = values["attn_config"]
    return {"attn_config": {"rope_theta": 10000.0, **attention, "clip_qkv": attention["clip_qkv"] or 8.0}}


def _dory(values: ConfigValues) -> ConfigValues:
    layer_types = [layer_type for layer_type in values["layer_types"] if layer_type != "mlp"]
    layer_types = [*layer_types, *layer_types][: values["num_hidden_layers"]]
    return {
        "layer_types": layer_types,
        "n_input_layers": 1,
        "n_recurrent_layers": len(layer_types) - 2,
        "n_output_layers": 1,
        # The model divides its scales by this, so a small value would magnify the noise that `build` adds to them.
        "initializer_range": 0.125,
    }


def _dots3(values: ConfigValues) -> ConfigValues:
    sizes = {"head_dim": 24, "n_group": 1, "num_key_value_heads": 4}
    return {"per_layer_config": {index: layer | sizes for index, layer in values["per_layer_config"].items()}}


def _lfm2(values: ConfigValues) -> ConfigValues:
    """Adds convolution layers, which the default config lacks."""
    if "conv" in (values["layer_types"] or ()):
        return {}
    return {"layer_types": ["conv", "full_attention", "conv", "conv"][: values["num_hidden_layers"]]}


def _mamba2(values: ConfigValues) -> ConfigValues:
    return {"num_heads": values["hidden_size"] * values["expand"] // values["head_dim"]}


def _musicgen(values: ConfigValues) -> ConfigValues:
    """Copies the decoder's values to the top level, where the causal-LM class reads them."""
    return values["decoder"] | values


def _xmod(values: ConfigValues) -> ConfigValues:
    return {"default_language": values["default_language"] or values["languages"][0]}


def _zamba(values: ConfigValues) -> ConfigValues:
    """Adds a second layer with attention. Such layers share their weights, so the model needs two."""
    return {"layers_block_type": [*values["layers_block_type"][:-1], "hybrid"]}


def _rotary_axes(*sections: int) -> ConfigFix:
    """Returns a fix that divides a head's rotary frequencies into one section for each position axis."""
    return lambda values: {"rope_parameters": {**values["rope_parameters"], "mrope_section": list(sections)}}


def _set(**changes: Any) -> ConfigFix:
    """Returns a fix that sets these values, whatever the config holds."""
    return lambda values: changes


# The keys are each config's `model_type`.
CONFIG_FIXES: dict[str, ConfigFix] = {
    "aria": _set(projector_patch_to_query_dict={16: 4}),
    "blt": _set(encoder_hash_byte_group_vocab=16, patch_in_forward=True),
    "cohere_compass_text": _cohere_compass,
    "dbrx": _dbrx,
    "dory": _dory,
    "dots3_note_text": _dots3,
    "ernie4_5_vl_moe_text": _rotary_axes(3, 3, 2),
    "glm4v_moe_text": _rotary_axes(2, 1, 1),
    "glm4v_text": _rotary_axes(4, 2, 2),
    "glm_ocr_text": _rotary_axes(4, 2, 2),
    "hunyuan_vl_text": _rotary_axes(2, 2, 2, 2),
    "hy_v4_vl_text": _rotary_axes(2, 1, 1),
    "janus_vqgan": _set(base_channels=32, channel_multiplier=[1], latent_channels=32, image_token_embed_dim=64),
    "kolibri1_1": _set(index_layers=None, kv_source_layers=None, index_num_heads=2),
    "lfm2": _lfm2,
    "lfm2_moe": _lfm2,
    "llama4_vision_model": _set(intermediate_size=256, vision_output_dim=64),
    "mamba2": _mamba2,
    "minicpm_ocr": _set(insert_layer_id=1, image_token_id=1, video_token_id=2),
    "minicpmv4_6": _set(insert_layer_id=1, image_token_id=1, video_token_id=2),
    "minicpmv4_7": _set(insert_layer_id=1, image_token_id=1, video_token_id=2),
    "mistral_large4_text": _set(kv_source_layers=None),
    "molmo2_adapter": _set(vision_feature_layer=[3, 1]),
    "molmo3_adapter": _set(vision_feature_layer=[3, 1]),
    "muse_glimmer": _set(out_hidden_size=256),
    "muse_spark": _set(out_hidden_size=256),
    "muse_spark_audio": _set(hidden_sizes=[8] * 4),
    "musicgen": _musicgen,
    "musicgen_melody": _musicgen,
    "ovis2_5_vision": _set(window_size=16),
    "paddleocr_vl_text": _rotary_axes(4, 2, 2),
    "qwen2_5_omni_text": _rotary_axes(4, 2, 2),
    "qwen2_5_vl_text": _rotary_axes(4, 2, 2),
    "qwen2_vl_text": _rotary_axes(4, 2, 2),
    "qwen4_exp_text": _set(
        indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=16, indexer_budget=4, indexer_compress_ratio=2
    ),
    "reformer": _set(axial_pos_embds=False, local_attn_chunk_length=1, lsh_attn_chunk_length=1, num_buckets=2),
    "step3p5": _set(sliding_window=4),
    "vipllava": _set(vision_feature_layers=[-2, 1]),
    "xmod": _xmod,
    "zamba": _zamba,
}
