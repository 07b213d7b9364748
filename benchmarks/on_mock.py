"""`make bench-mock` measures the host's time in full-size steps, as the first of eight ranks on the mock H100."""

import statistics

from common import print_header, print_row
from launch import seconds_after_warm_up, timed_steps
from planning import PLANNING_CASE, new_lengths
from real_models import real_config

K = 1024
STEPS = 13


def case_of(model_name, lengths, **changes):
    shape = real_config(model_name).to_diff_dict()
    family = shape.pop("model_type")
    return {
        **PLANNING_CASE,
        "family": family,
        "shape": shape,
        "layers": shape["num_hidden_layers"],
        "ranks": 1,
        "mock_ranks": 8,
        "zero": {"stage": 3, "reduce_bucket_size": 500_000_000},
        "steps": lengths,
        **changes,
    }


def host_time():
    lengths = new_lengths(STEPS, 30 * K, 34 * K)
    tiles = {"mlp": None, "loss": 16384}  # With these tiles the peer launches the fewest kernels.
    cases = {kind: case_of("Llama-8B", lengths, kind=kind, tiles=tiles) for kind in ("ours", "peer", "limit")}
    cases["ours, 20K to 191K"] = case_of("Llama-8B", new_lengths(STEPS, 20 * K, 191 * K))
    results = timed_steps(cases, rounds=STEPS - 1)
    medians = {name: statistics.median(seconds_after_warm_up(steps)) for name, steps in results.items()}
    print_header("Llama-8B", "Host time, s", "Over the peer's", "Planning and checks, ms", "At most, ms")
    for name, steps in results.items():
        planning_ms = [1000 * step["planning"] for step in steps[1:]]
        print_row(
            name,
            f"{medians[name]:.2f}",
            f"{medians[name] / medians['peer']:.2f}",
            f"{statistics.mean(planning_ms):.1f}",
            f"{max(planning_ms):.1f}",
        )


def first_plans():
    print_header("Model, at 1M tokens", "First plan, s", "Plan at a new length, s")
    for name, ranks in (("Llama-8B", 8), ("Qwen3-32B", 32), ("Qwen3.5-9B", 8)):
        results = timed_steps({name: case_of(name, [1024 * K, 900 * K], mock_ranks=ranks)}, rounds=1)
        if name in results:
            first_step, second_step = results[name]
            print_row(f"{name}, {ranks} ranks", f"{first_step['plan']:.1f}", f"{second_step['plan']:.2f}")


if __name__ == "__main__":
    host_time()
    first_plans()
