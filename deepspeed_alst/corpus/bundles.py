"""This module keeps the documents of a chat together, so that their common beginnings are computed once."""

import bisect
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedConfig

from deepspeed_alst.batch.forest import find_forest
from deepspeed_alst.config import Settings

TokenRange = tuple[int, int]  # a start and a stop in a corpus's tokens

_NOISE = re.compile("dropout|pdrop|layerdrop|drop_path|jitter")
_NOT_IN_A_LANGUAGE_MODEL = re.compile("classifier|summary")


class Bundle(NamedTuple):
    """A `Bundle` is one piece of a corpus, or several that always go into the same micro-batch.

    `shared` says how many of each piece's first tokens an earlier piece of the bundle has too.
    """

    pieces: Sequence[TokenRange]
    shared: Sequence[int]

    @property
    def lengths(self) -> list[int]:
        return [stop - start for start, stop in self.pieces]

    @property
    def distinct(self) -> int:
        """Returns the number of tokens that a model computes for the bundle."""
        return sum(self.lengths) - sum(self.shared)


def bundled(pieces: list[TokenRange], ids: np.ndarray, max_length: int) -> Iterator[Bundle]:
    """Cuts the pieces of one chat into runs that each have at most `max_length` distinct tokens."""
    while pieces:
        bundle = _as_bundle(pieces, ids)
        if bundle.distinct > max_length:
            counts = range(1, len(pieces))
            fitting = bisect.bisect_right(
                counts, max_length, key=lambda count: _as_bundle(pieces[:count], ids).distinct
            )
            bundle = _as_bundle(pieces[:fitting], ids)
        yield bundle
        pieces = pieces[len(bundle.pieces) :]


def will_share_prefixes(settings: Settings, model_config: PreTrainedConfig) -> bool:
    """Tells whether training with these configs computes shared prefixes once, so that a row may count them once."""
    return bool(settings.share_prefixes) and not _has_noise(model_config.to_dict())


def _has_noise(config: Mapping[str, Any]) -> bool:
    for name, value in config.items():
        if isinstance(value, Mapping) and _has_noise(value):
            return True
        is_rate = isinstance(value, float) and _NOISE.search(name) and not _NOT_IN_A_LANGUAGE_MODEL.search(name)
        if is_rate and value > 0:
            return True
    return False


def _as_bundle(pieces: list[TokenRange], ids: np.ndarray) -> Bundle:
    """Finds what the pieces share, by the rule that a prepared model applies to a batch."""
    shared = [0] * len(pieces)
    if len(pieces) == 1:
        return Bundle(pieces, shared)
    edges = [0, *itertools.accumulate(stop - start for start, stop in pieces)]
    forest = find_forest(np.concatenate([ids[start:stop] for start, stop in pieces]), edges)
    if forest is not None:
        is_seen = np.zeros(forest.distinct, bool)
        for index, (start, stop) in enumerate(itertools.pairwise(edges)):
            shared[index] = int(is_seen[forest.places[start:stop]].sum())
            is_seen[forest.places[start:stop]] = True
    return Bundle(pieces, shared)
