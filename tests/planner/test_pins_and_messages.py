"""A key that is set pins its choice, and the planner says what it does or cannot do."""

import copy
import functools
import logging
from unittest import mock

import pytest
import torch

import deepspeed_alst
from deepspeed_alst.activations.plan import NOT_STORED, LayerPlan, Place, Plan, Tiling
from deepspeed_alst.config import read_settings
from deepspeed_alst.models.forward.prepared import prepared_of
from deepspeed_alst.planner.job import budget
from deepspeed_alst.planner.search.plan_search import ample_plan
from tests.harness import (
    assert_close,
    batch,
    build,
    fails_everywhere,
    gradients,
    matches_oracle,
    tiny,
)
from tests.planner.test_budget import unpinned

ON_HOST = LayerPlan(input_place=Place.HOST, attention_place=Place.HOST)


@pytest.mark.parametrize(
    ("section", "keep"),
    [
        ({}, LayerPlan(everything=True)),
        ({"tiled_mlp": False, "tiled_loss": 7, "activation_offload": {"device": "auto"}}, LayerPlan(everything=True)),
        ({"activation_checkpointing": True}, LayerPlan()),
        ({"keep_attention_output": True}, LayerPlan()),
        ({"tiled_mlp": 5}, LayerPlan()),
        ({"keep_attention_output": False}, LayerPlan(attention_from=NOT_STORED)),
        ({"activation_offload": {"device": "cpu"}}, ON_HOST),
    ],
    ids=str,
)
def test_keys_pin_their_choice(section, keep):
    assert ample_plan(read_settings(unpinned(**section)), 3).layers == (keep,) * 3


def _first_plan(section):
    model = build(tiny())
    deepspeed_alst.prepare(model, unpinned(**section))
    model(**batch())
    return prepared_of(model).planner._plan


def test_a_job_follows_the_pinned_keys(ranks):
    assert ranks(2).run(_first_plan, {"activation_offload": {"device": "cpu"}})[0].layers == (ON_HOST,) * 2


def test_a_batch_that_no_plan_fits_is_refused_on_every_rank(ranks):
    config = unpinned(activation_memory="1KB", keep_attention_output=True)
    message = "leaves 1,024. In sequence_parallel, raise activation_memory, remove keep_attention_output, set"
    fails_everywhere(ranks(2), message, matches_oracle, [batch()], config)


def _logged_plans():
    model = build(tiny(layers=3))
    deepspeed_alst.prepare(model, unpinned(activation_memory="4MB"))
    with mock.patch.object(logging.getLogger("deepspeed_alst"), "info") as info:
        for length in (9, 11, 700, 700, 9):
            model(**batch(1, length)).loss.backward()
    return [call.args[1] for call in info.call_args_list if "Activations" in call.args[0]]


def test_the_first_rank_logs_the_plan_when_it_changes(ranks):
    first, second = ranks(2).run(_logged_plans)
    assert [line.startswith("3 of 3") for line in first] == [True, False, True]
    assert not second


def _with_a_hook_between_layers():
    plain = build(tiny(layers=3))
    plain.model.layers[0].register_forward_hook(lambda _, args, out: out.mul_(2))
    model = copy.deepcopy(plain)
    deepspeed_alst.prepare(model, unpinned())
    rebuilding = Plan((LayerPlan(), LayerPlan(input_from=2), LayerPlan(input_from=2)), Tiling(5, 5, None))
    with mock.patch.object(budget.Budget, "plan", lambda *_: rebuilding), pytest.warns(match="kept and not rebuilt"):
        got = gradients(model, model(**batch()).loss, summed=True)
    assert_close(got, gradients(plain, plain(**batch()).loss))


def test_an_input_that_cannot_be_rebuilt_is_kept_with_a_warning(ranks):
    ranks(2).run(_with_a_hook_between_layers)


def _with_code_that_cannot_be_measured():
    def run(**section):
        model = build(tiny())
        deepspeed_alst.prepare(model, unpinned(**section))
        model.model.scale = torch.ones(64)  # It is no buffer, so it stays on its device.
        model.model.layers[0].mlp.forward = functools.partial(torch.mul, other=model.model.scale)
        with mock.patch.object(budget, "free_on_host", lambda: 2 * 10**6):
            model(**batch())

    with pytest.warns(match="memory cannot be predicted"):
        run()
    with pytest.raises(ValueError, match="memory cannot be predicted"):
        run(activation_memory=10**6)


def test_a_model_that_cannot_be_measured_gets_a_warning_or_with_a_size_a_refusal(ranks):
    ranks(2).run(_with_code_that_cannot_be_measured)
