"""Saving and resuming runs of the training command."""

import json
import resource
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.commands import flags, metrics, run
from tests.harness import fails_everywhere


@pytest.mark.parametrize("stage", [*(pytest.param(stage, marks=pytest.mark.extended) for stage in (0, 2)), 3])
def test_resume_at_other_sizes(ranks, tmp_path, stage):
    ranks(2).run(run, flags(tmp_path, "unbroken", stage=stage))
    ranks(2).run(run, flags(tmp_path, "half", "--save-every=1", stage=stage, steps=3))
    assert sorted(path.name for path in (tmp_path / "half/checkpoints").iterdir()) == ["step-2", "step-3"]
    for world, size in ((2, 2), (2, 1), (4, 4)):
        name = f"resumed-{size}"
        shutil.copytree(tmp_path / "half", tmp_path / name)
        ranks(world).run(run, flags(tmp_path, name, "--resume", size=size, stage=stage))
        assert metrics(tmp_path / name) == pytest.approx(
            metrics(tmp_path / "unbroken"), rel=0 if size == 2 else 1e-4, abs=0
        )
        assert metrics(tmp_path / name, "learning_rate") == metrics(tmp_path / "unbroken", "learning_rate")


def test_runs_are_not_overwritten_or_mixed(ranks, tmp_path):
    pool, state = ranks(2), tmp_path / "run/checkpoints/step-2/run_state.json"
    pool.run(run, flags(tmp_path, "run", "--save-every=2", steps=2))
    before, saved = metrics(tmp_path / "run"), json.loads(state.read_text())
    assert saved["version"] == saved["first_version"] == 5
    fails_everywhere(pool, "already holds a run", run, flags(tmp_path, "run"))
    fails_everywhere(pool, "--seed was 0 and is now 1", run, flags(tmp_path, "run", "--resume", "--seed=1"))
    fails_everywhere(pool, "already at step 2", run, flags(tmp_path, "run", "--resume", steps=1))
    (tmp_path / "data.jsonl").write_text('{"input_ids": [1, 2, 3]}')
    fails_everywhere(pool, "checksum of --data", run, flags(tmp_path, "run", "--resume"))
    state.write_text(json.dumps({**saved, "version": 6}))
    fails_everywhere(pool, "format version 6", run, flags(tmp_path, "run", "--resume"))
    shutil.rmtree(tmp_path / "run/checkpoints")
    fails_everywhere(pool, "finished run", run, flags(tmp_path, "run", "--resume"))
    assert metrics(tmp_path / "run") == before


def test_a_changed_rate_is_applied_and_another_model_is_refused(ranks, tmp_path):
    def argv(name, rate, steps, *more, kind="AdamW"):
        top = {"scheduler": None, "optimizer": {"type": kind, "params": {"lr": rate, "torch_adam": True}}}
        return flags(tmp_path, name, "--resume", "--save-every=9", *more, steps=steps, top=top)

    ranks(2).run(run, argv("run", 3e-3, 2))
    shutil.copytree(tmp_path / "run", tmp_path / "same")
    ranks(2).run(run, argv("same", 3e-3, 3))
    shutil.copytree(tmp_path / "model", tmp_path / "moved")
    before = load_file(tmp_path / "run/final/model.safetensors")
    assert "change lr 0.003 to 0.001" in ranks(2).run(run, argv("run", 1e-3, 3, f"--model={tmp_path / 'moved'}"))[0]
    assert metrics(tmp_path / "run", "learning_rate") == [3e-3, 3e-3, 1e-3]
    slow, fast = (load_file(tmp_path / name / "final/model.safetensors") for name in ("run", "same"))
    for name, value in before.items():
        assert (3 * (slow[name] - value)).flatten().tolist() == pytest.approx(
            (fast[name] - value).flatten().tolist(), abs=1e-6
        )

    fails_everywhere(ranks(2), "optimizer.type was 'adamw'", run, argv("run", 1e-3, 4, kind="Adam"))
    save_file(before, tmp_path / "model/model.safetensors")
    fails_everywhere(ranks(2), "weights of --model was", run, argv("run", 1e-3, 4))


def _final_weights(folder):
    saved = load_file(folder / "final/model.safetensors")
    return torch.cat([saved[name].flatten() for name in sorted(saved)])


def test_changed_clipping_is_applied(ranks, tmp_path):
    def weights_after(steps, clipping):
        top = {"scheduler": None, "optimizer": {"type": "SGD", "params": {"lr": 1}}, "gradient_clipping": clipping}
        output = ranks(2).run(run, flags(tmp_path, "run", "--resume", "--save-every=9", steps=steps, top=top))[0]
        return _final_weights(tmp_path / "run"), output

    (before, _), (after, output) = weights_after(1, 0.1), weights_after(2, 0.01)
    assert (after - before).norm().item() == pytest.approx(0.01, rel=1e-3)
    assert "gradient_clipping 0.1 to 0.01" in output


@pytest.mark.parametrize("stage", [2, 3])
def test_a_schedule_of_torch_s_runs_and_resumes(ranks, tmp_path, stage):
    schedule = {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}}
    top = {"scheduler": schedule, "optimizer": {"type": "SGD", "params": {"lr": 1}}, "gradient_clipping": 0.01}
    ends = []
    for steps in (2, 3):
        ranks(2).run(run, flags(tmp_path, "run", "--resume", "--save-every=9", stage=stage, steps=steps, top=top))
        ends.append(_final_weights(tmp_path / "run"))
    assert metrics(tmp_path / "run", "learning_rate") == [1, 0.5, 0.25]
    assert (ends[1] - ends[0]).norm().item() == pytest.approx(0.25 * 0.01, rel=1e-3)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(ranks, tmp_path):
    def flip(path):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)

    optimizer = "engine/zero_pp_rank_1_mp_rank_00_optim_states.pt"
    harms = {
        "cut": (optimizer, lambda path: path.write_bytes(path.read_bytes()[:999])),
        "flipped": ("engine/mp_rank_00_model_states.pt", flip),
        "missing": (optimizer, lambda path: path.unlink()),
        "empty": ("run_state.json", lambda path: path.write_text("")),
    }
    ranks(2).run(run, flags(tmp_path, "whole", "--save-every=1", steps=3))
    for name, (file, harm) in harms.items():
        checkpoints = shutil.copytree(tmp_path / "whole", tmp_path / name) / "checkpoints"
        harm(checkpoints / "step-3" / file)
        output = ranks(2).run(run, flags(tmp_path, name, "--resume", "--save-every=1", steps=3))[0]
        assert "step-3 is damaged" in output and "Resuming after step 2." in output
        assert metrics(tmp_path / name) == metrics(tmp_path / "whole")
        assert sorted(path.name for path in checkpoints.iterdir()) == ["step-2", "step-3", "step-3.damaged"]
    for step in (2, 3):
        harm(checkpoints / f"step-{step}" / file)
    fails_everywhere(ranks(2), "No checkpoint is whole", run, flags(tmp_path, name, "--resume"))


def _run_with_little_room(argv, limits):
    """A limit on the size of files fails a write halfway, as a full disk does."""
    handler, before = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limits[torch.distributed.get_rank()] or before[0], before[1]))
    try:
        run(argv)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_stops_every_rank_and_loses_nothing(ranks, tmp_path):
    def fails(limits, *more):
        argv = flags(tmp_path, "run", "--resume", *more, steps=2)
        fails_everywhere(ranks(2), "The disk is full", _run_with_little_room, argv, limits)
        assert not [*tmp_path.glob("run/**/*.partial"), *tmp_path.glob("run/checkpoints/saving")]

    fails([1000, 1000])  # while tokenizing
    ranks(2).run(run, flags(tmp_path, "run", "--resume", "--save-every=1", steps=1))
    fails([None, 20_000], "--save-every=1")  # in one rank's part of a checkpoint
    fails([20_000, None])  # in the final model
    ranks(2).run(run, flags(tmp_path, "run", "--resume", steps=2))
    ranks(2).run(run, flags(tmp_path, "unbroken", steps=2))
    assert metrics(tmp_path / "run") == metrics(tmp_path / "unbroken")
