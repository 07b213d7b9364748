"""Models with an indexer or a compressor, against plain transformers on every document alone."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deepspeed_alst
from deepspeed_alst.models.loading.lora import Lora
from deepspeed_alst.models.sparse import selection
from deepspeed_alst.models.sparse.selection import SparseSequence
from deepspeed_alst.models.structure.parts import indexers_of
from deepspeed_alst.planner.measuring.ledger import Ledger
from deepspeed_alst.sparse.paths import NONE
from tests.cases import cases, extended
from tests.harness import (
    assert_close,
    batch,
    build,
    ds_config,
    fails_everywhere,
    matches_oracle,
    pair,
    tiny,
    with_lora,
)
from tests.models.helpers import planned_config
from tests.trees import tree_batch

LINEAR_THEN_INDEXED = ["linear_attention", "indexed_attention"]
MODELS = {
    "DeepSeek V3.2": lambda **sizes: tiny("deepseek_v32", 1, **sizes),
    "DeepSeek V4": lambda: tiny(
        "deepseek_v4", layer_types=["compressed_sparse_attention", "heavily_compressed_attention"], hc_sinkhorn_iters=2
    ),
    "Qwen4": lambda **sizes: tiny("qwen4_text", 1, layer_types=["indexed_attention"], **sizes),
    "Qwen4 with n-grams": lambda: tiny("qwen4_moe_text", layer_types=LINEAR_THEN_INDEXED),
    "GLM-5": lambda: tiny("glm_moe_dsa"),  # Its second layer reads the first one's selection.
    "MiniMax M3": lambda: tiny("minimax_m3_vl_text"),
    "Kolibri": lambda: tiny("kolibri1_1", None),
}
TILES = {"tiled_mlp": 19, "tiled_loss": 23}
JOBS = {
    "the default plan": (2, planned_config(2, 2)),
    "ZeRO-3 replicas": (4, ds_config(2, 3, **TILES)),
    "a ring that keeps no keys": (4, ds_config(4, 1, ring_size=2, keep_attention_output=False, **TILES)),
    "no checkpoints": (2, ds_config(2, 3, activation_checkpointing=False, **TILES)),
    "one rank": (1, ds_config(1, 0, **TILES)),
}
USUAL = [
    ("DeepSeek V3.2", "no checkpoints"),
    ("DeepSeek V4", "a ring that keeps no keys"),
    ("Qwen4", "the default plan"),
    ("Qwen4 with n-grams", "one rank"),
    ("GLM-5", "ZeRO-3 replicas"),
    ("MiniMax M3", "one rank"),
    ("Kolibri", "one rank"),
]


@pytest.mark.parametrize(("name", "job"), cases(USUAL, [(name, job) for name in MODELS for job in JOBS]))
def test_updates(ranks, name, job):
    world, config = JOBS[job]
    batches = [tree_batch(0), tree_batch(1, "left", count=3)]
    ranks(world).run(matches_oracle, batches, config, MODELS[name]())


@pytest.mark.parametrize("name", ["DeepSeek V3.2", *map(extended, ["DeepSeek V4", "Qwen4 with n-grams", "GLM-5"])])
def test_the_command_s_adapters(ranks, name):
    ranks(2).run(matches_oracle, [tree_batch(2)], ds_config(2, 3, **TILES), MODELS[name](), _with_trained_adapters)


def _with_trained_adapters(model):
    torch.manual_seed(0)
    model = Lora(2).applied_to(model)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            assert "indexer" not in name
            torch.nn.init.normal_(weight, std=0.1)
    return model


def _with_dropout_on_the_latent():
    """A rate too small to drop anything has the keys gathered in their expanded form, with the same result."""
    plain = with_lora(build(MODELS["DeepSeek V3.2"]()), dropout=1e-12, target_modules=["kv_b_proj", "q_a_proj"])
    model = copy.deepcopy(plain)
    with pytest.warns(UserWarning, match="lora_dropout"):
        matches_oracle([batch(documents=[9, 14])], ds_config(), adapt=lambda _: model)


def test_dropout_on_the_latent_s_expansion(ranks):
    ranks(2).run(_with_dropout_on_the_latent)


def _train_only_compressors(model):
    for name, weight in model.named_parameters():
        weight.requires_grad_("compressor" in name and "indexer" not in name)
    return model


def test_a_compressor_is_trained_when_nothing_before_it_is(ranks):
    ranks(2).run(
        matches_oracle, [batch(length=23)], ds_config(tiled_mlp=7), MODELS["DeepSeek V4"](), _train_only_compressors
    )


@pytest.mark.parametrize("checkpoints", [True, extended(False)])
def test_a_zero3_leaf_with_an_indexer_that_is_not_frozen(ranks, checkpoints):
    zero = {"leaf_module": {"classes": ["DeepseekV32Attention"]}}
    config = ds_config(2, 3, zero=zero, activation_checkpointing=checkpoints)
    ranks(2).run(matches_oracle, [batch(), batch(seed=1)], config, MODELS["DeepSeek V3.2"]())


def _after_a_partial_backward():
    plain, prepared = pair(2, MODELS["Qwen4"](), activation_checkpointing=False)
    loss = prepared(**batch()).loss
    torch.autograd.grad(loss, [prepared.model.layers[0].self_attn.q_proj.weight], retain_graph=True)
    loss.backward()
    plain(**batch(), use_cache=False).loss.backward()
    got, expected = (model.model.layers[0].self_attn.v_proj.weight.grad for model in (prepared, plain))
    dist.all_reduce(got)
    assert_close({"values": got}, {"values": expected})


def test_a_partial_backward_leaves_nothing_behind(ranks):
    ranks(2).run(_after_a_partial_backward)


def _next_random_number():
    model = with_lora(build(MODELS["Qwen4"]()), dropout=0.1)
    deepspeed_alst.prepare(model, ds_config())
    model(**batch(documents=[30, 3, 8])).loss.backward()
    return torch.rand(()).item()


def test_dropout_in_an_indexer_leaves_the_ranks_generators_alike(ranks):
    assert len(set(ranks(2).run(_next_random_number))) == 1


def _selections(config, ids):
    """Returns the keys that the first layer picks for this rank's tokens, here and in plain transformers."""
    plain, prepared = pair(2, config, tiled_mlp=7)
    theirs, ours = [], []
    indexers_of(plain)[0].register_forward_hook(lambda module, args, indices: theirs.append(indices[0]))
    plain(input_ids=ids, use_cache=False)
    select = SparseSequence.select

    def spy(sequence, *args):
        ends, size = result = select(sequence, *args)
        ours.append(sequence.paths.blocks(ends[0, :, 0], size).flatten(1))
        return result

    with mock.patch.object(SparseSequence, "select", spy), mock.patch.object(selection, "SCORES_AT_ONCE_ON_CPU", 1):
        prepared(input_ids=ids, labels=ids).loss.backward()
    assert len(ours) == 1  # Backward has not picked again.
    assert all(weight.grad is None for weight in indexers_of(prepared)[0].parameters())
    return [[set(row) - {NONE} for row in rows.tolist()] for rows in (ours[0], theirs[0].chunk(2)[dist.get_rank()])]


@pytest.mark.parametrize("name", ["DeepSeek V3.2", "Qwen4"])
def test_the_model_s_own_keys_are_picked_once(ranks, name):
    ids = torch.randperm(126, generator=torch.Generator().manual_seed(0))[None] + 3
    for ours, theirs in ranks(2).run(_selections, MODELS[name](), ids):
        assert ours == theirs


def _work_and_peak(config, size, documents, scores_at_once=1 << 18):
    model = build(config)
    section = {"size": size, "tiled_mlp": 64, "tiled_loss": 64, "share_prefixes": False}
    deepspeed_alst.prepare(model, {**ds_config(size), "sequence_parallel": section})
    model(**batch(length=8)).loss.backward()
    with mock.patch.object(selection, "SCORES_AT_ONCE_ON_CPU", scores_at_once), Ledger("cpu") as ledger:
        model(**batch(documents=documents)).loss.backward()
    return sum(ledger.total().flops.values()), ledger.peak


@pytest.mark.parametrize("documents", [[2048], extended([100, 1700, 48, 200])], ids=str)
def test_the_busiest_of_two_ranks_does_little_more_than_half_the_work(ranks, documents):
    config = MODELS["DeepSeek V3.2"](max_position_embeddings=2048)
    ((alone, _),) = ranks(1).run(_work_and_peak, config, 1, documents)
    indexer = 2 * config.index_n_heads * config.index_head_dim * sum(length**2 / 2 for length in documents)
    assert indexer > alone / 2
    assert max(work for work, _ in ranks(2).run(_work_and_peak, config, 2, documents)) < 0.55 * alone


@pytest.mark.parametrize("name", [name if name == "Qwen4" else extended(name) for name in MODELS])
def test_memory_is_linear_in_the_length(ranks, name):
    """The indexer takes its fewest queries at once, as a fixed number of scores would hide the first slope."""
    peaks = [ranks(1).run(_work_and_peak, MODELS[name](), 1, [length], 1)[0][1] for length in (400, 800, 1600)]
    assert peaks[2] - peaks[1] <= 2.2 * max(peaks[1] - peaks[0], peaks[0] / 4)


def _under_each_budget(config):
    """Plans that rebuild inputs, and a second pass that makes the first give up its graphs."""
    plain, rows = build(config), [batch(length=300), batch(length=301, seed=1)]

    def gradients_of(model, summed=False):
        for indexer in indexers_of(model):
            indexer.requires_grad_(False)
        model.zero_grad()
        sum(model(**each, use_cache=False).loss for each in rows).backward()
        grads = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        if summed:
            for grad in grads.values():
                dist.all_reduce(grad)
        return grads

    expected, budget, plans = gradients_of(plain), 64e6, 0
    while True:
        model = copy.deepcopy(plain)
        deepspeed_alst.prepare(model, planned_config(activation_memory=math.floor(budget)))
        try:
            got = gradients_of(model, summed=True)
        except ValueError:
            return plans
        assert_close({name: got[name] for name in expected}, expected)
        budget, plans = budget / 1.5, plans + 1


@pytest.mark.extended
@pytest.mark.parametrize("name", ["GLM-5", "DeepSeek V4"])
def test_every_budget_gives_the_same_gradients(ranks, name):
    assert ranks(2).run(_under_each_budget, MODELS[name]())[0] >= 2


def _step_after(change, **sizes):
    _, model = pair(2, MODELS["DeepSeek V3.2"](**sizes))
    change(model.model.layers[0].self_attn)
    model(**batch())


def _hook_the_indexer(attention):
    if dist.get_rank() == 1:
        attention.indexer.register_forward_hook(lambda module, args, indices: indices.flip(2))


def _bend_the_expansion(attention):
    attention.kv_b_proj.register_forward_hook(lambda module, args, output: output.clamp(-12, 12))


def _drop_attention_weights(attention):
    attention.attention_dropout = 0.1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_hook_the_indexer, "Indexer has a hook"),
        (_bend_the_expansion, "kv_b_proj of DeepseekV32Attention is not linear"),
        (_drop_attention_weights, "Set attention_dropout to 0"),
    ],
)
def test_what_would_not_be_exact_is_refused(ranks, change, message):
    fails_everywhere(ranks(2), message, _step_after, change)
