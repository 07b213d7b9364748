"""A tiny model of the same architecture, with every window and chunk shorter than a test document."""

import copy
import re
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, SiglipVisionConfig

from deepspeed_alst.models.structure.families import model_class
from deepspeed_alst.verifier.mends import MENDS

VOCABULARY = 131
_LAYERS = 4
_LAYER_COUNTS = (
    *("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    *("decoder_layers", "encoder_layers", "depth", "num_blocks"),
)
_LAYER_INDICES = re.compile("_idxs|_indices|_layer_ids|mlp_only_layers|moe_layers|cross_attention_layers")
_MOST_PARAMETERS = 30_000_000
# The first pattern that matches a whole key gives the most that its value may be.
_LIMITS = {
    "sliding_window(_size)?|attention_chunk_size|.*window_size|local_attention|floor_scale|log_scaling_n_floor": 4,
    "original_max_position_embeddings|index_topk|indexer_budget|(mamba_)?chunk_size": 4,
    ".*vocab_size.*": VOCABULARY,
    "max_position_embeddings|n_positions|n_ctx|max_seq_len|max_(source|target)_positions": 128,
    "num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    "n_group|topk_group|n_groups|mamba_n_groups|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    "num_kv_shared_layers|num_nextn_predict_layers": 0,
    ".*num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    ".*num_(global_)?(key_value|kv|key)_heads|kv_n_heads|num_query_groups": 2,
    "mamba_(n|num)_heads|n_mamba_heads": 8,
    "attention_hidden_size": 128,
    ".*_heads|n_head": 4,
    "qk_rope_head_dim|rotary_dim|v_head_dim": 8,
    "qk_head_dim": 24,
    ".*head_dim|mamba_d_head|mamba_headdim|kv_channels|d_head|query_pre_attn_scalar": 16,
    "mamba_d_ssm": 128,
    "hidden_size|n_embd|d_model|emb(ed|edding)?_dim|.*embedding_size|word_embed_proj_dim|lru_width|ple_embed_dim": 64,
    "adapter_(in|out)_dim|adapter_(input|output)_size|hidden_size_global": 64,
    ".*intermediate_size.*|.*ffn_dim|.*ffn_hidden_size|dff|n_inner|d_inner|block_ff_dim": 48,
    ".*_rank|.*_state|.*state_size|hidden_size_per_layer_input|block_multiple_of|router_hidden_size": 16,
    "max_window_layers|attn_layer_period|layer_group_size": 2,
    "attn_layer_offset|num_layers_per_stack": 1,
    # Towers
    "patch_size|mm_tokens_per_image": 4,
    "pos_emb_(height|width)": 2,
    "image_size|num_position_embeddings|mm_posemb_size": 16,
    "(out|text|project(or|ion)|mm|moe|vision|llm)_hidden_size|(mm_)?embed_dim|output_(dim|proj_dims)": 64,
    "projection_dim|proj.*_(in|out)put_dim": 64,
}
_WHEN_UNSET = {
    "head_dim": 16,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
}


def shrink(config: PreTrainedConfig) -> PreTrainedConfig:
    """A tiny config with the same kinds of layers, and no dropout."""
    tiny = type(config).from_dict(_shrink(copy.deepcopy(config.to_dict())))
    if hasattr(getattr(tiny, "vision_config", None), "architecture"):  # timm's have one size. Text never reaches it.
        values = SiglipVisionConfig().to_dict() | tiny.vision_config.to_dict()
        tower = SiglipVisionConfig(**_shrink(values | {"model_type": SiglipVisionConfig.model_type}))
        vars(tiny)["vision_config"] = tower  # past the check of its type
    return tiny


def build(config: PreTrainedConfig, trust_remote_code: bool = False, kind: Any = None) -> PreTrainedModel:
    """A seeded fp32 model with eager attention, and no weight at a value, such as zero, that could hide a fault."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": trust_remote_code}
    kind = kind or model_class(config)
    with torch.device("meta"):
        count = kind.from_config(copy.deepcopy(config), **options).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError("its config does not shrink to a tiny size")
    torch.manual_seed(0)
    model = kind.from_config(copy.deepcopy(config), **options)
    with torch.no_grad():
        for name, param in model.named_parameters():
            if name.endswith("A_log"):  # As initialized, a recurrent state decays within a token, and hides a restart.
                param.zero_()
            param.copy_(param.nan_to_num().clamp(-3, 3) + 0.1 * torch.randn_like(param))
    return model.train()


def _shrink(values: dict[str, Any]) -> dict[str, Any]:
    values.pop("quantization_config", None)
    count = next((values[key] for key in _LAYER_COUNTS if isinstance(values.get(key), int)), None)
    kept = _layers_to_keep(values, count) if count else []
    for key, value in list(values.items()):
        if isinstance(value, dict) and key not in ("id2label", "label2id"):
            values[key] = _shrink(value) if key != "per_layer_config" else _per_layer(value, kept)
        elif isinstance(value, list | tuple):
            values[key] = _shrink_list(key, list(value), count, kept)
        elif isinstance(value, float) and re.search("drop|jitter", key):
            values[key] = 0.0
        elif key in _LAYER_COUNTS and isinstance(value, int):
            values[key] = min(value, len(kept))
        elif isinstance(value, int) and not isinstance(value, bool):
            values[key] = _shrink_number(str(key), value)
    # Some default configs leave these to the checkpoint.
    values.update({key: value for key, value in _WHEN_UNSET.items() if key in values and values[key] is None})
    if "kv_lora_rank" in values:  # Latent attention has no grouped heads, and `head_dim` is its rotary part.
        values["num_key_value_heads"] = values["num_attention_heads"]
        values.update({"head_dim": values["qk_rope_head_dim"]} if "head_dim" in values else {})
    if values.get("mamba_d_ssm"):
        values["mamba_d_head"] = values["mamba_d_ssm"] // values["mamba_n_heads"]
    if "fullatt_block_indexes" in values:  # Its window is in pixels.
        values["window_size"] = 16
    if values.get("is_decoder") is False:
        values["is_decoder"] = True
    return values | MENDS[values["model_type"]](values) if values.get("model_type") in MENDS else values


def _shrink_number(key: str, value: int) -> int:
    if re.fullmatch("image_token_(id|index)", key):
        return 1
    if re.search("token_(id|index)$", key):
        return min(value, 2)
    return min(value, next((most for pattern, most in _LIMITS.items() if re.fullmatch(pattern, key)), value))


def _shrink_list(key: str, value: list[Any], count: int | None, kept: list[int]) -> list[Any]:
    if _LAYER_INDICES.search(key):
        return [place for place, layer in enumerate(kept) if layer in value]
    if key in ("short_factor", "long_factor"):
        return value[:8]
    if key in ("deepstack_visual_indexes", "fullatt_block_indexes"):
        return [0, 2]
    if key == "image_grid_pinpoints":
        return [[16, 16]]
    if key == "mrope_section":
        return [1, 1, 0] if sum(value) < 64 else [4, 2, 2]
    if len(value) == count:
        value = [value[layer] for layer in kept]
    if key == "activation_sparsity_pattern":
        # At 95%, a token may keep one unit of a narrow MLP, barely. The norm after it then magnifies rounding.
        return [min(share, 0.5) for share in value]
    single = key.removesuffix("_per_layer")
    return [_shrink_number(single, item) if type(item) is int else item for item in value]


def _per_layer(overrides: dict[Any, Any], kept: list[int]) -> dict[int, Any]:
    return {kept.index(int(layer)): _shrink(values) for layer, values in overrides.items() if int(layer) in kept}


def _layers_to_keep(values: dict[str, Any], count: int) -> list[int]:
    """The first layer of each kind, the last layer, and early layers up to `_LAYERS`."""
    lists = {key: value for key, value in values.items() if isinstance(value, list | tuple)}
    firsts: dict[str, int] = {}
    for layer in range(count):
        kind = [
            layer in value if _LAYER_INDICES.search(key) else value[layer]
            for key, value in lists.items()
            if _LAYER_INDICES.search(key) or len(value) == count
        ]
        firsts.setdefault(repr(kind), layer)
    kept = {*list(firsts.values())[: 2 * _LAYERS], count - 1}
    spare = [layer for layer in range(count) if layer not in kept]
    return sorted([*kept, *spare[: max(_LAYERS - len(kept), 0)]])
