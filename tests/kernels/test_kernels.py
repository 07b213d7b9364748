"""Each back end against plain attention, and the choice among them. CUDA kernels are stand-ins here."""

import itertools
import logging
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deepspeed_alst import config
from deepspeed_alst.attention.sharded import AttentionCall, MaskSpec, ShardedSequence
from deepspeed_alst.kernels import cpu
from deepspeed_alst.kernels.base import Block, Problem, SoftmaxOptions
from deepspeed_alst.kernels.cudnn import CudnnKernel
from deepspeed_alst.kernels.efficient import EfficientKernel
from deepspeed_alst.kernels.flash_2 import Flash2Kernel
from deepspeed_alst.kernels.table import BACKENDS, KernelChoice
from deepspeed_alst.parallel.groups import Topology
from tests import kernel_stand_ins as stand_ins
from tests.attention.test_attention import plain_attention, visible
from tests.harness import batch, ds_config, fails_everywhere, matches_oracle, pair, tiny
from tests.kernel_stand_ins import A100, B200, H100, band, card

CPU = torch.device("cpu")
LENGTHS = [9, 1, 2, 23, 3]
MASKS = [MaskSpec(), MaskSpec(window=4), MaskSpec(window=11), MaskSpec(chunk=5)]
NAMES = [kind.name for kind in BACKENDS]
WITH_SOFTCAP = [kind.name for kind in BACKENDS if kind.takes_softcap]


def check_attention(choice, mask, softcap=None, lengths=LENGTHS, device="cpu", dtype=torch.float64, tolerance=1e-9):
    torch.manual_seed(0)
    total = sum(lengths)
    shapes = (6, total, 10), (2, total, 10), (2, total, 4), (6,)
    inputs = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    sequence = ShardedSequence(Topology(), [0, *itertools.accumulate(lengths)], choice, 3 if mask.window else 1)
    out = sequence.attend(AttentionCall(*inputs, SoftmaxOptions(0.3, softcap), mask))
    grad = torch.randn_like(out) * torch.tensor([0, 1e-25, 1, 1, 1, 1]).to(out)[:, None, None]
    got = out, *torch.autograd.grad(out, inputs, grad)
    q, k, v, sinks = exact = [part.detach().double().requires_grad_() for part in inputs]
    expected = plain_attention(q, k, v, visible(lengths, mask.window, mask.chunk).to(device), 0.3, softcap, sinks)[0]
    wanted = expected, *torch.autograd.grad(expected, exact, grad.double())
    for mine, theirs in zip((*got, got[1][1].double()), (*wanted, wanted[1][1]), strict=True):
        assert (mine - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize(("name", "softcap"), [*((name, None) for name in NAMES), *((n, 0.8) for n in WITH_SOFTCAP)])
def test_each_back_end(name, softcap):
    with card(None if name == "cpu" else H100, stand_ins.PACKAGES, any_dtype=True, side=2):
        choice = KernelChoice(name)
        for mask in MASKS:
            check_attention(choice, mask, softcap)


@pytest.mark.slow
def test_flex_on_blocks_of_several_tiles():
    with card(any_dtype=True):
        choice = KernelChoice("flex")
        for mask in (MaskSpec(), MaskSpec(window=300)):
            check_attention(choice, mask, 0.8, [130, 70, 600])


@pytest.mark.parametrize("module", [stand_ins.flash_2, stand_ins.flash_3, stand_ins.older_flash_3, stand_ins.flash_4])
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
        for _ in range(25):
            check_attention(choice, MaskSpec(), lengths=torch.randint(1, 40, (3,), generator=generator).tolist())
    assert 6 <= len(operators.graphs) - 2 <= 3 + 3 * 3  # less the trial's: causal and full blocks of sides 2, 4 and 8


@settings(deadline=None, max_examples=200)
@given(st.integers(1, 14), st.integers(0, 9), st.booleans(), st.none() | st.integers(0, 15), st.integers(1, 3))
def test_cpu_backward_in_several_tiles(rows, more, causal, left, group):
    shapes = (2 * group, rows, 3), (2 * group, rows, 5), (2, rows + more, 5), (2, rows + more, 3)
    grad, *qkv = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    out, lse = plain_attention(*qkv, band(rows, rows + more, causal, -1 if left is None else left), 0.3)
    block = Block(slice(0, rows), slice(0, rows + more), causal, left)
    with mock.patch.multiple(cpu, _ROWS=7, _KEYS=4), torch.no_grad():
        got = cpu.CpuKernel().backward(grad, *qkv, out, lse, block, SoftmaxOptions(0.3))
    torch.testing.assert_close(got, torch.autograd.grad(out, qkv, grad))


def test_fused_dropout_is_replayed():
    def attend(*qkv):
        torch.manual_seed(3)
        return ShardedSequence(Topology(), [0, 3, 14], choice).attend(
            AttentionCall(*qkv, None, options, MaskSpec(window=9))
        )

    qkv = [torch.randn(heads, 14, 2, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    with card(any_dtype=True, side=2) as operators:
        choice, options = KernelChoice(), SoftmaxOptions(0.3, dropout=0.4)
        assert torch.autograd.gradcheck(attend, qkv, fast_mode=True)
        dropped, options = attend(*qkv), SoftmaxOptions(0.3)
        assert set(operators.calls) == {"efficient"} and not torch.allclose(dropped, attend(*qkv), atol=0.1)


def chosen(capability=H100, backend="auto", loaded=None, dtype=torch.bfloat16, width=128, **options):
    kernels = KernelChoice(backend, loaded)(Problem(capability, dtype, width, width, **options), 4, CPU)
    return [kernel.name for kernel in (kernels.long, kernels.general) if kernel]


@pytest.mark.parametrize(
    ("capability", "packages", "options", "expected"),
    [
        (H100, [], {}, ["cudnn", "torch_flash"]),
        (B200, [], {}, ["cudnn", "torch_flash"]),
        (A100, [], {}, ["torch_flash"]),
        ((7, 5), [], {"dtype": torch.float16}, ["efficient"]),
        (H100, [2], {"loaded": "flash_attention_2"}, ["cudnn", "flash_attention_2"]),
        (H100, [2, 3, 4], {}, ["flash_attention_3"]),
        (B200, [2, 3, 4], {}, ["flash_attention_4"]),
        (A100, [2, 3, 4], {}, ["flash_attention_2"]),
        (A100, [2, 3], {"loaded": "flash_attention_3"}, ["flash_attention_3"]),
        (H100, [3], {"backend": "torch_flash"}, ["torch_flash"]),
        (H100, [], {"width": 256}, ["cudnn", "torch_flash"]),
        (B200, [4], {"width": 192}, ["torch_flash"]),
        (H100, [], {"width": 512}, ["efficient"]),
        (H100, [], {"dtype": torch.float32}, ["efficient"]),
        (H100, [3], {"dropout": True}, ["efficient"]),
        (H100, [], {"softcap": True}, ["flex"]),
        (H100, [2], {"softcap": True}, ["flash_attention_2"]),
        (None, [], {}, ["cpu"]),
        (None, [], {"softcap": True, "loaded": "flash_attention_2"}, ["math"]),
    ],
    ids=str,
)
def test_choice_by_card(capability, packages, options, expected):
    with card(capability, [f"flash_attention_{number}" for number in packages]), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*attention")
        assert chosen(capability, **options) == expected


def test_long_documents_go_to_cudnn_and_short_ones_share_a_call():
    with card():
        kernels = KernelChoice()(Problem(H100, torch.bfloat16, 128, 128), 4, CPU)
    lengths = [300] * 100 + [150_000, 9000, 7]
    (rows,) = ShardedSequence(Topology(), [0, *itertools.accumulate(lengths)], None).plan(MaskSpec(), kernels)
    calls = [(kernels.for_block(block).name, *block.shape, len(block.edges)) for row in rows for block in row.blocks]
    assert calls == [
        ("torch_flash", 30_000, 30_000, 101),
        ("cudnn", 131072, 131072, 0),
        *(("cudnn", 16384, keys, 0) for keys in (16384, 131072)),
        *(("torch_flash", 2544, keys, 0) for keys in (2544, 131072, 16384)),
        ("torch_flash", 9007, 9007, 3),
    ]


def test_a_call_takes_no_more_documents_than_a_launch_grid_has_rows():
    with card():
        kernels = KernelChoice()(Problem(H100, torch.bfloat16, 128, 128), 4, CPU)
    (rows,) = ShardedSequence(Topology(), list(range(70_001)), None).plan(MaskSpec(), kernels)
    assert [len(block.edges) - 1 for row in rows for block in row.blocks] == [65_535, 4465]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"backend": "cudnn", "dtype": torch.float32}, "takes only bfloat16, float16"),
        ({"backend": "cudnn", "softcap": True}, "no soft cap"),
        ({"backend": "cudnn", "capability": A100, "width": 256}, "at most 128 on this card"),
        ({"backend": "flash_attention_3"}, "cannot be imported"),
        ({"backend": "flash_attention_4", "capability": A100}, "compute capability 8.0"),
        ({"backend": "torch_flash", "dropout": True}, "no dropout"),
        ({"backend": "cpu"}, "only on a CPU"),
    ],
    ids=str,
)
def test_a_named_back_end_serves_or_says_why(options, reason):
    with card(), pytest.raises(ValueError, match=f'attention_backend is "{options["backend"]}".*{reason}.*Use "auto"'):
        chosen(**options)


def _run_with(backend):
    pair(attention_backend=backend)[1](**batch())


def test_a_back_end_that_needs_a_gpu_is_refused_on_every_rank(ranks):
    fails_everywhere(ranks(2), "it needs a CUDA device", _run_with, "cudnn")
    fails_everywhere(ranks(2), "there is no CUDA device", _run_with, "kernels-community/flash-attn3")
    fails_everywhere(ranks(2), "one of flash_attention_3", _run_with, "cuDNN")


def test_config_knows_every_back_end():
    assert list(config._BACKENDS) == NAMES


def test_a_failed_trial_is_never_silent():
    def without_window(self, given, call=Flash2Kernel.call_forward):
        return call(self, {**given, "window_size_left": -1})

    with card(A100, ["flash_attention_2"]), mock.patch.object(Flash2Kernel, "call_forward", without_window):
        with pytest.warns(match="flash_attention_2 does not run.*differs from plain attention.*runs on torch_flash"):
            assert chosen(A100, loaded="flash_attention_2") == ["torch_flash"]
        with pytest.raises(ValueError, match="failed its trial"):
            chosen(A100, "flash_attention_2")
    with card(A100, ["flash_attention_2"]), pytest.warns(match="flash_attention_2 does not run.*takes only bfloat16"):
        assert chosen(A100, loaded="flash_attention_2", dtype=torch.float32) == ["efficient"]
    with card(), pytest.warns(match="No fused attention kernel fits.*efficient: it has no soft cap"):
        assert chosen(softcap=True, dropout=True) == ["math"]


def test_the_trial_catches_a_backward_that_ignores_what_it_is_given():
    def own_state(self, grad, q, k, v, out, lse, block, softmax, backward=CudnnKernel.backward):
        return backward(self, grad, q, k, v, *self.forward(q, k, v, block, softmax), block, softmax)

    with card(), mock.patch.object(CudnnKernel, "backward", own_state), pytest.warns(match="cudnn does not run"):
        assert chosen() == ["torch_flash"]
    with (
        card(),
        mock.patch("deepspeed_alst.kernels.efficient.seeded", lambda *_: torch.no_grad()),
        pytest.raises(ValueError, match="does not replay its dropout"),
    ):
        chosen(backend=EfficientKernel.name, dropout=True)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), RuntimeError("CUDNN_STATUS_ALLOC_FAILED")])
def test_out_of_memory_in_a_trial_is_raised_and_not_remembered(error):
    choice, problem = KernelChoice(), Problem(H100, torch.bfloat16, 128, 128)
    with card():
        with mock.patch.object(CudnnKernel, "forward", side_effect=error), pytest.raises(type(error)):
            choice(problem, 4, CPU)
        assert choice(problem, 4, CPU).long.name == "cudnn"


def test_cudnn_yields_to_torch_s_switches():
    with card(), mock.patch("torch.are_deterministic_algorithms_enabled", lambda: True):
        assert chosen() == ["torch_flash"]
    with card(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        assert chosen() == ["torch_flash"]


def test_the_choice_is_logged_once(caplog):
    choice = KernelChoice()
    with card(), caplog.at_level(logging.INFO, "deepspeed_alst"):
        for heads in (4, 4, 8):
            choice(Problem(H100, torch.bfloat16, 128, 128), heads, CPU)
    assert caplog.messages == [
        "Attention on bfloat16 heads of width 128 runs on cudnn for long documents, and torch_flash for short ones and "
        "windows."
    ]


def _on_a_card(packages, section, family, expected):
    batches = [batch(1, 37), batch(2, seed=1, documents=[3, 14, 2])]
    with card(H100, packages, any_dtype=True, side=2) as operators:
        matches_oracle(batches, ds_config(2, 3, **section), tiny(family))
    assert set(operators.calls) == expected


@pytest.mark.parametrize(
    ("packages", "section", "family", "expected"),
    [
        ([], {}, "llama", {"cudnn", "torch_flash"}),
        ([], {"ring_size": 2}, "gpt_oss", {"cudnn", "torch_flash"}),
        ([], {"attention_backend": "cudnn", "keep_attention_output": False}, "deepseek_v3", {"cudnn"}),
        ([], {"attention_backend": "efficient", "activation_checkpointing": False}, "mistral", {"efficient"}),
        (["flash_attention_3"], {}, "gemma2", set()),
    ],
    ids=str,
)
def test_updates_on_the_cuda_paths(ranks, packages, section, family, expected):
    ranks(2).run(_on_a_card, packages, section, family, expected)
