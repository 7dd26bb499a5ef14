"""DSVT's `pcdet.ops.ioubev_nms.ioubev_nms_cuda`, on rows `(x1, y1, x2, y2, clockwise angle)`."""

from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import POSITIONS
from .._common.footprints import boxes_between, unturned, write_kept_rows, write_overlaps


def _boxes(op: str, name: str, corners: Tensor) -> Tensor:
    return boxes_between(Checker(op).tensor(name, corners, POSITIONS, ("N", 5)), clockwise=True)


def boxes_overlap_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    op = "boxes_overlap_bev_gpu"
    write_overlaps(op, "area", _boxes(op, "boxes_a", boxes_a), _boxes(op, "boxes_b", boxes_b), out)


def boxes_iou_bev_gpu(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> None:
    op = "boxes_iou_bev_gpu"
    write_overlaps(op, "iou_bev", _boxes(op, "boxes_a", boxes_a), _boxes(op, "boxes_b", boxes_b), out)


def nms_gpu(boxes: Tensor, keep: Tensor, thresh: float, device_id: int | None) -> int:
    """`device_id` only repeats where the boxes are."""
    return write_kept_rows("nms_gpu", _boxes("nms_gpu", "boxes", boxes), keep, thresh)


def nms_normal_gpu(boxes: Tensor, keep: Tensor, thresh: float, device_id: int | None) -> int:
    return write_kept_rows("nms_normal_gpu", unturned(_boxes("nms_normal_gpu", "boxes", boxes)), keep, thresh)
