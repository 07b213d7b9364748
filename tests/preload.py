"""The server that the test ranks are forked from imports this module."""

import gc
import importlib
import os

# The libraries read these when they are imported.
os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")

# Each rank would otherwise import these itself. DeepSpeed's first engine takes seconds to import Muon and Inductor.
MODULES = (
    "tests.harness",
    "deepspeed_alst.train.loop",
    "deepspeed_alst.integrations.trainer",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "peft",
    "trl.trainer.dpo_trainer",
    "trl.trainer.grpo_trainer",
    *(f"transformers.models.{family}.modeling_{family}" for family in ("llama", "qwen3_next", "qwen3_vl", "gemma3")),
)
for module in MODULES:
    importlib.import_module(module)

gc.freeze()  # A collection in a rank would copy every page that holds these objects.
