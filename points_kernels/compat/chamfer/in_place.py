"""ChamferDistancePytorch's `chamfer_3D` and its kin in other dimensions, which fill the caller's tensors."""

from torch import Tensor

from .._common.results import write
from . import backward as _backward
from . import forward as _forward


def forward(xyz1: Tensor, xyz2: Tensor, dist1: Tensor, dist2: Tensor, idx1: Tensor, idx2: Tensor) -> int:
    write("chamfer.forward", *zip((dist1, dist2, idx1, idx2), _forward(xyz1, xyz2), strict=True))
    return 1


def backward(
    xyz1: Tensor,
    xyz2: Tensor,
    grad_xyz1: Tensor,
    grad_xyz2: Tensor,
    grad_dist1: Tensor,
    grad_dist2: Tensor,
    idx1: Tensor,
    idx2: Tensor,
) -> int:
    grads = _backward(xyz1, xyz2, idx1, idx2, grad_dist1, grad_dist2)
    write("chamfer.backward", *zip((grad_xyz1, grad_xyz2), grads, strict=True), add=True)
    return 1
