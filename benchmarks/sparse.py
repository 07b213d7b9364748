"""Measures narrow models with sparse attention against plain transformers with gradient checkpointing.

Each keeps its family's depth, kinds of layers and number of index heads.
"""

import math

import psutil
import torch
from common import CUDA, MIB, print_header, print_row
from launch import peak_bytes, timed_steps
from transformers import AutoConfig

from deepspeed_alst.models.loading.lora import Lora
from deepspeed_alst.planner.command.estimate import Cluster, Estimator
from deepspeed_alst.planner.costs.cards import CARDS

CARD = CARDS["H200"]
FLAGSHIPS = [
    "qwen4_text",
    "qwen4_moe_text",
    "deepseek_v32",
    "deepseek_v4",
    "glm_moe_dsa",
    "hy_v4_vl",
    "mistral_large4",
]
SIZES = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 4096, "num_attention_heads": 4}
QWEN4 = {
    **SIZES,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "hc_lowrank": 16,
    "indexer_head_dim": 32,
    "indexer_budget": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
DEEPSEEK = {
    **SIZES,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "index_head_dim": 16,
    "index_topk": 64,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
# Each has the case, and the bytes for each pair of tokens that plain transformers was measured to take at its peak.
MODELS = {
    "Qwen4": ({"family": "qwen4_text", "shape": QWEN4, "layers": 40}, 64),
    "DeepSeek V3.2": ({"family": "deepseek_v32", "shape": DEEPSEEK, "layers": 61}, 870),
}


def sparse(args):
    free = torch.cuda.mem_get_info()[1] if CUDA else psutil.virtual_memory().available
    memory = args.plain_memory * 1e9 if args.plain_memory else 0.8 * free
    return {name: _race(name, base, int(math.sqrt(memory / size)) // 20 * 20) for name, (base, size) in MODELS.items()}


def flagships(args):
    """Prints what the planner says that each family's default config needs for 128K tokens, on H200s with ZeRO-3."""
    print_header("Family", "Weights, billions", "LoRA: GPUs", "Step, s", "In full: GPUs", "Step, s")
    rows = {}
    for family in FLAGSHIPS:
        cells = []
        for lora in (Lora(16), None):
            estimator = Estimator(AutoConfig.for_model(family), Cluster(8, CARD.memory, card=CARD), lora)
            cells += _fewest_gpus(estimator)
        rows[family] = [f"{estimator.meta_model(torch.bfloat16).weights.total / 1e9:,.0f}", *cells]
        print_row(family, *rows[family])
    return rows


def _fewest_gpus(estimator):
    config = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3}, "sequence_parallel": {"size": 8}}
    for gpus in (8, 16, 32, 64, 128, 256, 512, 1024):
        step = estimator.with_gpus(gpus).step(config, 128 * 1024)
        if step.fits:
            return [gpus, f"{sum(step.seconds.values()):.0f}"]
    return ["none", ""]


def _race(name, base, length):
    """Times one step of each, since one of plain transformers takes minutes. Ours has its first plan to make in it."""
    ours = {**base, "kind": "ours", "length": length, "section": {"activation_checkpointing": True}}
    plain = {**base, "kind": "plain", "length": length, "checkpointed": True, "ranks": 1, "threads": 2}
    (our_step,), (plain_step,) = (timed_steps({name: case}, rounds=0)[name] for case in (ours, plain))
    short_peak, peak = peak_bytes(name, {**ours, "lengths": [length // 10, length], "warm_up": length // 20})
    print_header(f"{name}, {length:,} tokens", "Step, s", "Peak, MiB", "Loss")
    print_row("ours", f"{our_step['seconds']:.1f}", f"{peak / MIB:,.0f}", f"{our_step['loss']:.5f}")
    print_row("plain", f"{plain_step['seconds']:.1f}", f"{plain_step['peak'] / MIB:,.0f}", f"{plain_step['loss']:.5f}")
    ratios = {
        "speed": plain_step["seconds"] / our_step["seconds"],
        "share of the peak": peak / plain_step["peak"],
        "growth of our peak from a tenth of the length": peak / short_peak,
    }
    print("\n" + "; ".join(f"{key}: {value:.3f}" for key, value in ratios.items()))
    return {"length": length, **ratios}
