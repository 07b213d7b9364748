"""Measures shared prefixes against the same jobs with `share_prefixes` off, and against plain TRL."""

import statistics

from common import CUDA, MIB, llama_shape, print_header, print_row
from launch import one_peak, seconds_after_warm_up, timed_steps, timed_steps_that_fit
from real_models import real_config

from deepspeed_alst.planner.command.estimate import Cluster, Estimator
from deepspeed_alst.planner.costs.cards import CARDS, GIB

WIDE = llama_shape(hidden=2048, intermediate=8192, heads=32, kv_heads=8, vocabulary=32000)
NARROW = llama_shape(hidden=64, intermediate=224, heads=2, kv_heads=2, vocabulary=4096)
BASE = {"shape": WIDE if CUDA else NARROW, "layers": 32, "length": 4608}
SECTIONS = {
    "on": {"activation_checkpointing": True},
    "off": {"activation_checkpointing": True, "share_prefixes": False},
}
K = 1024


def sharing(args):
    points = {name: _trainer(name, answers, args.rounds) for name, answers in (("GRPO", 16), ("DPO", 2))}
    return points | {"nothing shared": _nothing_shared(args.rounds), "modelled": _modelled()}


def rollouts(args):
    """Measures a whole step of GRPO, with its sampling, against plain TRL."""
    return _trainer("GRPO", 16, args.rounds, samples=True)


def _trainer(name, answers, rounds, samples=False):
    job = {**BASE, "script": "measure_trl.py", "trainer": name, "prompt": 4096, "answers": answers, "answer_length": 64}
    job["samples"] = samples
    cases = {key: {**job, "section": SECTIONS[key]} for key in (["on"] if samples else SECTIONS)}
    cases["plain TRL"] = {**job, "ranks": 1, "threads": 2}
    results = timed_steps_that_fit(cases, rounds)
    seconds = {key: statistics.median(seconds_after_warm_up(steps)) for key, steps in results.items()}
    peaks = {key: one_peak(key, cases[key]) for key in results}
    print_header(name, "Step, s", "Our speed", "Peak, MiB", "Our share", "Gradient norm")
    for key, steps in results.items():
        print_row(
            key,
            f"{seconds[key]:.1f}",
            f"{seconds[key] / seconds['on']:.2f}",
            f"{peaks[key] / MIB:,.0f}",
            f"{peaks['on'] / peaks[key]:.2f}",
            f"{steps[1]['grad_norm']:.5f}",
        )
    return {"seconds": seconds, "peaks": peaks}


def chats(args):
    shares = 0.7, 0.1, 0.2  # A turn is a question, thoughts that the history leaves out, and an answer.
    job = {**BASE, "script": "measure_chats.py", "length": 3072, "shares": shares, "turns": 20, "turn_length": 100}
    if not CUDA:  # At this width, attention has the share of the work that it has for Llama-8B in a chat of 35K tokens.
        job["shape"] = llama_shape(hidden=256, intermediate=896, heads=4, kv_heads=1, vocabulary=4096)
    epochs = {key: timed_steps({key: {**job, "section": section}}, 0)[key][0] for key, section in SECTIONS.items()}
    print_header(f"A chat whose turns divide as {shares}", "Tokens", "Rows", "Epoch, s", "Our speed")
    for key, epoch in epochs.items():
        speed = epoch["seconds"] / epochs["on"]["seconds"]
        print_row(key, f"{epoch['tokens']:,}", epoch["steps"], f"{epoch['seconds']:.1f}", f"{speed:.2f}")
    return epochs


def _nothing_shared(rounds):
    """Takes more rounds than the other cases, as the difference is small beside the machine's noise."""
    cases = {key: {**BASE, "kind": "ours", "documents": 8, "section": section} for key, section in SECTIONS.items()}
    results = timed_steps_that_fit(cases, 10 * rounds)
    on, off = (seconds_after_warm_up(results[key]) for key in SECTIONS)
    ratio = statistics.median(first / second for first, second in zip(on, off, strict=True))
    print(f"\nWith nothing to share, a step takes {ratio:.3f} of the time that it takes with sharing off.")
    return ratio


def _modelled():
    """Gives the planner's times for Llama-8B on 8 H100s, with a prompt of 128K tokens and 16 answers of 1K.

    The tree is taken as one document of as many tokens, which has 1% more pairs. Without sharing, each answer is a
    micro-batch of its own, as that lets the plan recompute the least.
    """
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3},
        "sequence_parallel": {"size": 8},
    }
    estimator = Estimator(real_config("Llama-8B"), Cluster(8, 80 * GIB, card=CARDS["H100"]))
    on = sum(estimator.step(config, 144 * K).seconds.values())
    off = 16 * sum(estimator.step(config, 129 * K).seconds.values())
    print(f"\nModelled for Llama-8B on 8 H100s: {on:.1f} s against {off:.0f} s, or {off / on:.1f} times as fast.")
    return {"on": on, "off": off}
