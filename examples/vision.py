"""Teaching a vision-language model the colours of generated pages: deepspeed --num_gpus 2 examples/vision.py"""

import argparse
import random

from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import deepspeed_alst

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--config", default="ds_configs/two_cpu_ranks.json")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--pages", type=int, default=2)
parser.add_argument("--local_rank")
args = parser.parse_args()

processor = AutoProcessor.from_pretrained(args.model, do_image_splitting=False)
model = AutoModelForImageTextToText.from_pretrained(args.model, dtype="float32").train()
engine = deepspeed_alst.initialize(model=model, model_parameters=model.parameters(), config=args.config)[0]
chance = random.Random(engine.mpu.get_data_parallel_rank())  # The ranks of a replica draw the same pages.


def page(colour):
    image = Image.new("RGB", (128, 128), "white")
    ImageDraw.Draw(image).circle((chance.randint(30, 98), chance.randint(30, 98)), 25, colour)
    return {"type": "image", "image": image}


for _ in range(args.steps):
    colours = chance.choices(["red", "green", "blue"], k=args.pages)
    question = {"role": "user", "content": [*map(page, colours), {"type": "text", "text": "List the colours."}]}
    answer = {"role": "assistant", "content": [{"type": "text", "text": ", ".join(colours)}]}
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    batch = processor.apply_chat_template([question, answer], **options)
    prompt = processor.apply_chat_template([question], add_generation_prompt=True, **options)
    batch["labels"] = batch["input_ids"].clone()
    batch["labels"][:, : prompt["input_ids"].shape[1]] = -100

    loss = engine(**batch).loss
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"loss {loss.item():.4f}")
