"""Generation at full size on the mock, its sparse kernel in Triton's interpreter, and the budget beside an engine."""

import contextlib
from unittest import mock

import pytest
import torch

import deepspeed_alst
from benchmarks.real_models import real_config
from deepspeed_alst.models.sparse import cache
from deepspeed_alst.planner.command.estimate import Cluster, Estimator
from deepspeed_alst.planner.costs.prompt_costs import Sampling
from deepspeed_alst.planner.job.free_memory import free_on_card
from deepspeed_alst.verifier.ranks import Ranks
from mock_h100.card import card
from mock_h100.triton_tuning import take_first_configs
from mock_h100.values import SMALL, Values
from tests.cuda.jobs import GIB, README_CONFIG, K, on_card, row, run_as_first_rank, start_engine
from tests.decoding.generation import assert_same_as_forward, models
from tests.harness import ds_config
from tests.models.test_sparse import MODELS

ANSWERS = 16
NEW_TOKENS = 3


def _sample(config, length):
    """Returns the shape of the samples, and the bytes that were added while decoding and at the peak."""
    take_first_configs()
    held = []

    def note_memory(ids, scores):
        held.append(torch.cuda.memory_allocated())
        return scores

    with Values(SMALL, integer_limit=2 * ANSWERS * length):
        engine = start_engine(on_card(config), README_CONFIG)
        ids = row(length)["input_ids"].cuda()
        options = {"do_sample": True, "top_k": 0, "eos_token_id": None, "logits_processor": [note_memory]}
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        tokens = deepspeed_alst.generate(
            engine, ids, num_return_sequences=ANSWERS, max_new_tokens=NEW_TOKENS, **options
        )
    assert not card().null_launches and not card().refused_launches
    return tuple(tokens.shape), held[-1] - before, torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize(
    ("name", "sizes", "length"),
    [("Llama-8B", {}, K * K), ("Qwen3.5-9B", {"num_hidden_layers": 4}, 256 * K)],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sixteen_answers_to_a_long_prompt_take_the_predicted_memory(name, sizes, length):
    config = real_config(name, **sizes)
    shape, held, peak = run_as_first_rank(_sample, config, length)
    assert shape == (ANSWERS, length + NEW_TOKENS)
    estimator = Estimator(config, Cluster(8, 80 * GIB), sampling=Sampling(ANSWERS, NEW_TOKENS))
    predicted = estimator.generation(README_CONFIG, length, gathers_weights=False)
    added = predicted["KV cache"] + predicted["activations"]
    print(f"{name} holds {held / GIB:.1f} GiB, and peaks at {peak / GIB:.1f} GiB of a predicted {added / GIB:.1f}.")
    assert 0.95 * predicted["KV cache"] <= held
    assert 0.7 * added <= peak <= added + predicted["ZeRO buffers"]


def _in_interpreter():
    from deepspeed_alst.sparse import triton_kernel

    plain, engine = models(MODELS["DeepSeek V4"](), ds_config())
    batch = {"input_ids": torch.tensor([[0, 0, 5], [7, 9, 4]]), "attention_mask": torch.tensor([[0, 0, 1], [1, 1, 1]])}
    with mock.patch.object(cache, "kernel_for", return_value=triton_kernel) as chosen:
        assert_same_as_forward(plain, engine, batch, max_new_tokens=4)
    return chosen.call_count


def test_sparse_decoding_in_the_interpreter_on_a_rank_without_keys(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with contextlib.closing(Ranks(2)) as ranks:
        assert ranks.run(_in_interpreter, timeout=300) == [6, 6]


def _free_beside_an_engine():
    """Returns by how many GiB the free memory falls while a private pool is used, is idle, and has been given back."""
    device = torch.empty(1, device="cuda").device
    free = [free_on_card(device)]
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        kv_cache = torch.empty(8 * GIB, dtype=torch.uint8, device=device)
    free.append(free_on_card(device))
    del kv_cache
    free.append(free_on_card(device))
    del pool
    torch.cuda.empty_cache()
    free.append(free_on_card(device))
    return [round((free[0] - later) / GIB) for later in free[1:]]


def test_the_budget_sees_what_an_engine_takes_and_gives_back():
    assert run_as_first_rank(_free_beside_an_engine, ranks=1) == [8, 8, 0]
