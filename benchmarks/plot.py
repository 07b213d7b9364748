"""Draws the picture of speed against memory that the docs show."""

from matplotlib.figure import Figure


def draw(points, path):
    """`points` is the result of the `budgets` benchmark."""
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    _draw_side(axes, points, "ours", style="o-", label_shift=(0, 8))
    _draw_side(axes, points, "peer", style="s", label_shift=(0, -14))
    axes.set(
        xscale="log", xlabel="Peak above rest at 32 layers, MiB", ylabel="Speed, peer = 1", xmargin=0.12, ymargin=0.15
    )
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def _draw_side(axes, points, side, style, label_shift):
    names = sorted((name for name in points if name.startswith(side)), key=lambda name: points[name]["peak"])
    peaks = [points[name]["peak"] for name in names]
    speeds = [points[name]["speed"] for name in names]
    axes.plot(peaks, speeds, style, label=side)
    for name, peak, speed in zip(names, peaks, speeds, strict=True):
        axes.annotate(name.removeprefix("ours, "), (peak, speed), label_shift, textcoords="offset points", ha="center")
