"""The original's compiled module, which vendored copies of its Python call."""

import math

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import widen_positions
from ...ops.gather import gather_operation
from ...ops.gather import grouping_operation as group_points
from ...ops.interpolate import three_interpolate
from .._common.pointnet2 import (
    ball_query,
    check_points,
    gather_points_grad,
    group_points_grad,
    three_interpolate_grad,
    three_nn,
)
from .._common.sampling import sample_dense
from .._common.shortcuts import surely

__all__ = [
    "ball_query",
    "furthest_point_sampling",
    "gather_points",
    "gather_points_grad",
    "group_points",
    "group_points_grad",
    "three_interpolate",
    "three_interpolate_grad",
    "three_nn",
]

_PADDING_NORM2 = 1e-3  # the original takes any point this near the origin for zero padding


def gather_points(points: Tensor, idx: Tensor) -> Tensor:
    """Detached, since autograd forbids editing a view that the caller's Function returns."""
    return gather_operation(points, idx).detach()


def furthest_point_sampling(points: Tensor, nsamples: int) -> Tensor:
    """`[B, nsamples]` picks. The first is row 0, and no later one is near the origin."""
    check = Checker("furthest_point_sample")
    check_points(check, xyz=points)
    nsamples = check.integer("npoint", nsamples, 0)
    [points] = widen_positions(points)
    x, y, z = points.unbind(2)
    norm2 = (x * x).add_(y * y).add_(z * z)
    if points.numel() == 0 or surely(norm2, lambda norm2: norm2.amin() > _PADDING_NORM2):
        return sample_dense(check, points, nsamples).int().clamp_min_(0)

    eligible = norm2 > _PADDING_NORM2
    first_eligible = eligible.byte().argmax(1, keepdim=True)
    eligible[:, 0] = True
    # The native op never picks a point that is not finite.
    picks = sample_dense(check, torch.where(eligible[..., None], points, math.nan), nsamples)
    return torch.where(picks < 0, first_eligible, picks).int()
