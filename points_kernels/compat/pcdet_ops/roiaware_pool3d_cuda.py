"""`pcdet.ops.roiaware_pool3d.roiaware_pool3d_cuda`: points in boxes, and pooling over a grid in each box."""

from torch import Tensor

from ..._core.checks import Checker
from .._common.roi_pooling import pool_cells, pool_cells_grad, write_lowest_boxes, write_membership
from ._margins import DATA_PREPARATION_MARGIN, MARGIN


def points_in_boxes_gpu(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    write_lowest_boxes(Checker("points_in_boxes_gpu"), boxes, points, out, MARGIN)


def points_in_boxes_cpu(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    write_membership(Checker("points_in_boxes_cpu"), boxes, points, out, DATA_PREPARATION_MARGIN)


def forward(
    rois: Tensor, points: Tensor, features: Tensor, argmax: Tensor, members: Tensor, out: Tensor, method: int
) -> None:
    check = Checker("roiaware_pool3d_cuda.forward")
    pool_cells(check, rois, points, features, argmax, members, out, method, MARGIN)


def backward(members: Tensor, argmax: Tensor, grad_out: Tensor, grad_in: Tensor, method: int) -> None:
    pool_cells_grad(Checker("roiaware_pool3d_cuda.backward"), members, argmax, grad_out, grad_in, method)
