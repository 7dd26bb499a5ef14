"""The weights of multilinear interpolation, with features at the coordinates themselves."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import POSITIONS, acc_dtype
from ...ops.grid import trilinear_weights
from ._coordinates import CoordinateSet, in_cells


def corners_of(check: Checker, found: CoordinateSet, points: Tensor) -> tuple[Tensor, Tensor]:
    """The rows at each point's eight corners, or -1, and their float64 weights."""
    check.tensor("the tensor's coordinates", found.sites.coords, POSITIONS, ("N", 4))
    check.tensor("the query coordinates", points, POSITIONS, ("M", 1 + found.ndim))
    rows = found.rows_around(check, points, 2)
    return rows, trilinear_weights(in_cells(points, found.stride)[:, 1:]).masked_fill(rows < 0, 0)


def listed(rows: Tensor, weights: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """For each corner that is present: its row, its point, and its weight."""
    points, corners = (rows >= 0).nonzero().unbind(1)
    return rows[points, corners].int(), points.int(), weights[points, corners].to(acc_dtype(dtype))
