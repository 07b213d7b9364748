"""Changing an attribute of one object for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an instance attribute inside the block, and leave no trace after it."""
    state = vars(owner)
    before = state.get(name, _ABSENT)
    state[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            state.pop(name, None)
        else:
            state[name] = before
