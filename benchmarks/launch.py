"""Starting `measure.py` on fresh ranks, and reading its results."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from deepspeed_alst.verifier.ranks import free_port


class CaseError(Exception):
    """A case's ranks died. It holds the end of their output."""


@contextmanager
def running(case):
    """Yields a function that gives the case's next result."""
    size, cards = case.get("ranks", 2), max(torch.cuda.device_count(), 1)
    env = {**os.environ, "WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env["OMP_NUM_THREADS"] = str(case.get("threads", 1))
    if "lengths" in case:  # Freed tensors then go back to the system at once, so the resident size is the real one.
        env["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with tempfile.TemporaryFile("w+") as log:
        ranks = [
            subprocess.Popen(
                [sys.executable, Path(__file__).with_name(case.get("script", "measure.py")), json.dumps(case)],
                env={**env, "RANK": str(rank), "LOCAL_RANK": str(rank % cards)},
                stdin=subprocess.PIPE,
                stdout=log if rank else subprocess.PIPE,
                stderr=log,
                text=True,
            )
            for rank in range(size)
        ]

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


def timed_steps(cases, rounds):
    """Each case's results, from its warm-up on. Cases take turns, as a machine's speed drifts. One may drop out."""
    results = {name: [] for name in cases}
    with ExitStack() as stack:
        steps = {name: stack.enter_context(running(case)) for name, case in cases.items()}
        for name in list(cases) * (rounds + 1):
            if name in results and (result := _unless_it_fails(name, steps[name])):
                results[name].append(result)
            else:
                results.pop(name, None)
    return results


def peak_bytes(name, case):
    """For each of the case's lengths, or None if it fails."""
    with running(case) as result:
        return _unless_it_fails(name, lambda: result()["peaks"])


def _unless_it_fails(name, step):
    try:
        return step()
    except CaseError as error:
        print(f"\nThe case {name!r} failed, and is left out:\n{error}", file=sys.stderr, flush=True)
        return None
