"""TRL's trainers with the mixin on two ranks, beside the plain ones in one process on the same two cores."""

import statistics

import torch
from launch import peak_bytes, timed_steps

MIB, CUDA = 2**20, torch.cuda.is_available()
NAMES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SIZES = (2048, 8192, 32, 8) if CUDA else (128, 448, 2, 2)
BASE = {
    "script": "measure_trl.py",
    "shape": {**dict(zip(NAMES, SIZES, strict=True)), "vocab_size": 32000},
    "layers": 32,
    "length": 4096,
}


def post_training(args):
    print("\n| Trainer | Plain, s | Ours, s | Speed | Plain, MiB | Ours, MiB | Share | First losses |")
    print("|---|---|---|---|---|---|---|---|")
    points = {}
    for trainer in ("DPO", "GKD", "Distillation"):
        cases = {
            "plain": {**BASE, "trainer": trainer, "ranks": 1, "threads": 2},
            "ours": {**BASE, "trainer": trainer, "section": {"activation_checkpointing": True}},
        }
        steps = timed_steps(cases, args.rounds)
        if len(steps) < len(cases):
            continue
        times = [statistics.median(step["seconds"] for step in steps[name][1:]) for name in cases]
        peaks = [(peak_bytes(name, cases[name] | {"lengths": [BASE["length"]]}) or [torch.nan])[0] for name in cases]
        cells = [f"{each:.1f}" for each in times] + [f"{times[0] / times[1]:.2f}"]
        cells += [f"{each / MIB:,.0f}" for each in peaks] + [f"{peaks[1] / peaks[0]:.2f}"]
        losses = ", ".join(f"{steps[name][0]['loss']:.5f}" for name in cases)
        print(f"| {trainer} | {' | '.join(cells)} | {losses} |", flush=True)
        points[trainer] = {"seconds": times, "peaks": peaks}
    return points
