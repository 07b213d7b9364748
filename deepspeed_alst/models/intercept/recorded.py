"""Outputs that transformers records with hooks inside a layer, such as router logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from deepspeed_alst.upstream.transformers import active_recordings, recording_into, selected_states

_STATES = "hidden_states"


@contextmanager
def unrecorded(keys: Sequence[str] = ()) -> Iterator[dict[str, list[Any]]]:
    """Keep the block out of the model's recordings, and collect its own under `keys`."""
    recordings: dict[str, list[Any]] = {key: [] for key in keys}
    with recording_into(recordings):
        yield recordings


def with_recordings(function: Callable[..., Any], run: Callable[[Callable[..., Any]], Any]) -> Any:
    """`run(function)`, where `run` may call it many times on tiles. Recordings are made results, and so joined too."""
    collector = active_recordings()
    keys = [key for key in collector if key == _STATES or _STATES not in key]

    def recording(*args: Any) -> tuple[Any, dict[str, list[Any]]]:
        with unrecorded(keys) as recordings:
            # To an empty list of hidden states, a hook would add its module's input too.
            recordings.get(_STATES, []).append(None)
            return function(*args), recordings

    result, recordings = run(recording)
    for key, values in recordings.items():
        collector[key].extend(selected_states(collector, values[1:]) if key == _STATES else values)
    return result
