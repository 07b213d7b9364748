"""Trains in a plain accelerate loop with one added call, `prepare_accelerator`.

Launch it on two GPUs or two CPU ranks:

    deepspeed --num_gpus 2 examples/accelerate_loop.py
"""

import argparse

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from transformers import AutoModelForCausalLM, AutoTokenizer

import deepspeed_alst

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--config", default="examples/trainer.json")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--local_rank", help="set by the launcher")
args = parser.parse_args()

accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=args.config))
# After this call, the accelerator counts the ranks that share a sequence as one process.
deepspeed_alst.prepare_accelerator(accelerator)

tokenizer = AutoTokenizer.from_pretrained(args.model)
token_ids = tokenizer("The river runs to the sea.", return_tensors="pt").input_ids[0]
rows = [{"input_ids": token_ids, "labels": token_ids} for _ in range(args.steps * accelerator.num_processes)]

model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32").train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(rows))
for batch in loader:
    with accelerator.accumulate(model):
        loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print(f"loss {loss.item():.4f}")
