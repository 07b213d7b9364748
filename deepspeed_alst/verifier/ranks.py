"""Local ranks that stay up between calls, since starting one costs far more than a tiny model does."""

import gc
import multiprocessing
import os
import socket
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class RankError(Exception):
    """A call failed. `errors` has each rank's exception as text, or None where it returned."""

    def __init__(self, errors: list[str | None], details: str) -> None:
        super().__init__(details)
        self.errors = errors


class Ranks:
    """`size` gloo ranks, on the CPU or sharing one card. They start on first use, and after a hang or a crash."""

    def __init__(self, size: int, cuda: bool = False, start_method: str = "spawn") -> None:
        self.size, self._cuda, self._start_method = size, cuda, start_method
        self._workers: list[tuple[Any, Connection]] = []

    def run(self, function: Callable[..., Any], *args: Any, timeout: float = 180, **kwargs: Any) -> list[Any]:
        """Every rank's `function(*args, **kwargs)`. Arguments and results must be picklable."""
        if not self._workers:
            self._start()
        for _, pipe in self._workers:
            pipe.send((function, args, kwargs))
        deadline, replies = time.monotonic() + timeout, []
        for _, pipe in self._workers:
            try:
                replies.append(pipe.recv() if pipe.poll(max(deadline - time.monotonic(), 0)) else None)
            except (EOFError, OSError):
                replies.append(None)
        errors = ["no answer" if reply is None else reply[1] for reply in replies]
        if len({error is None for error in errors}) > 1 or None in replies:
            self.close()  # The ranks are out of step.
        if any(errors):
            raise RankError(errors, f"{errors}\n" + next((reply[0] for reply in replies if reply and reply[1]), ""))
        return [reply[0] for reply in replies if reply]

    def close(self) -> None:
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers = []

    def _start(self) -> None:
        context: Any = multiprocessing.get_context(self._start_method)
        port = free_port()
        for rank in range(self.size):
            mine, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, self.size, port, self._cuda))
            process.start()
            theirs.close()
            self._workers.append((process, mine))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(pipe: Connection, rank: int, size: int, port: int, cuda: bool) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK="0" if cuda else str(rank), WORLD_SIZE=str(size), LOCAL_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["OMP_NUM_THREADS"] = "1"  # If it is unset, accelerate gives every rank all the cores.
    if not cuda:
        os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
    import deepspeed
    import torch

    from deepspeed_alst.upstream.deepspeed import skip_inference_op

    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # for data loaders, as under the launcher
    skip_inference_op()
    # DeepSpeed would bind the group to the card, and gloo cannot split then.
    torch.distributed.init_process_group("gloo", timeout=deepspeed.constants.default_pg_timeout)
    deepspeed.init_distributed("gloo", verbose=False)
    while True:
        try:
            function, args, kwargs = pipe.recv()
        except EOFError:
            return
        gc.collect()
        gc.freeze()  # DeepSpeed collects several times for each engine, and would walk all that earlier calls left.
        try:
            pipe.send((function(*args, **kwargs), None))
        except Exception as error:
            pipe.send((traceback.format_exc(), f"{type(error).__name__}: {error}"))
