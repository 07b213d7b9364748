"""This module limits what a row may hold.

The limits are far above real data. They keep a broken file from filling memory.
"""

import json
from typing import Any

LONGEST_ROW = 1 << 28  # characters, or some 60 million tokens
DEEPEST_ROW = 100  # levels of nested lists and objects
TOO_LONG = (
    f"this row has over {LONGEST_ROW:,} characters. Put each row on its own line, and one long text in a .txt file"
)
TOO_DEEP = f"this row nests lists or objects more than {DEEPEST_ROW} deep. Flatten it"
NOT_UTF8 = "this is not UTF-8 text. Save it as UTF-8, or leave it out"


def is_utf8(text: str) -> bool:
    """Returns whether text that `open_text` has read was valid in its file.

    `open_text` turns invalid bytes into surrogates. A NUL shows a binary file, or UTF-16 without a byte-order mark.
    """
    return "\0" not in text and _first_surrogate(text) is None


def parse_json(text: str) -> Any:
    """Parses JSON, and refuses deep nesting and lone surrogates.

    Bad syntax raises `json.JSONDecodeError`. The two refusals raise a plain `ValueError`.
    """
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    # Walking through the value is slow, and the text shows that most rows do not need it.
    may_have_surrogates = "\\ud" in text or "\\uD" in text
    if may_have_surrogates or text.count("{") + text.count("[") > DEEPEST_ROW:
        _check_limits(value, depth=1)
    return value


def _check_limits(value: Any, depth: int) -> None:
    if isinstance(value, str):
        if surrogate := _first_surrogate(value):
            raise ValueError(
                f"\\u{ord(surrogate):04x} is a lone surrogate, or half of a character. Remove it, or add its other half"
            )
    elif isinstance(value, list | dict):
        if depth > DEEPEST_ROW:
            raise ValueError(TOO_DEEP)
        children = [*value.keys(), *value.values()] if isinstance(value, dict) else value
        for child in children:
            _check_limits(child, depth + 1)


def _first_surrogate(text: str) -> str | None:
    if text.isascii():
        return None
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return text[error.start]
    return None
