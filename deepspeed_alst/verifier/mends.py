"""What some families' configs need beyond small numbers: sizes that must agree, and values left to the checkpoint."""

from collections.abc import Callable
from typing import Any

Values = dict[str, Any]


def _blt(values: Values) -> Values:
    return {"encoder_hash_byte_group_vocab": 16, "patch_in_forward": True}


def _cohere_compass(values: Values) -> Values:
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2]}
    return {"rope_parameters": values["rope_parameters"] or dict.fromkeys(values["layer_types"], rope)}


def _dbrx(values: Values) -> Values:
    attention = values["attn_config"]
    return {"attn_config": {"rope_theta": 10000.0, **attention, "clip_qkv": attention["clip_qkv"] or 8.0}}


def _dory(values: Values) -> Values:
    kinds = [kind for kind in values["layer_types"] if kind != "mlp"]
    kinds = [*kinds, *kinds][: values["num_hidden_layers"]]
    counts = {"n_input_layers": 1, "n_recurrent_layers": len(kinds) - 2, "n_output_layers": 1}
    # It divides its scales by `initializer_range`, which would magnify the noise that they are given.
    return {"layer_types": kinds, "initializer_range": 0.125, **counts}


def _dots3(values: Values) -> Values:
    sizes = {"head_dim": 24, "n_group": 1}
    layers = {at: layer | sizes | {"num_key_value_heads": 4} for at, layer in values["per_layer_config"].items()}
    return {"per_layer_config": layers}


def _kolibri(values: Values) -> Values:
    return {"index_layers": None, "kv_source_layers": None, "index_num_heads": 2}


def _lfm2(values: Values) -> Values:
    """Default configs have no convolution."""
    kinds = ["conv", "full_attention", "conv", "conv"][: values["num_hidden_layers"]]
    return {} if "conv" in (values["layer_types"] or ()) else {"layer_types": kinds}


def _mamba2(values: Values) -> Values:
    return {"num_heads": values["hidden_size"] * values["expand"] // values["head_dim"]}


def _musicgen(values: Values) -> Values:
    """Its causal-LM class reads the decoder's values from the top."""
    return values["decoder"] | values


def _qwen4_exp(values: Values) -> Values:
    sizes = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 4, "compress_ratio": 2}
    return {f"indexer_{key}": size for key, size in sizes.items()}


def _reformer(values: Values) -> Values:
    return {"axial_pos_embds": False, "local_attn_chunk_length": 1, "lsh_attn_chunk_length": 1, "num_buckets": 2}


def _xmod(values: Values) -> Values:
    return {"default_language": values["default_language"] or values["languages"][0]}


def _zamba(values: Values) -> Values:
    """Its layers with attention share weights, so it needs two."""
    return {"layers_block_type": [*values["layers_block_type"][:-1], "hybrid"]}


def _rotary_axes(*sections: int) -> Callable[[Values], Values]:
    return lambda values: {"rope_parameters": {**values["rope_parameters"], "mrope_section": list(sections)}}


def _with(**changes: Any) -> Callable[[Values], Values]:
    return lambda values: changes


# By `model_type`: the changes to a config that is otherwise shrunken.
MENDS: dict[str, Callable[[Values], Values]] = {
    "aria": _with(projector_patch_to_query_dict={16: 4}),
    "blt": _blt,
    "cohere_compass_text": _cohere_compass,
    "dbrx": _dbrx,
    "dory": _dory,
    "dots3_note_text": _dots3,
    **dict.fromkeys(["glm4v_text", "glm_ocr_text", "paddleocr_vl_text"], _rotary_axes(4, 2, 2)),
    **dict.fromkeys(["qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text"], _rotary_axes(4, 2, 2)),
    "ernie4_5_vl_moe_text": _rotary_axes(3, 3, 2),
    "glm4v_moe_text": _rotary_axes(2, 1, 1),
    "hunyuan_vl_text": _rotary_axes(2, 2, 2, 2),
    "hy_v4_vl_text": _rotary_axes(2, 1, 1),
    "janus_vqgan": _with(base_channels=32, channel_multiplier=[1], latent_channels=32, image_token_embed_dim=64),
    "kolibri1_1": _kolibri,
    "lfm2": _lfm2,
    "lfm2_moe": _lfm2,
    "llama4_vision_model": _with(intermediate_size=256, vision_output_dim=64),
    "mamba2": _mamba2,
    **dict.fromkeys(
        ["minicpm_ocr", "minicpmv4_6", "minicpmv4_7"], _with(insert_layer_id=1, image_token_id=1, video_token_id=2)
    ),
    "mistral_large4_text": _with(kv_source_layers=None),
    **dict.fromkeys(["molmo2_adapter", "molmo3_adapter"], _with(vision_feature_layer=[3, 1])),
    **dict.fromkeys(["muse_glimmer", "muse_spark"], _with(out_hidden_size=256)),
    "muse_spark_audio": _with(hidden_sizes=[8] * 4),
    "musicgen": _musicgen,
    "musicgen_melody": _musicgen,
    "ovis2_5_vision": _with(window_size=16),
    "qwen4_exp_text": _qwen4_exp,
    "reformer": _reformer,
    "step3p5": _with(sliding_window=4),
    "vipllava": _with(vision_feature_layers=[-2, 1]),
    "xmod": _xmod,
    "zamba": _zamba,
}
