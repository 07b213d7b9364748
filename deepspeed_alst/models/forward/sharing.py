"""Decides which tokens of a batch are copies of each other, so that a pass computes each of them once."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from deepspeed_alst.batch.forest import Forest, find_forest
from deepspeed_alst.models.vision.copies import originals, slots_by_item
from deepspeed_alst.models.whole_batch import WholeBatch
from deepspeed_alst.parallel.indices import marked_runs

logger = logging.getLogger("deepspeed_alst")


class PrefixSharing:
    """`PrefixSharing` finds the forest of each batch of one model. If it `logs`, it says each kind of thing once."""

    def __init__(self, logs: bool) -> None:
        self._logs = logs
        self._said: set[str] = set()

    def find(self, batch: WholeBatch, find_obstacle: Callable[[], str | None]) -> Forest | None:
        """Returns the batch's forest, or None if nothing is shared.

        `find_obstacle` says why the model would not compute copies alike. It is asked only if the batch has any.
        """
        edges = batch.documents.edges()
        if len(edges) <= 2:
            return None
        if batch.ids is None:
            self.say_once("No prefix is shared between the rows of inputs_embeds, as each needs its own gradient.")
            return None
        keys = _token_keys(batch)
        forest = find_forest(keys, edges)
        if forest is None:
            return None
        obstacle = find_obstacle()
        if obstacle is not None:
            self.say_once(f"Documents of this batch begin alike, but no prefix is shared: {obstacle}.")
            return None
        if batch.media or batch.two_way is not None:
            self._tell_images_apart(keys, batch)
            forest = find_forest(keys, edges)
        if forest is not None:
            self.say_once(
                "Shared prefixes are computed once. This batch has %s distinct tokens among %s.",
                f"{forest.distinct:,}",
                f"{len(keys):,}",
            )
        return forest

    def _tell_images_apart(self, keys: np.ndarray, batch: WholeBatch) -> None:
        """Writes into the last column of `keys` what makes an image's first token differ from another image's.

        Every token of an image depends on all of it, so an image is shared whole or not at all.
        """
        index_of_slot = batch.documents.real.flatten().cumsum(0) - 1
        runs: list[tuple[int, int, Any]] = []  # Each has a start, a stop, and what else its tokens depend on.
        for modality, media in batch.media.items():
            by_item = slots_by_item(media, batch.documents)
            if by_item is None:
                self.say_once(f"No {modality} is shared, as the batch does not show which tokens belong to which.")
                indices = index_of_slot[media.slots].numpy()
                keys[indices, -1] = -1 - indices
                continue
            for slots, original in zip(by_item, originals(media), strict=True):
                runs.append((int(index_of_slot[slots[0]]), int(index_of_slot[slots[-1]]) + 1, (modality, original)))
        if batch.two_way is not None:
            two_way = marked_runs(batch.two_way[batch.documents.real], batch.documents.edges())
            runs += [(run.start, run.stop, None) for run in two_way]

        # A run's number covers the numbers of the runs inside it, so those come first.
        numbers: dict[tuple[Any, bytes], int] = {}
        for start, stop, identity in sorted(runs, key=lambda run: -run[0]):
            keys[start, -1] = numbers.setdefault((identity, keys[start:stop].tobytes()), len(numbers) + 1)

    def say_once(self, message: str, *values: str) -> None:
        if self._logs and message not in self._said:
            self._said.add(message)
            logger.info(message, *values)


def _token_keys(batch: WholeBatch) -> np.ndarray:
    """Returns all numbers that the model gets for each real token, and a last column of zeros, `[tokens, columns]`."""
    assert batch.ids is not None
    real = batch.documents.real
    columns = [batch.ids, batch.documents.positions, *batch.token_types.values()]
    if batch.axes is not None:
        columns += batch.axes.unbind()
    if batch.two_way is not None:
        columns.append(batch.two_way)
    columns.append(torch.zeros_like(real))
    # Rotary axes may be fractions, such as the seconds of a video. Doubles hold those and every id exactly.
    return torch.stack([column[real].double() for column in columns], 1).numpy()
