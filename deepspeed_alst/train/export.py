"""Saves the trained model as a copy of its source, which has the same files and tensor names but trained values."""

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
        self._companions = companions
        self._dtype = dtype_name(model.dtype)
        # Trained values have no quantized layout to go back to, so transformers saves such a model its own way.
        self._source_weights = None if companions.is_quantized else SourceWeights(source, model)
        self.source_lacks_weights = self._source_weights is not None and self._source_weights.lacks_weights

    def write(self, model: Any, state: dict[str, Tensor], is_untied: bool, folder: Path) -> None:
        """Writes the whole `state` dict. `is_untied` says that merging an adapter has parted the head and embedding."""
        if self._source_weights is None:
            self._write_with_transformers(model, state, is_untied, folder)
            return
        dtype_is_changed = self._source_weights.write(state, folder)
        if is_untied:
            self._companions.record_untied_embeddings()
        if dtype_is_changed:
            self._companions.record_dtype(self._dtype)
        self._companions.write(folder)

    def write_adapter(self, peft_model: Any, state: dict[str, Tensor], folder: Path, published_as: Path) -> None:
        """Writes the LoRA adapter to `folder`, which will be renamed to `published_as`.

        An adapter names its base model and cannot change that model's config. So if the run has changed the config, the
        adapter gets a base model of its own, which has that config and links to the source's weights.
        """
        if self._companions.config_is_changed and self._source_weights:
            self._companions.write(folder / "base")
            self._source_weights.link(folder / "base")
            peft_model.active_peft_config.base_model_name_or_path = str(published_as.absolute() / "base")
        peft_model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)

    def _write_with_transformers(self, model: Any, state: dict[str, Tensor], is_untied: bool, folder: Path) -> None:
        self._companions.write(folder)
        if is_untied:
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False
        # transformers loads some generation configs that it refuses to save. So it saves an empty one, which the
        # source's then replaces.
        model.generation_config = GenerationConfig()
        model.save_pretrained(folder, state_dict=state)
        self._companions.write_file(GENERATION, folder)


def save_model(model: Any, writer: ModelWriter | None, folder: Path, world: Group) -> None:
    """Gathers the model and writes it to `folder`. All ranks must call this function, and exactly one has a `writer`.

    LoRA adapters are saved in `folder / "adapter"` and also merged into the model, which cannot be trained afterwards.
    """
    is_writer = writer is not None
    base_model = model
    adapter_state = None
    untied_weights: dict[str, Tensor] = {}
    if hasattr(model, "peft_config"):
        adapter_state = _gather_state(model, is_writer, only_adapters=True)
        base_model = model.get_base_model()
        untied_weights = _merge_adapters(base_model, is_writer)
    state = _without_adapters(_gather_state(base_model, is_writer) | untied_weights)

    partial = folder.with_name(f"{folder.name}.partial")
    with raise_on_all_ranks(world), writing(folder.parent, partial):
        if writer is not None:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            if adapter_state is not None:
                writer.write_adapter(model, adapter_state, partial / "adapter", published_as=folder / "adapter")
            writer.write(base_model, state, bool(untied_weights), partial)
            publish(partial, folder)


def _merge_adapters(model: nn.Module, is_writer: bool) -> dict[str, Tensor]:
    """Merges each adapter into its layer's weight in place, unless that weight is tied.

    Merging into a tied weight would change its other use too. So such a weight keeps its value, and a merged copy of it
    is returned under its name.
    """
    uses = Counter(id(param) for _, param in model.named_parameters(remove_duplicate=False))
    untied_weights = {}
    for layer_name, layer in model.named_modules():
        if not hasattr(layer, "lora_A"):
            continue
        tied = {name: param for name, param in layer.named_parameters(prefix=layer_name) if uses[id(param)] > 1}
        with deepspeed.zero.GatheredParameters(layer.parameters(), modifier_rank=0):
            unmerged = {name: param.detach().clone() for name, param in tied.items()}
            layer.merge()
            for name, param in tied.items():
                untied_weights[name] = _copy_for_writer(param, is_writer)
                param.data.copy_(unmerged[name])
    return untied_weights


def _without_adapters(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drops the adapters from a state dict, and gives each adapted weight the name that it had before PEFT."""
    return {name.replace(".base_layer", ""): tensor for name, tensor in state.items() if ".lora_" not in name}


def _gather_state(model: nn.Module, is_writer: bool, only_adapters: bool = False) -> dict[str, Tensor]:
    """Returns the state dict in the writer's host memory. Tied weights stay one tensor.

    Under ZeRO-3 the weights are gathered one at a time, so that no device ever holds them all.
    """
    state = {}
    copies_by_id = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if only_adapters and not tensor.requires_grad and ".lora_" not in name:
            continue
        if id(tensor) not in copies_by_id:
            with deepspeed.zero.GatheredParameters([tensor]):
                copies_by_id[id(tensor)] = _copy_for_writer(tensor, is_writer)
        state[name] = copies_by_id[id(tensor)]
    return state


def _copy_for_writer(tensor: Tensor, is_writer: bool) -> Tensor:
    """Returns a copy in host memory on the writer's rank, and an empty tensor on the others."""
    return tensor.detach().to("cpu", copy=True) if is_writer else tensor.new_empty(0)
