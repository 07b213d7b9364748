"""Calls a model's own indexer or compressor on a stretch of one document.

These modules can go on from a KV cache, as they must in generation. So a stand-in for the cache takes their keys, or
hands them the keys of all earlier tokens, and none of their code is copied or patched. Their mask is the number of
tokens before each position, which is a plain range here.
"""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deepspeed_alst.sparse.paths import NONE
from deepspeed_alst.sparse.runs import Pooling
from deepspeed_alst.trees import Opaque, tensors_in

# These are a module's arguments for some tokens, by name, without its mask and cache. Tensors are `[1, tokens, ...]`.
Arguments = Mapping[str, Any]

_HEAD_COUNTS = ("n_heads", "index_n_heads", "num_heads")


class Scored(NamedTuple):
    """Holds what an indexer made of some queries.

    Attributes:
        depths: The last token of each picked block, `[queries, 1 or KV heads, blocks]`. Any `NONE` come late.
        candidates: What a later layer's indexer goes on from, for the same queries.
    """

    depths: Tensor
    candidates: Tensor | None = None


class _KeysTaken(Exception):
    """Ends a module's forward once it has made its keys, and carries them with their `Pooling`."""


class _Cache:
    """Stands in for a KV cache. It answers with `keys`, or if it has none stops the module that has made new ones."""

    def __init__(self, keys: Tensor | None = None) -> None:
        self._keys = keys

    def get_compression_tail(self, *args: Any, **kwargs: Any) -> None:
        return None

    def update_compressed_states(
        self, states: Tensor, *args: Any, group_size: int = 1, groups: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        if self._keys is None:
            raise _KeysTaken(states[0], Pooling(group_size, 1 if groups is None else groups.shape[2]))
        return self._keys[None]


def placeholder(device: torch.device) -> Tensor:
    """Returns what the model gets in place of picked indices. It has no queries, so a mask made from it is empty."""
    return torch.empty(1, 0, 1, dtype=torch.int32, device=device).as_subclass(Opaque)


class KeyMaker:
    """A `KeyMaker` runs a module that makes a key of every token, or of every few."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._forward = module.forward
        self._signature = inspect.signature(module.forward)

    def read(self, args: Any, kwargs: Any) -> Arguments:
        """Returns the arguments of the model's call. What the module takes as `**kwargs` it only passes on."""
        named = self._signature.bind(*args, **kwargs).arguments
        return {name: value for name, value in named.items() if name not in ("attention_mask", "cache", "kwargs")}

    def keys(self, arguments: Arguments, depths: range) -> tuple[Tensor, Pooling]:
        """Returns the keys of tokens whose `depths` begin a pool, `[pools, dim]`. The last pool may be incomplete."""
        try:
            self._call(arguments, depths, cache=_Cache())
        except _KeysTaken as taken:
            return taken.args[0], taken.args[1]
        raise ValueError(f"{type(self.module).__name__} puts no keys into the cache, so it cannot be sharded.")

    def _call(self, arguments: Arguments, depths: range, **further: Any) -> Any:
        counts = torch.arange(depths.start, depths.stop + 1, device=tensors_in(arguments)[0].device)
        return self._forward(**arguments, attention_mask=counts[None], **further)


class Indexer(KeyMaker):
    """An `Indexer` runs a module that picks tokens, or whole pools of them, and returns the tokens' indices.

    DeepSeek V3.2, GLM-5 and Qwen4 have one. The subclasses stand for modules that return something else.
    """

    @property
    def heads(self) -> int:
        """Returns the number of scores that the module computes for each pair of a query and a key."""
        return next(getattr(self.module, name) for name in _HEAD_COUNTS if hasattr(self.module, name))

    @property
    def candidate_bytes(self) -> int:
        """Returns the size of one query's `Scored.candidates`."""
        return 0

    def block_size(self, pooling: Pooling) -> int:
        """Returns the number of adjacent keys that one pick stands for."""
        return pooling.size

    def as_result(self, device: torch.device) -> Any:
        """Returns what the model's code gets from the module."""
        return placeholder(device)

    def prepare_keys(self, keys: Tensor) -> Tensor:
        """Casts the keys once, as the module would for every call."""
        return keys.float()

    def score(
        self, arguments: Arguments, depths: range, keys: Tensor, pooling: Pooling, candidates: Tensor | None
    ) -> Scored:
        """Picks among a path's `keys` for the queries at `depths`."""
        indices = self._call_with_keys(arguments, depths, keys)[0]
        if pooling.size > 1:
            pools = F.pad(indices, (0, -indices.shape[1] % pooling.size), value=NONE).unflatten(1, (-1, pooling.size))
            indices = pools.amax(2).roll(1, 1)  # The query's own incomplete pool is last, and should not follow `NONE`.
        return Scored(indices[:, None])

    def _call_with_keys(self, arguments: Arguments, depths: range, keys: Tensor) -> Any:
        return self._call(arguments, range(depths.stop), cache=_Cache(keys))


class CompressedIndexer(Indexer):
    """Runs DeepSeek V4's indexer, which returns the numbers of compressed keys. Each lies at its pool's last token."""

    def block_size(self, pooling: Pooling) -> int:
        return 1

    def score(
        self, arguments: Arguments, depths: range, keys: Tensor, pooling: Pooling, candidates: Tensor | None
    ) -> Scored:
        pools = self._call_with_keys(arguments, depths, keys)[0]
        return Scored(((pools + 1) * pooling.size - 1)[:, None])


class BlockIndexer(Indexer):
    """Runs MiniMax M3's indexer, which scores every token and returns the numbers of blocks for each KV head."""

    def block_size(self, pooling: Pooling) -> int:
        return self.module.block_size  # type: ignore[return-value]

    def as_result(self, device: torch.device) -> Any:
        return None, placeholder(device)

    def score(
        self, arguments: Arguments, depths: range, keys: Tensor, pooling: Pooling, candidates: Tensor | None
    ) -> Scored:
        blocks = self._call_with_keys(arguments, depths, keys)[0][0].transpose(0, 1)
        own_depths = torch.arange(depths.start, depths.stop, device=blocks.device)
        return Scored(((blocks + 1) * self.block_size(pooling) - 1).minimum(own_depths[:, None, None]))


class CandidateIndexer(Indexer):
    """Runs Kolibri's indexer, which scores attention's own keys, among candidates that an earlier layer has picked.

    The module takes and returns the candidates as a mask over all pools. Here they are kept as the pools' numbers.
    """

    module: Any

    @property
    def candidate_bytes(self) -> int:
        return self.module.pool_size // self.module.compression * torch.int32.itemsize

    def read(self, args: Any, kwargs: Any) -> Arguments:
        named = super().read(args, kwargs)
        return {
            "queries": named["query_states"][:, : self.heads].transpose(1, 2),
            "keys": named["key_states"][:, 0],
            "has_candidates": named.get("index_pool") is not None,
        }

    def keys(self, arguments: Arguments, depths: range) -> tuple[Tensor, Pooling]:
        return arguments["keys"][0], Pooling()

    def as_result(self, device: torch.device) -> Any:
        return placeholder(device), placeholder(device)

    def prepare_keys(self, keys: Tensor) -> Tensor:
        return keys

    def score(
        self, arguments: Arguments, depths: range, keys: Tensor, pooling: Pooling, candidates: Tensor | None
    ) -> Scored:
        mask = None
        if candidates is not None and arguments["has_candidates"]:
            pools = -(-len(keys) // self.module.compression)
            mask = keys.new_zeros(1, len(depths), pools, dtype=torch.bool).scatter_(2, candidates.long(), True)
        named = {"query_states": arguments["queries"].transpose(1, 2), "key_states": keys[None, None]}
        indices, mask = self._call(named, range(depths.stop), index_pool=mask)
        if mask is None:
            return Scored(indices[0, :, None])
        is_picked, pools = mask.byte().topk(min(self.module.pool_size // self.module.compression, mask.shape[2]))
        # A query with fewer candidates repeats its first.
        return Scored(indices[0, :, None], pools.where(is_picked.bool(), pools[..., :1]).int())


def indexer_of(module: nn.Module, is_in_compressor: bool) -> Indexer:
    """Returns the kind of `Indexer` that fits the module."""
    if is_in_compressor:
        return CompressedIndexer(module)
    if hasattr(module, "topk_blocks"):
        return BlockIndexer(module)
    if "index_pool" in inspect.signature(module.forward).parameters:
        return CandidateIndexer(module)
    return Indexer(module)
