"""Keeps a tile's autograd graph until backward, while ZeRO-3 frees the weights that the graph has saved."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from deepspeed_alst.upstream.deepspeed import is_partitioned
from deepspeed_alst.zero.hooks import parameters_of


class _WeightView(NamedTuple):
    """Describes a view of a weight, and holds none of its memory."""

    weight: Tensor
    size: Sequence[int]
    strides: Sequence[int]
    offset: int


@contextmanager
def graph_without_weights(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Inside the block autograd records a graph, which saves a description in place of any view of a ZeRO-3 weight.

    A saved view would keep the gathered weight in memory. Backward takes the view anew, once ZeRO-3 has gathered
    the weight again.
    """
    weights = list(filter(is_partitioned, parameters_of(modules)))

    def pack(tensor: Tensor) -> Tensor | _WeightView:
        for weight in weights:
            offset, misalignment = divmod(tensor.data_ptr() - weight.data_ptr(), weight.itemsize)
            if 0 <= offset < weight.numel() and not misalignment and tensor.dtype == weight.dtype:
                return _WeightView(weight, tensor.shape, tensor.stride(), offset)
        return tensor.detach()

    with torch.enable_grad():
        if weights:
            with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
                yield
        else:
            yield


def _unpack(saved: Tensor | _WeightView) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    return saved.weight.detach().as_strided(saved.size, saved.strides, saved.weight.storage_offset() + saved.offset)
