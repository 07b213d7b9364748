"""Measures TRL's trainers with the mixin on two ranks, beside the plain ones in one process on the same two cores."""

import statistics

from common import CUDA, MIB, llama_shape, print_header, print_row
from launch import one_peak, seconds_after_warm_up, timed_steps

WIDE = llama_shape(hidden=2048, intermediate=8192, heads=32, kv_heads=8, vocabulary=32000)
NARROW = llama_shape(hidden=128, intermediate=448, heads=2, kv_heads=2, vocabulary=32000)
BASE = {"script": "measure_trl.py", "shape": WIDE if CUDA else NARROW, "layers": 32, "length": 4096}


def post_training(args):
    print_header("Trainer", "Plain, s", "Ours, s", "Speed", "Plain, MiB", "Ours, MiB", "Share", "First losses")
    points = {}
    for trainer in ("DPO", "GKD", "Distillation"):
        cases = {
            "plain": {**BASE, "trainer": trainer, "ranks": 1, "threads": 2},
            "ours": {**BASE, "trainer": trainer, "section": {"activation_checkpointing": True}},
        }
        results = timed_steps(cases, args.rounds)
        if len(results) < len(cases):
            continue
        plain_seconds, our_seconds = (statistics.median(seconds_after_warm_up(results[name])) for name in cases)
        plain_peak, our_peak = (one_peak(name, case) for name, case in cases.items())
        print_row(
            trainer,
            f"{plain_seconds:.1f}",
            f"{our_seconds:.1f}",
            f"{plain_seconds / our_seconds:.2f}",
            f"{plain_peak / MIB:,.0f}",
            f"{our_peak / MIB:,.0f}",
            f"{our_peak / plain_peak:.2f}",
            ", ".join(f"{results[name][0]['loss']:.5f}" for name in cases),
        )
        points[trainer] = {"seconds": [plain_seconds, our_seconds], "peaks": [plain_peak, our_peak]}
    return points
