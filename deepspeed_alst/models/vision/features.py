"""Converts between a tower's output and one tensor of features, `[tokens, depths, width]`, that ranks can exchange.

Most models add the features to the embeddings only, which is one depth. Some add further features between layers.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from deepspeed_alst.trees import tensors_in

_KNOWN_FIELDS = ("pooler_output", "deepstack_features", "last_hidden_state", "hidden_states", "attentions")


@dataclass(frozen=True)
class _DepthFormat:
    """A `_DepthFormat` says if a tower returns one depth's features as a list, and how many dimensions they have."""

    is_list: bool
    dims: int

    def restore(self, features: Tensor) -> Tensor | list[Tensor]:
        """Gives `[tokens, width]` this format."""
        while features.dim() < self.dims:
            features = features[None]
        return [features] if self.is_list else features


@dataclass(frozen=True)
class FeatureFormat:
    """A `FeatureFormat` describes a tower's output, so that any rank can rebuild one from the features it receives."""

    output_class: type
    depths: tuple[_DepthFormat, ...]
    width: int
    dtype: torch.dtype

    def empty(self, device: torch.device) -> Tensor:
        """Returns the features of no tokens."""
        return torch.empty(0, len(self.depths), self.width, dtype=self.dtype, device=device)

    def as_output(self, features: Tensor) -> Any:
        """Returns an output of the tower that holds these features."""
        by_depth = [depth.restore(rows) for depth, rows in zip(self.depths, features.unbind(1), strict=True)]
        if len(by_depth) == 1:
            return self.output_class(pooler_output=by_depth[0])
        return self.output_class(pooler_output=by_depth[0], deepstack_features=by_depth[1:])


def stack_features(output: Any) -> tuple[Tensor, FeatureFormat]:
    """Returns the features in a tower's output as one tensor, and the format that they came in."""
    for name in output:
        if name not in _KNOWN_FIELDS:
            raise ValueError(f"it returns {name}, which belongs to no placeholder")
    rows_by_depth = []
    depth_formats = []
    for depth in (output.pooler_output, *(output.get("deepstack_features") or ())):
        tensors = tensors_in(depth)
        rows_by_depth.append(torch.cat([tensor.flatten(0, -2) for tensor in tensors]))
        depth_formats.append(_DepthFormat(is_list=not isinstance(depth, Tensor), dims=tensors[0].dim()))
    features = torch.stack(rows_by_depth, 1)
    feature_format = FeatureFormat(
        output_class=type(output), depths=tuple(depth_formats), width=features.shape[2], dtype=features.dtype
    )
    return features, feature_format
