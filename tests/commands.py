"""Sets up runs of the training command, and reads what they leave behind."""

import contextlib
import io
import json
from unittest import mock

import torch
from safetensors.torch import load_file

from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.packing import Corpus
from deepspeed_alst.train.arguments import parse
from deepspeed_alst.train.forecast import Forecast
from deepspeed_alst.train.loop import train
from tests.harness import build, ds_config, tiny

DOCUMENTS = [torch.randint(3, 131, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in range(5, 60, 3)]
ONE_ROW_A_STEP = {"train_batch_size": 1, "train_micro_batch_size_per_gpu": 1}


def write_documents(path, documents):
    path.write_text("\n".join(json.dumps({"input_ids": ids}) for ids in documents))


def save_model_and_data(folder, layers=1):
    build(tiny(layers=layers, tie_word_embeddings=True)).save_pretrained(folder / "model")
    write_documents(folder / "data.jsonl", DOCUMENTS)


def flags(folder, name, *extra_flags, size=2, stage=2, steps=2, top=None, **section):
    """Returns the flags of a run in `folder / name`, whose steps have two micro-batches of two rows each.

    The run gets a tiny Llama and `DOCUMENTS`, unless `folder` has a model already. `top` sets top-level keys of the
    DeepSpeed config, or removes them with None, and `section` sets keys of `sequence_parallel`.
    """
    if not (folder / "model").exists():
        save_model_and_data(folder)
    config = ds_config(size, stage, **({"tiled_mlp": True, "tiled_loss": True} | section))
    config |= {
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3, "torch_adam": True}},
        "scheduler": {
            "type": "WarmupLR",
            "params": {"warmup_min_lr": 1e-3, "warmup_max_lr": 3e-3, "warmup_num_steps": 5},
        },
        "train_batch_size": 4,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": None,
        **(top or {}),
    }
    config = {key: value for key, value in config.items() if value is not None}
    (folder / f"{name}.json").write_text(json.dumps(config))

    paths = {"deepspeed_config": f"{name}.json", "model": "model", "data": "data.jsonl", "output-dir": name}
    argv = [f"--{flag}={folder / path}" for flag, path in paths.items()]
    argv.append("--max-length=32")
    if steps is not None:
        argv.append(f"--steps={steps}")
    return [*argv, *extra_flags]


def run(argv, with_forecast=False, with_picture=False):
    """Runs the command on this rank, and returns what it prints.

    The forecast and the picture change no result and cost as much as a tiny model's steps, so a test must ask for them.
    """
    with contextlib.ExitStack() as stack:
        if not with_forecast:
            stack.enter_context(mock.patch("deepspeed_alst.train.setup.forecast", return_value=Forecast("")))
        if not with_picture:
            stack.enter_context(mock.patch("deepspeed_alst.train.report.Report.draw"))
        output = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        train(parse(argv))
    return output.getvalue()


def corpus_of(folder):
    return Corpus([str(folder / "data.jsonl")], Encoder(str(folder / "model"), 131), 32, folder / "cache")


def metrics(output_dir, key="loss"):
    """Returns one metric of every training step. Step 0 is the evaluation before training, and is left out."""
    lines = [line for line in _metrics_lines(output_dir) if line["step"] > 0]
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    return [line.get(key) for line in lines]


def evaluations(output_dir):
    """Returns the lines of metrics that hold an evaluation, by step."""
    return {line["step"]: line for line in _metrics_lines(output_dir) if "eval_loss" in line}


def _metrics_lines(output_dir):
    return [json.loads(line) for line in (output_dir / "metrics.jsonl").read_text().splitlines()]


def tensors_in_files(folder):
    """Reads the files themselves, as transformers would undo its own renaming."""
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
