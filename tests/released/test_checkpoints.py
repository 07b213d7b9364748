"""Runs that a release saved resume to the losses that it went on to.

Each archive was made on two CPU ranks, those of version 1 by commit 4fb5a15. It has a model, data, and for each run its
config, its folder after step 2, and in `NAME-unbroken` the metrics of all five steps. The chats have weight decay, and
rows and files that the two versions label differently. `tower_v1` trained a Qwen3.5 without its tower. The `dropout`
runs have the default `sequence_parallel` section, and a model with dropout. The `adapted` runs have experts and
overrides, for which versions 3 and 5 choose other adapters and another original length. The `trees` archives have chats
of several documents and two replicas. In `ring_v5`, a ring trains packed documents with dropout.
"""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from deepspeed_alst.models.structure.families import model_class
from tests.commands import metrics, run
from tests.harness import fails_everywhere

YARN = {"rope_parameters": {"rope_type": "yarn", "factor": 4}, "max_position_embeddings": 64}
RUNS = {
    "zero2": ["--data=data.jsonl"],
    "zero3-lora": ["--data=data.jsonl", "--lora-rank=2"],
    "chats": ["--data=data", "--save-every=1"],
    "adapted": ["--data=data.jsonl", "--lora-rank=2", f"--config-overrides={json.dumps(YARN)}"],
    "whole": ["--data=data.jsonl"],
    "long": ["--data=data.jsonl", "--max-length=384"],
}


def _resume(folder, name, *more):
    common = ["--model=model", "--max-length=32", "--steps=5", "--resume"]
    with contextlib.chdir(folder):
        run([f"--deepspeed_config={name}.json", f"--output-dir={name}", *common, *RUNS[name], *more])


def _cases():
    """Yields each run with its packed data and without it. `make test` takes the ways that the table lists."""
    for archive, name, ways in [
        ("runs_v1", "zero2", [True]),
        ("runs_v1", "zero3-lora", [False]),
        ("chats_v1", "chats", [False]),
        ("chats_v2", "chats", [True, False]),
        ("tower_v1", "whole", [True]),
        ("images_v3", "whole", [True, False]),
        ("dropout_v3", "whole", [True]),
        ("dropout_v4", "whole", [False]),
        ("adapted_v3", "adapted", [False]),
        ("adapted_v5", "adapted", [True]),
        ("ring_v5", "long", [True]),
        ("trees_v5", "long", [False]),
        ("trees_v6", "long", [True]),
    ]:
        for with_packed_data in (True, False):
            marks = [] if with_packed_data in ways else [pytest.mark.extended]
            yield pytest.param(archive, name, with_packed_data, marks=marks)


@pytest.mark.parametrize(("archive", "name", "with_packed_data"), list(_cases()))
def test_saved_runs(ranks, tmp_path, archive, name, with_packed_data):
    shutil.unpack_archive(Path(__file__).with_name(f"{archive}.tar.xz"), tmp_path)
    assert len(metrics(tmp_path / name)) == 2
    if not with_packed_data:
        shutil.rmtree(tmp_path / name / "data")
    if archive == "chats_v1":  # The next checkpoint has the new format, and must still keep the old labels.
        fails_everywhere(ranks(2), "keeps the labels", _resume, tmp_path, name, "--long-chats=skip")
        ranks(2).run(_resume, tmp_path, name, "--steps=3")
    ranks(2).run(_resume, tmp_path, name)
    for key in ("loss", "grad_norm", "learning_rate"):
        assert metrics(tmp_path / name, key) == pytest.approx(metrics(tmp_path / f"{name}-unbroken", key), rel=1e-4)


def test_emu3_still_loads_without_the_tower_that_its_saved_runs_lack():
    assert model_class(AutoConfig.for_model("emu3")) is AutoModelForCausalLM
