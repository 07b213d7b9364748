"""Distills a model into a copy of its first half, with `token_losses` and a teacher.

Launch it on two GPUs or two CPU ranks:

    deepspeed --num_gpus 2 examples/distill.py
"""

import argparse

import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import deepspeed_alst

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--config", default="ds_configs/two_cpu_ranks.json")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--local_rank", help="set by the launcher")
args = parser.parse_args()


def kl_divergence(logits, labels, teacher_logits):
    """Returns KL(teacher || student) for each token of one tile. Both logits are `[tokens, vocabulary]`."""
    student_logprobs = logits.log_softmax(-1)
    teacher_logprobs = teacher_logits.log_softmax(-1)
    return F.kl_div(student_logprobs, teacher_logprobs, reduction="none", log_target=True).sum(-1)


teacher = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
student_layers = teacher.config.num_hidden_layers // 2
student = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32", num_hidden_layers=student_layers).train()
engine, _, _, _ = deepspeed_alst.initialize(model=student, model_parameters=student.parameters(), config=args.config)
# The teacher is sharded like the student. It is not trained, so it needs no engine.
deepspeed_alst.prepare(teacher.to(engine.device, student.dtype), args.config)

tokenizer = AutoTokenizer.from_pretrained(args.model)
batch = tokenizer("The river rises in the hills, and runs to the sea.", return_tensors="pt")
for _ in range(args.steps):
    losses = deepspeed_alst.token_losses(engine, kl_divergence, teacher, **batch)
    loss = losses[:, 1:].mean()  # Nothing predicts the first token, so it has no loss.
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"loss {loss.item():.4f}")
