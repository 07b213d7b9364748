"""The answers of `deepspeed-alst plan`, as JSON and as text."""

import json
import math
from collections.abc import Mapping
from typing import Any

from deepspeed_alst.config import SECTION, read_settings
from deepspeed_alst.models.loading.model import positions_of
from deepspeed_alst.planner.advice import LENGTH_STEP, LONGEST, fastest_config, fewest_gpus, longest_length, suggestions
from deepspeed_alst.planner.cards import GIB
from deepspeed_alst.planner.estimate import Cluster, Estimator

_MIXERS = {"sharded": "sharded", "gathered": "gathered, so more GPUs give them neither length nor speed"}


def plan(estimator: Estimator, config: Mapping[str, Any], length: int | None = None) -> dict[str, Any]:
    """Returns the answer for a given config. Without `length`, it is about the longest that fits."""
    settings, cluster = read_settings(config), estimator.cluster
    if cluster.gpus % settings.size:
        raise ValueError(f"{SECTION}.size {settings.size} must divide --gpus {cluster.gpus}.")
    longest = longest_length(estimator, config)
    limited_by = None
    if longest < LONGEST:
        fullness = cluster.fullness(estimator.step(config, longest + LENGTH_STEP).memory)
        limited_by = next((place for place, share in fullness.items() if share > 1), "device")
    has_time = cluster.card and longest
    return {
        "max_length": longest,
        "limited_by": limited_by,
        "max_length_step_seconds": sum(estimator.step(config, longest).seconds.values()) if has_time else None,
        "model_positions": model_positions(estimator),
        **assess(estimator, config, length or longest),
        "suggestions": suggestions(estimator, config, longest),
    }


def recommend(estimator: Estimator, length: int, gpus: int | None) -> dict[str, Any]:
    """Returns `plan`'s answer for the fastest `config` on `gpus`, or on the fewest that would do.

    If nothing fits on them, `config` is None and only `fewest_gpus` follows it.
    """
    estimator.step({"bf16": {"enabled": True}}, length)  # A refusal of the model says more than that nothing fits.
    fewest, fewest_answer = fewest_gpus(estimator, length), None
    if fewest is not None:
        small = estimator.with_gpus(fewest)
        config = fastest_config(small, length)
        assert config is not None
        fewest_answer = {"gpus": fewest, "config": config, **assess(small, config, length)}
    gpus = gpus or fewest or 1
    estimator = estimator.with_gpus(gpus)
    config = fastest_config(estimator, length)
    if config is None:
        return {"gpus": gpus, "config": None, "length": length, "fits": False, "fewest_gpus": fewest_answer}
    return {"gpus": gpus, "config": config, **plan(estimator, config, length), "fewest_gpus": fewest_answer}


def assess(estimator: Estimator, config: Mapping[str, Any], length: int) -> dict[str, Any]:
    """Returns the part of the answer that is about one length. Memory is in bytes for each GPU."""
    step = estimator.step(config, length or LENGTH_STEP)
    answer = {
        "length": length,
        "fits": length > 0 and step.fits,
        "plan": str(step.plan) if length and step.settings.activation_checkpointing else None,
        "mixers": step.mixers,
        "memory": {
            place: {name: round(size) for name, size in parts.items() if size} for place, parts in step.memory.items()
        },
    }
    if estimator.cluster.card is None or not length:
        return answer | dict.fromkeys(("step_seconds", "attention_backend", "seconds", "counts"))
    counts, seconds = step.counts, step.seconds
    return answer | {
        "step_seconds": sum(seconds.values()),
        "attention_backend": max(counts.pairs, key=counts.pairs.__getitem__, default=None),
        "seconds": {name: part for name, part in seconds.items() if part},
        "counts": {
            "flops": {kernel: round(count) for kernel, count in counts.flops.items() if count},
            "bytes_moved": round(counts.bytes_moved),
            "bytes_sent": round(sum(counts.sent.values())),
            "launches": round(counts.launches),
        },
    }


def model_positions(estimator: Estimator) -> int | None:
    return positions_of(estimator.model_config)


def verdict(answer: Mapping[str, Any], cluster: Cluster) -> str:
    """Returns one line on the result of `assess`."""
    fullness = cluster.fullness(answer["memory"])
    place = max(fullness, key=fullness.__getitem__)
    text = (
        f"{answer['length']:,} tokens {'fit' if answer['fits'] else 'do not fit'} (predicted): a rank needs "
        f"{sum(answer['memory'][place].values()) / GIB:,.1f} GiB of {place} memory, {fullness[place]:.0%} of its share."
    )
    if answer["step_seconds"] is None:
        return text
    text += f" A step takes about {_duration(answer['step_seconds'])}"
    if answer["attention_backend"]:
        text += f", with attention on {answer['attention_backend']}"
    return f"{text}."


def describe(answer: Mapping[str, Any], cluster: Cluster) -> str:
    """Returns the result of `plan` or `recommend` as text, without the config."""
    lines = []
    if "config" in answer and answer["config"] is None:
        lines.append(f"No config fits {answer['length']:,} tokens on {_gpus(cluster.gpus)} (predicted).")
    else:
        lines += _summary(answer, cluster)
    if "fewest_gpus" in answer:
        lines.append(_fewest(answer["fewest_gpus"], cluster))
    for flag, size in (("--host-memory", cluster.host_memory), ("--disk", cluster.disk)):
        if size == math.inf:
            lines.append(f"{flag} was not given, so it is taken as unlimited.")
    for place, parts in answer.get("memory", {}).items():
        if parts:
            total = sum(parts.values()) / GIB
            of_node = "" if place == "device" else f", {total * cluster.ranks_on_node:,.1f} GiB a node"
            lines += ["", f"{place}: {total:,.1f} GiB a GPU{of_node}"]
            lines += [f"  {name:<32}{size / GIB:>10,.1f}" for name, size in parts.items()]
    if answer.get("seconds"):
        lines += ["", "seconds a step:", *(f"  {name:<32}{part:>10,.2f}" for name, part in answer["seconds"].items())]
    if answer.get("suggestions"):
        lines += ["", "Changes that would fit more:"]
        lines += [f"  {gain['max_length']:>12,}  {_in_words(gain['change'])}" for gain in answer["suggestions"]]
    return "\n".join(lines)


def _summary(answer: Mapping[str, Any], cluster: Cluster) -> list[str]:
    longest, limit, positions = answer["max_length"], answer["limited_by"], answer["model_positions"]
    lines = []
    if "config" in answer:
        rows = cluster.gpus // answer["config"][SECTION]["size"]
        lines.append(
            f"The fastest config on {_gpus(cluster.gpus)} trains {rows} {'row' if rows == 1 else 'rows'} a step."
        )
    if answer["length"]:
        lines.append(verdict(answer, cluster))
    if answer["plan"]:
        lines.append(f"Activations: {answer['plan']}.")
    if answer["mixers"]:
        lines.append(f"Recurrent and convolution layers are {_MIXERS[answer['mixers']]}.")
    if not longest:
        lines.append(f"Nothing fits in {limit} memory.")
    else:
        line = f"Longest sequence (predicted): {longest:,} tokens, limited by {limit} memory."
        if answer["max_length_step_seconds"]:
            line += f" A step then takes about {_duration(answer['max_length_step_seconds'])}."
        lines.append(line)
    if positions and answer["length"] > positions:
        lines.append(
            f"The model has only {positions:,} positions. Packed shorter documents are fine, but one of "
            f"{answer['length']:,} tokens needs scaled rotary positions: train with --extend-context."
        )
    return lines


def _fewest(answer: Mapping[str, Any] | None, cluster: Cluster) -> str:
    if answer is None:
        return "No number of these GPUs would do."
    line = f"Fewest GPUs that would do: {answer['gpus']}"
    if host := sum(answer["memory"]["host"].values()) * min(answer["gpus"], cluster.gpus_per_node):
        line += f", with {host / GIB:,.0f} GiB of host memory a node"
    if answer["step_seconds"]:
        line += f", at about {_duration(answer['step_seconds'])} a step"
    return f"{line}."


def _in_words(change: Mapping[str, Any]) -> str:
    return ", ".join(
        f"remove {key}" if value is None else f"{key}: {json.dumps(value)}" for key, value in change.items()
    )


def _gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count} GPUs"


def _duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:,.1f} hours"
    return f"{seconds:,.1f} s"
