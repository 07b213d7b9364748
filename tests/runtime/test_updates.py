"""Compares every parameter's update under a real engine with the update in one plain process."""

import copy
import functools
import json
import logging
import re
from unittest import mock

import deepspeed
import psutil
import pytest
import torch
from deepspeed.utils import safe_get_full_optimizer_state

import deepspeed_alst
from tests.cases import extended, matrix
from tests.harness import (
    LR,
    ROOT,
    assert_close,
    batch,
    build,
    ds_config,
    gradients,
    matches_oracle,
    oracle,
    oracle_loss,
    since,
    start_engine,
    tiny,
    train,
    weights,
    with_lora,
)

TWO = [batch(2, 17, 0), batch(1, seed=1, documents=[5, 6, 5])]
FOUR = [*TWO, batch(1, 21, 2), batch(1, 8, 3)]
SHORT = [batch(2, 5, 0), batch(1, seed=1, documents=[3, 4, 2]), batch(1, 13, 2), batch(1, 4, 3)]
ONE_LAYER = tiny(layers=1)
OFFLOAD = {"device": "cpu"}
STAGES = [0, 1, 2, 3]
FREE_BYTES = 10 * 2**20  # The planner searches only where memory could run out, whatever machine this is.


def default_config(size=2, stage=0, accumulate=1, zero=None, top=None):
    """Returns the harness's config with the section that a user would write, which pins nothing."""
    return {**ds_config(size, stage, accumulate, zero, top), "sequence_parallel": {"size": size}}


def _with_little_free_memory(stage):
    """Trains a model whose activations do not all fit in the free memory, and returns the plans that rank 0 logs."""
    batches = [batch(1, seed=0, documents=[150, 251]), batch(2, 131, seed=1)]
    memory = psutil.virtual_memory()._replace(available=FREE_BYTES)
    with (
        mock.patch("psutil.virtual_memory", return_value=memory),
        mock.patch.object(logging.getLogger("deepspeed_alst"), "info") as info,
    ):
        matches_oracle(batches, default_config(2, stage), tiny(layers=3, max_position_embeddings=256))
    lines = [call.args[0] % call.args[1:] for call in info.call_args_list]
    return [line for line in lines if line.startswith("Activations")]


@pytest.mark.parametrize("stage", STAGES)
def test_the_default_section_with_a_searched_plan(ranks, stage):
    plans = ranks(2).run(_with_little_free_memory, stage)[0]
    assert "predicted peak" in plans[0]  # Only a search predicts a peak.
    assert "3 of 3 layers keep everything" not in plans[0]


def _readme_config():
    blocks = re.findall(r"```json\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    config = json.loads(next(block for block in blocks if "sequence_parallel" in block))
    config["sequence_parallel"]["size"] = 2
    config["optimizer"]["params"]["torch_adam"] = True  # DeepSpeed would compile its own Adam, which takes minutes.
    return config


def _readme_loop(config):
    plain = build(tiny()).bfloat16().float()
    model = copy.deepcopy(plain)
    rows = batch(1, 33)
    dataset = [{key: value[0] for key, value in rows.items()}]

    mpu = deepspeed_alst.prepare(model.train(), config)
    engine, _, loader, _ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config, mpu=mpu, training_data=dataset
    )
    for micro_batch in deepspeed_alst.wrap_loader(loader, mpu):
        loss = engine(**micro_batch).loss
        engine.backward(loss)
        engine.step()

    # Adam's update hides the gradient's scale. Its first moment, after one step, is a tenth of the clipped gradient.
    moments = {name: safe_get_full_optimizer_state(param, "exp_avg") for name, param in model.named_parameters()}
    update, (expected_loss,), (expected_norm,) = oracle(plain, [[rows]], clip=engine.gradient_clipping())
    assert engine.global_steps == 1
    assert loss.item() == pytest.approx(expected_loss, rel=0.01)
    assert float(engine.get_global_grad_norm()) == pytest.approx(expected_norm, rel=0.06)
    assert_close({name: -LR * 10 * moment for name, moment in moments.items()}, update, 0.06)
    engine.destroy()


def test_the_readme_s_config_and_loop(ranks):
    ranks(2).run(_readme_loop, _readme_config())


@pytest.mark.parametrize(
    ("layout", "stage"),
    matrix([(2, 1), (2, 2), (4, 2), (4, 4)], STAGES, always=[((2, 1), 2), ((2, 2), 1), ((4, 2), 3), ((4, 4), 0)]),
    ids=str,
)
def test_stages_and_sizes(ranks, layout, stage):
    world, size = layout
    two_steps = FOUR[: 2 * world // size]
    ranks(world).run(matches_oracle, two_steps, ds_config(size, stage))


@pytest.mark.parametrize(
    ("stage", "reduce_scatter"), matrix(STAGES, [True, False], always=[(0, True), (1, False), (2, True), (3, False)])
)
def test_clipping_and_accumulation(ranks, stage, reduce_scatter):
    config = default_config(2, stage, 2, {"reduce_scatter": reduce_scatter}, {"gradient_clipping": 0.5})
    ranks(4).run(matches_oracle, SHORT + SHORT[::-1], config, ONE_LAYER)


@pytest.mark.parametrize(
    ("stage", "zero"),
    [
        extended(1, {"offload_optimizer": OFFLOAD}),
        (2, {"offload_optimizer": OFFLOAD}),
        (2, {"overlap_comm": True}),
        (3, {"offload_optimizer": OFFLOAD, "offload_param": OFFLOAD}),
        (3, {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}),
    ],
    ids=str,
)
def test_zero_options(ranks, stage, zero):
    ranks(2).run(matches_oracle, SHORT, ds_config(2, stage, 2, zero))


@pytest.mark.parametrize(("world", "stage"), [(2, 3), extended(4, 2), extended(4, 3)])
@pytest.mark.parametrize(
    "section",
    [
        {"tiled_mlp": True, "tiled_loss": True},
        {"tiled_mlp": False, "tiled_loss": False},
        {"tiled_mlp": 1, "tiled_loss": 1},
        {"activation_checkpointing": False},
        {"activation_checkpointing": False, "tiled_mlp": False},
        {"keep_attention_output": False},
        {"attention_head_chunks": 2},
        {"activation_offload": OFFLOAD},
    ],
    ids=str,
)
def test_memory_settings(ranks, world, stage, section):
    """ZeRO-3 prefetches from its second step on, by the order of the first."""
    batches = FOUR + TWO if world == 4 else SHORT[1:3]
    ranks(world).run(matches_oracle, batches, ds_config(2, stage, **section))


@pytest.mark.parametrize(
    ("shape", "chunks"),
    matrix(
        [(4, 1, 2), (4, 2, 4), (9, 3, 2), (7, 1, 4), (14, 2, 4), (4, 4, 4)],
        ["auto", 3],
        always=[((4, 1, 2), "auto"), ((4, 2, 4), "auto"), ((9, 3, 2), 3), ((7, 1, 4), "auto"), ((14, 2, 4), 3)],
    ),
    ids=str,
)
def test_head_counts(ranks, shape, chunks):
    heads, kv_heads, size = shape
    model = tiny(layers=1, num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=6, hidden_size=heads * 6)
    ranks(size).run(matches_oracle, TWO, ds_config(size, attention_head_chunks=chunks), model)


@pytest.mark.parametrize("stage", [extended(0), 2, 3])
def test_tied_embeddings(ranks, stage):
    ranks(2).run(matches_oracle, SHORT, ds_config(2, stage, 2), tiny(layers=1, tie_word_embeddings=True))


LAST_SHARD_ONLY = [13, 14, 15]
UNEVEN_TILES = [1, 7, 8, 9, 10, 12, 13, 14]


@pytest.mark.parametrize(
    ("stage", "labelled"),
    matrix(
        [2, 3],
        [LAST_SHARD_ONLY, [8], [9], UNEVEN_TILES],
        always=[(3, LAST_SHARD_ONLY), (2, [8]), (2, [9]), (2, UNEVEN_TILES)],
    ),
    ids=str,
)
def test_sparse_labels(ranks, stage, labelled):
    batches = [batch(1, 16, seed, labelled=labelled) for seed in (0, 1)]
    ranks(2).run(matches_oracle, batches, ds_config(2, stage), ONE_LAYER)


@pytest.mark.parametrize(
    ("layout", "stage"), matrix([(2, 2), (4, 1), (4, 2)], [1, 3], always=[((2, 2), 1), ((4, 2), 3)]), ids=str
)
def test_mean_is_over_the_whole_step_even_a_short_one(ranks, layout, stage):
    world, accumulate = layout
    batches = [batch(1, 16, 0, labelled=[3, 12]), batch(1, 15, 1), batch(1, 9, 2, labelled=[]), *SHORT[:2]]
    ranks(world).run(matches_oracle, batches, ds_config(2, stage, accumulate), ONE_LAYER)


@pytest.mark.parametrize("world", [extended(2), 4])
def test_sample_reduction(ranks, world):
    batches = [batch(2, documents=[3, 9, 1, 6], labelled=[1, *range(5, 12)]), *SHORT, *SHORT[:2]]
    loss = functools.partial(oracle_loss, reduction="sample")
    ranks(world).run(matches_oracle, batches, ds_config(2, 2, 2, loss_reduction="sample"), ONE_LAYER, loss=loss)


@pytest.mark.parametrize(("stage", "checkpointing"), matrix([2, 3], [True, False], always=[(2, False), (3, True)]))
def test_lora(ranks, stage, checkpointing):
    config = ds_config(2, stage, activation_checkpointing=checkpointing)
    ranks(2).run(matches_oracle, SHORT[:3], config, adapt=with_lora)


def _with_adapter(options):
    plain, prepared = (with_lora(build(tiny(layers=1, tie_word_embeddings=True)), **options) for _ in range(2))
    deepspeed_alst.prepare(prepared, ds_config(2))
    got, expected = (gradients(model, model(**batch(2)).loss) for model in (prepared, plain))
    trained = [name for name, grad in expected.items() if grad is not None]
    for name in trained:
        torch.distributed.all_reduce(got[name])
    assert_close({name: got[name] for name in trained}, {name: expected[name] for name in trained})


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"trainable_token_indices": [5, 9, 100]},
    ],
    ids=str,
)
def test_lora_that_changes_a_tied_head(ranks, options):
    ranks(2).run(_with_adapter, options)


def test_lora_on_the_head(ranks):
    adapt = functools.partial(with_lora, target_modules=["lm_head", "v_proj"])
    ranks(2).run(matches_oracle, SHORT[:3], ds_config(2, 3), ONE_LAYER, adapt=adapt)


def _in_low_precision(config, tolerance):
    """Starts from weights that both 16-bit formats hold exactly, so that only the arithmetic differs."""
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    plain = build(ONE_LAYER).bfloat16().half().float()
    model, start = copy.deepcopy(plain), weights(plain)
    engine = start_engine(model, config)
    train(engine, TWO)
    master_weights = getattr(engine.optimizer, "fp32_groups", None)
    got = dict(zip(start, master_weights[0], strict=True)) if master_weights else weights(model)
    assert_close({name: got[name].detach() - start[name] for name in start}, oracle(plain, [TWO])[0], tolerance)


BF16 = {"bf16": {"enabled": True}}


@pytest.mark.parametrize(
    ("stage", "top"),
    [
        (0, BF16),
        extended(1, BF16),
        extended(2, BF16),
        (3, BF16),
        (1, {**BF16, "data_types": {"grad_accum_dtype": "fp32"}}),
        (2, {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}),
    ],
    ids=str,
)
def test_bf16(ranks, stage, top):
    ranks(2).run(_in_low_precision, ds_config(2, stage, 2, top=top), 0.06)


@pytest.mark.parametrize("stage", [0, extended(1), 2, extended(3)])
def test_fp16(ranks, stage):
    fp16 = {"enabled": True, "loss_scale": 64 if stage else 1}
    ranks(2).run(_in_low_precision, ds_config(2, stage, 2, top={"fp16": fp16}), 0.01)


def _no_labels(stage):
    model = build(tiny("mixtral", layers=1, output_router_logits=True))
    start = weights(model)
    losses, _ = train(start_engine(model, ds_config(2, stage)), [batch(labelled=[])])
    assert losses == [0.0]
    assert not any(change.any() for change in since(start, model).values())


@pytest.mark.parametrize("stage", [extended(0), 2, 3])
def test_no_labels_give_zero(ranks, stage):
    ranks(2).run(_no_labels, stage)


def _two_passes_one_backward(family, stage):
    def loss(model, batches):
        return 0.37 * model(**batches[0]).loss + model(**batches[1]).loss

    plain = build(tiny(family, tie_word_embeddings=True))
    model, start = copy.deepcopy(plain), weights(plain)
    engine = start_engine(model, ds_config(2, stage))
    steps = [[batch(2, 5, seed), batch(1, 13)] for seed in range(3)]
    for step in steps:
        engine.backward(loss(engine, step))
        engine.step()
    assert_close(since(start, model), oracle(plain, steps, loss)[0])


@pytest.mark.parametrize(
    ("family", "stage"), matrix(["llama", "mixtral"], [0, 2, 3], always=[("llama", 2), ("mixtral", 3)])
)
def test_scaled_losses_of_two_passes(ranks, family, stage):
    ranks(2).run(_two_passes_one_backward, family, stage)
