"""Real processes under the `deepspeed` launcher: signals, nodes, the examples and the installed package."""

import contextlib
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from deepspeed_alst.verifier.ranks import free_port
from tests.commands import flags, metrics, run
from tests.harness import ROOT
from tests.vision import save_vlm

pytestmark = pytest.mark.slow
BIN = Path(sys.executable).parent
EXAMPLES = ("dpo", "grpo", "distill", "reward", "value_head", "vision")
TRAIN = ["--module", "deepspeed_alst.train"]
ENV = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}


@contextlib.contextmanager
def launched(log, *argv, where=("--num_gpus=2",), port=None):
    command = [BIN / "deepspeed", f"--master_port={port or free_port()}", *where, *argv]
    with open(log, "w") as out:
        options = {"stdout": out, "stderr": out, "cwd": log.parent, "start_new_session": True}
        process = subprocess.Popen(command, env={**os.environ, **ENV}, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def finish(log, *argv, **options):
    with launched(log, *argv, **options) as process:
        assert process.wait(500) == 0, log.read_text()
    return log.read_text()


def wait_for(condition, process=None):
    deadline = time.monotonic() + 200
    while not condition():
        assert (process is None or process.poll() is None) and time.monotonic() < deadline
        time.sleep(0.001)


def rank_processes(process):
    children = psutil.Process(process.pid).children(recursive=True)
    return [child for child in children if any(arg.startswith("--local_rank") for arg in child.cmdline())]


def test_stopped_and_killed_runs_resume_to_the_same_losses(ranks, tmp_path):
    log, checkpoints, argv = (
        tmp_path / "log",
        tmp_path / "run/checkpoints",
        [*TRAIN, *flags(tmp_path, "run", "--resume", steps=9999)],
    )
    lines = tmp_path / "run/metrics.jsonl"

    with launched(log, *argv) as process:
        wait_for(lambda: lines.exists() and lines.stat().st_size, process)
        process.terminate()
        wait_for(lambda: "Stopped by SIGTERM" in log.read_text())
    stopped = len(metrics(tmp_path / "run"))
    assert [path.name for path in checkpoints.iterdir()] == [f"step-{stopped}"]

    with launched(log, *argv) as process:
        wait_for(lambda: lines.read_text().count("\n") > stopped, process)
        os.killpg(process.pid, signal.SIGINT)
        process.wait(60)
        wait_for(lambda: "Stopped by Ctrl-C" in log.read_text())
    assert log.read_text().count("Stopped by") == 1 and "deepspeed_alst/" not in log.read_text()
    stopped = len(metrics(tmp_path / "run"))
    assert (checkpoints / f"step-{stopped}").exists()

    with launched(log, *argv, "--save-every=1") as process:
        wait_for((checkpoints / f"step-{stopped + 1}").exists, process)
        victim = rank_processes(process)[1]
        wait_for((checkpoints / "saving").exists, process)
        victim.kill()
        assert process.wait(60) != 0
    assert "another rank has died" in log.read_text()

    steps = len(lines.read_text().splitlines()) + 2
    ranks(2).run(run, flags(tmp_path, "run", "--resume", steps=steps))
    ranks(2).run(run, flags(tmp_path, "unbroken", steps=steps))
    assert metrics(tmp_path / "run") == pytest.approx(metrics(tmp_path / "unbroken"), rel=1e-6)


@pytest.mark.extended
def test_two_nodes_match_one(ranks, tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 slots=1\nlocalhost slots=1\n")
    argv, port = [*TRAIN, *flags(tmp_path, "nodes", stage=3)], free_port()
    with contextlib.ExitStack() as stack:
        where = [("--hostfile=hosts", "--no_ssh", f"--node_rank={node}", "--master_addr=127.0.0.1") for node in (0, 1)]
        nodes = [stack.enter_context(launched(tmp_path / f"log{n}", *argv, where=where[n], port=port)) for n in (0, 1)]
        assert [node.wait(200) for node in nodes] == [0, 0], (tmp_path / "log0").read_text()
    log = (tmp_path / "log0").read_text()
    assert re.search(r"loss [\d.]+, [\d,]+ tokens/s, peak [\d.]+ GiB", log)
    assert re.search(r"Plan: 32 tokens fit.*Attention on float32 heads of width 16 runs on cpu", log, re.DOTALL)
    assert log.count("Attention on") == 1
    ranks(2).run(run, flags(tmp_path, "one", stage=3))
    assert metrics(tmp_path / "nodes") == pytest.approx(metrics(tmp_path / "one"), rel=1e-6)


@pytest.mark.parametrize("name", ["train", *(pytest.param(name, marks=pytest.mark.extended) for name in EXAMPLES)])
def test_examples(tmp_path, model_folder, name):
    if name == "vision":
        save_vlm(model_folder := tmp_path / "model", "llava")
    config = json.loads((ROOT / "ds_configs/two_cpu_ranks.json").read_text())
    config["optimizer"]["params"]["lr"] = 0.01
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "text").write_text("all work and no play " * 20 + "is dull")
    argv = (
        [model_folder, "text", "config.json", "25"]
        if name == "train"
        else ["--model", model_folder, "--config=config.json"]
    )
    output = finish(tmp_path / "log", ROOT / f"examples/{name}.py", *argv)
    losses = [float(loss) for loss in re.findall(r"^loss (\S+)", output, re.MULTILINE)]
    assert len(losses) >= 4 and all(map(math.isfinite, losses))
    assert any(losses) if name == "grpo" else losses[-1] < losses[0]
    assert name != "dpo" or losses[0] == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["trl_dpo", "accelerate_loop"])
def test_examples_for_accelerate(tmp_path, model_folder, name):
    """On one rank, as accelerate counts no more without a GPU."""
    config = json.loads((ROOT / "examples/trainer.json").read_text()) | {"sequence_parallel": {"size": 1}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    argv = ROOT / f"examples/{name}.py", "--model", model_folder, "--config=config.json"
    with launched(tmp_path / "log", *argv, where=["--num_gpus=1"]) as process:
        assert process.wait(300) == 0, (tmp_path / "log").read_text()[-3000:]
    assert len(re.findall(r"^(?:{')?loss'?:? '?\d", (tmp_path / "log").read_text(), re.MULTILINE)) == 4


def test_package_installs_from_a_git_url_and_runs_outside_the_checkout(tmp_path):
    """pip builds a wheel on the way, so this covers what a wheel holds."""
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "deepspeed_alst", source / "deepspeed_alst", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "."],
    ):
        subprocess.run(["git", *words], cwd=source, check=True, capture_output=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, f"git+{source.as_uri()}"],
        check=True,
    )
    assert (site / "bin/deepspeed-alst").exists()
    code = "import deepspeed_alst.models.structure.families as f, deepspeed_alst.train.loop\n"
    code += "print(f.__file__, f.verdicts()['LlamaForCausalLM'])"
    result = subprocess.run([sys.executable, "-c", code], cwd=site, capture_output=True, text=True, check=True)
    assert result.stdout.split()[-2:] == [str(site / "deepspeed_alst/models/structure/families.py"), "exact"]
