"""Refusing models that are not known to train exactly."""

import copy
import functools
import inspect
import json
import re
from importlib import resources
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from deepspeed_alst.attention.heads import smallest_ring
from deepspeed_alst.config import Settings
from deepspeed_alst.models.structure.parts import HeadKind, find_parts, indexes_tokens, is_from_transformers, mixers_of
from deepspeed_alst.upstream.transformers import custom_loss_function, uses_attention_interface

TABLE = "families.json"
EXACT = "exact"
BY_FRAME = "exact, by frame"  # of videos whose frames do not attend to each other


def verdicts() -> dict[str, str]:
    """By class name: "exact", or why the family is refused. `make sweep` writes the table."""
    return _table()["families"]


def media_verdict(model: PreTrainedModel, modality: str) -> str:
    """For "image" or "video": "exact", `BY_FRAME`, or why such input is refused."""
    found = _table()[modality].get(_family(model)) if is_from_transformers(type(model)) else None
    return found or "it is not among the families that are verified on them"


def model_class(config: PreTrainedConfig) -> Any:
    """What loads all of a model, tower included, unless only its language model is known to train exactly."""
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    is_best = whole and (verdicts().get(whole) == EXACT or config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    return AutoModelForImageTextToText if is_best else AutoModelForCausalLM


def swept_on() -> dict[str, str]:
    """The versions of the libraries that the table was made with."""
    return _table()["versions"]


@functools.cache
def _table() -> dict[str, dict[str, str]]:
    return json.loads(resources.files(__package__).joinpath(TABLE).read_text(encoding="utf-8"))


def check_model(model: PreTrainedModel, settings: Settings) -> None:
    """Raise `ValueError`, with the reason, unless this model trains exactly under these settings."""
    name = type(model).__name__
    if not settings.allow_unverified_model:
        verdict = verdicts().get(_family(model)) if is_from_transformers(type(model)) else None
        if verdict != EXACT:
            unlisted = f"it is not among the families verified on transformers {swept_on()['transformers']}"
            raise ValueError(
                f"{name} is not known to train exactly: {verdict or unlisted}. "
                "Check it with `deepspeed-alst verify MODEL`; if that passes, set "
                "sequence_parallel.allow_unverified_model to true."
            )
    layers, config = find_parts(model).layers, model.config.get_text_config()
    if getattr(model.config, "is_encoder_decoder", False) and find_parts(model).head_kind is not HeadKind.LANGUAGE:
        raise ValueError(f"{name} is an encoder-decoder. Only decoders can be sharded.")
    if not uses_attention_interface(model) and not all(map(mixers_of, layers)):
        raise ValueError(f"{name} mixes tokens in its own code, outside transformers' attention interface.")
    _check_positions(model)
    check_attachments(model)
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise ValueError(f"{name} is configured for bidirectional attention. Only causal attention can be sharded.")
    for option in ("alibi", "z_loss_coefficient", "layerdrop"):
        if getattr(config, option, None):
            raise ValueError(f"{name} is configured with {option}, which cannot be sharded.")
    for kind in getattr(config, "layer_types", None) or ():
        if "sparse" in kind:
            raise ValueError(f"{name} has layers of the type {kind}. Sparse attention cannot be sharded.")
    if getattr(config, "num_kv_shared_layers", 0) and settings.activation_checkpointing:
        raise ValueError(
            f"{name} shares keys and values between layers (num_kv_shared_layers), so a layer cannot be recomputed "
            "alone. Set sequence_parallel.activation_checkpointing to false."
        )
    heads = getattr(config, "num_attention_heads", None)
    if isinstance(heads, int) and settings.size // settings.ring_size > heads:
        raise ValueError(
            f"sequence_parallel.size {settings.size} with ring_size {settings.ring_size} needs more than the {heads} "
            f"attention heads of {name}. Set ring_size to {smallest_ring(settings.size, heads)}."
        )


def _family(model: PreTrainedModel) -> str:
    """A model with another head, or none, has the decoder of its family's language model."""
    name = type(model).__name__
    if model.get_output_embeddings() is not None:
        return name
    names = {**MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    return names.get(model.config.model_type, name)


def _check_positions(model: PreTrainedModel) -> None:
    name, decoder = type(model).__name__, find_parts(model).decoder
    if any(hasattr(part, "create_position_ids_from_input_ids") for part in decoder.modules()):
        raise ValueError(
            f"{name} numbers its positions from the padding token's id, so documents cannot be told apart."
        )
    has_table = any(type(child).__name__.endswith("PositionalEmbedding") for child in decoder.children())
    if has_table and "position_ids" not in inspect.signature(decoder.forward).parameters:
        raise ValueError(f"{name} takes no position_ids, so it would number the tokens of each shard from zero.")


def check_attachments(model: PreTrainedModel) -> None:
    """What a user can add to a model at any time, and the token-wise check does not see."""
    for name, adapter in getattr(model, "peft_config", {}).items():
        if getattr(adapter, "alora_invocation_tokens", None):
            raise ValueError(
                f"The adapter {name} is an activated LoRA (alora_invocation_tokens), which finds its tokens by their "
                "index in the whole row and so cannot be sharded. Use plain LoRA."
            )
        if getattr(getattr(adapter, "velora_config", None), "init_type", "random") != "random":
            raise ValueError(
                f"The adapter {name} has a velora_config that averages over tokens, and would see only a tile. "
                'Set its init_type to "random".'
            )
    if custom_loss_function(model) not in (None, ForCausalLMLoss) and model.get_output_embeddings() is not None:
        raise ValueError("A custom loss_function would see one shard. Compute that loss from logits or token_logprobs.")


def check_attention_only(config: PreTrainedConfig) -> None:
    """Raise `ValueError` unless sharding attention alone, with no say over the rest of the model, is exact."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager")
    check_model(model, Settings(activation_checkpointing=False))
    layers = find_parts(model).layers
    obstacles = {
        "recurrent or convolution layers": any(map(mixers_of, layers)),
        "a scale that depends on a token's index": any(map(indexes_tokens, layers)),
        "a router balance loss": getattr(config, "output_router_logits", False),
        "a rotary embedding that depends on the length": re.search(
            "'(dynamic|longrope)'", str(getattr(config, "rope_parameters", ""))
        ),
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ValueError(
                f"{type(model).__name__} has {obstacle}, which pre-sharded batches cannot train exactly. "
                "Use deepspeed_alst.prepare, which can."
            )
