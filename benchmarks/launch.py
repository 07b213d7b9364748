"""Starting `measure.py` on fresh ranks, and reading its results."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from deepspeed_alst.cli.ranks import free_port


@contextmanager
def running(case):
    """Yields a function that gives the case's next result."""
    size, cards = case.get("ranks", 2), max(torch.cuda.device_count(), 1)
    env = {**os.environ, "WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env["OMP_NUM_THREADS"] = "1"
    if "lengths" in case:  # Freed tensors then go back to the system at once, so the resident size is the real one.
        env["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with tempfile.TemporaryFile("w+") as log:
        ranks = [
            subprocess.Popen(
                [sys.executable, Path(__file__).with_name("measure.py"), json.dumps(case)],
                env={**env, "RANK": str(rank), "LOCAL_RANK": str(rank % cards)},
                stdin=subprocess.PIPE,
                stdout=log if rank else subprocess.PIPE,
                stderr=log,
                text=True,
            )
            for rank in range(size)
        ]

        def next_result():
            ranks[0].stdin.write("\n")
            ranks[0].stdin.flush()
            for line in ranks[0].stdout:
                if line.startswith("RESULT "):
                    return json.loads(line.removeprefix("RESULT "))
            log.seek(0)
            raise RuntimeError(f"{case} failed:\n{log.read()[-3000:]}")

        try:
            yield next_result
        finally:
            for process in ranks:
                process.kill()
                process.wait()


def step_times(cases, rounds):
    """Each round's seconds, and the first loss, by name. Cases take turns, as a machine's speed drifts."""
    with ExitStack() as stack:
        steps = {name: stack.enter_context(running(case)) for name, case in cases.items()}
        losses = {name: step()["loss"] for name, step in steps.items()}
        times = [{name: step()["seconds"] for name, step in steps.items()} for _ in range(rounds)]
    return {name: [row[name] for row in times] for name in cases}, losses


def peak_bytes(case):
    with running(case) as result:
        return result()["peaks"]
