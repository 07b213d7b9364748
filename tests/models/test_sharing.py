"""Batches whose documents begin alike, against every document run alone."""

import contextlib
import copy
import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import deepspeed_alst
from deepspeed_alst.batch.balance import zigzag
from tests.cases import extended
from tests.harness import (
    assert_close,
    build,
    documents_of,
    ds_config,
    gradients,
    matches_oracle,
    oracle_loss,
    pair,
    same_gradients,
    tiny,
    with_lora,
)
from tests.models.test_hybrids import MODELS
from tests.trees import answers_to_one_prompt, tree_batch

TILES = {"tiled_mlp": 19, "tiled_loss": 23}
FAMILIES = {
    "llama": lambda: tiny(layers=1),
    "window": lambda: tiny("mistral", layers=1, sliding_window=21),
    "chunks": lambda: tiny("llama4_text", layers=1, attention_chunk_size=12, floor_scale=4),
    "sinks": lambda: tiny("gpt_oss"),
    "gathered mixer": lambda: tiny("recurrent_gemma", None),
    **MODELS,
}


@contextlib.contextmanager
def tokens_embedded(model):
    """Yields a list whose last entry is the number of tokens that the whole group embedded in its latest pass."""
    counts = []

    def count(module, args, output):
        counts.append(output.shape[1] * dist.get_world_size())

    with model.get_input_embeddings().register_forward_hook(count):
        yield counts


@contextlib.contextmanager
def logged():
    lines = []
    with mock.patch.object(logging.getLogger("deepspeed_alst"), "info", lambda text, *args: lines.append(text % args)):
        yield lines


@pytest.mark.parametrize(
    ("world", "stage", "section"),
    [
        (2, 2, {}),
        (4, 3, {"size": 2, **TILES}),
        (4, 1, {"ring_size": 2, "keep_attention_output": False, **TILES}),
        extended(2, 0, {"activation_checkpointing": False}),
        extended(1, 2, TILES),
    ],
    ids=str,
)
def test_updates(ranks, world, stage, section):
    batches = [tree_batch(0), tree_batch(1, "left"), tree_batch(2, "right"), tree_batch(3, count=1)]
    config = {**ds_config(stage=stage), "sequence_parallel": {"size": world, **section}}
    ranks(world).run(matches_oracle, batches, config, tiny(layers=1))


def _random_trees_are_exact(family, seeds, **section):
    plain, prepared = pair(dist.get_world_size(), FAMILIES[family](), **TILES, **section)
    for seed in seeds:
        rows = tree_batch(seed, ("packed", "left", "right")[seed % 3])
        with tokens_embedded(prepared) as counts:
            got = gradients(prepared, prepared(**rows).loss, summed=True)
        assert_close(got, gradients(plain, oracle_loss(plain, [rows])))
        assert counts[-1] < sum(len(ids) for ids, _ in documents_of(rows))


@pytest.mark.parametrize(("seed", "family"), list(enumerate(FAMILIES)))
def test_a_random_tree(ranks, seed, family):
    ranks(2).run(_random_trees_are_exact, family, [seed], ring_size=1 + seed % 2)


@pytest.mark.extended
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("world", "section"), [(1, {}), (2, {"activation_checkpointing": False}), (4, {"ring_size": 2})], ids=str
)
def test_more_random_trees(ranks, family, world, section):
    ranks(world).run(_random_trees_are_exact, family, range(10 * world, 10 * world + 2), **section)


def _with_free_blocks(family):
    """At these lengths no block is worth its cost, so the ring would otherwise keep one zigzag."""
    with mock.patch("deepspeed_alst.models.forward.prepared.BLOCK_COST_ON_CPU", 0):
        spy = mock.patch("deepspeed_alst.batch.balance.zigzag", side_effect=zigzag)
        with spy as calls:
            _random_trees_are_exact(family, [3], ring_size=2)
    return max(len(call.args[0]) for call in calls.call_args_list)


@pytest.mark.parametrize(("world", "family"), [(4, "delta"), (2, "window"), extended(2, "gathered mixer")])
def test_a_ring_with_several_stretches(ranks, world, family):
    assert min(ranks(world).run(_with_free_blocks, family)) > 2


def _each_row_gets_its_own_results():
    plain, prepared = pair(model=tiny(layers=1), **TILES)
    rows = tree_batch(2, "right")
    is_real = rows["attention_mask"].bool()
    inputs = {key: rows[key] for key in ("input_ids", "attention_mask")}
    factors = torch.rand(is_real.shape, generator=torch.Generator().manual_seed(0)) * is_real

    def logprobs(model):
        if model is prepared:
            return deepspeed_alst.token_logprobs(model, **rows)[:, 1:]
        logits = model(**inputs).logits[:, :-1].mT
        return -torch.nn.functional.cross_entropy(logits, rows["labels"][:, 1:], reduction="none")

    def margins(model):
        def margin(logits, labels):
            return logits.amax(-1) - logits.gather(-1, labels[..., None].clamp(min=0))[..., 0]

        if model is prepared:
            return deepspeed_alst.token_losses(model, margin, **rows)[:, 1:]
        return margin(model(**inputs).logits[:, :-1], rows["labels"][:, 1:]) * (rows["labels"][:, 1:] != -100)

    def logits(model):
        return model(**inputs).logits[:, 1:].sin().sum(-1) * is_real[:, 1:]

    def hidden_states(model):
        output = model(**inputs, output_hidden_states=True)
        return (output.hidden_states[-1].sin().sum(-1) + output.logits[..., 0])[:, 1:] * is_real[:, 1:]

    for result in (logprobs, margins, logits, hidden_states):
        torch.testing.assert_close(result(prepared), result(plain), atol=1e-4, rtol=1e-4)
        same_gradients(plain, prepared, lambda model, result=result: (result(model) * factors[:, 1:]).sum())


def test_each_row_gets_its_own_results_and_weight(ranks):
    ranks(2).run(_each_row_gets_its_own_results)


def _with_another_head(kind):
    plain = build(
        tiny(layers=1, num_labels=3, pad_token_id=0, classifier_dropout=0.0), kind=getattr(transformers, kind)
    )
    prepared = copy.deepcopy(plain)
    deepspeed_alst.prepare(prepared, ds_config(**TILES))
    rows = {key: value for key, value in tree_batch(2, "right").items() if key != "labels"}

    def weighted_sum(model):
        result = model(**rows)[0]
        if result.dim() == 3:
            result = result * rows["attention_mask"][..., None]
        return (result * torch.arange(result.numel()).view_as(result).sin()).sum()

    same_gradients(plain, prepared, weighted_sum)


@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForSequenceClassification", "AutoModelForTokenClassification"])
def test_other_heads(ranks, kind):
    ranks(2).run(_with_another_head, kind)


def _with_a_teacher(student_shares, teacher_shares):
    plain, student = pair(model=tiny(layers=1), ring_size=2, share_prefixes=student_shares, **TILES)
    plain_teacher, teacher = pair(model=tiny("qwen3", 1), ring_size=2, share_prefixes=teacher_shares, **TILES)
    rows = tree_batch(2, "right")
    inputs = {key: rows[key] for key in ("input_ids", "attention_mask")}

    def distance(logits, labels, teacher_logits):
        return (logits - teacher_logits).square().mean(-1)

    def loss(model):
        if model is student:
            return deepspeed_alst.token_losses(model, distance, teacher=teacher, **rows).sum()
        distances = distance(model(**inputs).logits, None, plain_teacher(**inputs).logits.detach())
        return distances[:, :-1][rows["labels"][:, 1:] != -100].sum()

    same_gradients(plain, student, loss)


@pytest.mark.parametrize(("student", "teacher"), [("auto", "auto"), ("auto", False), (False, "auto")])
def test_a_teacher_may_share_otherwise_than_its_student(ranks, student, teacher):
    ranks(2).run(_with_a_teacher, student, teacher)


def _with_a_balance_loss():
    plain, prepared = pair(model=tiny("mixtral", 1, output_router_logits=True, router_aux_loss_coef=1.0), **TILES)
    rows = answers_to_one_prompt(20, 3, 4)
    torch.testing.assert_close(prepared(**rows).router_logits, plain(**rows).router_logits)
    same_gradients(plain, prepared, lambda model: model(**rows).loss)


def test_router_statistics_count_every_copy(ranks):
    ranks(2).run(_with_a_balance_loss)


def _clipping(model, bound):
    model.model.layers[0].mlp.register_full_backward_hook(lambda module, grads, _: (grads[0].clamp(-bound, bound),))
    return model


def _tokens_and_log(case):
    rows = answers_to_one_prompt(20, 2, 4)
    model = build(tiny(layers=1, attention_dropout=0.1 if case == "attention dropout" else 0.0))
    if case == "LoRA dropout":
        model = with_lora(model, dropout=0.1)
    elif case.endswith("clipping"):
        _clipping(model, 1e-6 if case == "tight clipping" else 10.0)
    elif case == "other positions":
        rows["position_ids"] = torch.arange(24) + torch.tensor([[0], [1]])
    elif case == "embeddings":
        rows["inputs_embeds"] = model.get_input_embeddings()(rows.pop("input_ids"))
    deepspeed_alst.prepare(model, ds_config(share_prefixes=False if case == "off" else "auto"))
    lengths = []
    first_layer = next(module for name, module in model.named_modules() if name.endswith("layers.0"))
    first_layer.register_forward_pre_hook(lambda module, args: lengths.append(args[0].shape[1]))
    with logged() as lines:
        for _ in range(2):
            model(**rows)
    return 2 * lengths[-1], [line for line in lines if "prefix" in line]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("case", "tokens", "message"),
    [
        ("plain", 28, "This batch has 28 distinct tokens among 48"),
        ("attention dropout", 48, "draws random numbers"),
        ("LoRA dropout", 48, "draws random numbers"),
        ("tight clipping", 48, "not linear"),
        ("loose clipping", 48, "not linear"),
        ("embeddings", 48, "inputs_embeds"),
        ("other positions", 48, None),
        ("off", 48, None),
    ],
)
def test_what_is_shared_is_said_once(ranks, case, tokens, message):
    (computed, lines), (_, other_ranks_lines) = ranks(2).run(_tokens_and_log, case)
    assert computed == tokens
    assert [message in line for line in lines] == ([True] if message else [])
    assert not other_ranks_lines


def _with_a_random_hook_on_one_rank():
    plain, prepared = pair(model=tiny(layers=1))
    if dist.get_rank() == 0:
        prepared.model.norm.register_forward_hook(lambda *_: [torch.randint(9, ())].clear())
    same_gradients(plain, prepared, lambda model: model(**answers_to_one_prompt(20, 3, 4)).loss)


def test_nothing_is_shared_unless_all_ranks_of_a_group_can(ranks):
    ranks(2).run(_with_a_random_hook_on_one_rank)
