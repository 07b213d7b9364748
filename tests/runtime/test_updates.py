"""Every parameter's update under a real engine, against one plain process."""

import copy
import functools

import deepspeed
import pytest
import torch
from transformers import AutoModelForCausalLM

import deepspeed_alst
from tests.harness import (
    assert_close,
    batch,
    build,
    ds_config,
    fails_everywhere,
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
FOUR = [*TWO, batch(1, 40, 2), batch(1, 8, 3)]
OFFLOAD = {"device": "cpu"}


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize(("world", "size"), [(2, 1), (2, 2), (4, 2), (4, 4)])
def test_stages_and_sizes(ranks, world, size, stage):
    ranks(world).run(matches_oracle, FOUR, ds_config(size, stage))


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("reduce_scatter", [True, False])
def test_clipping_and_accumulation(ranks, stage, reduce_scatter):
    config = ds_config(2, stage, 2, {"reduce_scatter": reduce_scatter}, {"gradient_clipping": 0.5})
    ranks(4).run(matches_oracle, FOUR + FOUR[::-1], config)


@pytest.mark.parametrize(
    ("stage", "zero"),
    [
        (1, {"offload_optimizer": OFFLOAD}),
        (2, {"offload_optimizer": OFFLOAD}),
        (2, {"overlap_comm": True}),
        (3, {"offload_optimizer": OFFLOAD, "offload_param": OFFLOAD}),
        (3, {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}),
    ],
)
def test_zero_options(ranks, stage, zero):
    ranks(2).run(matches_oracle, FOUR + FOUR, ds_config(2, stage, 2, zero))


@pytest.mark.parametrize("stage", [pytest.param(2, marks=pytest.mark.extended), 3])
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
def test_memory_settings(ranks, stage, section):
    ranks(4).run(matches_oracle, FOUR + TWO, ds_config(2, stage, **section))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(4, 1, 2), (4, 2, 4), (9, 3, 2), (7, 1, 4), (14, 2, 4), (4, 4, 4)]
)
@pytest.mark.parametrize("chunks", ["auto", 3])
def test_head_counts(ranks, heads, kv_heads, size, chunks):
    model = tiny(num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=6, hidden_size=heads * 6)
    ranks(size).run(matches_oracle, TWO, ds_config(size, attention_head_chunks=chunks), model)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_tied_embeddings(ranks, stage):
    ranks(2).run(matches_oracle, FOUR, ds_config(2, stage, 2), tiny(tie_word_embeddings=True))


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("labelled", [range(13, 16), [8], [9], [1, 7, 8, 9, 10, 12, 13, 14]], ids=str)
def test_sparse_labels(ranks, stage, labelled):
    ranks(2).run(matches_oracle, [batch(1, 16, seed, labelled=labelled) for seed in (0, 1)], ds_config(2, stage))


@pytest.mark.parametrize(("world", "accumulate"), [(2, 2), (4, 1), (4, 2)])
@pytest.mark.parametrize("stage", [1, 3])
def test_mean_is_over_the_whole_step_even_a_short_one(ranks, world, accumulate, stage):
    batches = [batch(1, 16, 0, labelled=[3, 12]), batch(1, 15, 1), batch(1, 9, 2, labelled=[]), *TWO]
    ranks(world).run(matches_oracle, batches, ds_config(2, stage, accumulate))


@pytest.mark.parametrize("world", [2, 4])
def test_sample_reduction(ranks, world):
    batches = [batch(2, documents=[3, 9, 1, 6], labelled=[1, *range(5, 12)]), *FOUR, *TWO]
    loss = functools.partial(oracle_loss, reduction="sample")
    ranks(world).run(matches_oracle, batches, ds_config(2, 2, 2, loss_reduction="sample"), loss=loss)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("checkpointing", [True, False])
def test_lora(ranks, stage, checkpointing):
    ranks(4).run(
        matches_oracle, FOUR + TWO, ds_config(2, stage, activation_checkpointing=checkpointing), adapt=with_lora
    )


def _with_adapter(options):
    plain, prepared = (with_lora(build(tiny(tie_word_embeddings=True)), **options) for _ in range(2))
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
    ranks(2).run(matches_oracle, FOUR, ds_config(2, 3), adapt=adapt)


@pytest.mark.parametrize(
    ("stage", "top"),
    [
        *((stage, {"bf16": {"enabled": True}}) for stage in range(4)),
        (1, {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}),
        (2, {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}),
    ],
    ids=str,
)
def test_bf16(ranks, stage, top):
    ranks(2).run(_in_low_precision, ds_config(2, stage, 2, top=top), 0.06)


@pytest.mark.parametrize("stage", range(4))
def test_fp16(ranks, stage):
    fp16 = {"enabled": True, "loss_scale": 64 if stage else 1}
    ranks(2).run(_in_low_precision, ds_config(2, stage, 2, top={"fp16": fp16}), 0.01)


def _in_low_precision(config, tolerance):
    """From weights that both formats hold exactly, so that only the arithmetic differs."""
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    plain = build(tiny()).bfloat16().half().float()
    model, start = copy.deepcopy(plain), weights(plain)
    engine = start_engine(model, config)
    train(engine, TWO)
    masters = getattr(engine.optimizer, "fp32_groups", None)
    got = dict(zip(start, masters[0], strict=True)) if masters else weights(model)
    assert_close({name: got[name].detach() - start[name] for name in start}, oracle(plain, [TWO])[0], tolerance)


def _no_labels(stage):
    model = build(tiny("mixtral", output_router_logits=True))
    start, engine = weights(model), start_engine(model, ds_config(2, stage))
    assert train(engine, [batch(labelled=[])])[0] == [0.0]
    assert not any(change.any() for change in since(start, model).values())


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_no_labels_give_zero(ranks, stage):
    ranks(2).run(_no_labels, stage)


def _two_passes_one_backward(family, stage):
    def loss(model, batches):
        return 0.37 * model(**batches[0]).loss + model(**batches[1]).loss

    plain = build(tiny(family, tie_word_embeddings=True))
    model, start = copy.deepcopy(plain), weights(plain)
    engine, steps = start_engine(model, ds_config(2, stage)), [[batch(2, 9, seed), batch(1, 14)] for seed in range(3)]
    for step in steps:
        engine.backward(loss(engine, step))
        engine.step()
    assert_close(since(start, model), oracle(plain, steps, loss)[0])


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_scaled_losses_of_two_passes(ranks, family, stage):
    ranks(2).run(_two_passes_one_backward, family, stage)


def _built_partitioned():
    config, plain = ds_config(2, 3), build(tiny())
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = AutoModelForCausalLM.from_config(tiny()).train()
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        model.load_state_dict(plain.state_dict())
    start, engine = weights(plain), start_engine(model, config)
    train(engine, FOUR)
    assert all(param.ds_tensor.numel() == -(-param.ds_numel // 4) for param in model.parameters())
    assert_close(since(start, model), oracle(plain, [FOUR[:2], FOUR[2:]])[0])


def test_zero_init(ranks):
    ranks(4).run(_built_partitioned)


def _with_initialize():
    plain = build(tiny())
    model, start = copy.deepcopy(plain), weights(plain)
    rows = [{key: value[0] for key, value in batch(seed=seed).items()} for seed in range(4)]
    config = ds_config(2, 2, 2, top={"optimizer": {"type": "SGD", "params": {"lr": 0.25}}})
    engine, _, loader, _ = deepspeed_alst.initialize(
        model=model, config=config, model_parameters=model.parameters(), training_data=rows
    )
    for each in loader:
        engine.backward(engine(**each).loss)
        engine.step()
    assert list(model.state_dict()) == list(plain.state_dict())
    assert_close(since(start, model), oracle(plain, [[batch(seed=seed) for seed in range(4)]])[0])


def test_initialize(ranks):
    ranks(4).run(_with_initialize)


def _forgot_mpu():
    model, config = build(tiny()), ds_config()
    deepspeed_alst.prepare(model, config)
    deepspeed.utils.groups.mpu = None  # as in a new process
    deepspeed.initialize(model=model, config=config, optimizer=torch.optim.SGD(model.parameters()))[0](**batch())


def test_engine_without_the_mpu_is_refused(ranks):
    fails_everywhere(ranks(2), "deepspeed.initialize(mpu=...)", _forgot_mpu)


def _save_or_load(folder, size, stage, save):
    model = build(tiny())
    start = weights(model)
    engine = start_engine(model, ds_config(size, stage, size), torch.optim.SGD(model.parameters(), 0.25, momentum=0.9))
    if save:
        train(engine, FOUR)
        engine.save_checkpoint(folder)
    else:
        engine.load_checkpoint(folder)
    train(engine, FOUR[::-1])
    return {name: change.numpy() for name, change in since(start, model).items()}


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_engine_checkpoint_loads_at_other_sizes(ranks, tmp_path, stage):
    unbroken = ranks(4).run(_save_or_load, tmp_path, 2, stage, True)[0]
    for size in (1, 2, 4):
        resumed = ranks(4).run(_save_or_load, tmp_path, size, stage, False)[0]
        assert_close(*({name: torch.tensor(value) for name, value in run.items()} for run in (resumed, unbroken)))
