"""Reads the arguments of `generate`, and refuses those whose result could not be that of one device."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation.configuration_utils import GenerationMode

from deepspeed_alst.models.points.base import CannotShardGeneration
from deepspeed_alst.models.structure.families import rotary_depends_on_length
from deepspeed_alst.upstream.transformers import effective_generation_config

_UNSHARDED = "Remove it, or use model.generate, which is not sharded."
_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)
_REFUSED_ARGUMENTS = {
    "assistant_model": "has the model check several tokens at once",
    "custom_generate": "replaces transformers' loop",
    "cache": "is not sharded",
    "past_key_values": "is not sharded",
    "cache_params": "is not sharded",
    "adapter_names": "picks an adapter for each row",
    "mm_encoder_outputs": "stands in for the pixels, which the ranks divide",
}
_REFUSED_OPTIONS = {
    "max_time": "would stop the ranks at different tokens",
    "token_healing": "generates a second time",
    "output_attentions": "needs all keys on one device",
    "output_hidden_states": "needs the whole prompt on one device",
}
# `generate` takes these itself. Every other argument is part of its config, or goes to the model.
_OWN_ARGUMENTS = (
    "inputs",
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "synced_gpus",
    "streamer",
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
    "tokenizer",
    "assistant_tokenizer",
    "trust_remote_code",
    *_REFUSED_ARGUMENTS,
)


class GenerateOptions(NamedTuple):
    """`GenerateOptions` divide the caller's arguments between transformers' loop and the pass over the prompts.

    Attributes:
        for_loop: The arguments for the model's own `generate`. They lack the pixels, which it would encode whole.
        for_model: The arguments that the caller meant for the model's forward.
        copies: The number of rows that the loop makes of each prompt.
    """

    for_loop: dict[str, Any]
    for_model: dict[str, Any]
    copies: int


def read_options(model: PreTrainedModel, arguments: Mapping[str, Any]) -> GenerateOptions:
    """Raises `CannotShardGeneration` for a model or an argument that sharded generation cannot serve."""
    if not model.can_generate():
        raise ValueError(f"{type(model).__name__} cannot generate. Pass a causal language model.")
    for name, reason in _REFUSED_ARGUMENTS.items():
        if arguments.get(name) is not None:
            raise CannotShardGeneration(f"{name} {reason}", _UNSHARDED)
    mask = arguments.get("attention_mask")
    if isinstance(mask, Tensor) and (mask.int().diff() < 0).any():
        raise CannotShardGeneration("a prompt has holes or is padded on the right", 'Pad with padding_side="left".')
    others = {name: value for name, value in arguments.items() if name not in _OWN_ARGUMENTS}
    config, for_model = effective_generation_config(model, others.pop("generation_config", None), others)
    _check_config(model, config)

    for_loop = {name: value for name, value in arguments.items() if not name.startswith("pixel_values")}
    for_loop["synced_gpus"] = False  # The ranks meet in every forward pass instead.
    # These three only trade memory against time on one device.
    if not config.use_cache:
        for_loop["use_cache"] = True
    if config.cache_implementation is not None:
        for_loop["cache_implementation"] = "dynamic"
    if config.prefill_chunk_size is not None:
        for_loop["prefill_chunk_size"] = None
    return GenerateOptions(for_loop, for_model, copies=max(config.num_beams, config.num_return_sequences))


def check_adapters(model: nn.Module) -> None:
    """Refuses PEFT's learned prompts, which a wrapper around the language model adds in its own `generate`."""
    if getattr(model, "prompt_encoder", None) is not None:
        raise CannotShardGeneration("the adapter learns a prompt", "Use model.generate, which is not sharded.")


def _check_config(model: PreTrainedModel, config: GenerationConfig) -> None:
    for name, reason in _REFUSED_OPTIONS.items():
        if getattr(config, name):
            raise CannotShardGeneration(f"{name} {reason}", _UNSHARDED)
    mode = config.get_generation_mode()
    if mode not in _MODES:
        raise CannotShardGeneration(
            f"it has no {mode.value.replace('_', ' ')}", "Use sampling, or greedy or beam search."
        )
    if config.guidance_scale not in (None, 1):
        raise CannotShardGeneration("guidance_scale runs the model on a second prompt", _UNSHARDED)
    if config.cache_implementation in ("quantized", "paged"):
        raise CannotShardGeneration(f'cache_implementation="{config.cache_implementation}" is not sharded', _UNSHARDED)
    if not config.use_cache and rotary_depends_on_length(model.config):
        raise CannotShardGeneration(
            "without a cache, this model's rotary embedding would change all keys at each step", "Pass use_cache=True."
        )
