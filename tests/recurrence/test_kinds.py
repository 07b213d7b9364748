"""Each recurrence against its model's own function on whole documents, and the spans' arithmetic."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.kimi_linear import modeling_kimi_linear as kimi
from transformers.models.mamba import modeling_mamba as mamba
from transformers.models.mamba2 import modeling_mamba2 as mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from deepspeed_alst.batch.balance import zigzag
from deepspeed_alst.batch.segments import Segment, Segments
from deepspeed_alst.models.intercept.mixers import READERS
from deepspeed_alst.parallel.groups import Group, Topology
from deepspeed_alst.parallel.indices import span_indices, zigzag_spans
from deepspeed_alst.recurrence.spans import Spans

TOKENS = 13


def leaf(*shape):
    return torch.randn(*shape).requires_grad_()


def convolution(dilation=1):
    conv, x = torch.nn.Conv1d(8, 8, 4, groups=8), leaf(1, 8, TOKENS)
    call = (conv, x, None, 0), {"activation": "silu", "dilation": dilation}
    return qwen, "causal_conv1d_forward", call, [x, conv.weight, conv.bias]


def delta(file=qwen, name="torch_chunk_gated_delta_rule", key_heads=2, decay=()):
    q, k, v = leaf(1, TOKENS, key_heads, 6), leaf(1, TOKENS, key_heads, 6), leaf(1, TOKENS, 4, 5)
    g, beta = leaf(1, TOKENS, 4, *decay), leaf(1, TOKENS, 4)
    options = {"g": -0.1 * F.softplus(g), "beta": beta.sigmoid(), "use_qk_l2norm_in_kernel": True}
    return file, name, ((q, k, v), options), [q, k, v, g, beta]


def mamba_2():
    x, dt, b, c = leaf(1, TOKENS, 4, 5), leaf(1, TOKENS, 4), leaf(1, TOKENS, 2, 3), leaf(1, TOKENS, 2, 3)
    rates, skip, bias = leaf(4), leaf(4), leaf(4)
    options = {"chunk_size": 4, "D": skip, "dt_bias": bias, "dt_softplus": True, "dt_limit": (0.1, 1.5)}
    call = (x, dt, -0.1 * rates.exp(), b, c), options
    return mamba2, "mamba2_chunk_scan", call, [x, dt, b, c, rates, skip, bias]


def mamba_1():
    (x, dt, z), (b, c) = (leaf(1, 6, TOKENS) for _ in range(3)), (leaf(1, 3, TOKENS) for _ in range(2))
    rates, skip, bias = leaf(6, 3), leaf(6), leaf(6)
    call = (x, dt, -0.1 * rates.exp(), b, c), {"D": skip, "z": z, "delta_bias": bias, "delta_softplus": True}
    return mamba, "mamba_selective_scan", call, [x, dt, z, b, c, rates, skip, bias]


KINDS = {
    "convolution": convolution,
    "dilated": lambda: convolution(2),
    "delta rule": delta,
    "delta rule with a decay a channel": lambda: delta(kimi, "chunk_kimi_delta_attention", 4, (6,)),
    "mamba 2": mamba_2,
    "mamba 1": mamba_1,
}


def first(result):
    return result[0] if isinstance(result, tuple) else result


def part_of(recurrence, tokens):
    return mock.patch.object(recurrence, "tokens", [each[:, tokens] for each in recurrence.tokens])


@pytest.mark.parametrize("by_summary", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_tiles_equal_the_whole(kind, by_summary):
    """With tiles of one token, and tiles shorter than the convolution."""
    torch.manual_seed(0)
    file, name, (args, options), leaves = KINDS[kind]()

    def in_tiles(recurrence):
        outs, state, total = [], None, None
        for start, stop in itertools.pairwise([0, 2, 3, 4, 10, TOKENS]):
            with part_of(recurrence, slice(start, stop)):
                out, state = recurrence.over_documents([stop - start], state)
                total = total.then(recurrence.summary()) if total else recurrence.summary()
            outs.append(out)
            state = total(torch.zeros_like(state)) if by_summary else state
        return torch.cat(outs, 1)

    kernel = getattr(file, name)
    got, expected = first(READERS[name](in_tiles, kernel, *args, **options)), first(kernel(*args, **options))
    seed = torch.randn_like(expected)
    grads = [torch.autograd.grad(out, leaves, seed, retain_graph=True) for out in (got, expected)]
    torch.testing.assert_close([got, *grads[0]], [expected, *grads[1]], rtol=1e-4, atol=1e-4)


def strictly(name, kernel):
    """With the checks of mamba-ssm 2.3.2, flash-linear-attention 0.6.2 and causal-conv1d 1.7.0."""

    def call(*args, **options):
        if name == "mamba_selective_scan":  # The last state has no gradient, and inputs share one dtype.
            assert not options.get("return_last_state") and len({args[at].dtype for at in (0, 1, 3, 4)}) == 1
        elif name == "causal_conv1d_forward":
            assert 1 in args[1].stride()[1:]
        elif (state := options.get("initial_state", options.get("initial_states"))) is not None:
            values, keys = (args[0], args[3]) if name == "mamba2_chunk_scan" else (args[2], args[1])
            sizes = (values.shape[3], keys.shape[3])[:: 1 if name == "mamba2_chunk_scan" else -1]
            assert state.dtype == torch.float32 and state.shape == (1, values.shape[2], *sizes)
        return kernel(*args, **options)

    return call


@pytest.mark.parametrize("kind", KINDS)
def test_bf16_calls_are_ones_that_the_fused_kernels_take(kind):
    torch.manual_seed(0)
    file, name, (args, options), _ = KINDS[kind]()
    args = [each.bfloat16() if torch.is_tensor(each) and each.ndim > 2 else each for each in args]

    def in_halves(recurrence):
        with part_of(recurrence, slice(7)):
            (out, _), state = recurrence.over_documents([7], None), recurrence.summary().offset
        with part_of(recurrence, slice(7, None)):
            return torch.cat([out, recurrence.over_documents([TOKENS - 7], state)[0]], 1)

    got = first(READERS[name](in_halves, strictly(name, getattr(file, name)), *args, **options))
    expected = first(getattr(file, name)(*args, **options)).float()
    assert (got.float() - expected).norm() < 0.02 * expected.norm()


@settings(derandomize=True)
@given(
    st.sampled_from([(1, 1), (2, 1), (4, 1), (2, 2), (4, 2), (6, 2), (3, 3)]),
    st.integers(1, 6),
    st.sets(st.integers(1, 71), max_size=5),
    st.integers(1, 7),
    st.integers(0, 3),
)
def test_spans_cover_each_shard_and_know_its_documents(sizes, half, starts, tile, tail):
    size, ring = sizes
    length, places = 2 * half * size, []
    edges = sorted({0, length, *(start for start in starts if start < length)})
    # Every third segment goes on from the one before it, so no document starts there.
    parents = [index - 1 if index % 3 == 2 else None for index in range(len(edges) - 1)]
    segments = Segments(map(Segment, edges, edges[1:], parents))
    boundaries = [*(segment.start for segment in segments if segment.parent is None), length]
    for rank in range(size):
        members = (size, rank), (size // ring, rank % (size // ring)), (ring, rank // (size // ring))
        topology = Topology(*(Group(None, tuple(range(count)), place) for count, place in members))
        owned = span_indices(zigzag_spans(length, ring, topology.ring.rank)).chunk(size // ring)[topology.ulysses.rank]
        spans, found = Spans(topology, segments, zigzag([0, length], ring)).own(tile, tail), []
        for span in spans:
            tokens = [owned[each.tokens].tolist() for each in span.tiles]
            places.append((span.number, tokens[0][0], tokens[-1][-1] + 1))
            assert span.goes_on == (tokens[-1][-1] + 1 not in boundaries)
            assert not (span.goes_on and tail) or len(tokens[-1]) == min(tail, sum(map(len, tokens)))
            for each, positions in zip(span.tiles, tokens, strict=True):
                firsts = [positions[at] for at in itertools.accumulate([0, *each.lengths[:-1]])]
                assert firsts[each.continues :] == [at for at in positions if at in boundaries]
                assert sum(each.lengths) == len(positions)
                found += positions
        assert found == owned.tolist()
    places.sort()
    assert [stop for _, _, stop in places] == [*(start for _, start, _ in places[1:]), length]
