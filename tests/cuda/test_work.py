"""What a step asks of the card: its GEMMs, launches, waits and compiles."""

import os
import random

import pytest
import torch
from transformers import AutoConfig

import deepspeed_alst
from benchmarks.real_models import real_config
from deepspeed_alst.planner.cards import CARDS
from deepspeed_alst.planner.estimate import Cluster, Estimator
from deepspeed_alst.planner.ledger import Ledger
from mock_h100.card import card
from mock_h100.values import SMALL, Values
from tests.cuda.jobs import GIB, README_CONFIG, K, on_card, row, run_as_first_rank, start_engine, with_sections

LAYER_WEIGHTS, HEAD_WEIGHTS, DOWN_PROJ = 218_103_808, 128_256 * 4096, 14_336 * 4096
CHECKPOINTS = {"activation_checkpointing": True, "keep_attention_output": True}


def _counts(model_config, config, batch):
    """Returns the counts of a second forward and backward pass, without an engine."""
    model = on_card(model_config)
    with Values(SMALL):
        deepspeed_alst.prepare(model, config)
        model(**row(64)).loss.backward()
        model.zero_grad()
        ledger, syncs = Ledger("cuda"), []
        for layer in model.model.layers:
            layer.register_forward_pre_hook(lambda *_: syncs.append(ledger.total().host_syncs))
        model(**row(64))  # The hooks have made it a changed model, which is checked again.
        syncs.clear()
        with ledger:
            loss = model(**batch).loss
            before_backward = ledger.total().host_syncs
            loss.backward()
    return ledger.total(), syncs[-1] - syncs[0] + ledger.total().host_syncs - before_backward


@pytest.mark.parametrize(
    ("tokens", "section"),
    [(32 * K, {}), (128 * K, CHECKPOINTS), (1024 * K, CHECKPOINTS), (512 * K, {**CHECKPOINTS, "ring_size": 2})],
    ids=["graphs", "one tile", "eight tiles", "ring"],
)
def test_the_planner_counts_what_runs(tokens, section):
    model, config = real_config("Llama-8B", num_hidden_layers=4), with_sections(sequence_parallel=section)
    real, syncs_in_layers = run_as_first_rank(_counts, model, config, row(tokens))
    predicted = Estimator(model, Cluster(8, 80 * GIB, card=CARDS["H100"])).step(config, tokens).counts
    assert not syncs_in_layers
    assert predicted.flops["products"] == pytest.approx(real.flops["products"], rel=0.001)
    assert predicted.bytes_moved == pytest.approx(real.bytes_moved, rel=0.25)
    assert predicted.launches == pytest.approx(real.launches, rel=0.4)
    if section:  # Forward, a rerun without the last projection, and backward. The head runs once.
        products = tokens / 8 * (4 * (8 * LAYER_WEIGHTS - 2 * DOWN_PROJ) + 6 * HEAD_WEIGHTS)
        assert real.flops["products"] == pytest.approx(products, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "sizes", "section"),
    [
        ("llama", {}, {"activation_checkpointing": False}),
        ("llama", {}, {"keep_attention_output": False, "activation_offload": {"device": "cpu"}}),
        ("mistral", {"sliding_window": 512}, CHECKPOINTS),
        ("gpt_oss", {"num_local_experts": 8}, CHECKPOINTS),
        ("deepseek_v3", {"n_routed_experts": 16, "first_k_dense_replace": 1}, CHECKPOINTS),
    ],
    ids=str,
)
def test_the_host_never_waits_inside_a_layer(family, sizes, section):
    model = AutoConfig.for_model(family, num_hidden_layers=2, **sizes)
    batch = row(128 * K, [100 * K, 300, 28 * K - 300])
    assert run_as_first_rank(_counts, model, with_sections(sequence_parallel=section), batch)[1] == 0


def _plans_of_cudnn():
    generator, counts = random.Random(0), []
    with Values(SMALL):
        engine = start_engine(on_card(real_config("Llama-8B", num_hidden_layers=1)), README_CONFIG)
        for _ in range(24):
            engine.backward(engine(**row(generator.randint(20 * K, 191 * K))).loss)
            engine.step()
            counts.append(card().cudnn_plans)
    return counts


def test_lengths_that_vary_soon_need_no_new_graph_of_cudnn():
    counts = run_as_first_rank(_plans_of_cudnn)
    assert counts[-1] <= 60 and counts[-1] - counts[11] <= counts[11] / 4


def _has_expandable_segments(chosen):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = chosen
    with Values(SMALL):
        deepspeed_alst.prepare(on_card(real_config("Llama-8B", num_hidden_layers=1)), README_CONFIG)
        torch.empty(GIB, device="cuda")
    return any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


@pytest.mark.parametrize(("chosen", "expected"), [("", True), ("max_split_size_mb:64", False)])
def test_expandable_segments_unless_the_user_chose(chosen, expected):
    assert run_as_first_rank(_has_expandable_segments, chosen) == expected
