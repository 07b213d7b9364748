"""Models whose layers pass a state along the sequence: exact, and with their work and memory shared."""

import functools
import itertools
import random
import warnings
from unittest import mock

import pytest
import torch

import deepspeed_alst
from deepspeed_alst.activations.plan import NOT_STORED, LayerPlan, Plan, Tiling
from deepspeed_alst.planner.job import budget
from deepspeed_alst.planner.measuring.ledger import Ledger
from tests.cases import cases
from tests.harness import (
    assert_close,
    batch,
    build,
    ds_config,
    gradients,
    hybrid,
    matches_oracle,
    pair,
    same_gradients,
    tiny,
    with_lora,
)
from tests.models.test_batches import padded
from tests.planner.test_budget import random_plan, unpinned
from tests.runtime.test_post_training import plain_logprobs

MODELS = {
    "delta": hybrid,
    "mamba2": lambda: tiny("mamba2", n_groups=2),
    "mamba1": lambda: tiny("jamba", state_size=4, mamba_d_state=4, expert_layer_period=9),
    "convolution": lambda: tiny("lfm2", layer_types=["conv", "full_attention"]),
    "beside attention": lambda: tiny("falcon_h1"),
}
# Documents that span all ranks, start on an edge or just before one, and shards shorter than a convolution.
BATCHES = [batch(1, 31), batch(seed=1, documents=[7, 1, 8, 13, 3]), batch(1, 7, 2), padded("left")]


def _sharded(*args, **kwargs):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cannot be sharded")
        matches_oracle(*args, **kwargs)


SETTINGS = {
    "plain": (2, 0, {}),
    "four ranks": (4, 3, {}),
    "lean ring": (4, 2, {"ring_size": 2, "keep_attention_output": False}),
    "ring": (2, 1, {"ring_size": 2}),
    "no checkpointing": (2, 3, {"activation_checkpointing": False}),
    "no tiles": (2, 2, {"activation_checkpointing": False, "tiled_mlp": False}),
}


@pytest.mark.parametrize(
    ("model", "setting"),
    cases(
        usual=[
            ("delta", "plain"),
            ("delta", "no checkpointing"),
            ("mamba2", "four ranks"),
            ("mamba1", "no tiles"),
            ("convolution", "lean ring"),
            ("beside attention", "ring"),
        ],
        among=list(itertools.product(MODELS, SETTINGS)),
    ),
)
def test_updates(ranks, model, setting):
    size, stage, section = SETTINGS[setting]
    ranks(size).run(_sharded, BATCHES, ds_config(size, stage, accumulate=2, **section), MODELS[model]())


@pytest.mark.parametrize(("model", "stage"), cases([("delta", 3)], among=[(model, 3) for model in MODELS]))
def test_lora(ranks, model, stage):
    adapt = functools.partial(with_lora, target_modules=r".*\.(in_proj.*|[qv]_proj)")
    ranks(2).run(_sharded, BATCHES[:2], ds_config(2, stage), MODELS[model](), adapt)


def _random_plans(model, folder):
    generator, config = random.Random(3), unpinned(3, accumulate=3)
    config["sequence_parallel"]["activation_offload"] = {"device": "auto", "nvme_path": folder}

    def plan(*_):
        found = random_plan(generator, model.num_hidden_layers)
        return Plan(found.layers, found.tiling._replace(keeps_products=generator.random() < 0.5))

    with mock.patch.object(budget.Budget, "plan", plan):
        _sharded([BATCHES[seed % 2] for seed in range(6)], config, model)


@pytest.mark.parametrize("family", ["mamba2", pytest.param("falcon_h1", marks=pytest.mark.extended)])
def test_every_plan_gives_the_oracle_s_update(ranks, tmp_path, family):
    ranks(2).run(_random_plans, tiny(family, 4), str(tmp_path))


def _logprobs(model):
    plain, prepared = pair(model=model)
    rows = batch(2, 13, labelled=range(5, 13))
    with torch.inference_mode():
        torch.testing.assert_close(deepspeed_alst.token_logprobs(prepared, **rows), plain_logprobs(plain, **rows))
    got = gradients(prepared, deepspeed_alst.token_logprobs(prepared, **rows).sum(), summed=True)
    assert_close(got, gradients(plain, plain_logprobs(plain, **rows).sum()))


def test_token_logprobs(ranks):
    ranks(2).run(_logprobs, tiny("mamba2"))


def _dropout_is_replayed(model):
    """The gradient must be that of the very masks that forward drew, which a finite difference shows."""
    model = with_lora(build(model), 0.3, target_modules=["in_proj"]).train()
    deepspeed_alst.prepare(model, unpinned())
    params = [param for param in model.parameters() if param.requires_grad]
    directions = [torch.randn(param.shape, generator=torch.Generator().manual_seed(0)) for param in params]

    def loss_at(step):
        torch.manual_seed(5)
        torch._foreach_add_([param.data for param in params], directions, alpha=step)
        return model(**batch(1, 21)).loss

    plan = Plan((LayerPlan(attention_from=NOT_STORED), LayerPlan()), Tiling(4, 4, None))
    with mock.patch.object(budget.Budget, "plan", lambda *_: plan):
        slope = sum((g * d).sum() for g, d in zip(torch.autograd.grad(loss_at(0), params), directions, strict=True))
        torch.distributed.all_reduce(slope)
        assert (loss_at(1e-3) - loss_at(-2e-3)).item() / 2e-3 == pytest.approx(slope.item(), rel=5e-3)


def test_dropout_is_replayed(ranks):
    ranks(2).run(_dropout_is_replayed, tiny("mamba2"))


def _costs(model, size, tokens, **section):
    """The FLOPs of the layers' projections, the peak, and the largest tensor."""
    model, flops, largest = build(model), [], []
    deepspeed_alst.prepare(model, unpinned(size=size, **section))
    model(**batch(1, 9)).loss.backward()

    class Watching(Ledger):
        def run(self, operator, args, kwargs):
            result = operator(*args, **kwargs)
            largest.append(result.numel() if torch.is_tensor(result) and result.is_floating_point() else 0)
            flops.append(result.numel() * args[1].shape[0] if operator is torch.ops.aten.mm.default else 0)
            return result

    with Watching("cpu") as ledger:
        model(**batch(1, tokens)).loss.backward()
    return sum(flops), ledger.peak, max(largest)


@pytest.mark.parametrize(
    ("model", "tiles"),
    cases([("delta", "small"), ("mamba2", "default")], among=list(itertools.product(MODELS, ["small", "default"]))),
)
def test_ranks_share_work_and_memory(ranks, model, tiles):
    tokens, section = (256, {"tiled_mlp": 32}) if tiles == "small" else (768, {})
    (flops, peak, _), _ = ranks(2).run(_costs, MODELS[model](), 1, tokens, **section)
    for shared_flops, shared_peak, _ in ranks(2).run(_costs, MODELS[model](), 2, tokens, **section):
        assert shared_flops <= 0.6 * flops
        if tiles == "default":  # Small tiles leave little but the weights' gradients, which ranks do not share.
            assert shared_peak <= 0.65 * peak


def test_no_tensor_has_the_whole_length(ranks):
    config = tiny("lfm2", layer_types=["conv", "conv"])
    for _, _, largest in ranks(2).run(_costs, config, 2, 2048, tiled_mlp=64, tiled_loss=64):
        assert largest == 1024 * config.hidden_size


def _within_budget(config):
    model, peaks = build(config), []
    deepspeed_alst.prepare(model, unpinned(activation_memory=1))
    with pytest.raises(ValueError, match="needs at least") as refusal:
        model(**batch(1, 1024))
    least = int(str(refusal.value).split("at least ")[1].split()[0].replace(",", ""))
    for limit in (least, 2 * least):
        deepspeed_alst.prepare(model, unpinned(activation_memory=limit))
        for rows in (batch(documents=[16] * 64), batch(documents=[16] * 64), batch(1, 1024)):
            model.zero_grad()
            with Ledger("cpu") as ledger:
                model(**rows).loss.backward()
            peaks.append(ledger.peak / limit)
    return peaks


@pytest.mark.extended
@pytest.mark.parametrize(
    "config",
    [hybrid(), tiny("mamba2", 4, hidden_size=32, num_heads=4, chunk_size=64)],
    ids=["delta", "mamba2"],
)
def test_a_budget_holds_for_long_and_short_documents(ranks, config):
    shares = torch.tensor(ranks(2).run(_within_budget, config)).amax(0)
    assert shares.max() <= 1 and shares[2] > 0.6, shares


def _hidden_states(section):
    plain, model = build(tiny("zamba2", None)), build(tiny("zamba2", None))
    deepspeed_alst.prepare(model, unpinned(**section))
    for which in (True, [0, 3]):
        states = [each(**batch(), output_hidden_states=which, use_cache=False).hidden_states for each in (model, plain)]
        torch.testing.assert_close(*states, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("section", [{}, {"tiled_mlp": 5}], ids=str)
def test_hidden_states_that_are_recorded_inside_a_layer(ranks, section):
    ranks(2).run(_hidden_states, section)


def _says_so_once(config, hooked):
    plain, model = pair(model=config)
    if hooked:
        for each in (plain, model):
            each.backbone.layers[0].mixer.in_proj.register_forward_hook(lambda _, args, out: out + out.cumsum(1) / 9)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            same_gradients(plain, model, lambda model: model(**batch(), use_cache=False).loss)
    return [str(each.message) for each in caught if "cannot be sharded" in str(each.message)]


@pytest.mark.parametrize(
    ("config", "hooked", "words"),
    [
        (tiny("minimax", layer_types=["linear_attention", "full_attention"]), False, "in code of its own"),
        (tiny("mamba2"), True, "backbone.layers.0.mixer.in_proj, or a hook on it"),
    ],
    ids=["family", "hook"],
)
def test_what_cannot_be_sharded_is_gathered_and_says_so_once(ranks, config, hooked, words):
    for (message,) in ranks(2).run(_says_so_once, config, hooked):
        assert words in message and "gathered sequence" in message
