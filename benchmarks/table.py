"""The time and memory of some cases, of which one is "plain"."""

import statistics

import torch
from launch import peak_bytes, timed_steps

MIB, CUDA = 2**20, torch.cuda.is_available()


def beside_plain(title, base, cases, rounds):
    cases, results = {name: base | case for name, case in cases.items()}, {}
    for group in [{name: case} for name, case in cases.items()] if CUDA else [cases]:  # A card holds one at a time.
        results |= timed_steps(group, rounds)
    times = {name: statistics.median(step["seconds"] for step in steps[1:]) for name, steps in results.items()}
    print(f"\n| {title} | Median, s | Speed | Peak, MiB | First loss |\n|---|---|---|---|---|")
    points = {}
    for name, seconds in times.items():
        (peak,) = peak_bytes(name, cases[name] | {"lengths": [base["length"]]}) or [torch.nan]
        points[name], speed = {"seconds": seconds, "peak": peak / MIB}, times.get("plain", torch.nan) / seconds
        print(
            f"| {name} | {seconds:.1f} | {speed:.2f} | {peak / MIB:,.0f} | {results[name][0]['loss']:.5f} |", flush=True
        )
    return points
