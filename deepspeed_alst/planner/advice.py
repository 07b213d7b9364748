"""Searching DeepSpeed configs: the longest length of one, the changes that would fit more, and the fastest one."""

import copy
import functools
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from deepspeed_alst.attention.heads import smallest_ring
from deepspeed_alst.config import PINS, SECTION, read_settings, weight_dtype, zero_stage
from deepspeed_alst.planner.estimate import Estimator

LENGTH_STEP, LONGEST = 1024, 2**36
_WORTHWHILE = 1.02  # times the length, or the speed
_MOST_GPUS = 4096
_BASE = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
}
_OFFLOAD = {"device": "cpu", "pin_memory": True}
_SMALL_BUFFERS = {
    "stage": 3,
    "reduce_bucket_size": 100_000_000,
    "stage3_max_live_parameters": 500_000_000,
    "stage3_max_reuse_distance": 500_000_000,
}
# From the simplest to the leanest.
_ZERO_SECTIONS = (
    {"stage": 2},
    {"stage": 3},
    _SMALL_BUFFERS,
    {**_SMALL_BUFFERS, "offload_optimizer": _OFFLOAD},
    {**_SMALL_BUFFERS, "offload_optimizer": _OFFLOAD, "offload_param": _OFFLOAD},
)


def longest_length(estimator: Estimator, config: Mapping[str, Any], known_to_fit: int = 0) -> int:
    """Returns the longest row that fits, in multiples of `LENGTH_STEP`."""

    def fits(steps: int) -> bool:
        return estimator.step(config, steps * LENGTH_STEP).fits

    low = known_to_fit // LENGTH_STEP
    high = max(2 * low, 1)
    while fits(high):
        if high * LENGTH_STEP >= LONGEST:
            return LONGEST
        low, high = high, min(4 * high, LONGEST // LENGTH_STEP)
    while high - low > 1:
        middle = (low + high) // 2
        if fits(middle):
            low = middle
        else:
            high = middle
    return low * LENGTH_STEP


def suggestions(estimator: Estimator, config: Mapping[str, Any], longest: int) -> list[dict[str, Any]]:
    """Lists the changes to `config` that would fit more than `longest`, each with its own `max_length`."""
    present, gains = changed(config, {}), dict[str, dict[str, Any]]()
    worthwhile = (int(_WORTHWHILE * longest) // LENGTH_STEP + 1) * LENGTH_STEP
    for change in _changes(estimator, config):
        change = {key: value for key, value in change.items() if changed(config, {key: value}) != present}
        if json.dumps(change) not in gains and _fits(estimator, other := changed(config, change), worthwhile):
            gains[json.dumps(change)] = {"change": change, "max_length": longest_length(estimator, other, worthwhile)}
    return sorted(gains.values(), key=lambda gain: -gain["max_length"])


def fastest_config(estimator: Estimator, length: int) -> dict[str, Any] | None:
    """Returns the config that trains the most tokens a second. A near tie goes to the simpler one."""
    best, best_speed = None, 0.0
    for config in _configs(estimator):
        try:
            step = estimator.step(config, length)
        except ValueError:  # The model refuses these settings.
            continue
        if step.tokens / step.least_seconds > _WORTHWHILE * best_speed and step.fits:
            speed = step.tokens / sum(step.seconds.values())
            if speed > _WORTHWHILE * best_speed:
                best, best_speed = config, speed
    return best


def fewest_gpus(estimator: Estimator, length: int) -> int | None:
    """Tries powers of two up to a node, and then two, four and more nodes."""
    per_node, gpus = estimator.cluster.gpus_per_node, 1
    while gpus <= _MOST_GPUS:
        fewer = estimator.with_gpus(gpus)
        leanest = (config for config in _configs(fewer) if config[SECTION]["size"] == gpus)
        if any(_fits(fewer, config, length) for config in leanest):
            return gpus
        gpus = per_node if gpus < per_node < 2 * gpus else 2 * gpus
    return None


def changed(config: Mapping[str, Any], change: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of `config` with these values at their dotted paths. None removes a key."""
    result = copy.deepcopy({**config, SECTION: read_settings(config).model_dump(exclude_unset=True)})
    result.pop(f"{SECTION}_size", None)
    for path, value in change.items():
        *sections, key = path.split(".")
        owner = functools.reduce(lambda part, name: part.setdefault(name, {}), sections, result)
        owner[key] = value
        if value is None:
            del owner[key]
    return result


def _fits(estimator: Estimator, config: Mapping[str, Any], length: int) -> bool:
    try:
        return estimator.step(config, length).fits
    except ValueError:  # The model refuses these settings.
        return False


def _configs(estimator: Estimator) -> Iterator[dict[str, Any]]:
    """Yields whole configs for the estimator's cluster. Simple ones come first, and of those the largest groups."""
    gpus = estimator.cluster.gpus
    sizes = [size for size in range(gpus, 0, -1) if gpus % size == 0]
    for offloads, zero, size in itertools.product((False, True), _ZERO_SECTIONS, sizes):
        for ring in _rings(estimator, size):
            section: dict[str, Any] = {"size": size}
            if ring > 1:
                section["ring_size"] = ring
            if offloads:
                section["activation_offload"] = {"device": "auto"}
            yield {**_BASE, "zero_optimization": zero, SECTION: section}


def _rings(estimator: Estimator, size: int) -> list[int]:
    """Returns the narrowest ring that the heads allow, and the one with which no KV head is held twice."""
    text = estimator.model_config.get_text_config()
    heads = getattr(text, "num_attention_heads", None) or size
    kv_heads = getattr(text, "num_key_value_heads", None) or heads
    return sorted({smallest_ring(size, heads), smallest_ring(size, kv_heads)})


def _changes(estimator: Estimator, config: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields each change alone, then the strongest together."""
    gpus, settings = estimator.cluster.gpus, read_settings(config)
    sizes = [{f"{SECTION}.size": gpus, f"{SECTION}.ring_size": ring} for ring in _rings(estimator, gpus)]
    states = {"zero_optimization.stage": 3, "zero_optimization.offload_optimizer.device": "cpu"}
    unpinned = {f"{SECTION}.{key}": None for key in ("activation_memory", *PINS) if key in settings.model_fields_set}
    folder = settings.activation_offload.nvme_path or "/local/disk"
    disk = {f"{SECTION}.activation_offload": {"device": "auto", "nvme_path": folder}}
    yield from sizes
    yield from ({key: None} for key in unpinned)
    yield {f"{SECTION}.activation_offload": {"device": "auto"}}
    yield disk
    yield {"train_micro_batch_size_per_gpu": 1}
    yield {"zero_optimization.stage": 3}
    yield states
    if zero_stage(config) == 3:
        yield {"zero_optimization.offload_param.device": "cpu"}
    if weight_dtype(config).itemsize == 4:
        yield {"bf16.enabled": True}
    yield from ({**size, **states, **unpinned, **disk} for size in sizes)
