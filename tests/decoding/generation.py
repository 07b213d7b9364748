"""Compares sharded generation with plain transformers, on a rank."""

import copy

import torch
import torch.distributed as dist

import deepspeed_alst
from tests.harness import build, ds_config, start_engine
from tests.trees import tree_batch

SAMPLING = {"do_sample": True, "top_k": 0, "max_new_tokens": 9, "pad_token_id": 0, "eos_token_id": None}
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def prompts(seed=0, count=4):
    """Returns left-padded prompts, of which some begin alike, are copies, or end inside another."""
    batch = tree_batch(seed, "left", count=count)
    return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}


def models(config, deepspeed_config=None, adapt=None):
    """Returns a plain model, and an engine around a copy of it."""
    plain = config if isinstance(config, torch.nn.Module) else build(config)
    plain = (adapt(plain) if adapt else plain).eval()
    return plain, start_engine(copy.deepcopy(plain), deepspeed_config or ds_config(tiled_mlp=19))


def sharded(engine, seed=0, **arguments):
    """Only the first rank of a group gets the seed."""
    torch.manual_seed(seed + 1000 * (dist.get_rank() % engine.mpu.settings.size))
    return deepspeed_alst.generate(engine, **arguments)


def assert_same_as_generate(plain, engine, seed=0, **arguments):
    arguments = SAMPLING | WITH_LOGITS | arguments
    got = sharded(engine, seed, **arguments)
    after = torch.rand(())
    torch.manual_seed(seed)
    expected = plain.generate(**arguments)
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(torch.stack(got.logits), torch.stack(expected.logits), rtol=1e-3, atol=1e-4)
    assert after == torch.rand(())
    assert got.cache is None
    return got


@torch.no_grad()
def assert_same_as_forward(plain, engine, batch, **arguments):
    """Compares each step's logits with a plain forward of its row alone, which has neither padding nor a cache."""
    got = sharded(engine, **batch, **SAMPLING | WITH_LOGITS | arguments)
    logits = torch.stack(got.logits, 1)
    copies = len(logits) // len(batch["input_ids"])
    for row, mask in enumerate(batch["attention_mask"].repeat_interleave(copies, 0)):
        ids = got.sequences[row, len(mask) - mask.sum() : -1]
        expected = plain(input_ids=ids[None], use_cache=False).logits[0, -logits.shape[1] :].float()
        torch.testing.assert_close(logits[row], expected, rtol=1e-3, atol=1e-3 * expected.abs().max())
