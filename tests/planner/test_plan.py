"""Checks the planner's answers and its command."""

import dataclasses
import json

import pytest
from transformers import AutoConfig

from deepspeed_alst.activations.plan import IN_FORWARD, LayerPlan, Place
from deepspeed_alst.cli import main
from deepspeed_alst.config import load_config
from deepspeed_alst.models.loading.lora import Lora
from deepspeed_alst.planner.command.advice import changed
from deepspeed_alst.planner.command.estimate import Cluster, Estimator
from deepspeed_alst.planner.command.report import assess, describe, plan, recommend
from deepspeed_alst.planner.costs.cards import CARDS, GIB, card_named
from tests.harness import ROOT, tiny

MODEL = ROOT / "benchmarks/llama_8b"
LLAMA_8B = AutoConfig.from_pretrained(MODEL)
BASE = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3}, "sequence_parallel": {"size": 8}}
PINS = {"activation_checkpointing": True, "keep_attention_output": True, "tiled_mlp": True, "tiled_loss": True}
PINNED = {**BASE, "sequence_parallel": {"size": 8, "attention_head_chunks": "auto", **PINS}}
OFFLOAD = {"sequence_parallel.activation_offload": {"device": "cpu"}}
NODE = Cluster(8, 80 * GIB, host_memory=1900 * GIB, card=CARDS["H100"])


@pytest.fixture(scope="module")
def llama():
    return Estimator(LLAMA_8B, NODE)


def test_parts_are_the_sizes_of_the_tensors(llama):
    device = llama.step(PINNED, 8_000_000).memory["device"]
    assert device["weights"] + device["gradients"] + device["optimizer"] == 16 * 8_030_261_248 / 8
    assert device["checkpoints"] == 1_000_000 * 32 * (2 * 4096 * 2 + 32 * 4)
    offloaded = llama.step(changed(PINNED, OFFLOAD), 8_000_000).memory
    assert offloaded["host"] == {"checkpoints": device["checkpoints"]}
    assert offloaded["device"]["checkpoints"] <= device["checkpoints"] / 32


def test_the_longest_prompt_counts_one_sharded_cache_for_all_answers(llama):
    token = 32 * 2 * 8 * 128 * 2
    cache = llama.generation(BASE, 2**20, gathers_weights=False)["KV cache"]
    assert 2**17 * token < cache < 1.03 * 2**17 * token
    answer = plan(llama, BASE, 4096)
    generation = answer["generation"]
    longest, with_gathered = generation["max_prompt_length"], generation["max_prompt_length_with_gathered_weights"]
    assert 2**20 < with_gathered < longest
    needs = [
        sum(llama.generation(BASE, length, gathers_weights=False).values()) for length in (longest, longest + 1024)
    ]
    assert needs[0] <= NODE.gpu_memory < needs[1]
    assert f"Longest prompt for 16 answers of 1,024 tokens (predicted): {longest:,} tokens" in describe(answer, NODE)


def test_lora_has_gradients_and_optimizer_state_for_its_adapters_alone(llama):
    adapted = Estimator(LLAMA_8B, NODE, Lora(16, targets=["q_proj"]))
    device, adapters = adapted.step(BASE, 4096).memory["device"], 32 * 2 * 16 * 4096
    assert device["gradients"] + device["optimizer"] == 14 * adapters / 8
    products = [estimator.step(PINNED, 4096).counts.flops["products"] for estimator in (adapted, llama)]
    assert 0.68 < products[0] / products[1] < 0.75  # no weight gradients: one product of four


@pytest.mark.parametrize(
    ("family", "options", "mixers"),
    [("mamba2", {"chunk_size": 256}, "sharded"), pytest.param("rwkv", {}, "gathered", marks=pytest.mark.extended)],
)
@pytest.mark.slow
def test_more_ranks_help_only_sharded_mixers(family, options, mixers):
    estimator = Estimator(tiny(family, **options), NODE)
    one, four = (assess(estimator, changed(PINNED, {"sequence_parallel.size": size}), 1 << 16) for size in (1, 4))
    ratio = four["memory"]["device"]["activations"] / one["memory"]["device"]["activations"]
    assert four["mixers"] == mixers
    if mixers == "sharded":
        assert ratio < 0.4
    else:
        assert ratio > 0.8


def test_step_time_is_the_work_over_the_card_s_rates(llama):
    """The work is counted here from Llama-8B's shapes. At this length no layer recomputes anything."""
    tokens, ranks, layers, hidden, mlp, vocabulary, head_dim = 16384, 8, 32, 4096, 14336, 128256, 128
    heads, kv_heads = 32 // ranks, 8 // ranks  # of one rank
    matrices = layers * hidden * (2 * hidden + 2 * 8 * head_dim + 3 * mlp) + hidden * vocabulary
    attention_forward = layers * heads * 4 * head_dim * tokens * (tokens + 1) / 2
    # Forward exchanges Q, K, V and the output. Backward exchanges Q, K and V again, and all four gradients.
    exchanged_heads = 3 * (heads + 2 * kv_heads) + 2 * heads
    sent = layers * exchanged_heads * tokens * head_dim * 2 * (ranks - 1) / ranks

    answer = assess(llama, BASE, tokens)
    seconds = answer["seconds"]
    assert answer["plan"] == "32 of 32 layers keep everything"
    assert seconds["products"] == pytest.approx(6 * matrices * tokens / ranks / 680e12)
    assert seconds["attention"] == pytest.approx(attention_forward / 539e12 + 2.5 * attention_forward / 516e12)
    assert seconds["exchange"] == pytest.approx(sent / 300e9)
    assert seconds["optimizer"] == pytest.approx(30 * 8_030_261_248 / ranks / 2.5e12)


def test_a_step_is_its_micro_batches_and_one_update(llama):
    answer = assess(llama, BASE, 131072)
    assert 5 < answer["step_seconds"] < 6
    twice = assess(llama, {**BASE, "gradient_accumulation_steps": 2}, 131072)["step_seconds"]
    assert twice == pytest.approx(2 * answer["step_seconds"] - answer["seconds"]["optimizer"])


def test_only_a_short_step_waits_for_zero(llama):
    assert "waiting for ZeRO" in assess(llama, BASE, 256)["seconds"]
    assert "waiting for ZeRO" not in assess(llama, BASE, 131072)["seconds"]


def test_newer_cards_are_faster():
    clusters = [Cluster(8, card.memory, card=card, capability=card.capability) for card in CARDS.values()]
    model = AutoConfig.from_pretrained(MODEL, num_hidden_layers=2)
    seconds = [assess(Estimator(model, cluster), BASE, 65536)["step_seconds"] for cluster in clusters]
    assert seconds == sorted(seconds, reverse=True) and list(CARDS) == ["A100", "H100", "H200", "B200"]
    assert card_named("NVIDIA A100-SXM4-80GB").name == "A100" and card_named("NVIDIA GH200 480GB") is None


@pytest.mark.slow
def test_longest_fits_and_suggestions_hold(llama):
    config = changed(PINNED, OFFLOAD)
    answer = plan(llama, config)
    assert 0.999 < NODE.fullness(answer["memory"])["host"] <= 1 and answer["limited_by"] == "host"
    assert answer["fits"] and not assess(llama, config, answer["max_length"] + 1024)["fits"] and answer["suggestions"]
    for gain in answer["suggestions"]:
        other, longest = changed(config, gain["change"]), gain["max_length"]
        assert longest > answer["max_length"]
        assert llama.step(other, longest).fits and not llama.step(other, longest + 1024).fits
        assert changed(config, {}) not in (changed(config, {key: value}) for key, value in gain["change"].items())


def test_longer_rows_go_down_the_ladder(llama):
    """Each plan is the fastest that fits, so attention is kept as long as inputs can give way."""
    short, middle, long, longer = (
        llama.step(BASE, length).plan.layers for length in (1 << 14, 1 << 17, 1 << 20, 1 << 21)
    )
    assert all(keep.everything for keep in short) and middle[-1].everything and middle[0] == LayerPlan()
    assert all(keep.attention_from == IN_FORWARD for keep in long) and any(
        keep.input_from != IN_FORWARD for keep in long
    )
    assert longer[0].attention_from != IN_FORWARD == longer[-1].attention_from
    with_offload = changed(BASE, {"sequence_parallel.activation_offload": {"device": "auto"}})
    offloaded = llama.step(with_offload, 1 << 21).plan.layers
    assert (
        offloaded[0] == LayerPlan(input_place=Place.HOST, attention_place=Place.HOST)
        and offloaded[-5:] == (LayerPlan(),) * 5
    )


@pytest.mark.extended
def test_windowed_layers_drop_their_attention_first():
    kinds = ["full_attention", "sliding_attention"] * 8
    model = AutoConfig.for_model("gemma3_text", num_hidden_layers=16, layer_types=kinds, sliding_window=512)
    estimator, dropped, budget = Estimator(model, NODE), set(), 24 * GIB
    while not dropped:
        budget -= GIB // 2
        section = {"size": 4, "activation_memory": budget, "activation_checkpointing": True, "tiled_loss": True}
        layers = estimator.step({**BASE, "sequence_parallel": section}, 1 << 18).plan.layers
        dropped = {kind for kind, keep in zip(kinds, layers, strict=True) if keep.attention_from != IN_FORWARD}
    assert dropped == {"sliding_attention"}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "gpus", "paper"), [("one_gpu", 1, 0.5e6), ("eight_gpus", 8, 3.7e6), ("four_nodes", 32, 15e6)]
)
def test_shipped_configs_reach_twice_the_paper_s_lengths(name, gpus, paper):
    estimator = Estimator(LLAMA_8B, dataclasses.replace(NODE, gpus=gpus, disk=0))
    assert estimator.step(load_config(ROOT / f"ds_configs/{name}.json"), int(2 * paper)).fits


def test_gradients_are_priced_in_the_dtype_that_deepspeed_reduces_them_in(llama):
    def waiting(config):
        return sum(llama.step(config, 256).seconds.values()) - llama.step(config, 256).seconds["optimizer"]

    # Two gathers of 2 bytes a weight, and one reduction of 4 or 2.
    assert waiting(BASE) / waiting({**BASE, "seq_parallel_communication_data_type": "bf16"}) == pytest.approx(8 / 6)
    assert waiting(changed(BASE, {"sequence_parallel.size": 1})) > waiting(BASE) * 6 / 8 * 0.99


@pytest.mark.parametrize(("length", "size"), [(4096, 1), pytest.param(1 << 20, 8, marks=pytest.mark.extended)])
def test_the_recommended_config_fits_and_no_simple_one_is_faster(llama, length, size):
    answer = recommend(llama, length, 8)
    config, fewest = answer["config"], answer["fewest_gpus"]
    assert answer["fits"] and config["sequence_parallel"]["size"] == size
    speed = llama.step(config, length).tokens / answer["step_seconds"]
    for other in (1, 2, 4, 8):
        step = llama.step(changed(BASE, {"sequence_parallel.size": other}), length)
        assert not step.fits or step.tokens / sum(step.seconds.values()) <= 1.02 * speed
    assert fewest["gpus"] == 1 and llama.with_gpus(1).step(fewest["config"], length).fits


@pytest.mark.extended
def test_less_host_memory_needs_more_gpus():
    estimator = Estimator(LLAMA_8B, dataclasses.replace(NODE, host_memory=64 * GIB))
    answer = recommend(estimator, 1 << 20, 2)
    assert answer["config"] is None and answer["fewest_gpus"]["gpus"] == 4


def command(*flags, model=MODEL, gpus=8, config=ROOT / "ds_configs/eight_gpus.json"):
    return main(["plan", f"--model={model}", f"--config={config}", f"--gpus={gpus}", *flags])


def test_the_printed_config_can_be_saved_and_planned_again(capsys, tmp_path):
    assert main(["plan", f"--model={MODEL}", "--gpu=H100", "--gpus=8", "--length=1M"]) == 0
    config, report = capsys.readouterr()
    assert "1,048,576 tokens fit" in report and "Fewest GPUs that would do: 1" in report
    assert "has only 2,048 positions" in report and "A step then takes about" in report
    assert json.loads(config)["sequence_parallel"] == {"size": 8}  # the README's, without any offload
    (tmp_path / "config.json").write_text(config)
    longer = '--config-overrides={"max_position_embeddings": 1048576}'
    assert command("--gpu=H100", "--length=1M", longer, config=tmp_path / "config.json") == 0
    report = capsys.readouterr().out
    assert "1,048,576 tokens fit" in report and "positions" not in report


def test_no_config_is_printed_where_none_fits(capsys):
    assert main(["plan", f"--model={MODEL}", "--gpu=H100", "--gpus=1", "--length=8M", "--host-memory=1TB"]) == 1
    config, report = capsys.readouterr()
    assert not config and "No config fits 8,388,608 tokens on 1 GPU" in report and "would do: 8" in report


@pytest.mark.parametrize("layers", [8, pytest.param(32, marks=pytest.mark.extended)])
def test_command_with_a_card(capsys, layers):
    assert (
        command("--gpu=H100", "--length=131072", "--json", f'--config-overrides={{"num_hidden_layers": {layers}}}') == 0
    )
    answer = json.loads(capsys.readouterr().out)
    assert (answer["fits"], answer["attention_backend"]) == (True, "cudnn")
    assert 5 < answer["step_seconds"] * 32 / layers < 8
    assert answer["max_length"] > answer["length"] == 131072 and answer["limited_by"] == "device"


@pytest.mark.extended
def test_command_with_too_small_a_card(capsys):
    assert command("--gpu=a100", "--gpu-memory=8GB", "--length=8192", "--lora-rank=8") == 0
    text = capsys.readouterr().out
    assert "8,192 tokens do not fit" in text and "attention on torch_flash" in text and "Nothing fits in device" in text


@pytest.mark.extended
def test_command_with_memory_alone(capsys):
    assert command("--gpu-memory=80GB", "--json") == 0
    answer = json.loads(capsys.readouterr().out)
    assert answer["max_length"] > 10_000_000 and answer["step_seconds"] is answer["attention_backend"] is None
    assert answer["memory"].keys() == {"device", "host", "disk"}


def test_mistakes(capsys, tmp_path):
    assert command("--gpu=H100", gpus=4) == 2
    assert "must divide --gpus 4" in capsys.readouterr().err
    assert command("--gpu=H100", "--lora-rank=2", "--lora-targets", "q_prj") == 2
    assert "q_prj names no module" in capsys.readouterr().err
    tiny("bloom", None).save_pretrained(tmp_path)
    assert command("--gpu=H100", model=tmp_path) == 2
    assert "mixes tokens in its own code" in capsys.readouterr().err
    for flags, message in [
        (["--gpu=H100", "--disk=lots"], "not a size"),
        ([], "give --gpu"),
        (["--gpu=H100", "--length=1G"], "not a number of tokens"),
        (["--gpu=T4"], "none of A100, H100, H200, B200"),
        (["--gpu=H100", "--lora-alpha=2"], "need --lora-rank"),
    ]:
        with pytest.raises(SystemExit):
            command(*flags)
        assert message in capsys.readouterr().err


@pytest.mark.extended
def test_images_are_counted():
    model, cluster = AutoConfig.for_model("qwen3_vl"), Cluster(8, 80 * 2**30)
    config = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3}, "sequence_parallel": {"size": 8}}
    text, pages = (
        Estimator(model, cluster, None, patches).step(config, 8192).memory["device"] for patches in (None, 4096)
    )
    assert "images" not in text and pages["images"] >= 1024 * 4 * model.text_config.hidden_size * 2
