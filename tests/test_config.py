import base64
import json
from pathlib import Path
from unittest import mock

import deepspeed.comm as dist
import pytest
import torch
from deepspeed.runtime.config import DeepSpeedConfig
from harness import build, ds_config, fails_everywhere, tiny

import deepspeed_alst
from deepspeed_alst.config import OffloadSettings, Settings, load_config, read_settings
from deepspeed_alst.runtime.prepare import _use_expandable_segments

ROOT = Path(__file__).parent.parent
TEXT = json.dumps({"sequence_parallel": {"size": 2}, "name": "данные"}, indent=2, ensure_ascii=False)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"tile_mlp": True}, r"sequence_parallel\.tile_mlp.*'tiled_mlp'"),
        ({"activation_offload": {"path": "x"}}, r"activation_offload\.path.*'nvme_path'"),
        ({"size": 0}, "size is 0; use a whole number"),
        ({"size": True}, "size is True"),
        ({"size": "auto"}, "size is 'auto'"),
        ({"tiled_loss": 0}, "tiled_loss is 0; use true, false"),
        ({"on_nonfinite": "skipp"}, 'on_nonfinite is .skipp.; use "raise", "skip"'),
        ({"size": 4, "ring_size": 3}, "ring_size 3 must divide size 4"),
        ({"activation_offload": {"device": "nvme"}}, "nvme_path"),
        (
            {"activation_offload": {"device": "cpu"}, "activation_checkpointing": False},
            "needs activation_checkpointing",
        ),
        (8, "use an object"),
    ],
)
def test_bad_sections(section, message):
    with pytest.raises(ValueError, match=message):
        read_settings({"sequence_parallel": section})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"sequence_paralel": {}}, "Did you mean 'sequence_parallel'"),
        ({"sequence_parallel_size": 4, "sequence_parallel": {"size": 2}}, "sequence_parallel_size is 4"),
        ({"tensor_parallel": {"autotp_size": 2}}, "autotp_size cannot be combined"),
        ({"fp16": {"enabled": True}}, "Use stage 1 or higher"),
    ],
)
def test_bad_configs(config, message):
    with pytest.raises(ValueError, match=message):
        read_settings(config)


def test_flat_size_key_is_honoured():
    assert read_settings({"sequence_parallel_size": 4, "sequence_parallel": {"tiled_mlp": 9}}).size == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(tmp_path, encoding):
    (tmp_path / "c.json").write_bytes(f"\n// a comment\n{TEXT}\n\n".replace("\n", "\r\n").encode(encoding))
    assert (
        load_config(tmp_path / "c.json")
        == load_config(base64.urlsafe_b64encode(TEXT.encode()).decode())
        == json.loads(TEXT)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "not a file"), ('{"a": 1,\n "a": 2}', "twice"), ('{\n"a": [1}', "line 2"), ("", "one JSON object")],
)
def test_bad_files(tmp_path, text, message):
    if text is not None:
        (tmp_path / "c.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_config(str(tmp_path / "c.json"))


@pytest.mark.parametrize("path", sorted(ROOT.glob("ds_configs/*.json")), ids=lambda path: path.name)
def test_shipped_configs_load(path):
    assert read_settings(load_config(path)).size == json.loads(path.read_text())["sequence_parallel"]["size"]
    assert DeepSpeedConfig(str(path)).optimizer_name == "adamw"


def test_every_key_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in [*Settings.model_fields, *OffloadSettings.model_fields] if key not in page] == []


def _prepare(*by_rank):
    deepspeed_alst.prepare(build(tiny()), by_rank[dist.get_rank()])


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ((ds_config(3), ds_config(3)), "must divide the world size 2"),
        ((ds_config(2), ds_config(1)), "size is 2 on rank 0 and 1 on rank 1"),
        ((ds_config(2), "missing.json"), "is not a file"),
        ((ds_config(activation_offload={"device": "nvme", "nvme_path": f"{__file__}/x"}),) * 2, "writable folder"),
    ],
)
def test_prepare_fails_on_every_rank(ranks, configs, message):
    fails_everywhere(ranks(2), message, _prepare, *configs)


@pytest.mark.parametrize(("chosen", "calls"), [("", 1), ("max_split_size_mb:64", 0)])
def test_expandable_segments_unless_the_user_chose(monkeypatch, chosen, calls):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", chosen)
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with mock.patch.object(torch._C, "_accelerator_setAllocatorSettings") as setter:
        _use_expandable_segments()
    assert setter.call_args_list == [mock.call("expandable_segments:True")] * calls
