"""Turns the two steps of Qwen4's n-gram layer that read earlier tokens into convolutions, so that it is a mixer."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepspeed_alst.recurrence.base import Advance
from deepspeed_alst.recurrence.kinds import Convolution
from deepspeed_alst.upstream.mixers import replace_own_convolution
from deepspeed_alst.upstream.patching import patch_attribute


def has_ngrams(mixer: nn.Module) -> bool:
    return hasattr(mixer, "ple_embedding")


@contextmanager
def intercept_ngrams(mixer: Any, advance: Advance) -> Iterator[None]:
    """Inside the block, the layer's look at the last few token ids and its dilated convolution go to `advance`."""

    def convolve(function: Callable[[Tensor], Tensor], conv: nn.Conv1d, hidden: Tensor) -> Tensor:
        reach = (conv.kernel_size[0] - 1) * conv.dilation[0]
        return advance(Convolution(lambda channels_first: function(channels_first.mT).mT, reach, hidden))

    embedding = mixer.ple_embedding
    embed = functools.partial(_embed, embedding, embedding.forward, advance)
    with patch_attribute(embedding, "forward", embed), replace_own_convolution(mixer, convolve):
        yield


def _embed(
    embedding: Any, forward: Callable[..., Tensor], advance: Advance, ids: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Embeds each token as a row of its own, which goes on from a cache that holds the ids before it."""
    reach = embedding.context_len
    # A state is zero at a document's start, where the model assumes end tokens. Doubles hold every id exactly.
    relative = (ids - embedding.eos_token_id).double()[..., None].repeat(1, 1, reach)
    earlier = advance(Convolution(_delayed, reach, relative))[0].round().long() + embedding.eos_token_id
    return forward(ids.mT, _EarlierIds(earlier)).transpose(0, 1)


def _delayed(channels: Tensor) -> Tensor:
    """Delays the last of `[1, channels, tokens]` by one token, the one before it by two, and so on."""
    _, count, tokens = channels.shape
    padded = F.pad(channels, (count, 0))
    return torch.stack([padded[:, channel, channel : channel + tokens] for channel in range(count)], 1)


class _EarlierIds:
    """Stands in for the cache of an n-gram embedding."""

    def __init__(self, ids: Tensor) -> None:
        self._ids = ids

    def get_conv_state(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._ids

    def update_conv_state(self, *args: Any, **kwargs: Any) -> None:
        """Ignores the new ids, as every token is given its own earlier ones."""
