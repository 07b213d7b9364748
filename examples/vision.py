"""Fine-tunes a vision-language model to name the colours of the circles on generated pages.

Launch it on two GPUs or two CPU ranks:

    deepspeed --num_gpus 2 examples/vision.py
"""

import argparse
import random

from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import deepspeed_alst

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("--config", default="ds_configs/two_cpu_ranks.json")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--pages", type=int, default=2, help="images in each chat")
parser.add_argument("--local_rank", help="set by the launcher")
args = parser.parse_args()


def draw_page(colour, rng):
    """Returns a white image with one circle of this colour at a random place."""
    page = Image.new("RGB", (128, 128), "white")
    centre = (rng.randint(30, 98), rng.randint(30, 98))
    ImageDraw.Draw(page).circle(centre, radius=25, fill=colour)
    return page


def make_batch(processor, rng):
    """Returns the processor's batch for one chat about some pages, with labels on the answer only."""
    colours = rng.choices(["red", "green", "blue"], k=args.pages)
    images = [{"type": "image", "image": draw_page(colour, rng)} for colour in colours]
    question = {"role": "user", "content": [*images, {"type": "text", "text": "List the colours."}]}
    answer = {"role": "assistant", "content": [{"type": "text", "text": ", ".join(colours)}]}

    as_tensors = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    batch = processor.apply_chat_template([question, answer], **as_tensors)
    prompt = processor.apply_chat_template([question], add_generation_prompt=True, **as_tensors)
    batch["labels"] = batch["input_ids"].clone()
    batch["labels"][:, : prompt["input_ids"].shape[1]] = -100
    return batch


processor = AutoProcessor.from_pretrained(args.model, do_image_splitting=False)
model = AutoModelForImageTextToText.from_pretrained(args.model, dtype="float32").train()
engine, _, _, _ = deepspeed_alst.initialize(model=model, model_parameters=model.parameters(), config=args.config)

# The ranks that share a sequence must pass the same batch. They have the same data-parallel rank, so it is the seed.
rng = random.Random(engine.mpu.get_data_parallel_rank())
for _ in range(args.steps):
    loss = engine(**make_batch(processor, rng)).loss
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"loss {loss.item():.4f}")
