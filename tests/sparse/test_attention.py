"""Sparse attention's maths, and the paths along which it finds keys."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from deepspeed_alst.batch.segments import Segment, Segments
from deepspeed_alst.sparse import attention, torch_kernel
from deepspeed_alst.sparse.paths import NONE, Paths
from tests.sparse.reference import FORMS, assert_all_close, results


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_it_equals_dense_attention_under_the_mask(form, has_sinks):
    with (
        mock.patch.object(attention, "PICKS_AT_ONCE_ON_CPU", 400),
        mock.patch.object(torch_kernel, "COPIED_BYTES", 30_000),
    ):
        assert_all_close(*results(FORMS[form], has_sinks), tolerance=1e-5)


def test_bf16_is_as_close_as_its_rounding():
    assert_all_close(*results(FORMS["latent"], True, dtype=torch.bfloat16), tolerance=1e-2)


@pytest.mark.parametrize("seed", range(20))
def test_windows_blocks_and_groups_follow_the_path(seed):
    rng, pieces = random.Random(seed), []
    for index in range(6):
        start = pieces[-1].stop if pieces else 0
        pieces.append(Segment(start, start + rng.randint(1, 11), rng.choice([None, *range(index)])))
    segments, size = Segments(pieces), rng.randint(1, 6)
    addresses = torch.randperm(segments.length, generator=torch.Generator().manual_seed(seed))
    layout = SimpleNamespace(
        segments=segments,
        length=segments.length,
        shard_length=segments.length,
        addresses=lambda: addresses,
        topology=SimpleNamespace(sequence=SimpleNamespace(rank=0)),
    )
    paths = Paths(layout, torch.device("cpu"))

    def found(walk, place):
        return [address for address in walk(addresses[place].int(), size).tolist() if address != NONE]

    for place in range(segments.length):
        path = [place]
        while segments.previous(path[0]) is not None:
            path.insert(0, segments.previous(path[0]))
        path = addresses[path].tolist()
        assert found(paths.window, place) == path[-size:][::-1]
        assert found(paths.blocks, place) == path[(len(path) - 1) // size * size :][::-1]
        assert found(paths.group_ends, place) == path[size - 1 :: size][::-1]
