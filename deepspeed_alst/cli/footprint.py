"""The memory of one rank, counted from the tensors that training holds. Nothing here is fitted to measurements."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from deepspeed_alst.attention.cpu import CpuKernel
from deepspeed_alst.attention.flash import VarlenKernel
from deepspeed_alst.attention.heads import HeadSplit
from deepspeed_alst.config import Settings, read_settings, weight_dtype, zero_stage
from deepspeed_alst.hf.parts import find_parts, mixers_of
from deepspeed_alst.memory.tiles import tile_tokens
from deepspeed_alst.memory.tiling import widest

Parts = dict[str, float]


@dataclass(frozen=True)
class Shape:
    """The sizes of a model that its memory depends on."""

    parameters: int
    layer_parameters: int
    layers: int
    hidden: int
    mlp: int  # the width that one token passes through
    widest: int
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    vocabulary: int

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Shape":
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager")
        layers, text = find_parts(model).layers, config.get_text_config()
        if any(map(mixers_of, layers)):
            raise ValueError(
                f"The planner does not model the recurrent or convolution layers of {type(model).__name__}."
            )

        def first(*names: str, default: int) -> int:
            return next((getattr(text, name) for name in names if getattr(text, name, None)), default)

        hidden, heads = text.hidden_size, text.num_attention_heads
        key_dim = first("qk_head_dim", "head_dim", default=hidden // heads)
        mlp = first("moe_intermediate_size", "intermediate_size", "n_inner", default=4 * hidden)
        return cls(
            parameters=model.num_parameters(),
            layer_parameters=max(sum(param.numel() for param in layer.parameters()) for layer in layers),
            layers=len(layers),
            hidden=hidden,
            mlp=mlp * first("num_experts_per_tok", default=1),
            widest=max(map(widest, layers)),
            heads=heads,
            kv_heads=first("num_key_value_heads", default=heads),
            key_dim=key_dim,
            value_dim=first("v_head_dim", default=key_dim),
            vocabulary=text.vocab_size,
        )


@dataclass(frozen=True)
class Footprint:
    """Bytes of one rank by part."""

    device: Parts
    host: Parts
    disk: Parts


def footprint(shape: Shape, config: Mapping[str, Any], ranks: int, tokens: int, device: str = "cuda") -> Footprint:
    """For micro-batches of `tokens` tokens, all weights trained with Adam."""
    result = Footprint({}, {}, {})
    _add_model_states(result, shape, config, ranks)
    _add_activations(result, shape, read_settings(config), weight_dtype(config).itemsize, tokens, torch.device(device))
    return result


def _add_model_states(into: Footprint, shape: Shape, config: Mapping[str, Any], ranks: int) -> None:
    stage, item, count = zero_stage(config), weight_dtype(config).itemsize, shape.parameters
    zero = config.get("zero_optimization", {}) if stage else {}
    places = {"none": into.device, "cpu": into.host, "nvme": into.disk}
    optimizer, weights = (
        places[zero.get(key, {}).get("device", "none")] for key in ("offload_optimizer", "offload_param")
    )

    def setting(key: str, default: float, auto: float) -> float:
        return auto if zero.get(key) == "auto" else zero.get(key, default)

    (weights if stage == 3 else into.device)["weights"] = count * item / (ranks if stage == 3 else 1)
    gradients = optimizer if stage > 1 else into.device
    gradients["gradients"] = count * (item if gradients is into.device else item + 4) / (ranks if stage > 1 else 1)
    optimizer["optimizer"] = count * (12 if stage or item < 4 else 8) / (ranks if stage else 1)
    buffers = setting("reduce_bucket_size", 5e8, shape.hidden**2) * item if stage > 1 else 0
    if stage == 3:  # Weights that are needed again soon stay gathered.
        live = min(setting("stage3_max_live_parameters", 1e9, 1e9), setting("stage3_max_reuse_distance", 1e9, 1e9))
        buffers += min(count, live + max(shape.layer_parameters, shape.vocabulary * shape.hidden)) * item
    into.device["ZeRO buffers"] = buffers


def _add_activations(
    into: Footprint, shape: Shape, settings: Settings, item: int, tokens: int, device: torch.device
) -> None:
    shard, ulysses = -(-tokens // settings.size), settings.size // settings.ring_size
    split = HeadSplit(shape.heads, shape.kv_heads, ulysses)
    heads, kv_heads = max(map(len, split.query)), max(map(len, split.kv))
    chunks = kv_heads if settings.attention_head_chunks == "auto" else min(settings.attention_head_chunks, heads)
    group, kv_group, kv_dim = -(-heads // chunks), -(-kv_heads // chunks), shape.key_dim + shape.value_dim

    # Bytes for each token of the shard. In head layout a rank has `ulysses` times as many tokens.
    hidden = shape.hidden * item
    output = shape.heads * (shape.value_dim * item + 4)
    qkv = (heads * shape.key_dim + kv_heads * kv_dim) * ulysses * item
    output_grad = heads * ulysses * (shape.value_dim * item + 8)
    sums = kv_group * kv_dim * ulysses * 4
    if settings.ring_size > 1:
        sums += (group * shape.key_dim * 4 + kv_group * kv_dim * (2 + 2 * item)) * ulysses
    saved = hidden + output * settings.keep_attention_output
    if not settings.activation_checkpointing:  # the norms' inputs and outputs, attention's operands and its output
        saved = 2 * shape.hidden * (4 + 2 * item) + qkv + 2 * output + (not settings.tiled_mlp) * 4 * shape.mlp * item
    held, ahead = shape.layers * saved, 0
    if settings.activation_offload.device != "none":
        (into.host if settings.activation_offload.device == "cpu" else into.disk)["checkpoints"] = held * shard
        # During attention the next layer's input has arrived, and this layer's kept output is gone.
        held, ahead = saved, 2 * hidden - saved

    tile = min(tile_tokens(settings.tiled_mlp, shard, shape.widest * item, device), shard)
    loss_tile = min(tile_tokens(settings.tiled_loss, shard, shape.vocabulary * 4, device), shard)
    block = min(CpuKernel.limit if device.type == "cpu" else VarlenKernel.limit, shard * ulysses)
    layer_grads = shape.layer_parameters * 4
    logits = 0 if settings.tiled_loss else tokens * shape.vocabulary * item
    moments = {  # growing with the shard, then fixed
        "the loss": (
            3 * hidden,
            loss_tile * shape.vocabulary * (4 + item) + logits + shape.vocabulary * shape.hidden * (4 + item),
        ),
        "a layer's tiles": (
            hidden + qkv + output_grad,
            tile * (6 * shape.mlp * item + shape.hidden * (8 + 8 * item) + 2 * qkv)
            + layer_grads
            + shape.layer_parameters * item,
        ),
        "attention": (
            hidden + qkv + output_grad + sums + ahead,
            block * (group * shape.key_dim * (8 + 4 * item) + 2 * kv_group * kv_dim * item) + layer_grads,
        ),
    }
    moment = max(moments, key=lambda name: moments[name][0] * shard + moments[name][1])
    into.device["checkpoints"] = held * shard
    into.device["activations"] = (moments[moment][0] + 2 * shape.key_dim * item + 28) * shard
    into.device[f"workspace of {moment}"] = moments[moment][1]
