"""Block plans, head splits and kernels in one process; the ring on real ranks."""

import itertools
import sys
import types
from unittest import mock

import pytest
import torch
from harness import batch, ds_config, matches_oracle, tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeed_alst.attention import cpu
from deepspeed_alst.attention.blocks import Block, merge_documents, plan_rows
from deepspeed_alst.attention.choice import KernelChoice
from deepspeed_alst.attention.flash import package_kernel, torch_kernel
from deepspeed_alst.attention.heads import HeadSplit
from deepspeed_alst.attention.kernels import MathKernel, Scores
from deepspeed_alst.attention.sharded import Reach, Request, ShardedSequence
from deepspeed_alst.parallel.groups import Topology
from deepspeed_alst.parallel.indices import span_indices, zigzag_spans

LENGTHS = [9, 1, 2, 23, 3]


def visible(lengths, window=None, chunk=None):
    document = torch.repeat_interleave(torch.tensor(lengths))
    position = torch.cat([torch.arange(n) for n in lengths])
    gap = position[:, None] - position
    same_chunk = position[:, None] // (chunk or 10**6) == position // (chunk or 10**6)
    return (document[:, None] == document) & (gap >= 0) & (gap < (window or 10**6)) & same_chunk


def band(rows, columns, causal, left):
    """flash-attention's documented rule: query i sees keys from i + columns - rows - left, to i + columns - rows."""
    gap = torch.arange(rows)[:, None] + columns - rows - torch.arange(columns)
    return ((gap >= 0) | (not causal)) & ((gap <= left) if left >= 0 else True)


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
)
def test_blocks_cover_each_visible_pair_once(lengths, ring, window, height, width, merged):
    lengths = [n for n in [*lengths, -sum(lengths) % (2 * ring)] if n]
    boundaries, total = [0, *itertools.accumulate(lengths)], sum(lengths)
    covered = torch.zeros(total, total, dtype=torch.long)
    for mine, theirs in itertools.product([zigzag_spans(total, ring, rank) for rank in range(ring)], repeat=2):
        rows = plan_rows(boundaries, mine, theirs, window, height, width)
        for block in (block for row in (merge_documents(rows, 16) if merged else rows) for block in row.blocks):
            queries, keys = span_indices(mine)[block.queries], span_indices(theirs)[block.keys]
            mask = band(len(queries), len(keys), block.causal, -1 if block.left is None else block.left)
            if block.edges:
                mask &= visible(torch.tensor(block.edges).diff().tolist())
            assert mask.any(1).all()
            assert block.left is None or len(queries) <= len(keys)  # flash-attention 2 needs this of a one-sided window
            covered[queries[:, None], keys] += mask
    assert torch.equal(covered, visible(lengths, window).long())


def work(boundaries, ring=1, rank=0, window=None):
    """The pairs that a rank's kernels compute, counting half of a plain causal block."""
    spans = [zigzag_spans(boundaries[-1], ring, each) for each in range(ring)]
    blocks = [
        b for keys in spans for row in plan_rows(boundaries, spans[rank], keys, window, 256, 2048) for b in row.blocks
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


def varlen_forward(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale, causal, window, softcap):
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max()) == (max_seqlen_q, max_seqlen_k)
    assert q.shape[2] == v.shape[2] and q.shape[2] % 8 == 0 and window[1] == (0 if causal else -1)
    sizes = zip(cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist(), strict=True)
    mask = torch.block_diag(*(band(rows, columns, causal, window[0]) for rows, columns in sizes))
    out, lse = plain_attention(*(part.transpose(0, 1) for part in (q, k, v)), mask, scale, softcap)
    return out.transpose(0, 1), lse


@torch.enable_grad()
def varlen_backward(dout, q, k, v, out, softmax_lse, *arguments):
    """Like the real kernels, it trusts the `out` and `softmax_lse` that it is given."""
    q, k, v = (part.detach().requires_grad_() for part in (q, k, v))
    own, lse = varlen_forward(q, k, v, *arguments)
    share = (lse - softmax_lse).exp().T[..., None]
    return torch.autograd.grad((share * (own - out) * dout).sum(), (q, k, v))


def flash_2(monkeypatch):
    """Stand-ins with the signatures of flash_attn 2.8."""

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
        causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
        return_attn_probs=False, block_table=None,
    ):  # fmt: skip
        assert return_attn_probs
        sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return *varlen_forward(q, k, v, *sizes, softmax_scale, causal, window_size, softcap), None

    def backward(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
        softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes, deterministic,
        rng_state=None,
    ):  # fmt: skip
        sizes, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
        grads = varlen_backward(dout, q, k, v, out, softmax_lse, *sizes, softmax_scale, causal, window, softcap)
        torch._foreach_copy_([dq, dk, dv], grads)

    flash_attn_varlen_func.__module__ = "flash_2"
    monkeypatch.setitem(sys.modules, "flash_2", types.SimpleNamespace(_flash_attn_varlen_backward=backward))
    return package_kernel(flash_attn_varlen_func)


def flash_3(monkeypatch):
    """Stand-ins with the signatures of flash-attention's hopper package, whose backward is a torch custom op."""

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
        softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, return_attn_probs=False,
    ):  # fmt: skip
        assert return_attn_probs
        sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return varlen_forward(q, k, v, *sizes, softmax_scale, causal, window_size, softcap)

    def backward(
        dout, q, k, v, out, softmax_lse, cu_seqlens_q=None, cu_seqlens_k=None, sequed_q=None, sequed_k=None,
        max_seqlen_q=None, max_seqlen_k=None, dq=None, dk=None, dv=None, softmax_scale=None, is_causal=False,
        window_size_left=-1, window_size_right=-1, softcap=0.0, deterministic=False, sm_margin=0,
    ):  # fmt: skip
        sizes, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
        grads = varlen_backward(dout, q, k, v, out, softmax_lse, *sizes, softmax_scale, is_causal, window, softcap)
        torch._foreach_copy_([dq, dk, dv], grads)

    def custom_op(*args, **kwargs):
        return backward(*args, **kwargs)

    custom_op._init_fn, flash_attn_varlen_func.__module__ = backward, "flash_3"
    monkeypatch.setitem(sys.modules, "flash_3", types.SimpleNamespace(_flash_attn_backward=custom_op))
    return package_kernel(flash_attn_varlen_func)


@pytest.fixture
def torch_flash():
    """CPU stand-ins behind the real operators, so that torch checks the arguments against their schemas."""

    def forward(
        q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, window_size_left, window_size_right
    ):
        window = window_size_left, window_size_right
        return *varlen_forward(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, window, 0), *torch.zeros(3, 1)

    def backward(*args, scale, window_size_left, window_size_right):
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
            return varlen_backward(*args[:10], scale, args[11], (window_size_left, window_size_right), 0)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield torch_kernel()


def check_kernel(kernel, reach, softcap=None, device="cpu", dtype=torch.float64, tolerance=1e-9):
    torch.manual_seed(0)
    total = sum(LENGTHS)
    shapes = (6, total, 10), (2, total, 10), (2, total, 4), (6,)
    inputs = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    sequence = ShardedSequence(Topology(), [0, *itertools.accumulate(LENGTHS)], lambda *_: kernel, 3)
    with mock.patch.object(kernel, "limit", 7):
        out = sequence.attend(Request(*inputs, Scores(0.3, softcap), reach))
        grad = torch.randn_like(out) * torch.tensor([0, 1e-25, 1, 1, 1, 1]).to(out)[:, None, None]
        got = out, *torch.autograd.grad(out, inputs, grad)
    q, k, v, sinks = exact = [part.detach().double().requires_grad_() for part in inputs]
    expected = plain_attention(q, k, v, visible(LENGTHS, reach.window, reach.chunk).to(device), 0.3, softcap, sinks)[0]
    for mine, theirs in zip(got, (expected, *torch.autograd.grad(expected, exact, grad.double())), strict=True):
        assert (mine - theirs).norm() <= tolerance * theirs.norm()


REACHES = [Reach(), Reach(window=4), Reach(window=11), Reach(chunk=5)]


@pytest.mark.parametrize("reach", REACHES, ids=str)
def test_kernels(reach, monkeypatch, torch_flash):
    for kernel in (cpu.CpuKernel(), torch_flash):
        check_kernel(kernel, reach)
    for kernel in (MathKernel(7), flash_2(monkeypatch), flash_3(monkeypatch)):
        check_kernel(kernel, reach)
        check_kernel(kernel, reach, softcap=0.8)


@settings(deadline=None, max_examples=200)
@given(st.integers(1, 14), st.integers(0, 9), st.booleans(), st.none() | st.integers(0, 15), st.integers(1, 3))
def test_cpu_backward_in_several_tiles(rows, more, causal, left, group):
    shapes = (2 * group, rows, 3), (2 * group, rows, 5), (2, rows + more, 5), (2, rows + more, 3)
    grad, *qkv = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    out, lse = plain_attention(*qkv, band(rows, rows + more, causal, -1 if left is None else left), 0.3)
    with mock.patch.multiple(cpu, _ROWS=7, _KEYS=4), torch.no_grad():
        got = cpu.CpuKernel().backward(grad, *qkv, out, lse, Block(slice(0), slice(0), causal, left), Scores(0.3))
    torch.testing.assert_close(got, torch.autograd.grad(out, qkv, grad))


def test_a_kernel_that_ignores_an_option_is_passed_over(torch_flash):
    q, choice = torch.zeros(2, 1, 8), KernelChoice()
    assert choice.first_right(q, q, Scores(1.0)).name == torch_flash.name
    with pytest.warns(match="differs from plain attention"):
        assert isinstance(choice.first_right(q, q, Scores(1.0, softcap=50.0)), MathKernel)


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
