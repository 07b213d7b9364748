"""A model is measured on a copy with `meta` tensors."""

import pickle
import types
from unittest import mock

import deepspeed
import pytest
import torch
from transformers import AutoConfig

from deepspeed_alst.models.forward.prepared import prepared_of
from deepspeed_alst.models.structure.parts import language_model
from deepspeed_alst.planner.costs.cards import CARDS
from deepspeed_alst.planner.measuring.measure import MeasureError, measure
from deepspeed_alst.planner.measuring.meta_ledger import MetaLedger
from deepspeed_alst.planner.measuring.meta_model import build_on_meta
from deepspeed_alst.planner.measuring.profile import AttentionShape, MixerProfile
from deepspeed_alst.planner.measuring.tile_run import TileRun
from tests.harness import batch, build, ds_config, start_engine, tiny, with_lora

H100 = CARDS["H100"].capability


def measured(model, capability=None, backend="auto", gathers_mixers=False):
    return measure(model, model.forward, capability, backend, gathers_mixers)


def test_the_ledger_counts_by_the_book():
    x = torch.empty(4096, 1024, dtype=torch.bfloat16, device="meta")
    weight = torch.empty_like(x)
    with MetaLedger() as ledger:
        for _ in range(2):  # The second round is answered from the cache.
            (x @ weight.T).float().add_(1)
        kept = x.t().contiguous()
        assert not kept.sum().item() and not x[0].tolist()[0]
    counts = ledger.total()
    assert counts.flops == {"products": 2 * 2 * 4096 * 4096 * 1024}
    assert (counts.launches, counts.host_syncs) == (2 * 3 + 4, 2)
    assert counts.bytes_moved == pytest.approx(2 * 4096 * 4096 * (6 + 8) + 3 * x.nbytes, rel=1e-4)
    assert (ledger.peak, ledger.live) == (4096 * 4096 * 6, kept.nbytes)


def fingerprint(model):
    """Describes every attribute of the model's modules and configs, and what is in their tables and tensors."""

    def describe(value):
        if isinstance(value, torch.Tensor):
            return id(value), value._version, value.shape, value.grad is None, list(value._backward_hooks or ())
        if isinstance(value, dict):
            return id(value), [(key, describe(item)) for key, item in value.items()]
        return id(value)

    configs = [module.config for module in model.modules() if "config" in vars(module)]
    return [(type(owner), describe(vars(owner))) for owner in (*model.modules(), *configs)]


def measured_without_a_touch(model, forward):
    """Returns the profile. The model and DeepSpeed's back end must be unchanged each time a piece of it has run."""
    before, back_end, looks = fingerprint(model), deepspeed.comm.comm.cdb, []
    real_backward = TileRun._backward

    def look(*args):
        looks.append(fingerprint(model) == before and deepspeed.comm.comm.cdb is back_end)
        return real_backward(*args)

    with mock.patch.object(TileRun, "_backward", look):
        profile = measure(model, forward, None, "auto", False)
    assert looks and all(looks) and fingerprint(model) == before
    return profile


@pytest.mark.parametrize("has_run", [False, True], ids=["before its recording hooks", "with them"])
def test_the_live_model_and_the_random_numbers_are_never_touched(has_run):
    model = build(tiny("mixtral", attention_dropout=0.1, output_router_logits=True)).train()
    if has_run:  # transformers installs its hooks on the routers in the first call.
        model(**batch())
    hook_calls = []
    for module in model.modules():
        module.register_forward_pre_hook(lambda *args: hook_calls.append(args))
    random_state = torch.get_rng_state()
    profile = pickle.loads(pickle.dumps(measured_without_a_touch(model, model.forward)))
    assert profile.router_loss(1000) > 0
    assert not hook_calls and torch.equal(torch.get_rng_state(), random_state)


def _measured_under_zero_3():
    """The adapter on the experts changes their class and turns autocast off, in each forward."""
    config = tiny("mixtral", tie_word_embeddings=True)
    adapted = with_lora(build(config), target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    model = language_model(adapted)
    model.get_input_embeddings().requires_grad_()
    expected = measured(model)

    engine = start_engine(adapted, ds_config(stage=3))
    for module in model.modules():  # As in a pass, ZeRO-3 then gathers a weight that is looked up by name.
        module._parameters._in_forward = True
    profile = measured_without_a_touch(model, prepared_of(model)._own_forward)
    assert not any(weight.numel() for weight in model.parameters())
    engine.destroy()
    assert profile.bytes_per_token() == expected.bytes_per_token()
    assert profile.head.tied_weights == config.vocab_size * config.hidden_size


def test_a_prepared_model_with_an_adapter_is_measured_under_zero_3_without_a_gather(ranks):
    ranks(2).run(_measured_under_zero_3)


def test_layers_of_one_kind_are_measured_once():
    kinds = ["sliding_attention", "full_attention"] * 3
    layers = measured(build(tiny("gemma3_text", num_hidden_layers=6, layer_types=kinds))).layers
    assert layers == layers[:2] * 3
    assert layers[0].attention[0].mask.window and not layers[1].attention[0].mask.window


def test_a_fused_forward_that_refuses_meta_tensors_is_measured_by_the_code_that_it_replaces():
    def compiled(self, hidden):
        raise NotImplementedError("no kernel for the Meta back end")

    model = build(tiny())
    expected = measured(model).bytes_per_token()
    for layer in model.model.layers:
        layer.mlp.forward = types.MethodType(compiled, layer.mlp)
    assert measured_without_a_touch(model, model.forward).bytes_per_token() == expected


def test_forwards_that_are_bound_to_the_live_modules_are_measured_on_the_copy():
    def lean(self, hidden):
        return self.down_proj(self.up_proj(hidden))

    model = build(tiny(layers=1))
    plain = measured(model).bytes_per_token()
    mlp = model.model.layers[0].mlp
    mlp.forward = bound = types.MethodType(lean, mlp)
    fused = measured_without_a_touch(model, model.forward).bytes_per_token()
    mlp.forward = lambda hidden: bound(hidden)
    assert measured_without_a_touch(model, model.forward).bytes_per_token() == fused < plain


def test_a_forward_that_reaches_the_live_model_another_way_is_stopped_before_any_hook():
    model, hook_calls = build(tiny(layers=1)), []
    mlp = model.model.layers[0].mlp
    mlp.up_proj.register_forward_pre_hook(lambda *args: hook_calls.append(args))
    holder = types.SimpleNamespace(forward=mlp.forward)
    mlp.forward = lambda hidden: holder.forward(hidden)
    with pytest.raises(MeasureError, match="a replaced forward calls Linear"):
        measured(model)
    assert not hook_calls


def test_code_that_is_tied_to_a_device_is_reported():
    model, scale = build(tiny()), torch.ones(64)
    model.model.layers[0].mlp.forward = lambda hidden: hidden * scale
    with pytest.raises(MeasureError, match="memory cannot be predicted"):
        measured(model)


def with_attention_around_its_mixer(mixer_options=dict):
    """Returns a Falcon-H1 whose layer attends, mixes and attends again."""

    def forward(self, hidden, position_embeddings, **kwargs):
        hidden = hidden + self.self_attn(hidden, position_embeddings, None)[0]
        hidden = hidden + self.mamba(hidden, **mixer_options())
        return (hidden + self.self_attn(hidden, position_embeddings, None)[0],)

    model = build(tiny("falcon_h1", layers=1))
    (layer,) = model.model.layers
    layer.forward = types.MethodType(forward, layer)
    return model


def test_a_layer_runs_in_tiles_unless_a_mixer_is_gathered_or_takes_what_is_not_per_token():
    model = with_attention_around_its_mixer()
    (layer,) = measured(model).layers
    assert [type(point) for point in layer.exchange_points] == [AttentionShape, MixerProfile, AttentionShape]
    assert layer.runs_in_tiles and layer.mixers[0].argument_bytes == layer.hidden_bytes
    assert not measured(model, gathers_mixers=True).layers[0].runs_in_tiles

    (layer,) = measured(with_attention_around_its_mixer(lambda: {"table": torch.ones(3, device="meta")})).layers
    assert len(layer.exchange_points) == 3 and not layer.runs_in_tiles


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2", "gpt2", "llama4_text", "deepseek_v3", "qwen3_next"])
def test_families_at_full_width_take_fused_kernels(family):
    config = AutoConfig.for_model(family, num_hidden_layers=4)  # Four layers have one of each kind.
    model = language_model(build_on_meta(config, torch.bfloat16))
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
