"""`deepspeed --module deepspeed_alst.train`."""

import functools
import os
import re
import signal
import sys
import time
import warnings

from deepspeed_alst.atomic import DISK_FULL
from deepspeed_alst.train.arguments import parse


def main() -> None:
    args = parse()
    # Until training starts there is nothing to save. The launcher's SIGTERM follows at once.
    signal.signal(signal.SIGINT, functools.partial(_leave, os.getpid()))
    # Imported after parsing, so that --help and wrong flags answer at once.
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
    try:
        start_distributed()
        neighbours = ranks_on_this_node(world_group())
        if "OMP_NUM_THREADS" not in os.environ:  # Each rank would otherwise start a thread for every core.
            torch.set_num_threads(max(torch.get_num_threads() // neighbours, 1))
        train(args)
    except (ValueError, OSError, FloatingPointError) as error:
        if DISK_FULL in str(error) and int(os.environ.get("LOCAL_RANK", 0)):
            time.sleep(5)  # All ranks know of it, and the launcher kills the one that reports once another fails.
            sys.exit(1)
        sys.exit(f"\nerror on rank {_rank()}: {error}")
    except RuntimeError as error:
        if not re.search("by peer|Broken pipe|remote process exited|No process group", str(error)):
            raise
        lost = "another rank has died or cannot be reached. Add --resume to go on from the last checkpoint. "
        sys.exit(f"\nerror on rank {_rank()}: {lost * torch.distributed.is_initialized()}{error}")
    torch.distributed.destroy_process_group()


def _rank() -> int:
    return int(os.environ.get("RANK", 0))


def _leave(main_process: int, *details: object) -> None:
    if os.getpid() == main_process and not _rank():
        os.write(2, b"\nStopped by Ctrl-C before training. Run the same command to start again.\n")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
