"""Tests that `prepare` refuses a bad config on every rank."""

import deepspeed.comm as dist
import pytest

import deepspeed_alst
from tests.harness import build, ds_config, fails_everywhere, tiny


def _prepare(*config_by_rank):
    deepspeed_alst.prepare(build(tiny(layers=1)), config_by_rank[dist.get_rank()])


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ((ds_config(3), ds_config(3)), "must divide the world size 2"),
        ((ds_config(2), ds_config(1)), "size is 2 on rank 0 and 1 on rank 1"),
        ((ds_config(2), "missing.json"), "is not a file"),
        ((ds_config(activation_offload={"device": "nvme", "nvme_path": f"{__file__}/x"}),) * 2, "writable folder"),
    ],
)
def test_prepare_fails_on_every_rank(ranks, configs, message):
    fails_everywhere(ranks(2), message, _prepare, *configs)
