"""One rank of one measurement. `bench.py` starts it with a case as JSON, and rank 0 prints the result."""

import ctypes
import gc
import itertools
import json
import math
import os
import re
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from one_rank import drop_finished_gradients, exchange_with_itself, join_fake_world
from peer import best_attention, patch_peer, peer_loss
from transformers import AutoConfig

import deepspeed_alst
from deepspeed_alst.models.structure.families import model_class
from deepspeed_alst.upstream.deepspeed import skip_inference_op

CUDA = torch.cuda.is_available()
IMAGE_TOKEN = 0
TILES = (4096, 16384) if CUDA else (512, 2048)  # the peer's: lean, and large


class Contender:
    """A model that is ready to train. With "one_rank_of", it has no engine and is that many ranks' first."""

    def __init__(self, case):
        self.kind, self.tiles, size = case["kind"], {"mlp": TILES[0], "loss": TILES[0]}, dist.get_world_size()
        self.model, self.engine, self.is_peer = self._build(case), None, self.kind in ("peer", "limit")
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
        """The seconds that it took, and the loss."""
        began, module = time.perf_counter(), self.engine or self.model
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
        """Give the peer its fastest tiles that fit, trying one change at a time."""
        best, _ = self.step(batch)
        for change in ({"mlp": None}, {"loss": TILES[1]}):
            before = dict(self.tiles)
            self.tiles.update(change)
            try:
                took = [self.step(batch)[0]]
            except torch.OutOfMemoryError:
                took = [math.inf]
                self.model.zero_grad()
            dist.broadcast_object_list(took)
            if took[0] < best:
                best = took[0]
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
    """Of every 128 tokens, the first 100 are an image of 20 by 20 patches."""
    marked, count = (torch.arange(ids.shape[1], device=ids.device) % 128 < 100)[None], ids.shape[1] // 128
    ids, grid = ids.clamp(min=1).masked_fill(marked, IMAGE_TOKEN), torch.tensor([[1, 20, 20]] * count)
    pixels = torch.randn(400 * count, 3 * 2 * 16 * 16, generator=torch.Generator().manual_seed(0))
    media = {"pixel_values": pixels.to(ids.device), "image_grid_thw": grid.to(ids.device)}
    return {"input_ids": ids, "labels": ids.masked_fill(marked, -100), "mm_token_type_ids": marked.long(), **media}


def seconds(case, contender):
    batch = make_batch(case, case["length"])
    for step in itertools.count():
        if not go_on():
            return
        (took, loss), peak = with_peak(contender, batch)
        if not step and contender.is_peer:
            contender.tune(batch)
        report({"seconds": took, "loss": loss, "peak": peak, "tiles": contender.is_peer and contender.tiles})


def peaks(case, contender):
    contender.step(make_batch(case, 2048))
    report({"peaks": [with_peak(contender, make_batch(case, length))[1] for length in case["lengths"]]})


def go_on():
    """Waits for a line on rank 0's input, so that `bench.py` can interleave the contenders."""
    go = [bool(sys.stdin.readline()) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(go)
    return go[0]


def with_peak(contender, batch):
    with peak_meter() as peak:
        results = contender.step(batch)
    return results, peak[0]


@contextmanager
def peak_meter():
    """Its list gets the most that the block adds to what is held before it, on the worst rank."""
    gc.collect()
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = torch.cuda.memory_allocated() if CUDA else _status("VmRSS")
    peak, everyone = [], [0] * dist.get_world_size()
    yield peak
    dist.all_gather_object(everyone, (torch.cuda.max_memory_allocated() if CUDA else _status("VmHWM")) - before)
    peak.append(max(everyone))


def report(result):
    if dist.get_rank() == 0:
        print(f"RESULT {json.dumps(result)}", flush=True)


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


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
    (peaks if "lengths" in case else seconds)(case, Contender(case))
