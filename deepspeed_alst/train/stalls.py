"""Names a rank that keeps the others waiting, long before their collective times out.

Every few seconds, a thread of each rank writes a heartbeat to a file. The heartbeat says how many collectives the rank
has started in each process group. Collectives cannot carry that, since they are what hangs.
"""

import json
import shutil
import socket
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.upstream.torch import collectives_started

PATIENCE = 45.0  # A rank is named after this many seconds.
_BEATS_PER_PATIENCE = 9


class _Heartbeat(NamedTuple):
    """A `_Heartbeat` is what a rank writes to its file. `counts` has the collectives that it has started, by group."""

    beat: float
    counts: dict[str, int]
    host: str
    place: str


class _WatchedRank:
    """A `_WatchedRank` holds a rank's newest heartbeat, and when that last changed by the reader's own clock."""

    def __init__(self, rank: int, heartbeat: _Heartbeat) -> None:
        self._rank = rank
        self.heartbeat = heartbeat
        self._last_beat = time.monotonic()
        self._last_progress = self._last_beat
        self._patience = PATIENCE
        self._reported: set[tuple[str, float]] = set()

    def update(self, heartbeat: _Heartbeat) -> None:
        if heartbeat.beat != self.heartbeat.beat:
            self._last_beat = time.monotonic()
        if heartbeat.counts != self.heartbeat.counts:
            self._last_progress = time.monotonic()
        self.heartbeat = heartbeat

    def seconds_silent(self) -> float:
        return time.monotonic() - self._last_beat

    def warn_of_silence(self) -> None:
        self._warn_once("has been silent", since=self._last_beat)

    def warn_of_delay(self) -> None:
        self._warn_once("has kept the others waiting", since=self._last_progress)

    def _warn_once(self, symptom: str, since: float) -> None:
        """Prints a warning if the symptom has outlasted the patience, but only one for each stall."""
        seconds = time.monotonic() - since
        if seconds <= self._patience or (symptom, since) in self._reported:
            return
        self._reported.add((symptom, since))
        self._patience *= 2  # Uneven work may delay the same rank in every step.
        print(
            f"\nWarning: rank {self._rank} on {self.heartbeat.host} {symptom} for {seconds:.0f} s, and may "
            f"have stalled. It was last in {self.heartbeat.place}. If it stays so, end the run and add --resume.",
            file=sys.stderr,
            flush=True,
        )


class StallWatch:
    """Watches the ranks for as long as this context lasts. It only warns, since a rank may be slow and not stuck."""

    def __init__(self, folder: Path, world: Group) -> None:
        self._folder = folder
        self._world = world
        self._training_thread_id = threading.get_ident()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._watched: dict[int, _WatchedRank] = {}

    def __enter__(self) -> None:
        if self._world.size > 1:
            self._thread.start()

    def __exit__(self, *error_details: Any) -> None:
        self._done.set()
        if self._world.size > 1:
            self._thread.join()
        if self._world.rank == 0:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _run(self) -> None:
        # Rank 0 prints the warnings. If it falls silent, the last rank does, which is on another node if there is one.
        is_reader = self._world.rank in (0, self._world.size - 1)
        while True:
            self._write_heartbeat()
            if is_reader:
                self._read_heartbeats()
                if self._world.rank == 0 or self._rank_0_is_silent():
                    self._warn()
            if self._done.wait(PATIENCE / _BEATS_PER_PATIENCE):
                return

    def _write_heartbeat(self) -> None:
        frame = traceback.extract_stack(sys._current_frames()[self._training_thread_id], limit=1)[0]
        heartbeat = _Heartbeat(
            beat=time.time(),
            counts=collectives_started(),
            host=socket.gethostname(),
            place=f"{frame.name} ({frame.filename}:{frame.lineno})",
        )
        with suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            (self._folder / str(self._world.rank)).write_text(json.dumps(heartbeat._asdict()))

    def _read_heartbeats(self) -> None:
        for rank in range(self._world.size):
            try:
                heartbeat = _Heartbeat(**json.loads((self._folder / str(rank)).read_text()))
            except (OSError, ValueError):  # The file is not there yet, or is half written.
                continue
            if rank in self._watched:
                self._watched[rank].update(heartbeat)
            else:
                self._watched[rank] = _WatchedRank(rank, heartbeat)

    def _rank_0_is_silent(self) -> bool:
        return 0 in self._watched and self._watched[0].seconds_silent() > PATIENCE * 2 / 3

    def _warn(self) -> None:
        silent_ranks = [rank for rank, watched in self._watched.items() if watched.seconds_silent() >= PATIENCE / 3]
        if silent_ranks:
            # The counts of a silent rank are out of date, and all the other ranks may be waiting for it.
            for rank in sorted(silent_ranks):
                self._watched[rank].warn_of_silence()
        else:
            for rank in _lagging_ranks({rank: watched.heartbeat.counts for rank, watched in self._watched.items()}):
                self._watched[rank].warn_of_delay()


def _lagging_ranks(counts_by_rank: Mapping[int, Mapping[str, int]]) -> list[int]:
    """Returns the ranks that others wait for, given how many collectives each rank has started in each of its groups.

    A rank that is behind in one group and ahead in another is itself waiting. It is returned only if all that are
    behind are so.
    """
    counts_by_group = defaultdict(list)
    for counts in counts_by_rank.values():
        for group, count in counts.items():
            counts_by_group[group].append(count)
    lowest = {group: min(counts) for group, counts in counts_by_group.items()}
    highest = {group: max(counts) for group, counts in counts_by_group.items()}

    behind = []
    behind_and_nowhere_ahead = []
    for rank, counts in counts_by_rank.items():
        if any(count < highest[group] for group, count in counts.items()):
            behind.append(rank)
            if all(count == lowest[group] for group, count in counts.items()):
                behind_and_nowhere_ahead.append(rank)
    return behind_and_nowhere_ahead or behind
