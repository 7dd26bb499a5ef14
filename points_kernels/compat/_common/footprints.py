"""Overlap and NMS in the ground plane, where a rectangle is treated as the native box that stands on it."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, INDICES, POSITIONS, widen_positions
from ...ops.box_overlap import Measure, box_overlap
from ...ops.nms import nms_mask


def boxes_on(rectangles: Tensor, *, clockwise: bool = False) -> Tensor:
    """`[N, 7]`, from rows `(x, y, dx, dy, angle)`."""
    x, y, dx, dy, angle = widen_positions(rectangles.detach())[0].unbind(1)
    return torch.stack(
        [x, y, torch.zeros_like(x), dx, dy, torch.ones_like(x), -angle if clockwise else angle], 1
    )


def boxes_between(corners: Tensor, *, clockwise: bool = False) -> Tensor:
    """The same from rows `(x1, y1, x2, y2, angle)`. They are float64, so that no corner moves by rounding."""
    low, high, angle = corners.double().split(2, 1)
    return boxes_on(torch.cat([(low + high) / 2, high - low, angle], 1), clockwise=clockwise)


def unturned(boxes: Tensor) -> Tensor:
    """With every heading 0."""
    return torch.nn.functional.pad(boxes[:, :6], (0, 1))


def share_of(areas: Tensor, boxes: Tensor) -> Tensor:
    """Shared areas, as fractions of the footprints of `boxes`."""
    return torch.where(areas > 0, areas / (boxes[..., 3] * boxes[..., 4]), 0)


@torch.no_grad()
def write_overlaps(op: str, measure: Measure, a: Tensor, b: Tensor, out: Tensor) -> None:
    """Of every pair of native boxes."""
    check = Checker(op)
    check.tensor("boxes_a", a, POSITIONS, ("N", 7))
    check.tensor("boxes_b", b, POSITIONS, ("M", 7))
    check.tensor("out", out, FLOATS, (len(a), len(b)))
    out.copy_(box_overlap(a, b, measure, aligned=False))


def kept_rows(boxes: Tensor, threshold: float) -> Tensor:
    """The rows that NMS keeps, of boxes that come best first."""
    if threshold < 0:  # even boxes that are apart suppress, so only the best is left
        return torch.arange(min(len(boxes), 1), device=boxes.device)
    return nms_mask(*widen_positions(boxes), None, threshold).nonzero()[:, 0]


def write_kept_rows(op: str, boxes: Tensor, keep: Tensor, threshold: float) -> int:
    """Puts those rows at the front of `keep`, which may be on any device, and returns their number."""
    check = Checker(op)
    check.tensor("keep", keep, INDICES, (len(boxes),))
    rows = kept_rows(boxes, check.real("thresh", threshold))
    keep[: len(rows)] = rows.to(keep.device)
    return len(rows)
