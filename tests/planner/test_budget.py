"""Every plan is exact, and a budget holds."""

import copy
import functools
import logging
import random
import re
import warnings
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import deepspeed_alst
from deepspeed_alst.activations.plan import FORWARD, NEVER, Keep, Place, Plan, Tiling
from deepspeed_alst.attention.sharded import Attention
from deepspeed_alst.models.forward.prepared import prepared_of
from deepspeed_alst.planner import budget, live_model
from deepspeed_alst.planner.ledger import Ledger
from tests.harness import (
    assert_close,
    batch,
    build,
    ds_config,
    fails_everywhere,
    gradients,
    hybrid,
    matches_oracle,
    oracle,
    oracle_loss,
    since,
    start_engine,
    tiny,
    train,
    weights,
    with_lora,
)

LAYERS, TOKENS = 6, 768


def unpinned(stage=2, size=2, accumulate=1, **section):
    config = ds_config(size, stage, accumulate, top={"zero_optimization": {"stage": stage, "reduce_bucket_size": 5000}})
    config["zero_optimization"] |= {"stage3_param_persistence_threshold": 0}
    return config | {"sequence_parallel": {"size": size, **section}}


def narrow(**options):
    return tiny(num_hidden_layers=LAYERS, hidden_size=32, intermediate_size=96, head_dim=8, **options)


def least_in(refusal):
    return int(re.search(r"at least ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))


def random_plan(generator, count, spills=True):
    """Any mixture, also such as the search would not take."""
    keeps, first_graph = [], generator.choice([count, count, generator.randrange(count)])
    for at in range(first_graph):
        stores = FORWARD if not at else generator.choice([FORWARD, *range(at, count)])
        attention = generator.choice([FORWARD, NEVER, generator.randrange(at, count)])
        keeps.append(Keep(False, stores, attention, *generator.choices(list(Place)[: 3 if spills else 1], k=2)))
    return Plan((*keeps, *[Keep(True)] * (count - first_graph)), Tiling(generator.choice([3, 99]), 4, None))


def _random_plans(config, model, adapt=None, batches=None):
    generator = random.Random(0)
    with mock.patch.object(budget.Budget, "plan", lambda *_: random_plan(generator, model.num_hidden_layers)):
        batches = batches or [batch(2, seed=seed, documents=[5, 9, 3]) for seed in range(4)]
        matches_oracle(batches, config, model, adapt)


@pytest.mark.parametrize(
    ("stage", "family", "adapt", "section"),
    [
        (0, "llama", None, {"ring_size": 2}),
        (2, "gpt_oss", None, {}),
        (3, "llama", None, {}),
        (3, "mixtral", with_lora, {}),
        (3, "hybrid", None, {}),
        (3, "llama", None, {"size": 1}),
    ],
)
def test_every_plan_gives_the_oracle_s_update(ranks, tmp_path, stage, family, adapt, section):
    config = unpinned(stage, accumulate=2, activation_offload={"device": "auto", "nvme_path": str(tmp_path)}, **section)
    batches = [batch(1, 8 + 9 * (seed % 2), seed) for seed in range(8)] if "size" in section else None
    ranks(2).run(_random_plans, config, hybrid() if family == "hybrid" else tiny(family, 4), adapt, batches)


def _steps(config, passes=1, steps=2, tokens=TOKENS, oracle_too=False):
    """Each step's peak before the optimizer's update, its calls of attention and of an MLP, and its plan."""
    plain = build(narrow())
    model, start, results, calls = copy.deepcopy(plain), weights(plain), [], []
    engine, rows = start_engine(model, config), [batch(1, tokens, seed) for seed in range(passes)]
    model.model.layers[0].mlp.act_fn.register_forward_hook(
        lambda _, args, out: calls.append(out.numel() // 96 * out.is_cpu)
    )
    micro_batches = engine.gradient_accumulation_steps()
    for _ in range(steps):
        spy = mock.patch.object(Attention, "forward", autospec=True, side_effect=Attention.forward)
        calls.clear()
        with Ledger("cpu") as ledger, spy as attend, warnings.catch_warnings(action="ignore"):
            for last in reversed(range(micro_batches)):
                engine.backward(sum(engine(**each).loss for each in rows) / passes)
                attentions = attend.call_count
                attend.reset_mock()
                if last:
                    engine.step()
        engine.step()
        plan = prepared_of(model).planner._plan
        results.append({"peak": ledger.peak, "attentions": attentions, "tokens": sum(calls), "plan": plan})
    if oracle_too:
        assert_close(since(start, model), oracle(plain, [rows] * steps, oracle_loss)[0])
    engine.destroy()
    return results


def _needed(config, **options):
    config = {**config, "sequence_parallel": {**config["sequence_parallel"], "activation_memory": 1}}
    with pytest.raises(ValueError, match="raise activation_memory") as refusal:
        _steps(config, **options)
    return least_in(refusal)


def _down_the_ladder(folder):
    ample = _steps(unpinned(), steps=2)[1]
    assert (ample["attentions"], ample["tokens"]) == (LAYERS, TOKENS / 2), ample
    least, plans = _needed(unpinned()), []
    disk = {"activation_offload": {"device": "auto", "nvme_path": folder}}
    for limit, more in ((ample["peak"] // 2, {}), (int(least * 1.04), {}), (least, {}), (least, disk)):
        last = _steps(unpinned(activation_memory=limit, **more), steps=3, oracle_too=not plans or bool(more))[2]
        assert 0.7 * limit < last["peak"] <= limit, (limit, last)
        plans.append(last["plan"].layers)
    some_graphs, middle, leanest, spilling = plans
    assert some_graphs[-1].everything and not some_graphs[0].everything
    assert {keep.attention_from == FORWARD for keep in middle} == {True, False}
    assert all(keep.attention_from != FORWARD for keep in leanest)
    assert any(keep.input_from != FORWARD for keep in leanest)
    assert spilling[0].spills and not any(Place.HOST in (keep.input_place, keep.attention_place) for keep in spilling)


def test_each_budget_holds_and_is_used(ranks, tmp_path):
    ranks(2).run(_down_the_ladder, str(tmp_path), timeout=400)


def _holds(stage, passes, accumulate):
    config = unpinned(stage, accumulate=accumulate)
    limit = int(_needed(config) * (1.9 if passes > 1 else 1.3))
    config["sequence_parallel"]["activation_memory"] = limit
    peaks = [step["peak"] for step in _steps(config, passes, oracle_too=passes > 1)]
    assert max(peaks) <= limit, (limit, peaks)


@pytest.mark.parametrize(
    ("stage", "passes", "accumulate"),
    [(3, 2, 1), (2, 1, 2), *(pytest.param(*each, marks=pytest.mark.extended) for each in [(2, 2, 1), (0, 1, 2)])],
)
def test_a_budget_holds_with_two_passes_and_with_accumulation(ranks, stage, passes, accumulate):
    ranks(2).run(_holds, stage, passes, accumulate, timeout=400)


def _replicas_of_unequal_length():
    """One replica would keep everything, and the other must rebuild. Rank 1 also sees less free memory."""
    model, config = narrow(), unpinned(3, size=1)
    plans, rank = [], torch.distributed.get_rank()
    free = 2 * _needed(config, tokens=600) * 1.15 / budget._HOST_SHARE  # of the node
    real = budget.Budget.plan
    with (
        mock.patch.object(budget, "free_on_host", lambda: free if rank else 1e12),
        mock.patch.object(budget.Budget, "plan", lambda *args: plans.append(real(*args)) or plans[-1]),
    ):
        matches_oracle([batch(1, length, seed) for seed, length in enumerate([600, 9, 9, 600])], config, model)
    assert any(keep.input_from != FORWARD for keep in plans[-1].layers)
    return plans


def test_ranks_agree_on_the_plan(ranks):
    first, second = ranks(2).run(_replicas_of_unequal_length, timeout=400)
    assert first == second


def _with_a_hungrier_kernel_on_one_rank():
    """Rank 1 stands for a node that lacks a fused kernel, and has fewer neighbours."""
    plain, rank = build(narrow()), torch.distributed.get_rank()
    config = unpinned(3, size=1, activation_memory=3 * _needed(unpinned(3, size=1), tokens=600))
    for layer in plain.model.layers if rank else ():
        layer.mlp.act_fn.forward = lambda gate: gate * gate.sigmoid() * torch.ones_like(gate) * torch.ones_like(gate)
    engine = start_engine(plain, config)
    engine.mpu.ranks_on_node = 8 - 4 * rank
    engine.backward(engine(**batch(1, 600)).loss)
    engine.destroy()
    return prepared_of(plain).planner._plan


def test_ranks_with_other_kernels_agree_on_the_plan(ranks):
    first, second = ranks(2).run(_with_a_hungrier_kernel_on_one_rank)
    assert first == second


def _free_before_and_after_the_first_update(zero):
    model, supplies = build(tiny()), []
    config = ds_config(2, 2, zero=zero)
    engine = start_engine(model, config, torch.optim.Adam(model.parameters()))
    real = budget.Budget._resources
    with (
        mock.patch.object(budget, "free_on_host", lambda: 2**30),
        mock.patch.object(budget.Budget, "_resources", lambda *args: supplies.append(real(*args)) or supplies[-1]),
    ):
        train(engine, [batch(), batch()])
    engine.destroy()
    return (supplies[1].device - supplies[0].device) / sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize("zero", [{}, {"offload_optimizer": {"device": "cpu"}}], ids=["on the device", "offloaded"])
def test_adam_s_moments_are_set_aside_until_they_exist(ranks, zero):
    assert ranks(2).run(_free_before_and_after_the_first_update, zero) == pytest.approx([8 / 2] * 2, rel=1e-3)


def _measurements():
    model = build(narrow())
    deepspeed_alst.prepare(model, unpinned(activation_memory="3MB"))
    with mock.patch.object(live_model, "measure", side_effect=live_model.measure) as spy:
        for length in (300, 500, 410, 700):
            model(**batch(1, length)).loss.backward()
    return spy.call_count


def test_the_model_is_measured_once_for_all_lengths(ranks):
    assert ranks(2).run(_measurements) == [1, 1]


def _weights_are_released(plan):
    """No graph holds a gathered weight, and a rerun holds one layer's at a time."""
    config, storages, most = unpinned(3), [], []
    config["zero_optimization"] |= {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
    engine = start_engine(build(tiny(num_hidden_layers=5)), config)

    def look(module, args):
        if module.weight.is_cpu and hasattr(module.weight, "ds_id"):
            storages.append(StorageWeakRef(module.weight.untyped_storage()))
            most.append(len({each.cdata for each in storages if not each.expired()}))

    for layer in engine.module.model.layers:
        layer.mlp.up_proj.register_forward_pre_hook(look)
    with mock.patch.object(budget.Budget, "plan", lambda *_: plan), warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            engine.backward(engine(**batch()).loss)
            engine.step()
    engine.destroy()
    return max(most)


@pytest.mark.parametrize("keeps", [[Keep(True)] * 5, [Keep(), *[Keep(input_from=4)] * 4]], ids=["graphs", "reruns"])
def test_zero_3_frees_each_layer_s_weights(ranks, keeps):
    assert ranks(2).run(_weights_are_released, Plan(tuple(keeps), Tiling(5, 5, None))) == [1, 1]


def _pinned(section):
    model = build(tiny(layers=3))
    deepspeed_alst.prepare(model, unpinned(**section))
    model(**batch())
    return prepared_of(model).planner._plan


@pytest.mark.parametrize(
    ("section", "keep"),
    [
        ({}, Keep(everything=True)),
        ({"tiled_mlp": False, "tiled_loss": 7, "activation_offload": {"device": "auto"}}, Keep(everything=True)),
        ({"activation_checkpointing": True}, Keep()),
        ({"keep_attention_output": True}, Keep()),
        ({"tiled_mlp": 5}, Keep()),
        ({"keep_attention_output": False}, Keep(attention_from=NEVER)),
        ({"activation_offload": {"device": "cpu"}}, Keep(input_place=Place.HOST, attention_place=Place.HOST)),
    ],
    ids=str,
)
def test_keys_pin_their_choice(ranks, section, keep):
    assert ranks(2).run(_pinned, section)[0].layers == (keep,) * 3


def test_a_batch_that_no_plan_fits_is_refused_on_every_rank(ranks):
    config = unpinned(activation_memory="1KB", keep_attention_output=True)
    message = "leaves 1,024. In sequence_parallel, raise activation_memory, remove keep_attention_output, set"
    fails_everywhere(ranks(2), message, matches_oracle, [batch()], config)


def _log_and_fallbacks():
    model, logger = build(tiny(layers=3)), logging.getLogger("deepspeed_alst")
    deepspeed_alst.prepare(model, unpinned(activation_memory="4MB"))
    with mock.patch.object(logger, "info") as info:
        for length in (9, 9, 11, 700, 700, 9):
            model(**batch(1, length)).loss.backward()
    lines = [call.args[1] for call in info.call_args_list if "Activations" in call.args[0]]
    assert torch.distributed.get_rank() or [line.startswith("3 of 3") for line in lines] == [True, False, True]

    plain = build(tiny(layers=3))
    for each in (plain, model := copy.deepcopy(plain)):
        each.model.layers[0].register_forward_hook(lambda _, args, out: out.mul_(2))
    deepspeed_alst.prepare(model, unpinned())
    rebuilding = Plan((Keep(), Keep(input_from=2), Keep(input_from=2)), Tiling(5, 5, None))
    with mock.patch.object(budget.Budget, "plan", lambda *_: rebuilding), pytest.warns(match="kept and not rebuilt"):
        got = gradients(model, model(**batch()).loss, summed=True)
    assert_close(got, gradients(plain, plain(**batch()).loss))

    for section, outcome in (
        ({}, pytest.warns),
        ({"activation_memory": 10**6}, functools.partial(pytest.raises, ValueError)),
    ):
        deepspeed_alst.prepare(model := build(tiny()), unpinned(**section))
        model.model.scale = torch.ones(64)  # no buffer, so it stays on its device
        model.model.layers[0].mlp.forward = functools.partial(torch.mul, other=model.model.scale)
        with mock.patch.object(budget, "free_on_host", lambda: 2 * 10**6), outcome(match="memory cannot be predicted"):
            model(**batch())


def test_the_plan_is_logged_when_it_changes_and_nothing_falls_back_in_silence(ranks):
    ranks(2).run(_log_and_fallbacks)
