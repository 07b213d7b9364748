"""Runs the training loop: it takes the steps, reports and saves them, and ends with the trained model."""

import argparse
import contextlib
import itertools
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.atomic import writing
from deepspeed_alst.batch.loader import wrap_loader
from deepspeed_alst.corpus.packing import Rows, StoredBundle
from deepspeed_alst.parallel.collectives import gather_ints, raise_on_all_ranks, sum_across
from deepspeed_alst.parallel.groups import Group, local_device, world_group
from deepspeed_alst.train.dealing import deal
from deepspeed_alst.train.export import save_model
from deepspeed_alst.train.metrics import describe_evaluation
from deepspeed_alst.train.output_dir import FINAL_FOLDER
from deepspeed_alst.train.report import Report, peak_memory_bytes
from deepspeed_alst.train.setup import Run, Say, set_up
from deepspeed_alst.train.stop import stop_requests


def train(args: argparse.Namespace) -> None:
    """Runs the training command on this rank, which must have joined the job's process group."""
    world = world_group()
    output_dir = Path(args.output_dir)

    def say(text: str) -> None:
        if world.rank == 0:
            print(text, flush=True)

    with contextlib.ExitStack() as stack:
        run = set_up(args, world, stack, say)
        stop_request = stack.enter_context(stop_requests())
        report = None
        with raise_on_all_ranks(world), writing(output_dir):
            if world.rank == 0:
                report = Report(output_dir, run.engine, run.state.step, run.spec.steps)
                stack.callback(report.close)

        is_finished = _run_until_done_or_stopped(run, world, report, stop_request, say)
        if not is_finished:
            return
        if run.spec.steps:
            save_model(run.engine.module, run.writer, output_dir / FINAL_FOLDER, world)
        with raise_on_all_ranks(world), writing(output_dir):
            if report:
                picture = report.draw(run.spec.old_context())
    if report:
        summary = describe_evaluation(report.lines())
        if summary:
            say(summary)
        say(f"Saved {output_dir / FINAL_FOLDER} and {picture}" if run.spec.steps else f"Saved {picture}")


def _run_until_done_or_stopped(
    run: Run, world: Group, report: Report | None, stop_request: Callable[[], int], say: Say
) -> bool:
    """Takes, reports and saves the remaining steps. Returns False if a signal stops the run before its last step."""
    args, last_step = run.spec.args, run.spec.steps
    for step, metrics in _remaining_steps(run):
        # One collective tells every rank the highest peak of memory, and whether any rank has been asked to stop.
        by_rank = gather_ints([peak_memory_bytes(), stop_request()], world)
        metrics["peak_memory_gib"] = max(peak for peak, _ in by_rank) / 2**30
        stop_signals = [number for _, number in by_rank if number]
        with raise_on_all_ranks(world), writing(Path(args.output_dir)):
            if report:
                report.step(step, metrics)

        is_checkpoint_due = args.save_every and (step % args.save_every == 0 or step == last_step)
        if step > 0 and (is_checkpoint_due or stop_signals):
            run.checkpoints.save(run.engine, replace(run.state, step=step), run.omits_frozen_weights)
        if stop_signals and step < last_step:
            cause = "Ctrl-C" if signal.SIGINT in stop_signals else "SIGTERM"
            when = f"and saved step {step}" if step > 0 else "before the first step"
            say(f"\nStopped by {cause} {when}. Add --resume to go on.")
            return False
    return True


def _remaining_steps(run: Run) -> Iterator[tuple[int, dict[str, Any]]]:
    """Takes each step that is left, and yields its number and its metrics. Step 0 is the evaluation before training."""
    engine, state, args = run.engine, run.state, run.spec.args
    corpus, evaluation = run.spec.data.training, run.spec.data.evaluation
    if evaluation and state.step == 0:
        yield 0, {**evaluation(engine), "epoch": 0.0, "total_tokens": 0}
    if corpus is None:
        return

    # A resumed run skips the rows that it has trained on, and counts their tokens on the way.
    row_order = corpus.order(args.seed, 0)
    trained_rows = itertools.islice(row_order, state.step * state.rows_per_step)
    total_tokens = sum(int(corpus.row_tokens[row]) for row in trained_rows)
    # The loader reads ahead, so the metrics follow the order with an iterator of their own.
    rows_to_load, rows_to_count = itertools.tee(row_order)
    micro_batches = iter(wrap_loader(_micro_batches(run, corpus, rows_to_load), engine.mpu, per_rank=False))

    for step in range(state.step + 1, run.spec.steps + 1):
        torch.manual_seed(hash((args.seed, step)) % 2**63)  # With this seed, a checkpoint needs no random state.
        metrics = _take_step(engine, micro_batches)
        rows = list(itertools.islice(rows_to_count, state.rows_per_step))
        total_tokens += metrics["tokens"]
        metrics["epoch"] = step * state.rows_per_step / len(corpus)
        metrics["total_tokens"] = total_tokens
        if run.forecast.peak_flops:
            bundles = [bundle for row in rows for _, bundle in corpus.bundles(row)]
            flops = sum(run.forecast.flops(bundle.lengths, bundle.shared) for bundle in bundles)
            metrics["mfu"] = flops / metrics["step_seconds"] / run.forecast.peak_flops
        is_evaluation_due = step == run.spec.steps or (args.eval_every and step % args.eval_every == 0)
        if evaluation and is_evaluation_due:
            metrics |= evaluation(engine)
        yield step, metrics


def _micro_batches(run: Run, corpus: Rows, row_order: Iterator[int]) -> Iterator[dict[str, Tensor]]:
    """Yields this replica's micro-batches without end. Each step holds the next rows of `row_order`."""
    mpu = run.engine.mpu
    replica = mpu.get_data_parallel_rank()
    while True:
        rows = list(itertools.islice(row_order, run.state.rows_per_step))
        if mpu.replicas > 1 and run.spec.compatibility.balances_load:
            yield from map(corpus.batch_of, _dealt_by_cost(run, corpus, rows)[replica])
        else:  # The replicas take the rows in turn.
            rows_of_all_replicas = len(rows) // mpu.accumulation_steps
            for first in range(0, len(rows), rows_of_all_replicas):
                yield corpus.batch(rows[first : first + rows_of_all_replicas][replica :: mpu.replicas])


def _dealt_by_cost(run: Run, corpus: Rows, rows: list[int]) -> list[list[list[StoredBundle]]]:
    """Returns the bundles of these rows for each micro-batch of each replica. All ranks get the same."""
    stored: list[StoredBundle] = []
    indices_by_row = []
    for row in rows:
        first = len(stored)
        stored += corpus.bundles(row)
        indices_by_row.append(range(first, len(stored)))
    dealt = deal(
        costs=[run.forecast.flops(bundle.lengths, bundle.shared) for _, bundle in stored],
        tokens=[bundle.distinct for _, bundle in stored],
        rows=indices_by_row,
        replicas=run.engine.mpu.replicas,
        micro_batches=run.engine.mpu.accumulation_steps,
        max_length=run.spec.args.max_length,
    )
    return [[[stored[index] for index in part] for part in own] for own in dealt]


def _take_step(engine: Any, micro_batches: Iterator[dict[str, Any]]) -> dict[str, Any]:
    """Takes one optimizer step, and returns its metrics."""
    mpu = engine.mpu
    start_time = time.perf_counter()
    learning_rate = engine.get_lr()[0]
    loss_and_tokens = torch.zeros(2, dtype=torch.float64, device=local_device())
    for batch in itertools.islice(micro_batches, mpu.accumulation_steps):
        loss = engine(**batch).loss
        engine.backward(loss)
        engine.step()
        loss_and_tokens[0] += loss.detach()
        loss_and_tokens[1] += batch["input_ids"].numel()
    # Every rank of a group has counted the group's whole loss and all its tokens.
    loss_sum, tokens = (sum_across(loss_and_tokens, mpu.world) / mpu.settings.size).tolist()
    grad_norm = engine.get_global_grad_norm()
    seconds = time.perf_counter() - start_time
    return {
        "loss": loss_sum / (mpu.replicas * mpu.accumulation_steps),
        "learning_rate": learning_rate,
        "grad_norm": None if grad_norm is None else float(grad_norm),
        "tokens": round(tokens),
        "tokens_per_second": tokens / seconds,
        "step_seconds": seconds,
        "skipped_steps": engine.skipped_steps,
    }
