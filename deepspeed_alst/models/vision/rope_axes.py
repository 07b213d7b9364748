"""Rotary positions with an axis each for time, height and width."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.batch.documents import Documents
from deepspeed_alst.models.vision.media import arguments_of
from deepspeed_alst.models.vision.tower import Tower


def rope_positions(tower: Tower, call: Mapping[str, Any], documents: Documents) -> Tensor | None:
    """`[axes, batch, seq]` from the model's `get_rope_index`, as if each document were run alone. None without one."""
    if not hasattr(tower.owner, "get_rope_index"):
        return None
    function: Any = tower.owner.get_rope_index
    given = {key: call[key] for key in arguments_of(function) if key in call and key != "attention_mask"}
    for name in (name for name in arguments_of(function) if name == "mm_token_type_ids" and name not in given):
        raise ValueError(f"The model needs {name} beside its images. Pass the processor's batch whole.")
    # All documents in one row, with a text token before each, so that no two of their images touch.
    starts = documents.starts[documents.real]
    document = starts.cumsum(0)
    places = torch.arange(len(starts)) + document

    def in_one_row(tokens: Tensor) -> Tensor:
        return tokens.new_zeros(int(places[-1]) + 1).index_copy_(0, places, tokens[documents.real])[None]

    given = {key: value.cpu() if isinstance(value, Tensor) else value for key, value in given.items()}
    given |= {key: in_one_row(value) for key, value in given.items() if key == "input_ids" or "token_type" in key}
    found = function(**given)[0][:, 0, places]
    positions = found.new_zeros(len(found), *documents.real.shape)
    positions[:, documents.real] = found - found[:, starts][:, document - 1]
    return positions
