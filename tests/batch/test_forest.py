"""Forests against the documents that they were made from."""

import itertools

import numpy as np

from deepspeed_alst.batch.forest import SHORTEST_SHARED, find_forest
from deepspeed_alst.batch.segments import Segment, Segments
from tests.batch.test_segments import paths
from tests.trees import random_documents


def forest_of(documents):
    edges = [0, *itertools.accumulate(map(len, documents))]
    return find_forest(np.concatenate(documents), edges), edges


def test_each_token_keeps_its_path_and_descendants_are_contiguous():
    deepest = 0
    for seed in range(100):
        documents = [document["input_ids"][0].numpy() for document in random_documents(seed, count=8)]
        forest, edges = forest_of(documents)
        segments, tokens = Segments(forest.segments), np.empty(forest.distinct, int)
        tokens[forest.places] = np.concatenate(documents)
        assert set(forest.places) == set(range(forest.distinct))
        all_paths = paths(segments)
        for document, (start, stop) in zip(documents, itertools.pairwise(edges), strict=True):
            assert all_paths[forest.places[stop - 1]] == forest.places[start:stop].tolist()
            assert (tokens[forest.places[start:stop]] == document).all()
        for index in range(len(segments)):
            descendants = [other for other in range(len(segments)) if index in segments.ancestors(other)]
            assert descendants == list(range(index + 1, index + 1 + len(descendants)))
            deepest = max(deepest, len(list(segments.ancestors(index))))
    assert deepest >= 2


def test_a_prompt_with_answers_is_one_parent_and_its_children():
    forest, _ = forest_of([[*range(100), 200 + answer, 7] for answer in range(3)])
    assert forest.segments == [Segment(0, 100), Segment(100, 102, 0), Segment(102, 104, 0), Segment(104, 106, 0)]


def test_a_short_common_beginning_is_left_alone():
    assert forest_of([[*range(SHORTEST_SHARED - 1), ending] for ending in (100, 101)])[0] is None
    assert forest_of([[*range(SHORTEST_SHARED), ending] for ending in (100, 101)])[0].distinct == SHORTEST_SHARED + 2


def test_a_beginning_that_is_small_beside_what_follows_is_left_alone():
    assert forest_of([[*range(30), *[ending] * 4000] for ending in (100, 101)])[0] is None


def test_the_short_turns_of_a_long_chat_add_up_to_shared_segments():
    history = np.arange(10_000)
    documents = [np.append(history[: 5 * turn], -turn) for turn in range(1, 2000)]  # This is too deep for recursion.
    assert forest_of(documents)[0].distinct < 0.01 * sum(map(len, documents))
