"""Overlap, NMS, points in boxes and the pooling of those points."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, INDICES, POSITIONS
from ...ops.box_overlap import box_overlap
from .._common import footprints, roi_pooling

__all__ = [
    "box_iou_rotated",
    "diff_iou_rotated_sort_vertices_forward",
    "iou3d_boxes_overlap_bev_forward",
    "iou3d_nms3d_forward",
    "iou3d_nms3d_normal_forward",
    "nms",
    "nms_rotated",
    "points_in_boxes_all_forward",
    "points_in_boxes_cpu_forward",
    "points_in_boxes_part_forward",
    "roiaware_pool3d_backward",
    "roiaware_pool3d_forward",
    "roipoint_pool3d_forward",
]

_MARGIN = -1e-12  # a point on one of a box's four sides is outside, unlike one on its top or bottom
_IOU, _IOF = 0, 1
_BOX_CORNERS = 8  # of two rectangles. They lead the candidates for vertices, and the edges' crossings follow
_MAX_VERTICES = 8


def _centred(check: Checker, boxes: Tensor) -> Tensor:
    """Native boxes, from those whose z is their bottom. They are float64, so that no face moves."""
    boxes = (
        check.tensor("boxes", boxes, POSITIONS, ("T", 7), ("B", "T", 7)).detach().to(torch.float64, copy=True)
    )
    boxes[..., 2] += boxes[..., 5] / 2
    return boxes


def points_in_boxes_part_forward(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    check = Checker("points_in_boxes_part_forward")
    roi_pooling.write_lowest_boxes(check, _centred(check, boxes), points, out, _MARGIN)


def points_in_boxes_cpu_forward(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    check = Checker("points_in_boxes_cpu_forward")
    roi_pooling.write_membership(check, _centred(check, boxes), points, out, _MARGIN)


def points_in_boxes_all_forward(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    """`[B, M, T]`: 1 where a box holds a point, and otherwise 0."""
    check = Checker("points_in_boxes_all_forward")
    check.tensor("boxes", boxes, POSITIONS, ("B", "T", 7))
    check.tensor("points", points, POSITIONS, (len(boxes), "M", 3))
    check.tensor("out", out, INDICES, (*points.shape[:2], boxes.shape[1]))
    for scene, cloud, table in zip(_centred(check, boxes), points, out, strict=True):
        roi_pooling.write_membership(check, scene, cloud, table.T, _MARGIN)


def roiaware_pool3d_forward(
    rois: Tensor,
    points: Tensor,
    features: Tensor,
    argmax: Tensor,
    members: Tensor,
    out: Tensor,
    pool_method: int,
) -> None:
    check = Checker("roiaware_pool3d_forward")
    rois = _centred(check, rois)
    roi_pooling.pool_cells(check, rois, points, features, argmax, members, out, pool_method, _MARGIN)


def roiaware_pool3d_backward(
    members: Tensor, argmax: Tensor, grad_out: Tensor, grad_in: Tensor, pool_method: int
) -> None:
    check = Checker("roiaware_pool3d_backward")
    roi_pooling.pool_cells_grad(check, members, argmax, grad_out, grad_in, pool_method)


def roipoint_pool3d_forward(
    points: Tensor, boxes: Tensor, features: Tensor, out: Tensor, empty: Tensor
) -> None:
    check = Checker("roipoint_pool3d_forward")
    roi_pooling.pool_points(check, points, _centred(check, boxes), features, out, empty, _MARGIN)


def iou3d_boxes_overlap_bev_forward(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    footprints.write_overlaps("iou3d_boxes_overlap_bev_forward", "area", boxes_a, boxes_b, out)


def iou3d_nms3d_forward(boxes: Tensor, keep: Tensor, num_out: Tensor, nms_overlap_thresh: float) -> None:
    """The boxes come best first. Puts the kept rows at the front of `keep`."""
    check = Checker("iou3d_nms3d_forward")
    check.tensor("boxes", boxes, POSITIONS, ("N", 7))
    num_out.fill_(footprints.write_kept_rows(check.op, boxes, keep, nms_overlap_thresh))


def iou3d_nms3d_normal_forward(
    boxes: Tensor, keep: Tensor, num_out: Tensor, nms_overlap_thresh: float
) -> None:
    """The same, with every heading taken as 0."""
    check = Checker("iou3d_nms3d_normal_forward")
    boxes = footprints.unturned(check.tensor("boxes", boxes, POSITIONS, ("N", 7)))
    num_out.fill_(footprints.write_kept_rows(check.op, boxes, keep, nms_overlap_thresh))


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
    """Of rows `(x, y, dx, dy, angle)`, into a flat tensor. IoF divides by the first box's area alone."""
    check = Checker("box_iou_rotated")
    a = footprints.boxes_on(check.tensor("boxes1", boxes1, POSITIONS, ("N", 5)))
    b = footprints.boxes_on(check.tensor("boxes2", boxes2, POSITIONS, (len(a) if aligned else "M", 5)))
    check.tensor("ious", ious, FLOATS, (len(a) if aligned else len(a) * len(b),))
    if mode_flag not in (_IOU, _IOF):
        raise check.error(f"mode_flag must be {_IOU} for IoU or {_IOF} for IoF, got {mode_flag!r}")
    overlap = box_overlap(a, b, "iou_bev" if mode_flag == _IOU else "area", bool(aligned))
    if mode_flag == _IOF:
        overlap = footprints.share_of(overlap, a if aligned else a[:, None])
    ious.copy_(overlap.flatten())


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """The rows kept, best first, of `(x1, y1, x2, y2)`. `offset` adds to each length."""
    check = Checker("nms")
    check.tensor("boxes", boxes, POSITIONS, ("N", 4))
    order = check.tensor("scores", scores, POSITIONS, boxes.shape[:1]).argsort(descending=True, stable=True)
    corners = torch.nn.functional.pad(boxes.detach()[order].double(), (0, 1))
    corners[:, 2:4] += offset
    threshold = check.real("iou_threshold", iou_threshold)
    return order[footprints.kept_rows(footprints.boxes_between(corners), threshold)]


def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    order: Tensor,
    dets_sorted: Tensor,
    labels: Tensor,
    iou_threshold: float,
    multi_label: bool,
) -> Tensor:
    """The rows kept, best first. As in the original, boxes with different labels compete too."""
    check = Checker("nms_rotated")
    check.tensor("dets_sorted", dets_sorted, POSITIONS, ("N", 5), ("N", 6))
    order = check.indices("order", order, dets_sorted.shape[:1])
    threshold = check.real("iou_threshold", iou_threshold)
    return order[footprints.kept_rows(footprints.boxes_on(dets_sorted[:, :5]), threshold)]


@torch.no_grad()
def diff_iou_rotated_sort_vertices_forward(vertices: Tensor, mask: Tensor, num_valid: Tensor) -> Tensor:
    """int32 `[B, N, 9]`: the valid ones of each polygon's centred vertices, anticlockwise from the x axis.

    The first comes again after the last. The other slots name an invalid crossing, which the caller has
    zeroed, so that it adds no area.
    """
    check = Checker("diff_iou_rotated_sort_vertices_forward")
    check.tensor("vertices", vertices, FLOATS, ("B", "N", 24, 2))
    check.tensor("mask", mask, (torch.bool,), vertices.shape[:3])
    mask = _without_shared_corners(vertices, mask)
    x, y = vertices.double().unbind(3)
    leftwards = (-x / (x.abs() + y.abs())).nan_to_num()  # it orders as the angle does, alike on every device
    order = torch.where(y >= 0, leftwards, 2 - leftwards).masked_fill(~mask, torch.inf).argsort(stable=True)
    counts = mask.sum(2, keepdim=True)
    while (counts > _MAX_VERTICES).any():
        order, counts = _without_flattest(x, y, order, counts)
    slots = torch.arange(_MAX_VERTICES + 1, device=mask.device)
    ring = order.gather(2, slots % counts.clamp(min=1))
    invalid = _BOX_CORNERS + mask[..., _BOX_CORNERS:].int().argmin(2, keepdim=True)
    return torch.where((slots <= counts) & (counts >= 3), ring, invalid).int()


def _without_shared_corners(vertices: Tensor, mask: Tensor) -> Tensor:
    """A corner of both boxes counts as the first's alone. Otherwise equal boxes' gradient turns them."""
    first, second = vertices[:, :, :_BOX_CORNERS].chunk(2, 2)
    shared = (second[:, :, :, None] == first[:, :, None]).all(4) & mask[:, :, None, :4]
    return mask & ~torch.nn.functional.pad(shared.any(3), (4, mask.shape[2] - _BOX_CORNERS))


def _without_flattest(x: Tensor, y: Tensor, order: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Drops the vertex that matters least. Rounding gives too many where edges all but coincide."""
    slots = torch.arange(order.shape[2], device=order.device)
    before, here, after = (order.gather(2, (slots + step) % counts.clamp(min=1)) for step in (-1, 0, 1))
    ax, ay, bx, by = (
        axis.gather(2, end) - axis.gather(2, here) for end in (before, after) for axis in (x, y)
    )
    flattest = (ax * by - ay * bx).abs().argmin(2, keepdim=True)  # the first among the ring's repeats
    too_many = counts > _MAX_VERTICES
    moved_up = (slots + (too_many & (slots >= flattest))).clamp(max=len(slots) - 1)
    return order.gather(2, moved_up), counts - too_many.long()
