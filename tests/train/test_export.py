"""Tests what the training command leaves in `final`, and what `export` makes of a checkpoint."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from deepspeed_alst.cli import main
from tests.commands import DOCUMENTS, ONE_ROW_A_STEP, corpus_of, flags, metrics, run, tensors_in_files, write_documents
from tests.corpus.rows import CHAT, lines
from tests.harness import build, oracle_loss, tiny

load = AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize("stage", [pytest.param(2, marks=pytest.mark.extended), 3])
def test_lora_is_resumed_merged_and_kept(ranks, tmp_path, stage):
    top = {"train_micro_batch_size_per_gpu": 4}
    ranks(2).run(run, flags(tmp_path, "unbroken", "--lora-rank=2", stage=stage, steps=4, top=top))
    for steps in (2, 4):
        argv = flags(tmp_path, "run", "--lora-rank=2", "--resume", "--save-every=9", stage=stage, steps=steps, top=top)
        ranks(2).run(run, argv)
    assert metrics(tmp_path / "run") == metrics(tmp_path / "unbroken")
    ids, final = torch.arange(9)[None], tmp_path / "run/final"
    merged, adapted = load(final), PeftModel.from_pretrained(load(tmp_path / "model"), final / "adapter")
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(merged(ids).logits, load(tmp_path / "model")(ids).logits, atol=1e-2)


@pytest.mark.parametrize(("stage", "targets"), [(2, ["lm_head"]), (3, ["lm_head", "embed_tokens", "q_proj"])])
def test_lora_on_tied_weights_keeps_its_loss(ranks, tmp_path, stage, targets):
    argv = flags(
        tmp_path, "run", f"--eval-data={tmp_path / 'data.jsonl'}", "--learning-rate=0.05", stage=stage, steps=3
    )
    write_documents(tmp_path / "data.jsonl", DOCUMENTS[:5])
    ranks(2).run(run, [*argv, "--lora-rank=4", "--lora-targets", *targets])
    corpus, final = corpus_of(tmp_path), tmp_path / "run/final"
    rows, reached = [corpus.batch(range(len(corpus)))], metrics(tmp_path / "run", "eval_loss")[-1]
    for model in (load(final), PeftModel.from_pretrained(load(tmp_path / "model"), final / "adapter")):
        assert oracle_loss(model, rows).item() == pytest.approx(reached, rel=1e-5)
    assert oracle_loss(load(tmp_path / "model"), rows).item() != pytest.approx(reached, rel=1e-3)


def test_files_beside_the_weights(ranks, tmp_path, model_folder):
    model, final = shutil.copytree(model_folder, tmp_path / "model"), tmp_path / "run/final"
    (model / "preprocessor_config.json").write_text('{"size": 7}')
    # transformers loads a temperature without sampling, but refuses to save it.
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "temperature": 0.6}))
    (tmp_path / "data.jsonl").write_text(lines({"messages": CHAT}))
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|endoftext|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    (tmp_path / "own.jinja").write_text(template)
    argv = flags(tmp_path, "run", f"--chat-template={tmp_path / 'own.jinja'}", steps=1, top=ONE_ROW_A_STEP)
    output = ranks(2).run(run, argv)[0]
    assert "<|endoftext|>, which becomes a stop token" in output
    assert (final / "preprocessor_config.json").read_text() == '{"size": 7}'
    generation = GenerationConfig.from_pretrained(final)
    assert (generation.eos_token_id, generation.temperature) == ([2, 0], 0.6)
    assert AutoTokenizer.from_pretrained(final).chat_template == template


def test_every_file_that_a_config_names_is_kept_and_no_data(ranks, tmp_path):
    argv, model = flags(tmp_path, "run", steps=1), tmp_path / "model"
    named = {"auto_map": {"AutoImageProcessor": "own_pixels.Pixels"}, "table": "extra/table.npy"}
    files = {
        "preprocessor_config.json": json.dumps(named),
        "own_pixels.py": "from .helper import x",
        "helper.py": "x = 1",
    }
    files |= {"extra/table.npy": "7", "LICENSE": "Free", "config.json": (model / "config.json").read_text()}
    (model / "extra").mkdir()
    for name, text in (files | {"private.json": "[]", "optimizer.pt": ""}).items():
        (model / name).write_text(text)
    ranks(2).run(run, argv)
    final = tmp_path / "run/final"
    kept = {str(path.relative_to(final)) for path in final.rglob("*") if path.is_file()}
    assert kept == {*files, "model.safetensors", "generation_config.json"}
    assert {name: (final / name).read_text() for name in files} == files


def test_an_adapter_that_was_trained_under_another_config_loads_with_it(ranks, tmp_path):
    build(tiny(layers=1, max_position_embeddings=8)).save_pretrained(tmp_path / "source")
    extra_flags = f"--model={tmp_path / 'source'}", "--lora-rank=2", "--extend-context"
    ranks(2).run(run, flags(tmp_path, "run", *extra_flags, steps=2))
    ids, final = torch.arange(30)[None], tmp_path / "run/final"
    for adapted in (AutoPeftModelForCausalLM.from_pretrained(final / "adapter"), load(final / "adapter")):
        assert adapted.config.max_position_embeddings == 32
        torch.testing.assert_close(adapted(ids).logits, load(final)(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("stage", "lora", "bf16"), [(0, False, False), (2, True, True), (3, False, True), (3, True, True)]
)
def test_a_checkpoint_is_exported_as_the_run_would_save_it(ranks, tmp_path, stage, lora, bf16):
    extra_flags = ["--save-every=2", '--config-overrides={"rope_theta": 500}']
    if lora:
        extra_flags.append("--lora-rank=2")
    top = {**ONE_ROW_A_STEP, "bf16": {"enabled": bf16}}
    ranks(2).run(run, flags(tmp_path, "run", *extra_flags, stage=stage, steps=2, top=top))
    final, exported, checkpoint = tmp_path / "run/final", tmp_path / "exported", tmp_path / "run/checkpoints/step-2"
    assert main(["export", str(checkpoint if lora else tmp_path / "run"), str(exported)]) == 0
    folders = [".", "adapter"] if lora else ["."]
    for folder in folders:
        torch.testing.assert_close(
            tensors_in_files(exported / folder), tensors_in_files(final / folder), rtol=0, atol=0
        )
    assert (exported / "config.json").read_text() == (final / "config.json").read_text()
    assert load(exported).dtype == (torch.bfloat16 if bf16 else torch.float32)
    if lora:
        for path in checkpoint.glob("engine/*_model_states.pt"):
            saved = torch.load(path, weights_only=False)
            assert all("lora_" in name for name in saved["module"]) and not saved["frozen_param_fragments"]


@pytest.mark.parametrize(("archive", "name"), [("runs_v1", "zero2"), ("runs_v1", "zero3-lora"), ("tower_v1", "whole")])
def test_a_released_checkpoint_is_exported(tmp_path, capsys, archive, name):
    shutil.unpack_archive(Path(__file__).parents[1] / f"released/{archive}.tar.xz", tmp_path)
    argv = ["export", str(tmp_path / name), str(tmp_path / "exported")]
    assert main(argv) == 2 and "Name it with --model" in capsys.readouterr().err
    assert main([*argv, f"--model={tmp_path / 'model'}"]) == 0
    source, exported = tensors_in_files(tmp_path / "model"), tensors_in_files(tmp_path / "exported")
    changed = [key for key in source if not torch.equal(source[key], exported[key])]
    assert source.keys() == exported.keys() and changed and not any("visual" in key for key in changed)
    assert main([*argv, f"--model={tmp_path / 'model'}"]) == 2 and "is not empty" in capsys.readouterr().err


def test_a_frozen_weight_that_the_source_lacks_is_in_the_checkpoint(ranks, tmp_path, capsys):
    extra_flags = "--lora-rank=2", '--config-overrides={"tie_word_embeddings": false}', "--save-every=1"
    ranks(2).run(run, flags(tmp_path, "run", *extra_flags, stage=3, steps=2, top=ONE_ROW_A_STEP))
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "last")]) == 0
    exported = tensors_in_files(tmp_path / "last")
    torch.testing.assert_close(exported, tensors_in_files(tmp_path / "run/final"), rtol=0, atol=0)
    assert "lm_head.weight" in exported
    next((tmp_path / "run/checkpoints/step-2/engine").glob("*.pt")).write_text("cut")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "earlier")]) == 0
    assert "step-2 is damaged" in capsys.readouterr().err


def test_an_extended_config_keeps_the_source_s_spelling_too(ranks, tmp_path):
    argv, path = flags(tmp_path, "run", "--extend-context", steps=1), tmp_path / "model/config.json"
    config = json.loads(path.read_text()) | {"max_position_embeddings": 8, "rope_theta": 500.0, "rope_scaling": None}
    del config["rope_parameters"]
    path.write_text(json.dumps(config))
    ranks(2).run(run, argv)
    saved = json.loads((tmp_path / "run/final/config.json").read_text())
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 8}
    assert (saved["rope_theta"], saved["rope_scaling"]) == (500, yarn)
    assert load(tmp_path / "run/final").config.rope_parameters == {**yarn, "rope_theta": 500}
