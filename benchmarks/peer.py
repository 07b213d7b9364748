"""Sets up the peer, DeepSpeed's `ulysses_sp` module, as its tutorial describes and with its fastest choices."""

import functools
import math
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.runtime.sequence_parallel import ulysses_sp
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available, is_flash_attn_4_available


def patch_peer(model, size, tiles, recompute=True, keep=False):
    """Makes the model run on the peer, and returns the mpu.

    `tiles` is read at each step. It has the tokens of a "loss" tile, and of an "mlp" tile or None for no tiling. With
    `keep`, selective checkpointing saves attention's output, which the peer alone cannot do.
    """
    attention = model.config._attn_implementation
    mpu = ulysses_sp.UlyssesSPAttentionHF.register_with_transformers(model, attention, size, 1)
    if recompute:
        options = {"use_reentrant": False}
        if keep:
            options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, _save_attention)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            model.gradient_checkpointing_enable(options)
    for layer in model.model.layers:
        layer.mlp.forward = functools.partial(_tiled_mlp, layer.mlp, tiles)
    model.forward = functools.partial(_tiled_loss, model, tiles)
    return mpu


def best_attention():
    """Returns the peer's fastest attention on this machine, by the name that transformers gives it."""
    major = torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 0
    if major == 9 and is_flash_attn_3_available():
        return "flash_attention_3"
    if major in (9, 10) and is_flash_attn_4_available():
        return "flash_attention_4"
    # On Hopper and Blackwell, `sdpa` takes cuDNN, which is faster than FlashAttention-2.
    if major not in (0, 9, 10) and is_flash_attn_2_available():
        return "flash_attention_2"
    return "sdpa"


def peer_loss(engine, batch):
    """Returns the mean loss of a whole batch, with this rank's share of the gradient."""
    targets = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    summed_loss = engine(_shard(batch["input_ids"]), _shard(batch["position_ids"]), _shard(targets))
    share = summed_loss / (targets.numel() - 1)
    total = share.detach().clone()
    dist.all_reduce(total)
    return total + (share - share.detach())


def _shard(rows):
    return rows.chunk(dist.get_world_size(), 1)[dist.get_rank()].contiguous()


def _save_attention(context, operator, *args, **kwargs):
    fused = "scaled_dot_product" in operator.name() or "flash_attn" in operator.name()
    return CheckpointPolicy.MUST_SAVE if fused else CheckpointPolicy.PREFER_RECOMPUTE


def _tiled_mlp(self, tiles, x):
    if tiles["mlp"] is None:
        return type(self).forward(self, x)
    count = math.ceil(x.shape[1] / tiles["mlp"])
    return ulysses_sp.TiledMLP.apply(type(self).forward, self, x, count, list(self.parameters()))


def _tiled_loss(self, tiles, input_ids, position_ids, targets):
    def summed(model, hidden, targets):
        return F.cross_entropy(model.lm_head(hidden).float(), targets, reduction="sum")

    hidden = self.model(input_ids=input_ids, position_ids=position_ids, use_cache=False).last_hidden_state
    count = math.ceil(hidden.shape[1] / tiles["loss"])
    return ulysses_sp.TiledFusedLogitsLoss.apply(
        summed, self, hidden, targets, None, count, [self.lm_head.weight], "sum"
    )
