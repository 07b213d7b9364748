"""Builds the configs of published models, from the sizes that differ from transformers' defaults for each family."""

from pathlib import Path

from transformers import AutoConfig

_LLAMA_8B = AutoConfig.from_pretrained(Path(__file__).with_name("llama_8b")).to_diff_dict()
_SIZES = {
    "Llama-8B": _LLAMA_8B,
    "Llama-70B": {
        **_LLAMA_8B,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
    },
    "Qwen3-32B": {
        "model_type": "qwen3",
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_hidden_layers": 64,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    },
    "Qwen3-30B-A3B": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128},
    "Qwen3.5-9B": {"model_type": "qwen3_5_text"},
    "gpt-oss-120b": {"model_type": "gpt_oss"},
    "Qwen4": {"model_type": "qwen4_text"},
    "DeepSeek-V3.2": {"model_type": "deepseek_v32"},
    "DeepSeek-V4": {"model_type": "deepseek_v4"},
}
NAMES = list(_SIZES)


def real_config(name, **overrides):
    return AutoConfig.for_model(**{**_SIZES[name], **overrides})
