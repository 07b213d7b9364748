"""Notices a request to stop, so that the run can finish its step and save a checkpoint first."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Catches SIGINT and SIGTERM inside the block, and yields a function that returns the signal so far, or else 0.

    SIGINT wins if the rank has had both. The end of the `deepspeed` command above the rank counts as SIGTERM, because
    on one node that command dies of the signal without passing it on, and would leave the ranks running.
    """
    received: set[int] = set()
    launcher = _find_deepspeed_command()

    def note_signal(number: int, frame: object) -> None:
        received.add(number)

    def stop_request() -> int:
        if signal.SIGINT in received:
            return signal.SIGINT
        launcher_has_ended = launcher is not None and launcher not in psutil.Process().parents()
        if signal.SIGTERM in received or launcher_has_ended:
            return signal.SIGTERM
        return 0

    old_handlers = {number: signal.signal(number, note_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop_request
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)


def _find_deepspeed_command() -> psutil.Process | None:
    """Returns this rank's parent or grandparent process if that is the `deepspeed` command."""
    with suppress(psutil.Error):
        for ancestor in psutil.Process().parents()[:2]:
            # The command line may start with the Python interpreter.
            if any(Path(word).name in ("deepspeed", "ds") for word in ancestor.cmdline()[:2]):
                return ancestor
    return None
