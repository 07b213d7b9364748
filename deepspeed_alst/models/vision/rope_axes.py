"""Computes rotary positions with an axis each for time, height and width."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.batch.documents import Documents
from deepspeed_alst.models.vision.media import arguments_of
from deepspeed_alst.models.vision.tower import Tower


def rope_positions(tower: Tower, call: Mapping[str, Any], documents: Documents) -> Tensor | None:
    """Returns the batch's positions, `[axes, batch, seq]`, as if each document were run alone.

    They come from the model's `get_rope_index`. If the model has none, this returns None.
    """
    get_rope_index = tower.get_rope_index
    if get_rope_index is None:
        return None
    parameter_names = arguments_of(get_rope_index)
    if "mm_token_type_ids" in parameter_names and "mm_token_type_ids" not in call:
        raise ValueError("The model needs mm_token_type_ids beside its images. Pass the processor's batch whole.")

    # The model is shown all documents in one row, with a text token before each, so that no two of their images touch.
    is_start = documents.starts[documents.real]  # `[real tokens]`
    document_numbers = is_start.cumsum(0)  # The first document has the number 1.
    places_in_row = torch.arange(len(is_start)) + document_numbers
    row_length = int(places_in_row[-1]) + 1

    arguments = {}
    for name in parameter_names:
        if name not in call or name == "attention_mask":
            continue
        value = call[name].cpu() if isinstance(call[name], Tensor) else call[name]
        if name == "input_ids" or "token_type" in name:
            value = value.new_zeros(row_length).index_copy_(0, places_in_row, value[documents.real])[None]
        arguments[name] = value
    row_positions = get_rope_index(**arguments)[0][:, 0, places_in_row]  # `[axes, real tokens]`

    document_offsets = row_positions[:, is_start][:, document_numbers - 1]
    positions = row_positions.new_zeros(len(row_positions), *documents.real.shape)
    positions[:, documents.real] = row_positions - document_offsets
    return positions
