"""Predicts the memory that `generate` takes on one rank for one prompt. The formulas follow `decoding/`."""

import math
from typing import NamedTuple

from deepspeed_alst.config import Settings
from deepspeed_alst.decoding.buffers import capacity_for
from deepspeed_alst.planner.costs.attention_costs import AttentionCosts
from deepspeed_alst.planner.costs.common import FP32_BYTES, chunks_per_rank
from deepspeed_alst.planner.costs.sparse_costs import SparseCosts
from deepspeed_alst.planner.measuring.profile import AttentionShape, LayerProfile, ModelProfile, SparseShape
from deepspeed_alst.tiling.tiles import tile_tokens

# transformers' loop holds the ids, the positions and the mask of every row as int64, and copies them to append.
_LOOP_BYTES_FOR_A_TOKEN = 6 * 8
_WIDE_TENSORS_IN_A_TILE = 4  # Without a graph, a gated MLP holds its two projections, an activation and their product.
_COPIES_OF_LOGITS = 6  # The logits processors sort and sum them in fp32.


class Sampling(NamedTuple):
    """`Sampling` says how many `answers` are drawn for a prompt, and how many `tokens` each has."""

    answers: int = 16
    tokens: int = 1024


def generation_memory(
    profile: ModelProfile, settings: Settings, length: int, sampling: Sampling, on_cpu: bool
) -> dict[str, float]:
    """Returns the bytes of the cache after a prompt of `length` tokens and its answers, and of the work beside it."""
    chunks = settings.size * chunks_per_rank(settings)
    length = math.ceil(length / chunks) * chunks
    kinds = dict.fromkeys(profile.layers)
    caches = {layer: _cache_of_layer(layer, settings.size, length, sampling) for layer in kinds}
    in_layer = max(_forward_peak(layer, settings, length, on_cpu) for layer in kinds)
    in_loop = sampling.answers * (length + sampling.tokens) * _LOOP_BYTES_FOR_A_TOKEN
    if profile.head:
        in_loop += sampling.answers * profile.head.vocabulary * FP32_BYTES * _COPIES_OF_LOGITS
    return {
        "KV cache": sum(caches[layer] for layer in profile.layers),
        "activations": profile.shared(length // settings.size) + in_layer + in_loop,
    }


def _cache_of_layer(layer: LayerProfile, size: int, length: int, sampling: Sampling) -> float:
    cache: float = sampling.answers * sum(mixer.state_bytes for mixer in layer.mixers)
    cache += sum(_dense_cache(shape, size, length, sampling) for shape in layer.attention)
    return cache + sum(_sparse_cache(shape, size, length, sampling) for shape in layer.sparse)


def _dense_cache(shape: AttentionShape, size: int, length: int, sampling: Sampling) -> float:
    reach = shape.mask.window or shape.mask.chunk or math.inf
    steps = capacity_for(math.ceil(min(sampling.tokens, reach) / size))
    entry = shape.kv_heads * (shape.problem.key_dim + shape.problem.value_dim) * shape.problem.dtype.itemsize
    return (min(length // size, reach) + sampling.answers * steps) * entry  # One rank may have a whole window.


def _sparse_cache(shape: SparseShape, size: int, length: int, sampling: Sampling) -> float:
    generated = sampling.answers * sampling.tokens
    entries = (length + generated) / size
    if shape.compressor:
        entries = entries / shape.pool_size + shape.window + generated / size
    cache = capacity_for(math.ceil(entries)) * shape.kv_heads * shape.row_dim * shape.itemsize
    if shape.indexer and shape.selects:  # Every rank holds all of an indexer's keys.
        cache += capacity_for((length + generated) // shape.indexer.pool_size) * shape.indexer.key_bytes
    return cache


def _forward_peak(layer: LayerProfile, settings: Settings, length: int, on_cpu: bool) -> float:
    """Returns the most that a layer holds while it reads the prompt, with the embeddings, its input and its output."""
    shard = length // settings.size
    tile = shard
    if settings.activation_checkpointing:
        tile = min(tile_tokens(settings.tiled_mlp, shard, layer.widest_bytes, on_cpu, 1), shard)
    in_tile = _WIDE_TENSORS_IN_A_TILE * tile * layer.widest_bytes
    in_points: list[float] = [in_tile]
    for shape in layer.attention:
        call = AttentionCosts(shape, settings, length, documents=1)
        in_points.append(call.qkv + max(call.workspace(None), in_tile))
    for sparse_shape in layer.sparse:
        sparse = SparseCosts(sparse_shape, settings, length, 1, on_cpu)
        in_tiles = sparse.table + max(sparse.compressor_peak(), layer.tile.saved(tile))
        in_points.append(sparse.selection + max(sparse.selection_peak(), in_tiles))
    for mixer in layer.mixers:
        in_points.append(shard * (mixer.argument_bytes + layer.hidden_bytes) + mixer.tile.saved(tile))
    return 3 * shard * layer.hidden_bytes + layer.tile.projected(tile) + max(in_points)
