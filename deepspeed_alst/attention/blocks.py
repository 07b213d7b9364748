"""Cutting causal attention over documents into blocks of bounded size. Pure arithmetic.

Only blocks with a visible pair are listed, so work follows the documents' own lengths and the window.
"""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from deepspeed_alst.kernels.base import Block
from deepspeed_alst.parallel.indices import as_slice, overlap, with_origins

_FEWEST_MASKED_ROWS, _MOST_MASKED_ROWS = 256, 2048
_MOST_DOCUMENTS = 65535  # FlashAttention gives each its own row of the launch grid, of which CUDA allows this many.
Cut = Callable[[range], list[range]]
_Pair = tuple[range, range, bool]  # queries, keys, and whether the block is causal


@dataclass(frozen=True)
class Row:
    """A run of queries, and the blocks that lie within it."""

    queries: slice
    blocks: list[Block]


def row_height(limit: int, window: int | None, varlen: bool) -> int:
    """Returns the most queries in a block. A kernel that is not `varlen` masks a window's pairs, and skips none."""
    if not window or varlen:
        return limit
    return min(limit, max(_FEWEST_MASKED_ROWS, window // 4), _MOST_MASKED_ROWS)


def split_at_chunks(boundaries: Sequence[int], chunk: int) -> list[int]:
    """Chunked attention is full attention within documents cut every `chunk` tokens."""
    starts = [start for first, last in itertools.pairwise(boundaries) for start in range(first, last, chunk)]
    return [*starts, boundaries[-1]]


def plan_rows(
    boundaries: Sequence[int],
    query_spans: Sequence[range],
    key_spans: Sequence[range],
    window: int | None,
    cut_queries: Cut,
    cut_keys: Cut,
    two_way: Sequence[range] = (),
) -> list[Row]:
    """Spans lie in the sequence; slices index them laid end to end. A row's causal block, if it has one, is first.

    In each of the `two_way` runs, which are in order, tokens also see all later ones.
    """
    reach = window or boundaries[-1]
    rows = []
    for span, origin in with_origins(query_spans):
        for index in range(bisect.bisect_right(boundaries, span.start) - 1, bisect.bisect_left(boundaries, span.stop)):
            document = range(boundaries[index], boundaries[index + 1])
            for queries in cut_queries(overlap(document, span)):
                earlier = range(max(document.start, queries.start - reach + 1), queries.start)
                first = bisect.bisect_right(two_way, queries.start, key=lambda run: run.stop)
                runs = two_way[first : bisect.bisect_left(two_way, queries.stop, key=lambda run: run.start)]
                blocks = []
                for key_span, key_origin in sorted(with_origins(key_spans), key=lambda pair: pair[0] != span):
                    found = _diagonal(queries, runs, reach) if key_span == span else []
                    for keys in cut_keys(overlap(earlier, key_span)):
                        found += _before(queries, keys, reach)
                    for keys in cut_keys(overlap(range(queries.stop, runs[-1].stop), key_span)) if runs else ():
                        found.append((overlap(queries, runs[-1]), keys, False))
                    for part, keys, causal in found:
                        if part and keys:
                            left = reach - 1 - (part.stop - keys.stop) if part.stop - keys.start > reach else None
                            blocks.append(Block(as_slice(part, origin), as_slice(keys, key_origin), causal, left))
                if blocks:
                    rows.append(Row(as_slice(queries, origin), blocks))
    return rows


def _before(queries: range, keys: range, reach: int) -> list[_Pair]:
    """Queries that see all these earlier keys, then those whose window ends among them."""
    parts = range(keys.start + reach), range(keys.start + reach, keys.stop + reach - 1)
    return [(overlap(queries, part), keys, False) for part in parts]


def _diagonal(queries: range, runs: Sequence[range], reach: int) -> list[_Pair]:
    """The queries against their own keys. Only this square is cut at the runs, so the other blocks stay large."""
    inside = [overlap(run, queries) for run in runs]
    edges = [queries.start, *(edge for run in inside for edge in (run.start, run.stop)), queries.stop]
    found = []
    for at, part in enumerate(itertools.starmap(range, itertools.pairwise(edges))):
        found.append((part, part, at % 2 == 0))
        found += _before(part, range(max(queries.start, part.start - reach + 1), part.start), reach)
    return found


def merge_documents(rows: list[Row], limit: int, may_join: Callable[[Block], bool]) -> list[Row]:
    """Join neighbouring self-contained rows into blocks of up to `limit` tokens, for a variable-length kernel."""
    runs: list[list[Row]] = []
    for row in rows:
        joins = runs and all(_stands_alone(each) and may_join(each.blocks[0]) for each in (row, runs[-1][0]))
        if joins and len(runs[-1]) < _MOST_DOCUMENTS and row.queries.stop - runs[-1][0].queries.start <= limit:
            runs[-1].append(row)
        else:
            runs.append([row])
    return [run[0] if len(run) == 1 else _merged(run) for run in runs]


def _stands_alone(row: Row) -> bool:
    return len(row.blocks) == 1 and row.blocks[0].causal


def _merged(run: list[Row]) -> Row:
    span = slice(run[0].queries.start, run[-1].queries.stop)
    left = next((row.blocks[0].left for row in run if row.blocks[0].left is not None), None)
    return Row(span, [Block(span, span, True, left, (0, *(row.queries.stop - span.start for row in run)))])
