"""Tests what `on_nonfinite` does with a loss or a gradient that is NaN or infinite."""

import deepspeed
import pytest
import torch

import deepspeed_alst
from deepspeed_alst.runtime.guard import MOST_SKIPS_IN_A_ROW
from tests.cases import extended, matrix
from tests.harness import (
    assert_close,
    batch,
    build,
    ds_config,
    fails_everywhere,
    since,
    start_engine,
    tiny,
    train,
    weights,
)

BF16 = {"bf16": {"enabled": True}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
# Each of DeepSpeed's optimizer wrappers drops a step in its own way. ZeRO-1 and ZeRO-2 share one.
SETUPS = [
    {"stage": 0},
    {"stage": 0, "top": BF16},
    {"stage": 1},
    extended({"stage": 1, "top": BF16}),
    extended({"stage": 2}),
    extended({"stage": 2, "top": BF16}),
    {"stage": 2, "zero": OFFLOAD},
    extended({"stage": 3}),
    {"stage": 3, "top": BF16},
    extended({"stage": 3, "zero": OFFLOAD}),
]
MESSAGES = {
    "activation": r"loss .* at step 2 on rank 1\.",
    "loss": r"loss .* at step 2 on rank 1\.",
    "gradient": "gradient .* at step 2",
}


def short_batch(seed):
    return batch(length=7, seed=seed)


def adam_engine(policy, guard=True, **setup):
    model = build(tiny(layers=1))
    config = ds_config(accumulate=2, on_nonfinite=policy, **setup)
    engine = start_engine(model, config, torch.optim.Adam(model.parameters()))
    if guard:
        deepspeed_alst.guard_steps(engine)
    return engine


def micro_step(engine, fault=None):
    decoder = engine.module.model
    hook = None
    if fault == "activation":
        hook = decoder.norm.register_forward_hook(lambda module, args, output: output * torch.nan)
    elif fault == "gradient":
        hook = decoder.embed_tokens.weight.register_hook(lambda grad: grad + torch.inf)
    loss = engine(**short_batch(9)).loss
    if fault == "loss":
        loss = loss + torch.nan
    engine.backward(loss)
    engine.step()
    if hook:
        hook.remove()


def faulty_step(engine, fault):
    """Takes an optimizer step whose second micro-batch has the fault, on rank 1 only."""
    micro_step(engine)
    micro_step(engine, fault if engine.global_rank == 1 else None)


def _skips(setup):
    good = [short_batch(seed) for seed in range(4)]
    unbroken = adam_engine("skip", **setup)
    start = weights(unbroken.module)
    train(unbroken, good)
    expected = since(start, unbroken.module)

    engine = adam_engine("skip", **setup)
    train(engine, good[:2])
    for fault in ("activation", "loss", "gradient"):
        faulty_step(engine, fault)
    train(engine, good[2:])
    assert engine.skipped_steps == 3
    assert_close(since(start, engine.module), expected, 0)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_skipped_steps_leave_no_trace(ranks, setup):
    ranks(2).run(_skips, setup)


def _raises(stage, fault):
    engine = adam_engine("raise", guard=fault != "activation", stage=stage)
    train(engine, [short_batch(0), short_batch(1)])
    before = weights(engine.module)
    with pytest.raises(FloatingPointError, match=MESSAGES[fault]):
        faulty_step(engine, fault)
    assert not any(change.any() for change in since(before, engine.module).values())


@pytest.mark.parametrize(
    ("stage", "fault"), matrix([0, 2, 3], MESSAGES, always=[(0, "gradient"), (2, "loss"), (3, "activation")])
)
def test_raise_names_step_and_rank(ranks, stage, fault):
    ranks(4).run(_raises, stage, fault)


def _keep_failing(policy, guard=True, steps=MOST_SKIPS_IN_A_ROW, **setup):
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    engine = adam_engine(policy, guard, **setup)
    for _ in range(steps):
        faulty_step(engine, "activation")
    return engine.global_steps, engine.skipped_steps


def test_a_long_run_of_skips_raises(ranks):
    fails_everywhere(ranks(2), "10 skipped steps in a row", _keep_failing, "skip")


def test_skip_needs_the_guard(ranks):
    fails_everywhere(ranks(2), "guard_steps(engine)", _keep_failing, "skip", guard=False)


def test_ignore_and_fp16_raise_nothing(ranks):
    assert ranks(2).run(_keep_failing, "ignore", steps=1) == [(1, 0)] * 2
    assert ranks(2).run(_keep_failing, "raise", steps=2, stage=2, top={"fp16": {"enabled": True}}) == [(2, 2)] * 2
