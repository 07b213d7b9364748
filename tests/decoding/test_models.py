"""Each kind of model generates the tokens and logits of plain transformers from a sharded cache."""

import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from deepspeed_alst.decoding import buffers, prompt_blocks
from deepspeed_alst.models.points.base import CannotShardGeneration
from deepspeed_alst.models.structure.families import EXACT, verdicts
from deepspeed_alst.verifier.samples import Samples, collate_padded
from deepspeed_alst.verifier.shrink import shrink
from tests.cases import cases, extended
from tests.decoding.generation import (
    SAMPLING,
    WITH_LOGITS,
    assert_same_as_forward,
    assert_same_as_generate,
    models,
    prompts,
    sharded,
)
from tests.harness import ROOT, ds_config, tiny, with_lora
from tests.models.test_hybrids import MODELS as HYBRIDS
from tests.models.test_sparse import MODELS as SPARSE
from tests.vision import vlm

MODELS = {
    "Llama": tiny,
    "window and soft cap": lambda: tiny("gemma2", sliding_window=5, attn_logit_softcapping=0.5),
    "window and sinks": lambda: tiny("gpt_oss", sliding_window=7),
    "chunks": lambda: tiny("llama4_text", None, attention_chunk_size=6, floor_scale=4),
    "shared keys": lambda: tiny("gemma3n_text", None),
    "learned positions": lambda: tiny("gpt2"),
    **HYBRIDS,
    **SPARSE,
}
JOBS = {
    "tiles": (2, ds_config(2, 2, tiled_mlp=19)),
    "a ring": (4, ds_config(4, 0, ring_size=2, tiled_mlp=19)),
    "ZeRO-3 without checkpoints": (2, ds_config(2, 3, activation_checkpointing=False, tiled_mlp=19)),
    "ZeRO-3 on one rank": (1, ds_config(1, 3, tiled_mlp=True)),
}
USUAL = [
    ("window and soft cap", "tiles"),
    ("window and sinks", "a ring"),
    ("delta", "tiles"),
    ("DeepSeek V4", "tiles"),
    ("GLM-5", "ZeRO-3 on one rank"),
]


def _logits_match(config, deepspeed_config):
    plain, engine = models(config, deepspeed_config)
    # Small blocks and buffers have the prompts cut and joined, and the cache grow.
    with mock.patch.object(prompt_blocks, "MOST_PAIRS_ON_CPU", 96), mock.patch.object(buffers, "_SPARE_ENTRIES", 1):
        assert_same_as_forward(plain, engine, prompts(), num_return_sequences=2, max_new_tokens=11)
    engine.destroy()


@pytest.mark.parametrize(("name", "job"), cases(USUAL, [(name, job) for name in MODELS for job in JOBS]))
def test_logits(ranks, name, job):
    world, config = JOBS[job]
    ranks(world).run(_logits_match, MODELS[name](), config)


def _beams_match(config):
    plain, engine = models(config)
    ids = prompts(count=1)["input_ids"]
    options = {"do_sample": False, "top_k": None, "num_beams": 3, "num_return_sequences": 2}
    assert_same_as_generate(plain, engine, input_ids=torch.cat([ids, ids.flip(1)]), **options)
    engine.destroy()


@pytest.mark.parametrize("name", ["delta", *map(extended, ["window and sinks", "Qwen4", "DeepSeek V4", "GLM-5"])])
def test_beam_search(ranks, name):
    ranks(2).run(_beams_match, MODELS[name]())


def _shortest_prompts(config):
    plain, engine = models(config)
    batch = {"input_ids": torch.tensor([[0, 5], [7, 9]]), "attention_mask": torch.tensor([[0, 1], [1, 1]])}
    assert_same_as_forward(plain, engine, batch)
    assert_same_as_forward(plain, engine, {name: value[:1] for name, value in batch.items()})
    engine.destroy()


@pytest.mark.parametrize("name", ["Qwen4 with n-grams", *map(extended, ["Llama", "DeepSeek V4", "MiniMax M3"])])
def test_prompts_that_leave_a_rank_without_keys(ranks, name):
    ranks(2).run(_shortest_prompts, MODELS[name]())


def _images_match(family, stage):
    plain, engine = models(vlm(family, 3 if family == "qwen3_vl" else 2), ds_config(2, stage, tiled_mlp=19))
    samples = Samples(plain)
    documents = [samples.document(3, "image", 2, "image", 4), samples.document("image", 5)]
    if dist.get_rank() >= 2:  # This replica has no image, and must still gather the tower's weights.
        documents = [samples.document(6)]
    batch = collate_padded(documents, "left")
    del batch["labels"]
    assert_same_as_generate(plain, engine, **batch, num_return_sequences=2, max_new_tokens=4)
    engine.destroy()


@pytest.mark.parametrize(
    ("family", "stage", "world"),
    [("qwen3_vl", 0, 2), extended("qwen3_vl", 3, 4), extended("llava", 3, 4), extended("gemma3", 2, 2)],
)
def test_images(ranks, family, stage, world):
    ranks(world).run(_images_match, family, stage)


def _rotary_changes_in_one_replica():
    """Past its original length, Phi-3 drops its cache and reads everything again."""
    config = tiny("phi3", original_max_position_embeddings=12, max_position_embeddings=48)
    halves = config.hidden_size // config.num_attention_heads // 2
    factors = {"short_factor": [1.0] * halves, "long_factor": [3.0] * halves}
    config.rope_parameters |= {"rope_type": "longrope", "original_max_position_embeddings": 12, **factors}
    plain, engine = models(config, ds_config(2, 3), with_lora)
    length = 9 if dist.get_rank() < 2 else 3
    assert_same_as_generate(plain, engine, input_ids=torch.arange(3, 3 + length)[None], num_return_sequences=2)
    engine.destroy()


@pytest.mark.extended
def test_a_model_that_reads_its_prompt_again(ranks):
    ranks(4).run(_rotary_changes_in_one_replica)


def _refusal_or_exact(family):
    plain, engine = models(shrink(AutoConfig.for_model(family)), ds_config(tiled_mlp=True))
    try:
        assert_same_as_forward(plain, engine, prompts(count=2), max_new_tokens=5)
    except CannotShardGeneration as refusal:
        return refusal.reason
    finally:
        engine.destroy()
    return None


@pytest.mark.sweep
@pytest.mark.parametrize(
    "family", [family for family, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if verdicts().get(name) == EXACT]
)
def test_every_family_is_exact_or_refused(ranks, family):
    refusal = ranks(2).run(_refusal_or_exact, family)[0]
    if refusal:
        pytest.skip(refusal)


@torch.no_grad()
def _exact_after_an_image(family):
    """The reference is a plain forward of the whole row, with the new tokens as text."""
    plain, engine = models(vlm(family), ds_config(tiled_mlp=True))
    document = Samples(plain).document(3, "image", 4)
    del document["labels"]
    length = document["input_ids"].shape[1]
    got = sharded(engine, **document, **SAMPLING | WITH_LOGITS | {"max_new_tokens": 3, "suppress_tokens": range(16)})
    engine.destroy()
    whole = document | {"input_ids": got.sequences[:, :-1]}
    for name in document.keys() & {"token_type_ids", "mm_token_type_ids"}:
        whole[name] = torch.nn.functional.pad(document[name], (0, 2))
    expected = plain(**whole, use_cache=False).logits[0, length - 1 :].float()
    torch.testing.assert_close(torch.cat(got.logits), expected, rtol=1e-3, atol=1e-3 * expected.abs().max())


IMAGE_VERDICTS = json.loads((ROOT / "deepspeed_alst/models/structure/families.json").read_text())["image"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "family",
    [
        family
        for family, name in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items()
        if IMAGE_VERDICTS.get(name) == EXACT
    ],
)
def test_every_image_text_family_is_exact(ranks, family):
    ranks(2).run(_exact_after_an_image, family)
