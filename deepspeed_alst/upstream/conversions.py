"""Undoing what transformers does to a checkpoint's tensors when it loads them: renaming, fusing and splitting.

Its own `save_pretrained` reverses the renamings by pattern, which also renames tensors that were never renamed. So
names are followed forward here, from the checkpoint, and only the changes of layout are reversed.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.integrations import deepspeed as zero_3_loading

from deepspeed_alst.upstream.patching import patch_attribute


class CheckpointLayout:
    """Relates a model's state dict to the checkpoint that it was loaded from, whose tensors have these `shapes`."""

    def __init__(self, model: PreTrainedModel, shapes: Mapping[str, torch.Size]) -> None:
        with torch.device("meta"):  # Some conversions read a weight's shape, which ZeRO-3 hides.
            self._model = type(model)(copy.deepcopy(model.config))
        self._shapes, state, prefix = shapes, self._model.state_dict(keep_vars=True), model.base_model_prefix
        transforms = get_model_conversion_mapping(self._model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]

        self._renamed: dict[str, str] = {}  # the model's name for each tensor that keeps its layout
        self._converted: dict[str, str] = {}  # the checkpoint's name for each other one, by its name after renaming
        patterns = set()
        for name in sorted(shapes, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, prefix, state)
            if target not in state and name in state:
                target, pattern = rename_source_key(name, [], [], prefix, state)
            if target in state and pattern is None:
                self._renamed[name] = target
            elif target in state:
                patterns.add(pattern)
                self._converted[rename_source_key(name, renamings, [])[0].removeprefix(f"{prefix}.")] = name
        self._model._weight_conversions = [each for each in converters if patterns & {*each.source_patterns}]
        with torch.no_grad():  # A layout that cannot be restored must fail now, and not after training.
            self.lacks_weights = bool(self.restore(state)[1])

    def restore(self, state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Returns the state dict under the checkpoint's names and layouts, and the weights which that lacks."""
        restored = {name: state[target] for name, target in self._renamed.items()}
        taken, lacking = set(self._renamed.values()), {}
        rest = {name: tensor for name, tensor in state.items() if name not in taken}
        for name, tensor in revert_weight_conversion(self._model, rest).items():
            original = self._converted.get(name.removeprefix(f"{self._model.base_model_prefix}."))
            if original is None:
                lacking[name] = tensor
            elif tensor.shape != self._shapes[original] and tensor.dim() > 1:
                restored[original] = tensor.mT  # A transposition that depends on the shape is not reversed.
            else:
                restored[original] = tensor
        for name in (*self._renamed, *self._converted.values()):
            if name not in restored or restored[name].shape != self._shapes[name]:
                raise ValueError(
                    f"transformers cannot give the tensor {name} of --model its layout back. Load the model, save it "
                    "with save_pretrained(folder, save_original_format=False), and train that folder."
                )
        stored, buffers = (
            {id(tensor) for tensor in restored.values()},
            dict(self._model.named_buffers(remove_duplicate=False)),
        )
        for name, tensor in list(lacking.items()):
            if id(tensor) in stored or name in buffers:  # A tied weight is stored once.
                del lacking[name]
            stored.add(id(tensor))
        return restored, lacking


@contextmanager
def loading_partitioned(whole: PreTrainedModel) -> Iterator[None]:
    """Inside the block, loading under ZeRO-3 reads no shape of a partitioned weight. `whole` is a copy on `meta`."""
    convert = zero_3_loading._apply_weight_conversions_to_state_dict
    load = modeling_utils._load_state_dict_into_zero3_model

    def convert_like_whole(model: PreTrainedModel, *args: Any) -> Any:
        return convert(whole, *args)

    def load_and_mark(model: PreTrainedModel, *args: Any) -> Any:
        """Some families' `_init_weights` read a weight's shape before they find that it needs no values."""
        result = load(model, *args)
        for module in model.modules():
            is_loaded = [getattr(weight, "_is_hf_initialized", False) for weight in module.parameters()]
            if is_loaded and all(is_loaded) and not list(module.buffers()):
                module._is_hf_initialized = True
        return result

    with (
        patch_attribute(zero_3_loading, "_apply_weight_conversions_to_state_dict", convert_like_whole),
        patch_attribute(modeling_utils, "_load_state_dict_into_zero3_model", load_and_mark),
    ):
        yield
