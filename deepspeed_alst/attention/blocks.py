"""Cutting causal attention over documents into blocks of bounded size. Pure arithmetic.

Only blocks with a visible pair are listed, so work follows the documents' own lengths and the window.
"""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from deepspeed_alst.parallel.indices import as_slice, overlap, pieces, with_origins


@dataclass(frozen=True)
class Block:
    """Queries against keys, in flash attention's terms: the last query lines up with the last key."""

    queries: slice
    keys: slice
    causal: bool
    left: int | None  # keys visible before the one that lines up; None for all
    edges: tuple[int, ...] = ()  # cumulative lengths, if the block holds several documents
    cache: dict = field(default_factory=dict, compare=False)  # a kernel's tensors, made once a batch


@dataclass(frozen=True)
class Row:
    """A run of queries, and the blocks that lie within it."""

    queries: slice
    blocks: list[Block]


def split_at_chunks(boundaries: Sequence[int], chunk: int) -> list[int]:
    """Chunked attention is full attention within documents cut every `chunk` tokens."""
    starts = [start for first, last in itertools.pairwise(boundaries) for start in range(first, last, chunk)]
    return [*starts, boundaries[-1]]


def plan_rows(
    boundaries: Sequence[int],
    query_spans: Sequence[range],
    key_spans: Sequence[range],
    window: int | None,
    height: int,
    width: int,
) -> list[Row]:
    """Blocks of at most `height` by `width`. Spans lie in the sequence; slices index them laid end to end."""
    reach = window or boundaries[-1]
    rows = []
    for span, origin in with_origins(query_spans):
        for index in range(bisect.bisect_right(boundaries, span.start) - 1, bisect.bisect_left(boundaries, span.stop)):
            document = range(boundaries[index], boundaries[index + 1])
            for queries in pieces(overlap(document, span), height):
                earlier = range(max(document.start, queries.start - reach + 1), queries.start)
                blocks = []
                for key_span, key_origin in with_origins(key_spans):
                    found = [(queries, queries)] if key_span == span else []
                    for keys in pieces(overlap(earlier, key_span), width):
                        # Queries that see all these keys, then those whose window ends among them.
                        found.append((overlap(queries, range(keys.start + reach)), keys))
                        found.append((overlap(queries, range(keys.start + reach, keys.stop + reach - 1)), keys))
                    for part, keys in found:
                        if part:
                            left = reach - 1 - (part.stop - keys.stop) if part.stop - keys.start > reach else None
                            blocks.append(Block(as_slice(part, origin), as_slice(keys, key_origin), part == keys, left))
                if blocks:
                    rows.append(Row(as_slice(queries, origin), blocks))
    return rows


def merge_documents(rows: list[Row], limit: int) -> list[Row]:
    """Join neighbouring self-contained rows into blocks of up to `limit` tokens, for a variable-length kernel."""
    runs: list[list[Row]] = []
    for row in rows:
        joins = runs and _stands_alone(row) and _stands_alone(runs[-1][0])
        if joins and row.queries.stop - runs[-1][0].queries.start <= limit:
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
