"""Runs a mixer on the gathered sequence. That is exact for any module, but more ranks save it nothing."""

import bisect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.parallel.collectives import assemble
from deepspeed_alst.trees import at, tensors_in, token_dim, with_tensors


def run_gathered(forward: Callable[..., Any], layout: Layout, args: Any, kwargs: Any) -> Any:
    """Returns this rank's part of `forward` on each whole document alone, given arguments `[1, shard, ...]`.

    All ranks call this together. Each runs the documents that touch its shard, from their starts.
    """
    owned, documents = layout.owned(), layout.segments.documents()
    shards = tensors_in((args, kwargs))
    dims = [token_dim(shard, layout.shard_length) for shard in shards]
    by_document = [_gather_documents(shard, dim, layout, documents) for shard, dim in zip(shards, dims, strict=True)]
    places = owned.tolist()
    outputs = []
    for index, document in enumerate(documents):
        rows = slice(bisect.bisect_left(places, document.start), bisect.bisect_left(places, document.stop))
        own_tokens = owned[rows] - document.start
        if len(own_tokens) == 0:
            continue
        # The module is causal, so nothing after this rank's last token matters.
        needed = slice(int(own_tokens[-1]) + 1)
        inputs = [
            pieces[index] if dim is None else pieces[index][at(dim, needed)].contiguous()
            for pieces, dim in zip(by_document, dims, strict=True)
        ]
        document_args, document_kwargs = with_tensors((args, kwargs), inputs)
        result = forward(*document_args, **document_kwargs)
        outputs.append(tensors_in(result)[0][:, own_tokens.to(shards[0].device, non_blocking=True)])
    output = torch.cat(outputs, 1)
    if isinstance(result, tuple):  # Its further entries are final states, meant for a cache.
        return output, *[None] * (len(result) - 1)
    return output


def _gather_documents(shard: Tensor, dim: int | None, layout: Layout, documents: list[range]) -> list[Tensor]:
    """Returns an argument's part for each document. An argument without tokens is the same for all of them."""
    if dim is None:
        return [shard] * len(documents)
    whole = assemble(shard.movedim(dim, 0), layout.owned(), layout.length, layout.topology.sequence, sum_gradient=True)
    return list(whole.movedim(0, dim).split([len(document) for document in documents], dim))
