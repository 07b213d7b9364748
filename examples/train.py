"""Your own training loop: deepspeed examples/train.py MODEL TEXT_FILE DS_CONFIG LENGTH"""

import sys
from pathlib import Path

import deepspeed
from transformers import AutoModelForCausalLM, AutoTokenizer

import deepspeed_alst

name, text, config, length = sys.argv[-4:]
ids = AutoTokenizer.from_pretrained(name)(Path(text).read_text("utf-8-sig"), return_tensors="pt").input_ids[0]
rows = [{"input_ids": row, "labels": row} for row in ids.split(int(length))]
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").train()

mpu = deepspeed_alst.prepare(model, config)
engine, _, loader, _ = deepspeed.initialize(
    model=model, model_parameters=model.parameters(), config=config, mpu=mpu, training_data=rows
)
for batch in deepspeed_alst.wrap_loader(loader, mpu):
    loss = engine(**batch).loss
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"loss {loss.item():.4f}")
