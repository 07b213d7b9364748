"""Runs one rank of one case. `launch.py` describes cases and starts the ranks, and rank 0 prints the results."""

import ctypes
import gc
import itertools
import json
import math
import os
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import deepspeed
import torch
import torch.distributed as dist
from common import CUDA
from one_rank import drop_finished_gradients, exchange_with_itself, join_fake_world
from peer import best_attention, patch_peer, peer_loss
from resident_memory import process_memory, reset_peak_resident_size
from transformers import AutoConfig

import deepspeed_alst
from deepspeed_alst.models.structure.families import model_class
from deepspeed_alst.upstream.deepspeed import skip_inference_op

IMAGE_TOKEN = 0
# The peer starts with small tiles, and `Contender.tune` tries a large one for its loss.
SMALL_TILE = 4096 if CUDA else 512
LARGE_TILE = 16384 if CUDA else 2048


class Contender:
    """A `Contender` holds a case's model, ready to train. A case with "one_rank_of" has no engine."""

    def __init__(self, case):
        size = dist.get_world_size()
        self.kind = case["kind"]
        self.is_peer = self.kind in ("peer", "limit")
        self.model = self._build(case)
        self.engine = None
        self.tiles = {"mlp": SMALL_TILE, "loss": SMALL_TILE}  # The peer reads these at each step.
        if self.kind == "limit":
            self.tiles["mlp"] = None  # A tiled MLP is recomputed.
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0.0,
            "bf16": {"enabled": CUDA},
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": 2, "reduce_bucket_size": 5_000_000, **case.get("zero", {})},
            "sequence_parallel": {"size": size, **case.get("section", {})},
        }
        mpu = None
        if self.kind == "ours":
            mpu = deepspeed_alst.prepare(self.model, config)
        elif self.is_peer:
            mpu = patch_peer(self.model, size, self.tiles, recompute=self.kind != "limit", keep=case.get("keep"))
        elif case.get("checkpointed"):
            self.model.gradient_checkpointing_enable()
        if "one_rank_of" in case:
            drop_finished_gradients(self.model)
        else:
            optimizer = torch.optim.SGD(self.model.parameters(), 1e-3)
            self.engine = deepspeed.initialize(model=self.model, config=config, optimizer=optimizer, mpu=mpu)[0]
            if self.kind == "ours":
                deepspeed_alst.guard_steps(self.engine)

    def step(self, batch):
        """Takes a training step, and returns its seconds and its loss."""
        module = self.engine or self.model
        began = time.perf_counter()
        loss = peer_loss(module, batch) if self.is_peer else module(**batch, use_cache=False).loss
        if self.engine:
            self.engine.backward(loss)
            self.engine.step()
        else:
            loss.backward()
        if CUDA:
            torch.cuda.synchronize()
        dist.barrier()
        return time.perf_counter() - began, loss.item()

    def tune(self, batch):
        """Gives the peer its fastest tiles that fit, trying one change at a time."""
        best_seconds, _ = self.step(batch)
        for change in ({"mlp": None}, {"loss": LARGE_TILE}):
            before = dict(self.tiles)
            self.tiles.update(change)
            try:
                seconds, _ = self.step(batch)
            except torch.OutOfMemoryError:
                seconds = math.inf
                self.model.zero_grad()
            seconds = value_of_rank_0(seconds)
            if seconds < best_seconds:
                best_seconds = seconds
            else:
                self.tiles.update(before)

    def _build(self, case):
        torch.manual_seed(0)
        sizes = {**case["shape"], "num_hidden_layers": case["layers"], "max_position_embeddings": 1 << 24}
        if "tower" in case:
            sizes = {"text_config": sizes, "vision_config": case["tower"], "image_token_id": IMAGE_TOKEN}
        config = AutoConfig.for_model(case.get("family", "llama"), **sizes)
        attention = "sdpa" if self.kind == "ours" else best_attention()
        with torch.device(deepspeed.get_accelerator().current_device_name()):
            dtype = torch.bfloat16 if CUDA else torch.float32
            return model_class(config).from_config(config, dtype=dtype, attn_implementation=attention).train()


def make_batch(case, length, on_host=False):
    device = "cpu" if on_host else deepspeed.get_accelerator().current_device_name()
    ids = torch.randint(case["shape"]["vocab_size"], (1, length), generator=torch.Generator().manual_seed(0)).to(device)
    if "tower" in case:
        return with_images(ids)
    positions = torch.arange(length)[None] % (length // case.get("documents", 1))
    return {"input_ids": ids, "labels": ids, "position_ids": positions.to(device)}


def with_images(ids):
    """Returns a batch in which the first 100 of every 128 tokens are an image of 20 by 20 patches."""
    image_count = ids.shape[1] // 128
    is_image = (torch.arange(ids.shape[1], device=ids.device) % 128 < 100)[None]
    ids = ids.clamp(min=1).masked_fill(is_image, IMAGE_TOKEN)
    patch_width = 3 * 2 * 16 * 16  # channels, frames, rows, columns
    pixels = torch.randn(20 * 20 * image_count, patch_width, generator=torch.Generator().manual_seed(0))
    return {
        "input_ids": ids,
        "labels": ids.masked_fill(is_image, -100),
        "mm_token_type_ids": is_image.long(),
        "pixel_values": pixels.to(ids.device),
        "image_grid_thw": torch.tensor([[1, 20, 20]] * image_count).to(ids.device),
    }


def measure_seconds(case, contender):
    """Takes and reports one step each time that it is asked to. The peer is tuned after the first."""
    batch = make_batch(case, case["length"])
    for step in itertools.count():
        if not wait_for_turn():
            return
        with peak_meter() as peak:
            seconds, loss = contender.step(batch)
        if step == 0 and contender.is_peer:
            contender.tune(batch)
        tiles = contender.tiles if contender.is_peer else None
        report({"seconds": seconds, "loss": loss, "peak": peak.bytes, "tiles": tiles})


def measure_peaks(case, contender):
    contender.step(make_batch(case, case.get("warm_up", 2048)))  # It allocates what lasts, such as ZeRO's buffers.
    report({"peaks": [peak_of_step(contender, make_batch(case, length)) for length in case["lengths"]]})


def peak_of_step(contender, batch):
    with peak_meter() as peak:
        contender.step(batch)
    return peak.bytes


def wait_for_turn():
    """Waits for a line on rank 0's input, so that cases can take turns. Returns False if the input has ended."""
    line = sys.stdin.readline() if dist.get_rank() == 0 else None
    return bool(value_of_rank_0(line))


def value_of_rank_0(value):
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


@contextmanager
def peak_meter():
    """Yields an object whose `bytes` is set after the block: the most memory that the block added on any rank."""
    gc.collect()
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        reset_peak_resident_size()
    before = torch.cuda.memory_allocated() if CUDA else process_memory("VmRSS")
    peak = SimpleNamespace(bytes=None)
    yield peak
    highest = torch.cuda.max_memory_allocated() if CUDA else process_memory("VmHWM")
    added = [0] * dist.get_world_size()
    dist.all_gather_object(added, highest - before)
    peak.bytes = max(added)


def report(result):
    if dist.get_rank() == 0:
        print(f"RESULT {json.dumps(result)}", flush=True)


def join_ranks(case):
    torch.set_num_threads(case.get("threads", 1))
    deepspeed.get_accelerator().set_device(int(os.environ["LOCAL_RANK"]))
    if "one_rank_of" in case:
        join_fake_world(case["one_rank_of"])
        exchange_with_itself()
    else:
        skip_inference_op()
        shared_card = CUDA and torch.cuda.device_count() < int(os.environ["WORLD_SIZE"])
        if shared_card:  # DeepSpeed would bind the group to the card, and gloo cannot split then.
            dist.init_process_group("gloo")
        deepspeed.init_distributed("gloo" if shared_card else None, verbose=False)


if __name__ == "__main__":
    case = json.loads(sys.argv[1])
    join_ranks(case)
    measure = measure_peaks if "lengths" in case else measure_seconds
    measure(case, Contender(case))
