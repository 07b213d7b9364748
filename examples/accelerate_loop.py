"""A plain accelerate loop, on GPUs: deepspeed --num_gpus 2 examples/accelerate_loop.py"""

import argparse

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from transformers import AutoModelForCausalLM, AutoTokenizer

import deepspeed_alst

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--config", default="examples/trainer.json")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--local_rank")
args = parser.parse_args()

accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=args.config))
deepspeed_alst.prepare_accelerator(accelerator)

model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32").train()
ids = AutoTokenizer.from_pretrained(args.model)("The river runs to the sea.", return_tensors="pt")["input_ids"][0]
loader = torch.utils.data.DataLoader([{"input_ids": ids, "labels": ids}] * args.steps * accelerator.num_processes)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-4), loader)
for batch in loader:
    with accelerator.accumulate(model):
        loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print(f"loss {loss.item():.4f}")
