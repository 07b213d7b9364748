"""`make bench`: ours beside DeepSpeed's `ulysses_sp` and plain transformers. docs/performance.md has the method."""

import argparse
import json
import math
import statistics
import tempfile
from pathlib import Path

import torch
from attention import attention, balance
from budgets import budgets
from hybrid import hybrid
from launch import peak_bytes, timed_steps
from planning import plan_command, planning
from plot import draw
from post_training import post_training
from tokenizing import tokenizing
from transformers import LlamaConfig
from vision import vision

from deepspeed_alst.planner.cards import card_named
from deepspeed_alst.planner.estimate import Cluster, Estimator

CUDA, CARDS = torch.cuda.is_available(), torch.cuda.device_count()
SCALE = 4 if CUDA else 1  # of lengths
KEEPING, LEAN = {"keep_attention_output": True}, {"keep_attention_output": False}
MIB = 2**20


def llama(*sizes):
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    return dict(zip(names, sizes, strict=True))


LLAMA_8B = llama(4096, 14336, 32, 8, 128256)
SHAPE = LLAMA_8B if CUDA else llama(256, 896, 8, 2, 8016)
# One card does the work of the first of eight ranks.
ONE_OF_EIGHT = {"shape": LLAMA_8B, "layers": 32, "ranks": 1, "one_rank_of": 8, "kind": "ours"}


def speed(args):
    """With real ranks on all of a machine's cards. On CPUs, for packed documents and the ring."""
    base = {"shape": SHAPE, "layers": 4, "length": 8192, "kind": "ours"}
    if CARDS == 1:
        return None
    if CUDA:
        layers = min(4 * CARDS, 32)
        shape = {**SHAPE, "vocab_size": SHAPE["vocab_size"] * layers // 32}
        zero = {"stage": 3, "reduce_bucket_size": 500_000_000}
        base |= {"shape": shape, "layers": layers, "length": 1 << 17, "ranks": CARDS, "zero": zero}
    more = {
        "limit": {**base, "kind": "limit"},
        "ours, ring": {**base, "section": {**KEEPING, "ring_size": 2}},
        "ours, 16 documents": {**base, "section": KEEPING, "documents": 16},
        "peer, 16 documents": {**base, "kind": "peer", "documents": 16},
        "plain, one rank": {**base, "kind": "plain", "ranks": 1},
    }
    return race(base if CUDA else {**base, "section": KEEPING}, {} if args.gpu_check else more, args.rounds)


def one_card(args):
    """The steps that `make model` models. At a million tokens, one layer and its share of the head stand for 32."""
    if not CUDA:
        return None
    million = {"length": 1 << 20, "layers": 1, "shape": {**LLAMA_8B, "vocab_size": LLAMA_8B["vocab_size"] // 32}}
    return [race({**ONE_OF_EIGHT, **case}, {}, rounds) for case, rounds in (({"length": 1 << 17}, 2), (million, 1))]


def race(base, more, rounds):
    cases = {"ours": base, "peer": {**base, "kind": "peer"}}
    cases |= {"peer, keeping attention": {**base, "kind": "peer", "keep": True}, **more}
    results = {}
    for group in [{name: case} for name, case in cases.items()] if CUDA else [cases]:  # A card holds one at a time.
        results |= timed_steps(group, rounds)
    times = {name: [step["seconds"] for step in steps[1:]] for name, steps in results.items()}
    print(f"\n{base['length']:,} tokens, {base['layers']} layers:\n")
    print("| Step | Median, s | Fastest, s | Speed by median | Speed by fastest | First loss | The peer's tiles |")
    print("|---|---|---|---|---|---|---|")
    for name, each in times.items():
        seconds = [pick(each) for pick in (statistics.median, min)]
        ratios = [pick(times.get("peer", [torch.nan])) / pick(each) for pick in (statistics.median, min)]
        cells = [*(f"{value:.2f}" for value in seconds + ratios), f"{results[name][0]['loss']:.5f}"]
        print(f"| {name} | {' | '.join(cells)} | {results[name][0]['tiles'] or ''} |", flush=True)
    if "ours" in times and "one_rank_of" in base and (card := card_named(torch.cuda.get_device_name())):
        estimator, config = estimator_for(base)
        modelled = card.seconds(estimator.step(config, base["length"]).counts, 8)
        print(f"\nThe planner gives ours {sum(modelled.values()) - modelled['exchange']:.2f} s without the exchange.")
    return times


def memory(args):
    short, middle, long = 2456 * SCALE, 12288 * SCALE, 24576 * SCALE
    base = {"shape": SHAPE, "layers": 2, "lengths": [middle, long], "kind": "ours"}
    with tempfile.TemporaryDirectory(dir=args.output) as folder:
        disk = {"activation_offload": {"device": "nvme", "nvme_path": folder}}
        cases = {
            "ours, not keeping attention": {**base, "section": LEAN, "lengths": [short, middle, long]},
            "peer": {**base, "kind": "peer"},
            "ours, keeping attention": {**base, "section": KEEPING},
            "ours, disk offload": {**base, "section": disk},
            "ours, disk offload, 8 layers": {**base, "section": disk, "layers": 8},
            "ours, ring, not keeping attention": {**base, "section": {**LEAN, "ring_size": 2}},
            "limit": {**base, "kind": "limit"},
            "plain, one rank": {**base, "kind": "plain", "ranks": 1},
        }
        peaks = {name: each for name, case in cases.items() if (each := peak_bytes(name, case))}
    vectors = {}
    print("\n| Memory | Vectors a token | Peaks, MiB |\n|---|---|---|")
    for name, each in peaks.items():
        tokens = (long - middle) / cases[name].get("ranks", 2)
        vectors[name] = (each[-1] - each[-2]) / tokens / (SHAPE["hidden_size"] * (2 if CUDA else 4))
        print(f"| {name} | {vectors[name]:.1f} | {', '.join(f'{peak / MIB:,.0f}' for peak in each)} |")
    return vectors


def planner(args):
    """A step of an engine adds gradients and buffers too, so on CPUs these are kept small beside the activations."""
    cases = [
        {"shape": llama(192, 512, 6, 6, 2000), "layers": 6, "lengths": [14000], "section": KEEPING},
        {"shape": llama(512, 1024, 4, 1, 1000), "layers": 3, "lengths": [20000], "section": LEAN},
        {"shape": llama(288, 768, 9, 3, 4000), "layers": 4, "lengths": [12000], "section": KEEPING, "ranks": 1},
    ]
    if CUDA:
        offload = {"activation_offload": {"device": "cpu"}}
        cases = [
            {**ONE_OF_EIGHT, "lengths": [100_000], "section": KEEPING},
            {**ONE_OF_EIGHT, "layers": 3, "lengths": [500_000], "section": offload},
        ]
    print("\n| Shape | Layers | Tokens | Section | Predicted, MiB | Measured, MiB | Error |")
    print("|---|---|---|---|---|---|---|")
    errors = []
    for case in cases:
        (length,), (estimator, config) = case["lengths"], estimator_for(case)
        parts = estimator.step(config, length).memory["device"]
        predicted = parts["checkpoints"] + parts["activations"]
        (measured,) = peak_bytes("planner", {**case, "kind": "ours"}) or [torch.nan]
        errors.append(predicted / measured - 1)
        cells = [", ".join(map(str, case["shape"].values())), case["layers"], f"{length:,}"]
        cells += [f"`{json.dumps(case['section'])}`", f"{predicted / MIB:.0f}", f"{measured / MIB:.0f}"]
        print(f"| {' | '.join(map(str, cells))} | {errors[-1]:+.0%} |", flush=True)
    return errors


def estimator_for(case):
    size = case.get("one_rank_of", case.get("ranks", 2))
    cluster = Cluster(size, math.inf, capability=torch.cuda.get_device_capability() if CUDA else None)
    config = {"bf16": {"enabled": CUDA}, "sequence_parallel": {"size": size, **case.get("section", {})}}
    return Estimator(LlamaConfig(**case["shape"], num_hidden_layers=case["layers"]), cluster), config


def main():
    parts = {
        part.__name__: part
        for part in (
            budgets,
            speed,
            hybrid,
            post_training,
            vision,
            one_card,
            memory,
            planner,
            planning,
            plan_command,
            attention,
            balance,
            tokenizing,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts)
    parser.add_argument("--rounds", type=int, default=2 if CUDA else 3, help="timed steps of each case")
    parser.add_argument("--output", type=Path, default=Path("runs/bench"), help="for results.json and the plot")
    parser.add_argument("--gpu-check", action="store_true", help="a short run that fails if ours or the planner does")
    args = parser.parse_args()
    if args.gpu_check and not CUDA:
        print("The GPU benchmark is skipped: torch sees no CUDA device.")
        return
    args.output.mkdir(parents=True, exist_ok=True)
    names = args.only or (["speed", "one_card", "planner", "attention"] if args.gpu_check else parts)
    results = {}
    for name in names:
        results[name] = parts[name](args)
        (args.output / "results.json").write_text(json.dumps(results, indent=1))
    if "budgets" in results:
        draw(results["budgets"], args.output / "performance.png")
    races = [*(results.get("one_card") or ()), *filter(None, [results.get("speed")])]
    if args.gpu_check and not all("ours" in each for each in races):
        raise SystemExit("A step of ours failed: see above.")
    if args.gpu_check and not all(abs(error) <= 0.1 for error in results.get("planner", ())):
        raise SystemExit("The planner is more than 10% from the CUDA allocator's peak.")


if __name__ == "__main__":
    main()
