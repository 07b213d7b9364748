"""Tests the training command as real processes: the `deepspeed` launcher, signals, nodes and the installed package."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from filelock import FileLock

from deepspeed_alst import __version__
from deepspeed_alst.train import __main__ as command
from deepspeed_alst.train import loop
from deepspeed_alst.train.forecast import Forecast
from deepspeed_alst.verifier.ranks import RankError, Ranks, free_port
from tests.commands import flags, metrics, run
from tests.harness import ROOT

pytestmark = pytest.mark.slow
BIN = Path(sys.executable).parent
ENV = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}


@contextlib.contextmanager
def launched(log, argv, launcher_flags=("--num_gpus=2",), port=None):
    """Starts the training command under `deepspeed`, and kills all its processes at the end of the block."""
    launcher = [BIN / "deepspeed", f"--master_port={port or free_port()}", *launcher_flags]
    with open(log, "w") as output:
        process = subprocess.Popen(
            [*launcher, "--module", "deepspeed_alst.train", *argv],
            env=os.environ | ENV,
            stdout=output,
            stderr=output,
            cwd=log.parent,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for(condition, log, running=None):
    """Waits until `condition()` holds. The process that is given as `running` must not end before."""
    deadline = time.monotonic() + 400
    while not condition():
        assert time.monotonic() < deadline, log.read_text()
        assert running is None or running.poll() is None, log.read_text()
        time.sleep(0.01)


def wait_for_first_step(folder, process):
    lines = folder / "run/metrics.jsonl"
    wait_for(lambda: lines.exists() and lines.stat().st_size, folder / "log", running=process)


def checkpoint_names(folder):
    return sorted(path.name for path in (folder / "run/checkpoints").iterdir())


def assert_resumes_as_if_unbroken(pool, folder, steps):
    pool.run(run, flags(folder, "run", "--resume", steps=steps))
    pool.run(run, flags(folder, "unbroken", steps=steps))
    assert metrics(folder / "run") == pytest.approx(metrics(folder / "unbroken"), rel=1e-6)


def test_the_ranks_save_and_stop_when_the_launcher_is_terminated(ranks, tmp_path):
    log = tmp_path / "log"
    with launched(log, flags(tmp_path, "run", steps=9999)) as process:
        wait_for_first_step(tmp_path, process)
        process.terminate()
        wait_for(lambda: "Stopped by SIGTERM" in log.read_text(), log)
        with FileLock(tmp_path / "run/lock", timeout=60):
            pass  # The run has let go of its folder, so it can be resumed.
    last_step = len(metrics(tmp_path / "run"))
    assert checkpoint_names(tmp_path) == [f"step-{last_step}"]
    assert_resumes_as_if_unbroken(ranks(2), tmp_path, last_step + 1)


@pytest.mark.extended
def test_ctrl_c_in_the_terminal_gives_one_message_and_no_traceback_of_ours(tmp_path):
    log = tmp_path / "log"
    with launched(log, flags(tmp_path, "run", steps=9999)) as process:
        wait_for_first_step(tmp_path, process)
        os.killpg(process.pid, signal.SIGINT)
        process.wait(60)
        wait_for(lambda: "Stopped by Ctrl-C" in log.read_text(), log)
    assert log.read_text().count("Stopped by") == 1 and "deepspeed_alst/" not in log.read_text()
    assert checkpoint_names(tmp_path) == [f"step-{len(metrics(tmp_path / 'run'))}"]


def _run_with_a_signal_to_rank_1(argv, number):
    take_step = loop._take_step

    def signal_and_take_step(*args):
        if torch.distributed.get_rank() == 1:
            signal.raise_signal(number)
        return take_step(*args)

    with mock.patch.object(loop, "_take_step", signal_and_take_step):
        return run(argv)


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGINT, "Ctrl-C"), (signal.SIGTERM, "SIGTERM")])
def test_a_signal_to_one_rank_saves_the_step_and_stops_all(ranks, tmp_path, number, cause):
    outputs = ranks(2).run(_run_with_a_signal_to_rank_1, flags(tmp_path, "run"), number)
    assert f"Stopped by {cause} and saved step 1." in outputs[0] and not outputs[1]
    assert checkpoint_names(tmp_path) == ["step-1"] and not (tmp_path / "run/final").exists()


def _main_with_rank_1_killed_in_the_second_save(argv):
    save = torch.save
    checkpoint_1 = Path(command.parse(argv).output_dir) / "checkpoints/step-1"

    def save_or_die(*args, **kwargs):
        if torch.distributed.get_rank() == 1 and checkpoint_1.exists():
            signal.raise_signal(signal.SIGKILL)
        save(*args, **kwargs)

    with (
        mock.patch("sys.argv", ["train", *argv]),
        mock.patch("torch.save", save_or_die),
        mock.patch("deepspeed_alst.train.setup.forecast", return_value=Forecast("")),
        pytest.raises(SystemExit) as stop,
    ):
        command.main()
    raise RuntimeError(stop.value.code)  # The pool passes on errors, but no results, once a rank has died.


def test_a_run_that_is_killed_while_it_saves_resumes_to_the_same_losses(ranks, tmp_path):
    argv = flags(tmp_path, "run", "--save-every=1", steps=3)
    with contextlib.closing(Ranks(2, start_method="forkserver")) as doomed, pytest.raises(RankError) as failure:
        doomed.run(_main_with_rank_1_killed_in_the_second_save, argv)
    assert "error on rank 0: another rank has died" in failure.value.errors[0]
    assert checkpoint_names(tmp_path) == ["saving", "step-1"] and len(metrics(tmp_path / "run")) == 2
    assert_resumes_as_if_unbroken(ranks(2), tmp_path, 3)


@pytest.mark.extended
def test_two_nodes_match_one(ranks, tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 slots=1\nlocalhost slots=1\n")
    argv, port = flags(tmp_path, "nodes", stage=3), free_port()
    with contextlib.ExitStack() as stack:
        nodes = []
        for node in (0, 1):
            launcher_flags = "--hostfile=hosts", "--no_ssh", f"--node_rank={node}", "--master_addr=127.0.0.1"
            nodes.append(stack.enter_context(launched(tmp_path / f"log{node}", argv, launcher_flags, port)))
        assert [node.wait(400) for node in nodes] == [0, 0], (tmp_path / "log0").read_text()
    log = (tmp_path / "log0").read_text()
    assert re.search(r"loss [\d.]+, [\d,]+ tokens/s, peak [\d.]+ GiB", log)
    assert re.search(r"Plan: 32 tokens fit.*Attention on float32 heads of width 16 runs on cpu", log, re.DOTALL)
    assert log.count("Attention on") == 1
    ranks(2).run(run, flags(tmp_path, "one", stage=3))
    assert metrics(tmp_path / "nodes") == pytest.approx(metrics(tmp_path / "one"), rel=1e-6)


def files_under(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def test_package_installs_from_a_git_url_and_runs_outside_the_checkout(tmp_path):
    """pip builds a wheel on the way, so this covers what a wheel holds."""
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "deepspeed_alst", source / "deepspeed_alst", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "."]):
        subprocess.run([*git, *words], cwd=source, check=True, capture_output=True)
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", site]
    subprocess.run([*install, f"git+{source.as_uri()}"], check=True)

    assert files_under(site / "deepspeed_alst") == files_under(source / "deepspeed_alst")
    environment = os.environ | {"PYTHONPATH": str(site)}
    version = subprocess.check_output([site / "bin/deepspeed-alst", "--version"], env=environment, cwd=site, text=True)
    assert version.split() == ["deepspeed_alst", __version__]
