"""Loads the model that a run trains, and checks it against the run's data."""

import argparse
import copy
import itertools
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.integrations import HfDeepSpeedConfig
from transformers.utils import is_accelerate_available

from deepspeed_alst.config import read_settings
from deepspeed_alst.models.loading.model import build_skeleton
from deepspeed_alst.models.loading.overrides import with_context, with_overrides
from deepspeed_alst.models.structure.families import EXACT, media_verdict, model_class
from deepspeed_alst.models.structure.parts import indexers_of, language_model
from deepspeed_alst.models.vision.tower import Tower
from deepspeed_alst.planner.costs.zero_states import WeightCounts
from deepspeed_alst.train.compatibility import Compatibility
from deepspeed_alst.train.run_state import RunState
from deepspeed_alst.upstream.conversions import loading_partitioned
from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.upstream.patching import raised_inside

_POSITION_TABLE_NAME = re.compile(r"wpe|positions?_emb|embed_positions|pos_encoding")


def trained_config(
    source_config: PreTrainedConfig, args: argparse.Namespace, compatibility: Compatibility
) -> PreTrainedConfig:
    """Returns the config of `--model` with the changes of `--config-overrides` and `--extend-context`."""
    config = with_overrides(source_config, args.config_overrides, literally=compatibility.takes_overrides_literally)
    if args.extend_context:
        return with_context(config, args.max_length, args.extend_context, args.trust_remote_code)
    return config


def load_model(
    args: argparse.Namespace, model_config: PreTrainedConfig, deepspeed_config: dict[str, Any] | None, state: RunState
) -> Any:
    """Loads the weights of `--model` in the dtype that `state` records, and returns the model in training mode.

    If `deepspeed_config` has ZeRO-3, the weights are partitioned while they load, where transformers can do that.
    """
    auto_class = model_class(model_config) if state.compatibility.loads_vision_tower else AutoModelForCausalLM
    try:
        # This also imports the model's classes, as `zero.Init` strips the decorators off those imported under it.
        skeleton = build_skeleton(model_config, args.trust_remote_code, auto_class)
        partitioning = None
        if deepspeed_config and _can_load_partitioned(skeleton):
            # transformers partitions the weights that it loads for as long as this object lives.
            partitioning = HfDeepSpeedConfig(deepspeed_config)
        with loading_partitioned(skeleton):
            model = auto_class.from_pretrained(
                args.model,
                config=copy.deepcopy(model_config),
                dtype=getattr(torch, state.dtype),
                attn_implementation=args.attn_implementation,
                trust_remote_code=args.trust_remote_code,
            )
    except Exception as error:
        message = _explain_loading_error(error, args)
        if message:
            raise ValueError(message) from None
        raise
    del partitioning
    if state.compatibility.keeps_frozen_weights:
        _freeze_as_in(skeleton, model)
    for indexer in indexers_of(model):  # It gets no gradient, so weight decay alone would change it.
        indexer.requires_grad_(False)
    return model.train()


def _can_load_partitioned(skeleton: nn.Module) -> bool:
    # A parametrization such as `weight_norm` reads its weight when it is built, after ZeRO-3 has taken that away.
    has_parametrization = any(parametrize.is_parametrized(module) for module in skeleton.modules())
    return is_accelerate_available() and not has_parametrization


def _freeze_as_in(skeleton: nn.Module, model: nn.Module) -> None:
    """Freezes the weights that the model's own code freezes, such as a router's bias, because loading thaws them."""
    frozen_names = {name for name, weight in skeleton.named_parameters() if not weight.requires_grad}
    for name, weight in model.named_parameters():
        if name in frozen_names:
            weight.requires_grad_(False)


def _explain_loading_error(error: Exception, args: argparse.Namespace) -> str | None:
    """Returns the cause and the cure of a failure that a user can mend, and None for any other."""
    cause = str(error).rstrip(". ")
    if raised_inside(error, "kernels") and not args.attn_implementation:
        return (
            f"On a GPU, transformers fetches kernels for --model from the hub, and that failed: {cause}. Give the "
            "nodes access to the hub, or set USE_HUB_KERNELS=0 to train without those kernels."
        )
    if isinstance(error, ImportError):
        other_cure = ", or leave out --attn-implementation" if args.attn_implementation else ""
        return f"--model {args.model} did not load: {cause}. Install what is missing{other_cure}."
    if isinstance(error, RuntimeError) and "ignore_mismatched_sizes" in cause:
        return (
            f"The weights of --model {args.model} have other shapes than its config gives them, as listed above. "
            "Change no size with --config-overrides or in config.json."
        )
    return None


def set_up_tower(
    model: nn.Module, modalities: Collection[str], trains_on_media: bool, freeze_tower: bool, config: dict[str, Any]
) -> None:
    """Refuses `modalities` that the model is not known to train exactly on, and freezes what the run does not train.

    Without images or videos in the training data, the vision tower and its projector are frozen, since weight decay
    alone would change them. `freeze_tower` leaves a projector beside the tower trainable.
    """
    unwrapped = language_model(model)
    tower = Tower.of(unwrapped)
    for modality in modalities:
        verdict = media_verdict(unwrapped, modality)
        if not verdict.startswith(EXACT) and not read_settings(config).allow_unverified_model:
            raise ValueError(f"--model is not known to train exactly on {modality}s: {verdict}. Train it on text.")
    if freeze_tower and not (tower and tower.stacks):
        raise ValueError("--model has no vision tower with layers of its own. Leave out --freeze-tower.")
    if tower is None:
        return
    if not trains_on_media:
        for module in tower.modules:
            module.requires_grad_(False)
    elif freeze_tower:
        for module in tower.stacks:
            module.requires_grad_(False)


def check_positions(model: Any, longest_document: int) -> None:
    """Refuses a document that is longer than the model's table of position embeddings, if it has such a table.

    The lookup would fail past the table's end, maybe hours into the run.
    """
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit and longest_document > limit and _has_position_table(model, limit):
        raise ValueError(
            f"--model has a table of only {limit:,} positions, and a document has {longest_document:,} tokens. "
            f"Pass --max-length {limit} or less."
        )


def _has_position_table(model: nn.Module, positions: int) -> bool:
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        shape = whole_shape(tensor)
        has_a_row_per_position = len(shape) == 2 and positions <= shape[0] <= positions + 2  # Two may be for padding.
        grows_as_needed = hasattr(model.get_submodule(name.rpartition(".")[0]), "make_weights")
        if _POSITION_TABLE_NAME.search(name) and has_a_row_per_position and not grows_as_needed:
            return True
    return False


def describe_trained_weights(model: nn.Module) -> str:
    counts = WeightCounts.of(model)
    return f"Trained weights: {counts.trained:,} of {counts.total:,}, or {counts.trained / counts.total:.2%}."
