"""The picture with which a run ends: its loss, the loss by position before and after, and the needle grid."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Line = dict[str, Any]  # of metrics.jsonl
_BEFORE, _AFTER, _MISSED, _FOUND = "#888888", "#1f6fb4", "#f2c9b8", "#b5d9f0"


def draw(lines: Sequence[Line], ends: Sequence[Line], old_length: int | None, path: Path) -> None:
    """`ends` are the first and the last evaluation. `old_length` is the context before any extension."""
    steps = [line for line in lines if "loss" in line]
    grids = [line for line in ends if "eval_needles" in line]
    count = max(bool(steps) + bool(ends) + len(grids), 1)
    rows = math.ceil(count / 2)
    figure = Figure(figsize=(4.6 * min(count, 2), 3.3 * rows), layout="constrained")
    panels = (figure.add_subplot(rows, min(count, 2), place + 1) for place in range(count))
    if steps:
        _loss_curve(next(panels), steps, [line for line in lines if "eval_loss" in line])
    if ends:
        _loss_by_position(next(panels), ends, old_length)
    for line in grids:
        _needle_grid(next(panels), line)
    figure.savefig(path, dpi=110)


def _loss_curve(axes: Axes, steps: Sequence[Line], evaluated: Sequence[Line]) -> None:
    marker = "." if len(steps) < 50 else None
    axes.plot(
        _column(steps, "step"), _column(steps, "loss"), color=_AFTER, marker=marker, linewidth=1, label="training"
    )
    if evaluated:
        axes.plot(_column(evaluated, "step"), _column(evaluated, "eval_loss"), "ko--", linewidth=1, label="held out")
    axes.set(title="Loss", xlabel="step", ylabel="nats a token")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)


def _loss_by_position(axes: Axes, ends: Sequence[Line], old_length: int | None) -> None:
    for line, color in zip(reversed(ends), (_AFTER, _BEFORE), strict=False):
        ranges = line["eval_loss_by_position"]
        # The first few positions have few tokens and a high loss, which would flatten the rest.
        ranges = [each for each in ranges if each["stop"] * 128 > ranges[-1]["stop"]]
        middles = [(each["start"] * each["stop"]) ** 0.5 for each in ranges]
        axes.plot(middles, _column(ranges, "loss"), "o-", color=color, label=_when(line))
    if old_length:
        axes.axvline(old_length, color="black", linestyle=":", linewidth=1, label="old context")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda value, _: _short(int(value)))
    axes.set(title="Held-out loss by position", xlabel="position in the document", ylabel="nats a token")
    axes.legend(frameon=False)


def _needle_grid(axes: Axes, line: Line) -> None:
    found = {(cell["depth"], cell["length"]): cell["found"] for cell in line["eval_needles"]}
    depths, lengths = (sorted(set(side)) for side in zip(*found, strict=True))
    grid = [[found[depth, length] for length in lengths] for depth in depths]
    axes.imshow(grid, cmap=ListedColormap([_MISSED, _FOUND]), vmin=0, vmax=1, aspect="auto")
    for row, cells in enumerate(grid):
        for column, is_found in enumerate(cells):
            axes.text(column, row, "✓" if is_found else "✗", ha="center", va="center")
    axes.set_xticks(range(len(lengths)), list(map(_short, lengths)))
    axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
    title = f"Needles {_when(line)}: {sum(found.values())} of {len(found)}"
    axes.set(title=title, xlabel="tokens", ylabel="depth of the fact")


def _column(lines: Sequence[Line], key: str) -> list[Any]:
    return [line[key] for line in lines]


def _when(line: Line) -> str:
    return f"after step {line['step']:,}" if line["step"] else "before training"


def _short(tokens: int) -> str:
    for unit, size in (("M", 2**20), ("K", 2**10)):
        if tokens and tokens % size == 0:
            return f"{tokens // size}{unit}"
    return f"{tokens:,}"
