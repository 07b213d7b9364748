"""`make bench` measures ours beside DeepSpeed's `ulysses_sp` (the peer) and plain transformers.

docs/performance.md has the method.
"""

import argparse
import json
from pathlib import Path

from attention import attention, balance
from budgets import budgets
from common import CUDA
from hybrid import hybrid
from memory import memory, planner
from planning import plan_command, planning
from plot import draw
from post_training import post_training
from sharing import chats, rollouts, sharing
from sparse import flagships, sparse
from speed import one_card, speed
from tokenizing import tokenizing
from vision import vision

# Each part takes the command's arguments, prints its tables, and returns its figures for results.json.
PARTS = {
    "budgets": budgets,
    "speed": speed,
    "hybrid": hybrid,
    "post_training": post_training,
    "sharing": sharing,
    "chats": chats,
    "rollouts": rollouts,
    "sparse": sparse,
    "flagships": flagships,
    "vision": vision,
    "one_card": one_card,
    "memory": memory,
    "planner": planner,
    "planning": planning,
    "plan_command": plan_command,
    "attention": attention,
    "balance": balance,
    "tokenizing": tokenizing,
}
GPU_CHECK_PARTS = ["speed", "one_card", "planner", "attention"]


def check_gpu_results(results):
    """Exits with an error if a step of ours failed, or if the planner is far off."""
    races = list(results.get("one_card") or ())
    if results.get("speed"):
        races.append(results["speed"])
    if not all("ours" in times for times in races):
        raise SystemExit("A step of ours failed: see above.")
    if not all(abs(error) <= 0.1 for error in results.get("planner", ())):
        raise SystemExit("The planner is more than 10% from the CUDA allocator's peak.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS)
    parser.add_argument("--rounds", type=int, default=2 if CUDA else 3, help="timed steps of each case")
    parser.add_argument("--plain-memory", type=float, help="GB that plain transformers may fill in `sparse`")
    parser.add_argument("--output", type=Path, default=Path("runs/bench"), help="for results.json and the plot")
    parser.add_argument("--gpu-check", action="store_true", help="a short run that fails if ours or the planner does")
    args = parser.parse_args()
    if args.gpu_check and not CUDA:
        print("The GPU benchmark is skipped: torch sees no CUDA device.")
        return
    args.output.mkdir(parents=True, exist_ok=True)
    default_names = GPU_CHECK_PARTS if args.gpu_check else list(PARTS)
    results = {}
    for name in args.only or default_names:
        results[name] = PARTS[name](args)
        (args.output / "results.json").write_text(json.dumps(results, indent=1))
    if "budgets" in results:
        draw(results["budgets"], args.output / "performance.png")
    if args.gpu_check:
        check_gpu_results(results)


if __name__ == "__main__":
    main()
