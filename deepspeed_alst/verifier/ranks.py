"""Runs local ranks that stay up between calls, since starting a rank costs far more than running a tiny model."""

import gc
import multiprocessing
import os
import socket
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple


class RankError(Exception):
    """A call failed on some ranks. `errors` has each rank's exception as text, or None if that rank returned."""

    def __init__(self, errors: list[str | None], details: str) -> None:
        super().__init__(details)
        self.errors = errors


class _Reply(NamedTuple):
    """A `_Reply` holds a rank's `result` of one call, or the `error` that it raised, with the traceback."""

    result: Any = None
    error: str | None = None
    traceback: str = ""


_NO_ANSWER = _Reply(error="no answer")


class _Worker(NamedTuple):
    process: Any
    pipe: Connection


class Ranks:
    """`Ranks` are `size` local processes in one gloo group. They run on the CPU, or with `cuda` share one GPU.

    The processes start at the first call, and start again after a hang or a crash.
    """

    def __init__(self, size: int, cuda: bool = False, start_method: str = "spawn") -> None:
        self.size = size
        self._cuda = cuda
        self._start_method = start_method
        self._workers: list[_Worker] = []

    def run(self, function: Callable[..., Any], *args: Any, timeout: float = 180, **kwargs: Any) -> list[Any]:
        """Returns every rank's `function(*args, **kwargs)`, or raises `RankError`. All values must be picklable."""
        if not self._workers:
            self._start()
        for worker in self._workers:
            worker.pipe.send((function, args, kwargs))
        deadline = time.monotonic() + timeout
        replies = [_receive(worker.pipe, deadline) for worker in self._workers]

        failures = [reply for reply in replies if reply.error is not None]
        if not failures:
            return [reply.result for reply in replies]
        if len(failures) < len(replies) or _NO_ANSWER in failures:
            self.close()  # The ranks are out of step.
        errors = [reply.error for reply in replies]
        first_traceback = next((reply.traceback for reply in failures if reply.traceback), "")
        raise RankError(errors, f"{errors}\n{first_traceback}")

    def close(self) -> None:
        for worker in self._workers:
            worker.process.kill()
            worker.process.join()
            worker.pipe.close()
        self._workers = []

    def _start(self) -> None:
        context: Any = multiprocessing.get_context(self._start_method)
        port = free_port()
        for rank in range(self.size):
            parent_end, child_end = context.Pipe()
            process = context.Process(target=_serve, args=(child_end, rank, self.size, port, self._cuda))
            process.start()
            child_end.close()
            self._workers.append(_Worker(process=process, pipe=parent_end))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _receive(pipe: Connection, deadline: float) -> _Reply:
    try:
        if pipe.poll(max(deadline - time.monotonic(), 0)):
            return pipe.recv()
    except (EOFError, OSError):  # The rank has crashed.
        pass
    return _NO_ANSWER


def _serve(pipe: Connection, rank: int, size: int, port: int, cuda: bool) -> None:
    """Runs in each rank's process, and answers calls until the parent closes the pipe."""
    _join_group(rank, size, port, cuda)
    while True:
        try:
            function, args, kwargs = pipe.recv()
        except EOFError:
            return
        gc.collect()
        gc.freeze()  # DeepSpeed collects several times for each engine, and would walk all that earlier calls left.
        try:
            pipe.send(_Reply(result=function(*args, **kwargs)))
        except Exception as error:
            pipe.send(_Reply(error=f"{type(error).__name__}: {error}", traceback=traceback.format_exc()))


def _join_group(rank: int, size: int, port: int, cuda: bool) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK="0" if cuda else str(rank), WORLD_SIZE=str(size), LOCAL_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["OMP_NUM_THREADS"] = "1"  # If it is unset, accelerate gives every rank all the cores.
    if not cuda:
        os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")

    # These libraries read the environment when they are imported.
    import deepspeed
    import torch

    from deepspeed_alst.upstream.deepspeed import skip_inference_op

    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # Data loaders then start their workers as under a launcher.
    skip_inference_op()
    # DeepSpeed would bind the group to the GPU, and gloo cannot split such a group.
    torch.distributed.init_process_group("gloo", timeout=deepspeed.constants.default_pg_timeout)
    deepspeed.init_distributed("gloo", verbose=False)
