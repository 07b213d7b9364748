"""Setting up runs of the training command."""

import contextlib
import io
import json

import torch
from safetensors.torch import load_file

from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.packing import Corpus
from deepspeed_alst.train.arguments import parse
from deepspeed_alst.train.loop import train
from tests.harness import build, ds_config, tiny

DOCUMENTS = [torch.randint(3, 131, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in range(5, 60, 3)]


def flags(folder, name, *more, size=2, stage=2, steps=6, top=None, **section):
    """The flags of a run in `folder / name`, with four rows a step."""
    if not (folder / "model").exists():
        build(tiny(tie_word_embeddings=True)).save_pretrained(folder / "model")
        (folder / "data.jsonl").write_text("\n".join(json.dumps({"input_ids": ids}) for ids in DOCUMENTS))
    top = {
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3, "torch_adam": True}},
        "scheduler": {
            "type": "WarmupLR",
            "params": {"warmup_min_lr": 1e-3, "warmup_max_lr": 3e-3, "warmup_num_steps": 5},
        },
        "train_batch_size": 4,
        **(top or {}),
    }
    top = {key: value for key, value in top.items() if value is not None}
    config = ds_config(size, stage, top=top, **{"tiled_mlp": True, "tiled_loss": True, **section})
    del config["gradient_accumulation_steps"]
    (folder / f"{name}.json").write_text(json.dumps(config))
    paths = {"deepspeed_config": f"{name}.json", "model": "model", "data": "data.jsonl", "output-dir": name}
    return [
        *(f"--{flag}={folder / path}" for flag, path in paths.items()),
        "--max-length=32",
        *([] if steps is None else [f"--steps={steps}"]),
        *more,
    ]


def run(argv):
    """Returns what the command prints."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        train(parse(argv))
    return output.getvalue()


def corpus_of(folder):
    return Corpus([str(folder / "data.jsonl")], Encoder(str(folder / "model"), 131), 32, folder / "cache")


def metrics(output_dir, key="loss"):
    lines = [json.loads(line) for line in (output_dir / "metrics.jsonl").read_text().splitlines()]
    lines = [line for line in lines if line["step"]]  # Step 0 is the evaluation before training.
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    return [line.get(key) for line in lines]


def evaluations(output_dir):
    lines = map(json.loads, (output_dir / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line for line in lines if "eval_loss" in line}


def tensors_in_files(folder):
    """Reads the files themselves, as transformers would undo its own renaming."""
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
