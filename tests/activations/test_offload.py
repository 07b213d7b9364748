"""Checkpoints really leave, come back, and are not held afterwards."""

import errno
import gc
import os
import tempfile
import threading
from unittest import mock

import psutil
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from deepspeed_alst.activations.offload import Copier, OffloadedTensor
from tests.harness import (
    batch,
    build,
    ds_config,
    fails_everywhere,
    hybrid,
    matches_oracle,
    pair,
    same_gradients,
    start_engine,
    tiny,
    train,
)


def on_disk(folder):
    """Returns the bytes in this process's open files in `folder`, which have no names."""
    links = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    return sum(os.stat(link).st_size for link in links if os.path.exists(link) and os.readlink(link).startswith(folder))


def _bytes_leave(offload, reentrant):
    plain, prepared = pair(model=tiny(layers=3), activation_offload=offload)
    prepared.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs, folder = [], offload.get("nvme_path")
    for layer in prepared.model.layers:
        layer.register_forward_pre_hook(lambda _, args: inputs.append(StorageWeakRef(args[0].untyped_storage())))
    loss = prepared(**batch(1, 32)).loss
    del inputs[:-3]  # The earlier ones are the token-wise check's.
    assert [storage.expired() for storage in inputs] == [offload["device"] != "none"] * 3
    if folder:
        assert on_disk(folder) == 3 * 16 * (64 + 64 + 4) * 4  # input, attention output and log-sum-exp
        assert not os.listdir(folder)
    loss.backward()
    assert all(storage.expired() for storage in inputs)
    assert not folder or not on_disk(folder)
    same_gradients(plain, prepared, lambda model: model(**batch(1, 32)).loss)


@pytest.mark.parametrize(
    ("device", "reentrant"),
    [
        ("none", False),
        ("cpu", True),
        ("nvme", False),
        pytest.param("none", True, marks=pytest.mark.extended),
        pytest.param("cpu", False, marks=pytest.mark.extended),
        pytest.param("nvme", True, marks=pytest.mark.extended),
    ],
)
def test_bytes_leave_and_nothing_stays(ranks, tmp_path, device, reentrant):
    offload = {"device": device}
    if device == "nvme":
        offload["nvme_path"] = str(tmp_path)
    ranks(2).run(_bytes_leave, offload, reentrant)


def test_disk_offload_under_zero3(ranks, tmp_path):
    config = ds_config(2, 3, 2, activation_offload={"device": "nvme", "nvme_path": str(tmp_path / "new")})
    ranks(2).run(matches_oracle, [batch(seed=seed) for seed in range(4)], config, hybrid())


def _full_disk(folder):
    prepared = pair(activation_offload={"device": "nvme", "nvme_path": folder})[1]
    real = tempfile.TemporaryFile
    full = torch.distributed.get_rank() == 1
    with mock.patch("tempfile.TemporaryFile", lambda **options: open("/dev/full", "r+b") if full else real(**options)):
        prepared(**batch())


def test_full_disk_on_one_rank_stops_all(ranks, tmp_path):
    fails_everywhere(ranks(2), os.strerror(errno.ENOSPC) + ". Free some space", _full_disk, str(tmp_path))


def test_one_stream_and_one_thread_serve_every_pass():
    copier, card = Copier(), torch.device("cuda", 0)
    with mock.patch("torch.Stream") as new_stream:
        assert copier._worker_for(card) is copier._worker_for(card)
    assert new_stream.call_count == 1


def _threads_that_copy():
    prepared, threads = pair(activation_offload={"device": "cpu"})[1], set()
    with mock.patch.object(OffloadedTensor, "write", lambda *_: threads.add(threading.current_thread())):
        for _ in range(2):
            prepared(**batch())
    return len(threads)


def test_a_model_keeps_its_copier(ranks):
    assert ranks(2).run(_threads_that_copy) == [1, 1]


def _long_run(folder):
    config = ds_config(2, 2, tiled_mlp=32, tiled_loss=32, activation_offload={"device": "nvme", "nvme_path": folder})
    engine, process, readings = start_engine(build(tiny(layers=1)), config), psutil.Process(), []
    for lengths in (range(5, 55), range(55, 205)):
        train(engine, [batch(1, 5 + length * 37 % 120) for length in lengths])
        gc.collect()
        tensors = sum(type(thing) is torch.Tensor for thing in gc.get_objects())
        readings.append((process.memory_info().rss, tensors, process.num_fds(), process.num_threads()))
    early, late = readings
    assert late[0] < early[0] + (8 << 20)
    assert all(now <= before + 1 for now, before in zip(late[1:], early[1:], strict=True))


@pytest.mark.extended
def test_memory_is_level_over_200_steps_of_changing_lengths(ranks, tmp_path):
    ranks(2).run(_long_run, str(tmp_path))
