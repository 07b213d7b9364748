"""The planner's arithmetic and command. `make bench` compares it with measured peaks."""

import json
from pathlib import Path

import pytest
from transformers import AutoConfig

from deepspeed_alst.cli.footprint import Shape, footprint
from deepspeed_alst.cli.main import main
from deepspeed_alst.cli.plan import GIB, Cluster, _changed, plan
from deepspeed_alst.config import load_config

ROOT = Path(__file__).parent.parent
MODEL = ROOT / "benchmarks/llama_8b"
SHAPE = Shape.of(AutoConfig.from_pretrained(MODEL))
BASE = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3}, "sequence_parallel": {"size": 8}}


def test_parts_are_the_sizes_of_the_tensors():
    device = footprint(SHAPE, BASE, 8, 8_000_000).device
    assert SHAPE.parameters == 8_030_261_248
    assert device["weights"] + device["gradients"] + device["optimizer"] == 16 * SHAPE.parameters / 8
    assert device["checkpoints"] == 1_000_000 * 32 * (2 * 4096 * 2 + 32 * 4)
    offloaded = footprint(
        SHAPE, _changed(BASE, {"sequence_parallel.activation_offload": {"device": "cpu"}}), 8, 8_000_000
    )
    assert offloaded.host == {"checkpoints": device["checkpoints"]}
    assert offloaded.device["checkpoints"] == device["checkpoints"] / 32


def test_longest_fits_and_suggestions_hold():
    cluster = Cluster(8, 80 * GIB, host_memory=1900 * GIB)
    answer = plan(SHAPE, BASE, cluster)
    assert 79.5 * GIB < sum(answer["memory"]["device"].values()) <= 80 * GIB and answer["limited_by"] == "device"
    limits = set()
    for gain in answer["suggestions"]:
        changed = plan(SHAPE, _changed(BASE, gain["change"]), cluster)
        assert changed["max_length"] == gain["max_length"] > answer["max_length"]
        limits.add(changed["limited_by"])
    assert limits == {"device", "host"}


def test_suggestions_name_only_what_changes():
    answer = plan(SHAPE, load_config(ROOT / "ds_configs/eight_gpus.json"), Cluster(8, 80 * GIB, host_memory=1900 * GIB))
    assert [list(gain["change"]) for gain in answer["suggestions"]] == [
        ["sequence_parallel.activation_offload"],
        ["sequence_parallel.keep_attention_output"],
    ]


def command(config, gpus, *more):
    return main(
        [
            "plan",
            f"--model={MODEL}",
            f"--config={ROOT / 'ds_configs' / config}",
            f"--gpus={gpus}",
            "--gpu-memory=80GB",
            *more,
        ]
    )


def test_command(capsys):
    assert command("eight_gpus.json", 8, "--json") == 0
    answer = json.loads(capsys.readouterr().out)
    assert answer == plan(SHAPE, load_config(ROOT / "ds_configs/eight_gpus.json"), Cluster(8, 80 * GIB))
    assert command("eight_gpus.json", 8) == 0
    assert f"{answer['max_length']:,} tokens" in capsys.readouterr().out
    assert command("eight_gpus.json", 8, "--gpu-memory=8GB") == 0
    assert "Nothing fits in device memory" in capsys.readouterr().out
    assert command("eight_gpus.json", 4) == 2
    assert "must divide --gpus 4" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        command("eight_gpus.json", 8, "--disk=lots")
