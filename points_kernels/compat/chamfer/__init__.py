"""GRNet's compiled `chamfer`, as in PoinTr and Point-MAE: squared distances, with a backward pass by hand."""

import math

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import POSITIONS
from ...ops.search import check_search, nearest
from .._common.pointnet2 import gather_points_grad
from .._common.pulls import pulls

__all__ = ["backward", "forward"]


def _nearest(check: Checker, xyz: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    idx, dist2 = nearest(check, check_search(check, others, xyz, None, None, "D"), 1)
    dist2 = dist2.masked_fill_(dist2 < 0, math.nan if others.shape[1] else 0)
    return dist2[..., 0], idx[..., 0].clamp_min_(0).int()


def forward(xyz1: Tensor, xyz2: Tensor) -> list[Tensor]:
    """`[dist1, dist2, idx1, idx2]`: each point's squared distance to the other cloud, and its nearest row."""
    check = Checker("chamfer.forward")
    clouds, _, dims = check.tensor("xyz1", xyz1, POSITIONS, ("B", "N", "D")).shape
    check.tensor("xyz2", xyz2, POSITIONS, (clouds, "M", dims))
    (dist1, idx1), (dist2, idx2) = _nearest(check, xyz1, xyz2), _nearest(check, xyz2, xyz1)
    return [dist1, dist2, idx1, idx2]


@torch.no_grad()
def backward(
    xyz1: Tensor, xyz2: Tensor, idx1: Tensor, idx2: Tensor, grad_dist1: Tensor, grad_dist2: Tensor
) -> list[Tensor]:
    """The gradients of both clouds."""
    if not (xyz1.numel() and xyz2.numel()):
        return [torch.zeros_like(xyz1), torch.zeros_like(xyz2)]
    check = Checker("chamfer.backward")
    on1, on2 = pulls(check, xyz1, xyz2, idx1, grad_dist1), pulls(check, xyz2, xyz1, idx2, grad_dist2)
    return [
        on1 - gather_points_grad(on2.mT, idx2, xyz1.shape[1]).mT,
        on2 - gather_points_grad(on1.mT, idx1, xyz2.shape[1]).mT,
    ]
