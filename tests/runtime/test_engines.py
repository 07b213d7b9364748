"""Checks the ways to start an engine, and to save and load one."""

import copy

import deepspeed
import pytest
import torch
from transformers import AutoModelForCausalLM

import deepspeed_alst
from tests.cases import extended
from tests.harness import (
    LR,
    assert_close,
    batch,
    build,
    ds_config,
    fails_everywhere,
    oracle,
    since,
    start_engine,
    tiny,
    train,
    weights,
)
from tests.runtime.test_updates import ONE_LAYER, SHORT, default_config


def _built_partitioned():
    config, plain = ds_config(2, 3), build(ONE_LAYER)
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = AutoModelForCausalLM.from_config(tiny(layers=1)).train()
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        model.load_state_dict(plain.state_dict())
    start = weights(plain)
    train(start_engine(model, config), SHORT)
    assert all(param.ds_tensor.numel() == (param.ds_numel + 3) // 4 for param in model.parameters())
    assert_close(since(start, model), oracle(plain, [SHORT[:2], SHORT[2:]])[0])


def test_zero_init(ranks):
    ranks(4).run(_built_partitioned)


def _with_initialize():
    plain = build(ONE_LAYER)
    model, start = copy.deepcopy(plain), weights(plain)
    batches = [batch(seed=seed) for seed in range(4)]
    dataset = [{key: value[0] for key, value in rows.items()} for rows in batches]
    config = default_config(2, 2, 2, top={"optimizer": {"type": "SGD", "params": {"lr": LR}}})
    engine, _, loader, _ = deepspeed_alst.initialize(
        model=model, config=config, model_parameters=model.parameters(), training_data=dataset
    )
    for micro_batch in loader:
        engine.backward(engine(**micro_batch).loss)
        engine.step()
    assert list(model.state_dict()) == list(plain.state_dict())
    assert_close(since(start, model), oracle(plain, [batches])[0])


def test_initialize(ranks):
    ranks(4).run(_with_initialize)


def _forgot_mpu():
    model, config = build(ONE_LAYER), ds_config()
    deepspeed_alst.prepare(model, config)
    deepspeed.utils.groups.mpu = None  # An earlier test on this rank has left its mpu here.
    engine, *_ = deepspeed.initialize(model=model, config=config, optimizer=torch.optim.SGD(model.parameters()))
    engine(**batch())


def test_engine_without_the_mpu_is_refused(ranks):
    fails_everywhere(ranks(2), "deepspeed.initialize(mpu=...)", _forgot_mpu)


def _save_or_load(folder, size, stage, save):
    """Takes a step and saves, or else loads, and then takes a second step. Returns the update over both."""
    model = build(ONE_LAYER)
    start = weights(model)
    optimizer = torch.optim.SGD(model.parameters(), LR, momentum=0.9)
    engine = start_engine(model, default_config(size, stage, accumulate=size), optimizer)
    if save:
        train(engine, SHORT)
        engine.save_checkpoint(folder)
    else:
        engine.load_checkpoint(folder)
    train(engine, SHORT[::-1])
    return {name: change.numpy() for name, change in since(start, model).items()}


@pytest.mark.parametrize(
    ("stage", "sizes"), [(3, [1, 4]), extended(0, [1, 2, 4]), extended(2, [1, 2, 4]), extended(3, [2])], ids=str
)
def test_engine_checkpoint_loads_at_other_sizes(ranks, tmp_path, stage, sizes):
    def update(size, save):
        arrays = ranks(4).run(_save_or_load, tmp_path, size, stage, save)[0]
        return {name: torch.tensor(array) for name, array in arrays.items()}

    unbroken = update(2, save=True)
    for size in sizes:
        assert_close(update(size, save=False), unbroken)
