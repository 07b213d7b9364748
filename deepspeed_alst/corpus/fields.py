"""This module names the fields that a row may have, and reads those that hold nested values."""

import json
from typing import Any

from deepspeed_alst.corpus.limits import parse_json

# Each layout is listed by the fields that it requires, and is named after the first of them. The first layout that a
# row has is taken.
LAYOUTS = (
    ("input_ids",),
    ("messages",),
    ("prompt", "completion"),
    ("text",),
    ("conversations",),
    ("instruction", "output"),
)
LABEL_MASKS = ("completion_mask", "assistant_masks", "loss_mask", "label_mask")
_OPTIONAL_WITH_IDS = ("labels", "attention_mask", *LABEL_MASKS, "position_ids", "seq_lengths")
_OPTIONAL_IN_CHATS = ("input", "history", "system", "tools", "chat_template_kwargs")
_MEDIA = ("images", "image", "videos", "video")
FIELDS = (*(name for layout in LAYOUTS for name in layout), *_OPTIONAL_WITH_IDS, *_OPTIONAL_IN_CHATS, *_MEDIA)


def nested_value(value: Any, name: str) -> Any:
    """Returns the value of the field `name`, parsed if it is JSON text, as tables and CSV files hold nested values.

    A blank cell gives `None`.
    """
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        return parse_json(value)
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is text, and not valid JSON: {error.msg}") from None


def list_value(value: Any, name: str) -> list[Any]:
    """Returns the value of the field `name` as a list, which is empty if the field is missing or blank."""
    value = nested_value(value, name)
    if value is None:
        return []
    if not isinstance(value, list):
        raise ValueError(f"{name} must be a list, not {type(value).__name__}")
    return value
