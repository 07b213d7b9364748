"""Tests that `final/` is the source with trained values. They read the files, as transformers undoes its renaming."""

import json
import re
from unittest import mock

import deepspeed
import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import save_file
from transformers.models.auto import modeling_auto

from deepspeed_alst.models.loading.lora import Lora
from deepspeed_alst.models.structure.families import EXACT, model_class, verdicts
from deepspeed_alst.train.export import save_model
from deepspeed_alst.verifier.shrink import build, shrink
from tests.commands import ONE_ROW_A_STEP, corpus_of, flags, metrics, run, tensors_in_files
from tests.harness import oracle_loss
from tools.sweep import CONFIG_ARGUMENTS

CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
EXACT_FAMILIES = sorted(family for family, name in CLASSES.items() if verdicts().get(name) == EXACT)
RATE_OF_0 = {"optimizer": {"type": "SGD", "params": {"lr": 0}}, "scheduler": None, **ONE_ROW_A_STEP}


def save_family(folder, family, **options):
    model = build(shrink(transformers.AutoConfig.for_model(family, **CONFIG_ARGUMENTS.get(family, {}))))
    model.save_pretrained(folder / "model", **options)
    (folder / "data.jsonl").write_text(json.dumps({"input_ids": list(range(20, 43))}))
    return model


def assert_same_files(final, source):
    got, expected = tensors_in_files(final), tensors_in_files(source)
    assert sorted(got) == sorted(expected)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert sorted(path.name for path in final.iterdir()) == sorted(path.name for path in source.iterdir())
    assert (final / "config.json").read_text() == (source / "config.json").read_text()


def gives_back_its_source(pool, folder, stages):
    """Each run after the first begins from the `final` before it."""
    source, losses = folder / "model", []
    for stage in stages:
        argv = flags(folder, f"zero{stage}", f"--model={source}", size=pool.size, stage=stage, steps=1, top=RATE_OF_0)
        pool.run(run, argv)
        source = folder / f"zero{stage}/final"
        assert_same_files(source, folder / "model")
        losses += metrics(folder / f"zero{stage}")
    assert losses == pytest.approx([losses[0]] * len(losses), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5", {}),
        ("deepseek_v4", {}),
        pytest.param("apertus1p5", {}, marks=pytest.mark.extended),
        pytest.param("sarvam_moe", {}, marks=pytest.mark.extended),
        ("llava", {"max_shard_size": "50KB"}),
        pytest.param("llava", {"save_original_format": False}, marks=pytest.mark.extended),
        ("mixtral", {"max_shard_size": "50KB"}),
        pytest.param("mixtral", {"save_original_format": False}, marks=pytest.mark.extended),
    ],
    ids=str,
)
def test_a_run_at_a_rate_of_0_gives_back_its_source(ranks, tmp_path, family, options):
    save_family(tmp_path, family, **options)
    gives_back_its_source(ranks(2), tmp_path, (3, 2))


@pytest.mark.sweep
@pytest.mark.parametrize("family", EXACT_FAMILIES)
def test_every_family_gives_back_its_source(ranks, tmp_path, family):
    try:
        model = save_family(tmp_path, family)
        loaded, report = model_class(model.config).from_pretrained(tmp_path / "model", output_loading_info=True)
        loaded(input_ids=torch.arange(20, 43)[None], use_cache=False)
        assert not report["missing_keys"], "weights are missing"
    except Exception as error:
        pytest.skip(f"Plain transformers cannot save, load and run a tiny copy: {error!r:.100}")
    gives_back_its_source(ranks(1), tmp_path, (3, 2))


@pytest.mark.parametrize(("family", "stage"), [("qwen3_vl_moe", 3), ("qwen3_moe", 2)])
def test_trained_values_get_the_source_s_layout(ranks, tmp_path, family, stage):
    """The first source has its experts transposed, as published, and the second has each expert apart."""
    save_family(tmp_path, family)
    tensors = tensors_in_files(tmp_path / "model") | {"mtp.fc.weight": torch.rand(3, 5).half()}
    tensors = {name: value.mT.contiguous() if name.endswith("_proj") else value for name, value in tensors.items()}
    save_file(tensors, tmp_path / "model/model.safetensors", {"format": "pt"})
    argv = flags(tmp_path, "run", f"--eval-data={tmp_path / 'data.jsonl'}", stage=stage, steps=1, top=ONE_ROW_A_STEP)
    ranks(2).run(run, argv)
    final = tensors_in_files(tmp_path / "run/final")
    assert {name: value.shape for name, value in final.items()} == {
        name: value.shape for name, value in tensors.items()
    }
    assert torch.equal(final["mtp.fc.weight"], tensors["mtp.fc.weight"])
    assert any(not torch.equal(final[name], tensors[name]) for name in final if "experts" in name)
    for folder, loss in (
        ("model", metrics(tmp_path / "run")[0]),
        ("run/final", metrics(tmp_path / "run", "eval_loss")[-1]),
    ):
        model = model_class(transformers.AutoConfig.from_pretrained(tmp_path / folder)).from_pretrained(
            tmp_path / folder
        )
        assert oracle_loss(model, [corpus_of(tmp_path).batch([0])]).item() == pytest.approx(loss, rel=1e-4)


def test_a_source_in_torch_s_own_format(ranks, tmp_path):
    model = save_family(tmp_path, "gpt2")
    (tmp_path / "model/model.safetensors").unlink()
    tensors = {name.removeprefix("transformer."): value for name, value in model.state_dict().items()}
    torch.save(tensors, tmp_path / "model/pytorch_model.bin")
    ranks(2).run(run, flags(tmp_path, "run", steps=1, top=RATE_OF_0))
    torch.testing.assert_close(tensors_in_files(tmp_path / "run/final"), tensors, rtol=0, atol=0)


def _biases_in_training(argv):
    def note(model, *args):
        state = model.state_dict(keep_vars=True)
        bias = next(value for name, value in state.items() if name.endswith("e_score_correction_bias"))
        with deepspeed.zero.GatheredParameters([bias]):
            seen.append(bias.flatten().tolist())
        save_model(model, *args)

    seen = []
    with mock.patch("deepspeed_alst.train.loop.save_model", note):
        run(argv)
    return seen[0]


@pytest.mark.parametrize("stage", [2, 3])
def test_frozen_weights_keep_their_precision(ranks, tmp_path, stage):
    model = save_family(tmp_path, "ernie4_5_moe").bfloat16()
    bias = next(weight for name, weight in model.named_parameters() if name.endswith("e_score_correction_bias"))
    bias.data = 7.001 + 0.003 * torch.arange(bias.numel()).view_as(bias)
    model.save_pretrained(tmp_path / "model")
    argv = flags(tmp_path, "run", stage=stage, steps=2, top={**ONE_ROW_A_STEP, "bf16": {"enabled": True}})
    assert ranks(2).run(_biases_in_training, argv)[0] == bias.flatten().tolist()
    tensors = tensors_in_files(tmp_path / "run/final").values()
    (saved,) = [tensor for tensor in tensors if tensor.dtype == torch.float32 and 7 < tensor.mean() < 8]
    assert torch.equal(saved, bias)


def without_expert_numbers(names):
    """An expert that gets no token is not changed, so the experts of a layer count as one."""
    return {re.sub(r"experts\.\d+", "experts", name) for name in names}


@pytest.mark.parametrize(
    ("family", "stage"),
    [
        pytest.param("nemotron_h", 2, marks=pytest.mark.extended),
        ("falcon_h1", 3),
        pytest.param("llama4_text", 2, marks=pytest.mark.extended),
        ("gpt_oss", 3),
        ("qwen3_moe", 2),
        pytest.param("qwen3_5_moe_text", 3, marks=pytest.mark.extended),
    ],
)
def test_lora_adapts_every_projection_and_no_router(ranks, tmp_path, family, stage):
    save_family(tmp_path, family)
    source = tensors_in_files(tmp_path / "model")
    extra_flags = "--lora-rank=2", f"--eval-data={tmp_path / 'data.jsonl'}", "--learning-rate=0.03"
    argv = flags(tmp_path, "run", *extra_flags, stage=stage, steps=1, top=ONE_ROW_A_STEP)
    printed = ranks(2).run(run, argv, with_forecast=True)[0]
    final, adapter = tmp_path / "run/final", tensors_in_files(tmp_path / "run/final/adapter")
    assert printed.startswith("Plan: 32 tokens fit")
    assert f"Trained weights: {sum(value.numel() for value in adapter.values()):,} of" in printed
    changed = {name for name, value in tensors_in_files(final).items() if not torch.equal(value, source[name])}
    experts = {name for name in source if ".experts." in name and "bias" not in name}
    assert without_expert_numbers(experts) <= without_expert_numbers(changed)
    assert any("q_proj" in name for name in changed)
    assert not [name for name in changed if "router" in name or name.endswith((".gate.weight", "lm_head.weight"))]
    load, reached = transformers.AutoModelForCausalLM.from_pretrained, metrics(tmp_path / "run", "eval_loss")[-1]
    for model in (load(final), PeftModel.from_pretrained(load(tmp_path / "model"), final / "adapter")):
        assert oracle_loss(model, [corpus_of(tmp_path).batch([0])]).item() == pytest.approx(reached, rel=1e-4)


@pytest.mark.parametrize("family", ["falcon", "gpt2", "llama4_text"])
def test_lora_takes_other_classes_of_linear_layer(family):
    adapted = Lora(2).applied_to(build(shrink(transformers.AutoConfig.for_model(family))))
    names = adapted.base_model.targeted_module_names
    assert any("att" in name for name in names) and not any("router" in name for name in names)
