"""`make demo`: fine-tune SmolLM2-135M on a module of Python's own library, on two GPUs or else two CPU ranks."""

import json
import os
import shlex
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import torch

gpus = torch.cuda.device_count() >= 2
output = Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
command = [
    *("deepspeed", "--num_gpus", "2", "--module", "deepspeed_alst.train"),
    *("--deepspeed_config", f"ds_configs/{'two_gpus' if gpus else 'two_cpu_ranks'}.json"),
    *("--model", "HuggingFaceTB/SmolLM2-135M", "--data", textwrap.__file__),
    *("--max-length", "1024", "--steps", "15", "--output-dir", str(output)),
]
print(shlex.join(command), flush=True)
if subprocess.run(command, env=None if gpus else {**os.environ, "DS_ACCELERATOR": "cpu"}).returncode:
    sys.exit(1)
losses = [json.loads(line)["loss"] for line in (output / "metrics.jsonl").read_text().splitlines()]
print(f"Mean loss of the first five steps: {sum(losses[:5]) / 5:.2f}. Of the last five: {sum(losses[-5:]) / 5:.2f}.")
