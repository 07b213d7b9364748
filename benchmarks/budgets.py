"""Measures speed against memory at a real model's depth, for the peer and for ours at several memory budgets."""

import math
import statistics
import tempfile

from common import CUDA, LLAMA_8B, MIB, card_capability, llama_shape, print_header, print_row
from launch import one_peak, seconds_after_warm_up, timed_steps_that_fit
from transformers import LlamaConfig

from deepspeed_alst.planner.command.estimate import Cluster, Estimator

ON_CPUS = {
    "shape": llama_shape(hidden=128, intermediate=448, heads=8, kv_heads=2, vocabulary=4008),
    "length": 8192,
    "zero": {"reduce_bucket_size": 500_000},
}
# One card does the work of the first of eight ranks.
ON_A_CARD = {"shape": LLAMA_8B, "length": 1 << 17, "ranks": 1, "one_rank_of": 8}
BASE = {**(ON_A_CARD if CUDA else ON_CPUS), "layers": 32, "kind": "ours"}


def case_within(budget, **section):
    """Returns a case with this budget in bytes. If no plan fits the budget, it is raised until one does."""
    size = BASE.get("one_rank_of", 2)
    model = LlamaConfig(**BASE["shape"], num_hidden_layers=BASE["layers"])
    estimator = Estimator(model, Cluster(size, 2**50, capability=card_capability()))
    config = {
        "bf16": {"enabled": CUDA},
        "zero_optimization": {"stage": 2, **BASE.get("zero", {"reduce_bucket_size": 0})},
    }
    while True:
        section["activation_memory"] = int(budget)
        if estimator.step({**config, "sequence_parallel": {"size": size, **section}}, BASE["length"]).fits:
            return {**BASE, "section": section}
        budget *= 1.01


def budgets(args):
    cases = {
        "peer": {**BASE, "kind": "peer"},
        "peer, nothing recomputed": {**BASE, "kind": "limit"},
        "ours, auto": BASE,
    }
    peer_peak = one_peak("peer", cases["peer"])
    with tempfile.TemporaryDirectory(dir=args.output) as folder:
        offload = {"device": "auto", "nvme_path": folder}
        cases["ours, the peer's peak"] = case_within(peer_peak)
        cases["ours, half"] = case_within(peer_peak / 2)
        cases["ours, with disk"] = case_within(peer_peak / 3, activation_offload=offload)
        peaks = {name: peer_peak if name == "peer" else one_peak(name, case) for name, case in cases.items()}
        floor = one_peak("the update alone", {**BASE, "length": 16})
        results = timed_steps_that_fit(cases, args.rounds)
    points = print_table(cases, peaks, results)
    print(f"\nA step of 16 tokens, which is nearly all gradients and the update, peaks at {floor / MIB:,.1f} MiB.")
    return points


def print_table(cases, peaks, results):
    """Prints a row for each case, and returns the points that `plot.draw` takes."""
    peer_times = seconds_after_warm_up(results["peer"]) if "peer" in results else [math.nan]
    print_header("Case", "Budget, MiB", "Peak, MiB", "Median, s", "Speed by median", "Speed by fastest", "First loss")
    points = {}
    for name, steps in results.items():
        times = seconds_after_warm_up(steps)
        budget = cases[name].get("section", {}).get("activation_memory")
        speed = statistics.median(peer_times) / statistics.median(times)
        points[name] = {"peak": peaks[name] / MIB, "speed": speed, "seconds": times}
        print_row(
            name,
            f"{budget / MIB:,.1f}" if budget else "",
            f"{peaks[name] / MIB:,.1f}",
            f"{statistics.median(times):.1f}",
            f"{speed:.2f}",
            f"{min(peer_times) / min(times):.2f}",
            f"{steps[0]['loss']:.5f}",
        )
    return points
