"""Handles the outputs that transformers records with hooks inside a layer, such as router logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from deepspeed_alst.upstream.transformers import active_recordings, recording_into, selected_states

_STATES = "hidden_states"


@contextmanager
def unrecorded(keys: Sequence[str] = ()) -> Iterator[dict[str, list[Any]]]:
    """Keeps the block out of the model's recordings, and yields the block's own recordings under `keys`."""
    recordings: dict[str, list[Any]] = {key: [] for key in keys}
    with recording_into(recordings):
        yield recordings


def with_recordings(function: Callable[..., Any], run: Callable[[Callable[..., Any]], Any]) -> Any:
    """Returns `run(function)`, where `run` may call the function many times on tiles.

    What the function records becomes a part of its result, so that `run` joins the tiles' recordings too. They are
    then added to the model's.
    """
    collector = active_recordings()
    keys = [key for key in collector if key == _STATES or _STATES not in key]

    def recording(*args: Any) -> tuple[Any, dict[str, list[Any]]]:
        with unrecorded(keys) as recordings:
            if _STATES in recordings:  # To an empty list of hidden states, a hook would add its module's input too.
                recordings[_STATES].append(None)
            return function(*args), recordings

    result, recordings = run(recording)
    for key, values in recordings.items():
        if key == _STATES:
            values = selected_states(collector, values[1:])
        collector[key].extend(values)
    return result
