"""A step's documents are dealt to the replicas by their cost."""

import numpy as np
import pytest

from deepspeed_alst.corpus.bundles import Bundle
from deepspeed_alst.corpus.cache import _pack
from deepspeed_alst.train.dealing import deal
from tests.batch.test_balance import long_tailed_lengths

KEYS_PER_TOKEN = 28_000  # A token of Llama-8B costs as much outside attention as in attending to this many keys.


def cost(length):
    return length * (KEYS_PER_TOKEN + length / 2)


def steps_of(lengths, max_length, rows_per_step, count):
    """Packs documents as the command does. Yields the documents' lengths of each step, and their indices by row."""
    rows = _pack([Bundle([(0, int(length))], [0]) for length in lengths], max_length)
    order = np.random.default_rng(0).permutation(len(rows))
    for step in range(count):
        in_step, by_row = [], []
        for row in order[step * rows_per_step : (step + 1) * rows_per_step]:
            by_row.append(range(len(in_step), len(in_step) + len(rows[row])))
            in_step += [bundle.distinct for bundle in rows[row]]
        yield in_step, by_row


def least_possible(lengths, replicas, room):
    """Returns a lower bound on the busiest replica's cost, if each has `room` for so many tokens.

    Some replicas have the k longest documents, and some replica has k + 1 of the `k * replicas + 1` longest. They must
    also take the tokens for which the others have no room, and at best those are tokens of the shortest documents.
    """
    falling = np.sort(lengths)[::-1].astype(float)
    rising = falling[::-1]

    def with_left_over(documents, holders):
        left_over = falling.sum() - documents.sum() - (replicas - holders) * room
        cheapest = np.interp(left_over, [0, *rising.cumsum()], [0, *cost(rising).cumsum()])
        return (cost(documents).sum() + cheapest) / holders

    bounds = [cost(falling).sum() / replicas]
    bounds += [with_left_over(falling[:count], count) for count in range(1, replicas + 1)]
    for more in range(1, min((len(lengths) - 1) // replicas, 8) + 1):
        bounds.append(with_left_over(falling[more * replicas - more : more * replicas + 1], 1))
    return max(bounds)


def checked_deal(lengths, rows, replicas, micro_batches, max_length):
    """Returns each replica's cost, once the deal has been checked."""
    dealt = deal([cost(length) for length in lengths], lengths, rows, replicas, micro_batches, max_length)
    parts = [part for own in dealt for part in own]
    assert [len(own) for own in dealt] == [micro_batches] * replicas
    assert sorted(index for part in parts for index in part) == list(range(len(lengths)))
    assert all(0 < sum(lengths[index] for index in part) <= max_length * len(rows) // len(parts) for part in parts)
    return [sum(cost(lengths[index]) for part in own for index in part) for own in dealt]


@pytest.mark.parametrize(("replicas", "micro_batches"), [(2, 1), (8, 1), (4, 4), (8, 8)])
@pytest.mark.parametrize("max_length", [2**17, pytest.param(2**20, marks=pytest.mark.extended)])
def test_the_busiest_replica_is_within_five_percent_of_the_least_possible(replicas, micro_batches, max_length):
    lengths = np.minimum(long_tailed_lengths(np.random.default_rng(0), 60_000, 1_200_000), max_length)
    for in_step, rows in steps_of(lengths, max_length, replicas * micro_batches, count=4):
        busiest = max(checked_deal(in_step, rows, replicas, micro_batches, max_length))
        assert busiest <= 1.05 * least_possible(in_step, replicas, micro_batches * max_length)


@pytest.mark.parametrize("seed", range(20))
def test_any_rows_give_a_valid_deal(seed):
    rng = np.random.default_rng(seed)
    replicas, micro_batches, rows_in_micro_batch = map(int, rng.integers(1, 4, 3))
    lengths = rng.integers(2, rng.choice([5, 20, 33]), 3000)
    for in_step, rows in steps_of(lengths, 32, replicas * micro_batches * rows_in_micro_batch, count=3):
        checked_deal(in_step, rows, replicas, micro_batches, 32)
