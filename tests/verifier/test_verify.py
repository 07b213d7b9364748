"""The verifier."""

import json

import pytest
from transformers import AutoConfig

from deepspeed_alst.cli import main
from deepspeed_alst.verifier.verify import verify


@pytest.mark.slow
def test_verify_command(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral", "sliding_window": 4096}))
    assert main(["verify", str(tmp_path)]) == 0
    assert "exact" in capsys.readouterr().out


def test_verify_reports_a_wrong_result(ranks):
    assert verify(ranks(2), AutoConfig.for_model("llama"), debug_skip_attention=True)[0].endswith(
        "differ from plain transformers"
    )


@pytest.mark.extended
def test_verify_command_on_a_model_with_a_tower(tmp_path, capsys):
    AutoConfig.for_model("video_llama_3").save_pretrained(tmp_path)
    assert main(["verify", str(tmp_path)]) == 0
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "With images: exact.",
        "With videos: refused: its batches have video_compression_mask, which cannot be sharded.",
    ]
