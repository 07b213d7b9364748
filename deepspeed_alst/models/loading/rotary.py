"""Changing a model's rotary positions so that its config still agrees with itself.

The functions here edit `text`, the dict of a text config. Its `rope_parameters` hold one *block* of settings, or one
for each type of layer.
"""

import math
from typing import Any

POSITIONS, ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"
# These types divide the slow frequencies by `factor`, so the context grows in proportion to it.
_PROPORTIONAL = ("linear", "llama3", "proportional")
_SCALING_KEYS = {
    *("factor", ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
}
_REACH = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


def blocks_of(text: dict[str, Any]) -> dict[str | None, dict[str, Any]]:
    """Returns the rotary blocks by type of layer. A block for all layers has the key None."""
    parameters = text.get("rope_parameters") or {}
    if all(isinstance(block, dict | None) for block in parameters.values()):
        return {layer_type: block for layer_type, block in parameters.items() if block}
    return {None: parameters}


def context_length(text: dict[str, Any]) -> int | None:
    """Returns the positions that the model takes. Some published configs add YaRN and leave the length as it was."""
    lengths = [round(_yarn_length(block)) for block in blocks_of(text).values() if _type(block) == "yarn"]
    return max([text.get(POSITIONS) or 0, *lengths]) or None


def extend(text: dict[str, Any], length: int, method: str) -> None:
    """Scales the positions to `length`. With the method "auto", a scaled block keeps its type and others take YaRN."""
    old = context_length(text)
    if not old or not blocks_of(text):
        raise ValueError("this model has no rotary positions to scale")
    if length <= old:
        raise ValueError(f"this model already takes {old:,} positions. Raise --max-length, or leave the flag out")
    for layer_type, block in blocks_of(text).items():
        reach = text.get(_REACH.get(layer_type or "", ""))
        if reach and reach <= old:  # No token of such a layer will see farther than it did.
            continue
        kind = _type(block)
        if kind == "default":
            kind = "yarn" if method == "auto" else method
            block.pop("type", None)
            block |= {"rope_type": kind, "factor": 1.0}
            if kind == "yarn":
                block[ORIGINAL] = old
        elif method not in ("auto", kind):
            raise ValueError(f"this model is already scaled with {kind}. Leave out {method} to scale it further")
        if kind == "yarn":
            block["factor"] = length / block[ORIGINAL]
        elif kind in _PROPORTIONAL:
            block["factor"] = block.get("factor", 1.0) * length / old
        else:
            raise ValueError(f"no factor extends its rotary type {kind}. Give your own with --config-overrides")
    text[POSITIONS] = length


def merge_blocks(old: Any, new: Any, drops_stale_keys: bool) -> dict[str, Any]:
    """Returns `rope_parameters` with the user's `new` values."""
    if not isinstance(new, dict):
        raise ValueError('give rope_parameters as an object, such as {"rope_type": "default"}')
    if old and all(isinstance(each, dict | None) for each in old.values()):
        if new.keys() - old.keys():
            raise ValueError(
                f"this model has rope_parameters for each type of layer. Put yours under {' or '.join(old)}"
            )
        return old | {kind: merge_blocks(old[kind], each, drops_stale_keys) for kind, each in new.items()}
    if "type" in new:
        new["rope_type"] = new.pop("type")
    kept = {key: value for key, value in (old or {}).items() if key != "type"}
    if drops_stale_keys and new.get("rope_type", _type(kept)) != _type(kept):
        if _type(kept) != "default" and new["rope_type"] == "yarn" and ORIGINAL not in new:
            raise ValueError(
                f"this model is already scaled with {_type(kept)}, which YaRN would replace. Use --extend-context to "
                f"scale it further, or give {ORIGINAL} too"
            )
        kept = {key: value for key, value in kept.items() if key not in _SCALING_KEYS}
    if "factor" in new and _type(kept | new) == "default":
        raise ValueError('a rotary factor needs a rope_type, such as "yarn" or "linear"')
    return kept | new


def reconcile(text: dict[str, Any], before: dict[str, Any], length_is_given: bool) -> None:
    """Derives the values that the user's overrides left open, and refuses those that contradict each other."""
    old_blocks, old_length, implied = blocks_of(before), before.get(POSITIONS), []
    for layer_type, block in blocks_of(text).items():
        old_block = old_blocks.get(layer_type, {})
        if block == old_block and text.get(POSITIONS) == old_length:
            continue
        if _type(block) == "yarn":
            block.setdefault(ORIGINAL, old_length)
            if length_is_given:
                block.setdefault("factor", text[POSITIONS] / block[ORIGINAL])
            implied.append(round(_yarn_length(block)))
            if length_is_given and not math.isclose(text[POSITIONS], implied[-1], rel_tol=1e-3):
                raise ValueError(
                    f"YaRN's factor {block['factor']:g} on {block[ORIGINAL]:,} positions gives {implied[-1]:,}, but "
                    f"{POSITIONS} is {text[POSITIONS]:,}. Make them agree, or use --extend-context"
                )
        elif _type(block) in _PROPORTIONAL and old_length:
            implied.append(round(old_length * block.get("factor", 1.0) / old_block.get("factor", 1.0)))
    if implied and not length_is_given:
        text[POSITIONS] = max(implied)


def _type(block: dict[str, Any]) -> str:
    return block.get("rope_type", "default")


def _yarn_length(block: dict[str, Any]) -> float:
    return (block.get("factor") or 1.0) * block.get(ORIGINAL, 0)
