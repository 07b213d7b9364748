"""Tests saving and resuming runs of the training command."""

import json
import resource
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

from deepspeed_alst.parallel.groups import world_group
from deepspeed_alst.train.checkpoints import Checkpoints
from tests.commands import flags, metrics, run
from tests.harness import fails_everywhere


@pytest.mark.parametrize(
    "stage", [pytest.param(0, marks=pytest.mark.extended), pytest.param(2, marks=pytest.mark.extended), 3]
)
def test_resume_at_other_sizes(ranks, tmp_path, stage):
    """Two steps follow the resume, because only the second loss shows the optimizer's state."""
    ranks(2).run(run, flags(tmp_path, "unbroken", "--save-every=1", "--keep-checkpoints=3", stage=stage, steps=4))
    assert _checkpoint_names(tmp_path / "unbroken") == ["step-2", "step-3", "step-4"]
    for world, size, tolerance in ((2, 2, 0), (2, 1, 1e-4), (4, 4, 1e-4)):
        resumed = shutil.copytree(tmp_path / "unbroken", tmp_path / f"resumed-{size}")
        for name in ("final", "checkpoints/step-3", "checkpoints/step-4"):
            shutil.rmtree(resumed / name)
        output = ranks(world).run(run, flags(tmp_path, resumed.name, "--resume", size=size, stage=stage, steps=4))[0]
        assert "Resuming after step 2." in output
        assert metrics(resumed) == pytest.approx(metrics(tmp_path / "unbroken"), rel=tolerance, abs=0)
        assert metrics(resumed, "learning_rate") == metrics(tmp_path / "unbroken", "learning_rate")


def _checkpoint_names(output_dir):
    return sorted(path.name for path in (output_dir / "checkpoints").iterdir())


def test_runs_are_not_overwritten_or_mixed(ranks, tmp_path):
    pool, state = ranks(2), tmp_path / "run/checkpoints/step-2/run_state.json"
    pool.run(run, flags(tmp_path, "run", "--save-every=2", steps=2))
    before, saved = metrics(tmp_path / "run"), json.loads(state.read_text())
    assert saved["version"] == saved["first_version"] == 6
    fails_everywhere(pool, "already holds a run", run, flags(tmp_path, "run"))
    fails_everywhere(pool, "--seed was 0 and is now 1", run, flags(tmp_path, "run", "--resume", "--seed=1"))
    fails_everywhere(pool, "already at step 2", run, flags(tmp_path, "run", "--resume", steps=1))
    (tmp_path / "data.jsonl").write_text('{"input_ids": [1, 2, 3]}')
    fails_everywhere(pool, "checksum of --data", run, flags(tmp_path, "run", "--resume"))
    state.write_text(json.dumps({**saved, "version": 7}))
    fails_everywhere(pool, "format version 7", run, flags(tmp_path, "run", "--resume"))
    shutil.rmtree(tmp_path / "run/checkpoints")
    fails_everywhere(pool, "finished run", run, flags(tmp_path, "run", "--resume"))
    assert metrics(tmp_path / "run") == before


def test_a_changed_rate_is_applied_and_another_model_is_refused(ranks, tmp_path):
    def argv(name, rate, steps, *extra_flags, kind="AdamW"):
        top = {"scheduler": None, "optimizer": {"type": kind, "params": {"lr": rate, "torch_adam": True}}}
        return flags(tmp_path, name, "--resume", "--save-every=9", *extra_flags, steps=steps, top=top)

    ranks(2).run(run, argv("run", 3e-3, 1))
    shutil.copytree(tmp_path / "run", tmp_path / "same")
    ranks(2).run(run, argv("same", 3e-3, 2))
    shutil.copytree(tmp_path / "model", tmp_path / "moved")
    before = load_file(tmp_path / "run/final/model.safetensors")
    assert "change lr 0.003 to 0.001" in ranks(2).run(run, argv("run", 1e-3, 2, f"--model={tmp_path / 'moved'}"))[0]
    assert metrics(tmp_path / "run", "learning_rate") == [3e-3, 1e-3]
    slow, fast = (load_file(tmp_path / name / "final/model.safetensors") for name in ("run", "same"))
    for name, value in before.items():
        assert (3 * (slow[name] - value)).flatten().tolist() == pytest.approx(
            (fast[name] - value).flatten().tolist(), abs=1e-6
        )

    fails_everywhere(ranks(2), "optimizer.type was 'adamw'", run, argv("run", 1e-3, 3, kind="Adam"))
    save_file(before, tmp_path / "model/model.safetensors")
    fails_everywhere(ranks(2), "weights of --model was", run, argv("run", 1e-3, 3))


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
    weights = []
    for steps in (2, 3):
        ranks(2).run(run, flags(tmp_path, "run", "--resume", "--save-every=9", stage=stage, steps=steps, top=top))
        weights.append(_final_weights(tmp_path / "run"))
    assert metrics(tmp_path / "run", "learning_rate") == [1, 0.5, 0.25]
    assert (weights[1] - weights[0]).norm().item() == pytest.approx(0.25 * 0.01, rel=1e-3)


def _cut_short(path):
    path.write_bytes(path.read_bytes()[:999])


def _flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def _latest(output_dir):
    state, faults = Checkpoints(output_dir, world_group(), keep=2).latest()
    return state.step, faults


def test_a_damaged_checkpoint_gives_way_to_the_one_before(ranks, tmp_path):
    optimizer_file = "engine/zero_pp_rank_1_mp_rank_00_optim_states.pt"
    harms = {
        "flipped": ("engine/mp_rank_00_model_states.pt", _flip_a_bit),
        "missing": (optimizer_file, lambda path: path.unlink()),
        "empty": ("run_state.json", lambda path: path.write_text("")),
        "cut": (optimizer_file, _cut_short),
    }
    ranks(2).run(run, flags(tmp_path, "whole", "--save-every=1", steps=3))
    for name, (file, harm) in harms.items():
        damaged = shutil.copytree(tmp_path / "whole", tmp_path / name)
        harm(damaged / "checkpoints/step-3" / file)
        for step, (fault,) in ranks(2).run(_latest, damaged):
            assert step == 2 and "step-3 is damaged" in fault

    argv = flags(tmp_path, "cut", "--resume", "--save-every=1", steps=3)
    output = ranks(2).run(run, argv)[0]
    assert "step-3 is damaged" in output and "Resuming after step 2." in output
    assert metrics(tmp_path / "cut") == metrics(tmp_path / "whole")
    assert _checkpoint_names(tmp_path / "cut") == ["step-2", "step-3", "step-3.damaged"]
    for step in (2, 3):
        _cut_short(tmp_path / f"cut/checkpoints/step-{step}" / optimizer_file)
    fails_everywhere(ranks(2), "No checkpoint is whole", run, argv)


def _run_with_little_room(argv, limits):
    """A limit on the size of files fails a write halfway, as a full disk does."""
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limits[torch.distributed.get_rank()] or soft_limit, hard_limit))
    try:
        run(argv)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_stops_every_rank_and_loses_nothing(ranks, tmp_path):
    def fails(limits, *extra_flags):
        argv = flags(tmp_path, "run", "--resume", *extra_flags, steps=2)
        fails_everywhere(ranks(2), "The disk is full", _run_with_little_room, argv, limits)
        assert not [*tmp_path.glob("run/**/*.partial"), *tmp_path.glob("run/checkpoints/saving")]

    fails([1000, 1000])  # while tokenizing
    ranks(2).run(run, flags(tmp_path, "run", "--resume", "--save-every=1", steps=1))
    fails([None, 20_000], "--save-every=1")  # in one rank's part of a checkpoint
    fails([20_000, None])  # in the final model
    ranks(2).run(run, flags(tmp_path, "run", "--resume", steps=2))
    ranks(2).run(run, flags(tmp_path, "unbroken", steps=2))
    assert metrics(tmp_path / "run") == metrics(tmp_path / "unbroken")
