"""`pcdet.ops.iou3d_nms.iou3d_nms_cuda`: the overlap of footprints, and NMS. Any call works on any device."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, INDICES, POSITIONS, widen_positions
from ...ops.box_overlap import Measure, box_overlap
from ...ops.nms import nms_mask


@torch.no_grad()
def _all_pairs(op: str, measure: Measure, a: Tensor, b: Tensor, out: Tensor) -> None:
    check = Checker(op)
    check.tensor("boxes_a", a, POSITIONS, ("N", 7))
    check.tensor("boxes_b", b, POSITIONS, ("M", 7))
    check.tensor("out", out, FLOATS, (len(a), len(b)))
    out.copy_(box_overlap(a, b, measure, aligned=False))


@torch.no_grad()
def _row_by_row(op: str, measure: Measure, a: Tensor, b: Tensor, out: Tensor) -> None:
    check = Checker(op)
    check.tensor("boxes_a", a, POSITIONS, ("N", 7))
    check.tensor("boxes_b", b, POSITIONS, a.shape)
    check.tensor("out", out, FLOATS, (len(a), 1), (len(a),))
    out.copy_(box_overlap(a, b, measure, aligned=True).view(out.shape))


def boxes_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    _all_pairs("boxes_overlap_bev_gpu", "area", boxes_a, boxes_b, out)


def boxes_iou_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    _all_pairs("boxes_iou_bev_gpu", "iou_bev", boxes_a, boxes_b, out)


def boxes_iou_bev_cpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    _all_pairs("boxes_iou_bev_cpu", "iou_bev", boxes_a, boxes_b, out)


def boxes_aligned_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    _row_by_row("boxes_aligned_overlap_bev_gpu", "area", boxes_a, boxes_b, out)


def paired_boxes_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    _row_by_row("paired_boxes_overlap_bev_gpu", "area", boxes_a, boxes_b, out)


def boxes_aligned_iou_bev_cpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    _row_by_row("boxes_aligned_iou_bev_cpu", "iou_bev", boxes_a, boxes_b, out)


def _suppress(op: str, boxes: Tensor, keep: Tensor, threshold: float, rotated: bool) -> int:
    check = Checker(op)
    [boxes] = widen_positions(check.tensor("boxes", boxes, POSITIONS, ("N", 7)))
    Checker(op).tensor("keep", keep, INDICES, (len(boxes),))  # on the CPU, wherever the boxes are
    threshold = check.real("thresh", threshold)
    if not rotated:
        boxes = torch.nn.functional.pad(boxes[:, :6], (0, 1))
    # Below zero even boxes that are apart suppress, so only the best is left.
    mask = keep.new_ones(min(len(boxes), 1)) if threshold < 0 else nms_mask(boxes, None, threshold)
    [rows] = mask.to(keep.device).nonzero(as_tuple=True)
    keep[: len(rows)] = rows
    return len(rows)


def nms_gpu(boxes: Tensor, keep: Tensor, thresh: float) -> int:
    """The boxes come best first. Puts the kept rows at the front of `keep`, and returns their number."""
    return _suppress("nms_gpu", boxes, keep, thresh, rotated=True)


def nms_normal_gpu(boxes: Tensor, keep: Tensor, thresh: float) -> int:
    """As `nms_gpu`, with every heading taken as 0."""
    return _suppress("nms_normal_gpu", boxes, keep, thresh, rotated=False)
