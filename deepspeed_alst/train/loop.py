"""The steps of a run."""

import argparse
import contextlib
import itertools
import signal
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.atomic import writing
from deepspeed_alst.batch.loader import wrap_loader
from deepspeed_alst.corpus.packing import Rows
from deepspeed_alst.parallel.collectives import gather_ints, raise_on_all_ranks, sum_across
from deepspeed_alst.parallel.groups import local_device, world_group
from deepspeed_alst.train.export import save_model
from deepspeed_alst.train.report import Report, describe_evaluation, peak_memory_bytes
from deepspeed_alst.train.setup import Run, set_up
from deepspeed_alst.train.stop import stop_requests


def train(args: argparse.Namespace) -> None:
    world, output_dir = world_group(), Path(args.output_dir)

    def say(text: str) -> None:
        if world.rank == 0:
            print(text, flush=True)

    with contextlib.ExitStack() as stack:
        run = set_up(args, world, stack, say)
        engine, steps = run.engine, run.steps
        stop_request = stack.enter_context(stop_requests())
        with raise_on_all_ranks(world), writing(output_dir):
            report = Report(output_dir, engine, run.state.step, steps) if world.rank == 0 else None
        if report:
            stack.callback(report.close)

        for step, values in _steps(run, args):
            peaks, stops = zip(*gather_ints([peak_memory_bytes(), stop_request()], world), strict=True)
            with raise_on_all_ranks(world), writing(output_dir):
                if report:
                    report.step(step, {**values, "peak_memory_gib": max(peaks) / 2**30})
            if step and (any(stops) or (args.save_every and (step == steps or step % args.save_every == 0))):
                run.checkpoints.save(engine, replace(run.state, step=step))
            if any(stops) and step < steps:
                cause = "Ctrl-C" if signal.SIGINT in stops else "SIGTERM"
                where = f"and saved step {step}" if step else "before the first step"
                say(f"\nStopped by {cause} {where}. Add --resume to go on.")
                return
        if steps:
            save_model(engine.module, run.writer, output_dir / "final", world)
        with raise_on_all_ranks(world), writing(output_dir):
            picture = report.draw(run.old_context) if report else None
    if report:
        if summary := describe_evaluation(report.lines()):
            say(summary)
        say(f"Saved {output_dir / 'final'} and {picture}" if steps else f"Saved {picture}")


def _steps(run: Run, args: argparse.Namespace) -> Iterator[tuple[int, dict[str, Any]]]:
    """Takes each step that is left, and yields its metrics. Step 0 is the evaluation before training."""
    engine, corpus, state = run.engine, run.corpus, run.state
    if run.evaluation and not state.step:
        yield 0, {**run.evaluation(engine), "epoch": 0.0, "total_tokens": 0}
    if corpus is None:
        return
    order = corpus.order(args.seed, 0)
    total_tokens = sum(int(corpus.row_tokens[row]) for row in itertools.islice(order, state.step * state.rows_per_step))
    to_train, to_count = itertools.tee(order)
    batches = iter(wrap_loader(_batches(engine, corpus, to_train), engine.mpu, per_rank=False))
    for step in range(state.step + 1, run.steps + 1):
        torch.manual_seed(hash((args.seed, step)) % 2**63)  # so a checkpoint needs no random state
        values, rows = _take_step(engine, batches), list(itertools.islice(to_count, state.rows_per_step))
        total_tokens += values["tokens"]
        values |= {"epoch": step * state.rows_per_step / len(corpus), "total_tokens": total_tokens}
        if run.forecast.utilization:
            values["mfu"] = run.forecast.utilization(corpus.document_lengths(rows), values["step_seconds"])
        if run.evaluation and (step == run.steps or (args.eval_every and step % args.eval_every == 0)):
            values |= run.evaluation(engine)
        yield step, values


def _batches(engine: Any, corpus: Rows, order: Iterator[int]) -> Iterator[dict[str, Tensor]]:
    mpu, micro = engine.mpu, engine.train_micro_batch_size_per_gpu()
    while True:
        rows = list(itertools.islice(order, micro * mpu.replicas))
        yield corpus.batch(rows[mpu.get_data_parallel_rank() :: mpu.replicas])


def _take_step(engine: Any, batches: Iterator[dict[str, Any]]) -> dict[str, Any]:
    mpu, began, rate = engine.mpu, time.perf_counter(), engine.get_lr()[0]
    sums = torch.zeros(2, dtype=torch.float64, device=local_device())
    for batch in itertools.islice(batches, mpu.accumulation_steps):
        loss = engine(**batch).loss
        engine.backward(loss)
        engine.step()
        sums[0] += loss.detach()
        sums[1] += batch["input_ids"].numel()
    total, tokens = (sum_across(sums, mpu.world) / mpu.settings.size).tolist()
    norm, seconds = engine.get_global_grad_norm(), time.perf_counter() - began
    return {
        "loss": total / (mpu.replicas * mpu.accumulation_steps),
        "learning_rate": rate,
        "grad_norm": None if norm is None else float(norm),
        "tokens": round(tokens),
        "tokens_per_second": tokens / seconds,
        "step_seconds": seconds,
        "skipped_steps": engine.skipped_steps,
    }
