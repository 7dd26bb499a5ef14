"""`pcdet.ops.iou3d_nms.iou3d_nms_cuda`: the overlap of footprints, and NMS. Any call works on any device."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, POSITIONS
from ...ops.box_overlap import Measure, box_overlap
from .._common.footprints import unturned, write_kept_rows, write_overlaps


@torch.no_grad()
def _row_by_row(op: str, measure: Measure, a: Tensor, b: Tensor, out: Tensor) -> None:
    check = Checker(op)
    check.tensor("boxes_a", a, POSITIONS, ("N", 7))
    check.tensor("boxes_b", b, POSITIONS, a.shape)
    check.tensor("out", out, FLOATS, (len(a), 1), (len(a),))
    out.copy_(box_overlap(a, b, measure, aligned=True).view(out.shape))


def boxes_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    write_overlaps("boxes_overlap_bev_gpu", "area", boxes_a, boxes_b, out)


def boxes_iou_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    write_overlaps("boxes_iou_bev_gpu", "iou_bev", boxes_a, boxes_b, out)


def boxes_iou_bev_cpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    write_overlaps("boxes_iou_bev_cpu", "iou_bev", boxes_a, boxes_b, out)


def boxes_aligned_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    _row_by_row("boxes_aligned_overlap_bev_gpu", "area", boxes_a, boxes_b, out)


def paired_boxes_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    _row_by_row("paired_boxes_overlap_bev_gpu", "area", boxes_a, boxes_b, out)


def boxes_aligned_iou_bev_cpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    _row_by_row("boxes_aligned_iou_bev_cpu", "iou_bev", boxes_a, boxes_b, out)


def nms_gpu(boxes: Tensor, keep: Tensor, thresh: float) -> int:
    """The boxes come best first. Puts the kept rows at the front of `keep`, and returns their number."""
    Checker("nms_gpu").tensor("boxes", boxes, POSITIONS, ("N", 7))
    return write_kept_rows("nms_gpu", boxes, keep, thresh)


def nms_normal_gpu(boxes: Tensor, keep: Tensor, thresh: float) -> int:
    """As `nms_gpu`, with every heading taken as 0."""
    Checker("nms_normal_gpu").tensor("boxes", boxes, POSITIONS, ("N", 7))
    return write_kept_rows("nms_normal_gpu", unturned(boxes), keep, thresh)
