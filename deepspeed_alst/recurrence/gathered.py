"""Runs a mixer on the gathered sequence. That is exact for any module, but more ranks save it nothing."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.batch.segments import Segments
from deepspeed_alst.parallel.collectives import assemble
from deepspeed_alst.trees import at, tensors_in, token_dim, with_tensors


def run_gathered(forward: Callable[..., Any], layout: Layout, args: Any, kwargs: Any) -> Any:
    """Returns this rank's part of `forward` on each whole document alone, given arguments `[1, shard, ...]`.

    All ranks call this together. Each runs the paths that end in its shard, from their starts, so a segment that
    several paths share runs once for each.
    """
    owned, segments = layout.owned(), layout.segments
    shards = tensors_in((args, kwargs))
    dims = [token_dim(shard, layout.shard_length) for shard in shards]
    by_segment = [_gather_segments(shard, dim, layout) for shard, dim in zip(shards, dims, strict=True)]
    places = owned.tolist()
    outputs = []
    for first, last in _chains(segments):
        start, stop = segments[first].start, segments[last].stop
        rows = slice(bisect.bisect_left(places, start), bisect.bisect_left(places, stop))
        own_tokens = owned[rows] - start + segments.depths[first]
        if len(own_tokens) == 0:
            continue
        path = sorted([last, *segments.ancestors(last)])
        # The module is causal, so nothing after this rank's last token matters.
        needed = slice(int(own_tokens[-1]) + 1)
        inputs = [
            shard if dim is None else _joined(pieces, path, dim)[at(dim, needed)].contiguous()
            for shard, pieces, dim in zip(shards, by_segment, dims, strict=True)
        ]
        document_args, document_kwargs = with_tensors((args, kwargs), inputs)
        result = forward(*document_args, **document_kwargs)
        outputs.append(tensors_in(result)[0][:, own_tokens.to(shards[0].device, non_blocking=True)])
    output = torch.cat(outputs, 1)
    if isinstance(result, tuple):  # Its further entries are final states, meant for a cache.
        return output, *[None] * (len(result) - 1)
    return output


def _joined(pieces: Sequence[Tensor], path: Sequence[int], dim: int) -> Tensor:
    if len(path) == 1:  # A plain document needs no copy.
        return pieces[path[0]]
    return torch.cat([pieces[index] for index in path], dim)


def _chains(segments: Segments) -> list[tuple[int, int]]:
    """Returns the first and the last index of each run of segments in which each is the child of the one before."""
    firsts = [index for index, segment in enumerate(segments) if segment.parent != index - 1]
    return [(first, stop - 1) for first, stop in itertools.pairwise([*firsts, len(segments)])]


def _gather_segments(shard: Tensor, dim: int | None, layout: Layout) -> Sequence[Tensor]:
    """Returns an argument's part for each segment, or nothing for an argument without tokens."""
    if dim is None:
        return []
    whole = assemble(shard.movedim(dim, 0), layout.owned(), layout.length, layout.topology.sequence, sum_gradient=True)
    return whole.movedim(0, dim).split([len(segment.tokens) for segment in layout.segments], dim)
