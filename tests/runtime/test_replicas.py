"""Tests that replicas wait for each other only where ZeRO makes them, and that all still learn of a fault."""

from unittest import mock

import pytest
import torch

from deepspeed_alst.parallel import collectives
from tests.cases import extended
from tests.harness import batch, build, ds_config, fails_everywhere, start_engine, tiny, train

MICRO_BATCHES = 3


def _meetings(stage):
    """Counts the checks that all ranks take part in, in each forward pass of a step."""
    engine = start_engine(build(tiny(layers=1)), ds_config(1, stage, MICRO_BATCHES))
    counts = []

    def count_meetings(*hook_arguments):
        groups = [call.args[1] for call in spy.call_args_list]
        counts.append(sum(group.size > 1 for group in groups))

    with mock.patch.object(collectives, "gather_ints", side_effect=collectives.gather_ints) as spy:
        engine.module.register_forward_pre_hook(lambda *hook_arguments: spy.reset_mock())
        engine.module.register_forward_hook(count_meetings)
        train(engine, [batch(length=5, seed=seed) for seed in range(2 * MICRO_BATCHES)])
    engine.destroy()
    return counts


@pytest.mark.parametrize(("stage", "expected"), [extended(0, [0, 0, 2]), (1, [0, 0, 2]), (2, [2, 2, 2])])
def test_below_zero_2_replicas_meet_in_a_step_s_last_micro_batch(ranks, stage, expected):
    assert ranks(2).run(_meetings, stage) == [expected] * 2


def _with_a_fault(fault, size):
    """The second replica's second micro-batch is the bad one."""
    model = build(tiny(layers=1))
    batches = [batch(length=5, seed=seed) for seed in range(2 * MICRO_BATCHES)]
    batches[3]["input_ids"][0, 2] = 10**6 if fault == "input" else 1
    with torch.no_grad():
        model.get_input_embeddings().weight[1] = torch.nan
    train(start_engine(model, ds_config(size, 1, MICRO_BATCHES)), batches)


@pytest.mark.parametrize(
    ("fault", "size", "message"),
    [
        ("input", 1, "outside the model's vocabulary"),
        extended("loss", 1, "NaN or infinite at step 1 on rank 1"),
        ("loss", 2, "NaN or infinite at step 1 on rank 2"),
    ],
)
def test_a_fault_inside_a_step_reaches_every_rank(ranks, fault, size, message):
    fails_everywhere(ranks(2 * size), message, _with_a_fault, fault, size)
