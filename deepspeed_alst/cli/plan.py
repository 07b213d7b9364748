"""The longest sequence that fits a cluster, and what would fit more."""

import bisect
import copy
import functools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from deepspeed_alst.attention.heads import smallest_ring
from deepspeed_alst.cli.footprint import Footprint, Shape, footprint
from deepspeed_alst.config import SECTION, read_settings, weight_dtype, zero_stage

GIB = 2**30
_STEP = 1024
_RESERVE = 4 * GIB  # the CUDA context, NCCL's buffers and fragmentation


@dataclass(frozen=True)
class Cluster:
    """Host memory and disk are a node's, in bytes."""

    gpus: int
    gpu_memory: float
    gpus_per_node: int = 8
    host_memory: float = math.inf
    disk: float = math.inf

    def overflowing(self, need: Footprint) -> str | None:
        """The first kind of memory that `need` exceeds."""
        sharing = min(self.gpus, self.gpus_per_node)
        room = {"device": self.gpu_memory - _RESERVE, "host": self.host_memory / sharing, "disk": self.disk / sharing}
        return next((place for place, parts in asdict(need).items() if sum(parts.values()) > room[place]), None)


def plan(shape: Shape, config: Mapping[str, Any], cluster: Cluster) -> dict[str, Any]:
    """The answer, as `--json` prints it. Memory is in bytes for each GPU."""
    settings = read_settings(config)
    if cluster.gpus % settings.size:
        raise ValueError(f"{SECTION}.size {settings.size} must divide --gpus {cluster.gpus}.")
    length, rows = _longest(shape, config, cluster), _rows(config)
    need = footprint(shape, config, cluster.gpus, length * rows)
    present = _changed(config, {})
    gains: list[dict[str, Any]] = []
    for change in _changes(shape, config, cluster):
        change = {key: value for key, value in change.items() if _changed(config, {key: value}) != present}
        if all(change != gain["change"] for gain in gains):
            gains.append({"change": change, "max_length": _longest(shape, _changed(config, change), cluster)})
    need.device["reserve"] = _RESERVE
    return {
        "max_length": length,
        "limited_by": cluster.overflowing(footprint(shape, config, cluster.gpus, (length + _STEP) * rows)),
        "memory": {
            place: {name: round(size) for name, size in parts.items() if size} for place, parts in asdict(need).items()
        },
        "suggestions": sorted(
            (gain for gain in gains if gain["max_length"] > 1.02 * length), key=lambda gain: -gain["max_length"]
        ),
    }


def describe(answer: Mapping[str, Any], cluster: Cluster) -> str:
    """The answer as text."""
    length, limit = answer["max_length"], answer["limited_by"]
    lines = [
        f"Longest sequence (predicted): {length:,} tokens, limited by {limit} memory."
        if length
        else f"Nothing fits in {limit} memory."
    ]
    for flag, size in (("--host-memory", cluster.host_memory), ("--disk", cluster.disk)):
        if size == math.inf:
            lines.append(f"{flag} was not given, so it is taken as unlimited.")
    sharing = min(cluster.gpus, cluster.gpus_per_node)
    for place, parts in answer["memory"].items():
        if parts:
            total = sum(parts.values()) / GIB
            lines += [
                "",
                f"{place}: {total:,.1f} GiB a GPU" + f", {total * sharing:,.1f} GiB a node" * (place != "device"),
            ]
            lines += [f"  {name:<32}{size / GIB:>10,.1f}" for name, size in parts.items()]
    if answer["suggestions"]:
        lines += ["", "Changes that would fit more:"]
    for gain in answer["suggestions"]:
        lines.append(
            f"  {gain['max_length']:>12,}  "
            + ", ".join(f"{key}: {json.dumps(value)}" for key, value in gain["change"].items())
        )
    return "\n".join(lines)


def _rows(config: Mapping[str, Any]) -> int:
    rows = config.get("train_micro_batch_size_per_gpu")
    return rows if isinstance(rows, int) else 1


def _longest(shape: Shape, config: Mapping[str, Any], cluster: Cluster) -> int:
    def too_long(length: int) -> bool:
        return cluster.overflowing(footprint(shape, config, cluster.gpus, length * _rows(config))) is not None

    return bisect.bisect_left(range(_STEP, 2**36, _STEP), True, key=too_long) * _STEP


def _changes(shape: Shape, config: Mapping[str, Any], cluster: Cluster) -> Iterator[dict[str, Any]]:
    """Each change alone, then the strongest together."""
    gpus, checkpointing = cluster.gpus, {f"{SECTION}.activation_checkpointing": True}
    # A ring wide enough that no KV head is held twice.
    sizes = [
        {f"{SECTION}.size": gpus, f"{SECTION}.ring_size": ring}
        for ring in {smallest_ring(gpus, shape.heads), smallest_ring(gpus, shape.kv_heads)}
    ]
    states = {"zero_optimization.stage": 3, "zero_optimization.offload_optimizer.device": "cpu"}
    disk = {**checkpointing, f"{SECTION}.activation_offload": {"device": "nvme", "nvme_path": "/local/disk"}}
    yield from sizes
    yield from ({f"{SECTION}.{key}": True} for key in ("activation_checkpointing", "tiled_mlp", "tiled_loss"))
    yield {f"{SECTION}.keep_attention_output": False}
    yield {f"{SECTION}.attention_head_chunks": shape.heads}
    yield {**checkpointing, f"{SECTION}.activation_offload": {"device": "cpu"}}
    yield disk
    yield {"train_micro_batch_size_per_gpu": 1}
    yield {"zero_optimization.stage": 3}
    yield states
    if zero_stage(config) == 3:
        yield {"zero_optimization.offload_param.device": "cpu"}
    if weight_dtype(config).itemsize == 4:
        yield {"bf16.enabled": True}
    yield max(
        ({**size, **states, **disk} for size in sizes),
        key=lambda change: _longest(shape, _changed(config, change), cluster),
    )


def _changed(config: Mapping[str, Any], change: Mapping[str, Any]) -> dict[str, Any]:
    result = copy.deepcopy({**config, SECTION: read_settings(config).model_dump()})
    result.pop(f"{SECTION}_size", None)
    for path, value in change.items():
        *sections, key = path.split(".")
        functools.reduce(lambda part, name: part.setdefault(name, {}), sections, result)[key] = value
    return result
