"""Trains with direct preference optimization (DPO), using `token_logprobs` and a prepared reference model.

Launch it on two GPUs or two CPU ranks:

    deepspeed --num_gpus 2 examples/dpo.py
"""

import argparse

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import deepspeed_alst

PAIRS = [
    {
        "prompt": "What is the capital of France?",
        "chosen": "Paris.",
        "rejected": "Well, that is an interesting question. It is Paris.",
    },
    {"prompt": "What is 2 + 3?", "chosen": "5.", "rejected": "Let me think about that for a moment. It is 5."},
]

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--config", default="ds_configs/two_cpu_ranks.json")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--beta", type=float, default=0.1)
parser.add_argument("--local_rank", help="set by the launcher")
args = parser.parse_args()


def encode(pair, tokenizer):
    """Returns a batch of two rows, the chosen chat and the rejected one, with labels on the answers only."""
    prompt = [{"role": "user", "content": pair["prompt"]}]
    chats = [[*prompt, {"role": "assistant", "content": pair[answer]}] for answer in ("chosen", "rejected")]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    prompt_length = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    batch["labels"][:, :prompt_length] = -100
    return batch


tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32").train()
engine, _, _, _ = deepspeed_alst.initialize(model=model, model_parameters=model.parameters(), config=args.config)
# The reference model is sharded too. It is not trained, so it needs no engine.
reference = AutoModelForCausalLM.from_pretrained(args.model, dtype=model.dtype).to(engine.device)
deepspeed_alst.prepare(reference, args.config)

# A replica is a group of ranks that share each sequence, so all ranks of a replica must take the same pair.
replica = engine.mpu.get_data_parallel_rank()
replica_count = engine.mpu.get_data_parallel_world_size()
for step in range(args.steps):
    pair = PAIRS[(step * replica_count + replica) % len(PAIRS)]
    batch = encode(pair, tokenizer)
    with torch.no_grad():
        reference_logprobs = deepspeed_alst.token_logprobs(reference, **batch)
    logprobs = deepspeed_alst.token_logprobs(engine, **batch)
    chosen, rejected = (logprobs - reference_logprobs).sum(dim=1)
    loss = -F.logsigmoid(args.beta * (chosen - rejected))
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"loss {loss.item():.4f}")
