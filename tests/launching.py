"""Runs a user's command lines in the pools of test ranks, which saves the imports of a fresh launch."""

import contextlib
import functools
import io
import json
import math
import os
import re
import runpy
import shutil
import sys
from unittest import mock

import deepspeed
import torch
import transformers
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState, GradientState

from deepspeed_alst import cli
from tests import commands
from tests.harness import ROOT


def make_clone(folder, model_folder):
    """Gives `folder` the files that a user has in a clone, and puts the tiny model in place of SmolLM2.

    transformers prefers a local folder to the hub's model of the same name, so no script has to change.
    """
    for name in ("ds_configs", "examples", "recipes"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copytree(model_folder, folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    base_model = shutil.copytree(model_folder, folder / "HuggingFaceTB/SmolLM2-135M")
    # The tokenizer of the real base model has no padding token and no chat template.
    change_json(base_model / "tokenizer_config.json", pad_token=None)
    (base_model / "chat_template.jinja").unlink()
    return folder


def change_json(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def run_command(ranks, folder, words):
    """Runs a `deepspeed`, `deepspeed-alst` or `python` command in `folder`, and returns what its first rank prints."""
    match words:
        case ["deepspeed", "--num_gpus", count, "--module", "deepspeed_alst.train", *flags]:
            return ranks(int(count)).run(_run_training_command, folder, flags)[0]
        case ["deepspeed", "--num_gpus", count, script, *arguments]:
            return ranks(int(count)).run(run_script_on_rank, folder, script, *arguments)[0]
        case ["deepspeed-alst", *arguments]:
            with printing_in(folder) as output:
                assert cli.main(arguments) == 0
            return output.getvalue()
        case ["python", script]:
            with printing_in(folder) as output:
                runpy.run_path(script, run_name="__main__")
            return output.getvalue()
    raise ValueError(f"The tests cannot run the command {words}.")


def run_script_on_rank(folder, script, *arguments):
    """Runs a script with the arguments that the launcher would give it, and returns what it prints."""
    argv = [script, f"--local_rank={os.environ['LOCAL_RANK']}", *arguments]
    with _as_new_process(), mock.patch.object(sys, "argv", argv), printing_in(folder) as output:
        runpy.run_path(script, run_name="__main__")
    return output.getvalue()


def on_cpu_ranks(function):
    """Runs `function` on a rank with accelerate set up for gloo, as the plain trainers need on CPUs."""

    @functools.wraps(function)
    def wrapped(*args, **kwargs):
        backend = mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_CPU))
        with _as_new_process(), backend:
            os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
            return function(*args, **kwargs)

    return wrapped


@contextlib.contextmanager
def printing_in(folder):
    """Makes `folder` the working directory, and yields a buffer that gets the standard output."""
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
        yield output


def printed_losses(output):
    """Returns the losses in lines such as `loss 1.5`, or `{'loss': '1.5', ...}` as the Trainer logs them."""
    return [float(loss) for loss in re.findall(r"^(?:loss |\{'loss': '?)([^\s',]+)", output, re.MULTILINE)]


def assert_loss_falls(output, steps):
    losses = printed_losses(output)
    assert len(losses) == steps, output
    assert all(math.isfinite(loss) for loss in losses)
    assert losses[-1] < losses[0]


def loss_on_text(model_folder, text):
    """Returns the loss that plain transformers gives the saved model on the start of this text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    input_ids = tokenizer(text, return_tensors="pt").input_ids[:, :256]
    with torch.no_grad():
        return model(input_ids=input_ids, labels=input_ids).loss.item()


def _run_training_command(folder, flags):
    with _as_new_process(), contextlib.chdir(folder):
        return commands.run(flags)


@contextlib.contextmanager
def _as_new_process():
    """Clears the libraries' global state before and after the block, and restores the environment and the seed."""
    _clear_global_state()
    try:
        with mock.patch.dict(os.environ), torch.random.fork_rng():
            torch.manual_seed(0)
            yield
    finally:
        _clear_global_state()


def _clear_global_state():
    deepspeed.utils.groups.mpu = None
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
