"""Runs a case on fresh ranks, and reads its results.

A case is a dict, which each rank gets as JSON. These are its keys:

| Key | Meaning |
|---|---|
| script | The file that each rank runs; measure.py by default |
| kind | "ours", "peer" (DeepSpeed's `ulysses_sp`), "limit" (the peer with nothing recomputed) or "plain" |
| family, shape, layers, tower | The model: its type, its config's sizes, its depth, and its vision encoder's sizes |
| ranks, threads | The number of processes, 2 by default, and of threads in each, 1 by default |
| one_rank_of | One process does the work of the first of this many ranks, with no engine and no communication |
| length, documents | The tokens in a timed step, and the number of documents that they form |
| lengths | The case measures the peak memory of a step at each of these lengths, in place of time |
| warm_up | The tokens in the step before those, 2,048 by default |
| section, zero | Keys for the config's `sequence_parallel` and `zero_optimization` sections |
| checkpointed | A plain model uses transformers' gradient checkpointing |
| keep | The peer is patched to keep attention's output |
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from common import CUDA

from deepspeed_alst.verifier.ranks import free_port


class CaseError(Exception):
    """A case's ranks have died. The message is the end of their output."""


@contextmanager
def running(case):
    """Starts the case's ranks, and yields a function that has them compute their next result and returns it."""
    with tempfile.TemporaryFile("w+") as log:
        ranks = _start_ranks(case, log)

        def next_result():
            with suppress(BrokenPipeError):
                os.write(ranks[0].stdin.fileno(), b"\n")
                for line in ranks[0].stdout:
                    if line.startswith("RESULT "):
                        return json.loads(line.removeprefix("RESULT "))
            log.seek(0)
            raise CaseError(log.read()[-3000:])

        try:
            yield next_result
        finally:
            for process in ranks:
                process.kill()
                process.wait()


def _start_ranks(case, log):
    world_size = case.get("ranks", 2)
    cards = max(torch.cuda.device_count(), 1)
    env = {
        **os.environ,
        "WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "OMP_NUM_THREADS": str(case.get("threads", 1)),
    }
    if "lengths" in case:  # Freed tensors then go back to the system at once, so the resident size is the real one.
        env["MALLOC_MMAP_THRESHOLD_"] = "65536"
    script = Path(__file__).with_name(case.get("script", "measure.py"))
    return [
        subprocess.Popen(
            [sys.executable, script, json.dumps(case)],
            env={**env, "RANK": str(rank), "LOCAL_RANK": str(rank % cards)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if rank == 0 else log,
            stderr=log,
            text=True,
        )
        for rank in range(world_size)
    ]


def timed_steps(cases, rounds):
    """Returns each case's results: one for a warm-up step, and one for each round. A case that fails is left out.

    All the cases are held at once and take turns, because a machine's speed drifts.
    """
    results = {name: [] for name in cases}
    with ExitStack() as stack:
        next_result = {name: stack.enter_context(running(case)) for name, case in cases.items()}
        for _ in range(rounds + 1):
            for name in list(results):
                try:
                    results[name].append(next_result[name]())
                except CaseError as error:
                    _report_failure(name, error)
                    del results[name]
    return results


def timed_steps_that_fit(cases, rounds):
    """Returns what `timed_steps` does. On a GPU the cases run one after another, as a card holds only one."""
    if not CUDA:
        return timed_steps(cases, rounds)
    results = {}
    for name, case in cases.items():
        results |= timed_steps({name: case}, rounds)
    return results


def seconds_after_warm_up(steps):
    return [step["seconds"] for step in steps[1:]]


def peak_bytes(name, case):
    """Returns the peak memory at each of the case's "lengths", or None if the case fails."""
    with running(case) as next_result:
        try:
            return next_result()["peaks"]
        except CaseError as error:
            _report_failure(name, error)
            return None


def one_peak(name, case):
    """Returns the peak memory at the case's "length", or NaN if the case fails."""
    peaks = peak_bytes(name, {**case, "lengths": [case["length"]]})
    return peaks[0] if peaks else math.nan


def _report_failure(name, error):
    print(f"\nThe case {name!r} failed, and is left out:\n{error}", file=sys.stderr, flush=True)
