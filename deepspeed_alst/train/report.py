"""Telling the user how a run goes: a progress bar, metrics.jsonl, DeepSpeed's monitors and a picture."""

import json
import math
import re
import resource
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from deepspeed_alst.atomic import publish

METRICS, PICTURE = "metrics.jsonl", "report.png"


class Report:
    """Used by rank 0. Lines past `start` belong to steps that a resumed run takes again, and are dropped."""

    def __init__(self, output_dir: Path, engine: Any, start: int, steps: int) -> None:
        self._engine, self._path = engine, output_dir / METRICS
        lines = self._path.read_text().splitlines(keepends=True) if start and self._path.exists() else []
        partial = self._path.with_suffix(".partial")
        partial.write_text("".join(line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= start))
        publish(partial, self._path)
        self._bar = tqdm(total=steps, initial=start, unit="step", dynamic_ncols=True, disable=not steps)

    def step(self, step: int, values: dict[str, Any]) -> None:
        line = _finite({"step": step, "time": time.time(), **values})
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        if self._engine.monitor.enabled:
            self._engine.monitor.write_events([(f"Train/{key}", value, step) for key, value in _scalars(line)])
        if step:
            shown = "loss {loss:.4f}, {tokens_per_second:,.0f} tokens/s, peak {peak_memory_gib:.1f} GiB"
            self._bar.set_postfix_str(shown.format(**values), refresh=False)
            self._bar.update()

    def lines(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._path.read_text().splitlines()]

    def draw(self, old_context: int | None) -> Path:
        from deepspeed_alst.train.picture import draw  # Only one rank needs matplotlib, and only at the end.

        lines = self.lines()
        draw(lines, _first_and_last_evaluation(lines), old_context, self._path.with_name(PICTURE))
        return self._path.with_name(PICTURE)

    def close(self) -> None:
        self._bar.close()


def describe_evaluation(lines: Sequence[dict[str, Any]]) -> str:
    """Compares the first evaluation with the last."""
    ends, texts = _first_and_last_evaluation(lines), []

    def add(label: str, values: Sequence[float | None], style: str) -> None:
        texts.append(f"{label}: {' → '.join('NaN' if each is None else format(each, style) for each in values)}.")

    if ends:
        add("Held-out loss", [line["eval_loss"] for line in ends], ".4f")
        latest = [line["eval_loss_by_position"][-1] for line in ends]
        add(f"From position {latest[-1]['start']:,} on", [each["loss"] for each in latest], ".4f")
    if found := [line["eval_needle_accuracy"] for line in ends if "eval_needle_accuracy" in line]:
        add("Needles found", found, ".0%")
    return " ".join(texts)


def _first_and_last_evaluation(lines: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    evaluated = [line for line in lines if "eval_loss_by_position" in line]
    return evaluated[:1] + evaluated[1:][-1:]


def _finite(value: Any) -> Any:
    """JSON has no NaN, so such a number becomes null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _scalars(line: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """Yields what a monitor can plot."""
    values = {key: value for key, value in line.items() if key not in ("step", "time")}
    values |= {
        f"eval_loss_from_position_{each['start']}": each["loss"] for each in line.get("eval_loss_by_position", ())
    }
    for source, loss in line.get("eval_loss_by_source", {}).items():
        name = re.sub(r"\W+", "_", source).strip("_")[-100:]  # The CSV monitor names a file after it.
        values[f"eval_loss_of_{name}"] = loss
    yield from ((key, float(value)) for key, value in values.items() if isinstance(value, int | float))


def peak_memory_bytes() -> int:
    """Of this rank: on its GPU, or else of its process."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
