"""Joining the job's process group on this rank's own device, under any of DeepSpeed's launchers."""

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

_MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK")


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
    # mpirun starts its daemons through srun, and srun can set PMI's variables. So a task is Slurm's own only if MPI
    # counts no other number of them.
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS")
    is_slurm_task = tasks and "OMPI_COMM_WORLD_RANK" not in os.environ and os.environ.get("PMI_SIZE", tasks) == tasks
    if is_slurm_task:
        _ask_slurm(port)
    elif any(name in os.environ for name in _MPI_RANKS):
        _ask_mpi(port)
    else:
        raise RuntimeError("No process group is running. Start the program with `deepspeed your_script.py`.")


def _ask_mpi(port: int) -> None:
    try:
        deepspeed.comm.mpi_discovery(port, verbose=False)
    except ImportError as error:
        raise ValueError(f"Under an MPI launcher, DeepSpeed needs mpi4py ({error}). Install it with pip.") from None


def _ask_slurm(port: int) -> None:
    """DeepSpeed would ask MPI, which takes each task for a job of its own unless srun was told to set MPI up."""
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
