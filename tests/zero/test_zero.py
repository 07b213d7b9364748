"""These tests check which weights ZeRO-3 gathers and when, and the timeout of the process groups."""

import contextlib
import os
from datetime import timedelta
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.runtime.zero.partitioned_param_coordinator import iter_params

from deepspeed_alst.parallel.groups import _strided_group
from deepspeed_alst.zero.hooks import weight_count
from tests.harness import batch, build, ds_config, start_engine, tiny, train
from tests.kernel_stand_ins import card


def _missed_share(prepared, bucket_share, reuse_layers):
    """Returns the share of a step's weights that were neither gathered nor under way when their module was called."""
    model = build(tiny(num_hidden_layers=8))
    layer = weight_count(model.model.layers[0])
    zero = {
        "stage3_prefetch_bucket_size": int(bucket_share * layer),
        "stage3_max_live_parameters": int(4.6 * layer),
        "stage3_max_reuse_distance": int(reuse_layers * layer),
    }
    deepspeed.utils.groups.mpu = None  # as in a new process
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if prepared:
        engine = start_engine(model, ds_config(2, 3, zero=zero, tiled_mlp=True, tiled_loss=True), optimizer)
    else:
        engine, *_ = deepspeed.initialize(model=model, config=ds_config(1, 3, zero=zero), optimizer=optimizer)
    missed = []
    used = []
    coordinator = engine.optimizer.parameter_offload.get_param_coordinator()

    def fetch(module, forward, fetch=coordinator.fetch_sub_module):
        for param in iter_params(module):
            used.append(param.ds_numel)
            if param.ds_status == ZeroParamStatus.NOT_AVAILABLE:
                missed.append(param.ds_numel)
        fetch(module, forward)

    coordinator.fetch_sub_module = fetch
    for _ in range(3):  # ZeRO-3 records the order of modules in the first steps, and then prefetches by it.
        missed.clear()
        used.clear()
        engine.backward(engine(**batch()).loss)
        engine.step()
    return sum(missed) / sum(used)


@pytest.mark.parametrize("reuse_layers", [pytest.param(0, marks=pytest.mark.extended), 4.6])
def test_layers_are_gathered_ahead_as_well_as_plain_modules_are(ranks, reuse_layers):
    """The sizes are DeepSpeed's defaults, counted in Llama-8B's layers: a bucket of 0.23, and 4.6 that may be live."""
    ours, plain = (ranks(2).run(_missed_share, prepared, 0.23, reuse_layers)[0] for prepared in (True, False))
    assert ours <= plain < 0.1


def test_prefetching_stays_off_if_the_config_says_so(ranks):
    assert ranks(2).run(_missed_share, True, 0, 0)[0] > 0.9


def _group_timeout(minutes):
    with mock.patch.dict(os.environ, {"DEEPSPEED_TIMEOUT": minutes} if minutes else {}):
        group = _strided_group.__wrapped__(torch.distributed.group.WORLD, 2, 1)
    return group.handle._get_backend(torch.device("cpu")).options._timeout


@pytest.mark.parametrize(("minutes", "expected"), [("47", 47), (None, 10)])
def test_groups_time_out_as_deepspeed_is_told_to(ranks, minutes, expected):
    assert ranks(2).run(_group_timeout, minutes) == [timedelta(minutes=expected)] * 2


def _gathers_by_name(on_a_card):
    """Counts the weights that are looked up outside their module, which ZeRO-3 then holds for the whole pass."""
    model = build(tiny())
    engine = start_engine(model, ds_config(2, 3))
    with (
        card(any_dtype=True, side=4) if on_a_card else contextlib.nullcontext(),
        mock.patch("deepspeed.runtime.zero.parameter_offload.register_external_parameter") as gather,
    ):
        train(engine, [batch()])
        if engine.global_rank == 0:  # The other rank has nothing new to check.
            model.model.norm.register_forward_hook(lambda *args: None)
        train(engine, [batch()])
    engine.destroy()
    return gather.call_count


@pytest.mark.parametrize("on_a_card", [False, True])
def test_checking_a_model_gathers_nothing(ranks, on_a_card):
    assert ranks(2).run(_gathers_by_name, on_a_card, timeout=90) == [0, 0]
