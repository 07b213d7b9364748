"""Holds the private names of transformers that concern loading and saving a model.

When transformers loads a checkpoint, it renames, fuses and splits tensors. Its own `save_pretrained` reverses the
renamings by pattern, which also renames tensors that were never renamed. So `CheckpointLayout` follows each name
forward from the checkpoint, and reverses only the changes of layout.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, core_model_loading, modeling_utils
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

# This key of a generation config says that its values were derived from the model's config, and set by nobody.
DERIVED_GENERATION_CONFIG = "_from_model_config"


class CheckpointLayout:
    """Relates a model's state dict to the checkpoint that it was loaded from, whose tensors have these `shapes`.

    `lacks_weights` says whether the model has weights that the checkpoint does not hold.
    """

    def __init__(self, model: PreTrainedModel, shapes: Mapping[str, torch.Size]) -> None:
        self._shapes = shapes
        with torch.device("meta"):  # Some conversions read a weight's shape, which ZeRO-3 hides.
            self._skeleton = type(model)(copy.deepcopy(model.config))
        # For each tensor that keeps its layout, this maps the checkpoint's name to the model's.
        self._renamed: dict[str, str] = {}
        # For each tensor that is fused, split or transposed, this maps its name after renaming to the checkpoint's.
        self._converted: dict[str, str] = {}

        state = self._skeleton.state_dict(keep_vars=True)
        self._follow_names(state)
        with torch.no_grad():  # A layout that cannot be restored must fail before training, and not after it.
            _, lacking = self.restore(state)
        self.lacks_weights = bool(lacking)

    def restore(self, state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Returns the tensors of `state` under the checkpoint's names and layouts, and the weights which that lacks."""
        restored = {name: state[model_name] for name, model_name in self._renamed.items()}
        only_renamed = set(self._renamed.values())
        to_convert = {name: tensor for name, tensor in state.items() if name not in only_renamed}
        unmatched = {}
        for name, tensor in revert_weight_conversion(self._skeleton, to_convert).items():
            saved_name = self._converted.get(self._without_prefix(name))
            if saved_name is None:
                unmatched[name] = tensor
            elif tensor.shape != self._shapes[saved_name] and tensor.dim() > 1:
                restored[saved_name] = tensor.mT  # transformers does not reverse a transposition that depends on shape.
            else:
                restored[saved_name] = tensor
        self._check_complete(restored)
        return restored, self._weights_to_add(unmatched, restored)

    def _follow_names(self, state: Mapping[str, Tensor]) -> None:
        """Finds what loading does to each of the checkpoint's tensors. One that the model does not load is left out."""
        prefix = self._skeleton.base_model_prefix
        transforms = get_model_conversion_mapping(self._skeleton)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        used_patterns = set()
        for name in sorted(self._shapes, key=dot_natural_key):
            model_name, pattern = _name_in_model(name, renamings, converters, prefix, state)
            if model_name not in state:
                continue
            if pattern is None:
                self._renamed[name] = model_name
            else:
                used_patterns.add(pattern)
                renamed, _ = rename_source_key(name, renamings, [])
                self._converted[self._without_prefix(renamed)] = name
        # `revert_weight_conversion` reverses the conversions in this list, and no others.
        self._skeleton._weight_conversions = [
            converter for converter in converters if used_patterns.intersection(converter.source_patterns)
        ]

    def _without_prefix(self, name: str) -> str:
        return name.removeprefix(f"{self._skeleton.base_model_prefix}.")

    def _check_complete(self, restored: Mapping[str, Tensor]) -> None:
        """Raises unless every tensor that was loaded from the checkpoint has its name and its shape back."""
        for name in (*self._renamed, *self._converted.values()):
            if name not in restored or restored[name].shape != self._shapes[name]:
                raise ValueError(
                    f"transformers cannot give the tensor {name} of --model its layout back. Load the model, save it "
                    "with save_pretrained(folder, save_original_format=False), and train that folder."
                )

    def _weights_to_add(self, unmatched: Mapping[str, Tensor], restored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the `unmatched` tensors that need saving. A buffer does not, and a tied weight is saved once."""
        buffers = dict(self._skeleton.named_buffers(remove_duplicate=False))
        seen = {id(tensor) for tensor in restored.values()}
        weights = {}
        for name, tensor in unmatched.items():
            if id(tensor) not in seen and name not in buffers:
                weights[name] = tensor
            seen.add(id(tensor))
        return weights


def _name_in_model(
    name: str,
    renamings: list[WeightRenaming],
    converters: list[WeightConverter],
    base_model_prefix: str,
    meta_state_dict: Mapping[str, Tensor],
) -> tuple[str, str | None]:
    """Returns the model's name for a checkpoint's tensor, and the pattern of the converter that takes it, if any."""
    model_name, pattern = rename_source_key(name, renamings, converters, base_model_prefix, meta_state_dict)
    if model_name not in meta_state_dict and name in meta_state_dict:  # The checkpoint has the model's own name.
        return rename_source_key(name, [], [], base_model_prefix, meta_state_dict)
    return model_name, pattern


@contextmanager
def loading_partitioned(skeleton: PreTrainedModel) -> Iterator[None]:
    """Makes `from_pretrained` load the same weights under ZeRO-3 as it does without, inside the block.

    That function reads the shapes of weights that ZeRO-3 has partitioned. It gets them from `skeleton`, which is the
    same model on the `meta` device.
    """
    convert = zero_3_loading._apply_weight_conversions_to_state_dict
    load = modeling_utils._load_state_dict_into_zero3_model

    def convert_by_skeleton(model: PreTrainedModel, *args: Any) -> Any:
        return convert(skeleton, *args)

    def load_and_mark(model: PreTrainedModel, *args: Any) -> Any:
        # This loader drops a tensor that a renaming matches by accident, such as DeepSeek V4's last norm.
        with patch_attribute(core_model_loading, "rename_source_key", _name_in_model):
            result = load(model, *args)
        _mark_loaded_modules(model)
        return result

    with (
        patch_attribute(zero_3_loading, "_apply_weight_conversions_to_state_dict", convert_by_skeleton),
        patch_attribute(modeling_utils, "_load_state_dict_into_zero3_model", load_and_mark),
    ):
        yield


def _mark_loaded_modules(model: PreTrainedModel) -> None:
    """Makes `_init_weights` skip each module whose weights have all been loaded.

    In some families it would read a weight's shape before it finds that the weight needs no values.
    """
    for module in model.modules():
        is_loaded = [getattr(weight, "_is_hf_initialized", False) for weight in module.parameters()]
        if is_loaded and all(is_loaded) and not list(module.buffers()):
            module._is_hf_initialized = True
