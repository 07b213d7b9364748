"""Runs a model's indexer or compressor on a whole sequence, with each rank taking an even share of the work."""

from collections.abc import Callable, Hashable, MutableMapping
from typing import NamedTuple

import torch
from torch import Tensor

from deepspeed_alst.batch.layout import Layout
from deepspeed_alst.models.sparse.indexers import Arguments, Indexer, KeyMaker
from deepspeed_alst.parallel.collectives import gather_rows
from deepspeed_alst.parallel.indices import pieces
from deepspeed_alst.sparse.paths import NONE, Paths
from deepspeed_alst.sparse.runs import Pooling, Runs
from deepspeed_alst.trees import tensors_in, with_tensors

# An indexer scores as many queries at once as make a tensor of so many scores. Its code holds up to three such tensors.
SCORES_AT_ONCE_ON_GPU = 1 << 28
SCORES_AT_ONCE_ON_CPU = 1 << 21
FEWEST_QUERIES = 8


class Selection(NamedTuple):
    """A `Selection` holds the keys that an indexer has picked for each of some tokens.

    `ends` is `[1, tokens, 1 or KV heads, blocks]`. It holds the address of the last token of each block, or `NONE`.
    """

    ends: Tensor
    block_size: int


class SparseSequence:
    """Holds what the sparse attention of all layers shares for one batch. Its methods are collective."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout = layout
        self._device = device
        self._runs: dict[Pooling, Runs] = {}
        self.paths = Paths(layout, device)

    def compress(self, compressor: KeyMaker, arguments: Arguments) -> Tensor:
        """Returns `[shard, dim]`, with each compressed key at its pool's last token. This is differentiable."""
        pooling = pooling_of(compressor, arguments)
        runs = self._runs_for(pooling)
        return _pooled_keys(compressor, _fetch(arguments, runs), runs, pooling)

    @torch.no_grad()
    def select(
        self,
        indexer: Indexer,
        arguments: Arguments,
        candidates: MutableMapping[Hashable, Tensor | None],
        keep_keys: Callable[[Arguments, Tensor, Pooling], None] | None = None,
    ) -> Selection:
        """Returns the keys that the indexer picks for this rank's tokens, given its arguments for them.

        `candidates` holds what one layer's indexer leaves for the next. `keep_keys` is shown all ranks' index keys.
        """
        pooling = pooling_of(indexer, arguments)
        runs = self._runs_for(pooling)
        fetched = _fetch(arguments, runs)
        all_keys = gather_rows(_pooled_keys(indexer, fetched, runs, pooling), self._layout.topology.sequence)
        if keep_keys is not None:
            keep_keys(arguments, all_keys, pooling)
        heads, blocks = selection_shape(indexer, arguments, self.paths.longest)
        ends = all_keys.new_zeros(runs.row_count, heads, blocks, dtype=torch.int32)
        scores_at_once = SCORES_AT_ONCE_ON_CPU if all_keys.is_cpu else SCORES_AT_ONCE_ON_GPU

        for run in runs.own:
            path = self.paths.path(run.segment, run.depths.stop)
            # The path's spare last entry gives one more key, which no query sees. So there is always a key.
            pool_ends = torch.cat([path[pooling.size - 1 : -1 : pooling.size], path[-1:]])
            keys = indexer.prepare_keys(all_keys[pool_ends])
            ends[run.rows(run.depths)] = NONE
            for depths in pieces(run.depths, max(scores_at_once // (indexer.heads * len(keys)), FEWEST_QUERIES)):
                rows, name = run.rows(depths), (run.segment, depths)
                visible_keys = keys[: max(depths.stop // pooling.size, 1)]
                scored = indexer.score(rows_of(fetched, rows), depths, visible_keys, pooling, candidates.get(name))
                candidates[name] = scored.candidates
                picked = path[scored.depths[..., :blocks]]
                ends[rows, :, : picked.shape[2]] = picked
        del fetched, all_keys, keys, visible_keys
        return Selection(runs.give_back(ends)[None], indexer.block_size(pooling))

    def _runs_for(self, pooling: Pooling) -> Runs:
        if pooling not in self._runs:
            self._runs[pooling] = Runs(self._layout, self.paths, pooling, self._device)
        return self._runs[pooling]


@torch.no_grad()
def pooling_of(maker: KeyMaker, arguments: Arguments) -> Pooling:
    """Finds out how a module pools its keys, by running it on one token."""
    return maker.keys(rows_of(arguments, slice(1)), range(1))[1]


@torch.no_grad()
def selection_shape(indexer: Indexer, arguments: Arguments, length: int) -> tuple[int, int]:
    """Returns the heads and the blocks of a `Selection` for paths of at most `length`, by scoring one last query."""
    one_token = rows_of(arguments, slice(1))
    key, pooling = indexer.keys(one_token, range(1))
    keys = indexer.prepare_keys(key).expand(max(length // pooling.size, 1), -1)
    _, heads, blocks = indexer.score(one_token, range(length - 1, length), keys, pooling, None).depths.shape
    # Short paths leave most of the indexer's budget unused. The query's own block may come in addition.
    return heads, min(blocks, length // indexer.block_size(pooling) + 1)


def _pooled_keys(maker: KeyMaker, fetched: Arguments, runs: Runs, pooling: Pooling) -> Tensor:
    """Returns `[shard, dim]`, with each pool's key at its last token and zeros elsewhere."""
    by_run = []
    for run in runs.own:
        depths = range(run.first_depth, run.depths.stop)
        keys, _ = maker.keys(rows_of(fetched, run.rows(depths)), depths)
        # A pool that ends among the earlier tokens belongs to another run, and so does one that is incomplete.
        first = (run.depths.start - run.first_depth) // pooling.size
        rows = keys.new_zeros(len(depths), keys.shape[1])
        rows[(first + 1) * pooling.size - 1 :: pooling.size] = keys[first : len(depths) // pooling.size]
        by_run.append(rows)
    return runs.give_back(torch.cat(by_run))


def _fetch(arguments: Arguments, runs: Runs) -> Arguments:
    return with_tensors(arguments, [runs.fetch(tensor[0])[None] for tensor in tensors_in(arguments)])


def rows_of(arguments: Arguments, rows: slice) -> Arguments:
    """Returns the arguments for some of their tokens."""
    return with_tensors(arguments, [tensor[:, rows] for tensor in tensors_in(arguments)])
