"""Trains with TRL's `DPOTrainer`, which `SequenceParallelMixin` makes sequence-parallel.

Launch it on two GPUs or two CPU ranks:

    deepspeed --num_gpus 2 examples/trl_dpo.py
"""

import argparse

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from deepspeed_alst import SequenceParallelMixin

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--config", default="examples/trainer.json")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--local_rank", help="set by the launcher")
args = parser.parse_args()


class LongDPOTrainer(SequenceParallelMixin, DPOTrainer):
    """This is TRL's trainer with sequence parallelism. The mixin must come first among the bases."""


pairs = Dataset.from_list([{"prompt": "2 + 3 is", "chosen": " 5.", "rejected": " about 6."}] * 64)
arguments = DPOConfig(
    "runs/dpo",
    deepspeed=args.config,
    max_length=None,  # TRL would otherwise truncate long pairs.
    per_device_train_batch_size=1,
    learning_rate=1e-5,
    max_steps=args.steps,
    logging_steps=1,
    save_strategy="no",
    bf16=False,
)
LongDPOTrainer(args.model, args=arguments, train_dataset=pairs).train()
