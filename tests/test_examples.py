"""Every file of examples/ runs unmodified on a tiny model, and must train it."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import deepspeed_alst
from deepspeed_alst.verifier.ranks import free_port
from tests.harness import LR, ROOT, assert_close, oracle, since, weights
from tests.launching import (
    assert_loss_falls,
    change_json,
    loss_on_text,
    make_clone,
    printed_losses,
    run_command,
    run_script_on_rank,
)
from tests.vision import save_vlm

CPU_CONFIG = "ds_configs/two_cpu_ranks.json"
TRAINER_CONFIG = "examples/trainer.json"
REPETITIVE_TEXT = "all work and no play " * 20 + "is dull"  # Its 102 tokens make five rows of at most 25.


def covers(*files):
    """Marks a test as the case of these files of examples/."""

    def mark(test):
        test.covered_files = files
        return test

    return mark


@pytest.fixture
def clone(tmp_path, model_folder):
    """Returns a working directory whose CPU config has a learning rate at which a tiny model learns in a few steps."""
    make_clone(tmp_path, model_folder)
    change_json(tmp_path / CPU_CONFIG, optimizer={"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}})
    return tmp_path


def launch(ranks, clone, example, *arguments, rank_count=2):
    return run_command(ranks, clone, ["deepspeed", "--num_gpus", str(rank_count), f"examples/{example}", *arguments])


def test_every_example_has_a_case():
    tests = [value for name, value in globals().items() if name.startswith("test_")]
    covered = {file for test in tests for file in getattr(test, "covered_files", ())}
    assert covered == {path.name for path in (ROOT / "examples").iterdir() if path.is_file()}


@covers("train.py")
def test_train(ranks, clone):
    (clone / "text").write_text(REPETITIVE_TEXT)
    output = launch(ranks, clone, "train.py", "HuggingFaceTB/SmolLM2-135M", "text", CPU_CONFIG, "25")
    assert_loss_falls(output, steps=5)


@covers("dpo.py")
def test_dpo(ranks, clone):
    output = launch(ranks, clone, "dpo.py")
    assert_loss_falls(output, steps=4)
    assert printed_losses(output)[0] == pytest.approx(math.log(2), abs=1e-4)  # The policy starts as its reference.


@covers("distill.py")
def test_distill(ranks, clone):
    # The student starts close to its teacher, so a large step would overshoot.
    change_json(clone / CPU_CONFIG, optimizer={"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}})
    assert_loss_falls(launch(ranks, clone, "distill.py"), steps=4)


@covers("reward.py")
def test_reward(ranks, clone):
    assert_loss_falls(launch(ranks, clone, "reward.py"), steps=4)


@covers("value_head.py")
def test_value_head(ranks, clone):
    assert_loss_falls(launch(ranks, clone, "value_head.py"), steps=4)


@covers("vision.py")
def test_vision(ranks, clone):
    save_vlm(clone / "HuggingFaceTB/SmolVLM-256M-Instruct", "llava")
    assert_loss_falls(launch(ranks, clone, "vision.py"), steps=4)


def _grpo_loss(model, batches):
    """Returns the policy-gradient loss of one optimizer step, from whole logits."""
    total = 0
    labelled_tokens = 0
    for batch in batches:
        logits = model(input_ids=batch["input_ids"]).logits[:, :-1]
        labels = batch["labels"][:, 1:]
        token_losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
        advantages = (batch["rewards"] - batch["rewards"].mean()) / (batch["rewards"].std() + 1e-4)
        total += (advantages[:, None] * token_losses).sum()
        labelled_tokens += (labels != -100).sum()
    return total / labelled_tokens


def _grpo_matches_one_process(clone, model_folder):
    batches = []
    wrap_loader = deepspeed_alst.wrap_loader

    def recording_loader(*args, **kwargs):
        for batch in wrap_loader(*args, **kwargs):
            batches.append(batch)
            yield batch

    with (
        mock.patch.object(deepspeed_alst, "wrap_loader", recording_loader),
        mock.patch.object(deepspeed_alst, "initialize", wraps=deepspeed_alst.initialize) as initialize,
    ):
        output = run_script_on_rank(clone, "examples/grpo.py", "--steps=2", "--new-tokens=4")

    plain = AutoModelForCausalLM.from_pretrained(model_folder)
    start = weights(plain)
    update, losses, norms = oracle(plain, [batches[:2], batches[2:]], _grpo_loss)
    assert all(norm > 0 for norm in norms)
    assert_close(since(start, initialize.call_args.kwargs["model"]), update)
    if torch.distributed.get_rank() == 0:
        step_losses = torch.tensor(printed_losses(output)).view(2, 2).mean(dim=1)
        assert step_losses.tolist() == pytest.approx(losses, abs=1e-4)


@covers("grpo.py")
def test_grpo(ranks, clone, model_folder):
    """The loss of random rollouts need not fall, so the update is compared with one process on the same rollouts."""
    change_json(
        clone / CPU_CONFIG,
        optimizer={"type": "SGD", "params": {"lr": LR}},
        zero_allow_untested_optimizer=True,
        gradient_clipping=0.0,
    )
    ranks(2).run(_grpo_matches_one_process, clone, model_folder)


@covers("accelerate_loop.py", "trainer.json")
def test_accelerate_loop(ranks, clone):
    output = launch(ranks, clone, "accelerate_loop.py")
    assert_loss_falls(output, steps=4)


@covers("trl_dpo.py", "trainer.json")
def test_trl_dpo(ranks, clone):
    output = launch(ranks, clone, "trl_dpo.py")
    assert_loss_falls(output, steps=4)
    assert printed_losses(output)[0] == pytest.approx(math.log(2), abs=1e-4)


@covers("trl_grpo.py", "trainer.json")
def test_trl_grpo(ranks, clone):
    """A random model never names the thing and never stops, so it gets the reward of twelve tokens."""
    output = launch(ranks, clone, "trl_grpo.py", "--steps=1", "--rooms=4")
    assert "'reward': '-1.2'" in output


@pytest.mark.extended
@pytest.mark.parametrize("example", ["accelerate_loop.py", "trl_dpo.py"])
def test_accelerate_examples_run_on_one_rank(ranks, clone, example):
    change_json(clone / TRAINER_CONFIG, sequence_parallel={"size": 1})
    assert_loss_falls(launch(ranks, clone, example, rank_count=1), steps=4)


@covers("demo.py")
def test_demo(ranks, clone, model_folder):
    def run_in_pool(command, env):
        with mock.patch.object(subprocess, "run", real_run):
            run_command(ranks, clone, [*command, "--max-length=32"])
        return subprocess.CompletedProcess(command, returncode=0)

    real_run = subprocess.run
    with mock.patch.object(subprocess, "run", run_in_pool), mock.patch("torch.cuda.device_count", return_value=0):
        output = run_command(ranks, clone, ["python", "examples/demo.py"])

    assert "Mean loss of the first five steps" in output
    (trained,) = clone.glob("runs/demo-*/final")
    text = Path(textwrap.__file__).read_text()
    assert loss_on_text(trained, text) < loss_on_text(model_folder, text)


@pytest.mark.slow
@pytest.mark.extended
def test_train_under_the_real_launcher_with_the_real_model(tmp_path):
    (tmp_path / "text").write_text(REPETITIVE_TEXT)
    programs = Path(sys.executable).parent
    command = [programs / "deepspeed", f"--master_port={free_port()}", "--num_gpus", "2", "examples/train.py"]
    command += ["HuggingFaceTB/SmolLM2-135M", tmp_path / "text", CPU_CONFIG, "25"]
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "PATH": path}

    log = tmp_path / "log"
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        assert process.wait(500) == 0, log.read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert_loss_falls(log.read_text(), steps=5)
