"""Trains with TRL's `GRPOTrainer` on a long prompt, rewarding short answers that name the right thing.

The ranks read each prompt together, once for all of its answers. Launch it on two GPUs or two CPU ranks:

    deepspeed --num_gpus 2 examples/trl_grpo.py
"""

import argparse
import random

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from deepspeed_alst import SequenceParallelMixin

THINGS = ["lamp", "piano", "ladder", "mirror", "clock", "kettle", "bicycle", "carpet", "hammer", "violin"]

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--config", default="examples/trainer.json")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--rooms", type=int, default=80, help="lines in a prompt, of about nine tokens each")
parser.add_argument("--local_rank", help="set by the launcher")
args = parser.parse_args()


class LongGRPOTrainer(SequenceParallelMixin, GRPOTrainer):
    """This is TRL's trainer with sequence parallelism. The mixin must come first among the bases."""


def new_question(rng):
    """Returns an inventory of rooms, in one of which a key lies under something, with a question about that."""
    lines = [f"Room {number} has a {rng.choice(THINGS)}." for number in range(1, args.rooms)]
    thing = rng.choice(THINGS)
    lines.insert(rng.randrange(len(lines)), f"The key is under the {thing}.")
    text = "\n".join([*lines, "What is the key under? Answer in one word."])
    return {"prompt": [{"role": "user", "content": text}], "thing": thing}


def right_and_short(completions, completion_ids, thing, **other_columns):
    """Gives a point for naming the thing, and takes a tenth of a point for each token."""
    rows = zip(completions, completion_ids, thing, strict=True)
    return [(wanted in messages[0]["content"].lower()) - len(ids) / 10 for messages, ids, wanted in rows]


rng = random.Random(0)
questions = Dataset.from_list([new_question(rng) for _ in range(64)])
arguments = GRPOConfig(
    "runs/grpo",
    deepspeed=args.config,
    num_generations=8,
    per_device_train_batch_size=8,  # A micro-batch then has all answers to one prompt, which is computed once.
    max_completion_length=12,
    learning_rate=2e-5,
    max_steps=args.steps,
    logging_steps=1,
    save_strategy="no",
    bf16=False,
)
LongGRPOTrainer(args.model, right_and_short, args=arguments, train_dataset=questions).train()
