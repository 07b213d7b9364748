"""Direct preference optimization: deepspeed --num_gpus 2 examples/dpo.py"""

import argparse

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import deepspeed_alst

PAIRS = [  # prompt, chosen, rejected
    ("What is the capital of France?", "Paris.", "Well, that is an interesting question. It is Paris."),
    ("What is 2 + 3?", "5.", "Let me think about that for a moment. It is 5."),
]

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--config", default="ds_configs/two_cpu_ranks.json")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--beta", type=float, default=0.1)
parser.add_argument("--local_rank")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
engine = deepspeed_alst.initialize(model=model.train(), model_parameters=model.parameters(), config=args.config)[0]
reference = AutoModelForCausalLM.from_pretrained(args.model, dtype=model.dtype).to(engine.device)
deepspeed_alst.prepare(reference, args.config)

for step in range(args.steps):
    # The ranks of one replica take the same pair.
    turn = step * engine.mpu.get_data_parallel_world_size() + engine.mpu.get_data_parallel_rank()
    question, *answers = PAIRS[turn % len(PAIRS)]
    prompt = [{"role": "user", "content": question}]
    chats = [[*prompt, {"role": "assistant", "content": answer}] for answer in answers]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    batch["labels"] = batch["input_ids"].clone()
    batch["labels"][:, : len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])] = -100

    with torch.no_grad():
        baseline = deepspeed_alst.token_logprobs(reference, **batch)
    chosen, rejected = (deepspeed_alst.token_logprobs(engine, **batch) - baseline).sum(1)
    loss = -F.logsigmoid(args.beta * (chosen - rejected))
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"loss {loss.item():.4f}")
