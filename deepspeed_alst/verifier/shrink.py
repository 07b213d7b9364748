"""Makes a tiny model of a given architecture, with every window and chunk shorter than a test document."""

import copy
import re
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, SiglipVisionConfig

from deepspeed_alst.models.structure.families import model_class
from deepspeed_alst.verifier.config_fixes import CONFIG_FIXES, ConfigValues

VOCABULARY = 131
_MIN_LAYERS = 4
_MAX_LAYER_KINDS = 8
_MAX_PARAMETERS = 30_000_000
_LAYER_COUNT_KEYS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "depth",
    "num_blocks",
)
# The value of a key that matches this is a list of layers' indices.
_LAYER_INDEX_KEYS = re.compile("_idxs|_indices|_layer_ids|mlp_only_layers|moe_layers|cross_attention_layers")
# The first pattern that matches a whole key gives the largest value that the key may have.
_MAX_VALUES = {
    "sliding_window(_size)?|attention_chunk_size|.*window_size|local_attention|floor_scale|log_scaling_n_floor": 4,
    "original_max_position_embeddings|(mamba_)?chunk_size": 4,
    # An indexer's score is zero if every head's ReLU is, and `topk` breaks ties at will. Many heads make them rare.
    "index(er)?_n_heads": 32,
    "index_topk|indexer_budget|index_block_size|heavily_compressed_attention": 4,
    "indexer_compress_ratio|compressed_sparse_attention": 2,
    "index_(kpool|compression|topk_blocks|num_(local|sink)_tokens)": 2,
    "index_pool_size": 12,
    "ngram_vocab_size_base|hc_lowrank": 16,
    "o_groups": 2,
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
    # The remaining keys are those of vision towers.
    "patch_size|mm_tokens_per_image": 4,
    "pos_emb_(height|width)": 2,
    "image_size|num_position_embeddings|mm_posemb_size": 16,
    "(out|text|project(or|ion)|mm|moe|vision|llm)_hidden_size|(mm_)?embed_dim|output_(dim|proj_dims)": 64,
    "projection_dim|proj.*_(in|out)put_dim": 64,
}
# Some default configs leave these values to the checkpoint.
_VALUES_WHEN_UNSET = {
    "head_dim": 16,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
}


def shrink(config: PreTrainedConfig) -> PreTrainedConfig:
    """Returns a tiny config with the same kinds of layers, and no dropout."""
    tiny = type(config).from_dict(_shrink_values(copy.deepcopy(config.to_dict())))
    # A tower from timm comes in one size only. Text never reaches it, so a tiny SigLIP can take its place.
    if hasattr(getattr(tiny, "vision_config", None), "architecture"):
        values = SiglipVisionConfig().to_dict() | tiny.vision_config.to_dict()
        values["model_type"] = SiglipVisionConfig.model_type
        # Assigning the attribute would fail the config's check of its type.
        vars(tiny)["vision_config"] = SiglipVisionConfig(**_shrink_values(values))
    return tiny


def build(config: PreTrainedConfig, trust_remote_code: bool = False, kind: Any = None) -> PreTrainedModel:
    """Returns a seeded fp32 model with eager attention, in training mode. `kind` is the auto class that builds it.

    Every weight gets noise, so that none has a value, such as zero, that could hide a fault.
    """
    options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": trust_remote_code}
    auto_class = kind or model_class(config)
    with torch.device("meta"):
        parameter_count = auto_class.from_config(copy.deepcopy(config), **options).num_parameters()
    if parameter_count > _MAX_PARAMETERS:
        raise ValueError("its config does not shrink to a tiny size")
    torch.manual_seed(0)
    model = auto_class.from_config(copy.deepcopy(config), **options)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # As initialized, a recurrent state decays within a token, which would hide a state that restarts.
            if name.endswith("A_log"):
                weight.zero_()
            weight.copy_(weight.nan_to_num().clamp(-3, 3) + 0.1 * torch.randn_like(weight))
    return model.train()


def _shrink_values(values: ConfigValues) -> ConfigValues:
    """Shrinks the values of one config, and of the configs nested in it."""
    values.pop("quantization_config", None)
    layer_count = next((values[key] for key in _LAYER_COUNT_KEYS if isinstance(values.get(key), int)), None)
    kept_layers = _layers_to_keep(values, layer_count) if layer_count else []
    values = {key: _shrink_value(key, value, layer_count, kept_layers) for key, value in values.items()}
    _make_consistent(values)
    if values.get("model_type") in CONFIG_FIXES:
        values |= CONFIG_FIXES[values["model_type"]](values)
    return values


def _shrink_value(key: Any, value: Any, layer_count: int | None, kept_layers: list[int]) -> Any:
    if isinstance(value, dict):
        if key in ("id2label", "label2id"):
            return value
        if key == "per_layer_config":
            return _shrink_per_layer_config(value, kept_layers)
        return _shrink_values(value)
    if isinstance(value, list | tuple):
        return _shrink_list(key, list(value), layer_count, kept_layers)
    if isinstance(value, float) and re.search("drop|jitter", key):
        return 0.0
    if isinstance(value, int) and key in _LAYER_COUNT_KEYS:
        return min(value, len(kept_layers))
    if isinstance(value, int) and not isinstance(value, bool):
        return _shrink_number(str(key), value)
    return value


def _make_consistent(values: ConfigValues) -> None:
    """Fills in unset values, and restores the relations between values that were shrunken one by one."""
    for key, default in _VALUES_WHEN_UNSET.items():
        if key in values and values[key] is None:
            values[key] = default
    if "kv_lora_rank" in values:  # Latent attention has no grouped heads, and its `head_dim` is the rotary part.
        values["num_key_value_heads"] = values["num_attention_heads"]
        if "head_dim" in values:
            values["head_dim"] = values["qk_rope_head_dim"]
    if values.get("mamba_d_ssm"):
        values["mamba_d_head"] = values["mamba_d_ssm"] // values["mamba_n_heads"]
    if "fullatt_block_indexes" in values:  # Such a tower gives its window in pixels.
        values["window_size"] = 16
    if values.get("is_decoder") is False:
        values["is_decoder"] = True


def _shrink_number(key: str, value: int) -> int:
    if re.fullmatch("image_token_(id|index)", key):
        return 1
    if re.search("token_(id|index)$", key):
        return min(value, 2)
    for pattern, max_value in _MAX_VALUES.items():
        if re.fullmatch(pattern, key):
            return min(value, max_value)
    return value


def _shrink_list(key: str, entries: list[Any], layer_count: int | None, kept_layers: list[int]) -> list[Any]:
    if _LAYER_INDEX_KEYS.search(key):
        return [new_index for new_index, layer in enumerate(kept_layers) if layer in entries]
    if key in ("short_factor", "long_factor"):
        return entries[:8]
    if key in ("deepstack_visual_indexes", "fullatt_block_indexes"):
        return [0, 2]
    if key == "image_grid_pinpoints":
        return [[16, 16]]
    if key == "mrope_section":
        return [1, 1, 0] if sum(entries) < 64 else [4, 2, 2]
    if len(entries) == layer_count:
        entries = [entries[layer] for layer in kept_layers]
    if key == "activation_sparsity_pattern":
        # At 95%, a token may keep one unit of a narrow MLP, barely. The norm after it then magnifies rounding.
        return [min(sparsity, 0.5) for sparsity in entries]
    entry_key = key.removesuffix("_per_layer")
    return [_shrink_number(entry_key, entry) if type(entry) is int else entry for entry in entries]


def _shrink_per_layer_config(overrides: dict[Any, ConfigValues], kept_layers: list[int]) -> dict[int, ConfigValues]:
    """Returns the overrides of the kept layers, shrunken, under those layers' new indices."""
    return {
        kept_layers.index(int(layer)): _shrink_values(values)
        for layer, values in overrides.items()
        if int(layer) in kept_layers
    }


def _layers_to_keep(values: ConfigValues, layer_count: int) -> list[int]:
    """Returns the first layer of each kind and the last layer, with early layers added to reach `_MIN_LAYERS`."""
    first_of_kind: dict[str, int] = {}
    for layer in range(layer_count):
        first_of_kind.setdefault(_kind_of_layer(values, layer, layer_count), layer)
    kept = set(list(first_of_kind.values())[:_MAX_LAYER_KINDS])
    kept.add(layer_count - 1)
    for layer in range(layer_count):
        if len(kept) < _MIN_LAYERS:
            kept.add(layer)
    return sorted(kept)


def _kind_of_layer(values: ConfigValues, layer: int, layer_count: int) -> str:
    """Returns a key that is equal for two layers if all of the config's lists say the same about them."""
    traits = []
    for key, entries in values.items():
        if not isinstance(entries, list | tuple):
            continue
        if _LAYER_INDEX_KEYS.search(key):
            traits.append(layer in entries)
        elif len(entries) == layer_count:
            traits.append(entries[layer])
    return repr(traits)
