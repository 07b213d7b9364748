"""These tests count what a step asks of the card: its GEMMs, launches, waits and compiles."""

import functools
import os
import random

import pytest
import torch
from transformers import AutoConfig

import deepspeed_alst
from benchmarks.peer import patch_peer, peer_loss
from benchmarks.real_models import real_config
from deepspeed_alst.planner.command.estimate import Cluster, Estimator
from deepspeed_alst.planner.costs.cards import CARDS
from deepspeed_alst.planner.measuring.ledger import Ledger
from mock_h100.card import card
from mock_h100.values import SMALL, Values
from tests.cuda.jobs import GIB, README_CONFIG, K, on_card, row, run_as_first_rank, start_engine, with_sections
from tests.trees import answers_to_one_prompt

# These are numbers of weights in Llama-8B.
LAYER_WEIGHTS = 218_103_808
HEAD_WEIGHTS = 128_256 * 4096
DOWN_PROJ = 14_336 * 4096
CHECKPOINTS = {"activation_checkpointing": True, "keep_attention_output": True}


def _counts(model_config, config, batch):
    """Runs a second forward and backward pass without an engine.

    Returns its counts, and how often the host waited from the first layer to the end of the last, or in backward.
    """
    model = on_card(model_config)
    ledger = Ledger("cuda")
    syncs = {}  # the number of waits so far, at each point of the pass

    def note(point):
        return lambda *_: syncs.update({point: ledger.total().host_syncs})

    with Values(SMALL):
        deepspeed_alst.prepare(model, config)
        model(**row(64)).loss.backward()
        model.zero_grad()
        model.model.layers[0].register_forward_pre_hook(note("first layer"))
        model.model.layers[-1].register_forward_hook(note("after the layers"))
        model(**row(64))  # The hooks have made it a changed model, which is checked again.
        syncs.clear()
        with ledger:
            loss = model(**batch).loss
            before_backward = ledger.total().host_syncs
            loss.backward()
    in_forward = syncs["after the layers"] - syncs["first layer"]
    return ledger.total(), in_forward + ledger.total().host_syncs - before_backward


@pytest.mark.parametrize(
    ("tokens", "section"),
    [(32 * K, {}), (128 * K, CHECKPOINTS), (1024 * K, CHECKPOINTS), (512 * K, {**CHECKPOINTS, "ring_size": 2})],
    ids=["graphs", "one tile", "eight tiles", "ring"],
)
def test_the_planner_counts_what_runs(tokens, section):
    model = real_config("Llama-8B", num_hidden_layers=4)
    config = with_sections(sequence_parallel=section)
    real, syncs_in_layers = run_as_first_rank(_counts, model, config, row(tokens))
    predicted = Estimator(model, Cluster(8, 80 * GIB, card=CARDS["H100"])).step(config, tokens).counts
    assert not syncs_in_layers
    assert predicted.flops["products"] == pytest.approx(real.flops["products"], rel=0.001)
    assert predicted.bytes_moved == pytest.approx(real.bytes_moved, rel=0.25)
    assert predicted.launches == pytest.approx(real.launches, rel=0.4)
    if section:  # A layer is recomputed without its last projection, and the head is not recomputed.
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
    _, syncs_in_layers = run_as_first_rank(_counts, model, with_sections(sequence_parallel=section), batch)
    assert syncs_in_layers == 0


def _launches_of_a_pass(contender, layers):
    """Returns the kernels that the mock counts in a second forward and backward pass on 128K tokens."""
    model = on_card(real_config("Llama-8B", num_hidden_layers=layers))

    def our_loss(batch):
        return model(**batch).loss

    def batch_of(tokens):
        return {name: value.cuda() for name, value in row(tokens, documents=[tokens]).items()}

    with Values(SMALL):
        if contender == "peer":
            patch_peer(model, 8, tiles={"mlp": None, "loss": 16384})  # With these tiles it launches the fewest.
            loss_of = functools.partial(peer_loss, model)
        else:
            deepspeed_alst.prepare(model, with_sections(sequence_parallel=CHECKPOINTS))
            loss_of = our_loss
        loss_of(batch_of(1024)).backward()  # A first pass checks the model and tries the kernels.
        model.zero_grad()
        batch = batch_of(128 * K)
        before = card().launches
        loss_of(batch).backward()
    return card().launches - before


def launches_of_a_layer(contender):
    return run_as_first_rank(_launches_of_a_pass, contender, 2) - run_as_first_rank(_launches_of_a_pass, contender, 1)


def test_a_layer_of_one_tile_launches_fewer_kernels_than_the_peer_s():
    """A shard of 16,384 tokens is one tile. Both sides checkpoint each layer."""
    assert 0 < launches_of_a_layer("ours") < launches_of_a_layer("peer")


def _launches_with_answers(answers):
    """Returns the kernels that a layer launches in a pass on a prompt of 128K tokens, with 16K tokens of answers."""
    launches = []
    for layers in (1, 2):
        model = on_card(real_config("Llama-8B", num_hidden_layers=layers))
        with Values(SMALL):
            deepspeed_alst.prepare(model, with_sections(sequence_parallel=CHECKPOINTS))
            model(**answers_to_one_prompt(64, 2, 8)).loss.backward()
            before = card().launches
            model(**answers_to_one_prompt(128 * K, answers, 16 * K // answers)).loss.backward()
        launches.append(card().launches - before)
    return launches[1] - launches[0]


def test_further_answers_take_no_kernels_of_their_own():
    few, many = (run_as_first_rank(_launches_with_answers, answers) for answers in (8, 64))
    assert few > 0
    assert many - few < (64 - 8) / 10


def _plans_of_cudnn():
    generator = random.Random(0)
    counts = []
    with Values(SMALL):
        engine = start_engine(on_card(real_config("Llama-8B", num_hidden_layers=1)), README_CONFIG)
        for _ in range(24):
            engine.backward(engine(**row(generator.randint(20 * K, 191 * K))).loss)
            engine.step()
            counts.append(card().cudnn_plans)
    return counts


def test_lengths_that_vary_soon_need_no_new_graph_of_cudnn():
    counts = run_as_first_rank(_plans_of_cudnn)
    after_half, after_all = counts[11], counts[-1]
    assert 0 < after_all <= 60
    assert after_all - after_half <= after_half / 4


def _has_expandable_segments(chosen):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = chosen
    with Values(SMALL):
        deepspeed_alst.prepare(on_card(real_config("Llama-8B", num_hidden_layers=1)), README_CONFIG)
        torch.empty(GIB, device="cuda")
    return any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


@pytest.mark.parametrize(("chosen", "expected"), [("", True), ("max_split_size_mb:64", False)])
def test_expandable_segments_unless_the_user_chose(chosen, expected):
    assert run_as_first_rank(_has_expandable_segments, chosen) == expected
