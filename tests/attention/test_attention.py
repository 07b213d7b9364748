"""Block plans and head splits in one process; the ring on real ranks."""

import functools
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeed_alst.attention.blocks import merge_documents, plan_rows
from deepspeed_alst.attention.heads import HeadSplit
from deepspeed_alst.parallel.indices import binary_pieces, pieces, span_indices, zigzag_spans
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


@settings(deadline=None, max_examples=300)
@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=5),
    st.integers(1, 4),
    st.none() | st.integers(1, 14),
    st.integers(1, 9),
    st.integers(1, 9),
    st.booleans(),
    st.sampled_from([pieces, functools.partial(binary_pieces, granule=2)]),
    st.just(set()) | st.sets(st.integers(0, 60)),
)
def test_blocks_cover_each_visible_pair_once(lengths, ring, window, height, width, merged, cut, edges):
    lengths = [n for n in [*lengths, -sum(lengths) % (2 * ring)] if n]
    boundaries, total = [0, *itertools.accumulate(lengths)], sum(lengths)
    covered, expected = torch.zeros(total, total, dtype=torch.long), visible(lengths, window)
    parts = list(
        itertools.starmap(range, itertools.pairwise(sorted({*boundaries, *(at for at in edges if at < total)})))
    )
    runs = [part for part in parts if part.start in edges and part.start % 3]  # whose tokens attend both ways
    for run in runs:
        expected[run.start : run.stop, run.start : run.stop] |= torch.ones(len(run), len(run), dtype=torch.bool).triu()
    for mine, theirs in itertools.product([zigzag_spans(total, ring, rank) for rank in range(ring)], repeat=2):
        cuts = (functools.partial(cut, size=n) for n in (height, width))
        rows = plan_rows(boundaries, mine, theirs, window, *cuts, runs)
        starts = [row.blocks[0].causal and row.blocks[0].queries == row.queries for row in rows]
        assert runs or all(each == (mine == theirs) for each in starts)
        for block in (
            block for row in (merge_documents(rows, 16, lambda _: True) if merged else rows) for block in row.blocks
        ):
            queries, keys = span_indices(mine)[block.queries], span_indices(theirs)[block.keys]
            mask = band(len(queries), len(keys), block.causal, -1 if block.left is None else block.left)
            if block.edges:
                mask &= visible(torch.tensor(block.edges).diff().tolist())
            assert mask.any(1).all()
            first, last = (ends[:, None] for ends in block.visible_keys())
            assert torch.equal(mask, (first <= torch.arange(len(keys))) & (torch.arange(len(keys)) <= last))
            assert block.left is None or len(queries) <= len(keys)  # flash-attention 2 needs this of a one-sided window
            covered[queries[:, None], keys] += mask
    assert torch.equal(covered, expected.long())


def work(boundaries, ring=1, rank=0, window=None):
    """The pairs that a rank's kernels compute, counting half of a plain causal block."""
    spans = [zigzag_spans(boundaries[-1], ring, each) for each in range(ring)]
    cuts = [functools.partial(pieces, size=size) for size in (256, 2048)]
    blocks = [
        b for keys in spans for row in plan_rows(boundaries, spans[rank], keys, window, *cuts) for b in row.blocks
    ]
    halved = [2 if block.causal and block.left is None else 1 for block in blocks]
    return sum(
        (b.queries.stop - b.queries.start) * (b.keys.stop - b.keys.start) / n
        for b, n in zip(blocks, halved, strict=True)
    )


def test_work_follows_documents_and_windows():
    assert work(range(0, 65537, 4096)) == work([0, 65536]) / 16
    assert work([0, 65536], window=1024) < 65536 * 1024 * 1.25


@pytest.mark.parametrize("ring", [2, 3, 8])
def test_ring_work_is_even(ring):
    shares = [work([0, 49152], ring, rank) for rank in range(ring)]
    assert max(shares) <= 1.001 * min(shares)


@given(st.integers(1, 6), st.integers(1, 7), st.integers(1, 9), st.integers(1, 9))
def test_every_head_meets_its_own_kv_head(kv_heads, ratio, size, chunks):
    split, met = HeadSplit(kv_heads * ratio, kv_heads, min(size, kv_heads * ratio)), []
    for rank in range(split.size):
        for heads, kv in split.groups(rank, chunks):
            heads, kv = split.query[rank][heads], split.kv[rank][kv]
            assert len(heads) % len(kv) == 0
            met += [(head, kv[place // (len(heads) // len(kv))]) for place, head in enumerate(heads)]
    assert met == [(head, head // ratio) for head in range(kv_heads * ratio)]


@pytest.mark.parametrize(("world", "size", "ring_size"), [(2, 2, 2), (4, 4, 4), (4, 4, 2), (4, 2, 2)])
@pytest.mark.parametrize(
    "section",
    [
        {},
        {"keep_attention_output": False, "attention_head_chunks": 4, "activation_offload": {"device": "cpu"}},
        {"activation_checkpointing": False},
    ],
    ids=["default", "lean", "plain"],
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
    ranks(world).run(matches_oracle, batches, ds_config(size, 2, ring_size=ring_size, **section), model)
