"""LoRA adapters, as the commands' flags describe them."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import is_peft_available

from deepspeed_alst.upstream.deepspeed import whole_shape

_FUSED_INTO = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}


@dataclass(frozen=True)
class Lora:
    """By default alpha is twice the rank, and every projection gets an adapter, also each expert's.

    With `as_peft_chooses`, PEFT reads the targets itself, as it did for runs that began before format 5.
    """

    rank: int
    alpha: float | None = None
    targets: Sequence[str] | None = None
    as_peft_chooses: bool = False

    @classmethod
    def from_flags(cls, args: argparse.Namespace, as_peft_chooses: bool = False) -> "Lora | None":
        if not args.lora_rank:
            return None
        if not is_peft_available():
            raise ValueError("--lora-rank needs the `peft` package. Install it with pip.")
        return cls(args.lora_rank, args.lora_alpha, args.lora_targets, as_peft_chooses)

    def applied_to(self, model: Any) -> Any:
        from peft import LoraConfig, get_peft_model

        targets: dict[str, Any]
        if self.as_peft_chooses:
            targets = {"target_modules": self.targets or "all-linear"}
        elif self.targets:
            targets = self._named_targets(model)
        else:
            targets = {"target_modules": list(_projections(model)), "target_parameters": _expert_weights(model)}
        return get_peft_model(model, LoraConfig(r=self.rank, lora_alpha=self.alpha or 2 * self.rank, **targets))

    def _named_targets(self, model: Any) -> dict[str, list[str]]:
        """PEFT is content if one name matches, so a typo would train fewer adapters in silence."""
        modules, weights, experts = dict[str, None](), dict[str, None](), _expert_weights(model)
        for target in self.targets or ():
            own_modules = [name for name, _ in model.named_modules() if f".{name}".endswith(f".{target}")]
            stem, _, last = f".{target}".rpartition(".")
            endings = f".{target}", f"{stem}.{_FUSED_INTO.get(last, last)}"
            own_weights = [name for name in experts if f".{name}".endswith(endings)]
            if not own_modules and not own_weights:
                names = sorted({name.rpartition(".")[2] for name in (*_projections(model), *experts)})
                raise ValueError(f"--lora-targets {target} names no module. The linear ones are {', '.join(names)}.")
            modules |= dict.fromkeys(own_modules)
            weights |= dict.fromkeys(own_weights)
        return {"target_modules": list(modules), "target_parameters": list(weights)}


def _projections(model: Any) -> Iterator[str]:
    """Yields the linear layers, but for the head, routers, and Mamba's `out_proj`, which PEFT refuses."""
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear | Conv1D) or module is model.get_output_embeddings():
            continue
        parent_name, _, own_name = name.rpartition(".")
        parent = model.get_submodule(parent_name)
        is_router = "router" in f"{name} {type(module).__name__}".lower() or (
            own_name == "gate" and hasattr(parent, "experts")
        )
        if not is_router and not (own_name == "out_proj" and hasattr(parent, "D")):
            yield name


def _expert_weights(model: nn.Module) -> list[str]:
    """Returns the weights that stack one projection of all a layer's experts."""
    return [name for name, weight in model.named_parameters() if "expert" in name and len(whole_shape(weight)) == 3]
