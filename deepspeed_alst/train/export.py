"""Saving the trained model: the source that it began from, with trained values."""

import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import deepspeed
from torch import Tensor, nn
from transformers import GenerationConfig

from deepspeed_alst.atomic import publish, writing
from deepspeed_alst.models.loading.source_files import GENERATION
from deepspeed_alst.parallel.collectives import raise_on_all_ranks
from deepspeed_alst.parallel.groups import Group
from deepspeed_alst.train.companions import Companions
from deepspeed_alst.train.run_state import dtype_name
from deepspeed_alst.train.source_weights import SourceWeights


class ModelWriter:
    """Writes a model's folder on one rank. `model` has just been loaded from `source`, and has no adapters yet."""

    def __init__(self, source: str, model: Any, companions: Companions) -> None:
        self._companions, self._dtype = companions, dtype_name(model.dtype)
        # Trained values have no quantized layout to go back to, so transformers saves such a model its own way.
        self._weights = None if companions.is_quantized else SourceWeights(source, model)
        self.source_lacks_weights = self._weights is not None and self._weights.lacks_weights

    def write(self, model: Any, state: dict[str, Tensor], is_untied: bool, folder: Path) -> None:
        if self._weights is None:
            self._companions.write(folder)
            if is_untied:
                model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
            model.generation_config = GenerationConfig()  # transformers loads some that it refuses to save.
            model.save_pretrained(folder, state_dict=state)
            self._companions.write(folder, only=GENERATION)
            return
        has_other_dtypes = self._weights.write(state, folder)
        self._companions.describe_weights(self._dtype if has_other_dtypes else None, is_untied)
        self._companions.write(folder)

    def write_adapter(self, model: Any, state: dict[str, Tensor], folder: Path, published_as: Path) -> None:
        """An adapter names its base model and cannot change its config. So a changed config gets a base of its own."""
        if self._companions.has_other_config and self._weights:
            self._companions.write(folder / "base")
            self._weights.link(folder / "base")
            model.active_peft_config.base_model_name_or_path = str(published_as.absolute() / "base")
        model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)


def save_model(model: Any, writer: ModelWriter | None, folder: Path, world: Group) -> None:
    """All ranks call this, and one has a `writer`.

    LoRA adapters are saved in `adapter`, and merged into the model, which cannot be trained after.
    """
    partial, is_writer = folder.with_name(f"{folder.name}.partial"), writer is not None
    adapter, adapted, untied = None, model, {}
    if hasattr(model, "peft_config"):
        adapter = _whole_state(model, is_writer, only_trainable=True)
        model = model.get_base_model()
        untied = _merge(model, is_writer)
    state = {
        name.replace(".base_layer", ""): value
        for name, value in (_whole_state(model, is_writer) | untied).items()
        if ".lora_" not in name
    }
    with raise_on_all_ranks(world), writing(folder.parent, partial):
        if writer is not None:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            if adapter is not None:
                writer.write_adapter(adapted, adapter, partial / "adapter", folder / "adapter")
            writer.write(model, state, bool(untied), partial)
            publish(partial, folder)


def _merge(model: nn.Module, is_writer: bool) -> dict[str, Tensor]:
    """Merge adapters in place. That would change a tied weight's other use too, so those are returned, by name."""
    uses = Counter(id(param) for _, param in model.named_parameters(remove_duplicate=False))
    untied = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            tied = {key: param for key, param in layer.named_parameters(name) if uses[id(param)] > 1}
            with deepspeed.zero.GatheredParameters(layer.parameters(), modifier_rank=0):
                before = {key: param.detach().clone() for key, param in tied.items()}
                layer.merge()
                for key, param in tied.items():
                    untied[key] = _copy(param, is_writer)
                    param.data.copy_(before[key])
    return untied


def _whole_state(model: nn.Module, is_writer: bool, only_trainable: bool = False) -> dict[str, Tensor]:
    """The state dict on the writer's CPU, gathered one weight at a time. Tied weights stay one tensor."""
    state, copies = {}, {}
    for name, value in model.state_dict(keep_vars=True).items():
        if value.requires_grad or ".lora_" in name or not only_trainable:
            if id(value) not in copies:
                with deepspeed.zero.GatheredParameters([value]):
                    copies[id(value)] = _copy(value, is_writer)
            state[name] = copies[id(value)]
    return state


def _copy(value: Tensor, is_writer: bool) -> Tensor:
    return value.detach().to("cpu", copy=True) if is_writer else value.new_empty(0)
