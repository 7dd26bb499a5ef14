"""Redraws sparse.png. In a built checkout, run `PYTHONPATH=. python docs/pictures/draw_sparse.py`."""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from points_kernels import sparse
from points_kernels.sparse import SparseTensor

BLUE, ORANGE, DARK, LINES = "#2f81f7", "#e8710a", "#24292f", "#d8dee4"
PALE_BLUE, PALE_ORANGE = "#c6deff", "#fde3c8"
SIDE = 8


def make_points() -> torch.Tensor:
    """A flat, wavy line across the grid, in units of one voxel."""
    x = torch.linspace(0.3, SIDE - 0.3, 70)
    y = 3.9 + 2.7 * torch.sin(0.72 * x - 0.5) + 0.12 * torch.randn(70)
    return torch.stack([x, y, torch.zeros(70)], 1)


def draw_grid(axes: Axes, step: int, title: str) -> None:
    lines = range(0, SIDE + 1, step)
    axes.hlines(lines, 0, SIDE, LINES, linewidth=0.7, zorder=0)
    axes.vlines(lines, 0, SIDE, LINES, linewidth=0.7, zorder=0)
    axes.set(xlim=(-0.1, SIDE + 0.1), ylim=(-0.1, SIDE + 0.1), aspect="equal", title=title)
    axes.set_axis_off()


def draw_sites(axes: Axes, x: SparseTensor, fill: str, edge: str) -> None:
    step = x.stride[0]
    left, bottom = (x.coords[:, 1:3] * step).unbind(1)
    axes.bar(left, step, step, bottom, align="edge", facecolor=fill, edgecolor=edge, linewidth=0.8)


def draw_taps(axes: Axes, x: SparseTensor) -> None:
    """One output's 3 x 3 window, with an arrow from each other site in it."""
    cells = x.coords[:, 1:3].float()
    centre = cells[len(cells) * 5 // 8]
    axes.add_patch(Rectangle(centre.tolist(), 1, 1, facecolor=BLUE))
    axes.add_patch(Rectangle((centre - 1).tolist(), 3, 3, fill=False, edgecolor=DARK, linewidth=1.8))
    arrow = {"arrowstyle": "-|>", "color": DARK, "shrinkA": 0, "shrinkB": 4}
    for cell in cells[(cells - centre).abs().amax(1) == 1]:
        axes.annotate("", (centre + 0.5).tolist(), (cell + 0.5).tolist(), arrowprops=arrow)


def main() -> None:
    torch.manual_seed(0)
    points = make_points()
    x, _ = SparseTensor.from_points(points, torch.ones(len(points), 1), voxel_size=1)
    coarse = sparse.Conv3d(1, 1, 2, stride=2)(x)

    figure = Figure((10, 3), layout="constrained")
    first, second, third, fourth = figure.subplots(1, 4)
    draw_sites(first, x, PALE_BLUE, BLUE)
    first.scatter(points[:, 0], points[:, 1], s=6, color=DARK, linewidths=0, zorder=2)
    draw_grid(first, 1, "from_points\noccupied voxels are sites")

    draw_sites(second, sparse.Conv3d(1, 1, 3)(x), PALE_BLUE, BLUE)
    draw_taps(second, x)
    draw_grid(second, 1, "Conv3d, size 3\ntaps read nearby sites")

    draw_sites(third, coarse, PALE_ORANGE, ORANGE)
    draw_sites(third, x, "#f9c995", "white")
    draw_sites(third, coarse, "none", ORANGE)
    draw_grid(third, 2, "Conv3d, stride 2\nsites on a coarser grid")

    draw_sites(fourth, coarse, "none", "#f3c79c")
    draw_sites(fourth, sparse.ConvTranspose3d(1, 1, 2, stride=2)(coarse), PALE_BLUE, BLUE)
    draw_grid(fourth, 1, "ConvTranspose3d\nback to the ancestor")
    figure.savefig(Path(__file__).with_name("sparse.png"), dpi=140, bbox_inches="tight")


if __name__ == "__main__":
    main()
