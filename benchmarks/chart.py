"""Draws each job's speed-up."""

from pathlib import Path

from matplotlib.figure import Figure


def draw(ratios: dict[str, float], hardware: str, path: Path) -> None:
    figure = Figure((9, 0.9 + 0.27 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.set_xscale("log")  # the box rows would dwarf the rest
    axes.xaxis.set_major_formatter("{x:g}x")
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color="#2f81f7")
    axes.bar_label(bars, [f"{ratio:.3g}x" for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="#24292f", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    figure.suptitle(f"Speed-up over the fastest peer ({hardware})", weight="bold")
    figure.savefig(path, dpi=110)
