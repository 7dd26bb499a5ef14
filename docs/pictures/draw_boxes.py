"""Redraws boxes.png. In a built checkout, run `PYTHONPATH=. python docs/pictures/draw_boxes.py`."""

from pathlib import Path
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Polygon
from torch import Tensor

from points_kernels import boxes

BLUE, ORANGE, GREY = "#2f81f7", "#e8710a", "#9aa4af"
CARS = torch.tensor(
    [
        [-2.6, 2.2, 0, 4.2, 1.8, 1.5, 0.25],
        [2.8, 0.6, 0, 4.2, 1.8, 1.5, 1.2],
        [-1.8, -2.2, 0, 4.2, 1.8, 1.5, -0.3],
    ]
)


def in_world(box: Tensor, shares: list[list[float]]) -> Tensor:
    """Places that are given as shares of the box's length and width."""
    cos, sin = box[6].cos(), box[6].sin()
    x, y = (torch.tensor(shares) * box[3:5]).unbind(1)
    return box[:2] + torch.stack([cos * x - sin * y, sin * x + cos * y], 1)


def outline(axes: Axes, box: Tensor, **style: Any) -> Polygon:
    corners = in_world(box, [[0.5, 0.5], [-0.5, 0.5], [-0.5, -0.5], [0.5, -0.5]])
    footprint = Polygon(corners.numpy(), **({"fill": False, "linewidth": 1.8} | style))
    axes.add_patch(footprint)
    return footprint


def draw_iou(axes: Axes) -> None:
    a, b = torch.tensor([[-0.8, 0.4, 0, 8, 3.6, 1.5, 0.45], [1.6, -1.2, 0, 7, 3.2, 1.5, -0.35]])
    shared = outline(axes, b, fill=True, facecolor="#fde3c8", linewidth=0)
    shared.set_clip_path(outline(axes, a, edgecolor=BLUE))
    outline(axes, b, edgecolor=ORANGE)
    centre, front, side, back = in_world(a, [[0, 0], [0.42, 0], [0, 0.62], [-0.56, 0]]).tolist()
    axes.annotate("", front, centre, arrowprops={"arrowstyle": "->", "color": BLUE})
    axes.plot(*centre, "o", color=BLUE, markersize=4)
    heading = in_world(a, [[0.24, 0.13]])[0].tolist()
    for (x, y), label in ((side, "dx"), (back, "dy"), (heading, "heading")):
        axes.text(x, y, label, color=BLUE, ha="center", va="center", rotation=a[6].rad2deg().item())
    axes.set_title(f"iou_bev: {boxes.iou_bev(a[None], b[None]).item():.3f}")


def draw_nms(axes: Axes) -> None:
    errors = torch.randn(36, 7) * torch.tensor([0.3, 0.2, 0, 0.2, 0.1, 0, 0.1])
    proposals = CARS.repeat(12, 1) + errors
    kept = boxes.nms(proposals, -errors.norm(dim=1), 0.1)
    for box in proposals:
        outline(axes, box, edgecolor=GREY, linewidth=0.5)
    for box in proposals[kept]:
        outline(axes, box, edgecolor=BLUE)
    axes.set_title(f"nms: {len(kept)} of {len(proposals)} kept")


def draw_points(axes: Axes) -> None:
    points = (torch.rand(1500, 3) - 0.5) * torch.tensor([11, 8.6, 1])
    colours = [BLUE, ORANGE, "#1a7f37", GREY]
    found = boxes.points_in_boxes(points, CARS).tolist()
    axes.scatter(points[:, 0], points[:, 1], s=4, linewidths=0, c=[colours[box] for box in found])
    for box, colour in zip(CARS, colours, strict=False):
        outline(axes, box, edgecolor=colour)
    axes.set_title("points_in_boxes: 0, 1, 2 or -1")


def main() -> None:
    torch.manual_seed(0)
    figure = Figure((10, 2.9), layout="constrained")
    for axes, draw in zip(figure.subplots(1, 3), (draw_iou, draw_nms, draw_points), strict=True):
        draw(axes)
        axes.set(xlim=(-5.8, 5.8), ylim=(-4.4, 4.4), aspect="equal")
        axes.set_axis_off()
    figure.savefig(Path(__file__).with_name("boxes.png"), dpi=110)


if __name__ == "__main__":
    main()
