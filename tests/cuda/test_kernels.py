"""Our calls pass the checks and the compilers of kernels that are compiled at run time."""

import sys
from unittest import mock

import kernels
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import AutoConfig

from benchmarks.real_models import real_config
from deepspeed_alst.kernels.base import Block, SoftmaxOptions, empty_token_major
from deepspeed_alst.kernels.flash_packages import Flash4Kernel
from deepspeed_alst.kernels.flex import FlexKernel
from mock_h100.card import card
from mock_h100.packages import show_flash_attention_4
from mock_h100.triton_tuning import take_first_configs
from tests.cuda.jobs import (
    K,
    assert_predicted,
    assert_tuned_at_length,
    on_card,
    row,
    run_as_first_rank,
    train,
    with_sections,
)

LONG = Block(slice(0, 512), slice(0, 512), causal=True, left=None)
RAGGED = Block(slice(0, 300), slice(0, 300), causal=True, left=99, edges=(0, 7, 300))


def forward_and_backward(kernel, block, softcap=None):
    like = torch.empty(0, dtype=torch.bfloat16, device="cuda")
    queries, keys = block.shape
    q = empty_token_major(like, 4, queries, 128)
    k = empty_token_major(like, 2, keys, 128)
    v = empty_token_major(like, 2, keys, 128)
    softmax = SoftmaxOptions(0.1, softcap)
    out, lse = kernel.forward(q, k, v, block, softmax)
    grads = kernel.backward(out, q, k, v, out, lse, block, softmax)
    assert [result.shape for result in (out, lse, *grads)] == [q.shape, q.shape[:2], q.shape, k.shape, v.shape]


def _flex():
    kernel = FlexKernel()
    kernel.load()
    for block in (LONG, RAGGED):
        forward_and_backward(kernel, block, softcap=30.0)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"], card().inductor_launches, card().refused_launches


def test_flex_compiles_and_launches():
    graphs, launches, refused = run_as_first_rank(_flex, ranks=1)
    assert 1 <= graphs <= 2
    assert launches > 0 and refused == 0


def _flash_attention_4():
    """The package launches through a CUDA runtime that the mock cannot replace. On fake tensors it only compiles."""
    show_flash_attention_4()
    kernel = Flash4Kernel()
    kernel.load()
    with FakeTensorMode(allow_non_fake_inputs=True):
        forward_and_backward(kernel, LONG)
        forward_and_backward(kernel, RAGGED, softcap=30.0)


def test_the_real_flash_attention_4_takes_our_arguments():
    run_as_first_rank(_flash_attention_4, ranks=1)


class LocalRepository:
    """Stands for a repository of the hub, which cannot be reached from the tests."""

    def __init__(self, forward):
        self._layer = type("Layer", (torch.nn.Module,), {"forward": forward})

    def load(self):
        return self._layer


def _with_hub_kernels():
    """Trains with the default kinds of hub kernel: Triton's for norms and the scan, and a compiled activation."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from liger_kernel.ops import LigerRMSNormFunction

    def norm(self, hidden):
        return LigerRMSNormFunction.apply(hidden, self.weight, self.eps, 1.0, "gemma", False, None)

    def activation(self, input):
        if not input.is_cuda:
            raise NotImplementedError("This kernel has no Meta back end.")
        return torch.nn.functional.silu(input)

    def scan(
        self,
        query,
        key,
        value,
        g,
        beta,
        chunk_size=64,
        initial_state=None,
        output_final_state=False,
        use_qk_l2norm_in_kernel=False,
        **others,
    ):
        states = {"initial_state": initial_state, "output_final_state": output_final_state}
        return chunk_gated_delta_rule(
            query, key, value, g, beta, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, **states
        )

    tuned = take_first_configs()
    # While the model is built, transformers finds no package. So a scan that misses the hub kernel runs reference code.
    package = sys.modules["fla"]
    sys.modules["fla"] = None
    model = on_card(real_config("Qwen3.5-9B", num_hidden_layers=8))
    sys.modules["fla"] = package
    forwards = {"RMSNormZeroCentered": norm, "SiLU": activation, "chunk_gated_delta_rule": scan}
    mapping = {name: {"cuda": LocalRepository(forward)} for name, forward in forwards.items()}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING)
    section = {"activation_memory": "18GB", "activation_offload": {"device": "auto"}}
    with mock.patch("torch.linalg.solve_triangular", side_effect=AssertionError("The reference scan ran.")):
        record = train(model, with_sections(sequence_parallel=section), [row(256 * K)] * 2)[-1]
    return record, tuned


def test_a_model_with_hub_kernels_keeps_its_plan_and_its_offload():
    record, tuned = run_as_first_rank(_with_hub_kernels)
    assert record.predicted.host > 0
    assert_tuned_at_length(tuned)
    assert_predicted(record)


def _mamba_2():
    model = on_card(AutoConfig.for_model("mamba2", num_hidden_layers=2))
    tuned = take_first_configs()
    config = with_sections(sequence_parallel={"activation_checkpointing": True})
    return train(model, config, [row(256 * K, [20, 256 * K - 20])] * 2)[-1], tuned


def test_mamba_2_is_measured_on_its_fused_scan_and_tuned_at_length():
    record, tuned = run_as_first_rank(_mamba_2)
    assert len(tuned) > 5
    assert_tuned_at_length(tuned)
    assert_predicted(record)
