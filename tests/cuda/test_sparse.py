"""Sparse attention's Triton kernels give the right values in the interpreter, and compile and launch at full size."""

import contextlib
from unittest import mock

import pytest
import torch

from benchmarks.real_models import real_config
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.sparse import attention
from deepspeed_alst.sparse.keys import gather_keys
from deepspeed_alst.sparse.torch_kernel import Options
from deepspeed_alst.verifier.ranks import Ranks
from mock_h100.card import card
from mock_h100.triton_tuning import take_first_configs
from tests.cuda.jobs import README_CONFIG, K, assert_predicted, on_card, row, run_as_first_rank, train
from tests.harness import batch, ds_config, matches_oracle
from tests.models.test_sparse import MODELS
from tests.sparse.reference import FORMS, assert_all_close, results

# These are as in `FORMS`.
REAL_FORMS = {
    "Qwen4": (16, 2, 256, 256, 256, 1),
    "DeepSeek V3.2": (128, 1, 576, 0, 512, 1),
    "DeepSeek V4": (64, 1, 512, 0, 512, 1),
    "MiniMax M3": (64, 4, 128, 128, 128, 4),
    "an expanded latent": (128, 128, 192, 192, 128, 1),
}


def _in_interpreter():
    from deepspeed_alst.sparse import triton_kernel

    with mock.patch.object(attention, "kernel_for", return_value=triton_kernel) as chosen:
        for index, form in enumerate(FORMS.values()):
            assert_all_close(*results(form, has_sinks=index % 2, queries=4), tolerance=1e-5)
        assert_all_close(*results(FORMS["latent"], True, queries=4, dtype=torch.float16), tolerance=3e-3)
        matches_oracle([batch(documents=[11, 3])], ds_config(1), MODELS["DeepSeek V4"]())
    return chosen.call_count


def test_values_and_updates_in_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with contextlib.closing(Ranks(1)) as ranks:
        assert ranks.run(_in_interpreter, timeout=300)[0] > 2 * len(FORMS)


def _launches(form, dtype):
    heads, kv_heads, key_dim, value_start, value_dim, pick_heads = form
    on_gpu = {"device": "cuda", "dtype": dtype, "requires_grad": True}
    q = torch.empty(64, heads, key_dim, **on_gpu)
    table = torch.empty(64, kv_heads, max(key_dim, value_start + value_dim), **on_gpu)
    rows = torch.empty(64, pick_heads, 2048, dtype=torch.int32, device="cuda")
    picks, options = attention.Picks([rows], lambda each: each, 2048), Options(0.1, value_start, value_dim)
    out = attention.sparse_attention(q, gather_keys(table, Group()), picks, torch.empty(heads, **on_gpu), options)
    out.backward(out)
    return card().triton_launches, card().refused_launches + card().null_launches


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.bfloat16) for name in REAL_FORMS), ("DeepSeek V3.2", torch.float32)], ids=str
)
def test_the_kernels_compile_and_fit_the_card(name, dtype):
    assert run_as_first_rank(_launches, REAL_FORMS[name], dtype, ranks=1) == (2, 0)


def _step(name, sizes, tokens):
    take_first_configs()
    return train(on_card(real_config(name, **sizes)), README_CONFIG, [row(64), row(tokens)])[-1]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("DeepSeek-V3.2", {"num_hidden_layers": 3}),
        ("DeepSeek-V4", {"num_hidden_layers": 4, "n_routed_experts": 16}),
    ],
    ids=str,
)
def test_a_step_allocates_what_was_predicted(name, sizes):
    assert_predicted(run_as_first_rank(_step, name, sizes, 256 * K))
