"""Speed against memory at a real model's depth: ours under several values of `activation_memory`, and the peer."""

import statistics
import tempfile

import torch
from launch import peak_bytes, timed_steps
from transformers import LlamaConfig

from deepspeed_alst.planner.estimate import Cluster, Estimator

MIB, CUDA = 2**20, torch.cuda.is_available()
NAMES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
SMALL = {"shape": dict(zip(NAMES, (128, 448, 8, 2, 4008), strict=True)), "zero": {"reduce_bucket_size": 500_000}}
# One card does the work of the first of eight ranks.
LARGE = {"shape": dict(zip(NAMES, (4096, 14336, 32, 8, 128256), strict=True)), "ranks": 1, "one_rank_of": 8}
BASE = {**(LARGE if CUDA else SMALL), "layers": 32, "length": 1 << 17 if CUDA else 8192, "kind": "ours"}


def peak(name, case):
    found = peak_bytes(name, {**case, "lengths": [case["length"]]})
    return found[0] if found else torch.nan


def within(budget, **section):
    """A case with this budget, or with the least above it that some plan fits."""
    size, capability = BASE.get("one_rank_of", 2), torch.cuda.get_device_capability() if CUDA else None
    estimator = Estimator(
        LlamaConfig(**BASE["shape"], num_hidden_layers=32), Cluster(size, 2**50, capability=capability)
    )
    config = {
        "bf16": {"enabled": CUDA},
        "zero_optimization": {"stage": 2, **BASE.get("zero", {"reduce_bucket_size": 0})},
    }
    while True:
        section |= {"activation_memory": int(budget)}
        if estimator.step({**config, "sequence_parallel": {"size": size, **section}}, BASE["length"]).fits:
            return {**BASE, "section": section}
        budget *= 1.01


def budgets(args):
    cases = {
        "peer": {**BASE, "kind": "peer"},
        "peer, nothing recomputed": {**BASE, "kind": "limit"},
        "ours, auto": BASE,
    }
    peaks = {"peer": peak("peer", cases["peer"])}
    with tempfile.TemporaryDirectory(dir=args.output) as folder:
        cases["ours, the peer's peak"], cases["ours, half"] = within(peaks["peer"]), within(peaks["peer"] / 2)
        cases["ours, with disk"] = within(peaks["peer"] / 3, activation_offload={"device": "auto", "nvme_path": folder})
        peaks |= {name: peak(name, case) for name, case in cases.items() if name != "peer"}
        floor = peak("the update alone", {**BASE, "length": 16})
        results = {}
        for group in [{name: case} for name, case in cases.items()] if CUDA else [cases]:  # A card holds one at a time.
            results |= timed_steps(group, args.rounds)
    times = {name: [step["seconds"] for step in steps[1:]] for name, steps in results.items()}
    print("\n| Case | Budget, MiB | Peak, MiB | Median, s | Speed by median | Speed by fastest | First loss |")
    print("|---|---|---|---|---|---|---|")
    points = {}
    for name, each in times.items():
        budget = cases[name].get("section", {}).get("activation_memory")
        speeds = [pick(times.get("peer", [torch.nan])) / pick(each) for pick in (statistics.median, min)]
        points[name] = {"peak": peaks[name] / MIB, "speed": speeds[0], "seconds": each}
        cells = [
            f"{budget / MIB:,.1f}" if budget else "",
            f"{peaks[name] / MIB:,.1f}",
            f"{statistics.median(each):.1f}",
        ]
        cells += [*(f"{speed:.2f}" for speed in speeds), f"{results[name][0]['loss']:.5f}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(f"\nA step of 16 tokens, which is nearly all gradients and the update, peaks at {floor / MIB:,.1f} MiB.")
    return points
