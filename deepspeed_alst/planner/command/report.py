"""Gives the answers of `deepspeed-alst plan`, as JSON and as text. docs/planner.md describes their fields."""

import json
import math
from collections.abc import Mapping
from typing import Any

from deepspeed_alst.config import SECTION, read_settings, zero_stage
from deepspeed_alst.models.loading.model import positions_of
from deepspeed_alst.planner.command.advice import (
    LENGTH_STEP,
    LONGEST,
    fastest_config,
    fewest_gpus,
    longest_length,
    longest_prompt,
    suggestions,
)
from deepspeed_alst.planner.command.estimate import Cluster, Estimator
from deepspeed_alst.planner.costs.cards import GIB

_MIXERS_IN_WORDS = {"sharded": "sharded", "gathered": "gathered, so more GPUs give them neither length nor speed"}


def plan(estimator: Estimator, config: Mapping[str, Any], length: int | None = None) -> dict[str, Any]:
    """Returns the answer for a given config. Without `length`, the answer is about the longest length that fits."""
    settings, cluster = read_settings(config), estimator.cluster
    if cluster.gpus % settings.size:
        raise ValueError(f"{SECTION}.size {settings.size} must divide --gpus {cluster.gpus}.")
    longest = longest_length(estimator, config)
    limited_by = None
    if longest < LONGEST:
        fullness = cluster.fullness(estimator.step(config, longest + LENGTH_STEP).memory)
        limited_by = next((place for place, fraction in fullness.items() if fraction > 1), "device")
    seconds_at_longest = None
    if cluster.card and longest:
        seconds_at_longest = sum(estimator.step(config, longest).seconds.values())
    return {
        "max_length": longest,
        "limited_by": limited_by,
        "max_length_step_seconds": seconds_at_longest,
        "model_positions": model_positions(estimator),
        "generation": _generation(estimator, config),
        **assess(estimator, config, length or longest),
        "suggestions": suggestions(estimator, config, longest),
    }


def recommend(estimator: Estimator, length: int, gpus: int | None) -> dict[str, Any]:
    """Returns `plan`'s answer for the fastest config on `gpus` GPUs, or without `gpus` on the fewest that would do.

    If nothing fits on those GPUs, the answer's `config` is None and it has none of `plan`'s details.
    """
    estimator.step({"bf16": {"enabled": True}}, length)  # A refusal of the model says more than that nothing fits.
    fewest = fewest_gpus(estimator, length)
    fewest_answer = None
    if fewest is not None:
        smallest = estimator.with_gpus(fewest)
        config = fastest_config(smallest, length)
        assert config is not None
        fewest_answer = {"gpus": fewest, "config": config, **assess(smallest, config, length)}

    gpus = gpus or fewest or 1
    estimator = estimator.with_gpus(gpus)
    config = fastest_config(estimator, length)
    if config is None:
        return {"gpus": gpus, "config": None, "length": length, "fits": False, "fewest_gpus": fewest_answer}
    return {"gpus": gpus, "config": config, **plan(estimator, config, length), "fewest_gpus": fewest_answer}


def assess(estimator: Estimator, config: Mapping[str, Any], length: int) -> dict[str, Any]:
    """Returns the part of the answer that is about one length. Memory is in bytes for each GPU.

    A length of 0 means that nothing fits. The memory is then that of the shortest length that is searched.
    """
    step = estimator.step(config, length or LENGTH_STEP)
    answer = {
        "length": length,
        "fits": length > 0 and step.fits,
        "plan": str(step.plan) if length and step.settings.activation_checkpointing else None,
        "mixers": step.mixers,
        "memory": {place: _whole_numbers(parts) for place, parts in step.memory.items()},
    }
    if estimator.cluster.card is None or not length:
        return answer | {"step_seconds": None, "attention_backend": None, "seconds": None, "counts": None}
    counts, seconds = step.counts, step.seconds
    return answer | {
        "step_seconds": sum(seconds.values()),
        "attention_backend": max(counts.pairs, key=lambda backend: counts.pairs[backend], default=None),
        "seconds": {name: part for name, part in seconds.items() if part},
        "counts": {
            "flops": _whole_numbers(counts.flops),
            "bytes_moved": round(counts.bytes_moved),
            "bytes_sent": round(sum(counts.sent.values())),
            "launches": round(counts.launches),
        },
    }


def _generation(estimator: Estimator, config: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the longest prompts for `generate`, or None for a model whose generation cannot be sharded."""
    if estimator.step(config, LENGTH_STEP).mixers == "gathered":
        return None
    with_gathered = longest_prompt(estimator, config, gathers_weights=True) if zero_stage(config) == 3 else None
    return {
        "answers": estimator.sampling.answers,
        "answer_length": estimator.sampling.tokens,
        "max_prompt_length": longest_prompt(estimator, config, gathers_weights=False),
        "max_prompt_length_with_gathered_weights": with_gathered,
    }


def model_positions(estimator: Estimator) -> int | None:
    return positions_of(estimator.model_config)


def verdict(answer: Mapping[str, Any], cluster: Cluster) -> str:
    """Returns the result of `assess` in one line, which names the fullest kind of memory."""
    fullness = cluster.fullness(answer["memory"])
    place = max(fullness, key=lambda place: fullness[place])
    gibibytes = sum(answer["memory"][place].values()) / GIB
    text = (
        f"{answer['length']:,} tokens {'fit' if answer['fits'] else 'do not fit'} (predicted): a rank needs "
        f"{gibibytes:,.1f} GiB of {place} memory, {fullness[place]:.0%} of its share."
    )
    if answer["step_seconds"] is None:
        return text
    text += f" A step takes about {_duration(answer['step_seconds'])}"
    if answer["attention_backend"]:
        text += f", with attention on {answer['attention_backend']}"
    return f"{text}."


def describe(answer: Mapping[str, Any], cluster: Cluster) -> str:
    """Returns the result of `plan` or `recommend` as text, without the config."""
    if "config" in answer and answer["config"] is None:
        lines = [f"No config fits {answer['length']:,} tokens on {_gpus(cluster.gpus)} (predicted)."]
    else:
        lines = _summary_lines(answer, cluster)
    if "fewest_gpus" in answer:
        lines.append(_fewest_gpus_line(answer["fewest_gpus"], cluster))
    for flag, size in (("--host-memory", cluster.host_memory), ("--disk", cluster.disk)):
        if size == math.inf:
            lines.append(f"{flag} was not given, so it is taken as unlimited.")
    return "\n".join(lines + _table_lines(answer, cluster))


def _summary_lines(answer: Mapping[str, Any], cluster: Cluster) -> list[str]:
    lines = []
    if "config" in answer:
        rows = cluster.gpus // answer["config"][SECTION]["size"]
        noun = "row" if rows == 1 else "rows"
        lines.append(f"The fastest config on {_gpus(cluster.gpus)} trains {rows} {noun} a step.")
    if answer["length"]:
        lines.append(verdict(answer, cluster))
    if answer["plan"]:
        lines.append(f"Activations: {answer['plan']}.")
    if answer["mixers"]:
        lines.append(f"Recurrent and convolution layers are {_MIXERS_IN_WORDS[answer['mixers']]}.")
    lines.append(_longest_length_line(answer))
    if answer["generation"]:
        lines.append(_longest_prompt_line(answer["generation"]))
    positions = answer["model_positions"]
    if positions and answer["length"] > positions:
        lines.append(
            f"The model has only {positions:,} positions. Packed shorter documents are fine, but one of "
            f"{answer['length']:,} tokens needs scaled rotary positions: train with --extend-context."
        )
    return lines


def _longest_length_line(answer: Mapping[str, Any]) -> str:
    if not answer["max_length"]:
        return f"Nothing fits in {answer['limited_by']} memory."
    line = f"Longest sequence (predicted): {answer['max_length']:,} tokens, limited by {answer['limited_by']} memory."
    if answer["max_length_step_seconds"]:
        line += f" A step then takes about {_duration(answer['max_length_step_seconds'])}."
    return line


def _longest_prompt_line(generation: Mapping[str, Any]) -> str:
    line = (
        f"Longest prompt for {generation['answers']:,} answers of {generation['answer_length']:,} tokens (predicted): "
        f"{generation['max_prompt_length']:,} tokens"
    )
    with_gathered = generation["max_prompt_length_with_gathered_weights"]
    if with_gathered is not None:
        line += f", or {with_gathered:,} while TRL gathers the weights"
    return f"{line}."


def _fewest_gpus_line(answer: Mapping[str, Any] | None, cluster: Cluster) -> str:
    if answer is None:
        return "No number of these GPUs would do."
    line = f"Fewest GPUs that would do: {answer['gpus']}"
    host_bytes = sum(answer["memory"]["host"].values()) * min(answer["gpus"], cluster.gpus_per_node)
    if host_bytes:
        line += f", with {host_bytes / GIB:,.0f} GiB of host memory a node"
    if answer["step_seconds"]:
        line += f", at about {_duration(answer['step_seconds'])} a step"
    return f"{line}."


def _table_lines(answer: Mapping[str, Any], cluster: Cluster) -> list[str]:
    """Returns the tables of memory, of time and of suggested changes, each after an empty line."""
    lines = []
    for place, parts in answer.get("memory", {}).items():
        if parts:
            total = sum(parts.values()) / GIB
            heading = f"{place}: {total:,.1f} GiB a GPU"
            if place != "device":
                heading += f", {total * cluster.ranks_on_node:,.1f} GiB a node"
            lines += ["", heading]
            lines += [f"  {name:<32}{size / GIB:>10,.1f}" for name, size in parts.items()]
    if answer.get("seconds"):
        lines += ["", "seconds a step:"]
        lines += [f"  {name:<32}{part:>10,.2f}" for name, part in answer["seconds"].items()]
    if answer.get("suggestions"):
        lines += ["", "Changes that would fit more:"]
        lines += [f"  {gain['max_length']:>12,}  {_change_in_words(gain['change'])}" for gain in answer["suggestions"]]
    return lines


def _whole_numbers(amounts: Mapping[str, float]) -> dict[str, int]:
    """Rounds the amounts, and leaves out those that are zero."""
    return {name: round(amount) for name, amount in amounts.items() if amount}


def _change_in_words(change: Mapping[str, Any]) -> str:
    clauses = [f"remove {path}" if value is None else f"{path}: {json.dumps(value)}" for path, value in change.items()]
    return ", ".join(clauses)


def _gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count} GPUs"


def _duration(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:,.1f} hours"
    return f"{seconds:,.1f} s"
