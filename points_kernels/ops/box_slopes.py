"""The derivatives of boxes' overlap in plain torch, which can differentiate them again.

include/intersection.h has the same formulas as a kernel, which serves an ordinary backward pass.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class _Sides(NamedTuple):
    """The parts of a box's front, left, back and right sides that lie within another box, as `[..., 4]`."""

    length: Tensor
    middle: Tensor
    """Measured anticlockwise from the middle of the whole side."""


def _share_inside(depth: Tensor) -> Tensor:
    """A face that lies on the other box's counts half, which gives equal boxes a gradient of zero."""
    return (depth.detach().sign() + 1) / 2


def _clamped(value: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """torch's `clamp` loses the bounds' gradient where they are equal, as they are for a side that misses."""
    return torch.where(value < low, low, torch.where(value > high, high, value))


def _sides_within(a: Tensor, b: Tensor) -> _Sides:
    x, y, _, length, width, _, heading = a.unbind(-1)
    other_x, other_y, _, other_length, other_width, _, other_heading = b.unbind(-1)

    # Everything below is in b's frame.
    frame_cos, frame_sin = other_heading.cos(), other_heading.sin()
    centre_x = frame_cos * (x - other_x) + frame_sin * (y - other_y)
    centre_y = frame_cos * (y - other_y) - frame_sin * (x - other_x)
    cos, sin = (heading - other_heading).cos(), (heading - other_heading).sin()
    normal_x, normal_y = torch.stack([cos, -sin, -cos, sin], -1), torch.stack([sin, cos, -sin, -cos], -1)
    distance = torch.stack([length, width, length, width], -1) / 2
    end = torch.stack([width, length, width, length], -1) / 2
    begin, share = -end, torch.ones_like(end)

    for centre, normal, step, size in (
        (centre_x, normal_x, -normal_y, other_length),
        (centre_y, normal_y, normal_x, other_width),
    ):
        middle, limit, parallel = centre[..., None] + distance * normal, size[..., None] / 2, step == 0
        share = share * torch.where(parallel, _share_inside(limit - middle.abs()), 1)
        step = torch.where(parallel, 1, step)
        enters, leaves = (-limit * step.sign() - middle) / step, (limit * step.sign() - middle) / step
        begin = torch.where(parallel, begin, _clamped(enters, begin, end))
        end = torch.where(parallel, end, _clamped(leaves, begin, end))
    return _Sides(share * (end - begin), (begin + end) / 2)


def _area_slopes(a: Tensor, b: Tensor) -> Tensor:
    """The shared area grows as fast as the parts of a's sides that are within b move outwards."""
    sides = _sides_within(a, b)
    front, left, back, right = sides.length.unbind(-1)
    cos, sin, zero = a[..., 6].cos(), a[..., 6].sin(), torch.zeros_like(front)
    by_x, by_y = cos * (front - back) - sin * (left - right), sin * (front - back) + cos * (left - right)
    by_heading = -(sides.length * sides.middle).sum(-1)
    return torch.stack([by_x, by_y, zero, (front + back) / 2, (left + right) / 2, zero, by_heading], -1)


def _height_and_slopes(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    rise, spare = a[..., 2] - b[..., 2], (b[..., 5] - a[..., 5]) / 2
    height = a[..., 5] + (spare - rise).clamp(max=0) + (spare + rise).clamp(max=0)
    top, bottom = _share_inside(spare - rise), _share_inside(spare + rise)
    zero = torch.zeros_like(top)
    return height[..., None], torch.stack(
        [zero, zero, top - bottom, zero, zero, (top + bottom) / 2, zero], -1
    )


def _size_slopes(a: Tensor, solid: bool) -> Tensor:
    """Of a box's own volume, or of its footprint's area."""
    length, width, height = a[..., 3:6].unbind(-1)
    zero = torch.zeros_like(length)
    by_size = (width * height, length * height, length * width) if solid else (width, length, zero)
    return torch.stack([zero, zero, zero, *by_size, zero], -1)


def overlap_slopes(a: Tensor, b: Tensor, area: Tensor, measure: str) -> Tensor:
    """`[S, N, M, 7]`: the derivatives of each pair's `measure` by the columns of `a`.

    `a` is `[S, N, 7]`, `b` is `[S, M, 7]`, and `area` is what their footprints share. All are float64.
    """
    # A unit box stands in wherever nothing is shared, so that no NaN or division by zero reaches a gradient.
    meet = (area > 0)[..., None]
    a, b = torch.where(meet, a[:, :, None], 1), torch.where(meet, b[:, None], 1)
    shared, of_shared = area[..., None], _area_slopes(a, b)
    if measure == "area":
        return torch.where(meet, of_shared, 0)

    solid = measure == "iou_3d"
    size_a, size_b = a[..., 3:4] * a[..., 4:5], b[..., 3:4] * b[..., 4:5]
    if solid:
        height, of_height = _height_and_slopes(a, b)
        meet = meet & (height > 0)
        shared, of_shared = shared * height, of_shared * height + shared * of_height
        size_a, size_b = size_a * a[..., 5:6], size_b * b[..., 5:6]
    total = size_a + size_b
    union = torch.where(meet, total - shared, 1)
    return torch.where(meet, (total * of_shared - shared * _size_slopes(a, solid)) / union.square(), 0)
