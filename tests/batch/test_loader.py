import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import deepspeed_alst
from tests.harness import batch, build, ds_config, fails_everywhere, tiny

SAMPLES = [{"input_ids": torch.full((4,), mark), "labels": torch.full((4,), mark)} for mark in range(8)]


def make_mpu(accumulate=1):
    return deepspeed_alst.prepare(build(tiny(layers=1)), ds_config(2, accumulate=accumulate))


def _epochs(kind, accumulate):
    mpu = make_mpu(accumulate)
    replica, rank = mpu.get_data_parallel_rank(), mpu.world.rank
    loader, per_rank = {
        "sampler over ranks": (DataLoader(SAMPLES, sampler=DistributedSampler(SAMPLES)), None),
        "sampler over replicas": (DataLoader(SAMPLES, sampler=DistributedSampler(SAMPLES, 2, replica)), None),
        "no sampler": (DataLoader(SAMPLES), None),
        "odd batches": (DataLoader(SAMPLES, batch_size=3), None),
        "shuffled alike": (DataLoader(SAMPLES, shuffle=True, generator=torch.Generator().manual_seed(0)), None),
        "uneven ranks": (list(DataLoader([SAMPLES[:5], [], SAMPLES[5:6], SAMPLES[6:]][rank] or [])), True),
        "uneven replicas": (list(DataLoader([SAMPLES[:7], SAMPLES[7:]][replica])), False),
    }[kind]
    wrapped, epochs = deepspeed_alst.wrap_loader(loader, mpu, per_rank), []
    for epoch in range(2):
        wrapped.set_epoch(epoch)
        batches = list(wrapped)
        assert len(batches) == len(wrapped) and len(batches) % accumulate == 0
        assert sum(each["num_items_in_batch"] for each in batches) == pytest.approx(8 * 3 / 2)
        epochs.append([mark for each in batches for mark in each["labels"][:, 0].tolist() if mark != -100])
    return epochs


@pytest.mark.parametrize("accumulate", [1, 2, 3])
@pytest.mark.parametrize(
    "kind",
    [
        "sampler over ranks",
        "sampler over replicas",
        "no sampler",
        "odd batches",
        "shuffled alike",
        "uneven ranks",
        "uneven replicas",
    ],
)
def test_each_sample_is_trained_once_an_epoch(ranks, kind, accumulate):
    first, twin, second, other_twin = ranks(4).run(_epochs, kind, accumulate)
    assert (first, second) == (twin, other_twin)
    assert [sorted(first[epoch] + second[epoch]) for epoch in range(2)] == [list(range(8))] * 2
    assert (first[0] != first[1]) == kind.startswith(("sampler", "shuffled"))


def _stream():
    wrapped = deepspeed_alst.wrap_loader((batch(seed=seed) for seed in range(3)), make_mpu(), per_rank=True)
    with pytest.raises(TypeError, match="no len"):
        len(wrapped)
    return sum(1 for _ in wrapped)


def test_stream_without_a_length(ranks):
    assert ranks(2).run(_stream) == [6, 6]


def _misuse(kind):
    mpu = make_mpu()

    def failing():
        yield batch()
        yield batch() if mpu.world.rank else 1 / 0

    loader, per_rank = {
        "cannot tell": ([batch()], None),
        "drew different ones": ([batch(seed=mpu.world.rank // 3)], False),
        "division by zero": (failing(), False),
        "cannot be filled in": ([{"input_ids": batch()["input_ids"]}] * (1 + mpu.get_data_parallel_rank()), False),
    }[kind]
    list(deepspeed_alst.wrap_loader(loader, mpu, per_rank))


@pytest.mark.parametrize("kind", ["cannot tell", "drew different ones", "division by zero", "cannot be filled in"])
def test_misuse_stops_every_rank(ranks, kind):
    fails_everywhere(ranks(4), kind, _misuse, kind)


def _another_ignored_label():
    plain, rows = build(tiny()), batch(1, 21, labelled=range(16, 21))
    expected = plain(**rows).loss
    mpu = deepspeed_alst.prepare(plain, ds_config(2))
    marked = {**rows, "labels": rows["labels"].clamp(min=-1), "ignore_index": -1}
    (loaded,) = deepspeed_alst.wrap_loader([marked], mpu, per_rank=False)
    assert loaded["num_items_in_batch"] == 5
    torch.testing.assert_close(plain(**loaded).loss, expected)


def test_labels_are_counted_by_the_batch_s_ignore_index(ranks):
    ranks(2).run(_another_ignored_label)
