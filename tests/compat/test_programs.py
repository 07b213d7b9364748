"""Programs that were written for DeepSpeed's module rely on its attributes, messages and dtypes too."""

import copy
import types
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.runtime.sequence_parallel import ulysses_sp as peer
from deepspeed.utils import groups, safe_get_full_grad
from torch import nn
from transformers import AutoModelForCausalLM, modeling_flash_attention_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from deepspeed_alst import compat
from tests.compat.test_compat import adapter, registered, with_sdpa
from tests.harness import assert_close, batch, build, ds_config, fails_everywhere, tiny

BF16 = {"bf16": {"enabled": True}, "optimizer": {"type": "AdamW", "params": {"torch_adam": True}}}


def engine_of(model, stage, mpu=None):
    config = {key: value for key, value in ds_config(2, stage, top=BF16).items() if key != "sequence_parallel"}
    return deepspeed.initialize(model=model, config=config, model_parameters=model.parameters(), mpu=mpu)[0]


def assert_near(got, expected):
    """Allows four roundings of bf16, which keeps eight bits."""
    assert_close({"value": got.detach().float()}, {"value": expected.detach().float()}, 4 * 2**-8)


def _public_attributes():
    seen = []
    for module in (compat, peer):
        with registered(module, with_sdpa(tiny())) as mpu:
            attention = module.UlyssesSPAttentionHF(
                len, 3, 8, 16, 2, 5, mpu.get_sequence_parallel_group(), False, 7, 14
            )
            loader = adapter(module, [], mpu)
            seen.append([attention, loader])
    for ours, theirs in zip(*seen, strict=True):
        public_names = [name for name in {*vars(theirs), *vars(type(theirs))} if not name.startswith("_")]
        for name in public_names:
            assert hasattr(ours, name), name
            if isinstance(getattr(theirs, name), int | torch.Size):
                assert getattr(ours, name) == getattr(theirs, name), name


def _registered_by_a_config_alone():
    config = tiny()
    rows = batch(documents=[16])
    expected = with_sdpa(config)(**rows).logits
    with registered(compat, types.SimpleNamespace(config=copy.deepcopy(config))) as mpu:
        shard = next(adapter(compat, [rows], mpu))
        torch.testing.assert_close(with_sdpa(config)(**shard).logits, expected.chunk(2, 1)[dist.get_rank()])


def _a_kernel_from_the_hub():
    name = "owner/kernel"
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
    load = mock.Mock(side_effect=lambda name: ALL_ATTENTION_FUNCTIONS.__setitem__(name, sdpa))
    with (
        mock.patch.object(modeling_flash_attention_utils, "lazy_import_flash_attention", load),
        registered(compat, types.SimpleNamespace(config=tiny()), name),
    ):
        assert ALL_ATTENTION_FUNCTIONS[name] is not sdpa
        assert ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa
    load.assert_called_once_with(name)


def _a_second_model_of_one_config(name="flex_attention"):
    config = tiny()
    rows = batch(documents=[16])
    first, second = (AutoModelForCausalLM.from_config(config, attn_implementation=name) for _ in range(2))
    plain = with_sdpa(tiny())
    plain.load_state_dict(second.state_dict())
    with registered(compat, first, name) as mpu:
        shard = next(adapter(compat, [rows], mpu))
        torch.testing.assert_close(second(**shard).logits, plain(**rows).logits.chunk(2, 1)[dist.get_rank()])


@pytest.mark.parametrize(
    "check", [_public_attributes, _registered_by_a_config_alone, _a_kernel_from_the_hub, _a_second_model_of_one_config]
)
def test_registering(ranks, check):
    ranks(2).run(check)


def _register(name):
    model = types.SimpleNamespace(config=tiny()) if name == "eager" else with_sdpa(tiny())
    with registered(compat, model, name):
        pass


def test_errors_have_deepspeeds_words(ranks):
    fails_everywhere(ranks(2), "does not match model config attn_implementation", _register, "flash_attention_2")
    fails_everywhere(ranks(2), "eager attn_implementation isn't currently supported", _register, "eager")


def _tutorial_in_bf16(folder, stage):
    rows = batch(documents=[6])
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    expected = plain(**rows).loss
    expected.backward()
    with registered(compat, folder, max_length=64) as mpu:
        engine = engine_of(AutoModelForCausalLM.from_pretrained(folder), stage, mpu)
        shard = next(adapter(compat, [rows], mpu))
        logits = engine(**shard).logits
        labels = shard["shift_labels"]
        mean = engine.module.loss_function(logits=logits, labels=None, shift_labels=labels, vocab_size=131)
        group = groups._get_sequence_parallel_group()
        means = torch.stack(dist.nn.all_gather(mean, group))
        counts = torch.stack(dist.nn.all_gather((labels != -100).sum(), group))
        loss = (means * counts).sum() / counts.sum()
        engine.backward(loss)
    assert_near(loss, expected)
    got = torch.cat([safe_get_full_grad(param).flatten() for param in engine.module.parameters()])
    engine.destroy()
    # The backward of `all_gather` sums over the group.
    assert_near(got / 2, torch.cat([param.grad.flatten() for param in plain.parameters()]))


class Scorer(nn.Module):
    """A `Scorer` is an MLP with a head. It runs on the tiled functions of the module `tiles`, unless that is None."""

    def __init__(self, tiles):
        super().__init__()
        torch.manual_seed(0)
        self.tiles = tiles
        self.head = nn.Linear(64, 100, bias=False)
        self.mlp = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))

    def score(self, x, y):
        return F.cross_entropy(self.head(x).view(-1, 100), y.view(-1))

    def forward(self, x, y):
        if self.tiles is None:
            return self.score(self.mlp(x), y)
        x = self.tiles.TiledMLP.apply(nn.Sequential.forward, self.mlp, x, 4, list(self.mlp.parameters()))
        return self.tiles.TiledFusedLogitsLoss.apply(Scorer.score, self, x, y, None, 2, [self.head.weight], "mean")


def _tiles_in_bf16(stage):
    results = []
    for module in (compat, None):
        engine = engine_of(Scorer(module), stage)
        x = torch.rand(2, 425, 64).bfloat16().requires_grad_()
        y = torch.randint(100, (2, 425))
        loss = engine(x, y)
        engine.backward(loss)
        results.append([loss, x.grad, *(safe_get_full_grad(param).clone() for param in engine.module.parameters())])
        engine.destroy()
    torch.testing.assert_close(results[0][:2], results[1][:2])
    for got, expected in zip(*results, strict=True):
        assert_near(got, expected)


@pytest.mark.parametrize("stage", [2, 3])
def test_engines_in_bf16(ranks, tmp_path, stage):
    build(tiny()).save_pretrained(tmp_path)
    ranks(2).run(_tiles_in_bf16, stage)
    ranks(2).run(_tutorial_in_bf16, str(tmp_path), stage)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("labels", [[1, 2, 3, -100, -100, -100], [-100] * 6])
def test_a_fused_loss_has_the_dtype_of_its_function(dtype, labels):
    logits = torch.randn(1, 6, 7, dtype=dtype, requires_grad=True)
    labels = torch.tensor([labels])
    loss = compat.TiledFusedLogitsLoss.apply(
        lambda _, x, y: F.cross_entropy(x, y), None, logits, labels, None, 3, [], "mean"
    )
    precise = {"rtol": 1e-12, "atol": 0} if dtype == torch.float64 else {}
    torch.testing.assert_close(loss, F.cross_entropy(logits[0], labels[0]).nan_to_num(), **precise)
