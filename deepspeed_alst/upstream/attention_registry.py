"""Holds the patch of transformers' attention registries that `compat` needs. It lasts for the rest of the process."""

from collections.abc import Callable
from typing import Any

from transformers import AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


def replace_implementation(name: str, attention: Callable[..., Any], make_mask: Callable[..., Any]) -> None:
    """Makes every model whose `attn_implementation` is `name` use these attention and mask functions."""
    ALL_ATTENTION_FUNCTIONS[name] = attention
    AttentionMaskInterface.register(name, make_mask)
