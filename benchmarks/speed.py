"""Times training steps of ours beside the peer's: on all of a machine's ranks, and as one rank of a large job."""

import math
import statistics

import torch
from common import CUDA, LLAMA_8B, print_header, print_row
from launch import seconds_after_warm_up, timed_steps_that_fit
from memory import KEEPING, ONE_OF_EIGHT, SHAPE, estimator_for

from deepspeed_alst.planner.costs.cards import card_named


def speed(args):
    """Runs real ranks on all of a machine's cards. On CPUs, it shows the costs of packed documents and of the ring."""
    cards = torch.cuda.device_count()
    if cards == 1:
        return None
    base = {"shape": SHAPE, "layers": 4, "length": 8192, "kind": "ours"}
    if CUDA:
        layers = min(4 * cards, 32)
        shape = {**SHAPE, "vocab_size": SHAPE["vocab_size"] * layers // 32}  # The head keeps its share of the work.
        zero = {"stage": 3, "reduce_bucket_size": 500_000_000}
        base |= {"shape": shape, "layers": layers, "length": 1 << 17, "ranks": cards, "zero": zero}
    ours = base if CUDA else {**base, "section": KEEPING}
    if args.gpu_check:
        return race(ours, args.rounds)
    other_cases = {
        "limit": {**base, "kind": "limit"},
        "ours, ring": {**base, "section": {**KEEPING, "ring_size": 2}},
        "ours, 16 documents": {**base, "section": KEEPING, "documents": 16},
        "peer, 16 documents": {**base, "kind": "peer", "documents": 16},
        "plain, one rank": {**base, "kind": "plain", "ranks": 1},
    }
    return race(ours, args.rounds, other_cases)


def one_card(args):
    """Times the steps that `make model` models. At a million tokens, one layer and a 32nd of the head stand for 32."""
    if not CUDA:
        return None
    short = {**ONE_OF_EIGHT, "length": 1 << 17}
    small_head = {**LLAMA_8B, "vocab_size": LLAMA_8B["vocab_size"] // 32}
    long = {**ONE_OF_EIGHT, "length": 1 << 20, "layers": 1, "shape": small_head}
    return [race(short, rounds=2), race(long, rounds=1)]


def race(ours, rounds, other_cases=None):
    """Times our case, the peer on the same case and any other cases. Prints a table, and returns the steps' times."""
    cases = {
        "ours": ours,
        "peer": {**ours, "kind": "peer"},
        "peer, keeping attention": {**ours, "kind": "peer", "keep": True},
        **(other_cases or {}),
    }
    results = timed_steps_that_fit(cases, rounds)
    times = {name: seconds_after_warm_up(steps) for name, steps in results.items()}
    peer_times = times.get("peer", [math.nan])
    print(f"\n{ours['length']:,} tokens, {ours['layers']} layers:")
    print_header(
        "Step", "Median, s", "Fastest, s", "Speed by median", "Speed by fastest", "First loss", "The peer's tiles"
    )
    for name, seconds in times.items():
        warm_up = results[name][0]
        print_row(
            name,
            f"{statistics.median(seconds):.2f}",
            f"{min(seconds):.2f}",
            f"{statistics.median(peer_times) / statistics.median(seconds):.2f}",
            f"{min(peer_times) / min(seconds):.2f}",
            f"{warm_up['loss']:.5f}",
            warm_up["tiles"] or "",
        )
    if "ours" in times and "one_rank_of" in ours:
        print_predicted_time(ours)
    return times


def print_predicted_time(case):
    card = card_named(torch.cuda.get_device_name())
    if card is None:
        return
    estimator, config = estimator_for(case)
    seconds = card.seconds(estimator.step(config, case["length"]).counts, 8)
    print(f"\nThe planner gives ours {sum(seconds.values()) - seconds['exchange']:.2f} s without the exchange.")
