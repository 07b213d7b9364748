"""This test covers what `deepspeed-alst data` prints."""

import shutil

from deepspeed_alst.cli import main
from tests.corpus.rows import CHAT, lines


def test_it_shows_labels_and_figures_without_weights(model_folder, tmp_path, capsys):
    shutil.copytree(model_folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    rows = [{"messages": [{"role": "system", "content": "\x1b[2J"}, *CHAT]}, {"input_ids": [7] * 100}, {"bad": 1}]
    (tmp_path / "a.jsonl").write_text(lines(*rows))
    argv = ["data", f"--model={tmp_path / 'model'}", f"--data={tmp_path / 'a.jsonl'}", "--max-length=64"]
    assert main(argv) == 2 and "a.jsonl, line 3" in capsys.readouterr().err
    assert main([*argv, "--skip-bad-rows"]) == 0
    output = capsys.readouterr().out
    assert r"Hi<|im_end|>\n<|im_start|>assistant\n⟦Hello<|im_end|>⟧\n<|im_start|>user\nBye" in output
    assert "\x1b" not in output
    assert [line.split()[2:4] for line in output.splitlines() if "█" in line] == [["64", "1"], ["128", "1"]]
    assert "Labelled tokens: 104 of 137, or 75.9%.\nPacking efficiency: 71.4% of rows of 64 tokens." in output
    assert "and so split: 1." in output and "Bad rows skipped: 1." in output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "model"]
