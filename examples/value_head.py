"""Trains a language model together with a value head, inside a module of your own.

`initialize` gets the outer module, so the value head's gradient is exact too. Launch it on two GPUs or two CPU ranks:

    deepspeed --num_gpus 2 examples/value_head.py
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import deepspeed_alst

DISCOUNT = 0.9

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--config", default="ds_configs/two_cpu_ranks.json")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--local_rank", help="set by the launcher")
args = parser.parse_args()


class WithValueHead(torch.nn.Module):
    def __init__(self, language_model):
        super().__init__()
        self.language_model = language_model
        self.value_head = torch.nn.Linear(language_model.config.hidden_size, 1)

    def forward(self, input_ids):
        """Returns the language model's loss, and a value for each token, `[batch, seq]`."""
        last_layer = self.language_model.config.num_hidden_layers - 1
        # The ranks gather only the hidden states that are asked for.
        output = self.language_model(input_ids=input_ids, labels=input_ids, output_hidden_states=[last_layer])
        values = self.value_head(output.hidden_states[last_layer]).squeeze(-1)
        return output.loss, values


model = WithValueHead(AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")).train()
engine, _, _, _ = deepspeed_alst.initialize(model=model, model_parameters=model.parameters(), config=args.config)

tokenizer = AutoTokenizer.from_pretrained(args.model)
input_ids = tokenizer("One, two, three, and done.", return_tensors="pt").input_ids
# The only reward is 1 at the last token, and each earlier token's return is that reward, discounted.
distances_to_end = torch.arange(input_ids.shape[1], device=engine.device).flip(0)
returns = DISCOUNT**distances_to_end
for _ in range(args.steps):
    language_loss, values = engine(input_ids)
    loss = language_loss + (values - returns).square().mean()
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"loss {loss.item():.4f}")
