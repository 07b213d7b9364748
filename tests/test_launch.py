"""Ranks find their place and their card under MPI's and Slurm's launchers."""

import os
import subprocess
import sys
from unittest import mock

import deepspeed
import pytest
from deepspeed.accelerator import get_accelerator

from deepspeed_alst.parallel import launch
from deepspeed_alst.parallel.groups import world_group
from deepspeed_alst.verifier.ranks import free_port
from tests.commands import flags, metrics, run

SLURM = {"SLURM_PROCID": "11", "SLURM_LOCALID": "3", "SLURM_STEP_NUM_TASKS": "12", "SLURM_STEP_NODELIST": "gpu[1-2]"}
DAEMON = {"SLURM_PROCID": "1", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "2"}  # what mpirun's children inherit


def started(variables, cards=8):
    """Returns the environment at the time that the group is joined, with the card that was selected by then."""
    seen = {}

    def discover(port, verbose):
        os.environ.update(RANK="7", LOCAL_RANK="5")

    with (
        mock.patch.dict(os.environ, variables, clear=True),
        mock.patch("torch.distributed.is_initialized", lambda: False),
        mock.patch.multiple(deepspeed.comm, is_initialized=lambda: False, mpi_discovery=discover),
        mock.patch.object(deepspeed, "init_distributed", lambda: seen.update(os.environ)),
        mock.patch.object(get_accelerator(), "set_device", lambda card: os.environ.update(CARD=str(card))),
        mock.patch.object(get_accelerator(), "device_count", lambda: cards),
        mock.patch("subprocess.check_output", lambda command, text: "gpu1\ngpu2\n"),
    ):
        launch.start_distributed()
    return seen


@pytest.mark.parametrize(
    ("variables", "rank", "card"),
    [
        ({"RANK": "9", "LOCAL_RANK": "1", **DAEMON}, "9", "1"),
        ({"OMPI_COMM_WORLD_RANK": "7"}, "7", "5"),
        ({"OMPI_COMM_WORLD_RANK": "7", **DAEMON}, "7", "5"),
        ({"MV2_COMM_WORLD_RANK": "7"}, "7", "5"),
        ({"PMI_RANK": "7", "PMI_SIZE": "16", **DAEMON}, "7", "5"),
        (SLURM, "11", "3"),
        ({**SLURM, "PMI_RANK": "11", "PMI_SIZE": "12"}, "11", "3"),
    ],
    ids=["deepspeed", "openmpi", "openmpi in slurm", "mvapich", "mpich in slurm", "srun", "srun with pmi"],
)
def test_the_card_is_selected_before_the_group_is_joined(variables, rank, card):
    seen = started(variables)
    assert (seen["RANK"], seen["CARD"]) == (rank, card)


def test_slurm_tasks_meet_on_the_first_node_and_may_see_one_card_each():
    seen = started(SLURM, cards=1)
    assert (seen["MASTER_ADDR"], seen["WORLD_SIZE"], seen["CARD"]) == ("gpu1", "12", "0")
    assert started({**SLURM, "MASTER_ADDR": "head"})["MASTER_ADDR"] == "head"


def test_a_batch_script_without_srun_is_no_job():
    with pytest.raises(RuntimeError, match="No process group is running"):
        started({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"})


def test_mpi_without_mpi4py_names_the_cure():
    with mock.patch.dict(sys.modules, mpi4py=None), pytest.raises(ValueError, match="needs mpi4py"):
        launch._discover_from_mpi(free_port())


def _count_ranks_on_node(hosts):
    world = world_group()
    with mock.patch("socket.gethostname", lambda: hosts[world.rank]):
        return launch.ranks_on_this_node(world)


def test_nodes_of_unequal_size_count_their_own_ranks(ranks):
    assert ranks(4).run(_count_ranks_on_node, hosts="aaab") == [3, 3, 3, 1]


@pytest.mark.extended
def test_the_command_trains_as_slurm_tasks(ranks, tmp_path):
    command = [sys.executable, "-m", "deepspeed_alst.train", *flags(tmp_path, "tasks", steps=2)]
    shared = {**os.environ, "SLURM_STEP_NUM_TASKS": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    tasks = [subprocess.Popen(command, env={**shared, "SLURM_PROCID": rank, "SLURM_LOCALID": rank}) for rank in "01"]
    assert [task.wait(200) for task in tasks] == [0, 0]
    ranks(2).run(run, flags(tmp_path, "pool", steps=2))
    assert metrics(tmp_path / "tasks") == pytest.approx(metrics(tmp_path / "pool"), rel=1e-6)
