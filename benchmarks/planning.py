"""What planning costs: in steps whose lengths all differ, and in `deepspeed-alst plan`."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import budgets
import hybrid
from launch import timed_steps
from real_models import real_config

SCRIPT = {"script": "measure_planning.py", "kind": "ours"}
PLANNED = ("Llama-8B", "Llama-70B", "Qwen3-30B-A3B", "Qwen3.5-9B", "gpt-oss-120b")


def new_lengths(count, shortest, longest):
    """They divide by eight, which the peer needs."""
    return random.Random(0).sample(range(shortest, longest, 8), count)


def planning(args):
    """Each length comes twice in a row, so that a step at a new length can be held against one at a known length."""
    twice = [length for length in new_lengths(args.rounds + 2, 1000, 3000) for _ in range(2)]
    cases = {
        "Llama": budgets.BASE,
        "Llama, in a tight budget": {**budgets.BASE, "section": {"activation_memory": "45MB"}},
        "hybrid": hybrid.BASE,
        "hybrid, in a tight budget": {**hybrid.BASE, "section": {"activation_memory": "130MB"}},
    }
    print("\n| Model | First plan, s | Planning and checks, ms | Share of a step | New length over known |")
    print("|---|---|---|---|---|")
    results = {}
    for name, case in cases.items():
        results |= timed_steps({name: {**case, **SCRIPT, "steps": twice}}, len(twice) - 1)
        if steps := results.get(name):
            new, known = ([step["seconds"] for step in steps[start::2]] for start in (2, 3))
            spent = [step["planning"] for step in steps[2::2]]
            cells = f"{steps[0]['plan']:.1f}", f"{1000 * statistics.mean(spent):.0f}", f"{sum(spent) / sum(new):.1%}"
            print(f"| {name} | {' | '.join(cells)} | {sum(new) / sum(known):.2f} |", flush=True)
    return results


def plan_command(args):
    """The time is the clock's, from the start of the process."""
    command = [Path(sys.executable).with_name("deepspeed-alst"), "plan", "--gpus=8", "--gpu=H100", "--length=1M"]
    config = Path(__file__).parents[1] / "ds_configs/eight_gpus.json"
    print("\n| Model | With a config, s | Without, s | Fewest GPUs |\n|---|---|---|---|")
    results = {}
    for name in PLANNED:
        with tempfile.TemporaryDirectory() as folder:
            real_config(name).save_pretrained(folder)
            results[name] = []
            for flags in ([f"--config={config}"], []):
                began = time.perf_counter()
                done = subprocess.run(
                    [*command, f"--model={folder}", "--host-memory=1.9TB", "--json", *flags], capture_output=True
                )
                results[name].append(time.perf_counter() - began)
                fewest = json.loads(done.stdout).get("fewest_gpus", {}).get("gpus")
        print(f"| {name} | {' | '.join(f'{seconds:.1f}' for seconds in results[name])} | {fewest} |", flush=True)
    return results
