"""Measuring a model on `meta` tensors."""

import copy
import pickle
import types

import pytest
import torch
from transformers import AutoConfig

from deepspeed_alst.models.structure.parts import language_model
from deepspeed_alst.planner.cards import CARDS
from deepspeed_alst.planner.measure import MeasureError, measure
from deepspeed_alst.planner.meta import MetaLedger
from deepspeed_alst.planner.meta_model import build_on_meta
from tests.harness import batch, build, tiny

H100 = CARDS["H100"].capability


def measured(model, capability=None, backend="auto"):
    return measure(model, model.forward, capability, backend, False)


def test_the_ledger_counts_by_the_book():
    x, weight = (torch.empty(4096, 1024, dtype=torch.bfloat16, device="meta") for _ in range(2))
    with MetaLedger() as ledger:
        for _ in range(2):  # The second round is answered from memory.
            (x @ weight.T).float().add_(1)
        kept = x.t().contiguous()
        assert not kept.sum().item() and not x[0].tolist()[0]
    counts = ledger.total()
    assert counts.flops == {"products": 2 * 2 * 4096 * 4096 * 1024}
    assert (counts.launches, counts.host_syncs) == (2 * 3 + 4, 2)
    assert counts.bytes_moved == pytest.approx(2 * 4096 * 4096 * (6 + 8) + 3 * x.nbytes, rel=1e-4)
    assert (ledger.peak, ledger.live) == (4096 * 4096 * 6, kept.nbytes)


def test_measuring_leaves_the_model_and_the_random_numbers_as_they_were():
    model = build(tiny("mixtral", attention_dropout=0.1, output_router_logits=True)).train()
    model(**batch())  # transformers now has its recording hooks on the routers.
    twin, state = copy.deepcopy(model), torch.get_rng_state()
    profile = pickle.loads(pickle.dumps(measured(model)))
    assert profile.router_loss(1000) > 0 and torch.equal(torch.get_rng_state(), state)
    losses = [(torch.manual_seed(0), each(**batch()).loss)[1] for each in (model, twin)]
    assert torch.equal(*losses)


def test_layers_of_one_kind_are_measured_once():
    kinds = ["sliding_attention", "full_attention"] * 3
    layers = measured(build(tiny("gemma3_text", num_hidden_layers=6, layer_types=kinds))).layers
    assert layers[:2] * 3 == layers and [bool(each.attention[0].mask.window) for each in layers[:2]] == [True, False]


def test_a_fused_forward_that_refuses_meta_tensors_is_measured_by_the_code_that_it_replaces():
    def compiled(self, hidden):
        raise NotImplementedError("no kernel for the Meta back end")

    model = build(tiny())
    expected = measured(model).bytes_per_token()
    for layer in model.model.layers:
        layer.mlp.forward = types.MethodType(compiled, layer.mlp)
    assert measured(model).bytes_per_token() == expected and model.model.layers[0].mlp.forward.__func__ is compiled


def test_code_that_is_tied_to_a_device_is_reported():
    model, scale = build(tiny()), torch.ones(64)
    model.model.layers[0].mlp.forward = lambda hidden: hidden * scale
    with pytest.raises(MeasureError, match="memory cannot be predicted"):
        measured(model)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2", "gpt2", "llama4_text", "deepseek_v3", "qwen3_next"])
def test_families_at_full_size_take_fused_kernels(family):
    model = language_model(build_on_meta(AutoConfig.for_model(family), torch.bfloat16))
    kernels = {call.general_kernel for layer in measured(model, H100).layers for call in layer.attention}
    assert kernels and "math" not in kernels


@pytest.mark.parametrize(
    ("backend", "card", "expected"),
    [
        ("auto", "A100", ("torch_flash", None)),
        ("auto", "H200", ("torch_flash", "cudnn")),
        ("flash_attention_3", "H100", ("flash_attention_3", None)),
        ("kernels-community/flash-attn4", "B200", ("flash_attention_4", None)),
    ],
)
def test_kernels_are_those_of_the_card(backend, card, expected):
    (call,) = measured(build(tiny()).bfloat16(), CARDS[card].capability, backend).layers[0].attention
    assert (call.general_kernel, call.long_kernel) == expected
