"""Vision-language models, against each document run alone in plain transformers."""

import copy
import functools
import math

import pytest
import torch
import torch.distributed as dist

import deepspeed_alst
from deepspeed_alst.models.vision.tower import Tower
from deepspeed_alst.planner.measuring.ledger import Ledger
from deepspeed_alst.verifier.cases import loss_of_separate_documents
from deepspeed_alst.verifier.samples import Samples, collate_packed, collate_padded
from tests.harness import (
    LR,
    Shapes,
    assert_close,
    ds_config,
    fails_everywhere,
    oracle,
    same_gradients,
    since,
    start_engine,
    train,
    weights,
    with_lora,
)
from tests.models.helpers import extended, planned_config
from tests.vision import vlm

LR_DIVISOR = 5  # These models train at a fraction of the harness's learning rate.


def _batches_with_documents(samples, has_videos):
    """Returns six batches, each with its documents. Of two replicas, one or both have no image in some passes."""
    clip = "video" if has_videos else "image"
    collate_left_padded = functools.partial(collate_padded, side="left")
    groups = [
        (collate_packed, [samples.document(2, "image", "image", 3, clip, 4), samples.document("image", 5)]),
        (collate_packed, [samples.document(9)]),
        (collate_padded, [samples.document(7), samples.document(4)]),
        (collate_packed, [samples.document(6), samples.document(5)]),
        (collate_padded, [samples.document(1, "image", 2), samples.document(50)]),
        (collate_left_padded, [samples.document(1, clip, 2), samples.document(3, "image", "image", 9)]),
    ]
    return [(collate(documents), documents) for collate, documents in groups]


def _train_and_evaluate(family, stage, size=2, variant=None, **section):
    plain = vlm(family, 3 if family == "qwen3_vl" else 2)
    batches = _batches_with_documents(Samples(plain), has_videos=family.startswith("qwen"))
    if variant == "frozen":
        Tower.of(plain).stacks[0].requires_grad_(False)
    if variant == "lora":
        plain = with_lora(plain)
    model = copy.deepcopy(plain)
    start = weights(plain)
    model.gradient_checkpointing_enable()  # Trainers do this.
    replicas = dist.get_world_size() // size
    engine = start_engine(model, ds_config(size, stage, accumulate=2 // replicas, **section))
    if variant == "eval":
        engine.eval()  # `from_pretrained` leaves a model in this mode.
    for group in engine.optimizer.param_groups:
        group["lr"] = LR / LR_DIVISOR

    losses, _ = train(engine, [batch for batch, _ in batches])
    documents = [documents for _, documents in batches]
    steps = [first + second for first, second in zip(documents[::2], documents[1::2], strict=True)]
    update, scaled_losses, _ = oracle(
        plain, steps, lambda model, step: loss_of_separate_documents(model, step) / LR_DIVISOR
    )
    assert losses == pytest.approx([LR_DIVISOR * loss for loss in scaled_losses], rel=1e-4)
    assert_close(since(start, model), update)

    engine.eval()
    batch, documents = batches[dist.get_rank() // size]  # One replica has images, and the other has none.
    with torch.no_grad():
        expected = loss_of_separate_documents(plain.eval(), documents).item()
        assert engine(**batch).loss.item() == pytest.approx(expected, rel=1e-4)
    engine.destroy()


@pytest.mark.parametrize(
    ("world", "family", "stage", "options"),
    [
        (4, "qwen3_vl", 3, {"activation_checkpointing": True, "tiled_mlp": 17, "tiled_loss": 17}),
        (2, "gemma3", 3, {"ring_size": 2, "variant": "lora", "tiled_mlp": 17, "tiled_loss": 17}),
        (2, "llava", 1, {"variant": "frozen", "activation_checkpointing": True, "tiled_mlp": 29, "tiled_loss": 17}),
        extended(2, "qwen2_5_vl", 2, {"ring_size": 2}),
        extended(2, "qwen3_5", 0, {}),
        extended(4, "gemma3", 2, {}),
        extended(4, "llava", 2, {"variant": "eval"}),
        extended(4, "gemma3", 0, {"size": 4, "ring_size": 2}),
        extended(4, "llava", 3, {}),
        extended(4, "llava", 3, {"variant": "frozen"}),
        extended(4, "qwen2_5_vl", 3, {"variant": "lora", "activation_checkpointing": False}),
        extended(4, "qwen3_5", 3, {"size": 4}),
        extended(4, "qwen3_vl", 1, {"variant": "lora"}),
        extended(2, "qwen3_vl", 2, {"size": 1}),
        extended(4, "minicpmv4_6", 3, {}),
        extended(4, "gemma4_unified", 2, {"ring_size": 2}),
    ],
    ids=str,
)
def test_updates(ranks, world, family, stage, options):
    ranks(world).run(_train_and_evaluate, family, stage, timeout=120, **options)


def _vision_pair(family, config=None, layers=2, **vision):
    """Returns a plain model, a prepared copy, and their samples. By default the planner chooses the tiles."""
    plain = vlm(family, layers, **vision)
    prepared = copy.deepcopy(plain)
    deepspeed_alst.prepare(prepared, config or planned_config())
    return plain, prepared, Samples(plain)


def _compare_logits_logprobs_and_given_positions():
    plain, prepared, samples = _vision_pair("qwen2_5_vl")
    rows = collate_padded([samples.document(2, "video", 3, "image", 4)])
    rows["second_per_grid_ts"] = torch.tensor([2.5])
    labels = rows.pop("labels")
    ids = rows["input_ids"]

    logits = plain(**rows).logits
    torch.testing.assert_close(prepared(**rows).logits, logits, atol=1e-4, rtol=1e-4)
    logprobs = logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].masked_fill(labels[0, 1:] < 0, 0)
    torch.testing.assert_close(deepspeed_alst.token_logprobs(prepared, labels=labels, **rows)[0, 1:], logprobs)

    three_axes = plain.model.get_rope_index(**{name: value for name, value in rows.items() if "pixel" not in name})[0]
    four_axes = torch.cat([torch.arange(ids.shape[1])[None, None], three_axes])
    for axes in (three_axes, four_axes):
        same_gradients(plain, prepared, lambda model, axes=axes: model(**rows, labels=labels, position_ids=axes).loss)


def test_logits_logprobs_and_given_positions(ranks):
    ranks(2).run(_compare_logits_logprobs_and_given_positions)


def _train_in_bf16(family):
    plain = vlm(family, 2)
    rows = Samples(plain).document(2, "image", 3, "image", 9)
    model = copy.deepcopy(plain).bfloat16()
    start = weights(plain.bfloat16().float())
    engine = start_engine(model, ds_config(2, 3, top={"bf16": {"enabled": True}}, activation_checkpointing=True))
    train(engine, [rows])
    expected_update, _, _ = oracle(plain, [[rows]], loss_of_separate_documents)
    assert_close(since(start, model), expected_update, 0.3)


@pytest.mark.extended
@pytest.mark.parametrize("family", ["qwen3_vl", "llava"])
def test_in_bf16(ranks, family):
    ranks(2).run(_train_in_bf16, family)


def _train_on_pixels_padded_by_row():
    plain, prepared, samples = _vision_pair("idefics3")
    documents = [samples.document(2, "image", "image", "image", 3), samples.document(4), samples.document("image", 2)]
    rows = collate_padded(documents)
    images_by_row = rows["pixel_values"][:, 0].split([3, 0, 1])
    rows["pixel_values"] = torch.nn.utils.rnn.pad_sequence(images_by_row, batch_first=True)
    same_gradients(plain, prepared, lambda model: model(**rows).loss)


def test_pixels_that_are_padded_by_row(ranks):
    ranks(2).run(_train_on_pixels_padded_by_row)


def _shares_of_work(family, items):
    """Returns this rank's share of the GEMMs in the tower's MLPs, and of the tokens in the longest hidden states."""
    tower_mlp_width = 44  # No other GEMM has a side of this length.
    config = ds_config(tiled_mlp=100, tiled_loss=100)
    plain, prepared, samples = _vision_pair(family, config, intermediate_size=tower_mlp_width)
    rows = samples.document(*items, 400)  # The items' tokens lie mostly in the first shard.

    def measure(model):
        with Shapes() as shapes:
            model(**rows).loss.backward()
        tower_work = sum(math.prod(sides) for sides in shapes.products if tower_mlp_width in sides)
        return tower_work, max(shapes.rows(64))

    whole_tower_work, all_tokens = measure(plain)
    assert all_tokens == rows["input_ids"].shape[1]
    prepared(**rows)  # The first pass also runs the checks.
    tower_work, tokens = measure(prepared)
    return tower_work / whole_tower_work, tokens / all_tokens


def test_a_rank_encodes_half_of_eight_images_and_embeds_half_of_the_tokens(ranks):
    for tower_share, token_share in ranks(2).run(_shares_of_work, "llava", ["image"] * 8):
        assert 0.4 < tower_share <= 0.6
        assert token_share == 0.5


def test_the_frames_of_a_video_are_shared(ranks):
    tower_shares = sorted(tower_share for tower_share, _ in ranks(2).run(_shares_of_work, "qwen3_vl", ["video"]))
    assert tower_shares == pytest.approx([1 / 3, 2 / 3], abs=0.02)


def _train_with_window(window):
    plain = vlm("gemma4_unified")
    plain.config.text_config.sliding_window = window
    assert "sliding_attention" in plain.config.text_config.layer_types
    rows = Samples(plain).document(2, "image", 9)
    prepared = copy.deepcopy(plain)
    deepspeed_alst.prepare(prepared, ds_config())
    same_gradients(plain, prepared, lambda model: model(**rows).loss)


@pytest.mark.extended
def test_an_image_that_would_see_past_the_window_is_refused(ranks):
    ranks(2).run(_train_with_window, 4)
    fails_everywhere(ranks(2), "An image of 4 tokens would see past", _train_with_window, 3)


def _pass_pixels_under_an_older_name():
    plain, prepared, samples = _vision_pair("video_llava")
    rows = samples.document(2, "image", 9)
    rows["pixel_values_images"] = rows.pop("pixel_values")
    torch.testing.assert_close(prepared(**rows).loss, plain(**rows).loss)


@pytest.mark.extended
def test_the_name_that_video_llavas_processor_uses(ranks):
    ranks(2).run(_pass_pixels_under_an_older_name)


def _peak_memory(**section):
    plain, prepared, samples = _vision_pair("qwen3_vl", planned_config(**section), layers=4)
    rows = samples.document(*["image"] * 320, 5)
    same_gradients(plain, prepared, lambda model: model(**rows).loss)
    prepared.zero_grad()
    with Ledger("cpu") as ledger:
        prepared(**rows).loss.backward()
    return ledger.peak


@pytest.mark.extended
def test_the_tower_obeys_the_budget(ranks):
    unlimited = max(ranks(2).run(_peak_memory))
    assert max(ranks(2).run(_peak_memory, activation_memory=unlimited // 4)) <= unlimited // 4
    fails_everywhere(ranks(2), "The vision tower needs", _peak_memory, activation_memory=unlimited // 50)


def drop_a_pixel_column(rows):
    rows["pixel_values"] = rows["pixel_values"][:, :-1]


def drop_a_patch(rows):
    rows["pixel_values"] = rows["pixel_values"][:-1]


def drop_token_types(rows):
    del rows["mm_token_type_ids"]


def add_audio(rows):
    rows["input_features"] = torch.ones(1, 4, 4)


def overwrite_a_placeholder(rows):
    rows["input_ids"][0, 2] = 5


def _spoil_last_replica_s_batch(spoil):
    _, model, samples = _vision_pair("qwen2_5_vl", layers=1)
    rows = samples.document(2, "image", 3, "image", 30)
    if dist.get_rank() >= dist.get_world_size() - 2:
        spoil(rows)
    model(**rows)


@pytest.mark.parametrize(
    ("world", "spoil", "message"),
    [
        (4, drop_a_pixel_column, "The tower failed"),
        (2, drop_a_patch, "does not divide"),
        (2, drop_token_types, "needs mm_token_type_ids"),
        (2, add_audio, "Audio and cross-attention are refused"),
        (2, overwrite_a_placeholder, "do not match"),
    ],
)
def test_faults_reach_every_rank(ranks, world, spoil, message):
    fails_everywhere(ranks(world), message, _spoil_last_replica_s_batch, spoil)
