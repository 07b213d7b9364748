"""Runs one rank of the training command on a reasoning chat, and reports the time of its second epoch."""

import json
import random
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist
from common import CUDA
from measure import join_ranks, report, value_of_rank_0
from measure_trl import model_of, word_tokenizer

from deepspeed_alst.train.arguments import parse
from deepspeed_alst.train.loop import train

# Like a reasoning model's template, this one leaves out the thoughts of earlier answers. They end with the word w2.
TEMPLATE = (
    "{% for m in messages %}{{ 'w3' if m.role == 'user' else 'w4' }} "
    "{{ m.content if loop.last else m.content.split(' w2 ')[-1] }} </s> {% endfor %}"
    "{% if add_generation_prompt %}w4 {% endif %}"
)


def chat_of(case):
    """Returns a chat whose questions, thoughts and answers vary around the case's "shares" of a turn's tokens."""
    rng = random.Random(0)

    def text(share):
        count = round(share * case["turn_length"] * rng.uniform(0.5, 1.5))
        return " ".join(f"w{rng.randrange(5, case['shape']['vocab_size'])}" for _ in range(count))

    question, thoughts, answer = case["shares"]
    messages = []
    for _ in range(case["turns"]):
        messages.append({"role": "user", "content": text(question)})
        messages.append({"role": "assistant", "content": f"{text(thoughts)} w2 {text(answer)}"})
    return {"messages": messages}


def write_inputs(case, folder):
    tokenizer = word_tokenizer(case["shape"]["vocab_size"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "model")
    model_of(case, seed=0).save_pretrained(folder / "model")
    (folder / "chat.jsonl").write_text(json.dumps(chat_of(case)))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": CUDA},
        "optimizer": {"type": "SGD", "params": {"lr": 1e-3}},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 500_000},
        "sequence_parallel": {"size": dist.get_world_size(), **case["section"]},
    }
    (folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    case = json.loads(sys.argv[1])
    join_ranks(case)
    with tempfile.TemporaryDirectory() as own_folder:
        folder = Path(value_of_rank_0(own_folder))
        if dist.get_rank() == 0:
            write_inputs(case, folder)
        dist.barrier()
        paths = {"model": "model", "data": "chat.jsonl", "deepspeed_config": "config.json", "output-dir": "run"}
        flags = [f"--{flag}={folder / path}" for flag, path in paths.items()]
        train(parse([*flags, f"--max-length={case['length']}", "--epochs=2"]))
        if dist.get_rank() == 0:
            lines = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
            epoch = lines[len(lines) // 2 :]
            totals = {key: sum(line[key] for line in epoch) for key in ("step_seconds", "tokens")}
            report({"seconds": totals["step_seconds"], "tokens": totals["tokens"], "steps": len(epoch)})
