"""Measures what planning costs: in steps whose lengths all differ, and in `deepspeed-alst plan`."""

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
from common import print_header, print_row
from launch import timed_steps
from real_models import real_config

PLANNING_CASE = {"script": "measure_planning.py", "kind": "ours"}
PLANNED_MODELS = ("Llama-8B", "Llama-70B", "Qwen3-30B-A3B", "Qwen3.5-9B", "gpt-oss-120b")


def new_lengths(count, shortest, longest):
    """Returns distinct random lengths. They are multiples of eight, which the peer needs."""
    return random.Random(0).sample(range(shortest, longest, 8), count)


def planning(args):
    """Each length comes twice in a row, so that a step at a new length can be compared with one at a known length."""
    twice = [length for length in new_lengths(args.rounds + 2, 1000, 3000) for _ in range(2)]
    cases = {
        "Llama": budgets.BASE,
        "Llama, in a tight budget": {**budgets.BASE, "section": {"activation_memory": "45MB"}},
        "hybrid": hybrid.BASE,
        "hybrid, in a tight budget": {**hybrid.BASE, "section": {"activation_memory": "130MB"}},
    }
    print_header("Model", "First plan, s", "Planning and checks, ms", "Share of a step", "New length over known")
    results = {}
    for name, case in cases.items():
        results |= timed_steps({name: {**case, **PLANNING_CASE, "steps": twice}}, len(twice) - 1)
        if name not in results:
            continue
        steps = results[name]
        at_new_length = steps[2::2]  # The first pair of steps is the warm-up.
        at_known_length = steps[3::2]
        planning_seconds = [step["planning"] for step in at_new_length]
        new_seconds = sum(step["seconds"] for step in at_new_length)
        known_seconds = sum(step["seconds"] for step in at_known_length)
        print_row(
            name,
            f"{steps[0]['plan']:.1f}",
            f"{1000 * statistics.mean(planning_seconds):.0f}",
            f"{sum(planning_seconds) / new_seconds:.1%}",
            f"{new_seconds / known_seconds:.2f}",
        )
    return results


def run_plan_command(model_folder, *flags):
    """Returns the command's wall time from the start of its process, and its answer."""
    program = Path(sys.executable).with_name("deepspeed-alst")
    cluster = ["--gpus=8", "--gpu=H100", "--host-memory=1.9TB"]
    command = [program, "plan", f"--model={model_folder}", "--length=1M", *cluster, "--json", *flags]
    began = time.perf_counter()
    process = subprocess.run(command, capture_output=True)
    return time.perf_counter() - began, json.loads(process.stdout)


def plan_command(args):
    config = Path(__file__).parents[1] / "ds_configs/eight_gpus.json"
    print_header("Model", "With a config, s", "Without, s", "Fewest GPUs")
    results = {}
    for name in PLANNED_MODELS:
        with tempfile.TemporaryDirectory() as folder:
            real_config(name).save_pretrained(folder)
            with_config, _ = run_plan_command(folder, f"--config={config}")
            without_config, answer = run_plan_command(folder)
        results[name] = [with_config, without_config]
        print_row(name, f"{with_config:.1f}", f"{without_config:.1f}", answer.get("fewest_gpus", {}).get("gpus"))
    return results
