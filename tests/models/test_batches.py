"""Batches of every shape, what a prepared model returns, and what it refuses."""

import copy
from unittest import mock

import deepspeed.comm as dist
import pytest
import torch
import torch.nn.functional as F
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
from tests.models.helpers import extended, planned_config


def padded(side):
    """Returns a batch whose rows have 13, 4 and 9 real tokens, and are padded on this side."""
    rows = batch(3, 13)
    mask = torch.arange(13) < torch.tensor([[13], [4], [9]])
    if side == "left":
        mask = mask.flip(1)
    rows["attention_mask"] = mask.long()
    rows["labels"][~mask] = -100
    return rows


def no_collectives():
    refuse = mock.Mock(side_effect=AssertionError("a collective was issued"))
    return mock.patch.multiple(dist, all_to_all_single=refuse, all_reduce=refuse, all_gather=refuse)


BATCHES = {
    "lengths": [batch(1, length) for length in (3, 15, 17, 2)],
    "rows": [batch(3, 11), batch(2, 11, 1)],
    "documents": [batch(2, documents=[5, 6, 5]), batch(documents=[8, 8]), batch(documents=[1, 1, 7, 1])],
    "documents with a mask": [
        {**batch(documents=lengths), "attention_mask": torch.ones(1, 16)} for lengths in ([5, 6, 5], [8, 8])
    ],
    "padding": [padded("left"), padded("right")],
}


@pytest.mark.parametrize(
    ("name", "size", "make_config"),
    [
        ("lengths", 4, ds_config),
        ("rows", 2, planned_config),
        ("documents", 2, ds_config),
        ("documents with a mask", 2, planned_config),
        ("padding", 2, planned_config),
        *(extended(name, 2, ds_config) for name in BATCHES if name != "documents"),
        *(extended(name, 4, ds_config) for name in BATCHES if name != "lengths"),
    ],
)
def test_batches(ranks, name, size, make_config):
    ranks(size).run(matches_oracle, BATCHES[name], make_config(size, 3))


def _train_on_flattened_batches():
    plain, prepared = pair()
    rows = batch(documents=[5, 6, 5])
    expected = gradients(plain, oracle_loss(plain, [rows]))
    features = [{"input_ids": ids.tolist()} for ids in rows["input_ids"][0].split([5, 6, 5])]
    collators = [
        DataCollatorWithFlattening(),
        DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True),
        DataCollatorWithFlattening(return_position_ids=False, return_flash_attn_kwargs=True),
        DataCollatorWithFlattening(return_position_ids=False, return_seq_idx=True),
    ]
    for collator in collators:
        assert_close(gradients(prepared, prepared(**collator(features)).loss, summed=True), expected)


def test_each_form_of_the_flattening_collator_marks_documents(ranks):
    ranks(2).run(_train_on_flattened_batches)


def _pass_labels_in_each_form():
    plain, prepared = pair()
    rows = batch(2, 9)
    ids = rows["input_ids"]
    shifted = F.pad(rows["labels"][:, 1:], (0, 1), value=-100)
    expected = plain(**rows).loss.item()
    for labels in ({"labels": ids}, {"shift_labels": shifted}, {"labels": ids * 0, "shift_labels": shifted}):
        output = prepared(ids, **labels)
        assert output.loss.item() == pytest.approx(expected, rel=1e-5)
        assert output.logits is None
    for count in (50, torch.tensor(50)):
        same_gradients(plain, prepared, lambda model, count=count: model(**rows, num_items_in_batch=count).loss)
    as_tuple = prepared(**rows, return_dict=False, source=["a", "b"], weight=torch.ones(2))
    assert as_tuple[0].item() == pytest.approx(expected)


def test_label_forms(ranks):
    ranks(2).run(_pass_labels_in_each_form)


def _keep_some_logits(ring_size):
    plain = build(tiny("gemma2"))
    prepared = copy.deepcopy(plain)
    deepspeed_alst.prepare(prepared, planned_config(ring_size=ring_size))
    ids = batch(2, 11)["input_ids"]
    for keep in (0, 1, 3, torch.tensor([7, 0, 7]), torch.tensor([[1, 2], [9, 3]]), ids % 2 == 0):
        logits = prepared(ids, logits_to_keep=keep).logits
        expected = plain(ids, logits_to_keep=keep).logits
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
        assert_close(gradients(prepared, logits.sin().sum(), summed=True), gradients(plain, expected.sin().sum()))


@pytest.mark.parametrize("ring_size", [extended(1), 2])
def test_whole_logits(ranks, ring_size):
    ranks(2).run(_keep_some_logits, ring_size)


def _logits_beside_an_untiled_loss():
    plain, prepared = pair(tiled_loss=False)
    rows = padded("right")
    is_real = rows["attention_mask"].bool()
    torch.testing.assert_close(prepared(**rows).logits[is_real], plain(**rows).logits[is_real], rtol=1e-4, atol=1e-4)


def test_an_untiled_loss_comes_with_logits(ranks):
    ranks(2).run(_logits_beside_an_untiled_loss)


def _pass_embeddings_and_use_hidden_states():
    plain, prepared = pair()
    rows = batch(2, 9)

    def loss_of(model):
        embeddings = model.get_input_embeddings()(rows["input_ids"]) * 1.5
        output = model(inputs_embeds=embeddings, labels=rows["labels"], output_hidden_states=True)
        assert [states.shape for states in output.hidden_states] == [(2, 9, 64)] * 3
        return output.loss + sum(states.sin().mean() for states in output.hidden_states)

    same_gradients(plain, prepared, loss_of)


def test_inputs_embeds_and_hidden_states(ranks):
    ranks(2).run(_pass_embeddings_and_use_hidden_states)


def _run_models_side_by_side():
    plain_llama, llama = pair()
    plain_qwen, qwen = pair(model=tiny("qwen3", num_attention_heads=6))
    unprepared = type(plain_llama)(llama.config)  # It shares a prepared model's config object.
    unprepared.load_state_dict(plain_llama.state_dict())
    deepspeed_alst.prepare(llama, ds_config(keep_attention_output=False))
    rows = batch(2, 9)
    llama_gradients = gradients(plain_llama, plain_llama(**rows).loss)
    qwen_gradients = gradients(plain_qwen, plain_qwen(**rows).loss)

    llama_loss = llama(**rows).loss
    qwen_loss = qwen(**rows).loss
    with no_collectives():
        assert_close(gradients(unprepared, unprepared(**rows).loss), llama_gradients)
    assert_close(gradients(llama, llama_loss, summed=True), llama_gradients)
    assert_close(gradients(qwen, qwen_loss, summed=True), qwen_gradients)

    llama_copy = copy.deepcopy(llama)
    llama.lm_head.weight.data.zero_()  # A copy that still called the original would be wrong after this.
    assert_close(gradients(llama_copy, llama_copy(**rows).loss, summed=True), llama_gradients)


def test_models_side_by_side(ranks):
    ranks(2).run(_run_models_side_by_side)


def _generate():
    plain, prepared = (model.eval() for model in pair())
    prompt = batch(1, 4 + dist.get_rank())["input_ids"]
    with no_collectives():
        for use_cache in (True, False):
            options = {"max_new_tokens": 5, "do_sample": False, "use_cache": use_cache}
            assert torch.equal(prepared.generate(prompt, **options), plain.generate(prompt, **options))


def test_generate_is_unsharded(ranks):
    ranks(2).run(_generate)


def _evaluate_between_steps(stage, disable_in_eval):
    model = build(tiny())
    # Ranks that evaluate unsharded may have different batches.
    rows = batch(2, 11, seed=dist.get_rank() if disable_in_eval else 0)
    expected_loss = model(**rows).loss.item()
    engine = start_engine(model, ds_config(2, stage, disable_in_eval=disable_in_eval))

    def note_tile(module, args, output):
        if output.dim() > 0:  # Under ZeRO-3 the hook also sees the loss of all tiles, which is a scalar.
            head_tiles.append(len(output))

    head_tiles = []
    model.lm_head.register_forward_hook(note_tile)
    engine.eval()
    with torch.no_grad(), mock.patch("torch.autograd.grad", side_effect=AssertionError("gradient work")):
        engine(**rows)
        head_tiles.clear()  # The first call also runs the check, on a few other tokens.
        assert engine(**rows).loss.item() == pytest.approx(expected_loss, rel=1e-5)
    assert max(head_tiles) <= 4
    assert sum(head_tiles) == (20 if disable_in_eval else 10)

    engine.train()
    first_losses, _ = train(engine, [batch(length=9)])
    engine.eval()
    with torch.no_grad():
        engine(**rows)
    engine.train()
    second_losses, _ = train(engine, [batch(length=9)])
    assert second_losses < first_losses


@pytest.mark.parametrize(("stage", "disable_in_eval"), [extended(2, False), (2, True), (3, False), extended(3, True)])
def test_evaluation_between_steps(ranks, stage, disable_in_eval):
    ranks(2).run(_evaluate_between_steps, stage, disable_in_eval)


def _change_last_rank_s_batch(changes):
    _, model = pair(model=tiny(layers=1))
    rows = batch(1, 8)
    if dist.get_rank() == dist.get_world_size() - 1:
        rows |= changes
    model(**rows)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("4-D", {"attention_mask": torch.ones(1, 1, 8, 8)}),
        ("zeros between ones", {"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1, 1, 1]])}),
        ("labels lie on padding", {"attention_mask": torch.tensor([[1, 1, 1, 1, 1, 0, 0, 0]])}),
        ("labels holds 131, outside", {"labels": torch.tensor([[1, 1, 1, 1, 1, 1, 1, 131]])}),
        ("input_ids holds -1", {"input_ids": torch.full((1, 8), -1)}),
        ("labels must be a tensor shaped like", {"labels": torch.ones(1, 7, dtype=torch.long)}),
        ("images need a model", {"pixel_values": torch.ones(1, 3, 4, 4)}),
        ("output_attentions", {"output_attentions": True}),
        ("logits_to_keep cannot be combined", {"logits_to_keep": 2}),
        ("num_items_in_batch is 0", {"num_items_in_batch": 0}),
        ("different batches (shapes [1, 8] and [1, 9])", batch(1, 9)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_rank_s_bad_batch_stops_its_group(ranks, message, changes):
    fails_everywhere(ranks(2), message, _change_last_rank_s_batch, changes)


def test_one_rank_s_bad_batch_stops_all_replicas(ranks):
    fails_everywhere(ranks(4), "input_ids holds -1", _change_last_rank_s_batch, {"input_ids": torch.full((1, 8), -1)})
    fails_everywhere(ranks(4), "Ranks 2 and 3 share a sequence", _change_last_rank_s_batch, batch(1, 8, seed=1))


def _train_through_the_decoder():
    _, model = pair()
    model.eval().model(batch()["input_ids"]).last_hidden_state.sum().backward()


def test_training_through_the_bare_decoder_is_refused(ranks):
    fails_everywhere(ranks(2), "decoder of a prepared model", _train_through_the_decoder)


def _skip_attention():
    # Skipping a layer's attention equals giving that layer a window of one token.
    layer_types = ["sliding_attention", "sliding_attention", "full_attention"]
    plain = build(tiny("qwen2", 3, use_sliding_window=True, sliding_window=1, layer_types=layer_types))
    prepared = copy.deepcopy(plain)
    prepared.config.layer_types = ["full_attention"] * 3
    with pytest.warns(match="loss is wrong"):
        deepspeed_alst.prepare(prepared, ds_config(debug_skip_attention=True))
    assert prepared(**batch()).loss.item() == pytest.approx(plain(**batch()).loss.item(), rel=1e-5)


def test_debug_skip_attention(ranks):
    ranks(2).run(_skip_attention)
