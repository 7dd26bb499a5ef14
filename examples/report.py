"""Scores, a picture and a point file of a scan's predicted labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from scans import UNLABELLED, Scan
from torch import Tensor

import points_kernels as pk

MOST_DOTS = 300_000  # in a picture


def scores(predicted: Tensor, truth: Tensor, names: Sequence[str]) -> dict[str, float]:
    """Accuracy, then the mean IoU and each IoU of the classes that `truth` holds, all in percent."""
    count, labelled = len(names), truth != UNLABELLED
    confusion = torch.bincount((truth * count + predicted)[labelled], minlength=count**2).view(count, count)
    right, actual = confusion.diag(), confusion.sum(1)
    iou = 100 * right / (actual + confusion.sum(0) - right)
    present = actual.nonzero()[:, 0].tolist()
    overall = {"accuracy": float(100 * right.sum() / actual.sum()), "mIoU": float(iou[present].mean())}
    return overall | {f"IoU of {names[label]}": float(iou[label]) for label in present}


def print_table(columns: dict[str, dict[str, float]]) -> None:
    print(" " * 22 + "".join(f"{title:>16}" for title in columns))
    for row in next(iter(columns.values())):
        print(f"{row:<22}" + "".join(f"{column[row]:>16.1f}" for column in columns.values()))


def class_colours(count: int) -> np.ndarray:
    """RGBA rows, from 0 to 1. One more, the last, is for UNLABELLED."""
    palette = colormaps["tab20"](np.r_[0:20:2, 1:20:2])  # the strong colours first
    return np.vstack([palette[np.arange(count) % 20], (0, 0, 0, 1)])


def save(scan: Scan, predicted: Tensor, ids: Sequence[int], path: Path) -> None:
    """The points where their file had them, coloured by prediction, with the labels' own ids."""
    id_of = torch.tensor([*ids, UNLABELLED], dtype=torch.int64)
    colours = torch.from_numpy(class_colours(len(ids)))[predicted, :3].mul(255).round().to(torch.uint8)
    if path.suffix in (".las", ".laz"):  # their colours have 16 bits
        colours = colours.int() * 257
    fields = dict(zip(("red", "green", "blue"), colours.T, strict=True))
    fields |= {"prediction": id_of[predicted], "truth": id_of[scan.labels]}
    narrow = scan.xyz.float()  # more viewers read float32
    pk.io.write_points(path, narrow if (narrow == scan.xyz).all() else scan.xyz, fields)


def draw(xyz: Tensor, panels: dict[str, Tensor], names: Sequence[str], path: Path) -> None:
    """Each set of labels under its title, from above, without the farthest points."""
    rows = np.random.default_rng(0).choice(len(xyz), min(len(xyz), MOST_DOTS), replace=False)
    rows = rows[np.isfinite(xyz.numpy()[rows]).all(1)]
    rows = rows[xyz.numpy()[rows, 2].argsort()]  # the highest are drawn last
    plan, colours = xyz.numpy()[rows, :2], class_colours(len(names))
    low, high = np.quantile(plan, [0.01, 0.99], axis=0)
    border = 0.05 * (high - low).max() or 1
    low, high = low - border, high + border
    width, height = high - low
    inches = 7 if len(panels) > 1 else 10
    size = inches * len(panels), inches * np.clip(height / width, 0.3, 1) + 1
    figure = Figure(size, dpi=110, layout="constrained")
    for axes, (title, labels) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        axes.scatter(*plan.T, c=colours[labels.numpy()[rows]], s=min(MOST_DOTS / len(rows), 12), linewidths=0)
        axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
        axes.set_title(title, parse_math=False)
        axes.ticklabel_format(style="plain", useOffset=False)
    legend = [Patch(color=colour, label=name) for name, colour in zip(names, colours[:-1], strict=True)]
    figure.legend(handles=legend, loc="outside lower center", ncols=7, frameon=False)
    figure.savefig(path)
