"""Noticing a request to stop."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether this rank has had SIGTERM, or the `deepspeed` command above it has ended.

    On one node that command dies of SIGTERM without passing it on, and would leave the ranks running.
    """
    signals: list[int] = []
    command = _deepspeed_command()
    earlier = signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    try:
        yield lambda: bool(signals) or (command is not None and command not in psutil.Process().parents())
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _deepspeed_command() -> psutil.Process | None:
    with suppress(psutil.Error):
        for ancestor in psutil.Process().parents()[:2]:
            if any(Path(word).name in ("deepspeed", "ds") for word in ancestor.cmdline()[:2]):
                return ancestor
    return None
