"""Sampling, search and grouping on `[B, N, 3]` points and `[B, C, N]` features, with int32 indices."""

import torch
from torch import Tensor, nn

from ...ops.gather import gather_operation, grouping_operation
from . import _ext

__all__ = [
    "BallQuery",
    "FurthestPointSampling",
    "GatherOperation",
    "GroupAll",
    "GroupingOperation",
    "QueryAndGroup",
    "ThreeInterpolate",
    "ThreeNN",
    "ball_query",
    "furthest_point_sample",
    "gather_operation",
    "grouping_operation",
    "three_interpolate",
    "three_nn",
]


def furthest_point_sample(xyz: Tensor, npoint: int) -> Tensor:
    """`[B, npoint]` picks from row 0 on. Points within 0.032 of the origin are passed over as padding."""
    return _ext.furthest_point_sampling(xyz, npoint)


def ball_query(radius: float, nsample: int, xyz: Tensor, new_xyz: Tensor) -> Tensor:
    """`[B, M, nsample]`. Spare slots repeat the first hit, and an empty ball is all 0."""
    return _ext.ball_query(new_xyz, xyz, radius, nsample)


def three_nn(unknown: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """`(dist, idx)`, not squared. A missing neighbour is index 0, at infinity."""
    dist2, idx = _ext.three_nn(unknown, known)
    return dist2.sqrt_(), idx


def three_interpolate(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    """`[B, C, n]` weighted sums. The gradient of `weight` is zero, as in the original."""
    if isinstance(weight, Tensor):
        never = weight.new_zeros((), dtype=torch.bool)
        weight = torch.where(never, weight, weight.detach()) if weight.requires_grad else weight.detach()
    return _ext.three_interpolate(features, idx, weight)


class FurthestPointSampling:
    apply = staticmethod(furthest_point_sample)


class GatherOperation:
    apply = staticmethod(gather_operation)


class ThreeNN:
    apply = staticmethod(three_nn)


class ThreeInterpolate:
    apply = staticmethod(three_interpolate)


class GroupingOperation:
    apply = staticmethod(grouping_operation)


class BallQuery:
    apply = staticmethod(ball_query)


class QueryAndGroup(nn.Module):
    """Groups each ball into `[B, 3 + C, M, nsample]`: the offsets from its centre, then the features."""

    def __init__(self, radius: float, nsample: int, use_xyz: bool = True) -> None:
        super().__init__()
        self.radius, self.nsample, self.use_xyz = radius, nsample, use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor, features: Tensor | None = None) -> Tensor:
        if features is None and not self.use_xyz:
            raise AssertionError("QueryAndGroup: with use_xyz=False it needs features, got None")
        idx = ball_query(self.radius, self.nsample, xyz, new_xyz)
        if features is not None and not self.use_xyz:
            return grouping_operation(features, idx)
        offsets = grouping_operation(xyz.mT, idx) - new_xyz.mT[..., None]
        return offsets if features is None else torch.cat([offsets, grouping_operation(features, idx)], dim=1)


class GroupAll(nn.Module):
    """Makes each cloud one group, `[B, 3 + C, 1, N]`, with absolute positions."""

    def __init__(self, use_xyz: bool = True) -> None:
        super().__init__()
        self.use_xyz = use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor | None, features: Tensor | None = None) -> Tensor:
        if features is None:
            return xyz.mT.unsqueeze(2)
        return (torch.cat([xyz.mT, features], dim=1) if self.use_xyz else features).unsqueeze(2)
