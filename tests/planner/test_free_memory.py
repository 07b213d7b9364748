"""The limits of control groups count in the host's free memory."""

import types

import pytest

from deepspeed_alst.planner.job import free_memory

V1 = "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7\n0::/\n", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"
V2 = "0::/slurm/job_7\n", "", "memory.max", "memory.current"
STATS = "anon 400\nfile 300\nshmem 100\ncache 1\ntotal_cache 300\ntotal_shmem 100\n"


@pytest.mark.parametrize("where", ["", "slurm", "slurm/job_7"], ids=["container", "parent", "own"])
@pytest.mark.parametrize(("version", "unlimited"), [(V1, "9223372036854771712"), (V2, "max")], ids=["v1", "v2"])
def test_a_control_group_limits_the_host(tmp_path, monkeypatch, version, unlimited, where):
    membership, controller, limit, usage = version
    folder = tmp_path / controller / where
    folder.mkdir(parents=True, exist_ok=True)
    (tmp_path / "membership").write_text(membership)
    (folder / usage).write_text("700\n")
    (folder / "memory.stat").write_text(STATS)
    monkeypatch.setattr(free_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(free_memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=9000))
    for text, free in ((unlimited, 9000), ("1000", 500)):
        (folder / limit).write_text(f"{text}\n")
        assert free_memory.free_on_host() == free
