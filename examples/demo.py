"""Fine-tunes SmolLM2-135M with the training command, on the source of Python's `textwrap` module.

The demo uses two GPUs if the machine has them, and two CPU ranks otherwise. Launch it with:

    make demo
"""

import json
import os
import shlex
import statistics
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import torch

environment = dict(os.environ)
if torch.cuda.device_count() >= 2:
    config = "ds_configs/two_gpus.json"
else:
    config = "ds_configs/two_cpu_ranks.json"
    environment["DS_ACCELERATOR"] = "cpu"  # DeepSpeed would otherwise choose a single GPU over the CPU.

output_dir = Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
command = ["deepspeed", "--num_gpus", "2", "--module", "deepspeed_alst.train", "--deepspeed_config", config]
command += ["--model", "HuggingFaceTB/SmolLM2-135M", "--data", textwrap.__file__]
command += ["--max-length", "1024", "--steps", "15", "--output-dir", str(output_dir)]
print(shlex.join(command), flush=True)
if subprocess.run(command, env=environment).returncode != 0:
    sys.exit(1)

metrics = (output_dir / "metrics.jsonl").read_text().splitlines()
losses = [json.loads(line)["loss"] for line in metrics]
early_loss = statistics.mean(losses[:5])
late_loss = statistics.mean(losses[-5:])
print(f"Mean loss of the first five steps: {early_loss:.2f}. Of the last five: {late_loss:.2f}.")
