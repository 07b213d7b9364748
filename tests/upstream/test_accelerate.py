"""Checks what we assume of accelerate, and that each of our patches of it takes effect."""

import inspect
from types import SimpleNamespace
from unittest import mock

import accelerate.scheduler
import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.data_loader import prepare_data_loader
from accelerate.state import AcceleratorState, GradientState

from deepspeed_alst.upstream import accelerate as upstream


@pytest.fixture
def accelerator():
    yield Accelerator(cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def as_second_of_two(accelerator):
    upstream.redefine_processes(
        accelerator, count=2, index=1, gather=lambda tensor: tensor.repeat(2), reduce=lambda tensor: 2 * tensor
    )


def test_deepspeed_is_started_in_the_method_that_we_wrap(accelerator):
    assert "self._prepare_deepspeed(*args)" in inspect.getsource(Accelerator.prepare)
    assert "deepspeed.initialize" in inspect.getsource(Accelerator._prepare_deepspeed)
    upstream.wrap_engine_setup(accelerator, lambda set_up, *objects: objects)
    assert accelerator._prepare_deepspeed(1, 2) == (1, 2)


def test_prepare_sets_up_loaders_through_the_wrapper(accelerator):
    def summing(prepare, *args, **kwargs):
        loader = prepare(*args, **kwargs)
        upstream.set_collate_function(loader, sum)
        return loader

    upstream.wrap_loader_setup(accelerator, summing)
    assert list(accelerator.prepare(torch.utils.data.DataLoader(range(4), 2))) == [1, 5]


def test_gather_for_metrics_can_be_wrapped_and_gathers_through_gather(accelerator):
    upstream.wrap_gather_for_metrics(accelerator, lambda gather, tensor: gather(tensor) + 1)
    with upstream.gather_replaced(accelerator, lambda tensor: tensor.repeat(2)):
        assert accelerator.gather_for_metrics(torch.tensor([3])).tolist() == [4, 4]
    assert accelerator.gather_for_metrics(torch.tensor([3])).tolist() == [4]


def test_disable_batch_dispatch(accelerator):
    upstream.disable_batch_dispatch(accelerator)
    assert accelerator.dispatch_batches is False


def test_the_plugin_s_zero_stage_can_be_hidden():
    plugin = DeepSpeedPlugin(zero_stage=3, zero3_init_flag=False)
    with upstream.zero_3_hidden(SimpleNamespace(state=SimpleNamespace(deepspeed_plugin=plugin))):
        assert plugin.zero_stage == 0
    assert plugin.zero_stage == 3


def test_adjacent_ranks_share_batches_under_deepspeed(accelerator):
    def rows_of(rank):
        loader = prepare_data_loader(
            torch.utils.data.DataLoader(range(4)),
            num_processes=4,
            process_index=rank,
            torch_device_mesh=accelerator._prepare_device_mesh(),
        )
        return list(loader.batch_sampler)

    assert "self._prepare_device_mesh()" in inspect.getsource(Accelerator.prepare_data_loader)
    upstream.share_batches(accelerator, 2)
    with mock.patch("accelerate.data_loader.PartialState") as state:
        state().distributed_type = accelerate.DistributedType.DEEPSPEED
        assert [rows_of(rank) for rank in range(4)] == [[[0], [2]], [[0], [2]], [[1], [3]], [[1], [3]]]


def test_redefined_processes_belong_to_one_accelerator(accelerator):
    other = Accelerator(cpu=True)
    as_second_of_two(accelerator)
    assert upstream.has_redefined_processes(accelerator) and not upstream.has_redefined_processes(other)
    assert (accelerator.num_processes, accelerator.process_index, other.num_processes) == (2, 1, 1)
    assert accelerator.gather(torch.ones(1)).tolist() == [1, 1]
    assert accelerator.reduce(torch.ones(1)).tolist() == [2]
    with accelerator.split_between_processes([0, 1, 2, 3]) as items:
        assert items == [2, 3]
    assert list(accelerator.prepare(torch.utils.data.DataLoader(range(4))).batch_sampler) == [[1], [3]]


def test_a_scheduler_steps_once_for_each_of_the_accelerator_s_processes(accelerator):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)
    optimizer, schedule = accelerator.prepare(optimizer, schedule)
    as_second_of_two(accelerator)
    upstream.step_once_per_process(schedule, accelerator)
    optimizer.step()
    schedule.step()
    assert schedule.get_last_lr() == [2]
    assert accelerate.scheduler.AcceleratorState is AcceleratorState
