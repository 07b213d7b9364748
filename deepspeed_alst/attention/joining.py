"""Joins neighbouring rows of blocks, so that many short segments go to a kernel in few calls."""

from collections.abc import Callable

from deepspeed_alst.attention.blocks import Cut, Row
from deepspeed_alst.kernels.base import Block
from deepspeed_alst.parallel.indices import as_slice

_MOST_DOCUMENTS = 65535  # FlashAttention gives each its own row of the launch grid, of which CUDA allows this many.


def join_rows(rows: list[Row], height: int, cut: Cut, is_varlen: Callable[[Block], bool], has_trees: bool) -> list[Row]:
    """Returns the same work in rows of up to `height` queries.

    Causal blocks that go to a varlen kernel become one block of several documents. With trees, the blocks in which
    several segments attend to the same ancestor become one too, whose queries are then `cut` as a kernel likes them.
    """

    def is_joinable(row: Row) -> bool:
        return has_trees or (len(row.blocks) == 1 and row.blocks[0].causal and is_varlen(row.blocks[0]))

    def fits(group: list[Row], row: Row) -> bool:
        is_next = row.queries.start == group[-1].queries.stop
        return is_next and len(group) < _MOST_DOCUMENTS and row.queries.stop - group[0].queries.start <= height

    groups: list[list[Row]] = []
    for row in rows:
        if groups and is_joinable(row) and is_joinable(groups[-1][0]) and fits(groups[-1], row):
            groups[-1].append(row)
        else:
            groups.append([row])
    return [_joined(group, cut, is_varlen) for group in groups]


def _joined(rows: list[Row], cut: Cut, is_varlen: Callable[[Block], bool]) -> Row:
    if len(rows) == 1:
        return rows[0]
    diagonals: list[Block] = []
    unmasked_by_keys: dict[tuple[int, int], list[Block]] = {}
    others: list[Block] = []
    for row in rows:
        for block in row.blocks:
            if block.causal and is_varlen(block):
                diagonals.append(block)
            elif not block.causal and block.left is None:
                unmasked_by_keys.setdefault((block.keys.start, block.keys.stop), []).append(block)
            else:
                others.append(block)

    blocks = [_as_documents(run) for run in _with_adjacent_queries(diagonals)]
    for same_keys in unmasked_by_keys.values():
        for run in _with_adjacent_queries(same_keys):
            for queries in cut(range(run[0].queries.start, run[-1].queries.stop)):
                blocks.append(Block(as_slice(queries), run[0].keys, causal=False, left=None))
    return Row(slice(rows[0].queries.start, rows[-1].queries.stop), [*blocks, *others])


def _with_adjacent_queries(blocks: list[Block]) -> list[list[Block]]:
    """Cuts a list of blocks wherever one block's queries do not follow those of the block before."""
    runs: list[list[Block]] = []
    for block in blocks:
        if runs and runs[-1][-1].queries.stop == block.queries.start:
            runs[-1].append(block)
        else:
            runs.append([block])
    return runs


def _as_documents(diagonals: list[Block]) -> Block:
    if len(diagonals) == 1:
        return diagonals[0]
    span = slice(diagonals[0].queries.start, diagonals[-1].queries.stop)
    left = next((block.left for block in diagonals if block.left is not None), None)
    edges = (0, *(block.queries.stop - span.start for block in diagonals))
    return Block(span, span, causal=True, left=left, edges=edges)
