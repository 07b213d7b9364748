"""Saving the trained model for plain transformers."""

import json
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import deepspeed
from torch import Tensor, nn
from transformers import GenerationConfig

from deepspeed_alst.atomic import publish, writing
from deepspeed_alst.corpus.encode import Encoder
from deepspeed_alst.models.loading import source_file
from deepspeed_alst.parallel.collectives import raise_on_all_ranks
from deepspeed_alst.parallel.groups import Group

_GENERATION = "generation_config.json"
_KEPT = (
    *(_GENERATION, "preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)


@dataclass(frozen=True)
class Companions:
    """What is saved beside the weights. It is read before training, so that the end depends on no download."""

    tokenizer: Any
    files: dict[str, bytes]
    new_stops: Sequence[int]

    @classmethod
    def read(cls, encoder: Encoder, new_stops: Sequence[int]) -> "Companions":
        names = [*_KEPT, *["chat_template.json"] * (not encoder.options.chat_template)]
        files = {name: path.read_bytes() for name in names if (path := source_file(encoder.model, name))}
        return cls(encoder.tokenizer, files, new_stops)

    def write(self, folder: Path) -> None:
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        if self.new_stops:
            values = json.loads((folder / _GENERATION).read_bytes())
            stops = values.get("eos_token_id", self.tokenizer.eos_token_id)
            values["eos_token_id"] = [*([stops] if isinstance(stops, int) else stops or ()), *self.new_stops]
            values.pop("_from_model_config", None)
            (folder / _GENERATION).write_text(json.dumps(values, indent=2))


def save_final(model: Any, companions: Companions | None, folder: Path, world: Group) -> None:
    """Collective. The rank with `companions` writes.

    LoRA adapters are saved in `adapter`, and merged into the model, which cannot be trained after.
    """
    partial, is_writer = folder.with_suffix(".partial"), companions is not None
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
        if companions is not None:
            shutil.rmtree(partial, ignore_errors=True)
            if adapter is not None:
                adapted.save_pretrained(partial / "adapter", state_dict=adapter, save_embedding_layers=False)
            if untied:
                model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
            if _GENERATION in companions.files:  # transformers loads some that it refuses to save.
                model.generation_config = GenerationConfig()
            model.save_pretrained(partial, state_dict=state)
            companions.write(partial)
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
