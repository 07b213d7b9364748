"""Tests that a rank which keeps the others waiting is named."""

import io
import time
from unittest import mock

import pytest
import torch

from deepspeed_alst.parallel.groups import world_group
from deepspeed_alst.train import stalls


def _stall(folder, culprit, silent):
    """The culprit waits until some rank has printed a warning. Returns what this rank printed."""
    world, output, printed = world_group(), io.StringIO(), folder / "printed"

    def note_warning(text, **options):
        output.write(text)
        printed.touch()

    with mock.patch.object(stalls, "PATIENCE", 2.0):
        watch = stalls.StallWatch(folder / "heartbeats", world)
        with watch, mock.patch("builtins.print", note_warning):
            torch.distributed.all_reduce(torch.ones(1))
            if world.rank == culprit:
                time.sleep(0.5)
                if silent:  # The heartbeats end, as if the process were frozen.
                    watch._done.set()
                deadline = time.monotonic() + 30
                while not printed.exists() and time.monotonic() < deadline:
                    time.sleep(0.05)
            torch.distributed.all_reduce(torch.ones(1))
    return output.getvalue()


@pytest.mark.parametrize(
    ("culprit", "silent"),
    [
        (2, False),
        (0, True),
        pytest.param(0, False, marks=pytest.mark.extended),
        pytest.param(3, True, marks=pytest.mark.extended),
    ],
)
def test_the_stalled_rank_is_named_once(ranks, tmp_path, culprit, silent):
    output = "".join(ranks(4).run(_stall, tmp_path, culprit, silent))
    assert output.count("Warning") == 1 and f"rank {culprit} on" in output and "in _stall (" in output
    assert ("has been silent" if silent else "kept the others waiting") in output
