"""Divides a sequence among the ranks of a ring, so that all have equally many tokens and about equal work.

A zigzag gives each rank an early and a late chunk, which evens out one causal document. Packed documents and trees
need more: the sequence is cut into stretches, so that each costly segment is a stretch with a zigzag of its own.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from deepspeed_alst.batch.segments import Segments
from deepspeed_alst.parallel.indices import overlap, zigzag_spans

RingSpans = list[list[range]]  # These are the places that each rank of a ring holds, in rising order.

# Starting a block takes about as long as attending this many pairs of a query and a key. On a GPU, that is 50 µs of
# launches at 100 billion pairs a second.
BLOCK_COST_ON_CPU = 2_000
BLOCK_COST_ON_GPU = 5_000_000
_EVEN_ENOUGH = 1.03
_COUNTS_TO_TRY = (1, 2, 4, 8, 16, 32, 64, 128, 256)


def zigzag(edges: Sequence[int], size: int) -> RingSpans:
    """Gives each stretch between neighbouring `edges` a zigzag. In a real ring, `2 * size` must divide each edge."""
    spans: RingSpans = [[] for _ in range(size)]
    for start, stop in itertools.pairwise(edges):
        for rank in range(size):
            chunks = zigzag_spans(stop - start, size, rank)
            spans[rank] += [range(start + chunk.start, start + chunk.stop) for chunk in chunks]
    return spans


def balanced(segments: Segments, size: int, block_cost: float = BLOCK_COST_ON_CPU) -> RingSpans:
    """Returns spans under which causal attention takes each rank about equally long in every step of the ring.

    A further span costs a block in each step, so it is made only if it saves more than that.
    """
    best = zigzag([0, segments.length], size)
    if size == 1:
        return best
    work = _work_of_segments(segments)
    costliest_first = np.argsort(-work, kind="stable")
    pairs = _pairs_between_ranks(segments, best)
    even_share = pairs.sum() / size
    least_cost = _waited_for(pairs)
    for count in _COUNTS_TO_TRY:
        if least_cost <= _EVEN_ENOUGH * even_share:
            break
        edges = {0, segments.length}
        for index in costliest_first[:count]:
            edges |= {round(edge / (2 * size)) * 2 * size for edge in (segments[index].start, segments[index].stop)}
        further_spans = 2 * (len(edges) - 2)
        if further_spans == 0:
            continue
        cost_of_blocks = further_spans * size * block_cost
        if even_share + cost_of_blocks >= least_cost:
            break
        spans = zigzag(sorted(edges), size)
        cost = _waited_for(_pairs_between_ranks(segments, spans)) + cost_of_blocks
        if cost < least_cost:
            best, least_cost = spans, cost
    return best


def imbalance(segments: Segments, spans: RingSpans) -> float:
    """Returns the pairs of a query and a key that the ring waits for, over the mean of the ranks' pairs."""
    pairs = _pairs_between_ranks(segments, spans)
    return _waited_for(pairs) * len(spans) / pairs.sum()


def _waited_for(pairs: np.ndarray) -> float:
    """The ranks wait for each other after every step, so each step counts with the pairs of its busiest rank."""
    ranks = np.arange(len(pairs))
    return float(sum(pairs[ranks, ranks - step].max() for step in ranks))


def _pairs_between_ranks(segments: Segments, spans: RingSpans) -> np.ndarray:
    """Returns how many pairs attend, `[rank of the query, rank of the key]`."""
    pairs = np.zeros((len(spans), len(spans)))
    # For each segment, this counts each rank's tokens on the path as far as the loop has come.
    on_path = np.zeros((len(segments), len(spans)))
    in_order = sorted(((span, rank) for rank, own in enumerate(spans) for span in own), key=lambda pair: pair[0].start)
    for span, rank in in_order:
        for index in segments.overlapping(span):
            segment = segments[index]
            queries = overlap(segment.tokens, span)
            if queries.start == segment.start and segment.parent is not None:
                on_path[index] = on_path[segment.parent]
            pairs[rank] += len(queries) * on_path[index]
            pairs[rank, rank] += len(queries) * (len(queries) + 1) / 2
            on_path[index, rank] += len(queries)
    return pairs


def _work_of_segments(segments: Segments) -> np.ndarray:
    """Returns the number of pairs in which each segment has the query or the key."""
    lengths = np.array([len(segment.tokens) for segment in segments], float)
    descendants = np.zeros(len(segments))
    for index, segment in reversed(list(enumerate(segments))):
        if segment.parent is not None:
            descendants[segment.parent] += descendants[index] + lengths[index]
    return lengths * (np.array(segments.depths) + lengths / 2 + descendants)
