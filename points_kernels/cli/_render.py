"""Draws dots and cubes through a depth buffer, which matplotlib's 3D axes lack."""

import torch
from torch import Tensor

from ._camera import HEIGHT, WIDTH, Camera

BACKGROUND = (0.055, 0.067, 0.09)
MAX_SPRITE_RADIUS = 60  # pixels
FRAGMENTS_AT_ONCE = 1 << 20


class Canvas:
    """One panel. Under an orthographic camera all shapes of a kind look alike, so each is one sprite."""

    def __init__(self, camera: Camera) -> None:
        self._camera = camera
        self._depth = torch.full((HEIGHT * WIDTH,), torch.inf)
        self._colour = torch.tensor(BACKGROUND).repeat(HEIGHT * WIDTH, 1)

    def dots(self, xyz: Tensor, colours: Tensor, radius: float, lift: float = 0) -> None:
        """Discs of `radius` pixels, drawn as if `lift` pixels nearer."""
        offsets = _square(radius)
        offsets = offsets[offsets.norm(dim=1) <= radius]
        self._stamp(xyz, colours, offsets, offsets.norm(dim=1) / 2 - lift, torch.ones(len(offsets)))

    def cubes(self, centres: Tensor, colours: Tensor, size: float) -> None:
        half, axes = size * self._camera.zoom / 2, self._camera.axes
        offsets = _square(2 * half)
        middle = -(offsets @ axes[:2]) / axes[2]  # where each pixel's ray crosses the cube's three mid-planes
        enter, face = (middle - half / axes[2].abs()).max(1)
        hit = enter <= (middle + half / axes[2].abs()).amin(1)
        light = 0.5 + 0.5 * self._camera.up.abs() + 0.27 * (1 - self._camera.up.abs()) * axes[2].abs()
        self._stamp(centres, colours, offsets[hit], enter[hit], light[face[hit]])

    def image(self) -> Tensor:
        """`[HEIGHT, WIDTH, 3]`, darkened just behind each silhouette so that shapes stand out."""
        depth = self._depth.view(1, HEIGHT, WIDTH)
        nearest = -torch.nn.functional.max_pool2d(-depth, 3, stride=1, padding=1)
        shade = 0.55 + 0.45 * torch.exp((nearest - depth + 3).clamp(max=0) / 12)
        return self._colour.view(HEIGHT, WIDTH, 3) * shade.where(depth.isfinite(), 1)[0, ..., None]

    def _stamp(self, xyz: Tensor, colours: Tensor, offsets: Tensor, depths: Tensor, light: Tensor) -> None:
        places = self._camera.project(xyz)
        for rows in (
            _inside(places, MAX_SPRITE_RADIUS).nonzero()[:, 0].split(FRAGMENTS_AT_ONCE // len(offsets))
        ):
            spots = places[rows, None, :2].round() + offsets
            shape, part = _inside(spots, 0).nonzero().T
            column, row = spots[shape, part].long().T
            pixel, depth = row * WIDTH + column, places[rows[shape], 2] + depths[part]
            self._depth.scatter_reduce_(0, pixel, depth, "amin")
            seen = depth == self._depth[pixel]
            self._colour[pixel[seen]] = colours[rows[shape[seen]]] * light[part[seen], None]


def _square(radius: float) -> Tensor:
    reach = int(min(radius, MAX_SPRITE_RADIUS))
    steps = torch.arange(-reach, reach + 1.0)
    return torch.cartesian_prod(steps, steps)


def _inside(places: Tensor, margin: int) -> Tensor:
    column, row = places[..., 0], places[..., 1]
    return (column >= -margin) & (column < WIDTH + margin) & (row >= -margin) & (row < HEIGHT + margin)
