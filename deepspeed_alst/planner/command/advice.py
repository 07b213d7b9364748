"""Searches DeepSpeed configs: for the longest length of one, for the changes that fit more, and for the fastest one."""

import copy
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from deepspeed_alst.attention.heads import smallest_ring
from deepspeed_alst.config import PINS, SECTION, read_settings, weight_dtype, zero_stage
from deepspeed_alst.planner.command.estimate import Estimator

LENGTH_STEP = 1024  # Lengths are searched in multiples of this.
LONGEST = 2**36  # The search for a length stops here.
_WORTHWHILE = 1.02  # A change counts only if it multiplies the length, or the speed, by more than this.
_MOST_GPUS = 4096
_BASE_CONFIG = {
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
# These run from the simplest to the leanest.
_ZERO_SECTIONS = (
    {"stage": 2},
    {"stage": 3},
    _SMALL_BUFFERS,
    {**_SMALL_BUFFERS, "offload_optimizer": _OFFLOAD},
    {**_SMALL_BUFFERS, "offload_optimizer": _OFFLOAD, "offload_param": _OFFLOAD},
)


def longest_length(estimator: Estimator, config: Mapping[str, Any], known_to_fit: int = 0) -> int:
    """Returns the longest row that fits, as a multiple of `LENGTH_STEP`."""
    return _longest(lambda length: estimator.step(config, length).fits, known_to_fit)


def longest_prompt(estimator: Estimator, config: Mapping[str, Any], gathers_weights: bool) -> int:
    """Returns the longest prompt from which `generate` can sample, as a multiple of `LENGTH_STEP`."""
    memory = estimator.cluster.gpu_memory
    return _longest(lambda length: sum(estimator.generation(config, length, gathers_weights).values()) <= memory)


def _longest(fits: Callable[[int], bool], known_to_fit: int = 0) -> int:
    low = known_to_fit // LENGTH_STEP
    high = max(2 * low, 1)
    while fits(high * LENGTH_STEP):
        if high * LENGTH_STEP >= LONGEST:
            return LONGEST
        low = high
        high = min(4 * high, LONGEST // LENGTH_STEP)
    while high - low > 1:
        middle = (low + high) // 2
        if fits(middle * LENGTH_STEP):
            low = middle
        else:
            high = middle
    return low * LENGTH_STEP


def suggestions(estimator: Estimator, config: Mapping[str, Any], longest: int) -> list[dict[str, Any]]:
    """Lists each `change` to `config` that would fit more than `longest`, with its `max_length`. The best is first."""
    unchanged = changed(config, {})
    worthwhile_length = (int(_WORTHWHILE * longest) // LENGTH_STEP + 1) * LENGTH_STEP
    gains: dict[str, dict[str, Any]] = {}  # by the change's JSON
    for candidate in _candidate_changes(estimator, config):
        change = {path: value for path, value in candidate.items() if changed(config, {path: value}) != unchanged}
        if json.dumps(change) in gains:
            continue
        new_config = changed(config, change)
        if _fits(estimator, new_config, worthwhile_length):
            max_length = longest_length(estimator, new_config, worthwhile_length)
            gains[json.dumps(change)] = {"change": change, "max_length": max_length}
    return sorted(gains.values(), key=lambda gain: gain["max_length"], reverse=True)


def fastest_config(estimator: Estimator, length: int) -> dict[str, Any] | None:
    """Returns the config that trains the most tokens a second, if any fits. A near tie goes to the simpler one."""
    best_config = None
    best_speed = 0.0
    for config in _candidate_configs(estimator):
        try:
            step = estimator.step(config, length)
        except ValueError:  # The model refuses these settings.
            continue
        # The search for a plan is slow, so it is skipped where even ample memory could not win.
        if step.tokens / step.least_seconds > _WORTHWHILE * best_speed and step.fits:
            speed = step.tokens / sum(step.seconds.values())
            if speed > _WORTHWHILE * best_speed:
                best_config = config
                best_speed = speed
    return best_config


def fewest_gpus(estimator: Estimator, length: int) -> int | None:
    """Returns the fewest GPUs that fit `length`. It tries powers of two up to a node, and then 2, 4 and more nodes."""
    per_node = estimator.cluster.gpus_per_node
    gpus = 1
    while gpus <= _MOST_GPUS:
        resized = estimator.with_gpus(gpus)
        # One group of all GPUs needs the least memory.
        configs = (config for config in _candidate_configs(resized) if config[SECTION]["size"] == gpus)
        if any(_fits(resized, config, length) for config in configs):
            return gpus
        gpus = per_node if gpus < per_node < 2 * gpus else 2 * gpus
    return None


def changed(config: Mapping[str, Any], change: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of `config` with the values of `change` at their dotted paths. None removes a key."""
    result = copy.deepcopy({**config, SECTION: read_settings(config).model_dump(exclude_unset=True)})
    result.pop(f"{SECTION}_size", None)  # The section has taken in this short form.
    for path, value in change.items():
        *section_names, key = path.split(".")
        section = result
        for name in section_names:
            section = section.setdefault(name, {})
        if value is None:
            section.pop(key, None)
        else:
            section[key] = value
    return result


def _fits(estimator: Estimator, config: Mapping[str, Any], length: int) -> bool:
    try:
        return estimator.step(config, length).fits
    except ValueError:  # The model refuses these settings.
        return False


def _candidate_configs(estimator: Estimator) -> Iterator[dict[str, Any]]:
    """Yields whole configs for the estimator's cluster. Simple ones come first, and among those the largest groups."""
    gpus = estimator.cluster.gpus
    sizes = [size for size in range(gpus, 0, -1) if gpus % size == 0]
    for offloads, zero_section, size in itertools.product((False, True), _ZERO_SECTIONS, sizes):
        for ring_size in _ring_sizes(estimator, size):
            section: dict[str, Any] = {"size": size}
            if ring_size > 1:
                section["ring_size"] = ring_size
            if offloads:
                section["activation_offload"] = {"device": "auto"}
            yield {**_BASE_CONFIG, "zero_optimization": zero_section, SECTION: section}


def _ring_sizes(estimator: Estimator, size: int) -> list[int]:
    """Returns the smallest ring that the heads allow, and the smallest with which no KV head is held twice."""
    text_config = estimator.model_config.get_text_config()
    heads = getattr(text_config, "num_attention_heads", None) or size
    kv_heads = getattr(text_config, "num_key_value_heads", None) or heads
    return sorted({smallest_ring(size, heads), smallest_ring(size, kv_heads)})


def _candidate_changes(estimator: Estimator, config: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields changes that may fit more, in the form that `changed` takes: each alone, then the strongest together."""
    gpus = estimator.cluster.gpus
    settings = read_settings(config)
    largest_groups = [{f"{SECTION}.size": gpus, f"{SECTION}.ring_size": ring} for ring in _ring_sizes(estimator, gpus)]
    offload_optimizer = {"zero_optimization.stage": 3, "zero_optimization.offload_optimizer.device": "cpu"}
    unpin_all = {f"{SECTION}.{key}": None for key in ("activation_memory", *PINS) if key in settings.model_fields_set}
    folder = settings.activation_offload.nvme_path or "/local/disk"
    offload_to_disk = {f"{SECTION}.activation_offload": {"device": "auto", "nvme_path": folder}}

    yield from largest_groups
    for path in unpin_all:
        yield {path: None}
    yield {f"{SECTION}.activation_offload": {"device": "auto"}}
    yield offload_to_disk
    yield {"train_micro_batch_size_per_gpu": 1}
    yield {"zero_optimization.stage": 3}
    yield offload_optimizer
    if zero_stage(config) == 3:
        yield {"zero_optimization.offload_param.device": "cpu"}
    if weight_dtype(config).itemsize == 4:
        yield {"bf16.enabled": True}
    for group in largest_groups:
        yield {**group, **offload_optimizer, **unpin_all, **offload_to_disk}
