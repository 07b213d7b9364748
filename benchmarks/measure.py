"""One rank of one measurement. `bench.py` starts it with a case as JSON, and rank 0 prints the result."""

import ctypes
import gc
import json
import os
import re
import sys
import time
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from peer import start_peer
from transformers import AutoModelForCausalLM, LlamaConfig

import deepspeed_alst
from deepspeed_alst.parallel.mpu import skip_inference_op

CUDA = torch.cuda.is_available()


def build(case):
    torch.manual_seed(0)
    config = LlamaConfig(**case["shape"], num_hidden_layers=case["layers"], max_position_embeddings=1 << 24)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if CUDA else torch.float32).train()


def start(case):
    """Returns the engine, and a function from a whole batch to the loss."""
    model, kind = build(case), case["kind"]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": CUDA},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 5_000_000},
        "sequence_parallel": {"size": dist.get_world_size(), **case.get("section", {})},
    }
    arguments = {"model": model, "config": config, "optimizer": torch.optim.SGD(model.parameters(), 1e-3)}
    if kind in ("peer", "limit"):
        return start_peer(arguments, recompute=kind == "peer")
    engine = (deepspeed_alst if kind == "ours" else deepspeed).initialize(**arguments)[0]
    return engine, lambda batch: engine(**batch, use_cache=False).loss


def make_batch(case, length):
    device = deepspeed.get_accelerator().current_device_name()
    ids = torch.randint(case["shape"]["vocab_size"], (1, length), generator=torch.Generator().manual_seed(0)).to(device)
    positions = torch.arange(length, device=device)[None] % (length // case.get("documents", 1))
    return {"input_ids": ids, "labels": ids, "position_ids": positions}


def step(engine, loss_of, batch):
    loss = loss_of(batch)
    engine.backward(loss)
    engine.step()
    return loss.item()


def seconds(case, engine, loss_of):
    """Waits for a line on rank 0's input before each step, so that `bench.py` can interleave the contenders."""
    batch = make_batch(case, case["length"])
    while True:
        go = [bool(sys.stdin.readline()) if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(go)
        if not go[0]:
            return
        began = time.perf_counter()
        loss = step(engine, loss_of, batch)
        dist.barrier()
        report({"seconds": time.perf_counter() - began, "loss": loss})


def peaks(case, engine, loss_of):
    """For each length, the most that a step adds to what is held between steps, on the worst rank."""
    step(engine, loss_of, make_batch(case, 2048))
    result = []
    for length in case["lengths"]:
        batch = make_batch(case, length)
        gc.collect()
        if CUDA:
            torch.cuda.reset_peak_memory_stats()
        else:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = torch.cuda.memory_allocated() if CUDA else _status("VmRSS")
        step(engine, loss_of, batch)
        everyone = [0] * dist.get_world_size()
        dist.all_gather_object(everyone, (torch.cuda.max_memory_allocated() if CUDA else _status("VmHWM")) - before)
        result.append(max(everyone))
    report({"peaks": result})


def report(result):
    if dist.get_rank() == 0:
        print(f"RESULT {json.dumps(result)}", flush=True)


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


if __name__ == "__main__":
    case = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    skip_inference_op()
    shared_card = CUDA and torch.cuda.device_count() < int(os.environ["WORLD_SIZE"])
    deepspeed.init_distributed("gloo" if shared_card else None, verbose=False)
    (peaks if "lengths" in case else seconds)(case, *start(case))
