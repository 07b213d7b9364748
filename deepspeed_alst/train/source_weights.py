"""Reads the weight files of the model that a run began from, and writes them again with the trained values."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from deepspeed_alst.models.loading.model import source_file
from deepspeed_alst.upstream.conversions import CheckpointLayout

# transformers looks for the weights under these names, in this order.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class _Index(NamedTuple):
    """An `_Index` is the JSON file that says which of a model's several weight files holds each tensor."""

    name: str
    content: bytes


class SourceWeights:
    """Holds the weight files of `source`, from which `model` has just been loaded. The model has no adapters yet.

    The files are mapped into memory, so that they are read only at the end of the run, even if they are moved before.
    """

    def __init__(self, source: str, model: PreTrainedModel) -> None:
        self._index, self._paths = _find_weight_files(source, getattr(model.config, "transformers_weights", None))
        self._tensors_by_file = {name: load_state_dict(str(path)) for name, path in self._paths.items()}
        shapes = {name: tensor.shape for tensors in self._tensors_by_file.values() for name, tensor in tensors.items()}
        self._layout = CheckpointLayout(model, shapes)
        self.lacks_weights = self._layout.lacks_weights

    def write(self, state: Mapping[str, Tensor], folder: Path) -> bool:
        """Writes the source's files as safetensors, with the values of the model's `state` dict.

        A tensor that the model lacks or has not changed is copied, and so keeps its precision. A weight that the source
        lacks is added to the last file. Returns whether some tensor has another dtype than in the source.
        """
        trained, added = self._layout.restore(state)
        last_file = list(self._tensors_by_file)[-1]
        dtype_is_changed = False
        file_of_tensor: dict[str, str] = {}
        total_bytes = 0
        for file, originals in self._tensors_by_file.items():
            tensors = dict(added) if file == last_file else {}
            for name, original in originals.items():
                tensors[name] = _original_if_unchanged(original, trained.get(name, original))
                if tensors[name].dtype != original.dtype:
                    dtype_is_changed = True
            _save(tensors, folder / _as_safetensors(file))
            file_of_tensor |= dict.fromkeys(tensors, _as_safetensors(file))
            total_bytes += sum(tensor.nbytes for tensor in tensors.values())
        if self._index:
            index = {"metadata": {"total_size": total_bytes}, "weight_map": file_of_tensor}
            (folder / _as_safetensors(self._index.name)).write_text(json.dumps(index, indent=2, sort_keys=True))
        return dtype_is_changed

    def link(self, folder: Path) -> None:
        """Gives `folder` the source's own weights, as symbolic links to its files."""
        for name, path in self._paths.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(path)
        if self._index:
            (folder / self._index.name).write_bytes(self._index.content)


def _find_weight_files(source: str, name_in_config: str | None) -> tuple[_Index | None, dict[str, Path]]:
    """Returns the source's index, if it has one, and the paths of its weight files by name."""
    candidates = [name_in_config] if name_in_config else _WEIGHT_FILES
    for name in candidates:
        path = source_file(source, name)
        if path is None:
            continue
        if not name.endswith(".json"):
            return None, {name: path.absolute()}
        index = _Index(name, path.read_bytes())
        files = sorted(set(json.loads(index.content)["weight_map"].values()))
        return index, {file: (path.parent / file).absolute() for file in files}
    raise ValueError(f"--model {source} has no {' or '.join(candidates)}.")


def _original_if_unchanged(original: Tensor, trained: Tensor) -> Tensor:
    return original if torch.equal(original.to(trained.dtype), trained) else trained


def _save(tensors: Mapping[str, Tensor], path: Path) -> None:
    # The tensors are copied, because safetensors takes none that share memory.
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(copies, path, {"format": "pt"})


def _as_safetensors(file: str) -> str:
    return file.replace("pytorch_model", "model").replace(".bin", ".safetensors")
