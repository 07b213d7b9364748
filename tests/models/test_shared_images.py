"""Batches in which the same images and videos follow the same text."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deepspeed_alst
from deepspeed_alst.batch.documents import find_documents
from deepspeed_alst.models.vision.copies import slots_by_item
from deepspeed_alst.models.vision.media import Media
from deepspeed_alst.models.vision.tower import Tower
from deepspeed_alst.verifier.cases import gradients_of, loss_of_separate_documents
from deepspeed_alst.verifier.samples import VIDEO_FRAMES, Samples, collate_packed, collate_padded, with_other_ending
from tests.cases import extended
from tests.harness import (
    assert_close,
    ds_config,
)
from tests.models.test_sharing import TILES
from tests.vision import vlm


def counts_by_item(placeholders, patches, **per_item):
    """Returns the tokens that each item is found to have, in a document whose placeholders are the ones."""
    is_placeholder = torch.tensor(placeholders).bool()
    media = Media(torch.empty(0), 0, [], per_item, {}, patches, is_placeholder.nonzero().flatten())
    by_item = slots_by_item(media, find_documents({"input_ids": is_placeholder[None].long()}))
    return by_item and [len(slots) for slots in by_item]


def test_placeholders_are_divided_among_items_only_where_that_is_certain():
    wide_and_tall = torch.tensor([[1, 4], [4, 1]])
    assert counts_by_item([1, 1, 1, 1], [1, 1]) == [2, 2]
    assert counts_by_item([1, 0, 1, 1, 1], [1, 1], image_sizes=wide_and_tall) == [1, 3]
    assert counts_by_item([1, 1, 1], [4, 8], image_grid_thw=torch.tensor([[1, 2, 2], [1, 2, 4]])) == [1, 2]
    assert counts_by_item([1, 1, 0, 1, 0, 1], [1, 1], image_sizes=wide_and_tall) == [2, 2]
    # LLaVA-NeXT gives these two images other numbers of tokens, although they have the same area.
    assert counts_by_item([1, 1, 1, 1], [1, 1], image_sizes=wide_and_tall) is None


def _with_other_pixels(document, name):
    pixels = document[name].clone()
    pixels.view(-1)[-1] += 3  # Only the last item changes.
    return {**document, name: pixels}


def _items_encoded(family, modality, tower_dropout=0.0, has_hook=False, **section):
    """Checks a batch in which two items recur, and returns how many the group has encoded."""
    plain = vlm(family, 3 if family == "qwen3_vl" else 2, attention_dropout=tower_dropout)
    if has_hook:
        plain.model.multi_modal_projector.register_full_backward_hook(
            lambda _, grads, __: (grads[0].clamp(-1e-4, 1e-4),)
        )
    prepared = copy.deepcopy(plain)
    deepspeed_alst.prepare(prepared, ds_config(**TILES, **section))
    samples = Samples(plain)
    first = samples.document(16, modality, 16, modality, 16)
    pixels_name = next(name for name in first if name.startswith("pixel_values"))
    documents = [
        first,
        samples.document(modality, 2),
        _with_other_pixels(first, pixels_name),
        with_other_ending(first, 2),
    ]

    for collate in (collate_packed, collate_padded):
        got = gradients_of(prepared, prepared(**collate(documents)).loss)
        for grad in got.values():
            dist.all_reduce(grad)
        if not tower_dropout and not has_hook:
            assert_close(got, gradients_of(plain, loss_of_separate_documents(plain, documents)))
    with mock.patch.object(Tower, "need_on_rank", autospec=True, side_effect=Tower.need_on_rank) as spy:
        prepared(**collate_packed(documents))
    (media,) = spy.call_args.args[1]
    return len(media.patches)


@pytest.mark.parametrize(
    ("family", "modality", "section", "items"),
    [
        extended("gemma3", "image", {"ring_size": 2}, 4),
        ("qwen3_vl", "image", {}, 4),
        extended("llava", "image", {}, 4),
        extended("qwen2_5_vl", "video", {"ring_size": 2}, 3 * VIDEO_FRAMES + 1),
        extended("qwen3_vl", "video", {}, 3 * VIDEO_FRAMES + 1),
    ],
    ids=str,
)
def test_the_same_item_after_the_same_text_is_encoded_once(ranks, family, modality, section, items):
    assert ranks(2).run(_items_encoded, family, modality, **section) == [items, items]


@pytest.mark.parametrize("change", [{"tower_dropout": 0.1}, {"has_hook": True}], ids=str)
def test_a_tower_with_dropout_or_a_hook_encodes_every_copy(ranks, change):
    assert ranks(2).run(_items_encoded, "llava", "image", **change) == [7, 7]
