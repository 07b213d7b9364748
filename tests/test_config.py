"""Tests loading a DeepSpeed config, and the messages for a bad one."""

import base64
import json

import pytest
from deepspeed.runtime.config import DeepSpeedConfig

from deepspeed_alst.config import OffloadSettings, Settings, load_config, read_settings
from tests.harness import ROOT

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
        ({"activation_offload": {"device": "cpu", "nvme_path": "x"}}, 'needs "nvme" or "auto"'),
        *(
            ({"activation_memory": size}, 'activation_memory is .*; use "auto", a number of bytes, or a size')
            for size in ("lots", "40", 0, -1, 0.5, True, "0GB")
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


@pytest.mark.parametrize(("given", "size"), [(77, 77), (4e10, 4 * 10**10), ("40GB", 40 << 30), ("1.5 mib", 3 << 19)])
def test_sizes(given, size):
    assert read_settings({"sequence_parallel": {"activation_memory": given}}).activation_memory == size


def test_flat_size_key_is_honoured():
    assert read_settings({"sequence_parallel_size": 4, "sequence_parallel": {"tiled_mlp": 9}}).size == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(tmp_path, encoding):
    (tmp_path / "c.json").write_bytes(f"\n// a comment\n{TEXT}\n\n".replace("\n", "\r\n").encode(encoding))
    assert load_config(tmp_path / "c.json") == json.loads(TEXT)


def test_base64_text():
    assert load_config(base64.urlsafe_b64encode(TEXT.encode()).decode()) == json.loads(TEXT)


@pytest.mark.parametrize("spelling", ["False", '"False"', '"false"', '"no"'])
@pytest.mark.parametrize(
    "text", ['{"bf16": {"enabled": %s}, "a": "True, b"}', '{"bf16": {\n"enabled": %s,\n}\n"a": "True, b"}']
)
def test_false_as_python_spells_it(tmp_path, text, spelling):
    (tmp_path / "c.json").write_text(text % spelling)
    assert load_config(tmp_path / "c.json") == {"bf16": {"enabled": False}, "a": "True, b"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "not a file"),
        ('{"a": 1,\n "a": 2}', "twice"),
        ('{\n"a": [1}', "line 2"),
        ("", "one JSON object"),
        ('{"fp16": {"enabled": "flase"}}', "fp16.enabled is 'flase'; use true or false"),
    ],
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
