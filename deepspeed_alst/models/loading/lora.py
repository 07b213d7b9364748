"""Adds the LoRA adapters that the `--lora-*` flags describe to a model."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import is_peft_available

from deepspeed_alst.models.structure.parts import indexers_of
from deepspeed_alst.upstream.deepspeed import whole_shape

# The experts of an MoE layer store these two projections as one weight.
_FUSED_INTO = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}


@dataclass(frozen=True)
class Lora:
    """A `Lora` holds the settings of a run's adapters.

    By default alpha is twice the rank, and every linear projection gets an adapter, also each expert's. With
    `as_peft_chooses`, PEFT interprets the targets itself, as it does for runs that began before format version 5.
    """

    rank: int
    alpha: float | None = None
    targets: Sequence[str] | None = None
    as_peft_chooses: bool = False

    @classmethod
    def from_flags(cls, args: argparse.Namespace, as_peft_chooses: bool = False) -> "Lora | None":
        """Returns None if the flags ask for no adapters."""
        if not args.lora_rank:
            return None
        if not is_peft_available():
            raise ValueError("--lora-rank needs the `peft` package. Install it with pip.")
        return cls(args.lora_rank, args.lora_alpha, args.lora_targets, as_peft_chooses)

    def applied_to(self, model: Any) -> Any:
        """Adds the adapters to `model` in place, and returns PEFT's wrapper around it."""
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=self.rank, lora_alpha=self.alpha or 2 * self.rank, **self._target_options(model))
        return get_peft_model(model, config)

    def _target_options(self, model: Any) -> dict[str, Any]:
        """Returns the arguments of `LoraConfig` that say which modules and which weights get an adapter."""
        if self.as_peft_chooses:
            return {"target_modules": self.targets or "all-linear"}
        if self.targets:
            modules, weights = _resolve_targets(model, self.targets)
            return {"target_modules": modules, "target_parameters": weights}
        return {"target_modules": _projections(model), "target_parameters": _expert_weights(model)}


def _resolve_targets(model: Any, targets: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the full names of the modules and of the experts' weights that `targets` name.

    Every target must match. PEFT is content if one does, so a typo would train fewer adapters in silence.
    """
    experts = _expert_weights(model)
    modules: list[str] = []
    weights: list[str] = []
    for target in targets:
        parent, dot, leaf = target.rpartition(".")
        fused_target = parent + dot + _FUSED_INTO.get(leaf, leaf)
        matched_modules = [name for name, _ in model.named_modules() if _ends_with(name, target)]
        matched_weights = [name for name in experts if _ends_with(name, target) or _ends_with(name, fused_target)]
        if not matched_modules and not matched_weights:
            choices = sorted({name.rpartition(".")[2] for name in _projections(model) + experts})
            raise ValueError(f"--lora-targets {target} names no module. The linear ones are {', '.join(choices)}.")
        modules += matched_modules
        weights += matched_weights
    # Two targets may match the same name.
    return list(dict.fromkeys(modules)), list(dict.fromkeys(weights))


def _ends_with(name: str, suffix: str) -> bool:
    """Tells whether a dotted name ends with the whole components of `suffix`."""
    return name == suffix or name.endswith(f".{suffix}")


def _projections(model: Any) -> list[str]:
    """Returns the names of the linear layers that get an adapter by default.

    The head and routers get none. An indexer has no gradient, PEFT refuses Mamba's `out_proj`, and it takes a
    block-diagonal layer for a dense one.
    """
    names = []
    in_indexers = {module for indexer in indexers_of(model) for module in indexer.modules()}
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear | Conv1D) or module is model.get_output_embeddings():
            continue
        parent_name, _, leaf = name.rpartition(".")
        parent = model.get_submodule(parent_name)
        is_named_router = "router" in name.lower() or "router" in type(module).__name__.lower()
        is_gate_of_experts = leaf == "gate" and hasattr(parent, "experts")
        is_mamba_output = leaf == "out_proj" and hasattr(parent, "D")
        is_block_diagonal = type(module).__name__.endswith("GroupedLinear")
        if not (is_named_router or is_gate_of_experts or is_mamba_output or is_block_diagonal or module in in_indexers):
            names.append(name)
    return names


def _expert_weights(model: nn.Module) -> list[str]:
    """Returns the names of the three-dimensional weights that stack one projection of all a layer's experts."""
    return [name for name, weight in model.named_parameters() if "expert" in name and len(whole_shape(weight)) == 3]
