"""Block plans and head splits in one process; the ring on real ranks."""

import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeed_alst.attention.blocks import BlockPlanner
from deepspeed_alst.attention.call import MaskSpec
from deepspeed_alst.attention.heads import HeadSplit
from deepspeed_alst.attention.joining import join_rows
from deepspeed_alst.attention.sequence import ShardedSequence
from deepspeed_alst.batch.balance import balanced
from deepspeed_alst.batch.segments import Segment, Segments
from deepspeed_alst.kernels.base import Block
from deepspeed_alst.kernels.table import KernelChoice, Kernels
from deepspeed_alst.kernels.torch_flash import TorchFlashKernel
from deepspeed_alst.parallel.groups import Topology
from deepspeed_alst.parallel.indices import binary_pieces, pieces, span_indices, zigzag_spans
from tests.batch.test_segments import forests, paths
from tests.cases import cases
from tests.harness import batch, ds_config, matches_oracle, tiny
from tests.kernel_stand_ins import band


def visible(lengths, window=None, chunk=None):
    document = torch.repeat_interleave(torch.tensor(lengths))
    position = torch.cat([torch.arange(n) for n in lengths])
    gap = position[:, None] - position
    same_chunk = position[:, None] // (chunk or 10**6) == position // (chunk or 10**6)
    return (document[:, None] == document) & (gap >= 0) & (gap < (window or 10**6)) & same_chunk


def plain_attention(q, k, v, mask, scale, softcap=None, sinks=None):
    k, v = (part.repeat_interleave(len(q) // len(k), 0) for part in (k, v))
    logits = q @ k.mT * scale
    logits = (torch.tanh(logits / softcap) * softcap if softcap else logits).masked_fill(~mask, -torch.inf)
    lse = logits.logsumexp(-1) if sinks is None else torch.logaddexp(logits.logsumexp(-1), sinks[:, None])
    return (logits - lse[..., None]).exp() @ v, lse


def seen_along_paths(segments, window, two_way):
    """Returns which keys each query sees, as a matrix of ones."""
    seen = torch.zeros(segments.length, segments.length, dtype=torch.long)
    for query, path in enumerate(paths(segments)):
        seen[query, path[-window:] if window else path] = 1
    for run in two_way:
        for query in run:
            seen[query, query : run.stop] = 1
    return seen


def mask_of(block):
    """Returns the block's mask as a kernel reads it, after checking what kernels require of a block."""
    queries, keys = block.shape
    mask = band(queries, keys, block.causal, -1 if block.left is None else block.left)
    if block.edges:
        mask &= visible(torch.tensor(block.edges).diff().tolist())
    assert mask.any(1).all()
    first, last = (ends[:, None] for ends in block.visible_keys())
    assert torch.equal(mask, (first <= torch.arange(keys)) & (torch.arange(keys) <= last))
    assert block.left is None or queries <= keys  # FlashAttention-2 needs this of a one-sided window.
    return mask


@settings(deadline=None, max_examples=300, derandomize=True)
@given(
    segments=forests(longest=12),
    ring=st.integers(1, 4),
    window=st.none() | st.integers(1, 14),
    height=st.integers(1, 9),
    width=st.integers(1, 9),
    is_varlen=st.booleans(),
    cut=st.sampled_from([pieces, functools.partial(binary_pieces, granule=2)]),
    run_starts=st.just(set()) | st.sets(st.integers(0, 60)),
)
def test_blocks_cover_each_visible_pair_once(segments, ring, window, height, width, is_varlen, cut, run_starts):
    filler = -segments.length % (2 * ring)
    if filler:
        segments = Segments([*segments, Segment(segments.length, segments.length + filler)])
    edges = sorted({*segments.starts, segments.length, *(start for start in run_starts if start < segments.length)})
    two_way = [range(start, stop) for start, stop in itertools.pairwise(edges) if start in run_starts and start % 3]
    planner = BlockPlanner(segments, window, lambda span: cut(span, height), lambda span: cut(span, width), two_way)
    covered = torch.zeros(segments.length, segments.length, dtype=torch.long)
    for query_spans, key_spans in itertools.product(balanced(segments, ring, block_cost=0), repeat=2):
        rows = planner.rows(query_spans, key_spans)
        for row in rows:
            starts_its_sums = row.blocks[0].causal and row.blocks[0].queries == row.queries
            assert two_way or starts_its_sums == (query_spans == key_spans)
        rows = join_rows(rows, 16, lambda span: cut(span, 16), lambda block: is_varlen, segments.has_trees)
        for row in rows:
            assert all(row.queries.start <= b.queries.start and b.queries.stop <= row.queries.stop for b in row.blocks)
        for block in itertools.chain.from_iterable(row.blocks for row in rows):
            queries, keys = span_indices(query_spans)[block.queries], span_indices(key_spans)[block.keys]
            covered[queries[:, None], keys] += mask_of(block)
    assert torch.equal(covered, seen_along_paths(segments, window, two_way))


def work(edges, ring=1, rank=0, window=None):
    """Counts the pairs that a rank's kernels compute, taking half of a plain causal block."""
    segments = Segments.of_documents(edges)
    planner = BlockPlanner(segments, window, lambda span: pieces(span, 256), lambda span: pieces(span, 2048))
    spans_by_rank = [zigzag_spans(segments.length, ring, other) for other in range(ring)]
    pairs = 0
    for key_spans in spans_by_rank:
        for row in planner.rows(spans_by_rank[rank], key_spans):
            for block in row.blocks:
                is_triangle = block.causal and block.left is None
                pairs += block.shape[0] * block.shape[1] / (2 if is_triangle else 1)
    return pairs


def _blocks_on_a_gpu(segments):
    sequence = ShardedSequence(Topology(), segments, KernelChoice())
    (rows,) = sequence.plan(MaskSpec(), Kernels(TorchFlashKernel()))
    return [block for row in rows for block in row.blocks]


def test_many_answers_attend_to_their_prompt_in_one_unmasked_block():
    answers = [Segment(start, start + 64, parent=0) for start in range(4096, 5120, 64)]
    own, prompt = _blocks_on_a_gpu(Segments([Segment(0, 4096), *answers]))
    assert own.edges == (0, *range(4096, 5121, 64))
    assert prompt == Block(queries=slice(4096, 5120), keys=slice(0, 4096), causal=False, left=None)


def test_work_follows_documents_and_windows():
    assert work(range(0, 65537, 4096)) == work([0, 65536]) / 16
    assert work([0, 65536], window=1024) < 65536 * 1024 * 1.25


@pytest.mark.parametrize("ring", [2, 3, 8])
def test_ring_work_is_even(ring):
    shares = [work([0, 49152], ring, rank) for rank in range(ring)]
    assert max(shares) <= 1.001 * min(shares)


@settings(derandomize=True)
@given(st.integers(1, 6), st.integers(1, 7), st.integers(1, 9), st.integers(1, 9))
def test_every_head_meets_its_own_kv_head(kv_heads, ratio, size, chunks):
    split, met = HeadSplit(kv_heads * ratio, kv_heads, min(size, kv_heads * ratio)), []
    for rank in range(split.size):
        for heads, kv in split.groups(rank, chunks):
            heads, kv = split.query[rank][heads], split.kv[rank][kv]
            assert len(heads) % len(kv) == 0
            met += [(head, kv[place // (len(heads) // len(kv))]) for place, head in enumerate(heads)]
    assert met == [(head, head // ratio) for head in range(kv_heads * ratio)]


SECTIONS = {
    "default": {},
    "lean": {"keep_attention_output": False, "attention_head_chunks": 4, "activation_offload": {"device": "cpu"}},
    "plain": {"activation_checkpointing": False},
}
RINGS = [(2, 2, 2), (4, 4, 4), (4, 4, 2), (4, 2, 2)]


@pytest.mark.parametrize(
    ("world", "size", "ring_size", "section"),
    cases(
        usual=[(2, 2, 2, "plain"), (4, 4, 4, "default"), (4, 4, 2, "lean"), (4, 2, 2, "default")],
        among=[(*ring, section) for ring in RINGS for section in SECTIONS],
    ),
)
def test_ring(ranks, world, size, ring_size, section):
    model = tiny(
        "gemma3_text",
        hidden_size=36,
        num_attention_heads=9,
        num_key_value_heads=3,
        layer_types=["sliding_attention", "full_attention"],
    )
    batches = [batch(1, 37), batch(2, seed=1, documents=[3, 14, 2]), batch(1, 3), batch(1, 16)]
    ranks(world).run(matches_oracle, batches, ds_config(size, 2, ring_size=ring_size, **SECTIONS[section]), model)
