"""Compares the planner's formulas with what real passes allocate and compute."""

import dataclasses
from unittest import mock

import pytest
import torch

import deepspeed_alst
from deepspeed_alst.activations.plan import NOT_STORED, LayerPlan, Place, Plan, Tiling
from deepspeed_alst.config import read_settings
from deepspeed_alst.kernels.cpu import CpuKernel
from deepspeed_alst.planner.costs.cards import card_like
from deepspeed_alst.planner.costs.layer_costs import LayerCosts
from deepspeed_alst.planner.costs.pass_costs import PassCosts, Workload
from deepspeed_alst.planner.costs.utilization import ModelFlops
from deepspeed_alst.planner.costs.zero_states import GradientMemory
from deepspeed_alst.planner.job.budget import Budget
from deepspeed_alst.planner.measuring.ledger import Ledger
from deepspeed_alst.planner.measuring.measure import measure
from deepspeed_alst.planner.measuring.profile import HeadWork
from deepspeed_alst.planner.search.plan_search import SIZE_SHARE
from tests import cases
from tests.harness import batch, build, tiny, with_lora
from tests.models.test_hybrids import MODELS
from tests.models.test_sparse import MODELS as SPARSE
from tests.trees import answers_to_one_prompt

LAYERS, TOKENS = 4, 1024
SIZES = {"hidden_size": 64, "intermediate_size": 224, "vocab_size": 1000, "max_position_embeddings": TOKENS}
HOST = Place.HOST
KEEPS = {
    "graphs": [LayerPlan(everything=True)] * LAYERS,
    "checkpoints": [LayerPlan()] * LAYERS,
    "no attention": [LayerPlan(attention_from=NOT_STORED)] * LAYERS,
    "rebuilt": [
        LayerPlan(attention_from=NOT_STORED),
        LayerPlan(input_from=3, attention_from=3),
        LayerPlan(input_from=3, attention_from=NOT_STORED),
        LayerPlan(input_from=3),
    ],
    "offloaded": [LayerPlan(input_place=HOST, attention_place=HOST)] * LAYERS,
}


def model_of(name):
    if name == "mamba2":  # with chunks as long as a published model's, as the reference scan is quadratic in them
        return build(tiny("mamba2", n_groups=2, chunk_size=64))
    if name == "zamba2":
        return build(tiny("zamba2", None, chunk_size=64))
    if name in SPARSE:
        return build(SPARSE[name]())
    if name in MODELS:
        return build(MODELS[name]())
    if name == "lora":
        return with_lora(model_of("llama"))
    if name == "routed":
        return build(tiny("mixtral", LAYERS, **SIZES, output_router_logits=True))
    return build(tiny(name, LAYERS, **SIZES))


def _predicted_over_real(name, keeps, tile, section, work):
    """Returns the ratios of the peaks, and of the FLOPs in GEMMs outside attention."""
    model, rows = model_of(name).train(), batch(1, TOKENS)
    inner = model.get_base_model() if name == "lora" else model
    config = {"sequence_parallel": {"size": 2, **section}}
    settings, profile = read_settings(config), measure(inner, inner.forward, None, "auto", False)
    count = len(profile.layers)
    plan = Plan(tuple(KEEPS[keeps][:count]), Tiling(tile, tile, None))
    costs = PassCosts(profile, settings, Workload(TOKENS, work), card_like(None), 2)

    def step(rows):
        loss = model(**rows).loss if work is HeadWork.LOSS else deepspeed_alst.token_logprobs(model, **rows).sum()
        loss.backward()

    def booked_apart(*args, backward=CpuKernel.backward):
        with mock.patch.object(ledger, "section", "attention"):
            return backward(*args)

    deepspeed_alst.prepare(model, config)
    for weight in model.parameters():
        if weight.requires_grad:  # as ZeRO does, once it has reduced the gradient
            weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    with mock.patch.object(Budget, "plan", lambda *_: plan):
        step(batch(1, 8))  # checks and traces the model
        with Ledger("cpu") as ledger, mock.patch.object(CpuKernel, "backward", booked_apart):
            step(rows)
    peak = costs.memory(plan, GradientMemory(0, (0,) * count, 0)).peak
    return peak / ledger.peak, costs.counts(plan).flops["fp32 products"] / ledger.sections[None].flops["fp32 products"]


def case(name, keeps, tile, work=HeadWork.LOSS, extended=True, **section):
    marks = [pytest.mark.extended] if extended else []
    return pytest.param(name, keeps, tile, section, work, marks=marks, id=f"{name}, {keeps}, {tile}, {section}")


@pytest.mark.parametrize(
    ("name", "keeps", "tile", "section", "work"),
    [
        case("llama", "graphs", 256, extended=False),
        case("llama", "rebuilt", 128, extended=False),
        case("llama", "offloaded", 4096, extended=False),
        case("llama", "no attention", 256, HeadWork.LOGPROBS, extended=False, ring_size=2),
        case("lora", "checkpoints", 128, extended=False, activation_checkpointing=False),
        case("delta", "checkpoints", 128, extended=False),
        case("llama", "checkpoints", 128, size=1),
        case("llama", "checkpoints", 4096, activation_checkpointing=False, tiled_mlp=False),
        *(
            case(name, keeps, tile)
            for name in ("llama", "lora", "mistral", "routed", "gpt2", "delta", "mamba2", "mamba1", "convolution")
            for keeps, tile in (("graphs", 512), ("checkpoints", 64), ("no attention", 4096), ("offloaded", 128))
        ),
    ],
)
def test_formulas_match_a_real_pass(ranks, name, keeps, tile, section, work):
    ratios = ranks(2).run(_predicted_over_real, name, keeps, tile, section, work)
    peak = min(peak for peak, _ in ratios)  # The formulas are for the busiest rank.
    flops = min(flops for _, flops in ratios)
    assert SIZE_SHARE <= peak <= 1.15
    if section.get("activation_checkpointing", True):
        assert flops == pytest.approx(1, abs=0.15 if name in MODELS else 0.03)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["diffllama", "longcat_flash", "zamba2"])
@pytest.mark.parametrize(("keeps", "tile"), [("graphs", 512), ("checkpoints", 64), ("no attention", 4096)])
def test_formulas_bound_a_layer_with_several_exchange_points(ranks, name, keeps, tile, request):
    if (name, keeps) == ("zamba2", "graphs"):
        request.applymarker(pytest.mark.xfail(strict=True, reason="docs/memory.md lists this limit."))
    ratios = ranks(2).run(_predicted_over_real, name, keeps, tile, {}, HeadWork.LOSS)
    assert SIZE_SHARE <= min(peak for peak, _ in ratios) <= 1.5


@pytest.mark.parametrize(
    ("name", "keeps", "tile"),
    cases.matrix(
        ["GLM-5", "DeepSeek V4", "Qwen4"], ["graphs", "checkpoints"], [128], always=[("GLM-5", "checkpoints", 128)]
    ),
)
def test_formulas_bound_sparse_attention(ranks, name, keeps, tile):
    ratios = ranks(2).run(_predicted_over_real, name, keeps, tile, {}, HeadWork.LOSS)
    assert SIZE_SHARE <= min(peak for peak, _ in ratios) <= 1.5


def _predicted_over_real_for_a_tree(name):
    model, rows = model_of(name).train(), answers_to_one_prompt(768, 16, 16)
    section = {"size": 2, "activation_checkpointing": True, "tiled_mlp": 128, "tiled_loss": 128}
    deepspeed_alst.prepare(model, {"sequence_parallel": {**section, "activation_memory": "40MB"}})
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    model(**rows).loss.backward()
    with mock.patch.object(Budget, "_log") as log, Ledger("cpu") as ledger:
        model(**rows).loss.backward()
    _, use = log.call_args.args
    return use.peak / ledger.peak


@pytest.mark.parametrize("name", ["llama", cases.extended("routed"), cases.extended("delta")])
def test_the_budget_counts_distinct_tokens(ranks, name):
    """The batch has 12,544 tokens, of which 1,024 are distinct. A balance loss counts with its peak, as if held."""
    assert SIZE_SHARE <= min(ranks(2).run(_predicted_over_real_for_a_tree, name)) <= 2


@pytest.mark.parametrize("tile", [64, TOKENS])
def test_a_second_exchange_point_adds_its_output_and_three_runs_of_the_tiles(tile):
    model = build(tiny(layers=1))
    (layer,) = measure(model, model.forward, None, "auto", False).layers
    attending_twice = dataclasses.replace(layer, exchange_points=[*layer.attention, *layer.attention])
    settings, tiling = read_settings({"sequence_parallel": {"size": 2}}), Tiling(tile, tile, None)
    once, twice = (LayerCosts(profile, settings, TOKENS, 1, 4, on_cpu=True) for profile in (layer, attending_twice))

    output = once.attention_output(tiling)
    assert twice.attention_output(tiling) == 2 * output
    for has_attention in (False, True):  # The second output has a gradient too.
        assert twice.peak(tiling, False, has_attention) >= once.peak(tiling, False, has_attention) + 2 * output

    matrices = [module.weight for module in model.model.layers[0].modules() if isinstance(module, torch.nn.Linear)]
    one_run = 2 * sum(weight.numel() for weight in matrices) * TOKENS // 2
    flops_once, flops_twice = (costs.work(tiling).checkpointed.flops for costs in (once, twice))
    assert flops_twice["fp32 products"] >= flops_once["fp32 products"] + 3 * one_run
    assert flops_twice["fp32 cpu forward"] == 2 * flops_once["fp32 cpu forward"] > 0


@pytest.mark.parametrize(("family", "pairs"), [("llama", 55 + 465), ("mistral", 34 + 114)])
def test_model_flops_are_six_for_each_weight_and_token_and_those_of_attention(family, pairs):
    model = build(tiny(family, **({"sliding_window": 4} if family == "mistral" else {})))
    config = model.config
    matrices = [module.weight for module in model.modules() if isinstance(module, torch.nn.Linear)]
    attention = 12 * pairs * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    expected = 6 * 40 * sum(weight.numel() for weight in matrices) + attention
    assert ModelFlops.of(measure(model, model.forward, None, "auto", False))([10, 30]) == pytest.approx(expected)
