"""Measures a model like Qwen3-VL on a row of many images, beside plain transformers on the same cores."""

from beside_plain import beside_plain
from common import CUDA, llama_shape

# These are Qwen3-VL-8B's widths, and about a 32nd of them. The vision encoder always has that model's 27 layers.
QWEN3_VL_8B = {
    "shape": {**llama_shape(hidden=4096, intermediate=12288, heads=32, kv_heads=8, vocabulary=18992), "head_dim": 128},
    "tower": {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 4096},
}
NARROW = {
    "shape": {**llama_shape(hidden=128, intermediate=384, heads=2, kv_heads=1, vocabulary=4748), "head_dim": 64},
    "tower": {"hidden_size": 64, "intermediate_size": 224, "num_heads": 1, "out_hidden_size": 128},
}
BASE = {
    "family": "qwen3_vl",
    **(QWEN3_VL_8B if CUDA else NARROW),
    "layers": 4 if CUDA else 32,
    "length": 32768 if CUDA else 2048,
    "zero": {"reduce_bucket_size": 500_000},
}


def vision(args):
    plain = {"kind": "plain", "ranks": 1, "threads": 2}
    cases = {
        "plain": plain,
        "plain, checkpointed": {**plain, "checkpointed": True},
        "size 2": {"kind": "ours"},
        "size 2, checkpointed": {"kind": "ours", "section": {"activation_checkpointing": True}},
    }
    return beside_plain("Images", BASE, cases, args.rounds)
