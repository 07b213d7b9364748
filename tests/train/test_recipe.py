"""Tests recipes, and sources of data with weights."""

import itertools
import json

import numpy as np
import pytest

from deepspeed_alst import __version__
from deepspeed_alst.cli import main
from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.corpus.mixture import load_corpora
from deepspeed_alst.flags import Source
from deepspeed_alst.train.arguments import parse
from tests.commands import flags, metrics, run
from tests.harness import fails_everywhere

RECIPE = """
model: some/model   # a comment
max-length: 32K
output_dir: out
steps: 7
seed: 3
freeze_tower: true
extend_context: true
chat_template_kwargs: {enable_thinking: false, note: "${no} é"}
deepspeed_config:
  optimizer: {type: AdamW, params: {lr: 1e-5}}
data:
  - {path: a.jsonl, weight: 3, columns: {text: body}}
  - {path: owner/b, weight: 1, split: no, subset: 2024}
eval_data: c.jsonl
"""


def parsed(folder, text, *extra_flags, encoding="utf-8"):
    (folder / "run.yaml").write_text(text, encoding=encoding)
    return parse([f"--recipe={folder / 'run.yaml'}", *extra_flags])


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_recipe_holds_any_flag(tmp_path, encoding, end):
    args = parsed(tmp_path, RECIPE.replace("\n", end), encoding=encoding)
    assert (args.max_length, args.steps, args.freeze_tower, args.extend_context) == (32768, 7, True, "auto")
    assert args.deepspeed_config["optimizer"]["params"] == {"lr": 1e-5}
    assert args.chat_template_kwargs == {"enable_thinking": False, "note": "${no} é"}
    assert args.sources == [
        Source("a.jsonl", columns={"text": "body"}, weight=3),
        Source("owner/b", None, "no", "2024", weight=1),
    ]
    assert args.eval_sources == [Source("c.jsonl")] and args.weights == [3, 1]


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    args = parsed(tmp_path, RECIPE.replace(": out", ": ~/out").replace("a.jsonl", "~/a.jsonl"))
    assert (args.output_dir, args.data[0]) == ("/home/me/out", "/home/me/a.jsonl")


def test_flags_win_over_a_recipe(tmp_path):
    args = parsed(tmp_path, RECIPE, "--epochs=2", "--seed=0", "--no-freeze-tower", "--split=all", "--weights", "1", "2")
    assert (args.steps, args.epochs, args.seed, args.freeze_tower, args.weights) == (None, 2, 0, False, [1, 2])
    assert args.split == "all" and args.sources[1].split is None
    assert parsed(tmp_path, RECIPE, "--no-extend-context").extend_context is None
    args = parsed(tmp_path, RECIPE, "--data=d.txt", "--deepspeed_config=other.json")
    assert (args.sources, args.weights, args.deepspeed_config) == ([Source("d.txt")], None, "other.json")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps: 7", "setps: 7", "setps is no flag. The nearest is steps"),
        ("steps: 7", "sequence_parallel: 2", "keys go under deepspeed_config"),
        ("freeze_tower: true", "freeze_tower: no", "Write true or false"),
        ("steps: 7", "steps: many", "run.yaml: argument --steps: 'many' is not a whole number"),
        ("steps: 7", "steps: [7, 8]", "8 is one value too many"),
        ("steps: 7", "steps: 7\nsteps: 8", "duplicate key"),
        ("steps: 7", "steps: [7", "line 5"),
        ("weight: 3,", "wieght: 3,", "source 1 of data, wieght"),
        ("weight: 3,", "", "give every source of data a weight"),
        ("output_dir: out", "", "required: --output-dir"),
    ],
)
def test_a_bad_recipe_is_refused(tmp_path, capsys, old, new, message):
    with pytest.raises(SystemExit):
        parsed(tmp_path, RECIPE.replace(old, new))
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", [main, parse])
def test_the_version_is_printed(capsys, command):
    with pytest.raises(SystemExit):
        command(["--version"])
    assert __version__ in capsys.readouterr().out


def two_sources(folder):
    """Returns the flag for a recipe whose first source has full rows of 5s, and whose second has short rows of 6s."""
    for name, key, documents in (("a", "input_ids", [[5] * 32] * 30), ("b", "ids", [[6] * 17] * 4)):
        (folder / f"{name}.jsonl").write_text("\n".join(json.dumps({key: ids}) for ids in documents))
    sources = [
        {"path": str(folder / "a.jsonl"), "weight": 3},
        {"path": str(folder / "b.jsonl"), "weight": 1, "columns": {"input_ids": "ids"}, "name": "short"},
    ]
    (folder / "mix.yaml").write_text(json.dumps({"data": sources, "learning_rate": 0.01}))
    return f"--recipe={folder / 'mix.yaml'}"


def mixed(folder, name, *extra_flags, **options):
    return [flag for flag in flags(folder, name, two_sources(folder), *extra_flags, **options) if "--data=" not in flag]


def test_each_source_gets_its_share_of_the_tokens(tmp_path, capsys):
    args = parse(mixed(tmp_path, "run"))
    mixture = load_corpora(args, Encoder(args.model, 131), tmp_path / "run")[0]
    rows = list(itertools.islice(mixture.order(0, 0), 300))
    ids = mixture.batch(rows)["input_ids"].numpy()
    assert np.abs(np.cumsum(ids == 6) - np.arange(ids.size) / 4).max() < 32
    assert list(itertools.islice(mixture.order(0, 123), 177)) == rows[123:]
    assert list(itertools.islice(mixture.order(1, 123), 177)) != rows[123:]
    assert main(["data", two_sources(tmp_path), f"--model={args.model}", "--max-length=32"]) == 0
    assert f"25.0% {(960 + 68) / 4 / 68:8.2f}  short" in capsys.readouterr().out


def test_sources_with_one_path_stay_apart(tmp_path):
    argv = flags(tmp_path, "run")
    args = parse([*argv, "--data", *[str(tmp_path / "data.jsonl")] * 3, "--weights", "1", "2", "3"])
    assert len(load_corpora(args, Encoder(args.model, 131), tmp_path / "run")[0].parts) == 3


def test_a_mixture_resumes_exactly_and_its_saved_recipe_repeats_it(ranks, tmp_path):
    ranks(2).run(run, mixed(tmp_path, "unbroken", steps=3))
    saved = (
        f"--recipe={tmp_path / 'unbroken/recipe.yaml'}",
        f"--output-dir={tmp_path / 'run'}",
        "--save-every=9",
        "--resume",
    )
    (tmp_path / "unbroken.json").unlink()
    ranks(2).run(run, [*saved, "--steps=1"])
    fails_everywhere(ranks(2), "--weights was [3.0, 1.0]", run, [*saved, "--weights", "1", "1"])
    ranks(2).run(run, saved)
    for key in ("loss", "total_tokens", "epoch"):
        assert metrics(tmp_path / "run", key) == metrics(tmp_path / "unbroken", key)
