"""Loading the model to train."""

import argparse
import copy
import itertools
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.integrations import HfDeepSpeedConfig
from transformers.utils import is_accelerate_available

from deepspeed_alst.config import read_settings
from deepspeed_alst.models.loading.model import load_model_config, with_context
from deepspeed_alst.models.structure.families import EXACT, media_verdict, model_class
from deepspeed_alst.models.structure.parts import language_model
from deepspeed_alst.models.vision.tower import Tower
from deepspeed_alst.planner.zero_states import WeightCounts
from deepspeed_alst.upstream.conversions import loading_partitioned
from deepspeed_alst.upstream.deepspeed import whole_shape
from deepspeed_alst.upstream.patching import raised_inside

_POSITION_TABLE = re.compile(r"wpe|positions?_emb|embed_positions|pos_encoding")


def trained_config(args: argparse.Namespace, first_version: int) -> PreTrainedConfig:
    """Returns the model's config with the flags' changes. `first_version` is the format in which the run began."""
    config = load_model_config(args.model, args.trust_remote_code, args.config_overrides, literally=first_version < 5)
    if args.extend_context:
        return with_context(config, args.max_length, args.extend_context, args.trust_remote_code)
    return config


def load_model(
    args: argparse.Namespace,
    model_config: PreTrainedConfig,
    config: dict[str, Any] | None,
    dtype: torch.dtype,
    first_version: int,
) -> Any:
    """If the DeepSpeed `config` has ZeRO-3 and accelerate is installed, no rank holds the model whole.

    `first_version` is the format in which the run began. Before 3, runs loaded no tower of their own.
    """
    loader = model_class(model_config) if first_version >= 3 else AutoModelForCausalLM
    try:
        # This also imports the model's classes, as `zero.Init` strips the decorators off those imported under it.
        with torch.device("meta"):
            fresh = loader.from_config(copy.deepcopy(model_config), trust_remote_code=args.trust_remote_code)
        # transformers partitions while this object lives.
        partitioning = HfDeepSpeedConfig(config) if config and is_accelerate_available() else None
        with loading_partitioned(fresh):
            model = loader.from_pretrained(
                args.model,
                config=copy.deepcopy(model_config),
                dtype=dtype,
                attn_implementation=args.attn_implementation,
                trust_remote_code=args.trust_remote_code,
            )
    except Exception as error:
        if message := _why_not_loaded(error, args):
            raise ValueError(message) from None
        raise
    del partitioning
    if first_version >= 5:  # Loading thaws the weights that a model's own code freezes, such as a router's bias.
        frozen = {name for name, weight in fresh.named_parameters() if not weight.requires_grad}
        for name, weight in model.named_parameters():
            if name in frozen:
                weight.requires_grad_(False)
    return model.train()


def _why_not_loaded(error: Exception, args: argparse.Namespace) -> str | None:
    """Returns the cause and the cure of the failures that a user can mend."""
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


def set_up_tower(model: nn.Module, reads: Collection[str], trains: bool, frozen: bool, config: dict[str, Any]) -> None:
    """The data `reads` these modalities, and `trains` on some. Otherwise weight decay alone would change the tower."""
    inner = language_model(model)
    tower = Tower.of(inner)
    for modality in reads:
        verdict = media_verdict(inner, modality)
        if not verdict.startswith(EXACT) and not read_settings(config).allow_unverified_model:
            raise ValueError(f"--model is not known to train exactly on {modality}s: {verdict}. Train it on text.")
    if frozen and not (tower and tower.stacks):
        raise ValueError("--model has no vision tower with layers of its own. Leave out --freeze-tower.")
    for module in () if not tower else tower.modules if not trains else tower.stacks * frozen:
        module.requires_grad_(False)


def check_positions(model: Any, longest: int) -> None:
    """A model that looks positions up in a table fails past its end, maybe hours into a run."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not limit or longest <= limit:
        return
    for name, table in itertools.chain(model.named_parameters(), model.named_buffers()):
        shape = whole_shape(table)
        # Some tables keep two rows for padding, and those with `make_weights` grow as needed.
        grows = hasattr(model.get_submodule(name.rpartition(".")[0]), "make_weights")
        if _POSITION_TABLE.search(name) and len(shape) == 2 and 0 <= shape[0] - limit <= 2 and not grows:
            raise ValueError(
                f"--model has a table of only {limit:,} positions, and a document has {longest:,} tokens. "
                f"Pass --max-length {limit} or less."
            )


def count_weights(model: nn.Module) -> str:
    counts = WeightCounts.of(model)
    trained, total = counts.trained, counts.total
    return f"Trained weights: {trained:,} of {total:,}, or {trained / total:.2%}."
