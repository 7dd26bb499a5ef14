"""Boxes for tests, and what shapely and plain loops say of them."""

import math

import numpy as np
import torch

from support.toolkit import package

shapely = package("shapely")


def random_boxes(*shape, spread=6.0):
    centres = spread * torch.rand(*shape, 3, dtype=torch.float64) * torch.tensor([1, 1, 0.2])
    sizes = 0.5 + 3 * torch.rand(*shape, 3, dtype=torch.float64)
    return torch.cat([centres, sizes, 7 * torch.rand(*shape, 1, dtype=torch.float64) - 3.5], -1)


def _on_a_lattice(count):
    """Many share an edge or a corner, lie inside one another or coincide."""
    centres, sizes = torch.randint(5, (count, 3)) / 2, torch.randint(1, 4, (count, 3))
    return torch.cat([centres, sizes, torch.randint(-4, 5, (count, 1)).double() * math.pi / 2], 1)


def _on_a_turned_lattice(count):
    """The same, but rounding leaves the shared edges a hair apart."""
    boxes, angle = _on_a_lattice(count), 7 * torch.rand(()).item()
    x, y = boxes[:, 0].clone(), boxes[:, 1].clone()
    boxes[:, 0] = math.cos(angle) * x - math.sin(angle) * y
    boxes[:, 1] = math.sin(angle) * x + math.cos(angle) * y
    boxes[:, 6] += angle
    return boxes


def _nearly_identical(count):
    return random_boxes(1) + torch.randn(count, 7) * 10.0 ** -torch.randint(2, 17, (count, 1)).double()


def _nested(count):
    boxes = random_boxes(count, spread=0.01)
    boxes[:, 3:6] *= 10.0 ** torch.randint(-2, 3, (count, 1))
    return boxes


def _wound_up(count):
    boxes = random_boxes(count)
    boxes[:, 6] *= 10.0 ** torch.randint(13, (count,))
    return boxes


def _thin(count):
    """Up to 35 m long, a millimetre or so wide, and all but parallel."""
    boxes = random_boxes(count, spread=0.003) * torch.tensor([1, 1, 1, 10, 1e-3, 1, 1e-4])
    boxes[:, 6] += 7 * torch.rand(())
    return boxes


def _spoilt(count):
    """Zero boxes, flat ones and some that are not finite."""
    boxes = random_boxes(count, spread=2.0)
    boxes[0::5] = 0
    for row in range(1, count, 5):
        boxes[row, 3 + row % 3] = 0
    for row in range(2, count, 5):
        boxes[row, row % 7] = (math.nan, math.inf, -math.inf)[row % 3]
    return boxes[torch.randperm(count)]


BOX_KINDS = {
    "random": random_boxes,
    "identical": lambda count: random_boxes(3)[torch.randint(3, (count,))],
    "nearly identical": _nearly_identical,
    "lattice": _on_a_lattice,
    "turned lattice": _on_a_turned_lattice,
    "nested": _nested,
    "wound up": _wound_up,
    "thin": _thin,
    "spoilt": _spoilt,
}


def _footprints(boxes, origins):
    """About an origin nearby, since the corners of a far box would lose the digits that are being tested."""
    signs = np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]])
    x, y = np.moveaxis(signs * boxes[:, None, 3:5] / 2, 2, 0)
    cos, sin = np.cos(boxes[:, 6:]), np.sin(boxes[:, 6:])
    corners = np.stack([cos * x - sin * y, sin * x + cos * y], 2)
    return shapely.polygons(corners + (boxes[:, :2] - origins)[:, None])


def overlap(a, b, measure):
    """`[N, M]` in float64."""
    a, b = (np.where(t.isfinite().all(1, keepdim=True), t.detach().double(), 0) for t in (a, b))
    shape = len(a), len(b)
    a, b = a.repeat(shape[1], 0), np.tile(b, (shape[0], 1))
    size_a, size_b = a[:, 3] * a[:, 4], b[:, 3] * b[:, 4]
    reach = (np.hypot(a[:, 3], a[:, 4]) + np.hypot(b[:, 3], b[:, 4])) / 2
    near = (size_a > 0) & (size_b > 0) & (np.hypot(*(a - b)[:, :2].T) <= reach)
    shared, origins = np.zeros(len(a)), a[near, :2]
    # Without a grid to snap to, shapely's overlay can lose the whole area when edges all but coincide.
    grid = 2.0 ** np.ceil(np.log2(reach[near].max(initial=1e-3)) - 46)
    pieces = shapely.intersection(
        _footprints(a[near], origins), _footprints(b[near], origins), grid_size=grid
    )
    shared[near] = shapely.area(pieces)
    if measure == "iou_3d":
        top = np.minimum(a[:, 2] + a[:, 5] / 2, b[:, 2] + b[:, 5] / 2)
        bottom = np.maximum(a[:, 2] - a[:, 5] / 2, b[:, 2] - b[:, 5] / 2)
        shared, size_a, size_b = shared * (top - bottom).clip(0), size_a * a[:, 5], size_b * b[:, 5]
    if measure != "area":
        shared = np.divide(shared, size_a + size_b - shared, out=np.zeros(len(a)), where=shared > 0)
    return torch.from_numpy(shared).view(shape)


def greedy(suppresses, scores):
    """The rows kept, given `[N, N]` verdicts."""
    values, kept = scores.tolist(), []
    for row in sorted(range(len(values)), key=lambda row: -values[row]):
        if not suppresses[kept, row].any():
            kept.append(row)
    return torch.tensor(kept, dtype=torch.int64)


def local_points(points, boxes):
    """`[T, N, 3]`: each point in each box's frame."""
    x, y, z = (points.double()[None] - boxes.double()[:, None, :3]).unbind(2)
    cos, sin = boxes.double()[:, 6:].cos(), boxes.double()[:, 6:].sin()
    return torch.stack([cos * x + sin * y, cos * y - sin * x, z], 2)


def holds(points, boxes, margin=0.0):
    """`[T, N]`."""
    half = boxes.double()[:, 3:6] / 2 + torch.tensor([margin, margin, 0], dtype=torch.float64)
    real = boxes.isfinite().all(1) & (half[:, :2] > 0).all(1)
    return (local_points(points, boxes).abs() <= half[:, None]).all(2) & real[:, None]


def lowest(inside):
    """The first row of each column of `[T, N]` verdicts that is true, or -1."""
    padded = torch.cat([inside, inside.new_ones(1, inside.shape[1])])
    first = padded.int().argmax(0)
    return first.masked_fill(first == len(inside), -1)
