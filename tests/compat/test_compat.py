"""`compat` matches DeepSpeed's module (the peer) where that is right, and the oracle where it is not."""

import contextlib
import inspect
import types
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from deepspeed.runtime.sequence_parallel import ulysses_sp as peer
from transformers import AttentionMaskInterface, AutoModelForCausalLM
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from deepspeed_alst import compat, reduce_loss
from tests.harness import (
    LR,
    assert_close,
    batch,
    build,
    ds_config,
    fails_everywhere,
    gradients,
    oracle,
    since,
    tiny,
    weights,
)
from tests.models.test_batches import no_collectives, padded
from tests.tiling.test_functions import mlp, same


def parameters(function):
    declared = inspect.signature(function).parameters
    return [(name, parameter.default) for name, parameter in declared.items() if name != "ctx"]


def test_signatures_are_deepspeeds():
    for name in ("SequenceTiledCompute", "TiledMLP", "TiledFusedLogitsLoss", "AutogradComputeMLP"):
        assert parameters(getattr(compat, name).apply) == parameters(getattr(peer, name).forward)
    for name in ("sequence_tiled_compute", "UlyssesSPDataLoaderAdapter", "UlyssesSPAttentionHF"):
        assert parameters(getattr(compat, name)) == parameters(getattr(peer, name))
    ours, theirs = (module.UlyssesSPAttentionHF.register_with_transformers for module in (compat, peer))
    assert parameters(ours) == parameters(theirs)


def scored(self, x, y):
    return F.cross_entropy(self(x).flatten(0, -2), y.flatten())


# Each entry calls a tiled function of `api`, which is `compat` or the peer.
CALLS = {
    "TiledMLP": lambda api, net, x, y: api.TiledMLP.apply(type(net).forward, net, x, 4, list(net.parameters())),
    "AutogradComputeMLP": lambda api, net, x, y: api.AutogradComputeMLP.apply(type(net).forward, net, x),
    "joined": lambda api, net, x, y: api.sequence_tiled_compute(net, 8, 4, {"input": x}, {}, "input", [], 1, None),
    "scalar": lambda api, net, x, y: api.sequence_tiled_compute(
        scored, 8, 4, {"y": y, "x": x}, {"self": net}, "x", [], 0, "mean"
    ),
    "SequenceTiledCompute": lambda api, net, x, y: api.SequenceTiledCompute.apply(
        scored, 8, 2, ["x", "y"], ["self"], "x", [], 0, "sum", x, y, net
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_tiled_functions_equal_deepspeeds(name):
    net = mlp()
    x = torch.randn(2, 8, 6, requires_grad=True)
    y = torch.randint(6, (2, 8))
    same(lambda: CALLS[name](compat, net, x, y), lambda: CALLS[name](peer, net, x, y), [x, *net.parameters()])


def test_unreduced_scalars_are_those_of_each_tile():
    """The peer's backward fails on this call."""
    net = mlp()
    x = torch.randn(2, 8, 6, requires_grad=True)
    y = torch.randint(6, (2, 8))
    same(
        lambda: compat.sequence_tiled_compute(scored, 8, 4, {"y": y, "x": x}, {"self": net}, "x", [], 0, None),
        lambda: torch.stack([scored(net, *tile) for tile in zip(x.chunk(4, 1), y.chunk(4, 1), strict=True)]),
        [x, *net.parameters()],
    )


@pytest.mark.parametrize("shards", [1, 4, 99])
def test_tiled_losses_equal_the_plain_loss(shards):
    net = mlp()
    x = torch.randn(1, 16, 6, requires_grad=True)
    y = torch.randint(6, (1, 16))
    y[0, [0, 1, 2, 3, 4, 5, 7, 12]] = -100
    leaves = [x, *net.parameters()]
    same(
        lambda: compat.TiledFusedLogitsLoss.apply(scored, net, x, y, None, shards, leaves[1:2], "mean"),
        lambda: scored(net, x, y),
        leaves,
    )
    same(lambda: compat.TiledLoss.apply(ForCausalLMLoss, net(x), 6, y, shards), lambda: scored(net, x, y), leaves)


@contextlib.contextmanager
def registered(module, model, name="sdpa", **options):
    """Registers the sharded attention of `module` on two ranks for the block, and yields the mpu."""
    with (
        mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping),
        mock.patch.dict(AttentionMaskInterface._global_mapping),
    ):
        yield module.UlyssesSPAttentionHF.register_with_transformers(model, name, 2, 1, **options)
    parallel_state_sp._release_sequence_parallel_groups()


def adapter(module, batches, mpu):
    return module.UlyssesSPDataLoaderAdapter(
        batches, mpu.get_sequence_parallel_rank(), mpu.get_sequence_parallel_group(), 2, "cpu"
    )


def with_sdpa(config):
    model = build(config)
    model.config._attn_implementation = "sdpa"
    return model


def sgd_engine(model, stage, mpu):
    optimizer = torch.optim.SGD(model.parameters(), LR)
    return deepspeed.initialize(model=model, config=ds_config(2, stage), mpu=mpu, optimizer=optimizer)[0]


def _same_as_deepspeed():
    results = []
    for module in (compat, peer):
        model = with_sdpa(tiny())
        with registered(module, model) as mpu:
            shards = list(adapter(module, [batch(seed=dist.get_rank(), documents=[16])], mpu))
            shard = shards[1]
            logits = model(input_ids=shard["input_ids"], position_ids=shard["position_ids"], use_cache=False).logits
            results.append((shards, logits, gradients(model, logits.sin().sum())))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


def test_attention_and_loader_equal_deepspeeds(ranks):
    ranks(2).run(_same_as_deepspeed)


def tiled_mlp_forward(self, x):
    return compat.TiledMLP.apply(type(self).forward, self, x, 3, [])


def _existing_loop(config, batches, stage):
    """Each rank draws one of `batches`, with DeepSpeed's tiled MLP recipe and checkpointing."""
    plain = build(config)
    model = with_sdpa(config)
    start = weights(plain)
    model.gradient_checkpointing_enable()
    for name, module in model.named_modules():
        if name.endswith(".mlp"):
            module.forward = types.MethodType(tiled_mlp_forward, module)
    with registered(compat, model) as mpu:
        engine = sgd_engine(model, stage, mpu)
        for shard in adapter(compat, [batches[dist.get_rank()]], mpu):
            labels = shard.pop("shift_labels")
            loss = F.cross_entropy(engine(**shard).logits.flatten(0, 1), labels.flatten())
            engine.backward(reduce_loss(loss, (labels != -100).sum(), mpu))
            engine.step()
        with no_collectives():
            plain.config._attn_implementation = "sdpa"
            update = oracle(plain, [[rows] for rows in batches])[0]
    assert_close(since(start, model), update)


@pytest.mark.parametrize(
    ("config", "stage"),
    [
        (tiny(num_attention_heads=9, num_key_value_heads=3, hidden_size=54), 3),
        (tiny("mistral", sliding_window=4), 2),
        (tiny("gpt2"), 2),
        (tiny("deepseek_v3"), 0),
    ],
    ids=lambda value: getattr(value, "model_type", value),
)
def test_existing_loop_equals_the_oracle(ranks, config, stage):
    left = padded("left")
    left["position_ids"] = (left["attention_mask"].cumsum(1) - 1).clamp(min=0)
    ranks(2).run(_existing_loop, config, [batch(2, documents=[5, 7, 5]), left], stage)


def _fwd_loss_bwd(folder, stage):
    plain = build(tiny())
    batches = [batch(1, 15, seed=0, labelled=[12, 13]), batch(2, 10, seed=1)]
    start = weights(plain)
    with registered(compat, folder, disable_in_eval=True) as mpu:
        model = AutoModelForCausalLM.from_pretrained(folder).train()
        engine = sgd_engine(model, stage, mpu)
        loss = compat.UlyssesSPFwdLossBwdWithLogits(engine, model, "cpu").sp_fwd_loss_bwd(batches[dist.get_rank()])
        engine.step()
        generated = model.eval().generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3, do_sample=False)
    update, (expected,), _ = oracle(plain, [batches])
    assert_close(since(start, model), update)
    assert loss == pytest.approx(expected, rel=1e-5)
    assert torch.equal(generated, plain.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3, do_sample=False))


@pytest.mark.parametrize("stage", [pytest.param(1, marks=pytest.mark.extended), 2, 3])
def test_forward_loss_backward_by_model_name(ranks, tmp_path, stage):
    build(tiny()).save_pretrained(tmp_path)
    ranks(2).run(_fwd_loss_bwd, str(tmp_path), stage)


def _register(config):
    with registered(compat, with_sdpa(config)):
        pass


def test_hybrids_are_refused(ranks):
    fails_everywhere(ranks(2), "recurrent or convolution layers", _register, tiny("qwen3_next", 4))
