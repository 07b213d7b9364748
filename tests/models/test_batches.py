"""Batches of every shape, what a prepared model returns, and what it refuses."""

import copy
from unittest import mock

import deepspeed.comm as dist
import pytest
import torch
from transformers import DataCollatorWithFlattening

import deepspeed_alst
from tests.harness import (
    assert_close,
    batch,
    build,
    ds_config,
    fails_everywhere,
    gradients,
    matches_oracle,
    oracle_loss,
    pair,
    same_gradients,
    start_engine,
    tiny,
    train,
)


def padded(side):
    rows = batch(3, 13)
    rows["attention_mask"] = torch.arange(13) < torch.tensor([[13], [4], [9]])
    rows["attention_mask"] = (rows["attention_mask"].flip(1) if side == "left" else rows["attention_mask"]).long()
    rows["labels"][rows["attention_mask"] == 0] = -100
    return rows


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    "batches",
    [
        [batch(1, length) for length in (3, 15, 17, 2)],
        [batch(3, 11), batch(2, 11, 1)],
        [batch(2, documents=[5, 6, 5]), batch(documents=[8, 8]), batch(documents=[1, 1, 7, 1])],
        [{**batch(documents=lengths), "attention_mask": torch.ones(1, 16)} for lengths in ([5, 6, 5], [8, 8])],
        [padded("left"), padded("right")],
    ],
    ids=["lengths", "rows", "documents", "documents with a mask", "padding"],
)
def test_batches(ranks, size, batches):
    ranks(size).run(matches_oracle, batches, ds_config(size, 3))


def _flattened(options):
    plain, prepared = pair()
    whole = batch(documents=[5, 6, 5])
    features = [{"input_ids": ids.tolist()} for ids in whole["input_ids"][0].split([5, 6, 5])]
    loss = prepared(**DataCollatorWithFlattening(**options)(features)).loss
    assert_close(gradients(prepared, loss, summed=True), gradients(plain, oracle_loss(plain, [whole])))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_flash_attn_kwargs": True, "return_seq_idx": True},
        {"return_position_ids": False, "return_flash_attn_kwargs": True},
        {"return_position_ids": False, "return_seq_idx": True},
    ],
    ids=str,
)
def test_flattening_collator(ranks, options):
    ranks(2).run(_flattened, options)


def _labels():
    plain, prepared = pair()
    rows = batch(2, 9)
    ids, shifted = rows["input_ids"], torch.nn.functional.pad(rows["labels"][:, 1:], (0, 1), value=-100)
    expected = plain(**rows).loss.item()
    for labels in ({"labels": ids}, {"shift_labels": shifted}, {"labels": ids * 0, "shift_labels": shifted}):
        output = prepared(ids, **labels)
        assert output.loss.item() == pytest.approx(expected, rel=1e-5)
        assert output.logits is None
    for count in (50, torch.tensor(50)):
        same_gradients(plain, prepared, lambda model, count=count: model(**rows, num_items_in_batch=count).loss)
    assert prepared(**rows, return_dict=False, source=["a", "b"], weight=torch.ones(2))[0].item() == pytest.approx(
        expected
    )


def test_label_forms(ranks):
    ranks(2).run(_labels)


def _logits(ring_size):
    plain, prepared = pair(model=tiny("gemma2"), ring_size=ring_size)
    ids = batch(2, 11)["input_ids"]
    for keep in (0, 1, 3, torch.tensor([7, 0, 7]), torch.tensor([[1, 2], [9, 3]]), ids % 2 == 0):
        expected = plain(ids, logits_to_keep=keep).logits
        torch.testing.assert_close(prepared(ids, logits_to_keep=keep).logits, expected, rtol=1e-4, atol=1e-4)
        same_gradients(plain, prepared, lambda model, keep=keep: model(ids, logits_to_keep=keep).logits.sin().sum())
    rows = padded("right")
    real, (plain, prepared) = rows["attention_mask"].bool(), pair(tiled_loss=False)
    torch.testing.assert_close(prepared(**rows).logits[real], plain(**rows).logits[real], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("ring_size", [1, 2])
def test_whole_logits(ranks, ring_size):
    ranks(2).run(_logits, ring_size)


def _embeddings_and_states():
    plain, prepared = pair()
    rows = batch(2, 9)

    def loss_of(model):
        embeds = model.get_input_embeddings()(rows["input_ids"]) * 1.5
        output = model(inputs_embeds=embeds, labels=rows["labels"], output_hidden_states=True)
        assert [states.shape for states in output.hidden_states] == [(2, 9, 64)] * 3
        return output.loss + sum(states.sin().mean() for states in output.hidden_states)

    same_gradients(plain, prepared, loss_of)


def test_inputs_embeds_and_hidden_states(ranks):
    ranks(2).run(_embeddings_and_states)


def no_collectives():
    refuse = mock.Mock(side_effect=AssertionError("a collective was issued"))
    return mock.patch.multiple(dist, all_to_all_single=refuse, all_reduce=refuse, all_gather=refuse)


def _models_side_by_side():
    (plain, first), (other, second) = pair(), pair(model=tiny("qwen3", num_attention_heads=6))
    unprepared, rows = type(plain)(first.config), batch(2, 9)
    unprepared.load_state_dict(plain.state_dict())
    deepspeed_alst.prepare(first, ds_config(keep_attention_output=False))
    losses = first(**rows).loss, second(**rows).loss
    with no_collectives():
        assert_close(gradients(unprepared, unprepared(**rows).loss), gradients(plain, plain(**rows).loss))
    for model, reference, loss in zip((first, second), (plain, other), losses, strict=True):
        assert_close(gradients(model, loss, summed=True), gradients(reference, reference(**rows).loss))
    twin = copy.deepcopy(first)
    first.lm_head.weight.data.zero_()
    same_gradients(plain, twin, lambda model: model(**rows).loss)


def test_models_side_by_side(ranks):
    ranks(2).run(_models_side_by_side)


def _generate():
    plain, prepared = (model.eval() for model in pair())
    prompt = batch(1, 4 + dist.get_rank())["input_ids"]
    with no_collectives():
        for use_cache in (True, False):
            options = {"max_new_tokens": 5, "do_sample": False, "use_cache": use_cache}
            assert torch.equal(prepared.generate(prompt, **options), plain.generate(prompt, **options))


def test_generate_is_unsharded(ranks):
    ranks(2).run(_generate)


def _evaluate(stage, disable):
    model = build(tiny())
    engine, rows = (
        start_engine(model, ds_config(2, stage, disable_in_eval=disable)),
        batch(2, 23, dist.get_rank() * disable),
    )
    expected, sizes = build(tiny())(**rows).loss.item(), []
    model.lm_head.register_forward_hook(lambda _, args, out: sizes.extend(out.shape[:1]))
    with torch.no_grad(), mock.patch("torch.autograd.grad", side_effect=AssertionError("gradient work")):
        engine.eval()
        engine(**rows)
        sizes.clear()  # The first call is checked on a few more tokens.
        assert engine(**rows).loss.item() == pytest.approx(expected, rel=1e-5)
    assert max(sizes) <= 4
    assert sum(sizes) == (44 if disable else 22)
    engine.train()
    before = train(engine, [batch()])[0]
    with torch.no_grad():
        engine.eval()
        engine(**rows)
    engine.train()
    assert train(engine, [batch()])[0] < before


@pytest.mark.parametrize("disable", [False, True])
@pytest.mark.parametrize("stage", [2, 3])
def test_evaluation_between_steps(ranks, stage, disable):
    ranks(2).run(_evaluate, stage, disable)


def _call_with(change, only_rank=None):
    rows = batch(1, 8)
    pair()[1](**{**rows, **(change if only_rank in (None, dist.get_rank()) else {})})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention_mask": torch.ones(1, 1, 8, 8)}, "4-D"),
        ({"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1, 1, 1]])}, "zeros between ones"),
        ({"attention_mask": torch.tensor([[1, 1, 1, 1, 1, 0, 0, 0]])}, "labels lie on padding"),
        ({"labels": torch.tensor([[1, 1, 1, 1, 1, 1, 1, 131]])}, "labels holds 131, outside"),
        ({"input_ids": torch.full((1, 8), -1)}, "input_ids holds -1"),
        ({"labels": torch.ones(1, 7, dtype=torch.long)}, "labels must be a tensor shaped like"),
        ({"pixel_values": torch.ones(1, 3, 4, 4)}, "images need a model"),
        ({"output_attentions": True}, "output_attentions"),
        ({"logits_to_keep": 2}, "logits_to_keep cannot be combined"),
        (batch(1, 8, seed=1), "different batches"),
        (batch(1, 9), "different batches"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_ranks_bad_batch_stops_all_replicas(ranks, change, message):
    fails_everywhere(ranks(4), message, _call_with, change, 3)


def _call_decoder():
    pair()[1].eval().model(batch()["input_ids"]).last_hidden_state.sum().backward()


def test_training_through_the_bare_decoder_is_refused(ranks):
    fails_everywhere(ranks(2), "decoder of a prepared model", _call_decoder)


def _skipping_attention():
    kinds = ["sliding_attention"] * 2 + ["full_attention"]
    plain, rows = build(tiny("qwen2", 3, use_sliding_window=True, sliding_window=1, layer_types=kinds)), batch()
    prepared = copy.deepcopy(plain)
    prepared.config.layer_types = ["full_attention"] * 3
    with pytest.warns(match="loss is wrong"):
        deepspeed_alst.prepare(prepared, ds_config(debug_skip_attention=True))
    assert prepared(**rows).loss.item() == pytest.approx(plain(**rows).loss.item(), rel=1e-5)


def test_debug_skip_attention(ranks):
    ranks(2).run(_skipping_attention)
