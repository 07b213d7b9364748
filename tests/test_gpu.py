"""The CUDA paths match the oracle in bf16. Two ranks share one card over gloo.

On the mock, torch's host code runs and the CPU computes the values. Kernels that are compiled at run time get none.
"""

import contextlib
import copy
from unittest import mock

import pytest
import torch

import deepspeed_alst
from deepspeed_alst.attention.call import MaskSpec
from deepspeed_alst.attention.ring import Ring
from deepspeed_alst.kernels.base import Problem
from deepspeed_alst.kernels.table import KernelChoice
from deepspeed_alst.tiling.functions import tiled_compute
from deepspeed_alst.verifier.ranks import Ranks
from mock_h100.card import is_mock
from mock_h100.packages import hide
from mock_h100.values import Values
from tests.decoding.generation import SAMPLING, WITH_LOGITS, prompts
from tests.harness import (
    assert_close,
    batch,
    build,
    ds_config,
    fails_everywhere,
    oracle,
    since,
    start_engine,
    tiny,
    train,
    weights,
)
from tests.kernels.test_kernels import MASKS, NAMES, WITH_SOFTCAP, check_attention
from tests.models.test_hybrids import MODELS
from tests.sparse.reference import FORMS, assert_all_close, results
from tests.trees import answers_to_one_prompt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device")
CUDA = torch.device("cuda")
BF16 = {"device": "cuda", "dtype": torch.bfloat16, "tolerance": 0.03}


needs_kernels = pytest.mark.skipif(is_mock(), reason="The mock computes no values for this kernel.")


def with_values(function, *args):
    """Calls the function on a rank. On the mock, the CPU computes the values and the scans run reference code."""
    if not is_mock():
        return function(*args)
    hide("fla", "mamba_ssm")
    with Values():
        return function(*args)


@pytest.fixture(autouse=True)
def values():
    with Values() if is_mock() else contextlib.nullcontext():
        yield


@pytest.fixture(scope="module")
def card():
    with contextlib.closing(Ranks(2, cuda=True)) as pool:
        yield pool


@pytest.mark.parametrize("name", [name for name in NAMES if name != "cpu"])
def test_each_back_end(name):
    if is_mock() and name == "flex":
        pytest.skip("The mock computes no values for this kernel.")
    choice = KernelChoice(name)
    try:
        choice.check_named(CUDA)
    except ValueError as error:
        pytest.skip(str(error))
    masks = MASKS[:1] if name == "flex" else MASKS  # Flex compiles for each group of heads.
    for mask in masks:
        check_attention(choice, mask, 0.8 if name in WITH_SOFTCAP else None, **BF16)


def test_blocks_of_several_kernels_merge():
    with mock.patch.multiple("deepspeed_alst.kernels.table", _SHORTEST_SIDE=512, _ROWS_TO_FILL_A_CARD=0):
        check_attention(KernelChoice(), MaskSpec(), lengths=[300, 5, 3700, 60], **BF16)


@pytest.mark.filterwarnings("error:.*attention")
@pytest.mark.parametrize(
    ("dtype", "widths", "options"),
    [
        *((torch.bfloat16, widths, {}) for widths in ((64, 64), (128, 128), (192, 128), (256, 256), (512, 512))),
        (torch.float32, (128, 128), {}),
        pytest.param(torch.bfloat16, (64, 64), {"dropout": True}, marks=needs_kernels),
    ],
    ids=str,
)
def test_no_trial_fails(dtype, widths, options):
    kernels = KernelChoice()(Problem(torch.cuda.get_device_capability(), dtype, *widths, **options), 4, CUDA)
    assert kernels.general.name != "math"


@needs_kernels
@pytest.mark.parametrize("form", [*FORMS.values(), (16, 2, 256, 256, 256, 1), (128, 1, 576, 0, 512, 1)], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.02), (torch.float32, 1e-4)], ids=str)
def test_sparse_attention(form, dtype, tolerance):
    assert_all_close(*results(form, has_sinks=True, dtype=dtype, device="cuda"), tolerance)


def test_dropout_is_replayed():
    x = torch.ones(1, 64, 6, device="cuda", requires_grad=True)
    out = tiled_compute(torch.nn.Dropout(0.5), x, tile_size=16)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)


def _update(family, stage, section):
    def through_host(self, parts, tag, pass_on=Ring._pass_on):  # gloo sends only CPU tensors point to point.
        arrive = pass_on(self, [part.cpu() for part in parts], tag)
        return lambda: [part.cuda() for part in arrive()]

    config = MODELS[family]() if family in MODELS else tiny(family)
    if hasattr(config, "num_experts_per_tok"):  # Rounding would tip a router's choice, in plain bf16 too.
        config.num_experts_per_tok = getattr(config, "num_local_experts", None) or config.num_experts
    plain = build(config).bfloat16().float()
    model = copy.deepcopy(plain)
    start = weights(plain)
    batches = [batch(2, documents=[9, 30, 4]), answers_to_one_prompt(20, 3, 7)]
    with mock.patch.object(Ring, "_pass_on", through_host):
        zero = {"reduce_scatter": stage < 3}
        config = ds_config(2, stage, accumulate=2, zero=zero, top={"bf16": {"enabled": True}}, **section)
        train(start_engine(model, config), batches)
    assert_close(since(start, model), oracle(plain, [batches])[0], 0.08)


@pytest.mark.parametrize(
    ("family", "stage", "section"),
    [
        ("llama", 2, {}),
        ("llama", 3, {"keep_attention_output": False}),
        ("llama", 2, {"activation_checkpointing": False}),
        ("llama", 3, {"activation_offload": {"device": "cpu"}}),
        ("llama", 2, {"activation_offload": {"device": "nvme"}}),
        ("mistral", 2, {"ring_size": 2}),
        ("gpt_oss", 2, {}),
        *((mixer, 2, {}) for mixer in MODELS),
    ],
    ids=str,
)
def test_updates(card, tmp_path, family, stage, section):
    if section.get("activation_offload") == {"device": "nvme"}:
        section = {"activation_offload": {"device": "nvme", "nvme_path": str(tmp_path)}}
    card.run(with_values, _update, family, stage, section)


def _with_reduce_scatter():
    start_engine(build(tiny()), ds_config(2, 3))


def test_zero_3_s_reduce_scatter_is_refused_over_gloo(card):
    fails_everywhere(card, "reduce_scatter to false", with_values, _with_reduce_scatter)


def _with_liger():
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    plain = build(tiny())
    model = build(tiny()).cuda()
    start = weights(plain)
    expected = oracle(plain, [[batch(2, 37)]])[0]
    apply_liger_kernel_to_llama(model=model)
    train(start_engine(model, ds_config(2, 2)), [batch(2, 37)])
    assert_close(since(start, model), expected, 1e-3)


@needs_kernels
def test_liger_kernel(card):
    """This test comes last, because Liger patches transformers for the whole process."""
    pytest.importorskip("liger_kernel")
    card.run(_with_liger)


def _generation_matches(config):
    plain = build(config).eval()
    model = copy.deepcopy(plain).to(CUDA, torch.bfloat16)
    deepspeed_alst.prepare(model, ds_config(tiled_mlp=True))
    batch = {name: value.cuda() for name, value in prompts(count=2).items()}
    options = SAMPLING | WITH_LOGITS | {"max_new_tokens": 4, "num_return_sequences": 2}
    got = deepspeed_alst.generate(model, **batch, **options)
    sequences, logits = got.sequences.cpu(), torch.stack(got.logits, 1).cpu()
    for row, mask in enumerate(batch["attention_mask"].cpu().repeat_interleave(2, 0)):
        expected = plain(input_ids=sequences[row, len(mask) - mask.sum() : -1][None]).logits[0, -4:]
        assert (logits[row] - expected).norm() <= 0.1 * expected.norm()


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_generation(card, family):
    card.run(with_values, _generation_matches, tiny(family, sliding_window=7))
