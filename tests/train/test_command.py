"""Tests the training command against plain transformers, and its messages for a user's mistakes."""

import contextlib
import copy
import io
import itertools
import json
import math
import time
import types
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer
from transformers.utils import is_flash_attn_2_available, is_kernels_available

from deepspeed_alst.train.arguments import parse
from deepspeed_alst.train.loop import train
from deepspeed_alst.train.model import check_positions
from tests.commands import DOCUMENTS, corpus_of, flags, metrics, run, save_model_and_data, write_documents
from tests.harness import assert_close, fails_everywhere, oracle, oracle_loss, since, weights
from tests.train.test_fill import FOR_THE_TRAINER

load = AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize(
    ("world", "stage", "section"),
    [(2, 0, {}), (4, 3, {}), pytest.param(2, 2, {"disable_in_eval": True}, marks=pytest.mark.extended)],
)
def test_run_equals_plain_transformers(ranks, tmp_path, world, stage, section):
    """Each replica accumulates two micro-batches in a step."""
    save_model_and_data(tmp_path, layers=2)
    write_documents(tmp_path / "held_out.jsonl", DOCUMENTS[:5])
    top = {name: {"enabled": True, "output_path": str(tmp_path / name)} for name in ("csv_monitor", "tensorboard")}
    top |= {"optimizer": {"type": "SGD", "params": {"lr": 0.25}}, "scheduler": None}
    top["train_micro_batch_size_per_gpu"] = 4 // world
    evaluation = f"--eval-data={tmp_path / 'held_out.jsonl'}", "--eval-every=2"
    ranks(world).run(run, flags(tmp_path, "run", *evaluation, stage=stage, steps=3, top=top, **section))

    corpus, plain = corpus_of(tmp_path), load(tmp_path / "model")
    order, start = corpus.order(0, 0), weights(plain)
    update, losses, _ = oracle(plain, [[corpus.batch(list(itertools.islice(order, 4)))] for _ in range(3)])
    assert metrics(tmp_path / "run") == pytest.approx(losses, rel=1e-4)
    assert_close({name: value - start[name] for name, value in weights(load(tmp_path / "run/final")).items()}, update)
    after_step_1, after_step_2, after_step_3 = metrics(tmp_path / "run", "eval_loss")
    assert after_step_1 is None and after_step_2 not in (None, after_step_3)
    held_out = [{"input_ids": torch.tensor([ids]), "labels": torch.tensor([ids])} for ids in DOCUMENTS[:5]]
    assert after_step_3 == pytest.approx(oracle_loss(plain, held_out).item(), rel=1e-4)
    rows = list(itertools.islice(corpus.order(0, 0), 12))
    assert metrics(tmp_path / "run", "total_tokens")[-1] == corpus.batch(rows)["input_ids"].numel()
    assert metrics(tmp_path / "run", "epoch")[-1] == 12 / len(corpus)
    assert time.time() - 600 < min(metrics(tmp_path / "run", "time")) < max(metrics(tmp_path / "run", "time"))
    assert list(tmp_path.glob("csv_monitor/**/*eval_loss.csv")) and list(tmp_path.glob("tensorboard/**/events*"))


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.extended)])
def test_a_config_for_the_trainer_trains_as_the_trainer_would(ranks, tmp_path, stage):
    """Adam's steps hide a gradient's scale, but not a wrong rate or decay."""
    argv = flags(tmp_path, "run", "--learning-rate=0.01", "--weight-decay=2", "--epochs=0.5", steps=None)
    config = copy.deepcopy(FOR_THE_TRAINER)
    config["zero_optimization"]["stage"] = stage
    config["optimizer"]["params"] |= {"torch_adam": True, "eps": 1e-3}
    config["scheduler"] = {"type": "WarmupCosineLR", "params": {"total_num_steps": "auto", "warmup_num_steps": "auto"}}
    config |= {"train_batch_size": 4, "sequence_parallel": {"size": 2}}
    (tmp_path / "run.json").write_text(repr(config).replace("'", '"'))
    output = ranks(2).run(run, [*argv, "--warmup-steps=2"])[0]

    corpus, plain, rates = corpus_of(tmp_path), load(tmp_path / "model"), metrics(tmp_path / "run", "learning_rate")
    assert len(rates) == math.ceil(len(corpus) / 8) and f"total_num_steps {len(rates)}" in output
    assert max(rates) == pytest.approx(0.01)
    order, start, decayed = corpus.order(0, 0), weights(plain), Trainer.get_decay_parameter_names(None, plain)
    groups = [
        {"params": param, "weight_decay": 2.0 if name in decayed else 0.0} for name, param in plain.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, eps=1e-3)
    for rate in rates:
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        oracle_loss(plain, [corpus.batch([row]) for row in itertools.islice(order, 4)]).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
    assert_close(since(start, load(tmp_path / "run/final")), since(start, plain), 1e-3)


def test_config_overrides_are_trained_with_and_saved(ranks, tmp_path):
    argv = flags(tmp_path, "run", '--config-overrides={"rope_scaling": {"type": "yarn", "factor": 4}}', steps=1)
    ranks(2).run(run, argv)
    config, corpus = AutoConfig.from_pretrained(tmp_path / "run/final"), corpus_of(tmp_path)
    assert config.rope_parameters["rope_type"] == "yarn"
    rows = [corpus.batch(list(itertools.islice(corpus.order(0, 0), 4)))]
    scaled = oracle_loss(load(tmp_path / "model", config=config), rows).item()
    unscaled = oracle_loss(load(tmp_path / "model"), rows).item()
    assert metrics(tmp_path / "run") == pytest.approx([scaled], rel=1e-5) != [unscaled]


def test_a_model_s_own_code_runs_only_when_trusted(ranks, tmp_path):
    argv, model = flags(tmp_path, "run", steps=1, allow_unverified_model=True), tmp_path / "model"
    (model / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config = json.loads((model / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (model / "config.json").write_text(json.dumps(config))
    fails_everywhere(ranks(2), "pass --trust-remote-code", run, argv)
    ranks(2).run(run, [*argv, "--trust-remote-code"])
    assert len(metrics(tmp_path / "run")) == 1 and (tmp_path / "run/final/own.py").exists()


def test_mistakes_stop_every_rank(ranks, tmp_path):
    fails_everywhere(ranks(2), 'stage is "auto"', run, flags(tmp_path, "a", stage="auto"))
    fails_everywhere(ranks(2), "3 rows does not divide", run, flags(tmp_path, "a", size=1, top={"train_batch_size": 3}))
    typo = flags(tmp_path, "a", "--lora-rank=2", "--lora-targets", "q_proj", "v_prj")
    fails_everywhere(ranks(2), "v_prj names no module", run, typo)
    fails_everywhere(ranks(2), "is no folder", run, flags(tmp_path, "a", f"--model={tmp_path / 'missing'}"))
    (tmp_path / "data.jsonl").write_text('{"text": "no tokenizer here"}')
    fails_everywhere(ranks(2), "data.jsonl, line 1", run, flags(tmp_path, "a"))


def test_what_the_libraries_refuse_is_a_message(ranks, tmp_path):
    for top, cause in [
        ({"optimizer": {"type": "Adam8"}}, "Adam8 is not a supported"),
        ({"scheduler": {"type": "WarmupLR", "params": {"total_num_steps": 9}}}, "WarmupLR.__init__() got an unexp"),
        ({"compile": {"backend": "inductor"}}, "1 validation error for CompileConfig"),
    ]:
        fails_everywhere(
            ranks(2), f"Change --deepspeed_config: {cause}", _without_loading, flags(tmp_path, "a", top=top)
        )
    for flag in ("--data", "--eval-data"):
        fails_everywhere(
            ranks(2), "typo.jsonl does not exist", _without_loading, flags(tmp_path, "a", flag, "typo.jsonl")
        )
    wider = flags(tmp_path, "a", '--config-overrides={"intermediate_size": 7}')
    fails_everywhere(ranks(2), "other shapes than its config", run, wider)
    if not is_flash_attn_2_available() and not is_kernels_available():
        flash = flags(tmp_path, "a", "--attn-implementation=flash_attention_2")
        fails_everywhere(ranks(2), "or leave out --attn-implementation", run, flash)


@pytest.mark.parametrize(("family", "is_refused"), [("gpt2", True), ("opt", True), ("gptj", True), ("llama", False)])
def test_a_table_of_positions_limits_documents(family, is_refused):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 16}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, max_position_embeddings=16, **sizes))
    check_positions(model, 16)
    if is_refused:
        with pytest.raises(ValueError, match="--max-length 16 or less"):
            check_positions(model, 17)
    else:
        check_positions(model, 17)


def _without_loading(argv):
    with mock.patch("deepspeed_alst.train.setup.load_model", side_effect=AssertionError("The model was loaded.")):
        run(argv)


def _output_before_loading(argv, memory):
    with (
        mock.patch("deepspeed_alst.train.setup.load_model", side_effect=InterruptedError),
        mock.patch("psutil.virtual_memory", lambda: types.SimpleNamespace(available=memory)),
        contextlib.redirect_stdout(io.StringIO()) as output,
        pytest.raises(InterruptedError),
    ):
        train(parse(argv))
    return output.getvalue()


def test_the_plan_s_verdict_comes_before_the_weights(ranks, tmp_path):
    argv = flags(tmp_path, "run", "--lora-rank=2", attention_backend="auto")
    on_rank_0, on_rank_1 = ranks(2).run(_output_before_loading, argv, 2**34)
    assert on_rank_0.startswith("Plan: 32 tokens fit") and not on_rank_1
    assert "do not fit" in ranks(2).run(_output_before_loading, argv, 2**17)[0]
