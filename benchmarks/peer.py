"""DeepSpeed's `ulysses_sp` module, set up as its tutorial describes."""

import types

import deepspeed
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed.runtime.sequence_parallel import ulysses_sp

TILE = 512


def start_peer(arguments, recompute):
    """With `recompute`: checkpointing and its tiled MLP. Without: neither. Both use its tiled loss."""
    model, size, rank = arguments["model"], dist.get_world_size(), dist.get_rank()
    mpu = ulysses_sp.UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", size, 1)
    if recompute:
        model.gradient_checkpointing_enable()
        for layer in model.model.layers:
            layer.mlp.forward = types.MethodType(_tiled_mlp, layer.mlp)
    model.forward = types.MethodType(_tiled_loss, model)
    engine = deepspeed.initialize(**arguments, mpu=mpu)[0]

    def loss_of(batch):
        targets = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
        shards = (
            part.chunk(size, 1)[rank].contiguous() for part in (batch["input_ids"], batch["position_ids"], targets)
        )
        share = engine(*shards) / (targets.numel() - 1)
        total = share.detach().clone()
        dist.all_reduce(total)
        return total + (share - share.detach())

    return engine, loss_of


def _tiled_mlp(self, x):
    return ulysses_sp.TiledMLP.apply(type(self).forward, self, x, -(-x.shape[1] // TILE), list(self.parameters()))


def _tiled_loss(self, input_ids, position_ids, targets):
    def summed(model, hidden, targets):
        return F.cross_entropy(model.lm_head(hidden).float(), targets, reduction="sum")

    hidden = self.model(input_ids=input_ids, position_ids=position_ids, use_cache=False).last_hidden_state
    tiles = -(-hidden.shape[1] // TILE)
    return ulysses_sp.TiledFusedLogitsLoss.apply(
        summed, self, hidden, targets, None, tiles, [self.lm_head.weight], "sum"
    )
