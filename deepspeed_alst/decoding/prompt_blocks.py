"""Finds which of a rank's prompt keys the rows can still see, and cuts those keys into blocks for a decoding step."""

from typing import NamedTuple

import torch
from torch import Tensor

from deepspeed_alst.attention.call import MaskSpec
from deepspeed_alst.decoding.rows import Rows
from deepspeed_alst.parallel.indices import as_slice, pieces

# A block has at most so many pairs of a row and a key, which bounds its scores.
MOST_PAIRS_ON_GPU = 1 << 21
MOST_PAIRS_ON_CPU = 1 << 17
# Short segments share a masked block of up to this part of those pairs, as a call costs more than a few unused scores.
_JOINED_SHARE = 1 / 8


class PromptBlock(NamedTuple):
    """A `PromptBlock` is a slice of the kept keys, and the `rows` that read any of them.

    `visible` is `[rows, keys]`, or None if those rows see all the keys.
    """

    keys: slice
    rows: Tensor
    visible: Tensor | None


class _Span(NamedTuple):
    keys: range
    rows: frozenset[int]
    has_one_segment: bool


def first_visible(mask: MaskSpec, depths: Tensor) -> Tensor:
    """Returns the depth of the first key that the tokens at `depths` see."""
    if mask.window is not None:
        return (depths - mask.window + 1).clamp(min=0)
    if mask.chunk:
        return depths - depths % mask.chunk
    return torch.zeros_like(depths)


class PromptBlocks:
    """`PromptBlocks` serve all layers with one kind of mask. All rows below a segment read its keys in one block.

    `kept` lists, on the CPU, the rows of this rank's shard whose keys the cache must hold.
    """

    def __init__(self, rows: Rows, mask: MaskSpec) -> None:
        self._rows = rows
        self._mask = mask
        segments, places = rows.layout.segments, rows.layout.owned()
        starts = torch.tensor(segments.starts)
        is_on_path = torch.zeros(len(rows), len(segments), dtype=torch.bool)
        for row, last in enumerate((torch.searchsorted(starts, rows.last_places, right=True) - 1).tolist()):
            is_on_path[row, [last, *segments.ancestors(last)]] = True

        segment_of_key = torch.searchsorted(starts, places, right=True) - 1
        depth_of_key = rows.layout.indices_in_documents()[0]
        first_by_row = first_visible(mask, rows.prompt_lengths)
        first_by_segment = first_by_row[:, None].where(is_on_path, rows.layout.length).amin(0)
        self.kept = (depth_of_key >= first_by_segment[segment_of_key]).nonzero().flatten()

        most_pairs = MOST_PAIRS_ON_CPU if rows.device.type == "cpu" else MOST_PAIRS_ON_GPU
        self._spans = _spans(segment_of_key[self.kept], is_on_path, most_pairs)
        self._span_rows = [rows.on_device(torch.tensor(sorted(span.rows))) for span in self._spans]
        self._is_on_path = rows.on_device(is_on_path)
        self._segment_of_key = rows.on_device(segment_of_key[self.kept])
        self._depth_of_key = rows.on_device(depth_of_key[self.kept])

    def in_step(self) -> list[PromptBlock]:
        """Returns the blocks of the present step."""
        return self._rows.once_a_step(self, self._new_blocks)

    def _new_blocks(self) -> list[PromptBlock]:
        first = first_visible(self._mask, self._rows.depths_on_device)
        sees_whole_path = self._mask.window is None and not self._mask.chunk
        blocks = []
        for span, rows in zip(self._spans, self._span_rows, strict=True):
            keys, visible = as_slice(span.keys), None
            if not (span.has_one_segment and sees_whole_path):
                on_path = self._is_on_path[rows][:, self._segment_of_key[keys]]
                visible = on_path & (self._depth_of_key[keys] >= first[rows, None])
            blocks.append(PromptBlock(keys, rows, visible))
        return blocks


def _spans(segment_of_key: Tensor, is_on_path: Tensor, most_pairs: int) -> list[_Span]:
    """Cuts long segments into pieces, and joins short ones."""
    spans: list[_Span] = []
    start = 0
    segments, counts = segment_of_key.unique_consecutive(return_counts=True)
    for segment, count in zip(segments.tolist(), counts.tolist(), strict=True):
        keys = range(start, start + count)
        start = keys.stop
        rows = frozenset(is_on_path[:, segment].nonzero().flatten().tolist())
        if spans:
            joined = _Span(range(spans[-1].keys.start, keys.stop), spans[-1].rows | rows, has_one_segment=False)
            if len(joined.keys) * len(joined.rows) <= most_pairs * _JOINED_SHARE:
                spans[-1] = joined
                continue
        spans += [_Span(piece, rows, has_one_segment=True) for piece in pieces(keys, max(most_pairs // len(rows), 1))]
    return spans
