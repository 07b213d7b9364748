"""Every plan is exact, and a budget holds."""

import copy
import random
import re
import warnings
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import deepspeed_alst
from deepspeed_alst.activations.plan import IN_FORWARD, NOT_STORED, LayerPlan, Place, Plan, Tiling
from deepspeed_alst.attention.sharded import Attention
from deepspeed_alst.models.forward.prepared import prepared_of
from deepspeed_alst.planner.job import budget, live_model
from deepspeed_alst.planner.measuring.ledger import Ledger
from tests.harness import (
    assert_close,
    batch,
    build,
    ds_config,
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

LAYERS, TOKENS, MLP_WIDTH = 6, 768, 96


def unpinned(stage=2, size=2, accumulate=1, **section):
    """Returns a DeepSpeed config whose section pins no choice but those in `section`."""
    config = ds_config(size, stage, accumulate, top={"zero_optimization": {"stage": stage, "reduce_bucket_size": 5000}})
    config["zero_optimization"] |= {"stage3_param_persistence_threshold": 0}
    return config | {"sequence_parallel": {"size": size, **section}}


def narrow(**options):
    return tiny(num_hidden_layers=LAYERS, hidden_size=32, intermediate_size=MLP_WIDTH, head_dim=8, **options)


def least_in(refusal):
    """Returns the bytes that the refusal of a batch asks for."""
    return int(re.search(r"at least ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))


def random_plan(generator, count, offloads=True):
    """Returns any valid plan for `count` layers, including plans that the search would never take."""
    checkpointed = generator.choice([count, count, generator.randrange(count)])
    places = list(Place) if offloads else [Place.DEVICE]
    keeps = []
    for index in range(checkpointed):
        input_from = IN_FORWARD if index == 0 else generator.choice([IN_FORWARD, *range(index, count)])
        attention_from = generator.choice([IN_FORWARD, NOT_STORED, generator.randrange(index, count)])
        input_place, attention_place = generator.choices(places, k=2)
        keep = LayerPlan(input_from=input_from, attention_from=attention_from)
        keeps.append(replace(keep, input_place=input_place, attention_place=attention_place))
    keeps += [LayerPlan(everything=True)] * (count - checkpointed)
    return Plan(tuple(keeps), Tiling(layer=generator.choice([3, 99]), loss=4, head_chunks=None))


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
        (3, "llama", with_lora, {}),
        pytest.param(3, "llama", None, {"size": 1}, marks=pytest.mark.extended),
        pytest.param(3, "llama", None, {}, marks=pytest.mark.extended),
        pytest.param(3, "mixtral", with_lora, {}, marks=pytest.mark.extended),
        pytest.param(3, "hybrid", None, {}, marks=pytest.mark.extended),
    ],
)
def test_every_plan_gives_the_oracle_s_update(ranks, tmp_path, stage, family, adapt, section):
    config = unpinned(stage, accumulate=2, activation_offload={"device": "auto", "nvme_path": str(tmp_path)}, **section)
    batches = None
    if "size" in section:  # The two replicas get rows of different lengths.
        batches = [batch(1, 8 + 9 * (seed % 2), seed) for seed in range(8)]
    ranks(2).run(_random_plans, config, hybrid() if family == "hybrid" else tiny(family, 4), adapt, batches)


class StepRecord(NamedTuple):
    peak: int  # the most bytes that were live before the optimizer's update
    attention_calls: int  # in the last micro-batch
    mlp_tokens: int  # how many tokens went through the first layer's MLP, reruns included
    plan: Plan


def _two_steps(config, passes=1, tokens=TOKENS, oracle_too=False):
    """Trains two optimizer steps with `passes` forward passes before each backward, and returns their records."""
    plain = build(narrow())
    model, start = copy.deepcopy(plain), weights(plain)
    engine = start_engine(model, config)
    batches = [batch(1, tokens, seed) for seed in range(passes)]
    records, mlp_tokens = [], []

    def count_tokens(module, args, output):
        if output.is_cpu:
            mlp_tokens.append(output.numel() // MLP_WIDTH)

    model.model.layers[0].mlp.act_fn.register_forward_hook(count_tokens)
    for _ in range(2):
        mlp_tokens.clear()
        spy = mock.patch.object(Attention, "forward", autospec=True, side_effect=Attention.forward)
        with Ledger("cpu") as ledger, spy as attend, warnings.catch_warnings(action="ignore"):
            for micro_batch in range(engine.gradient_accumulation_steps()):
                if micro_batch > 0:
                    engine.step()
                engine.backward(sum(engine(**rows).loss for rows in batches) / passes)
                attention_calls = attend.call_count
                attend.reset_mock()  # The spy would hold the calls' tensors.
        engine.step()
        records.append(StepRecord(ledger.peak, attention_calls, sum(mlp_tokens), prepared_of(model).planner._plan))
    if oracle_too:
        assert_close(since(start, model), oracle(plain, [batches] * 2, oracle_loss)[0])
    engine.destroy()
    return records


def _needed(config, **options):
    """Returns the least `activation_memory` under which `_two_steps` runs."""
    config = {**config, "sequence_parallel": {**config["sequence_parallel"], "activation_memory": 1}}
    with pytest.raises(ValueError, match="raise activation_memory") as refusal:
        _two_steps(config, **options)
    return least_in(refusal)


def _layers_under(limit, oracle_too=False, **section):
    """Returns the layers' part of the plan under this budget, which the step must mostly use and never pass."""
    record = _two_steps(unpinned(activation_memory=limit, **section), oracle_too=oracle_too)[-1]
    assert 0.7 * limit < record.peak <= limit, (limit, record)
    return record.plan.layers


def _down_the_ladder(folder):
    ample = _two_steps(unpinned())[-1]
    assert (ample.attention_calls, ample.mlp_tokens) == (LAYERS, TOKENS / 2), ample
    least = _needed(unpinned())

    some_graphs = _layers_under(ample.peak // 2, oracle_too=True)
    assert some_graphs[-1].everything and not some_graphs[0].everything

    leanest = _layers_under(least)
    assert all(keep.attention_from != IN_FORWARD for keep in leanest)
    assert any(keep.input_from != IN_FORWARD for keep in leanest)

    on_disk = _layers_under(least, oracle_too=True, activation_offload={"device": "auto", "nvme_path": folder})
    assert on_disk[0].offloads and not any(Place.HOST in (keep.input_place, keep.attention_place) for keep in on_disk)


def test_each_budget_holds_and_is_used(ranks, tmp_path):
    ranks(2).run(_down_the_ladder, str(tmp_path), timeout=400)


def _just_above_the_least():
    layers = _layers_under(int(_needed(unpinned()) * 1.04))
    assert {keep.attention_from == IN_FORWARD for keep in layers} == {True, False}


@pytest.mark.extended
def test_a_budget_just_above_the_least_drops_only_some_attention_outputs(ranks):
    ranks(2).run(_just_above_the_least, timeout=400)


def _holds(stage, passes, accumulate):
    config = unpinned(stage, accumulate=accumulate)
    limit = int(_needed(config, tokens=384) * (1.9 if passes > 1 else 1.3))
    config["sequence_parallel"]["activation_memory"] = limit
    peaks = [record.peak for record in _two_steps(config, passes, tokens=384, oracle_too=passes > 1)]
    assert max(peaks) <= limit, (limit, peaks)


@pytest.mark.parametrize(
    ("stage", "passes", "accumulate"),
    [
        (3, 2, 1),
        (2, 1, 2),
        pytest.param(2, 2, 1, marks=pytest.mark.extended),
        pytest.param(0, 1, 2, marks=pytest.mark.extended),
    ],
)
def test_a_budget_holds_with_two_passes_and_with_accumulation(ranks, stage, passes, accumulate):
    ranks(2).run(_holds, stage, passes, accumulate, timeout=400)


def recording(method, results):
    """Returns a stand-in for `method` that also appends each of its results to `results`."""

    def record(*args):
        results.append(method(*args))
        return results[-1]

    return record


def _replicas_of_unequal_length():
    """One replica would keep everything, and the other must rebuild. Rank 1 also sees less free memory."""
    model, config = narrow(), unpinned(3, size=1)
    plans, rank = [], torch.distributed.get_rank()
    free = 2 * _needed(config, tokens=600) * 1.15 / budget._HOST_SHARE  # of the node
    with (
        mock.patch.object(budget, "free_on_host", lambda: free if rank else 1e12),
        mock.patch.object(budget.Budget, "plan", recording(budget.Budget.plan, plans)),
    ):
        matches_oracle([batch(1, length, seed) for seed, length in enumerate([600, 9, 9, 600])], config, model)
    assert any(keep.input_from != IN_FORWARD for keep in plans[-1].layers)
    return plans


def test_ranks_agree_on_the_plan(ranks):
    first, second = ranks(2).run(_replicas_of_unequal_length, timeout=400)
    assert first == second


def _with_a_hungrier_kernel_on_one_rank():
    """Rank 1 stands for a node that lacks a fused kernel, and has fewer neighbours."""
    plain, rank = build(narrow()), torch.distributed.get_rank()
    config = unpinned(3, size=1, activation_memory=3 * _needed(unpinned(3, size=1), tokens=600))

    def hungry_silu(gate):
        return gate * gate.sigmoid() * torch.ones_like(gate) * torch.ones_like(gate)

    if rank == 1:
        for layer in plain.model.layers:
            layer.mlp.act_fn.forward = hungry_silu
    engine = start_engine(plain, config)
    engine.mpu.ranks_on_node = 8 - 4 * rank
    engine.backward(engine(**batch(1, 600)).loss)
    engine.destroy()
    return prepared_of(plain).planner._plan


def test_ranks_with_other_kernels_agree_on_the_plan(ranks):
    first, second = ranks(2).run(_with_a_hungrier_kernel_on_one_rank)
    assert first == second


def _free_before_and_after_the_first_update(zero):
    model, resources = build(tiny()), []
    config = ds_config(2, 2, zero=zero)
    engine = start_engine(model, config, torch.optim.Adam(model.parameters()))
    with (
        mock.patch.object(budget, "free_on_host", lambda: 2**30),
        mock.patch.object(budget.Budget, "_resources", recording(budget.Budget._resources, resources)),
    ):
        train(engine, [batch(), batch()])
    engine.destroy()
    return (resources[1].device - resources[0].device) / sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize("zero", [{}, {"offload_optimizer": {"device": "cpu"}}], ids=["on the device", "offloaded"])
def test_adam_s_moments_are_set_aside_until_they_exist(ranks, zero):
    assert ranks(2).run(_free_before_and_after_the_first_update, zero) == pytest.approx([8 / 2] * 2, rel=1e-3)


def _measurements():
    model = build(narrow())
    deepspeed_alst.prepare(model, unpinned(activation_memory="3MB"))
    with mock.patch.object(live_model, "measure", side_effect=live_model.measure) as spy:
        for length in (300, 410):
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
            most.append(len({storage.cdata for storage in storages if not storage.expired()}))

    for layer in engine.module.model.layers:
        layer.mlp.up_proj.register_forward_pre_hook(look)
    with mock.patch.object(budget.Budget, "plan", lambda *_: plan), warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            engine.backward(engine(**batch()).loss)
            engine.step()
    engine.destroy()
    return max(most)


@pytest.mark.parametrize(
    "keeps", [[LayerPlan(everything=True)] * 5, [LayerPlan()] + [LayerPlan(input_from=4)] * 4], ids=["graphs", "reruns"]
)
def test_zero_3_frees_each_layer_s_weights(ranks, keeps):
    assert ranks(2).run(_weights_are_released, Plan(tuple(keeps), Tiling(5, 5, None))) == [1, 1]
