"""The planner's predictions match CUDA's allocator, at full size."""

from unittest import mock

import pytest
import torch

from benchmarks.real_models import real_config
from deepspeed_alst.activations.plan import Place
from deepspeed_alst.models.loading.lora import Lora
from deepspeed_alst.planner.costs.zero_states import WeightCounts, ZeroStates
from deepspeed_alst.planner.job import budget
from deepspeed_alst.planner.job.free_memory import free_on_card
from mock_h100.card import card
from mock_h100.values import SMALL, Values
from tests.cuda.jobs import (
    GIB,
    README_CONFIG,
    K,
    assert_predicted,
    on_card,
    recorded_steps,
    row,
    run_as_first_rank,
    start_engine,
    train,
    with_sections,
)
from tests.trees import answers_to_one_prompt

OFFLOAD = {"activation_offload": {"device": "auto"}}


def _steps(name, layers, tokens, config, lora):
    """Returns the second step's record, the most that ZeRO's formulas allow between steps, and the pinned bytes."""
    model = on_card(real_config(name, num_hidden_layers=layers))
    if lora:
        model = Lora(16).applied_to(model).bfloat16()
    states = ZeroStates(WeightCounts.of(model), config, 8, config["sequence_parallel"]["size"])
    card().lag = 1000  # Blocks that another stream still uses then come back late, as on a busy card.
    with mock.patch.object(budget, "free_on_host", lambda: 1900 * GIB):
        record = train(model, config, [row(64), row(tokens)])[-1]
    return record, sum(states.memory()["device"].values()), card().pinned_bytes


def case(label, name, layers, tokens, expected, lora=False, **sections):
    return pytest.param(name, layers, tokens, with_sections(**sections), lora, expected, id=label)


@pytest.mark.parametrize(
    ("name", "layers", "tokens", "config", "lora", "expected"),
    [
        case("graphs", "Llama-8B", 32, 32 * K, "32 of 32 layers keep everything"),
        case("rebuilt inputs", "Llama-8B", 32, 1024 * K, "reruns of a layer"),
        case("ZeRO-2", "Llama-8B", 8, 512 * K, "wait on the device", zero_optimization={"stage": 2}),
        case("LoRA", "Llama-8B", 8, 512 * K, "wait on the device", lora=True),
        case("ring", "Llama-8B", 8, 512 * K, "wait on the device", sequence_parallel={"ring_size": 2}),
        case("offload", "Llama-8B", 8, 2048 * K, "in host", sequence_parallel={**OFFLOAD, "activation_memory": "28GB"}),
        case("small tiles", "Llama-8B", 8, 2048 * K, "tiles are", sequence_parallel={"activation_memory": "22GB"}),
        case("sinks and experts", "gpt-oss-120b", 4, 256 * K, "layers keep everything"),
    ],
)
def test_a_step_allocates_what_was_predicted(name, layers, tokens, config, lora, expected):
    record, most_between_steps, pinned = run_as_first_rank(_steps, name, layers, tokens, config, lora)
    assert expected in str(record.plan)
    assert_predicted(record)
    assert record.before <= most_between_steps
    assert pinned == pytest.approx(record.predicted.host, rel=0.05, abs=GIB / 4)


def _with_a_shared_prompt(name, layers):
    model = on_card(real_config(name, num_hidden_layers=layers))
    config = with_sections(sequence_parallel={"activation_checkpointing": True})
    ids = answers_to_one_prompt(128 * K, 16, K)["input_ids"]
    # The first rank holds only the prompt. It is labelled, as the plan is made for a rank that runs the head.
    return train(model, config, [row(64), {"input_ids": ids, "labels": ids}])[-1]


@pytest.mark.parametrize(("name", "layers"), [("Llama-8B", 8), ("gpt-oss-120b", 2)])
def test_a_step_with_a_shared_prompt_allocates_what_was_predicted(name, layers):
    assert_predicted(run_as_first_rank(_with_a_shared_prompt, name, layers))


def _two_passes(lengths):
    with Values(SMALL), recorded_steps() as records:
        engine = start_engine(on_card(real_config("Llama-8B", num_hidden_layers=16)), README_CONFIG)
        engine.backward(sum(engine(**row(length)).loss for length in lengths))
        engine.step()
    return records, torch.cuda.memory_stats()["num_ooms"]


def test_a_pass_that_has_filled_the_card_makes_room_for_another():
    (first, second), failures = run_as_first_rank(_two_passes, [128 * K, 256 * K])
    assert first.predicted.held > 40 * GIB
    assert second.before < first.before + first.predicted.held / 2
    assert failures == 0


def _with_offloaded_adam(host):
    """A rank has `host` bytes free beyond what its moments will take."""
    zero = {"offload_optimizer": {"device": "cpu"}}
    config = with_sections(zero_optimization=zero, sequence_parallel={**OFFLOAD, "activation_memory": "16GB"})
    model = on_card(real_config("Llama-8B", num_hidden_layers=6, vocab_size=32000))
    moments = 8 * WeightCounts.of(model).trained / 8
    with mock.patch.object(budget, "free_on_host", lambda: 8 * (host + moments)):
        (record,) = train(model, config, [row(1024 * K)])
    return record


def test_offloaded_activations_leave_room_for_the_moments_of_an_offloaded_adam():
    record = run_as_first_rank(_with_offloaded_adam, 3.5 * GIB)
    assert any(Place.HOST in (keep.input_place, keep.attention_place) for keep in record.plan.layers)
    assert 2 * GIB < record.predicted.host <= 3.5 * GIB


def _free_around_a_cached_block():
    device = torch.device("cuda", 0)
    torch.empty(1, device=device)  # The allocator starts.
    before = free_on_card(device)
    block = torch.empty(GIB, dtype=torch.uint8, device=device)
    taken = free_on_card(device)
    del block
    return before - taken, before - free_on_card(device)


def test_a_card_s_cached_blocks_count_as_free():
    assert run_as_first_rank(_free_around_a_cached_block) == (GIB, 0)
