"""Holds the table of verified model families, and the refusal of models that are not known to train exactly.

`make sweep` writes the table. A verdict in it is `EXACT`, `BY_FRAME`, or the reason for a refusal.
"""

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
from deepspeed_alst.models.structure.parts import (
    HeadKind,
    find_parts,
    indexes_tokens,
    is_from_transformers,
    mixers_of,
    sparse_attention_of,
)
from deepspeed_alst.upstream.transformers import custom_loss_function, uses_attention_interface

TABLE = "families.json"
EXACT = "exact"
BY_FRAME = "exact, by frame"  # The frames of a video do not attend to each other, so ranks can encode them apart.


def verdicts() -> dict[str, str]:
    """Returns the verdict on training with text, by the name of the model's class."""
    return _table()["families"]


def media_verdict(model: PreTrainedModel, modality: str) -> str:
    """Returns the verdict on training this model with the modality "image" or "video"."""
    return _look_up(model, _table()[modality]) or "it is not among the families that are verified on them"


def swept_on() -> dict[str, str]:
    """Returns the versions of the libraries that the table was made with."""
    return _table()["versions"]


def model_class(config: PreTrainedConfig) -> Any:
    """Returns the auto class that loads the whole model, or without its tower if only that is known to be exact."""
    class_with_tower = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    if class_with_tower is None:
        return AutoModelForCausalLM
    has_text_only_class = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    # Emu3's saved runs hold only the text model, and must load that again.
    if has_text_only_class and (verdicts().get(class_with_tower) != EXACT or config.model_type == "emu3"):
        return AutoModelForCausalLM
    return AutoModelForImageTextToText


def check_model(model: PreTrainedModel, settings: Settings) -> None:
    """Raises `ValueError`, with the reason, unless this model trains exactly under these settings."""
    if not settings.allow_unverified_model:
        _check_family(model)
    _check_architecture(model)
    _check_positions(model)
    check_attachments(model)
    _check_config_options(model)
    _check_settings(model, settings)


def check_attachments(model: PreTrainedModel) -> None:
    """Refuses adapters and loss functions that a user can add at any time, and the token-wise check does not see."""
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


def rotary_depends_on_length(config: PreTrainedConfig) -> bool:
    return bool(re.search("'(dynamic|longrope)'", str(getattr(config.get_text_config(), "rope_parameters", ""))))


def check_attention_only(config: PreTrainedConfig) -> None:
    """Raises `ValueError` unless it is exact to shard only the attention, with no control over the other code."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager")
    check_model(model, Settings(activation_checkpointing=False))
    layers = find_parts(model).layers
    if any(map(mixers_of, layers)):
        obstacle = "recurrent or convolution layers"
    elif any(map(sparse_attention_of, layers)):
        obstacle = "sparse attention"
    elif any(map(indexes_tokens, layers)):
        obstacle = "a scale that depends on a token's index"
    elif getattr(config, "output_router_logits", False):
        obstacle = "a router balance loss"
    elif rotary_depends_on_length(config):
        obstacle = "a rotary embedding that depends on the length"
    else:
        return
    raise ValueError(
        f"{type(model).__name__} has {obstacle}, which pre-sharded batches cannot train exactly. "
        "Use deepspeed_alst.prepare, which can."
    )


@functools.cache
def _table() -> dict[str, dict[str, str]]:
    return json.loads(resources.files(__package__).joinpath(TABLE).read_text(encoding="utf-8"))


def _look_up(model: PreTrainedModel, verdicts_by_class: dict[str, str]) -> str | None:
    """Returns the model's verdict, or None if the table does not cover its class."""
    if not is_from_transformers(type(model)):
        return None
    class_name = type(model).__name__
    if model.get_output_embeddings() is None:
        # A model with another head, or with none, has the same decoder as its family's language model.
        language_classes = {**MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
        class_name = language_classes.get(model.config.model_type, class_name)
    return verdicts_by_class.get(class_name)


def _check_family(model: PreTrainedModel) -> None:
    verdict = _look_up(model, verdicts())
    if verdict != EXACT:
        reason = verdict or f"it is not among the families verified on transformers {swept_on()['transformers']}"
        raise ValueError(
            f"{type(model).__name__} is not known to train exactly: {reason}. "
            "Check it with `deepspeed-alst verify MODEL`; if that passes, set "
            "sequence_parallel.allow_unverified_model to true."
        )


def _check_architecture(model: PreTrainedModel) -> None:
    name = type(model).__name__
    parts = find_parts(model)
    if getattr(model.config, "is_encoder_decoder", False) and parts.head_kind is not HeadKind.LANGUAGE:
        raise ValueError(f"{name} is an encoder-decoder. Only decoders can be sharded.")
    if not uses_attention_interface(model) and not all(map(mixers_of, parts.layers)):
        raise ValueError(f"{name} mixes tokens in its own code, outside transformers' attention interface.")


def _check_positions(model: PreTrainedModel) -> None:
    name = type(model).__name__
    decoder = find_parts(model).decoder
    if any(hasattr(module, "create_position_ids_from_input_ids") for module in decoder.modules()):
        raise ValueError(
            f"{name} numbers its positions from the padding token's id, so documents cannot be told apart."
        )
    has_position_table = any(type(child).__name__.endswith("PositionalEmbedding") for child in decoder.children())
    if has_position_table and "position_ids" not in inspect.signature(decoder.forward).parameters:
        raise ValueError(f"{name} takes no position_ids, so it would number the tokens of each shard from zero.")


def _check_config_options(model: PreTrainedModel) -> None:
    """Refuses the options of a model's config that make an otherwise exact family inexact."""
    name = type(model).__name__
    config = model.config.get_text_config()
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise ValueError(f"{name} is configured for bidirectional attention. Only causal attention can be sharded.")
    for option in ("alibi", "z_loss_coefficient", "layerdrop"):
        if getattr(config, option, None):
            raise ValueError(f"{name} is configured with {option}, which cannot be sharded.")


def _check_settings(model: PreTrainedModel, settings: Settings) -> None:
    """Refuses the settings of the `sequence_parallel` section that this model cannot run with."""
    name = type(model).__name__
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None)
    layers = find_parts(model).layers
    # Sparse attention gathers keys and trades no heads.
    if any(map(sparse_attention_of, layers)) and all(
        sparse_attention_of(layer) or mixers_of(layer) for layer in layers
    ):
        return
    if isinstance(heads, int) and settings.size // settings.ring_size > heads:
        raise ValueError(
            f"sequence_parallel.size {settings.size} with ring_size {settings.ring_size} needs more than the {heads} "
            f"attention heads of {name}. Set ring_size to {smallest_ring(settings.size, heads)}."
        )
