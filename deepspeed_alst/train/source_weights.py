"""The weight files of the model that a run began from, and writing them again with trained values."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from deepspeed_alst.models.loading.model import source_file
from deepspeed_alst.upstream.conversions import CheckpointLayout

_SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")  # in the order in which transformers looks for them


class SourceWeights:
    """Maps the files into memory, so that they are read only at the end, and even if they are moved before it.

    `model` has just been loaded from `source`, and has no adapters yet.
    """

    def __init__(self, source: str, model: PreTrainedModel) -> None:
        self._index, self._paths = _weight_files(source, getattr(model.config, "transformers_weights", None))
        self._shards = {name: load_state_dict(str(path)) for name, path in self._paths.items()}
        shapes = {name: tensor.shape for shard in self._shards.values() for name, tensor in shard.items()}
        self._layout = CheckpointLayout(model, shapes)
        self.lacks_weights = self._layout.lacks_weights

    def write(self, state: Mapping[str, Tensor], folder: Path) -> bool:
        """Writes the same files with the values of the model's `state`. Returns whether some tensor's dtype differs.

        A tensor that the model lacks or has not changed is copied, and so keeps its precision.
        """
        restored, added = self._layout.restore(state)
        has_other_dtypes, files, size = False, dict[str, str](), 0
        for number, (file, shard) in enumerate(self._shards.items(), 1):
            tensors = dict(added) if number == len(self._shards) else {}
            for name, original in shard.items():
                trained = restored.get(name, original)
                tensors[name] = original if torch.equal(original.to(trained.dtype), trained) else trained
                has_other_dtypes |= tensors[name].dtype != original.dtype
            # safetensors takes no tensors that share memory.
            copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            save_file(copies, folder / _as_safetensors(file), {"format": "pt"})
            files |= dict.fromkeys(tensors, _as_safetensors(file))
            size += sum(tensor.nbytes for tensor in tensors.values())
        if self._index:
            index = {"metadata": {"total_size": size}, "weight_map": files}
            (folder / _as_safetensors(self._index[0])).write_text(json.dumps(index, indent=2, sort_keys=True))
        return has_other_dtypes

    def link(self, folder: Path) -> None:
        """Links to the source's own files from `folder`."""
        for name, path in self._paths.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(path)
        if self._index:
            (folder / self._index[0]).write_bytes(self._index[1])


def _weight_files(source: str, named: str | None) -> tuple[tuple[str, bytes] | None, dict[str, Path]]:
    """Returns the name and the content of the index, if there is one, and the files by name."""
    candidates = [named] if named else [each for name in _SINGLE_FILES for each in (name, f"{name}.index.json")]
    for name in candidates:
        if (path := source_file(source, name)) is None:
            continue
        if not name.endswith(".json"):
            return None, {name: path.absolute()}
        content = path.read_bytes()
        shards = sorted(set(json.loads(content)["weight_map"].values()))
        return (name, content), {shard: (path.parent / shard).absolute() for shard in shards}
    raise ValueError(f"--model {source} has no {' or '.join(candidates)}.")


def _as_safetensors(name: str) -> str:
    return name.replace("pytorch_model", "model").replace(".bin", ".safetensors")
