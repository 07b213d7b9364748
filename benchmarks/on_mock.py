"""`make bench-mock`: the host's time in full-size steps, as the first of eight ranks on the mock H100."""

import statistics

from launch import timed_steps
from planning import SCRIPT, new_lengths
from real_models import real_config

K, STEPS = 1024, 13


def case(name, steps, **more):
    sizes = real_config(name).to_diff_dict()
    model = {"family": sizes.pop("model_type"), "layers": sizes["num_hidden_layers"], "shape": sizes}
    zero = {"stage": 3, "reduce_bucket_size": 500_000_000}
    return {**model, **SCRIPT, "ranks": 1, "mock_ranks": 8, "zero": zero, "steps": steps, **more}


def host_time():
    """The peer gets the tiles that launch the fewest kernels."""
    lengths, tiles = new_lengths(STEPS, 30 * K, 34 * K), {"mlp": None, "loss": 16384}
    cases = {kind: case("Llama-8B", lengths, kind=kind, tiles=tiles) for kind in ("ours", "peer", "limit")}
    cases["ours, 20K to 191K"] = case("Llama-8B", new_lengths(STEPS, 20 * K, 191 * K))
    results = {name: steps[1:] for name, steps in timed_steps(cases, STEPS - 1).items()}
    print("\n| Llama-8B | Host time, s | Over the peer's | Planning and checks, ms | At most, ms |")
    print("|---|---|---|---|---|")
    medians = {name: statistics.median(step["seconds"] for step in steps) for name, steps in results.items()}
    for name, steps in results.items():
        spent = [1000 * step["planning"] for step in steps]
        cells = f"{medians[name]:.2f}", f"{medians[name] / medians['peer']:.2f}", f"{statistics.mean(spent):.1f}"
        print(f"| {name} | {' | '.join(cells)} | {max(spent):.1f} |", flush=True)


def first_plans():
    print("\n| Model, at 1M tokens | First plan, s | Plan at a new length, s |\n|---|---|---|")
    for name, ranks in (("Llama-8B", 8), ("Qwen3-32B", 32), ("Qwen3.5-9B", 8)):
        for steps in timed_steps({name: case(name, [1024 * K, 900 * K], mock_ranks=ranks)}, 1).values():
            print(f"| {name}, {ranks} ranks | {steps[0]['plan']:.1f} | {steps[1]['plan']:.2f} |", flush=True)


if __name__ == "__main__":
    host_time()
    first_plans()
