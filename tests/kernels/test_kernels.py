"""Each back end computes plain attention. CUDA kernels are stand-ins here."""

import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeed_alst.attention.call import AttentionCall, MaskSpec
from deepspeed_alst.attention.sequence import ShardedSequence
from deepspeed_alst.attention.sharded import attend_shard
from deepspeed_alst.batch.segments import Segments
from deepspeed_alst.kernels import cpu
from deepspeed_alst.kernels.base import Block, SoftmaxOptions
from deepspeed_alst.kernels.flex import FlexKernel
from deepspeed_alst.kernels.math import MathKernel
from deepspeed_alst.kernels.table import BACKENDS, KernelChoice
from deepspeed_alst.parallel.groups import Topology
from tests.attention.test_attention import plain_attention, visible
from tests.harness import batch, ds_config, matches_oracle, tiny
from tests.kernel_stand_ins import H100, band, card
from tests.kernels.flash_stand_ins import PACKAGES, flash_2, flash_3, flash_4, older_flash_3
from tests.kernels.torch_stand_ins import uncompiled_flex
from tests.trees import answers_to_one_prompt

LENGTHS = [9, 1, 2, 23, 3]
MASKS = [MaskSpec(), MaskSpec(window=4), MaskSpec(window=11), MaskSpec(chunk=5)]
NAMES = [backend.name for backend in BACKENDS]
WITH_SOFTCAP = [backend.name for backend in BACKENDS if backend.takes_softcap]


def sequence_of(lengths, choice, head_chunks=None):
    """Returns a sequence of documents with these lengths, on one rank."""
    return ShardedSequence(Topology(), Segments.of_documents([0, *itertools.accumulate(lengths)]), choice, head_chunks)


def check_attention(choice, mask, softcap=None, lengths=LENGTHS, device="cpu", dtype=torch.float64, tolerance=1e-9):
    """Asserts that the output and all gradients are plain attention's, with grouped heads, two widths and sinks."""

    def assert_near(result, expected):
        assert (result.double() - expected).norm() <= tolerance * expected.norm()

    torch.manual_seed(0)
    total = sum(lengths)
    shapes = (6, total, 10), (2, total, 10), (2, total, 4), (6,)
    inputs = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    sequence = sequence_of(lengths, choice, head_chunks=3 if mask.window else 1)
    out = attend_shard(sequence, AttentionCall(*inputs, SoftmaxOptions(0.3, softcap), mask))
    # Head 0 gets no gradient, and head 1 a gradient whose square underflows in fp32.
    out_grad = torch.randn_like(out) * torch.tensor([0, 1e-25, 1, 1, 1, 1]).to(out)[:, None, None]
    grads = torch.autograd.grad(out, inputs, out_grad)

    exact_inputs = [part.detach().double().requires_grad_() for part in inputs]
    q, k, v, sinks = exact_inputs
    exact_out, _ = plain_attention(q, k, v, visible(lengths, mask.window, mask.chunk).to(device), 0.3, softcap, sinks)
    exact_grads = torch.autograd.grad(exact_out, exact_inputs, out_grad.double())
    assert_near(out, exact_out)
    for grad, exact_grad in zip(grads, exact_grads, strict=True):
        assert_near(grad, exact_grad)
    assert_near(grads[0][1], exact_grads[0][1])  # The other heads would hide an error in head 1's queries.


def extended(*case):
    return pytest.param(*case, marks=pytest.mark.extended)


def back_end_cases():
    for name in NAMES:
        if name in WITH_SOFTCAP:
            yield name, 0.8
            yield extended(name, None)
        else:
            yield name, None


@pytest.mark.parametrize(("name", "softcap"), list(back_end_cases()))
def test_each_back_end(name, softcap):
    with card(None if name == "cpu" else H100, PACKAGES, any_dtype=True, side=2):
        choice = KernelChoice(name)
        for mask in MASKS:
            check_attention(choice, mask, softcap)


def test_flex_on_blocks_of_several_tiles():
    with card(any_dtype=True):
        choice = KernelChoice("flex")
        for mask in (MaskSpec(), MaskSpec(window=300)):
            check_attention(choice, mask, 0.8, [130, 450])


@pytest.mark.parametrize("softcap", [0.8, extended(None)])
def test_flex_on_torch_s_own_reference(softcap):
    torch.manual_seed(0)
    block = Block(slice(0, 150), slice(0, 150), causal=True, left=40, edges=(0, 7, 150))
    options = block, SoftmaxOptions(0.3, softcap)
    grad, q, k, v = (torch.randn(heads, 150, 4, dtype=torch.float64) for heads in (2, 2, 1, 1))
    kernel = FlexKernel()
    kernel._attend = uncompiled_flex
    out, lse = MathKernel().forward(q, k, v, *options)
    state = grad, q, k, v, out / 2, lse + 1  # Other blocks of keys would have changed these two.
    with mock.patch.object(FlexKernel, "limit", 256):
        results = kernel.forward(q, k, v, *options), kernel.backward(*state, *options)
    torch.testing.assert_close(results, ((out, lse), MathKernel().backward(*state, *options)), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("module", [flash_2, flash_3, older_flash_3, flash_4])
def test_hub_kernels_are_told_by_their_functions(module):
    with card(any_dtype=True, side=2):
        check_attention(KernelChoice("some/kernel", hub={"some/kernel": module()}), MaskSpec(window=11), 0.8)


@pytest.mark.parametrize("name", ["auto", "cudnn"])
def test_bf16_with_cudnn_at_its_real_alignment(name):
    with (
        card() as operators,
        mock.patch.multiple("deepspeed_alst.kernels.table", _SHORTEST_SIDE=128, _ROWS_TO_FILL_A_CARD=0),
    ):
        check_attention(KernelChoice(name), MaskSpec(), lengths=[5, 900, 17], dtype=torch.bfloat16, tolerance=0.02)
    assert set(operators.calls) == ({"cudnn", "torch_flash"} if name == "auto" else {"cudnn"})


def test_cudnn_sees_few_shapes_whatever_the_lengths():
    generator = torch.Generator().manual_seed(0)
    with card(any_dtype=True, side=2) as operators:
        choice = KernelChoice()
        for _ in range(12):
            check_attention(choice, MaskSpec(), lengths=torch.randint(1, 40, (3,), generator=generator).tolist())
    graphs = len(operators.graphs) - 2  # The trial has built two.
    assert 6 <= graphs <= 3 + 3 * 3  # Sides of 2, 4 and 8 give three causal blocks and nine unmasked ones.


@settings(deadline=None, max_examples=80)
@given(st.integers(1, 14), st.integers(0, 9), st.booleans(), st.none() | st.integers(0, 15), st.integers(1, 3))
def test_cpu_backward_in_several_tiles(rows, earlier_keys, causal, left, group):
    columns = rows + earlier_keys
    shapes = (2 * group, rows, 3), (2 * group, rows, 5), (2, columns, 5), (2, columns, 3)
    grad, *qkv = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    out, lse = plain_attention(*qkv, band(rows, columns, causal, -1 if left is None else left), 0.3)
    block = Block(slice(0, rows), slice(0, columns), causal, left)
    with mock.patch.multiple(cpu, _TILE_ROWS=7, _TILE_KEYS=4), torch.no_grad():
        grads = cpu.CpuKernel().backward(grad, *qkv, out, lse, block, SoftmaxOptions(0.3))
    torch.testing.assert_close(grads, torch.autograd.grad(out, qkv, grad))


def test_fused_dropout_is_replayed():
    choice = KernelChoice()

    def attend(q, k, v, dropout=0.4):
        torch.manual_seed(3)
        call = AttentionCall(q, k, v, None, SoftmaxOptions(0.3, dropout=dropout), MaskSpec(window=9))
        return attend_shard(sequence_of([3, 11], choice), call)

    qkv = [torch.randn(heads, 14, 2, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    with card(any_dtype=True, side=2) as operators:
        assert torch.autograd.gradcheck(attend, qkv, fast_mode=True)
        assert set(operators.calls) == {"efficient"}
        assert not torch.allclose(attend(*qkv), attend(*qkv, dropout=0.0), atol=0.1)


def _on_a_card(packages, section, family, expected):
    batches = [batch(1, 37), batch(2, seed=1, documents=[3, 14, 2]), answers_to_one_prompt(17, 3, 2)]
    config = ds_config(2, 3, **section)
    if not section:
        config["sequence_parallel"] = {"size": 2}  # The planner then chooses the tiles.
    with card(H100, packages, any_dtype=True, side=2) as operators:
        matches_oracle(batches, config, tiny(family))
    assert set(operators.calls) == set(expected)


@pytest.mark.parametrize(
    ("packages", "section", "family", "expected"),
    [
        ([], {}, "llama", ["cudnn", "torch_flash"]),
        ([], {"ring_size": 2}, "gpt_oss", ["cudnn", "torch_flash"]),
        (["flash_attention_3"], {}, "gemma2", []),
        extended([], {"attention_backend": "cudnn", "keep_attention_output": False}, "deepseek_v3", ["cudnn"]),
        extended([], {"attention_backend": "efficient", "activation_checkpointing": False}, "mistral", ["efficient"]),
    ],
    ids=str,
)
def test_updates_on_the_cuda_paths(ranks, packages, section, family, expected):
    ranks(2).run(_on_a_card, packages, section, family, expected)
