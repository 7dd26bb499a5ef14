"""Composes the demo's four panels. The only module that imports matplotlib."""

import io

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import Tensor

from ._camera import HEIGHT, WIDTH, bulk, frame
from ._cloud import Cloud, Scale, spacing
from ._pipeline import BALL_SLOTS, Results
from ._render import BACKGROUND, Canvas

CAPTION_HEIGHT, GAP = 66, 20  # pixels
DPI = 100
GREY = (0.3, 0.33, 0.39)


def draw(cloud: Cloud, scale: Scale, results: Results) -> bytes:
    """The picture, as a PNG file's contents."""
    xyz, camera = cloud.xyz, frame(cloud)
    dot = min(max(0.9 * spacing(xyz) * camera.zoom, 1), 6)
    low, high = (bulk(xyz) @ camera.up).quantile(torch.tensor([0.01, 0.995]))

    def by_height(points: Tensor) -> Tensor:
        height = ((points @ camera.up - low) / (high - low)).nan_to_num(0.5).clamp(0, 1)
        return torch.from_numpy(colormaps["turbo"](0.13 + 0.75 * height.numpy())[:, :3]).float()

    scan, balls, blend, voxels = (Canvas(camera) for _ in range(4))
    scan.dots(xyz, by_height(xyz), dot)

    pick, slot = (results.balls >= 0).nonzero().T
    colours = torch.tensor(GREY).repeat(len(xyz), 1)
    colours[results.balls[pick, slot]] = _hue_colours(results.pick_hues)[pick]
    balls.dots(xyz, colours, dot)
    balls.dots(xyz[results.picks], torch.ones(scale.picks, 3), max(dot, 1.5), lift=4)

    blend.dots(xyz, _hue_colours(results.point_hues), dot)

    centres = (results.cells + 0.5) * scale.voxel_size
    voxels.cubes(centres, by_height(centres), scale.voxel_size)

    return _sheet(
        (scan, cloud.name, f"{len(xyz):,} points, coloured by height"),
        (
            balls,
            "furthest_point_sample, ball_query",
            f"{scale.picks:,} picks in white, each with up to {BALL_SLOTS} points within {scale.radius:g}",
        ),
        (blend, "knn_interpolate", "each point blends the random colours of its 3 nearest picks"),
        (
            voxels,
            "voxelize",
            f"{len(centres):,} voxels of size {scale.voxel_size:g}, the sparse U-Net's input",
        ),
    )


def _hue_colours(hues: Tensor) -> Tensor:
    """Linear, so that interpolated hues are interpolated colours."""
    phases = torch.arange(3) * 2 * torch.pi / 3
    return 0.64 + 0.35 * hues @ torch.stack([phases.cos(), phases.sin()])


def _sheet(*panels: tuple[Canvas, str, str]) -> bytes:
    width, height = 2 * WIDTH + 3 * GAP, 2 * (HEIGHT + CAPTION_HEIGHT + GAP) + GAP
    figure = Figure((width / DPI, height / DPI), DPI, facecolor=BACKGROUND)
    for index, (canvas, title, caption) in enumerate(panels):
        left = GAP + index % 2 * (WIDTH + GAP)
        top = height - GAP - index // 2 * (HEIGHT + CAPTION_HEIGHT + GAP)
        figure.figimage(canvas.image().numpy(), left, top - CAPTION_HEIGHT - HEIGHT, origin="upper")
        figure.text(
            left / width, (top - 22) / height, title, size=17, weight="bold", c="#f0f3f6", parse_math=False
        )
        figure.text(left / width, (top - 52) / height, caption, size=15, c="#9aa4b2")
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=DPI, facecolor=BACKGROUND)
    return png.getvalue()
