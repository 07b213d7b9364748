"""Changes a model's rotary position embedding (RoPE) so that its config still agrees with itself.

The functions here read and edit `text_values`, the dict of a language model's config. Its `rope_parameters` hold one
*block* of settings for all layers, or one block for each type of layer.
"""

import math
from typing import Any

Block = dict[str, Any]

POSITIONS = "max_position_embeddings"
ORIGINAL_POSITIONS = "original_max_position_embeddings"
# These types divide the slow frequencies by `factor`, so the context grows in proportion to it.
_PROPORTIONAL_TYPES = ("linear", "llama3", "proportional")
# These keys belong to one type of scaling, and are stale once a block gets another type.
_SCALING_KEYS = {
    "factor",
    ORIGINAL_POSITIONS,
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "truncate",
    "low_freq_factor",
    "high_freq_factor",
    "short_factor",
    "long_factor",
}
# For each type of layer whose attention is local, this is the config's key for how far a token sees.
_WINDOW_KEYS: dict[str | None, str] = {
    "sliding_attention": "sliding_window",
    "chunked_attention": "attention_chunk_size",
}


def blocks_of(text_values: dict[str, Any]) -> dict[str | None, Block]:
    """Returns the rotary blocks by type of layer. A block for all layers has the key None."""
    parameters = text_values.get("rope_parameters") or {}
    if _is_by_layer_type(parameters):
        return {layer_type: block for layer_type, block in parameters.items() if block}
    return {None: parameters}


def context_length(text_values: dict[str, Any]) -> int | None:
    """Returns the number of positions that the model takes, if it has a limit."""
    length = text_values.get(POSITIONS) or 0
    # Some published configs add YaRN and leave `max_position_embeddings` as it was.
    for block in blocks_of(text_values).values():
        if _rope_type(block) == "yarn":
            length = max(length, _yarn_length(block))
    return length or None


def extend(text_values: dict[str, Any], length: int, method: str) -> None:
    """Scales the positions to `length`. With the method "auto", a scaled block keeps its type and others take YaRN."""
    old_length = context_length(text_values)
    blocks = blocks_of(text_values)
    if not old_length or not blocks:
        raise ValueError("this model has no rotary positions to scale")
    if length <= old_length:
        raise ValueError(
            f"this model already takes {old_length:,} positions. Raise --max-length, or leave the flag out"
        )
    for layer_type, block in blocks.items():
        window = text_values.get(_WINDOW_KEYS[layer_type]) if layer_type in _WINDOW_KEYS else None
        if window and window <= old_length:
            continue  # No token of such a layer will see farther than it did.
        _extend_block(block, old_length, length, method)
    text_values[POSITIONS] = length


def _extend_block(block: Block, old_length: int, length: int, method: str) -> None:
    rope_type = _rope_type(block)
    if rope_type == "default":
        rope_type = "yarn" if method == "auto" else method
        block.pop("type", None)
        block |= {"rope_type": rope_type, "factor": 1.0}
        if rope_type == "yarn":
            block[ORIGINAL_POSITIONS] = old_length
    elif method not in ("auto", rope_type):
        raise ValueError(f"this model is already scaled with {rope_type}. Leave out {method} to scale it further")

    if rope_type == "yarn":
        block["factor"] = length / block[ORIGINAL_POSITIONS]
    elif rope_type in _PROPORTIONAL_TYPES:
        block["factor"] = block.get("factor", 1.0) * length / old_length
    else:
        raise ValueError(f"no factor extends its rotary type {rope_type}. Give your own with --config-overrides")


def merge_blocks(old: dict[str, Any] | None, new: Any, drops_stale_keys: bool) -> dict[str, Any]:
    """Returns the `old` value of `rope_parameters` with the user's `new` values merged into it.

    With `drops_stale_keys`, a block that gets another type of scaling loses the settings of its old type.
    """
    if not isinstance(new, dict):
        raise ValueError('give rope_parameters as an object, such as {"rope_type": "default"}')
    if not old or not _is_by_layer_type(old):
        return _merge_block(old or {}, new, drops_stale_keys)
    if new.keys() - old.keys():
        raise ValueError(f"this model has rope_parameters for each type of layer. Put yours under {' or '.join(old)}")
    merged = dict(old)
    for layer_type, block in new.items():
        merged[layer_type] = merge_blocks(old[layer_type], block, drops_stale_keys)
    return merged


def _merge_block(old: Block, new: Block, drops_stale_keys: bool) -> Block:
    # "type" is the older spelling of "rope_type".
    if "type" in new:
        new["rope_type"] = new.pop("type")
    kept = {key: value for key, value in old.items() if key != "type"}
    old_type = _rope_type(old)
    new_type = new.get("rope_type", old_type)
    if drops_stale_keys and new_type != old_type:
        if old_type != "default" and new_type == "yarn" and ORIGINAL_POSITIONS not in new:
            raise ValueError(
                f"this model is already scaled with {old_type}, which YaRN would replace. Use --extend-context to "
                f"scale it further, or give {ORIGINAL_POSITIONS} too"
            )
        kept = {key: value for key, value in kept.items() if key not in _SCALING_KEYS}
    if "factor" in new and new_type == "default":
        raise ValueError('a rotary factor needs a rope_type, such as "yarn" or "linear"')
    return kept | new


def reconcile(text_values: dict[str, Any], before: dict[str, Any], length_is_given: bool) -> None:
    """Derives the values that the user's overrides left open, and refuses those that contradict each other.

    `before` is `text_values` without the overrides, and `length_is_given` says whether they set the positions.
    """
    old_blocks = blocks_of(before)
    old_length = before.get(POSITIONS)
    implied_lengths = []
    for layer_type, block in blocks_of(text_values).items():
        old_block = old_blocks.get(layer_type, {})
        if block == old_block and text_values.get(POSITIONS) == old_length:
            continue
        if _rope_type(block) == "yarn":
            block.setdefault(ORIGINAL_POSITIONS, old_length)
            if length_is_given:
                _fit_yarn_to_length(block, text_values[POSITIONS])
            implied_lengths.append(_yarn_length(block))
        elif _rope_type(block) in _PROPORTIONAL_TYPES and old_length:
            implied_lengths.append(round(old_length * block.get("factor", 1.0) / old_block.get("factor", 1.0)))
    if implied_lengths and not length_is_given:
        text_values[POSITIONS] = max(implied_lengths)


def _fit_yarn_to_length(block: Block, length: int) -> None:
    """Gives a YaRN block the factor that reaches `length`, or refuses the factor that it has if that does not."""
    block.setdefault("factor", length / block[ORIGINAL_POSITIONS])
    if not math.isclose(length, _yarn_length(block), rel_tol=1e-3):
        raise ValueError(
            f"YaRN's factor {block['factor']:g} on {block[ORIGINAL_POSITIONS]:,} positions gives "
            f"{_yarn_length(block):,}, but {POSITIONS} is {length:,}. Make them agree, or use --extend-context"
        )


def _is_by_layer_type(parameters: dict[str, Any]) -> bool:
    return all(isinstance(value, dict | None) for value in parameters.values())


def _rope_type(block: Block) -> str:
    return block.get("rope_type", "default")


def _yarn_length(block: Block) -> int:
    """Returns the number of positions that a YaRN block is scaled to."""
    return round((block.get("factor") or 1.0) * block.get(ORIGINAL_POSITIONS, 0))
