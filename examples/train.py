"""Fine-tunes a model on a text file, in a DeepSpeed loop with two added calls: `prepare` and `wrap_loader`.

Launch it on two GPUs or two CPU ranks:

    deepspeed --num_gpus 2 examples/train.py HuggingFaceTB/SmolLM2-135M README.md ds_configs/two_cpu_ranks.json 512
"""

import argparse
from pathlib import Path

import deepspeed
from transformers import AutoModelForCausalLM, AutoTokenizer

import deepspeed_alst

parser = argparse.ArgumentParser()
parser.add_argument("model", help="a hub name or a folder")
parser.add_argument("text_file", type=Path)
parser.add_argument("config", help="a DeepSpeed config with a sequence_parallel section")
parser.add_argument("length", type=int, help="tokens in a row")
parser.add_argument("--local_rank", help="set by the launcher")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
token_ids = tokenizer(args.text_file.read_text("utf-8-sig"), return_tensors="pt").input_ids[0]
rows = [{"input_ids": row, "labels": row} for row in token_ids.split(args.length)]
model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32").train()

mpu = deepspeed_alst.prepare(model, args.config)
engine, _, loader, _ = deepspeed.initialize(
    model=model, model_parameters=model.parameters(), config=args.config, mpu=mpu, training_data=rows
)
for batch in deepspeed_alst.wrap_loader(loader, mpu):
    loss = engine(**batch).loss
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"loss {loss.item():.4f}")
