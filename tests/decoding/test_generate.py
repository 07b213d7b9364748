"""`deepspeed_alst.generate` takes the arguments of `model.generate`, shares its work, and fails on all ranks."""

import gc
import weakref
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils.flop_counter import FlopCounterMode

import deepspeed_alst
from deepspeed_alst.decoding.attention import KVCache
from tests.decoding.generation import SAMPLING, assert_same_as_generate, models, prompts, sharded
from tests.harness import assert_close, batch, build, ds_config, oracle, pair, since, tiny, train, weights, with_lora


class Recorder(transformers.generation.BaseStreamer):
    def __init__(self):
        self.pieces = []

    def put(self, value):
        self.pieces.append(value.tolist())

    def end(self):
        self.pieces.append("end")


def odd_tokens_only(ids, scores):
    return scores.index_fill(1, torch.arange(0, scores.shape[1], 2), -torch.inf)


def after_a_multiple_of_three(ids, scores, **kwargs):
    return ids[:, -1] % 3 == 0


def _arguments_work():
    plain, engine = models(tiny(use_cache=False), adapt=with_lora)
    rows = prompts()
    hooks = {"logits_processor": [odd_tokens_only], "stopping_criteria": [after_a_multiple_of_three]}
    streamer = Recorder()
    got = assert_same_as_generate(plain, engine, **rows, **hooks, num_return_sequences=3, streamer=streamer)
    length = rows["input_ids"].shape[1]
    own_pieces = [got.sequences[:, :length].tolist(), *got.sequences[:, length:].T.tolist(), "end"]
    assert streamer.pieces == own_pieces * 2  # The plain model streams second.

    assert_same_as_generate(plain, engine, **rows, temperature=0.7, top_p=0.8, repetition_penalty=1.3, eos_token_id=5)
    assert_same_as_generate(plain, engine, **rows, do_sample=False, use_cache=True, cache_implementation="static")
    embeddings = plain.get_input_embeddings()(rows["input_ids"]).detach()
    assert_same_as_generate(plain, engine, inputs_embeds=embeddings, attention_mask=rows["attention_mask"])
    engine.module.generation_config = transformers.GenerationConfig(max_new_tokens=2, pad_token_id=0)
    assert deepspeed_alst.generate(engine, **rows).shape[1] == length + 2
    config = transformers.GenerationConfig(max_new_tokens=3, pad_token_id=0)
    ids = rows["input_ids"][:1, -4:]
    assert torch.equal(deepspeed_alst.generate(engine, ids, config), plain.generate(ids, generation_config=config))
    engine.destroy()


def test_processors_criteria_streamers_and_options(ranks):
    ranks(2).run(_arguments_work)


def _replicas_stop_apart_and_train_on():
    plain, engine = models(tiny(), ds_config(2, 3, tiled_mlp=19))
    replica, start = dist.get_rank() // 2, weights(plain)
    steps = [[batch(seed=0), batch(seed=1)], [batch(seed=2), batch(seed=3)]]
    for step in steps:
        rows, seen = prompts(replica, count=2 + replica), []
        with engine.module.register_forward_hook(lambda module, args, output, seen=seen: seen.append(output.logits)):
            assert_same_as_generate(plain, engine, replica, **rows, max_new_tokens=1 + 4 * replica)
        assert len(seen) == 1 + 4 * replica
        assert not any(weight.numel() for weight in engine.parameters())
        train(engine, step)
        oracle(plain, [step])
    assert_close(since(start, engine.module), since(start, plain))
    engine.destroy()


def test_under_zero_3_replicas_stop_at_different_times(ranks):
    ranks(4).run(_replicas_stop_apart_and_train_on)


def _work_and_cache(size):
    _, model = pair(size, tiny(num_key_value_heads=1), tiled_mlp=True)
    arguments = SAMPLING | {"input_ids": batch(length=600)["input_ids"], "num_return_sequences": 8, "max_new_tokens": 5}
    deepspeed_alst.generate(model.eval(), **arguments | {"max_new_tokens": 2})  # The first call checks the model.
    caches = []

    def new_cache(rows):
        caches.append(KVCache(rows))
        return caches[-1]

    with (
        mock.patch("deepspeed_alst.models.points.attention.KVCache", new_cache),
        FlopCounterMode(display=False) as work,
    ):
        deepspeed_alst.generate(model, **arguments)
    return work.get_total_flops(), len(caches[0]._prompts), len(caches[0]._generated)


def test_a_rank_has_half_of_the_work_and_of_the_cache_and_the_prompt_is_held_once(ranks):
    (flops, prompt_keys, steps), *_ = ranks(2).run(_work_and_cache, 1)
    assert (prompt_keys, steps) == (600, 4)
    for own_flops, *own_cache in ranks(2).run(_work_and_cache, 2):
        assert own_flops <= 0.6 * flops
        assert own_cache == [300, 2]


def _window_and_freeing():
    _, model = pair(2, tiny("mistral", sliding_window=6), tiled_mlp=True)
    caches = []

    def new_cache(rows):
        cache = KVCache(rows)
        caches.append(weakref.ref(cache))
        return cache

    def check_sizes(ids, scores):
        cache = caches[0]()
        assert len(cache._prompts) <= 5 and (cache._generated is None or len(cache._generated) <= 3)
        return scores

    gc.disable()
    try:
        with mock.patch("deepspeed_alst.models.points.attention.KVCache", new_cache):
            arguments = SAMPLING | {"max_new_tokens": 12, "logits_processor": [check_sizes]}
            result = deepspeed_alst.generate(model.eval(), batch(length=60)["input_ids"], **arguments)
        assert result.shape == (1, 72)
        assert not any(cache() for cache in caches)
    finally:
        gc.enable()


def test_a_window_keeps_only_its_keys_and_the_cache_is_freed_at_once(ranks):
    ranks(2).run(_window_and_freeing)


def fails_on_rank_1(ids, scores):
    if dist.get_rank() == 1 and ids.shape[1] > 6:
        raise OSError("The grammar is gone.")
    return scores


def favours_the_rank(ids, scores):
    return scores.index_fill(1, torch.tensor([3 + dist.get_rank()]), 1e4)


def stops_on_rank_0(ids, scores, **kwargs):
    return torch.full((len(ids),), dist.get_rank() == 0)


def _faults(stage):
    plain, engine = models(tiny(), ds_config(2, stage))
    ids = torch.arange(3, 8)[None]
    faults = {
        "The grammar is gone": {"logits_processor": [fails_on_rank_1]},
        "picked different tokens": {"logits_processor": [favours_the_rank]},
        "Give every rank": {"logits_processor": [favours_the_rank], "max_new_tokens": 1},
        "calls the model": {"logits_processor": [lambda ids, scores: scores + engine(input_ids=ids).logits[:, -1]]},
        "stopped at different": {"stopping_criteria": [stops_on_rank_0]},
        "different batches": {"input_ids": ids + dist.get_rank()},
        "not used by the model": {"max_new_token": 3},
        "padded on the right": {"attention_mask": torch.tensor([[1, 1, 1, 1, 0]])},
        "position_ids": {"position_ids": torch.tensor([[0, 1, 0, 1, 2]])},
        "has holes": {"attention_mask": torch.tensor([[1, 0, 1, 1, 1]])},
        "assistant_model": {"assistant_model": plain},
        "assisted generation": {"prompt_lookup_num_tokens": 2},
        "past_key_values": {"past_key_values": transformers.DynamicCache()},
        "guidance_scale": {"guidance_scale": 2.0},
        "max_time": {"max_time": 5.0},
        "quantized": {"cache_implementation": "quantized"},
        "output_hidden_states": {"output_hidden_states": True},
    }
    for message, arguments in faults.items():
        if dist.get_rank() >= 2:  # This replica is sound, and must not be left waiting.
            arguments = {}
        with pytest.raises((ValueError, OSError), match=message):
            sharded(engine, **SAMPLING | {"input_ids": ids} | arguments)
    assert_same_as_generate(plain, engine, input_ids=ids)
    engine.destroy()


@pytest.mark.parametrize(("world", "stage"), [(2, 0), pytest.param(4, 3, marks=pytest.mark.extended)])
def test_faults_reach_every_rank_and_leave_the_model_usable(ranks, world, stage):
    ranks(world).run(_faults, stage, timeout=120)


def _refused_models():
    ids = torch.arange(3, 8)[None]
    _, model = pair(2, tiny(attention_dropout=0.1))
    with pytest.raises(ValueError, match=r"random numbers.*model\.eval"):
        deepspeed_alst.generate(model.train(), ids, max_new_tokens=2)
    tuned = peft.get_peft_model(build(tiny()), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    deepspeed_alst.prepare(tuned, ds_config())
    with pytest.raises(ValueError, match="learns a prompt"):
        deepspeed_alst.generate(tuned, ids, max_new_tokens=2)
    with pytest.raises(ValueError, match="not prepared"):
        deepspeed_alst.generate(build(tiny()), ids)


def test_models_that_cannot_be_exact_are_refused(ranks):
    ranks(2).run(_refused_models)
