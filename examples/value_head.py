"""A language model with a value head: deepspeed --num_gpus 2 examples/value_head.py"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import deepspeed_alst

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--config", default="ds_configs/two_cpu_ranks.json")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--local_rank")
args = parser.parse_args()


class WithValueHead(torch.nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.lm, self.value = lm, torch.nn.Linear(lm.config.hidden_size, 1)

    def forward(self, input_ids):
        last = self.lm.config.num_hidden_layers - 1  # Only the states that are asked for are gathered.
        output = self.lm(input_ids=input_ids, labels=input_ids, output_hidden_states=[last])
        return output.loss, self.value(output.hidden_states[last])[..., 0]


model = WithValueHead(AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")).train()
engine = deepspeed_alst.initialize(model=model, model_parameters=model.parameters(), config=args.config)[0]

ids = AutoTokenizer.from_pretrained(args.model)("One, two, three, and done.", return_tensors="pt")["input_ids"]
returns = 0.9 ** torch.arange(ids.shape[1], device=engine.device).flip(0)  # a reward of 1 at the end, discounted
for _ in range(args.steps):
    language_loss, values = engine(ids)
    loss = language_loss + (values - returns).square().mean()
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"loss {loss.item():.4f}")
