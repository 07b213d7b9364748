"""The choice among back ends follows the card, the packages and the trials. CUDA kernels are stand-ins here."""

import logging
import warnings
from unittest import mock

import pytest
import torch

from deepspeed_alst import config
from deepspeed_alst.attention.call import MaskSpec
from deepspeed_alst.kernels.base import Problem
from deepspeed_alst.kernels.cudnn import CudnnKernel
from deepspeed_alst.kernels.efficient import EfficientKernel
from deepspeed_alst.kernels.expected import ExpectedKernels
from deepspeed_alst.kernels.flash_packages import Flash2Kernel
from deepspeed_alst.kernels.table import KernelChoice
from tests.harness import batch, fails_everywhere, pair
from tests.kernel_stand_ins import A100, B200, H100, card
from tests.kernels.test_kernels import NAMES, sequence_of

CPU = torch.device("cpu")
LLAMA_ON_H100 = Problem(H100, torch.bfloat16, 128, 128)


def chosen(capability=H100, backend="auto", loaded=None, dtype=torch.bfloat16, width=128, **options):
    """Returns the names of the kernel for long documents, if there is one, and of the general kernel."""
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


@pytest.mark.parametrize(
    ("hub_kernel", "expected"),
    [("a/flash-attn", "flash_attention_2"), ("a/flash-attn3@v4", "flash_attention_3"), ("a/fa4", "flash_attention_4")],
)
def test_a_hub_kernel_is_planned_as_the_generation_in_its_name(hub_kernel, expected):
    assert ExpectedKernels(hub_kernel, H100)(LLAMA_ON_H100, 4, CPU).general.name == expected


def planned_on_an_h100(lengths):
    """Returns the kernels for four heads of Llama-8B, and the blocks of documents with these lengths."""
    with card():
        kernels = KernelChoice()(LLAMA_ON_H100, 4, CPU)
    (rows,) = sequence_of(lengths, None).plan(MaskSpec(), kernels)
    return kernels, [block for row in rows for block in row.blocks]


def test_long_documents_go_to_cudnn_and_short_ones_share_a_call():
    kernels, blocks = planned_on_an_h100([300] * 100 + [150_000, 9000, 7])
    calls = [(kernels.for_block(block).name, *block.shape, len(block.edges)) for block in blocks]
    assert calls == [
        ("torch_flash", 30_000, 30_000, 101),
        ("cudnn", 131072, 131072, 0),
        ("cudnn", 16384, 16384, 0),
        ("cudnn", 16384, 131072, 0),
        ("torch_flash", 2544, 2544, 0),
        ("torch_flash", 2544, 131072, 0),
        ("torch_flash", 2544, 16384, 0),
        ("torch_flash", 9007, 9007, 3),
    ]


def test_a_call_takes_no_more_documents_than_a_launch_grid_has_rows():
    _, blocks = planned_on_an_h100([1] * 70_000)
    assert [len(block.edges) - 1 for block in blocks] == [65_535, 4465]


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
    def without_window(self, arguments, call=Flash2Kernel.call_forward):
        return call(self, {**arguments, "window_size_left": -1})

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


def test_the_trial_catches_dropout_that_backward_does_not_replay():
    with (
        card(),
        mock.patch("deepspeed_alst.kernels.efficient.seeded", lambda *_: torch.no_grad()),
        pytest.raises(ValueError, match="does not replay its dropout"),
    ):
        chosen(backend=EfficientKernel.name, dropout=True)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), RuntimeError("CUDNN_STATUS_ALLOC_FAILED")])
def test_out_of_memory_in_a_trial_is_raised_and_not_remembered(error):
    choice = KernelChoice()
    with card():
        with mock.patch.object(CudnnKernel, "forward", side_effect=error), pytest.raises(type(error)):
            choice(LLAMA_ON_H100, 4, CPU)
        assert choice(LLAMA_ON_H100, 4, CPU).long.name == "cudnn"


def test_cudnn_yields_to_torch_s_switches():
    with card(), mock.patch("torch.are_deterministic_algorithms_enabled", lambda: True):
        assert chosen() == ["torch_flash"]
    with card(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        assert chosen() == ["torch_flash"]


def test_the_choice_is_logged_once(caplog):
    choice = KernelChoice()
    with card(), caplog.at_level(logging.INFO, "deepspeed_alst"):
        for heads in (4, 4, 8):
            choice(LLAMA_ON_H100, heads, CPU)
    assert caplog.messages == [
        "Attention on bfloat16 heads of width 128 runs on cudnn for long documents, and torch_flash for short ones and "
        "windows."
    ]
