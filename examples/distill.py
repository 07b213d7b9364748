"""Distilling a model into its first half: deepspeed --num_gpus 2 examples/distill.py"""

import argparse

import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import deepspeed_alst

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--config", default="ds_configs/two_cpu_ranks.json")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--local_rank")
args = parser.parse_args()

teacher = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
half = teacher.config.num_hidden_layers // 2
student = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32", num_hidden_layers=half).train()
engine = deepspeed_alst.initialize(model=student, model_parameters=student.parameters(), config=args.config)[0]
deepspeed_alst.prepare(teacher.to(engine.device, student.dtype), args.config)


def kl(logits, labels, teacher_logits):
    """It sees a tile of tokens at a time."""
    return F.kl_div(logits.log_softmax(-1), teacher_logits.log_softmax(-1), reduction="none", log_target=True).sum(-1)


batch = AutoTokenizer.from_pretrained(args.model)(
    "The river rises in the hills, and runs to the sea.", return_tensors="pt"
)
for _ in range(args.steps):
    loss = deepspeed_alst.token_losses(engine, kl, teacher, **batch)[:, 1:].mean()
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"loss {loss.item():.4f}")
