"""Joins the job's process group on this rank's own device, under any of DeepSpeed's launchers."""

import os
import socket
import subprocess
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.constants import TORCH_DISTRIBUTED_DEFAULT_PORT

from deepspeed_alst.parallel.collectives import gather_objects
from deepspeed_alst.parallel.groups import Group

_MPI_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK")


def start_distributed(**options: Any) -> None:
    """Selects this rank's device and joins the process group. `options` are those of `deepspeed.init_distributed`."""
    if not torch.distributed.is_initialized() and "RANK" not in os.environ:
        _discover_rank(options.get("distributed_port", TORCH_DISTRIBUTED_DEFAULT_PORT))
    # MPI and Slurm do not set LOCAL_RANK themselves, so the device is known only now.
    get_accelerator().set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if not deepspeed.comm.is_initialized():
        deepspeed.init_distributed(**options)


def ranks_on_this_node(world: Group) -> int:
    """Counts the ranks that share this rank's host memory and disk. All ranks must call it."""
    hosts = gather_objects(socket.gethostname(), world)
    return hosts.count(hosts[world.rank])


def _discover_rank(port: int) -> None:
    """Sets the variables that DeepSpeed's default launcher would have set."""
    if _is_slurm_task():
        _discover_from_slurm(port)
    elif any(name in os.environ for name in _MPI_RANK_VARIABLES):
        _discover_from_mpi(port)
    else:
        raise RuntimeError("No process group is running. Start the program with `deepspeed your_script.py`.")


def _is_slurm_task() -> bool:
    """Tells whether srun itself started this process as a rank.

    mpirun starts its daemons through srun, so its ranks inherit Slurm's variables. And srun can set PMI's variables. So
    a process is Slurm's own task only if MPI does not count a different number of ranks.
    """
    task_count = os.environ.get("SLURM_STEP_NUM_TASKS")
    if not task_count or "OMPI_COMM_WORLD_RANK" in os.environ:
        return False
    return os.environ.get("PMI_SIZE", task_count) == task_count


def _discover_from_mpi(port: int) -> None:
    try:
        deepspeed.comm.mpi_discovery(port, verbose=False)
    except ImportError as error:
        raise ValueError(f"Under an MPI launcher, DeepSpeed needs mpi4py ({error}). Install it with pip.") from None


def _discover_from_slurm(port: int) -> None:
    """Sets the launcher's variables from Slurm's.

    DeepSpeed would ask MPI, which takes each task for a job of its own unless srun was told to set MPI up.
    """
    has_own_card = get_accelerator().device_count() == 1  # as with --gpus-per-task=1
    os.environ["RANK"] = os.environ["SLURM_PROCID"]
    os.environ["WORLD_SIZE"] = os.environ["SLURM_STEP_NUM_TASKS"]
    os.environ["LOCAL_RANK"] = "0" if has_own_card else os.environ["SLURM_LOCALID"]
    os.environ.setdefault("MASTER_PORT", str(port))
    if "MASTER_ADDR" not in os.environ:
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        try:
            os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
        except (OSError, subprocess.CalledProcessError) as error:
            raise ValueError(f"scontrol did not list the nodes ({error}). Set MASTER_ADDR to the first one.") from None
