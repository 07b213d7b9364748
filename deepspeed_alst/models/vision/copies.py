"""Finds the images and videos of a batch that are copies of each other, so that a shared prefix encodes them once."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.batch.documents import Documents
from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.models.vision.media import Media


def slots_by_item(media: Media, documents: Documents) -> list[Tensor] | None:
    """Returns the placeholder slots of each item, or None if the batch does not show which belong to which.

    Only the tower knows how many features an item makes, and it runs later. Its count is checked then.
    """
    document_of_slot = documents.starts.flatten().cumsum(0)
    for counts in _possible_counts(media, document_of_slot):
        if min(counts) > 0 and sum(counts) == len(media.slots):
            by_item = media.slots.split(counts)
            if all(document_of_slot[slots[0]] == document_of_slot[slots[-1]] for slots in by_item):
                return list(by_item)
    return None


def originals(media: Media) -> list[int]:
    """Returns, for each item, the first item that has the same pixels and the same arguments."""
    result = []
    by_summary: dict[tuple[int, float], list[int]] = {}
    for item, patches in enumerate(media.patches):
        pixels = media.pixels_of(range(item, item + 1))
        candidates = by_summary.setdefault((patches, float(pixels.flatten()[::97].double().sum())), [])
        for earlier in candidates:
            if _same_form(media, item, earlier) and torch.equal(pixels, media.pixels_of(range(earlier, earlier + 1))):
                result.append(earlier)
                break
        else:
            candidates.append(item)
            result.append(item)
    return result


def without_copies(media: Media, documents: Documents, layout: Layout) -> Media:
    """Leaves out the items whose tokens have the places of an earlier item's."""
    is_first_copy = layout.is_first_copy(media.slots)
    if is_first_copy.all():
        return media
    by_item = slots_by_item(media, documents)
    assert by_item is not None  # Otherwise no placeholder would have been shared.
    kept = [item for item, slots in enumerate(by_item) if layout.is_first_copy(slots[0])]
    pixels = [media.pixels_of(range(item, item + 1)) for item in kept]
    return replace(
        media,
        pixels=torch.cat(pixels, media.dim),
        edges=[0, *torch.tensor([part.shape[media.dim] for part in pixels]).cumsum(0).tolist()],
        per_item={name: _entries(entries, kept) for name, entries in media.per_item.items()},
        patches=[media.patches[item] for item in kept],
        slots=media.slots[is_first_copy],
    )


def _possible_counts(media: Media, document_of_slot: Tensor) -> Iterator[list[int]]:
    """Yields ways to divide the placeholders among the items, the most certain first."""
    item_count, token_count = len(media.patches), len(media.slots)
    if all(_same_form(media, 0, item) for item in range(1, item_count)):
        yield [token_count // item_count] * item_count
        return
    # Most processors write one unbroken run of placeholders for each item.
    ends_run = (media.slots.diff() != 1) | (document_of_slot[media.slots].diff() != 0)
    run_edges = torch.tensor([0, *(ends_run.nonzero().flatten() + 1).tolist(), token_count])
    if len(run_edges) == item_count + 1:
        yield run_edges.diff().tolist()
    # A grid of patches makes tokens in proportion to its size.
    if any("grid_thw" in name for name in media.per_item):
        yield _in_proportion(token_count, media.patches)
    # Pixtral writes a run for each line of an image's patches. Other families' tokens do not follow the area, so the
    # split must fall between runs.
    elif "image_sizes" in media.per_item and len(run_edges) > item_count + 1:
        areas = torch.as_tensor(media.per_item["image_sizes"]).reshape(item_count, -1).prod(1).tolist()
        counts = _in_proportion(token_count, areas)
        if set(itertools.accumulate(counts)) <= set(run_edges.tolist()):
            yield counts


def _in_proportion(total: int, sizes: Sequence[int]) -> list[int]:
    """Divides `total` by the `sizes`. The parts add up to it only if each is a whole number."""
    total_size = sum(sizes)
    return [total * size // total_size for size in sizes]


def _same_form(media: Media, first: int, second: int) -> bool:
    return media.patches[first] == media.patches[second] and all(
        torch.equal(torch.as_tensor(entries[first]), torch.as_tensor(entries[second]))
        for entries in media.per_item.values()
    )


def _entries(entries: Any, items: list[int]) -> Any:
    if isinstance(entries, Tensor):
        return entries[items]
    return [entries[item] for item in items]
