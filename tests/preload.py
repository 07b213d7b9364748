"""The server that the test ranks are forked from imports this module."""

import gc
import importlib
import os

# The libraries read these when they are imported.
os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")

for module in ("tests.harness", "deepspeed_alst.train.loop", "peft", "transformers.trainer"):
    importlib.import_module(module)

gc.freeze()  # A collection in a rank would copy every page that holds these objects.
