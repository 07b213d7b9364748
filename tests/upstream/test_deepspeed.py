"""What we assume of DeepSpeed's private names."""

import inspect

import deepspeed
import pytest
import torch

from deepspeed_alst.upstream import deepspeed as upstream
from deepspeed_alst.upstream.torch import hook_tables
from tests.harness import batch, build, ds_config, start_engine, tiny, train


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


def take_model_step(engine):
    steps = []
    original = upstream.wrap_model_step(engine, lambda *args, **kwargs: steps.append(original(*args, **kwargs)))
    train(engine, [batch()])
    assert len(steps) == engine.global_steps == 1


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
        take_model_step,
        sequence_parallel_group,
    ],
)
def test_engine(ranks, contract):
    ranks(2).run(_with_engine, contract)


def test_zero_reads_ds_grad_is_ready():
    from deepspeed.runtime.zero import stage_1_and_2

    weight = torch.ones(1)
    with upstream.gradient_held(weight):
        ((name, value),) = vars(weight).items()
    assert value is False and f'"{name}"' in inspect.getsource(stage_1_and_2)


def test_compatible_ops():
    assert "deepspeed_shm_comm" in deepspeed.ops.__compatible_ops__


def _gathered_in_backward():
    engine = start_engine(build(tiny()), ds_config(2, 3))
    head = engine.module.lm_head
    with upstream.gathered_in_backward(head):
        inside = head.weight.numel()
    after = head.weight.numel()
    engine.destroy()
    return inside > after == 0


def test_zero_3_gathers_a_module_as_for_its_backward(ranks):
    assert all(ranks(2).run(_gathered_in_backward))
