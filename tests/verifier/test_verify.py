"""The verifier, and its command."""

import json
from unittest import mock

import pytest
from transformers import AutoConfig

from deepspeed_alst.cli import main
from deepspeed_alst.models.structure.families import BY_FRAME, EXACT
from deepspeed_alst.verifier.verify import verify, verify_media


def test_verify_command(ranks, tmp_path, capsys):
    config = {"model_type": "mistral", "sliding_window": 4096, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    # The command's own ranks would each import all libraries anew. The test with a tower lets it start them.
    with mock.patch("deepspeed_alst.verifier.ranks.Ranks", ranks):
        assert main(["verify", str(tmp_path)]) == 0
    assert f"{tmp_path}: exact." in capsys.readouterr().out


@pytest.mark.extended
def test_verify_command_on_a_model_with_a_tower(tmp_path, capsys):
    AutoConfig.for_model("video_llama_3").save_pretrained(tmp_path)
    assert main(["verify", str(tmp_path)]) == 0
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "With images: exact.",
        "With videos: refused: its batches have video_compression_mask, which cannot be sharded.",
    ]


def test_verify_reports_a_wrong_result(ranks):
    verdict = verify(ranks(2), AutoConfig.for_model("llama", num_hidden_layers=2), debug_skip_attention=True)
    assert verdict.text.endswith("differ from plain transformers")


@pytest.mark.extended
@pytest.mark.parametrize(("family", "video_verdict"), [("qwen3_vl", BY_FRAME), ("kimi_k25", EXACT)])
def test_videos_are_cut_into_frames_only_where_that_is_exact(ranks, family, video_verdict):
    verdicts = verify_media(ranks(2), AutoConfig.for_model(family))
    assert verdicts["image"].text == EXACT
    assert verdicts["video"].text == video_verdict
