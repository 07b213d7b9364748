"""Tells the user how a run goes, through a progress bar, `metrics.jsonl`, DeepSpeed's monitors and a picture."""

import json
import resource
import time
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from deepspeed_alst.atomic import publish
from deepspeed_alst.train.metrics import METRICS_FILE, MetricsLine, scalars_of, with_null_for_nonfinite

_PICTURE_FILE = "report.png"
_PROGRESS = "loss {loss:.4f}, {tokens_per_second:,.0f} tokens/s, peak {peak_memory_gib:.1f} GiB"


class Report:
    """Records a run's metrics on rank 0. The run goes on after `start_step`, which is 0 unless it is resumed."""

    def __init__(self, output_dir: Path, engine: Any, start_step: int, last_step: int) -> None:
        self._monitor = engine.monitor
        self._path = output_dir / METRICS_FILE
        self._drop_lines_after(start_step)
        self._bar = tqdm(total=last_step, initial=start_step, unit="step", dynamic_ncols=True, disable=last_step == 0)

    def step(self, step: int, metrics: dict[str, Any]) -> None:
        line = with_null_for_nonfinite({"step": step, "time": time.time(), **metrics})
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        if self._monitor.enabled:
            self._monitor.write_events([(f"Train/{key}", value, step) for key, value in scalars_of(line).items()])
        if step > 0:
            self._bar.set_postfix_str(_PROGRESS.format(**metrics), refresh=False)
            self._bar.update()

    def lines(self) -> list[MetricsLine]:
        return [json.loads(line) for line in self._path.read_text().splitlines()]

    def draw(self, old_context: int | None) -> Path:
        """Draws the run's picture and returns its path. `old_context` is the context that the run has extended."""
        from deepspeed_alst.train.picture import draw  # Only one rank needs matplotlib, and only at the end.

        path = self._path.with_name(_PICTURE_FILE)
        draw(self.lines(), old_context, path)
        return path

    def close(self) -> None:
        self._bar.close()

    def _drop_lines_after(self, start_step: int) -> None:
        """Removes the lines of the steps that the run takes again, and a last line that a killed run left unended."""
        kept = []
        if start_step > 0 and self._path.exists():
            texts = self._path.read_text().splitlines(keepends=True)
            kept = [text for text in texts if text.endswith("\n") and json.loads(text)["step"] <= start_step]
        partial = self._path.with_suffix(".partial")
        partial.write_text("".join(kept))
        publish(partial, self._path)


def peak_memory_bytes() -> int:
    """Returns the most memory that this rank has had allocated on its GPU, or without a GPU in its process."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
