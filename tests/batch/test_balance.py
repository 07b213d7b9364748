"""The ring's spans give every rank the same tokens and about the same work."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings

from deepspeed_alst.batch.balance import BLOCK_COST_ON_GPU, balanced, imbalance, zigzag
from deepspeed_alst.batch.segments import Segment, Segments
from tests.batch.test_segments import forests, paths


def with_filler(segments, ring):
    filler = -segments[-1].stop % (2 * ring)
    if filler:
        segments = [*segments, Segment(segments[-1].stop, segments[-1].stop + filler)]
    return Segments(segments)


def packed(lengths, parents=None):
    edges = [0, *itertools.accumulate(map(int, lengths))]
    return list(map(Segment, edges, edges[1:], parents or [None] * len(lengths)))


def long_tailed_lengths(rng, count, longest):
    """Returns log-normal lengths, whose top 1% hold about 44% of the tokens (ByteScale, arXiv 2502.21231)."""
    return np.clip(rng.lognormal(np.log(longest / 2000), 2.25, count), 2, longest).astype(int)


def chat(turns):
    """Each turn adds to the history, and has a long answer that the history leaves out."""
    parents = [None, 0]
    for turn in range(1, turns):
        parents += [2 * turn - 2, 2 * turn]
    return packed([1200, 6000] * turns, parents)


SHAPES = {
    "one long and many short": packed([2048, *[64] * 32]),
    "long ones first": packed([*[4096] * 100, *[64] * 6400]),
    "answers": packed([4096, *[64] * 16], [None, *[0] * 16]),
    "long answers": packed([4096, 9000, 100, 20000, 3000], [None, 0, 0, 0, 0]),
    "chat": chat(20),
    **{f"long tail {seed}": packed(long_tailed_lengths(np.random.default_rng(seed), 300, 10**6)) for seed in range(5)},
}


@pytest.mark.parametrize("ring", [2, 3, 8])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_busiest_rank_is_within_five_percent_of_the_mean(shape, ring):
    segments = with_filler(SHAPES[shape], ring)
    spans = balanced(segments, ring)
    assert imbalance(segments, spans) < 1.05
    assert len({sum(map(len, own)) for own in spans}) == 1
    assert all(own == sorted(own, key=lambda span: span.start) for own in spans)


def test_one_document_keeps_one_zigzag():
    assert balanced(Segments.of_documents([0, 4096]), 4) == zigzag([0, 4096], 4)


def test_a_gpu_cuts_only_documents_whose_work_outweighs_the_launches():
    short, long = (Segments(packed([length, *[length // 32] * 32])) for length in (2048, 65536))
    assert balanced(short, 2, BLOCK_COST_ON_GPU) == zigzag([0, short.length], 2)
    assert imbalance(long, balanced(long, 2, BLOCK_COST_ON_GPU)) < 1.01


@settings(derandomize=True, deadline=None)
@given(forests())
def test_the_imbalance_counts_the_pairs_of_every_step(segments):
    segments = with_filler(segments, 3)
    spans = balanced(segments, 3, block_cost=0)
    owner = {place: rank for rank, own in enumerate(spans) for span in own for place in span}
    pairs = np.zeros((3, 3))
    for query, path in enumerate(paths(segments)):
        for key in path:
            pairs[(owner[query] - owner[key]) % 3, owner[query]] += 1
    assert imbalance(segments, spans) == pytest.approx(pairs.max(1).sum() / (pairs.sum() / 3))
