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


def _deepseek_ocr2(values: ConfigValues) -> ConfigValues:
    return {"mlp_layer_types": values["mlp_layer_types"] or ["dense"] + ["sparse"] * (values["num_hidden_layers"] - 1)}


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


def _shared_selection(values: ConfigValues) -> ConfigValues:
    """Has the last layer read the selection of the one before it. In the default config, each has its own."""
    return {"indexer_types": [*values["indexer_types"][:-1], "shared"]}


def _glm5_next(values: ConfigValues) -> ConfigValues:
    layer_types = ["linear_attention", "indexed_attention", "linear_attention", "indexed_attention"]
    count = values["num_hidden_layers"]
    return {"layer_types": (layer_types * count)[:count], "qk_head_dim": values["qk_nope_head_dim"]}


def _kolibri(values: ConfigValues) -> ConfigValues:
    """Has the last layer go on from the candidates of the one before it, and read that one's keys."""
    return {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "mlp_only_layers": [0],
        "index_layers": [1],
        "kv_source_layers": [0, 1, 1],
        "index_num_heads": 2,
    }


def _minimax_m3(values: ConfigValues) -> ConfigValues:
    """Adds layers with an indexer, which the default config lacks."""
    count = values["num_hidden_layers"]
    return {"layer_types": (["full_attention", "indexed_attention"] * count)[:count], "index_n_heads": 2}


def _mistral4(values: ConfigValues) -> ConfigValues:
    """Unlike other latent attention, this counts the whole head in `head_dim`, and rotates a share of that."""
    share = values["qk_rope_head_dim"] / values["qk_head_dim"]
    rope = values["rope_parameters"] | {"partial_rotary_factor": share}
    return {"head_dim": values["qk_head_dim"], "rope_parameters": rope}


def _mistral_large4(values: ConfigValues) -> ConfigValues:
    """Has the last layer read the selection and the keys of the one before it."""
    count = values["num_hidden_layers"]
    return _shared_selection(values) | {
        "kv_source_layers": [*range(count - 1), count - 2],
        "no_rope_layers": [0] + [1] * (count - 1),
    }


def _qwen4_moe(values: ConfigValues) -> ConfigValues:
    """Adds n-gram embeddings to the first layer, and fills in the indexer's sizes."""
    indexer = {"n_heads": 32, "kv_heads": 1, "head_dim": 16, "budget": 4, "compress_ratio": 2}
    return {"ple_layer_ids": [1], "eos_token_id": 2} | {f"indexer_{name}": size for name, size in indexer.items()}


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
    "apertus1p5": _set(image_token_offset=100, audio_token_offset=116),
    "apertus1p5_vision_tokenizer": _set(codebook_size=16, base_channels=32, channel_multiplier=[1], latent_channels=32),
    "aria": _set(projector_patch_to_query_dict={16: 4}),
    "axk2": _set(index_n_heads=32),
    "blt": _set(encoder_hash_byte_group_vocab=16, patch_in_forward=True),
    "chameleon": _set(vocabulary_map={"<image>": 1, "IMGIMGAZ": 130}),
    "chameleon_vqgan": _set(base_channels=32, channel_multiplier=[1], latent_channels=32, num_embeddings=16),
    "cohere_compass_text": _cohere_compass,
    "dbrx": _dbrx,
    "deepseek_ocr2_text": _deepseek_ocr2,
    "dory": _dory,
    "dots3_note_text": _dots3,
    "emu3": _set(vocabulary_map={"<image>": 1, "<|extra_200|>": 2, "<|visual token 000000|>": 130}),
    "emu3_vqgan": _set(base_channels=32, channel_multiplier=[1], codebook_size=16),
    "ernie4_5_vl_moe_text": _rotary_axes(3, 3, 2),
    "glm4v_moe_text": _rotary_axes(2, 1, 1),
    "glm4v_text": _rotary_axes(4, 2, 2),
    "glm5_next_text": _glm5_next,
    "glm_moe_dsa": _shared_selection,
    "glm_ocr_text": _rotary_axes(4, 2, 2),
    "granite4_vision": _set(downsample_rate="1/2", deepstack_layer_map=[[-1, 0]], spatial_target_layers=[0, 1, 2, 3]),
    "hunyuan_vl_text": _rotary_axes(2, 2, 2, 2),
    "hy_v4": _set(index_n_heads=32),
    "hy_v4_vl_text": _rotary_axes(2, 1, 1),
    "janus_vqgan": _set(base_channels=32, channel_multiplier=[1], latent_channels=32, image_token_embed_dim=64),
    "kolibri1_1": _kolibri,
    "lfm2": _lfm2,
    "lfm2_moe": _lfm2,
    "llama4_vision_model": _set(intermediate_size=256, vision_output_dim=64),
    "mamba2": _mamba2,
    "minicpm_ocr": _set(insert_layer_id=1, image_token_id=1, video_token_id=2),
    "minicpmv4_6": _set(insert_layer_id=1, image_token_id=1, video_token_id=2),
    "minicpmv4_7": _set(insert_layer_id=1, image_token_id=1, video_token_id=2),
    "minimax_m3_vl_text": _minimax_m3,
    "mistral4": _mistral4,
    "mistral_large4_text": _mistral_large4,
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
    "qwen2_5_omni_thinker": _set(vision_start_token_id=2),
    "qwen2_5_vl_text": _rotary_axes(4, 2, 2),
    "qwen2_vl_text": _rotary_axes(4, 2, 2),
    "qwen3_omni_moe_thinker": _set(vision_start_token_id=2),
    "qwen4_exp_text": _qwen4_moe,
    "qwen4_moe_text": _qwen4_moe,
    "qwen4_text": _set(indexer_n_heads=32),
    "reformer": _set(axial_pos_embds=False, local_attn_chunk_length=1, lsh_attn_chunk_length=1, num_buckets=2),
    "step3p5": _set(sliding_window=4),
    "unlimited_ocr_text": _set(num_key_value_heads=4),
    "vipllava": _set(vision_feature_layers=[-2, 1]),
    "wavtokenizer_encoder": _set(codebook_dim=64, codebook_size=15),
    "xmod": _xmod,
    "zamba": _zamba,
}
