"""Group relative policy optimization, rewarding brevity: deepspeed --num_gpus 2 examples/grpo.py"""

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
parser.add_argument("--samples", type=int, default=4)
parser.add_argument("--new-tokens", type=int, default=16)
parser.add_argument("--local_rank")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
config = json.loads(Path(args.config).read_text())
config["gradient_accumulation_steps"] = config["sequence_parallel"]["size"]
engine = deepspeed_alst.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
mpu = engine.mpu
torch.manual_seed(engine.global_rank)


def rollouts():
    """Generation is not sharded, so each rank samples a group of its own."""
    for step in range(args.steps):
        chat = [{"role": "user", "content": PROMPTS[(step + engine.global_rank) % len(PROMPTS)]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(engine.device)
        engine.eval()
        ids = model.generate(
            **prompt, do_sample=True, top_k=0, num_return_sequences=args.samples, max_new_tokens=args.new_tokens
        )
        engine.train()
        start = prompt["input_ids"].shape[1]
        ended = ids[:, start:] == tokenizer.eos_token_id
        labels = ids.clone()
        labels[:, :start] = -100
        labels[:, start:][ended.cumsum(1) > ended] = -100  # what follows the first end of turn
        texts = tokenizer.batch_decode(ids[:, start:], skip_special_tokens=True)
        yield {"input_ids": ids, "labels": labels, "rewards": -torch.tensor([float(len(text)) for text in texts])}


# The ranks of a replica then train on each other's groups in turn, all of them sharing each sequence.
# With one optimizer step for each round of rollouts, the update is on-policy and needs no clipped ratio.
for batch in deepspeed_alst.wrap_loader(rollouts(), mpu, per_rank=True):
    rewards, labelled_tokens = batch.pop("rewards").to(engine.device), batch.pop("num_items_in_batch")
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    logprobs = deepspeed_alst.token_logprobs(engine, **batch)
    loss = -(advantages[:, None] * logprobs).sum() / labelled_tokens
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"loss {loss.item():.4f} reward {rewards.mean().item():.1f}")
