"""Segments against each token's path, written out."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeed_alst.batch.segments import Segment, Segments


@st.composite
def forests(draw, longest=9):
    """Draws segments of which each starts a document or goes on from any earlier one."""
    segments, start = [], 0
    for index, length in enumerate(draw(st.lists(st.integers(1, longest), min_size=1, max_size=6))):
        parent = draw(st.sampled_from([None, None, *range(index)]))
        segments.append(Segment(start, start + length, parent))
        start += length
    return Segments(segments)


def paths(segments):
    """Returns each token's path: the places of the tokens before it, and then its own."""
    result = []
    for start, stop, parent in segments:
        before = [] if parent is None else result[segments[parent].stop - 1]
        result += [[*before, *range(start, place + 1)] for place in range(start, stop)]
    return result


@settings(derandomize=True)
@given(forests())
def test_depths_and_ancestors_follow_the_path(segments):
    for index, segment in enumerate(segments):
        before = paths(segments)[segment.start][:-1]
        ancestors = reversed(list(segments.ancestors(index)))
        assert [place for ancestor in ancestors for place in segments[ancestor].tokens] == before
        assert segments.depths[index] == len(before)


@settings(derandomize=True)
@given(forests(), st.integers(1, 8))
def test_chunks_are_counted_along_the_path(segments, chunk):
    expected = [path[(len(path) - 1) // chunk * chunk :] for path in paths(segments)]
    assert paths(segments.restarted_every(chunk)) == expected


@settings(derandomize=True)
@given(forests())
def test_the_previous_token_is_the_one_before_on_the_path(segments):
    for place, path in enumerate(paths(segments)):
        assert segments.previous(place) == (path[-2] if len(path) > 1 else None)


@pytest.mark.parametrize("second", [Segment(3, 4), Segment(2, 2), Segment(2, 4, 1)], ids=["gap", "empty", "own parent"])
def test_segments_must_cover_the_sequence_in_order(second):
    with pytest.raises(ValueError, match="must hold tokens"):
        Segments([Segment(0, 2), second])
