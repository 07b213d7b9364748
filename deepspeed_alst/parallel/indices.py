"""Holds pure index arithmetic: which tokens a rank owns, and how ranges of tokens are cut into pieces."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def zigzag_spans(length: int, size: int, rank: int) -> tuple[range, ...]:
    """Pads a sequence to `2 * size` equal chunks, and returns the positions of the two chunks that `rank` owns.

    Those are chunks `rank` and `2 * size - 1 - rank`. An early and a late chunk together give every rank the same
    causal work. At size 1 there is one span, and nothing is padded.
    """
    if not 0 <= rank < size:
        raise ValueError(f"Rank {rank} is outside a group of {size}.")
    if size == 1:
        return (range(length),)
    chunk = _ceil_div(length, 2 * size)
    return tuple(range(index * chunk, (index + 1) * chunk) for index in (rank, 2 * size - 1 - rank))


def span_indices(spans: Sequence[range]) -> Tensor:
    """Returns the positions of all the spans, end to end, as one tensor."""
    return torch.cat([torch.arange(span.start, span.stop) for span in spans])


def marked_runs(marked: Tensor, starts: Sequence[int]) -> list[range]:
    """Returns each run of positions that are true in `marked`. A new run begins at each of `starts`."""
    joins_previous = torch.nn.functional.pad(marked[1:] & marked[:-1], (1, 1))
    joins_previous[[start for start in starts if start < len(marked)]] = False
    firsts = (marked & ~joins_previous[:-1]).nonzero().flatten()
    lasts = (marked & ~joins_previous[1:]).nonzero().flatten()
    return [range(first, last + 1) for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True)]


def with_origins(spans: Sequence[range]) -> Iterator[tuple[range, int]]:
    """Yields each span with its origin: `position - origin` indexes a tensor that holds the spans end to end."""
    offset = 0
    for span in spans:
        yield span, span.start - offset
        offset += len(span)


def overlap(first: range, second: range) -> range:
    """Returns the positions that are in both ranges."""
    start = max(first.start, second.start)
    return range(start, max(start, min(first.stop, second.stop)))


def even_split(count: int, parts: int) -> list[range]:
    """Cuts `range(count)` into consecutive parts whose lengths differ by one at most."""
    edges = [_ceil_div(count * part, parts) for part in range(parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(parts)]


def pieces(span: range, size: int) -> list[range]:
    """Cuts `span` into consecutive pieces of `size`. The last piece may be shorter."""
    return [span[start : start + size] for start in range(0, len(span), size)]


def binary_pieces(span: range, size: int, granule: int) -> list[range]:
    """Cuts `span` into pieces of `size`, then falling powers of two down to `granule`, then one piece for the rest."""
    result = []
    while span:
        length = size
        if len(span) >= granule:
            largest_power_of_two = 1 << (len(span).bit_length() - 1)
            length = min(size, largest_power_of_two)
        result.append(span[:length])
        span = span[length:]
    return result


def as_slice(span: range, origin: int = 0) -> slice:
    """Turns `span` into an index into a tensor whose first entry is position `origin`."""
    return slice(span.start - origin, span.stop - origin)


def _ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor
