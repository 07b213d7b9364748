"""A model shaped like Qwen3-VL on a row of many images, beside plain transformers on the same cores."""

import torch
from table import beside_plain

CUDA = torch.cuda.is_available()
TEXT = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")
TOWER = ("hidden_size", "intermediate_size", "num_heads", "out_hidden_size")
# Qwen3-VL-8B's widths, and about a 32nd of them. The tower has that model's 27 layers.
SIZES = (
    ((4096, 12288, 32, 8, 128, 18992), (1152, 4304, 16, 4096))
    if CUDA
    else ((128, 384, 2, 1, 64, 4748), (64, 224, 1, 128))
)
BASE = {
    "family": "qwen3_vl",
    "shape": dict(zip(TEXT, SIZES[0], strict=True)),
    "tower": dict(zip(TOWER, SIZES[1], strict=True)),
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
