"""Trains a reward model, a sequence classifier with one score, to prefer one answer to another.

Launch it on two GPUs or two CPU ranks:

    deepspeed --num_gpus 2 examples/reward.py
"""

import argparse

import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import deepspeed_alst

CHOSEN = "2 + 3 is 5."
REJECTED = "2 + 3 is, I think, about 6."

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--config", default="ds_configs/two_cpu_ranks.json")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--local_rank", help="set by the launcher")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForSequenceClassification.from_pretrained(
    args.model, dtype="float32", num_labels=1, pad_token_id=tokenizer.pad_token_id
).train()
engine, _, _, _ = deepspeed_alst.initialize(model=model, model_parameters=model.parameters(), config=args.config)

batch = tokenizer([CHOSEN, REJECTED], padding=True, return_tensors="pt")
for _ in range(args.steps):
    chosen_score, rejected_score = engine(**batch).logits[:, 0]
    loss = -F.logsigmoid(chosen_score - rejected_score)
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"loss {loss.item():.4f}")
