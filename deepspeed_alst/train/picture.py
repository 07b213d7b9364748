"""Draws the picture with which a run ends: its loss, the loss by position before and after, and the needle grids."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from deepspeed_alst.train.metrics import MetricsLine, first_and_last_evaluation

_GREY = "#888888"
_BLUE = "#1f6fb4"
_PALE_RED = "#f2c9b8"
_PALE_BLUE = "#b5d9f0"


def draw(lines: Sequence[MetricsLine], old_context: int | None, path: Path) -> None:
    """Saves a panel for each kind of metric that `lines` hold. `old_context` is the context before any extension."""
    evaluations = first_and_last_evaluation(lines)
    panels: list[Callable[[Axes], None]] = []
    if any("loss" in line for line in lines):
        panels.append(functools.partial(_draw_loss_curve, lines=lines))
    if evaluations:
        panels.append(functools.partial(_draw_loss_by_position, evaluations=evaluations, old_context=old_context))
    for line in evaluations:
        if "eval_needles" in line:
            panels.append(functools.partial(_draw_needle_grid, line=line))

    columns = 2 if len(panels) > 1 else 1
    rows = max(math.ceil(len(panels) / columns), 1)
    figure = Figure(figsize=(4.6 * columns, 3.3 * rows), layout="constrained")
    for number, draw_panel in enumerate(panels, 1):
        draw_panel(figure.add_subplot(rows, columns, number))
    figure.savefig(path, dpi=110)


def _draw_loss_curve(axes: Axes, lines: Sequence[MetricsLine]) -> None:
    trained = [line for line in lines if "loss" in line]
    evaluated = [line for line in lines if "eval_loss" in line]
    marker = "." if len(trained) < 50 else None
    axes.plot(
        _column(trained, "step"), _column(trained, "loss"), color=_BLUE, marker=marker, linewidth=1, label="training"
    )
    if evaluated:
        axes.plot(_column(evaluated, "step"), _column(evaluated, "eval_loss"), "ko--", linewidth=1, label="held out")
    axes.set(title="Loss", xlabel="step", ylabel="nats a token")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)


def _draw_loss_by_position(axes: Axes, evaluations: Sequence[MetricsLine], old_context: int | None) -> None:
    """Draws the last of one or two `evaluations` in blue, and the one before it in grey."""
    for line, color in zip(reversed(evaluations), (_BLUE, _GREY), strict=False):
        all_ranges = line["eval_loss_by_position"]
        # The first few positions have few tokens and a high loss, which would flatten the rest.
        ranges = [span for span in all_ranges if span["stop"] * 128 > all_ranges[-1]["stop"]]
        geometric_middles = [(span["start"] * span["stop"]) ** 0.5 for span in ranges]
        axes.plot(geometric_middles, _column(ranges, "loss"), "o-", color=color, label=_describe_step(line))
    if old_context:
        axes.axvline(old_context, color="black", linestyle=":", linewidth=1, label="old context")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda value, _: _format_tokens(int(value)))
    axes.set(title="Held-out loss by position", xlabel="position in the document", ylabel="nats a token")
    axes.legend(frameon=False)


def _draw_needle_grid(axes: Axes, line: MetricsLine) -> None:
    is_found = {(cell["depth"], cell["length"]): cell["found"] for cell in line["eval_needles"]}
    depths = sorted({depth for depth, _ in is_found})
    lengths = sorted({length for _, length in is_found})
    grid = [[is_found[depth, length] for length in lengths] for depth in depths]
    axes.imshow(grid, cmap=ListedColormap([_PALE_RED, _PALE_BLUE]), vmin=0, vmax=1, aspect="auto")
    for row, depth in enumerate(depths):
        for column, length in enumerate(lengths):
            axes.text(column, row, "✓" if is_found[depth, length] else "✗", ha="center", va="center")
    axes.set_xticks(range(len(lengths)), [_format_tokens(length) for length in lengths])
    axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
    title = f"Needles {_describe_step(line)}: {sum(is_found.values())} of {len(is_found)}"
    axes.set(title=title, xlabel="tokens", ylabel="depth of the fact")


def _column(records: Sequence[dict[str, Any]], key: str) -> list[Any]:
    return [record[key] for record in records]


def _describe_step(line: MetricsLine) -> str:
    return f"after step {line['step']:,}" if line["step"] else "before training"


def _format_tokens(tokens: int) -> str:
    """Returns a count as `--max-length` takes it, such as 128K."""
    for unit, size in (("M", 2**20), ("K", 2**10)):
        if tokens and tokens % size == 0:
            return f"{tokens // size}{unit}"
    return f"{tokens:,}"
