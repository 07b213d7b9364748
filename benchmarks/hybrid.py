"""Measures time and memory at sizes 1 and 2 for a model like Qwen3.5, whose layers are mostly gated delta nets."""

from beside_plain import beside_plain
from common import CUDA, llama_shape

QWEN3_5_9B = {
    **llama_shape(hidden=4096, intermediate=12288, heads=16, kv_heads=4, vocabulary=31040),
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# This has a 32nd of those widths.
NARROW = {
    **llama_shape(hidden=128, intermediate=384, heads=2, kv_heads=1, vocabulary=7760),
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
BASE = {
    "family": "qwen3_5_text",
    "shape": QWEN3_5_9B if CUDA else NARROW,
    "layers": 4 if CUDA else 32,
    "length": 32768 if CUDA else 4096,
    "zero": {"reduce_bucket_size": 500_000},
}


def hybrid(args):
    cases = {
        "plain": {"kind": "plain", "ranks": 1},
        "plain, checkpointed": {"kind": "plain", "ranks": 1, "checkpointed": True},
    }
    for size in (1, 2):
        ours = {"kind": "ours", "ranks": size}
        cases[f"size {size}"] = ours
        cases[f"size {size}, checkpointed"] = {**ours, "section": {"activation_checkpointing": True}}
    return beside_plain("Hybrid", BASE, cases, args.rounds)
