"""Vision-language models, against each document run alone in plain transformers."""

import copy
import math

import pytest
import torch
import torch.distributed as dist

import deepspeed_alst
from deepspeed_alst.models.vision.tower import Tower
from deepspeed_alst.planner.ledger import Ledger
from deepspeed_alst.verifier.media import loss_apart
from deepspeed_alst.verifier.samples import Samples, packed, padded
from tests.harness import (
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
from tests.vision import vlm


def more(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


def _batches(samples, video):
    """Each with its documents. With two replicas, one or both have no image in some passes."""
    clip = "video" if video else "image"
    groups = [
        (packed, [samples.document(2, "image", "image", 3, clip, 4), samples.document("image", 5)]),
        (packed, [samples.document(9)]),
        (padded, [samples.document(7), samples.document(4)]),
        (packed, [samples.document(6), samples.document(5)]),
        (padded, [samples.document(1, "image", 2), samples.document(50)]),
        (lambda each: padded(each, "left"), [samples.document(1, clip, 2), samples.document(3, "image", "image", 9)]),
    ]
    return [(join(documents), documents) for join, documents in groups]


def _updates(family, stage, size=2, adapt=None, **section):
    plain = vlm(family, 2 if family != "qwen3_vl" else 3)
    batches = _batches(Samples(plain), family.startswith("qwen"))
    if adapt == "frozen":
        Tower.of(plain).stacks[0].requires_grad_(False)
    plain = with_lora(plain) if adapt == "lora" else plain
    model, start, replicas = copy.deepcopy(plain), weights(plain), dist.get_world_size() // size
    model.gradient_checkpointing_enable()  # as trainers do
    engine = start_engine(model, ds_config(size, stage, accumulate=2 // replicas, **section))
    if adapt == "eval":
        engine.eval()  # as `from_pretrained` leaves a model
    for each in engine.optimizer.param_groups:
        each["lr"] = 0.05
    losses, _ = train(engine, [batch for batch, _ in batches])
    steps = [first[1] + second[1] for first, second in zip(batches[::2], batches[1::2], strict=True)]
    update, expected, _ = oracle(plain, steps, lambda model, documents: loss_apart(model, documents) / 5)
    assert losses == pytest.approx([5 * each for each in expected], rel=1e-4)
    assert_close(since(start, model), update)
    engine.eval()
    with torch.no_grad():  # One replica has images, and the other none.
        batch, documents = batches[dist.get_rank() // size]
        assert engine(**batch).loss.item() == pytest.approx(loss_apart(plain.eval(), documents).item(), rel=1e-4)
    engine.destroy()


@pytest.mark.parametrize(
    ("world", "family", "stage", "options"),
    [
        (4, "qwen3_vl", 3, {"activation_checkpointing": True}),
        more(2, "qwen2_5_vl", 2, {"ring_size": 2}),
        (2, "gemma3", 3, {"ring_size": 2, "adapt": "lora"}),
        (2, "llava", 1, {"adapt": "frozen", "activation_checkpointing": True}),
        more(2, "qwen3_5", 0, {}),
        more(4, "gemma3", 2, {}),
        more(4, "llava", 2, {"adapt": "eval"}),
        more(4, "gemma3", 0, {"size": 4, "ring_size": 2}),
        more(4, "llava", 3, {}),
        more(4, "llava", 3, {"adapt": "frozen"}),
        more(4, "qwen2_5_vl", 3, {"adapt": "lora", "activation_checkpointing": False}),
        more(4, "qwen3_5", 3, {"size": 4}),
        more(4, "qwen3_vl", 1, {"adapt": "lora"}),
        more(2, "qwen3_vl", 2, {"size": 1}),
        more(4, "minicpmv4_6", 3, {}),
        more(4, "gemma4_unified", 2, {"ring_size": 2}),
    ],
    ids=str,
)
def test_updates(ranks, world, family, stage, options):
    ranks(world).run(_updates, family, stage, timeout=70, **options)


def _pair(family, vision=None, **section):
    plain = vlm(family, 2, **(vision or {}))
    model = copy.deepcopy(plain)
    deepspeed_alst.prepare(model, ds_config(**section))
    return plain, model, Samples(plain)


def _results():
    plain, model, samples = _pair("qwen2_5_vl")
    rows = padded([samples.document(2, "video", 3, "image", 4)])
    rows["second_per_grid_ts"] = torch.tensor([2.5])
    labels, ids = rows.pop("labels"), rows["input_ids"]
    logits = plain(**rows).logits
    torch.testing.assert_close(model(**rows).logits, logits, atol=1e-4, rtol=1e-4)
    expected = logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0] * (labels[0, 1:] >= 0)
    torch.testing.assert_close(deepspeed_alst.token_logprobs(model, labels=labels, **rows)[0, 1:], expected)
    axes = plain.model.get_rope_index(**{key: value for key, value in rows.items() if "pixel" not in key})[0]
    for positions in (axes, torch.cat([torch.arange(ids.shape[1])[None, None], axes])):
        same_gradients(plain, model, lambda it: it(**rows, labels=labels, position_ids=positions).loss)  # noqa: B023


def test_logits_logprobs_and_given_positions(ranks):
    ranks(2).run(_results)


def _in_bf16(family):
    plain = vlm(family, 2)
    rows, model = Samples(plain).document(2, "image", 3, "image", 9), copy.deepcopy(plain).bfloat16()
    config = ds_config(2, 3, top={"bf16": {"enabled": True}}, activation_checkpointing=True)
    start, engine = weights(plain.bfloat16().float()), start_engine(model, config)
    train(engine, [rows])
    assert_close(since(start, model), oracle(plain, [[rows]], loss_apart)[0], 0.3)


@pytest.mark.extended
@pytest.mark.parametrize("family", ["qwen3_vl", "llava"])
def test_in_bf16(ranks, family):
    ranks(2).run(_in_bf16, family)


def _rows_of_images():
    plain, model, samples = _pair("idefics3")
    rows = padded(
        [samples.document(2, "image", "image", "image", 3), samples.document(4), samples.document("image", 2)]
    )
    pixels = rows["pixel_values"][:, 0]
    rows["pixel_values"] = torch.nn.utils.rnn.pad_sequence(pixels.split([3, 0, 1]), batch_first=True)
    same_gradients(plain, model, lambda it: it(**rows).loss)


def test_pixels_that_are_padded_by_row(ranks):
    ranks(2).run(_rows_of_images)


def _work(family, parts, **section):
    """This rank's share of the products in the tower's MLPs, and of the tokens in its longest hidden states."""
    plain, model, samples = _pair(family, {"intermediate_size": 44}, **section)
    rows, seen = samples.document(*parts, 400), []  # Their tokens lie mostly in the first shard.
    for each in (plain, model, model):
        with Shapes() as shapes:
            each(**rows).loss.backward()
        seen.append((sum(math.prod(sides) for sides in shapes.products if 44 in sides), max(shapes.rows(64))))
    assert seen[0][1] == rows["input_ids"].shape[1]
    return [mine / whole for mine, whole in zip(seen[2], seen[0], strict=True)]


def test_a_rank_encodes_half_of_eight_images_and_embeds_half_of_the_tokens(ranks):
    for tower, tokens in ranks(2).run(_work, "llava", ("image",) * 8):
        assert 0.4 < tower <= 0.6 and tokens == 0.5


def test_the_frames_of_a_video_are_shared(ranks):
    shares = sorted(tower for tower, _ in ranks(2).run(_work, "qwen3_vl", ("video",)))
    assert shares == pytest.approx([1 / 3, 2 / 3], abs=0.02)


def _image_in_a_window(window):
    plain = vlm("gemma4_unified")
    plain.config.text_config.sliding_window = window
    assert "sliding_attention" in plain.config.text_config.layer_types
    rows, model = Samples(plain).document(2, "image", 9), copy.deepcopy(plain)
    deepspeed_alst.prepare(model, ds_config())
    same_gradients(plain, model, lambda it: it(**rows).loss)


@pytest.mark.extended
def test_an_image_that_would_see_past_the_window_is_refused(ranks):
    ranks(2).run(_image_in_a_window, 4)
    fails_everywhere(ranks(2), "An image of 4 tokens would see past", _image_in_a_window, 3)


def _older_name():
    plain, model, samples = _pair("video_llava")
    rows = samples.document(2, "image", 9)
    rows["pixel_values_images"] = rows.pop("pixel_values")
    torch.testing.assert_close(model(**rows).loss, plain(**rows).loss)


@pytest.mark.extended
def test_the_name_that_video_llavas_processor_uses(ranks):
    ranks(2).run(_older_name)


def _within(limit):
    plain = vlm("qwen3_vl", 4)
    samples, model = Samples(plain), copy.deepcopy(plain)
    rows = samples.document(*["image"] * 320, 5)
    deepspeed_alst.prepare(model, {"sequence_parallel": {"size": 2, **({"activation_memory": limit} if limit else {})}})
    same_gradients(plain, model, lambda it: it(**rows).loss)
    model.zero_grad()
    with Ledger("cpu") as ledger:
        model(**rows).loss.backward()
    return ledger.peak


@pytest.mark.extended
def test_the_tower_obeys_the_budget(ranks):
    ample = max(ranks(2).run(_within, None))
    assert max(ranks(2).run(_within, ample // 4)) <= ample // 4
    fails_everywhere(ranks(2), "The vision tower needs", _within, ample // 50)


def _faulty(fault):
    _, model, samples = _pair("qwen2_5_vl")
    rows = samples.document(2, "image", 3, "image", 30)
    if dist.get_rank() >= 2:  # The first replica's batch is sound.
        if fault == "narrow":
            rows["pixel_values"] = rows["pixel_values"][:, :-1]
        elif fault == "short":
            rows["pixel_values"] = rows["pixel_values"][:-1]
        elif fault == "untyped":
            del rows["mm_token_type_ids"]
        elif fault == "audio":
            rows["input_features"] = torch.ones(1, 4, 4)
        else:
            rows["input_ids"][0, 2] = 5
    model(**rows)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("narrow", "The tower failed"),
        ("short", "does not divide"),
        ("untyped", "needs mm_token_type_ids"),
        ("audio", "Audio and cross-attention are refused"),
        ("cut", "do not match"),
    ],
)
def test_faults_reach_every_rank(ranks, fault, message):
    fails_everywhere(ranks(4), message, _faulty, fault)
