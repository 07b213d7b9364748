"""A model shaped like Qwen3.5, where three layers in four are gated delta nets: time and memory at sizes 1 and 2."""

import torch
from table import beside_plain

CUDA = torch.cuda.is_available()
NAMES = (
    *("hidden_size", "intermediate_size", "vocab_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
)
# Qwen3.5-9B's widths, and a 32nd of them.
SIZES = (4096, 12288, 31040, 16, 4, 256, 16, 32, 128, 128) if CUDA else (128, 384, 7760, 2, 1, 64, 1, 2, 64, 64)
BASE = {
    "family": "qwen3_5_text",
    "shape": dict(zip(NAMES, SIZES, strict=True)),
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
        cases[f"size {size}"] = {"kind": "ours", "ranks": size}
        section = {"activation_checkpointing": True}
        cases[f"size {size}, checkpointed"] = {"kind": "ours", "ranks": size, "section": section}
    return beside_plain("Hybrid", BASE, cases, args.rounds)
