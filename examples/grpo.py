"""Trains with group relative policy optimization (GRPO), rewarding short answers.

The prompts are short, so each rank samples its own rollouts. For long ones, use `deepspeed_alst.generate`. The ranks
then train on each other's rollouts in turn, and share each sequence. Launch it on two GPUs or two CPU ranks:

    deepspeed --num_gpus 2 examples/grpo.py
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import deepspeed_alst

PROMPTS = ["Name a colour.", "Name an animal."]

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--config", default="ds_configs/two_cpu_ranks.json")
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--samples", type=int, default=4, help="answers to each prompt")
parser.add_argument("--new-tokens", type=int, default=16, help="the most tokens in an answer")
parser.add_argument("--local_rank", help="set by the launcher")
args = parser.parse_args()


def roll_out(question, engine, tokenizer):
    """Samples answers to one question, and returns them as a batch with a reward for each row."""
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(engine.device)
    engine.eval()
    input_ids = engine.module.generate(
        **prompt, do_sample=True, top_k=0, num_return_sequences=args.samples, max_new_tokens=args.new_tokens
    )
    engine.train()

    prompt_length = prompt["input_ids"].shape[1]
    answers = input_ids[:, prompt_length:]
    is_end_token = (answers == tokenizer.eos_token_id).long()
    earlier_end_tokens = is_end_token.cumsum(dim=1) - is_end_token
    # Each answer is labelled up to and including its first end token. What follows that token is padding.
    labels = torch.full_like(input_ids, -100)
    labels[:, prompt_length:] = answers.masked_fill(earlier_end_tokens > 0, -100)

    texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
    rewards = torch.tensor([-float(len(text)) for text in texts])
    return {"input_ids": input_ids, "labels": labels, "rewards": rewards}


def rollouts(engine, tokenizer):
    """Yields this rank's batch for each step. A batch is sampled only when it is needed, from the current weights."""
    for step in range(args.steps):
        question = PROMPTS[(step + engine.global_rank) % len(PROMPTS)]
        yield roll_out(question, engine, tokenizer)


config = json.loads(Path(args.config).read_text())
# One optimizer step takes one batch from each rank. The update is then on-policy, and needs no clipped ratio.
config["gradient_accumulation_steps"] = config["sequence_parallel"]["size"]

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
engine, _, _, _ = deepspeed_alst.initialize(model=model, model_parameters=model.parameters(), config=config)
torch.manual_seed(engine.global_rank)  # Each rank samples different answers.

for batch in deepspeed_alst.wrap_loader(rollouts(engine, tokenizer), engine.mpu, per_rank=True):
    rewards = batch["rewards"].to(engine.device)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    logprobs = deepspeed_alst.token_logprobs(engine, input_ids=batch["input_ids"], labels=batch["labels"])
    # `wrap_loader` adds `num_items_in_batch`, which makes the step's loss a mean over all of its labelled tokens.
    loss = -(advantages[:, None] * logprobs).sum() / batch["num_items_in_batch"]
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"loss {loss.item():.4f} reward {rewards.mean().item():.1f}")
