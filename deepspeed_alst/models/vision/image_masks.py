"""Finds the layers in which the tokens of an image attend to each other in both directions, as in Gemma-3."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from deepspeed_alst.attention.call import AttentionCall
from deepspeed_alst.models.checks.stand_ins import stand_in_weights
from deepspeed_alst.models.intercept.attention import AttentionRoute, intercept_attention
from deepspeed_alst.models.intercept.recorded import unrecorded
from deepspeed_alst.models.structure.parts import find_parts
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.zero.hooks import without_zero_hooks

# The model is shown one token for each entry, which is the number of that token's image, or 0 for text.
_IMAGE_NUMBERS = (0, 1, 1, 1, 1, 1, 1, 0, 0, 2, 2, 0)
_TRIAL_WINDOW = 4  # This replaces the model's sliding window meanwhile, and is shorter than the first image.


class ImageMasks(NamedTuple):
    """`ImageMasks` say where a model lets the tokens of an image see each other in both directions.

    Attributes:
        layers: This holds False if layers with full attention do so, and True if layers with a sliding window do.
        max_image_tokens: Our window also applies within an image. If the model's does not, the two agree only on images
            that fit in the window. Otherwise this is infinite.
    """

    layers: frozenset[bool]
    max_image_tokens: float


class _ReachedDecoder(Exception):
    """The model has handed its masks to its decoder, so the rest of its forward need not run."""


def read_image_masks(model: PreTrainedModel, forward: Callable[..., Any], argument: str) -> ImageMasks:
    """Shows the model the token types of two images under `argument`, and interprets the masks that it builds."""
    device = next(model.get_input_embeddings().parameters()).device
    image_numbers = torch.tensor(_IMAGE_NUMBERS, device=device)
    positions = torch.arange(len(image_numbers), device=device)
    distance = positions[:, None] - positions  # `[queries, keys]`, and negative where the key comes later
    same_image = (image_numbers[:, None] == image_numbers) & (image_numbers > 0)

    two_way_layers = set()
    max_image_tokens = math.inf
    for layer_type, mask in _masks_for_decoder(model, forward, argument, image_numbers).items():
        if mask is None:
            continue
        mask = mask[0, 0]
        if not (mask & (distance < 0)).any():  # The mask is causal.
            continue
        has_window = layer_type == "sliding_attention"
        two_way_layers.add(has_window)
        our_mask = (distance >= 0) | same_image
        if has_window:
            our_mask &= distance < _TRIAL_WINDOW
        if torch.equal(mask, our_mask):
            continue
        if not torch.equal(mask, our_mask | same_image):
            raise ValueError(
                f"With {argument}, tokens see later ones outside their own image, which cannot be sharded."
            )
        max_image_tokens = _sliding_window_of(model) or 0
    return ImageMasks(layers=frozenset(two_way_layers), max_image_tokens=max_image_tokens)


def _masks_for_decoder(
    model: PreTrainedModel, forward: Callable[..., Any], argument: str, image_numbers: Tensor
) -> dict[str, Tensor | None]:
    """Runs the model as far as its decoder, and returns the `[1, 1, queries, keys]` mask for each type of layer."""
    parts = find_parts(model)
    positions = torch.arange(len(image_numbers), device=image_numbers.device)
    masks: dict[str, Tensor | None] = {}

    def build_mask(mask_function: Callable[..., Any], **options: Any) -> Tensor:
        row = head = image_numbers.new_zeros(1, 1)
        return mask_function(row, head, positions[:, None], positions[None])[None, None]

    def record_masks(*args: Any, attention_mask: Any = None, **kwargs: Any) -> None:
        if isinstance(attention_mask, dict):
            masks.update(attention_mask)
        else:
            masks["full_attention"] = attention_mask
        raise _ReachedDecoder

    with ExitStack() as stack:
        if _sliding_window_of(model):
            stack.enter_context(patch_attribute(model.config.get_text_config(), "sliding_window", _TRIAL_WINDOW))
        stack.enter_context(stand_in_weights(model, torch.float32, image_numbers.device))
        stack.enter_context(without_zero_hooks([model]))
        stack.enter_context(unrecorded())
        stack.enter_context(torch.no_grad())
        stack.enter_context(suppress(_ReachedDecoder))
        stack.enter_context(intercept_attention(parts.configs, AttentionRoute(_refuse_attention, make_mask=build_mask)))
        stack.enter_context(patch_attribute(parts.decoder, "forward", record_masks))
        text_ids = torch.full_like(image_numbers, 3)[None]
        token_types = image_numbers.clamp(max=1)[None]
        forward(input_ids=text_ids, position_ids=positions[None], use_cache=False, **{argument: token_types})
    return masks


def _sliding_window_of(model: PreTrainedModel) -> int | None:
    return getattr(model.config.get_text_config(), "sliding_window", None)


def _refuse_attention(call: AttentionCall) -> Tensor:
    raise ValueError("This model attends before its decoder, which cannot be sharded.")
