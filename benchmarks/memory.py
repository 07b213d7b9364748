"""Measures the memory of a step: how it grows with the length, and how well the planner predicts it."""

import json
import math
import tempfile

from common import CUDA, LLAMA_8B, MIB, card_capability, llama_shape, print_header, print_row
from launch import one_peak, peak_bytes
from transformers import LlamaConfig

from deepspeed_alst.planner.command.estimate import Cluster, Estimator

KEEPING = {"keep_attention_output": True}
NOT_KEEPING = {"keep_attention_output": False}
SHAPE = LLAMA_8B if CUDA else llama_shape(hidden=256, intermediate=896, heads=8, kv_heads=2, vocabulary=8016)
# One card does the work of the first of eight ranks.
ONE_OF_EIGHT = {"shape": LLAMA_8B, "layers": 32, "ranks": 1, "one_rank_of": 8, "kind": "ours"}


def memory(args):
    """Returns how much each case's peak grows with each token of a shard, in vectors of the hidden size."""
    scale = 4 if CUDA else 1
    short, middle, long = 2456 * scale, 12288 * scale, 24576 * scale
    base = {"shape": SHAPE, "layers": 2, "lengths": [middle, long], "kind": "ours"}
    with tempfile.TemporaryDirectory(dir=args.output) as folder:
        disk = {"activation_offload": {"device": "nvme", "nvme_path": folder}}
        cases = {
            "ours, not keeping attention": {**base, "section": NOT_KEEPING, "lengths": [short, middle, long]},
            "peer": {**base, "kind": "peer"},
            "ours, keeping attention": {**base, "section": KEEPING},
            "ours, disk offload": {**base, "section": disk},
            "ours, disk offload, 8 layers": {**base, "section": disk, "layers": 8},
            "ours, ring, not keeping attention": {**base, "section": {**NOT_KEEPING, "ring_size": 2}},
            "limit": {**base, "kind": "limit"},
            "plain, one rank": {**base, "kind": "plain", "ranks": 1},
        }
        results = {name: peak_bytes(name, case) for name, case in cases.items()}
    vector_bytes = SHAPE["hidden_size"] * (2 if CUDA else 4)
    vectors = {}
    print_header("Memory", "Vectors a token", "Peaks, MiB")
    for name, peaks in results.items():
        if peaks is None:
            continue
        added_tokens = (long - middle) / cases[name].get("ranks", 2)
        vectors[name] = (peaks[-1] - peaks[-2]) / added_tokens / vector_bytes
        print_row(name, f"{vectors[name]:.1f}", ", ".join(f"{peak / MIB:,.0f}" for peak in peaks))
    return vectors


def planner(args):
    """Returns the relative error of the planner's prediction of each case's peak."""
    if CUDA:
        cases = [
            {**ONE_OF_EIGHT, "length": 100_000, "section": KEEPING},
            {**ONE_OF_EIGHT, "layers": 3, "length": 500_000, "section": {"activation_offload": {"device": "cpu"}}},
        ]
    else:  # An engine's step also allocates gradients and buffers, so these are kept small beside the activations.
        cases = [
            {"shape": llama_shape(192, 512, 6, 6, 2000), "layers": 6, "length": 14000, "section": KEEPING},
            {"shape": llama_shape(512, 1024, 4, 1, 1000), "layers": 3, "length": 20000, "section": NOT_KEEPING},
            {"shape": llama_shape(288, 768, 9, 3, 4000), "layers": 4, "length": 12000, "section": KEEPING, "ranks": 1},
        ]
    print_header("Shape", "Layers", "Tokens", "Section", "Predicted, MiB", "Measured, MiB", "Error")
    errors = []
    for case in cases:
        estimator, config = estimator_for(case)
        parts = estimator.step(config, case["length"]).memory["device"]
        predicted = parts["checkpoints"] + parts["activations"]
        measured = one_peak("planner", {**case, "kind": "ours"})
        errors.append(predicted / measured - 1)
        print_row(
            ", ".join(map(str, case["shape"].values())),
            case["layers"],
            f"{case['length']:,}",
            f"`{json.dumps(case['section'])}`",
            f"{predicted / MIB:.0f}",
            f"{measured / MIB:.0f}",
            f"{errors[-1]:+.0%}",
        )
    return errors


def estimator_for(case):
    """Returns the planner's estimator for a case, and the DeepSpeed config to ask it about."""
    size = case.get("one_rank_of", case.get("ranks", 2))
    cluster = Cluster(size, math.inf, capability=card_capability())
    config = {"bf16": {"enabled": CUDA}, "sequence_parallel": {"size": size, **case.get("section", {})}}
    return Estimator(LlamaConfig(**case["shape"], num_hidden_layers=case["layers"]), cluster), config
