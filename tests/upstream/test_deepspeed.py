"""Checks what we assume of DeepSpeed's private names, and that each of our patches of it takes effect."""

import inspect
from types import SimpleNamespace

import deepspeed
import pytest
import torch
from deepspeed.runtime.zero import stage_1_and_2

from deepspeed_alst.upstream import deepspeed as upstream
from deepspeed_alst.upstream.torch import hook_tables
from tests.harness import batch, build, ds_config, since, start_engine, tiny, train, weights


def zero_hooks_are_told_by_their_module(engine):
    linear = engine.module.model.layers[0].mlp.up_proj
    hooks = [hook for table in hook_tables(linear) for hook in table.values()]
    assert hooks and all(map(upstream.is_zero_hook, hooks))
    assert upstream.has_zero_hooks(linear) and not upstream.is_zero_hook(print)


def the_engine_is_in_its_forward_hook(engine):
    assert upstream.engine_of(engine.module) is engine and upstream.engine_of(engine.module.model) is None


def ds_id_and_ds_shape(engine):
    weight = engine.module.model.norm.weight
    assert upstream.is_partitioned(weight) and not weight.numel()
    assert tuple(upstream.whole_shape(weight)) == (engine.module.config.hidden_size,)


def prefetch_bucket_sz(engine):
    upstream.raise_prefetch_bucket(engine, 10**12 + 1)
    assert 10**12 + 1 in vars(engine.optimizer.parameter_offload.get_param_coordinator()).values()


def backward_and_take_model_step(engine):
    calls = []

    def record(method, *args, **kwargs):
        calls.append(method.__name__)
        return method(*args, **kwargs)

    upstream.wrap_backward(engine, record)
    upstream.wrap_model_step(engine, record)
    train(engine, [batch(length=5)])
    assert len(calls) == 2 and calls[1] == "_take_model_step"
    assert engine.global_steps == 1


def a_module_is_gathered_as_for_its_backward(engine):
    head = engine.module.lm_head
    with upstream.gathered_in_backward(head):
        assert head.weight.numel() > 0
    assert head.weight.numel() == 0


def the_guard_s_mark(engine):
    assert not upstream.is_guarded(engine)
    upstream.mark_guarded(engine)
    assert upstream.is_guarded(engine)


def sequence_parallel_group(engine):
    assert upstream.sequence_parallel_group() is engine.mpu.get_sequence_parallel_group()


def _with_engine(contract):
    engine = start_engine(build(tiny(layers=1)), ds_config(stage=3))
    contract(engine)
    engine.destroy()


@pytest.mark.parametrize(
    "contract",
    [
        zero_hooks_are_told_by_their_module,
        the_engine_is_in_its_forward_hook,
        ds_id_and_ds_shape,
        prefetch_bucket_sz,
        backward_and_take_model_step,
        a_module_is_gathered_as_for_its_backward,
        the_guard_s_mark,
        sequence_parallel_group,
    ],
)
def test_engine(ranks, contract):
    ranks(2).run(_with_engine, contract)


def test_zero_reads_ds_grad_is_ready():
    weight = torch.ones(1)
    with upstream.gradient_held(weight):
        ((name, value),) = vars(weight).items()
    assert value is False and f'"{name}"' in inspect.getsource(stage_1_and_2)


def test_compatible_ops():
    assert "deepspeed_shm_comm" in deepspeed.ops.__compatible_ops__


def test_zero_1_and_2_read_check_grad_overflow():
    engine = SimpleNamespace(optimizer=SimpleNamespace(check_grad_overflow=False))
    upstream.enable_overflow_check(engine)
    assert engine.optimizer.check_grad_overflow
    assert "if self.check_grad_overflow:" in inspect.getsource(stage_1_and_2)


def _step_with_a_plain_optimizer():
    engine = start_engine(build(tiny(layers=1)), ds_config())
    start = weights(engine.module)
    for overflow in (True, False):
        with upstream.overflow_reported(engine, overflow):
            train(engine, [batch(length=5)])
        has_changed = any(change.any() for change in since(start, engine.module).values())
        assert engine.was_step_applied() == has_changed == (not overflow)
    engine.destroy()


def test_a_reported_overflow_drops_a_plain_optimizer_s_step(ranks):
    ranks(2).run(_step_with_a_plain_optimizer)


def test_only_the_first_call_of_initialize_is_redirected():
    original = deepspeed.initialize
    with upstream.initialize_redirected(lambda **kwargs: (kwargs, deepspeed.initialize)):
        assert deepspeed.initialize(model=1) == ({"model": 1}, original)
    assert deepspeed.initialize is original
