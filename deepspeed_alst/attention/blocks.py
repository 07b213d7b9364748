"""Cuts causal attention over segments into blocks of bounded size. This is pure arithmetic.

Only blocks with a visible pair are listed, so the work follows the documents' own lengths and the window.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from deepspeed_alst.batch.segments import Segments
from deepspeed_alst.kernels.base import Block
from deepspeed_alst.parallel.indices import as_slice, overlap, with_origins

_FEWEST_MASKED_ROWS = 256
_MOST_MASKED_ROWS = 2048

# This cuts a run of tokens into pieces that a kernel can take.
Cut = Callable[[range], list[range]]


@dataclass(frozen=True)
class Row:
    """A `Row` is a run of queries, and the blocks that lie within it."""

    queries: slice
    blocks: list[Block]


class _Rectangle(NamedTuple):
    """Holds queries against keys, by their places in the sequence.

    If the keys belong to an ancestor, `skipped` tokens lie between them and the queries that are not on the queries'
    path. A window does not count those.
    """

    queries: range
    keys: range
    causal: bool = False
    skipped: int = 0


def row_height(limit: int, window: int | None, varlen: bool) -> int:
    """Returns the most queries in a block. A kernel that is not `varlen` masks a window's pairs, and skips none."""
    if not window or varlen:
        return limit
    return min(limit, max(_FEWEST_MASKED_ROWS, window // 4), _MOST_MASKED_ROWS)


class BlockPlanner:
    """Lists the blocks in which each token attends to its path, as far back as `window` allows.

    In each of the `two_way` runs, which are in order, tokens also attend to all later tokens of the run.
    """

    def __init__(
        self, segments: Segments, window: int | None, cut_queries: Cut, cut_keys: Cut, two_way: Sequence[range] = ()
    ) -> None:
        self._segments = segments
        self._window = window or segments.length
        self._cut_queries = cut_queries
        self._cut_keys = cut_keys
        self._two_way = two_way

    def rows(self, query_spans: Sequence[range], key_spans: Sequence[range]) -> list[Row]:
        """Returns the work of these queries against these keys. A row's causal block, if it has one, comes first.

        The spans lie in the sequence. The slices of the result index the spans laid end to end.
        """
        rows = []
        for span, origin in with_origins(query_spans):
            own_span_first = sorted(with_origins(key_spans), key=lambda pair: pair[0] != span)
            for index in self._segments.overlapping(span):
                for queries in self._cut_queries(overlap(self._segments[index].tokens, span)):
                    path = list(self._path_before(index, queries))
                    runs = self._two_way_runs_in(queries)
                    in_reach = range(path[-1][0].start, max([queries.stop, *(run.stop for run in runs)]))
                    blocks = [
                        self._block(rectangle, origin, key_origin)
                        for key_span, key_origin in own_span_first
                        if overlap(key_span, in_reach)
                        for rectangle in self._rectangles(queries, path, runs, key_span)
                        if rectangle.queries and rectangle.keys
                    ]
                    if blocks:
                        rows.append(Row(as_slice(queries, origin), blocks))
        return rows

    def _rectangles(
        self, queries: range, path: Sequence[tuple[range, int]], runs: Sequence[range], key_span: range
    ) -> Iterator[_Rectangle]:
        """Yields what `queries` see of `key_span`, given their earlier keys and two-way runs. Some may be empty."""
        if queries.start in key_span:
            yield from self._diagonal(queries, runs)
        for earlier, skipped in path:
            for keys in self._cut_keys(overlap(earlier, key_span)):
                yield from self._against_earlier(queries, keys, skipped)
        if runs:
            later = range(queries.stop, runs[-1].stop)
            for keys in self._cut_keys(overlap(later, key_span)):
                yield _Rectangle(overlap(queries, runs[-1]), keys)

    def _path_before(self, index: int, queries: range) -> Iterator[tuple[range, int]]:
        """Yields the runs of earlier keys that the first query sees, latest first, with their skipped tokens."""
        segments = self._segments
        oldest_visible = queries.start - self._window + 1
        yield range(max(segments[index].start, oldest_visible), queries.start), 0
        path_start = segments[index].start - segments.depths[index]
        for ancestor in segments.ancestors(index):
            start, stop, _ = segments[ancestor]
            skipped = path_start - (start - segments.depths[ancestor])
            if stop + skipped <= oldest_visible:
                return
            yield range(max(start, oldest_visible - skipped), stop), skipped

    def _against_earlier(self, queries: range, keys: range, skipped: int = 0) -> Iterator[_Rectangle]:
        """Yields the queries that see all these earlier keys, and then those whose window ends among the keys."""
        first_to_miss_one = keys.start + skipped + self._window
        first_to_miss_all = keys.stop + skipped + self._window - 1
        yield _Rectangle(overlap(queries, range(first_to_miss_one)), keys, skipped=skipped)
        yield _Rectangle(overlap(queries, range(first_to_miss_one, first_to_miss_all)), keys, skipped=skipped)

    def _diagonal(self, queries: range, runs: Sequence[range]) -> Iterator[_Rectangle]:
        """Yields the queries against their own keys. Only this square is cut at the runs, so the others stay large."""
        edges = [queries.start]
        for run in runs:
            inside = overlap(run, queries)
            edges += [inside.start, inside.stop]
        edges.append(queries.stop)
        for number, (start, stop) in enumerate(itertools.pairwise(edges)):
            part = range(start, stop)
            is_two_way = number % 2 == 1
            yield _Rectangle(part, part, causal=not is_two_way)
            yield from self._against_earlier(part, range(max(queries.start, start - self._window + 1), start))

    def _two_way_runs_in(self, queries: range) -> Sequence[range]:
        first = bisect.bisect_right(self._two_way, queries.start, key=lambda run: run.stop)
        stop = bisect.bisect_left(self._two_way, queries.stop, key=lambda run: run.start)
        return self._two_way[first:stop]

    def _block(self, rectangle: _Rectangle, query_origin: int, key_origin: int) -> Block:
        queries, keys, causal, skipped = rectangle
        left = None
        if queries.stop - (keys.start + skipped) > self._window:
            # A kernel lines the last query up with the last key, so the distance between the two is taken off.
            left = self._window - 1 - (queries.stop - (keys.stop + skipped))
        return Block(as_slice(queries, query_origin), as_slice(keys, key_origin), causal, left)
