"""Finding the layers in which an image's tokens attend to each other both ways, as in Gemma-3."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from deepspeed_alst.attention.sharded import AttentionCall
from deepspeed_alst.models.checks.stand_ins import stand_in_weights
from deepspeed_alst.models.intercept.attention import AttentionRoute, intercept_attention
from deepspeed_alst.models.intercept.recorded import unrecorded
from deepspeed_alst.models.structure.parts import find_parts
from deepspeed_alst.upstream.patching import patch_attribute
from deepspeed_alst.zero.hooks import without_zero_hooks

_IMAGES = (0, 1, 1, 1, 1, 1, 1, 0, 0, 2, 2, 0)  # of the tokens that the model is shown
_WINDOW = 4  # that it has meanwhile, shorter than the first image


class ImageMasks(NamedTuple):
    """`layers` has False if those with full attention do, and True if those with a window do.

    Our window also holds within an image. Where the model's does not, an image may have `longest` tokens.
    """

    layers: frozenset[bool]
    longest: float


class _ReachedDecoder(Exception):
    pass


def read_image_masks(model: PreTrainedModel, forward: Callable[..., Any], argument: str) -> ImageMasks:
    """The model is shown token types under `argument`, and the masks that it then hands to its decoder are read."""
    parts, device = find_parts(model), next(model.get_input_embeddings().parameters()).device
    images, masks = torch.tensor(_IMAGES, device=device), dict[str, Any]()
    tokens, zero = torch.arange(len(images), device=device), images.new_zeros(1, 1)

    def evaluate(mask_function: Callable[..., Any], **options: Any) -> Any:
        return mask_function(zero, zero, tokens[:, None], tokens[None])[None, None]

    def note(*args: Any, attention_mask: Any = None, **kwargs: Any) -> None:
        masks.update(attention_mask if isinstance(attention_mask, dict) else {"full_attention": attention_mask})
        raise _ReachedDecoder

    window = getattr(config := model.config.get_text_config(), "sliding_window", None)
    with ExitStack() as stack:
        if window:
            stack.enter_context(patch_attribute(config, "sliding_window", _WINDOW))
        stack.enter_context(stand_in_weights(model, torch.float32, device))
        for context in (without_zero_hooks([model]), unrecorded(), torch.no_grad(), suppress(_ReachedDecoder)):
            stack.enter_context(context)
        stack.enter_context(intercept_attention(parts.configs, AttentionRoute(_never, make_mask=evaluate)))
        stack.enter_context(patch_attribute(parts.decoder, "forward", note))
        ids = torch.full_like(images, 3)[None]
        forward(input_ids=ids, position_ids=tokens[None], use_cache=False, **{argument: images.clamp(max=1)[None]})
    distance, found, longest = tokens[:, None] - tokens, set(), math.inf
    same_image = (images[:, None] == images) & (images > 0)
    for kind, mask in masks.items():
        if mask is None or not (mask[0, 0] & (distance < 0)).any():
            continue
        near = distance < (_WINDOW if kind == "sliding_attention" else len(tokens))
        if not torch.equal(mask[0, 0], ours := ((distance >= 0) | same_image) & near):
            if not torch.equal(mask[0, 0], ours | same_image):
                raise ValueError(
                    f"With {argument}, tokens see later ones outside their own image, which cannot be sharded."
                )
            longest = window or 0
        found.add(kind == "sliding_attention")
    return ImageMasks(frozenset(found), longest)


def _never(call: AttentionCall) -> Any:
    raise ValueError("This model attends before its decoder, which cannot be sharded.")
