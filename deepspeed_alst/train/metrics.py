"""Defines the lines of `metrics.jsonl`, and what is derived from them for monitors and for the run's summary."""

import math
import re
from collections.abc import Sequence
from typing import Any

METRICS_FILE = "metrics.jsonl"
MetricsLine = dict[str, Any]  # A `MetricsLine` holds the number, the time and the metrics of one step.


def with_null_for_nonfinite(value: Any) -> Any:
    """Returns `value` with None for every NaN and infinity at any depth, because JSON has neither."""
    if isinstance(value, dict):
        return {key: with_null_for_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_null_for_nonfinite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def scalars_of(line: MetricsLine) -> dict[str, float]:
    """Returns the numbers of a line that a monitor can plot, with the nested losses under flat names."""
    values = {key: value for key, value in line.items() if key not in ("step", "time")}
    for position_range in line.get("eval_loss_by_position", ()):
        values[f"eval_loss_from_position_{position_range['start']}"] = position_range["loss"]
    for source, loss in line.get("eval_loss_by_source", {}).items():
        name = re.sub(r"\W+", "_", source).strip("_")[-100:]  # The CSV monitor names a file after it.
        values[f"eval_loss_of_{name}"] = loss
    return {key: float(value) for key, value in values.items() if isinstance(value, int | float)}


def first_and_last_evaluation(lines: Sequence[MetricsLine]) -> list[MetricsLine]:
    """Returns two lines, or fewer if the run has fewer evaluations."""
    evaluations = [line for line in lines if "eval_loss_by_position" in line]
    if len(evaluations) <= 2:
        return evaluations
    return [evaluations[0], evaluations[-1]]


def describe_evaluation(lines: Sequence[MetricsLine]) -> str:
    """Returns sentences that compare the first evaluation with the last. The text is empty if there was none."""
    evaluations = first_and_last_evaluation(lines)
    if not evaluations:
        return ""
    last_ranges = [line["eval_loss_by_position"][-1] for line in evaluations]
    accuracies = [line["eval_needle_accuracy"] for line in evaluations if "eval_needle_accuracy" in line]
    sentences = [
        _describe_change("Held-out loss", [line["eval_loss"] for line in evaluations], ".4f"),
        _describe_change(
            f"From position {last_ranges[-1]['start']:,} on", [last["loss"] for last in last_ranges], ".4f"
        ),
    ]
    if accuracies:
        sentences.append(_describe_change("Needles found", accuracies, ".0%"))
    return " ".join(sentences)


def _describe_change(label: str, values: Sequence[float | None], format_spec: str) -> str:
    texts = ["NaN" if value is None else format(value, format_spec) for value in values]
    return f"{label}: {' → '.join(texts)}."
