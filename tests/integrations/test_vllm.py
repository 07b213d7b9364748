"""TRL's trainers sample with vLLM's stand-ins as the plain ones do, and a server's faults reach every rank."""

import contextlib
import socket

import pytest
import torch.distributed as dist

from deepspeed_alst.integrations.vllm import largest_engine
from tests.harness import fails_everywhere, tiny
from tests.integrations import vllm_stand_ins as vllm
from tests.integrations.test_trl import ONE_MICRO_BATCH, assert_same_runs, models  # noqa: F401
from tests.integrations.trl_runs import fit


def _fit_with_vllm(name, folders, output, ours, stage, mode, fault=None, **options):
    """Returns the run, the number of completions that this rank's sampler made, and the ranks of its engine."""
    sampler = vllm.Sampler(folders / "policy")
    with contextlib.ExitStack() as stack:
        stack.enter_context(vllm.installed(sampler))
        if mode == "server" and "vllm_server_base_url" not in options:
            options["vllm_server_base_url"] = stack.enter_context(vllm.running_server(sampler, fault))
        run = fit(name, folders, output, ours, stage, use_vllm=True, vllm_mode=mode, **options)
    return run, len(sampler.completions), getattr(sampler, "ranks", None)


def case(name, mode, stage, replicas, usual=False, **options):
    label = "-".join([name, mode, f"zero{stage}", f"replicas{replicas}", *options])
    return pytest.param(name, mode, stage, replicas, options, marks=() if usual else pytest.mark.extended, id=label)


@pytest.mark.parametrize(
    ("name", "mode", "stage", "replicas", "options"),
    [
        case("GRPO", "server", 3, 1, usual=True, lora=True, top_k=7, temperature=0.8, **ONE_MICRO_BATCH),
        case("RLOO", "colocate", 3, 1, usual=True, vllm_enable_sleep_mode=True, **ONE_MICRO_BATCH),
        case("GRPO", "server", 3, 2),
        case("GRPO", "server", 2, 1, top_k=7, entropy_coef=0.1, long_prompts=True, **ONE_MICRO_BATCH),
        case("GRPO", "colocate", 3, 2, lora=True, top_k=7),
        case("GRPO", "colocate", 2, 2, vllm_enable_sleep_mode=True),
        case("GMPO", "colocate", 1, 1, **ONE_MICRO_BATCH),
        case("RLOO", "server", 2, 2),
        case("Distillation", "server", 3, 2),
        case("Distillation", "colocate", 2, 1),
    ],
)
def test_runs_equal_the_plain_trainers(ranks, models, tmp_path, name, mode, stage, replicas, options):  # noqa: F811
    plain = ranks(replicas).run(_fit_with_vllm, name, models, tmp_path / "a", False, stage, mode, **options)
    ours = ranks(2 * replicas).run(_fit_with_vllm, name, models, tmp_path / "b", True, stage, mode, **options)
    assert_same_runs([run for run, _, _ in ours], [run for run, _, _ in plain])
    # Each prompt is sampled once. In colocate mode a replica's ranks do that together, as one engine.
    assert [count for _, count, _ in ours[::2]] == [count for _, count, _ in plain]
    assert {engine for _, _, engine in ours} == {2 if mode == "colocate" else None}
    if name == "GRPO":  # The sampler had the latest weights.
        assert max(entry["sampling/sampling_logp_difference/max"] for entry in ours[0][0].logs[:2]) < 1e-4


def _uneven_rollout(prompts, trainer):
    """The second replica takes two turns."""
    ids = trainer.processing_class(prompts)["input_ids"]
    for _ in range(1 + trainer.accelerator.process_index):
        _, completions, logprobs, _, _ = trainer.vllm_generation.generate(ids, None, 1)
    return {
        "prompt_ids": ids,
        "completion_ids": completions,
        "logprobs": [[each[0] for each in row] for row in logprobs],
    }


@pytest.mark.extended
def test_colocated_replicas_may_sample_a_different_number_of_times(ranks, models, tmp_path):  # noqa: F811
    plain, ours = (
        ranks(2 * size).run(
            _fit_with_vllm, "GRPO", models, tmp_path, size == 2, 2, "colocate", rollout_func=_uneven_rollout
        )
        for size in (1, 2)
    )
    assert_same_runs([run for run, _, _ in ours], [run for run, _, _ in plain])


def _fit_without_a_server(*args):
    with socket.socket() as unused:  # It holds a port on which nothing listens.
        unused.bind(("127.0.0.1", 0))
        url = [f"http://127.0.0.1:{unused.getsockname()[1]}"]
        dist.broadcast_object_list(url)
        _fit_with_vllm(*args, vllm_server_base_url=url[0], vllm_server_timeout=0)


def test_a_server_that_is_down(ranks, models, tmp_path):  # noqa: F811
    arguments = "GRPO", models, tmp_path, True, 2, "server"
    fails_everywhere(ranks(2), "cannot be reached. Check that it runs", _fit_without_a_server, *arguments)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (("/start_weight_update", "fails"), "The engine is dead"),
        pytest.param(("/v1/completions", "fails"), "The engine is dead", marks=pytest.mark.extended),
        pytest.param(("/v1/completions", "hangs"), "did not answer within", marks=pytest.mark.extended),
        pytest.param(("/update_weights", "hangs"), "did not answer within", marks=pytest.mark.extended),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, tuple) else "",
)
def test_a_server_that_fails_in_the_second_step(ranks, models, tmp_path, fault, message):  # noqa: F811
    world = 4 if fault[1] == "hangs" else 2
    arguments = "GRPO", models, tmp_path, True, 3, "server", fault
    fails_everywhere(ranks(world), message, _fit_with_vllm, *arguments, ddp_timeout=6, eval_strategy="no")


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "expected"),
    [(32, 8, 8, 8), (32, 2, 8, 8), (9, 3, 2, 1), (28, 4, 8, 4), (12, 3, 4, 1)],
)
def test_an_engine_takes_as_many_ranks_as_divide_the_heads(heads, kv_heads, size, expected):
    config = tiny(hidden_size=4 * heads, num_attention_heads=heads, num_key_value_heads=kv_heads)
    assert largest_engine(config, size) == expected
