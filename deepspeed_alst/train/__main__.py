"""Runs one rank of `deepspeed --module deepspeed_alst.train`, and turns the errors that a user can mend into a line."""

import argparse
import functools
import os
import re
import signal
import sys
import time
import warnings
from typing import NoReturn

from deepspeed_alst.atomic import DISK_FULL
from deepspeed_alst.train.arguments import parse

_CONNECTION_ERRORS = re.compile("by peer|Broken pipe|remote process exited|No process group")


def main() -> None:
    args = parse()
    # Until training starts there is nothing to save, so Ctrl-C ends the rank. The launcher's SIGTERM follows at once.
    signal.signal(signal.SIGINT, functools.partial(_die_of_ctrl_c, os.getpid()))
    # The libraries are imported after parsing, so that --help and a wrong flag are answered at once.
    import torch

    try:
        _join_job_and_train(args)
    except (ValueError, OSError, FloatingPointError) as error:
        if DISK_FULL in str(error) and int(os.environ.get("LOCAL_RANK", 0)) != 0:
            # Every rank has this error, and only each node's first rank reports it. The others wait, because the
            # launcher would kill that rank as soon as one of them fails.
            time.sleep(5)
            sys.exit(1)
        _exit_with(str(error))
    except RuntimeError as error:
        if not _CONNECTION_ERRORS.search(str(error)):
            raise
        if not torch.distributed.is_initialized():
            _exit_with(str(error))
        _exit_with(
            f"another rank has died or cannot be reached. Add --resume to go on from the last checkpoint. {error}"
        )
    torch.distributed.destroy_process_group()


def _join_job_and_train(args: argparse.Namespace) -> None:
    import torch
    import transformers

    from deepspeed_alst.parallel.groups import world_group
    from deepspeed_alst.parallel.launch import ranks_on_this_node, start_distributed
    from deepspeed_alst.train.loop import train
    from deepspeed_alst.upstream.deepspeed import skip_inference_op

    transformers.logging.disable_progress_bar()
    # DeepSpeed calls collectives by names that torch has deprecated, which a user can do nothing about.
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
    skip_inference_op()
    start_distributed()
    ranks_on_node = ranks_on_this_node(world_group())
    if "OMP_NUM_THREADS" not in os.environ:  # Each rank would otherwise start a thread for every core.
        torch.set_num_threads(max(torch.get_num_threads() // ranks_on_node, 1))
    train(args)


def _rank() -> int:
    return int(os.environ.get("RANK", 0))


def _exit_with(message: str) -> NoReturn:
    sys.exit(f"\nerror on rank {_rank()}: {message}")


def _die_of_ctrl_c(rank_pid: int, *signal_details: object) -> None:
    """Ends the process without a traceback. Worker processes inherit this handler, so only rank 0 itself prints."""
    if os.getpid() == rank_pid and _rank() == 0:
        os.write(2, b"\nStopped by Ctrl-C before training. Run the same command to start again.\n")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
