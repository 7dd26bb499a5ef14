"""Redraws points.png. In a built checkout, run `PYTHONPATH=. python docs/pictures/draw_points.py`."""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from torch import Tensor

import points_kernels as pk

BLUE, ORANGE, GREEN, GREY = "#2f81f7", "#e8710a", "#1a7f37", "#b6bec7"
RADIUS, NEIGHBOURS, VOXEL_SIZE = 0.16, 12, 0.125


def make_cloud() -> Tensor:
    """A flat ring that is crowded on one side, as a scan is near its sensor."""
    angle = torch.pi * (1.25 + (torch.rand(260) ** 2) * (torch.randint(2, (260,)) * 2 - 1))
    distance = 0.2 + 0.27 * torch.rand(260)
    return torch.stack([0.5 + distance * angle.cos(), 0.5 + distance * angle.sin(), torch.zeros(260)], 1)


def dots(axes: Axes, xyz: Tensor, colour: str = GREY, size: float = 9) -> None:
    axes.scatter(xyz[:, 0], xyz[:, 1], s=size, color=colour, linewidths=0, zorder=2)


def chosen_centres(xyz: Tensor) -> Tensor:
    """Three points, in the crowded, the middling and the thin part of the cloud."""
    places = torch.tensor([[0.27, 0.27, 0], [0.8, 0.33, 0], [0.52, 0.82, 0]])
    return xyz[pk.knn(xyz, places, 1).idx[:, 0]]


def draw_sampling(axes: Axes, xyz: Tensor) -> None:
    centres = xyz[pk.furthest_point_sample(xyz, 12)]
    dots(axes, centres, BLUE, 190)
    for number, (x, y, _) in enumerate(centres.tolist()):
        axes.text(x, y, str(number), color="white", ha="center", va="center_baseline", size=8, weight="bold")
    axes.set_title("furthest_point_sample\n12 picks, in order")


def draw_balls(axes: Axes, xyz: Tensor) -> None:
    centres = chosen_centres(xyz)
    found = pk.ball_query(RADIUS, NEIGHBOURS, xyz, centres).idx
    for centre, idx, colour in zip(centres, found, (BLUE, ORANGE, GREEN), strict=True):
        axes.add_patch(Circle(centre[:2].tolist(), RADIUS, fill=False, edgecolor=colour))
        dots(axes, xyz[idx[idx >= 0]], colour, 22)
    axes.scatter(centres[:, 0], centres[:, 1], marker="+", color="black", zorder=3)
    axes.set_title(f"ball_query\nup to {NEIGHBOURS} within a radius")


def draw_nearest(axes: Axes, xyz: Tensor) -> None:
    centres = chosen_centres(xyz)
    groups = pk.grouping_operation(xyz, pk.knn(xyz, centres, NEIGHBOURS).idx)
    for centre, group, colour in zip(centres, groups, (BLUE, ORANGE, GREEN), strict=True):
        spokes = torch.stack([centre.expand_as(group), group], 1)[..., :2]
        axes.add_collection(LineCollection(spokes.tolist(), colors=colour, linewidths=0.8))
        dots(axes, group, colour, 22)
    axes.scatter(centres[:, 0], centres[:, 1], marker="+", color="black", zorder=3)
    axes.set_title(f"knn\nthe {NEIGHBOURS} nearest")


def draw_voxels(axes: Axes, xyz: Tensor) -> None:
    voxels = pk.voxelize(xyz, VOXEL_SIZE)
    x, y = (voxels.coords[:, 1:3] * VOXEL_SIZE).unbind(1)
    axes.bar(x, VOXEL_SIZE, VOXEL_SIZE, y, align="edge", facecolor="#eef5ff", edgecolor=BLUE, linewidth=0.5)
    dots(axes, pk.scatter(xyz, voxels.inverse, len(voxels.coords), "mean"), BLUE, 22)
    axes.set_title("voxelize and scatter\nthe mean of each cell")


def main() -> None:
    torch.manual_seed(0)
    xyz = make_cloud()
    figure = Figure((10, 3), layout="constrained")
    panels = draw_sampling, draw_balls, draw_nearest, draw_voxels
    for axes, draw in zip(figure.subplots(1, 4), panels, strict=True):
        dots(axes, xyz)
        draw(axes, xyz)
        axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), aspect="equal")
        axes.set_axis_off()
    figure.savefig(Path(__file__).with_name("points.png"), dpi=140, bbox_inches="tight")


if __name__ == "__main__":
    main()
