"""`pcdet.ops.roipoint_pool3d.roipoint_pool3d_cuda`: a fixed number of points from each box."""

from torch import Tensor

from ..._core.checks import Checker
from .._common.roi_pooling import pool_points
from ._margins import MARGIN


def forward(points: Tensor, boxes: Tensor, features: Tensor, out: Tensor, empty: Tensor) -> None:
    pool_points(Checker("roipoint_pool3d_cuda.forward"), points, boxes, features, out, empty, MARGIN)
