"""Passes that change their plan before backward, and dropout under any plan."""

import copy
import functools
import random
from unittest import mock

import pytest
import torch

import deepspeed_alst
from deepspeed_alst.activations.plan import LayerPlan, Plan
from deepspeed_alst.models.forward.prepared import prepared_of
from deepspeed_alst.planner.job import budget
from deepspeed_alst.planner.measuring.ledger import Ledger
from tests.harness import (
    assert_close,
    batch,
    build,
    gradients,
    hybrid,
    oracle,
    oracle_loss,
    since,
    start_engine,
    tiny,
    weights,
    with_lora,
)
from tests.planner.test_budget import least_in, narrow, random_plan, unpinned


def _dropout_is_replayed():
    model = with_lora(build(tiny(num_hidden_layers=5, attention_dropout=0.2)), dropout=0.3).train()
    deepspeed_alst.prepare(model, unpinned())
    generator, rows = random.Random(1), batch(1, 21)

    def gradients_under(plan):
        with mock.patch.object(budget.Budget, "plan", lambda *_: plan):
            torch.manual_seed(0)
            return {name: grad for name, grad in gradients(model, model(**rows).loss).items() if grad is not None}

    for _ in range(4):
        plan = random_plan(generator, 5, offloads=False)
        plain = Plan(tuple(LayerPlan(keep.everything) for keep in plan.layers), plan.tiling)
        assert_close(gradients_under(plan), gradients_under(plain), 1e-5)
    # A kept graph that is gone is made again with the same masks.
    with mock.patch.object(budget.Budget, "plan", lambda *_: plan.with_all(LayerPlan(everything=True))):
        loss = model(**rows).loss
    trained = [param for param in model.parameters() if param.requires_grad]
    from_kept_graph = torch.autograd.grad(loss, trained, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, trained, retain_graph=True), from_kept_graph)


def test_dropout_is_replayed(ranks):
    ranks(2).run(_dropout_is_replayed)


def _several_passes(lengths, factor, model, section):
    """Nothing tells the first pass that others follow. The budget is `factor` times what the longest needs alone."""
    plain = build(model)
    model = copy.deepcopy(plain)
    batches = [batch(1, length, seed) for seed, length in enumerate(lengths)]
    deepspeed_alst.prepare(model, unpinned(activation_memory=1, **section))
    with pytest.raises(ValueError, match="needs at least") as refusal:
        model(**batch(1, max(lengths)))
    limit = int(factor * least_in(refusal))
    deepspeed_alst.prepare(model, unpinned(activation_memory=limit, **section))
    with Ledger("cpu") as ledger:
        loss = sum(model(**rows).loss * (length - 1) for rows, length in zip(batches, lengths, strict=True))
        (loss / (sum(lengths) - len(lengths))).backward()
    assert ledger.peak <= limit, (ledger.peak, limit)
    got = {name: weight.grad for name, weight in model.named_parameters()}
    for grad in got.values():
        torch.distributed.all_reduce(grad)
    assert_close(got, gradients(plain, oracle_loss(plain, batches)))


@pytest.mark.parametrize(
    ("lengths", "factor", "family", "offloads"),
    [
        ((128, 1024), 1.4, "llama", False),
        pytest.param((256, 2048), 1.4, "llama", False, marks=pytest.mark.extended),
        pytest.param((2048, 256), 1.4, "llama", False, marks=pytest.mark.extended),
        pytest.param((512, 512), 7, "llama", False, marks=pytest.mark.extended),
        ((600, 600, 600), 1.7, "llama", True),
        ((512, 512), 2, "hybrid", False),
    ],
    ids=str,
)
def test_earlier_passes_free_memory_for_later_ones(ranks, tmp_path, lengths, factor, family, offloads):
    section = {"activation_offload": {"device": "auto", "nvme_path": str(tmp_path)}} if offloads else {}
    ranks(2).run(_several_passes, lengths, factor, hybrid() if family == "hybrid" else narrow(), section)


def _changed_plans(model, stage, folder, seed):
    """A pass changes from any plan to any that is within its reach, and then again."""
    generator, plain = random.Random(seed), build(model)
    config = unpinned(stage, activation_offload={"device": "auto", "nvme_path": folder})
    prepared, start = copy.deepcopy(plain), weights(plain)
    steps = [[batch(2, seed=step)] for step in range(2)]
    engine = start_engine(prepared, config)
    for (rows,) in steps:
        plan = random_plan(generator, model.num_hidden_layers)
        with mock.patch.multiple(budget.Budget, plan=lambda *_, plan=plan: plan, track=mock.Mock()):
            loss = engine(**rows).loss
            replan = budget.Budget.track.call_args.args[1]
        for _ in range(2):
            plan = random_plan(generator, model.num_hidden_layers).reachable_from(plan)
            replan(plan)
        engine.backward(loss)
        engine.step()
    assert_close(since(start, prepared), oracle(plain, steps)[0])
    engine.destroy()


@pytest.mark.parametrize(
    ("family", "stage", "seed"),
    [
        ("llama", 3, 0),
        ("hybrid", 3, 0),
        pytest.param("gpt_oss", 2, 1, marks=pytest.mark.extended),
        pytest.param("llama", 3, 1, marks=pytest.mark.extended),
        pytest.param("gpt_oss", 2, 0, marks=pytest.mark.extended),
        pytest.param("hybrid", 3, 1, marks=pytest.mark.extended),
    ],
)
def test_a_pass_that_changes_its_plan_gives_the_oracle_s_update(ranks, tmp_path, family, stage, seed):
    ranks(2).run(_changed_plans, hybrid() if family == "hybrid" else tiny(family, 4), stage, str(tmp_path), seed)


def _with_dropout_under_budgets(length, adapt):
    """Returns the plans. The same seed gives the same gradients under each."""
    plain = build(narrow(attention_dropout=0.2)).train()
    plain = adapt(plain) if adapt else plain
    deepspeed_alst.prepare(
        plain, unpinned(activation_memory=1, tiled_mlp=True, tiled_loss=True, attention_head_chunks="auto")
    )
    with pytest.raises(ValueError, match="needs at least") as refusal:
        plain(**batch(1, length))
    results, plans = [], []
    for limit in ("auto", int(1.1 * least_in(refusal)), least_in(refusal)):
        deepspeed_alst.prepare(plain, unpinned(activation_memory=limit))
        torch.manual_seed(0)
        grads = gradients(plain, plain(**batch(1, length)).loss)
        results.append({name: grad for name, grad in grads.items() if grad is not None})
        plans.append(prepared_of(plain).planner._plan)
        assert_close(results[-1], results[0], 1e-5)
    return plans


@pytest.mark.parametrize(
    "adapt",
    [None, pytest.param(functools.partial(with_lora, dropout=0.3), marks=pytest.mark.extended)],
    ids=["attention", "lora"],
)
def test_dropout_masks_do_not_follow_the_budget(ranks, adapt):
    ample, middle, least = ranks(2).run(_with_dropout_under_budgets, 600, adapt)[0]
    assert ample.layers[0].everything and not middle.layers[0].everything and least != middle


def _dropout_beyond_one_tile():
    model = build(narrow(attention_dropout=0.2)).train()
    deepspeed_alst.prepare(model, unpinned(activation_memory=1))
    with pytest.raises(ValueError, match="needs at least") as refusal:
        model(**batch(1, 600))
    deepspeed_alst.prepare(model, unpinned(activation_memory=least_in(refusal)))
    with pytest.warns(match="dropout masks of this batch depend on the free memory"):
        model(**batch(1, 600))
    deepspeed_alst.prepare(model, unpinned())
    with mock.patch("deepspeed_alst.planner.costs.layer_costs.tile_tokens", lambda *_: 16):
        model(**batch(1, 40))
    assert not any(keep.everything for keep in prepared_of(model).planner._plan.layers)


def test_with_dropout_tiles_change_only_as_a_last_resort_and_with_a_warning(ranks):
    ranks(2).run(_dropout_beyond_one_tile)
