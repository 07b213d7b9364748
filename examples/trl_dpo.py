"""TRL's DPOTrainer, on GPUs: deepspeed --num_gpus 2 examples/trl_dpo.py"""

import argparse

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from deepspeed_alst import SequenceParallelMixin

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--config", default="examples/trainer.json")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--local_rank")
args = parser.parse_args()


class LongDPOTrainer(SequenceParallelMixin, DPOTrainer):
    pass


pairs = Dataset.from_list([{"prompt": "2 + 3 is", "chosen": " 5.", "rejected": " about 6."}] * 64)
options = {"max_length": None, "max_steps": args.steps, "logging_steps": 1, "save_strategy": "no"}
config = DPOConfig("runs/dpo", deepspeed=args.config, per_device_train_batch_size=1, bf16=False, **options)
LongDPOTrainer(args.model, args=config, train_dataset=pairs).train()
