"""`pointnet2_batch_cuda`: PointNet++'s dense ops, writing into tensors that the caller allocates.

The leading sizes repeat the tensors' shapes, and must agree with them. Gradients add to what is there.
"""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import POSITIONS
from ...ops.gather import gather_operation, grouping_operation
from ...ops.interpolate import three_interpolate
from . import pointnet2
from .sampling import sample_dense


def _check_shapes(op: str, **tensors: tuple[Tensor, tuple[int, ...]]) -> Checker:
    check = Checker(op)
    for name, (tensor, shape) in tensors.items():
        check.tensor(name, tensor, POSITIONS, shape)
    return check


@torch.no_grad()
def furthest_point_sampling_wrapper(b: int, n: int, m: int, xyz: Tensor, temp: Tensor, out: Tensor) -> None:
    """`temp` is the original's scratch space, and is left alone. Points near the origin count too."""
    check = _check_shapes("furthest_point_sampling_wrapper", xyz=(xyz, (b, n, 3)), out=(out, (b, m)))
    out.copy_(sample_dense(check, xyz, m).clamp_min_(0))


farthest_point_sampling_wrapper = furthest_point_sampling_wrapper


@torch.no_grad()
def ball_query_wrapper(
    b: int, n: int, m: int, radius: float, k: int, new_xyz: Tensor, xyz: Tensor, out: Tensor
) -> None:
    _check_shapes(
        "ball_query_wrapper", new_xyz=(new_xyz, (b, m, 3)), xyz=(xyz, (b, n, 3)), out=(out, (b, m, k))
    )
    out.copy_(pointnet2.ball_query(new_xyz, xyz, radius, k))


@torch.no_grad()
def gather_points_wrapper(b: int, c: int, n: int, m: int, features: Tensor, idx: Tensor, out: Tensor) -> None:
    _check_shapes(
        "gather_points_wrapper", features=(features, (b, c, n)), idx=(idx, (b, m)), out=(out, (b, c, m))
    )
    out.copy_(gather_operation(features, idx))


@torch.no_grad()
def gather_points_grad_wrapper(
    b: int, c: int, n: int, m: int, grad: Tensor, idx: Tensor, out: Tensor
) -> None:
    _check_shapes("gather_points_grad_wrapper", grad=(grad, (b, c, m)), out=(out, (b, c, n)))
    out.add_(pointnet2.gather_points_grad(grad, idx, n))


@torch.no_grad()
def group_points_wrapper(
    b: int, c: int, n: int, m: int, k: int, features: Tensor, idx: Tensor, out: Tensor
) -> None:
    _check_shapes(
        "group_points_wrapper", features=(features, (b, c, n)), idx=(idx, (b, m, k)), out=(out, (b, c, m, k))
    )
    out.copy_(grouping_operation(features, idx))


@torch.no_grad()
def group_points_grad_wrapper(
    b: int, c: int, n: int, m: int, k: int, grad: Tensor, idx: Tensor, out: Tensor
) -> None:
    _check_shapes("group_points_grad_wrapper", grad=(grad, (b, c, m, k)), out=(out, (b, c, n)))
    out.add_(pointnet2.group_points_grad(grad, idx, n))


@torch.no_grad()
def three_nn_wrapper(
    b: int, n: int, m: int, unknown: Tensor, known: Tensor, dist2: Tensor, idx: Tensor
) -> None:
    _check_shapes(
        "three_nn_wrapper",
        unknown=(unknown, (b, n, 3)),
        known=(known, (b, m, 3)),
        dist2=(dist2, (b, n, 3)),
        idx=(idx, (b, n, 3)),
    )
    for out, result in zip((dist2, idx), pointnet2.three_nn(unknown, known), strict=True):
        out.copy_(result)


@torch.no_grad()
def three_interpolate_wrapper(
    b: int, c: int, m: int, n: int, features: Tensor, idx: Tensor, weight: Tensor, out: Tensor
) -> None:
    _check_shapes(
        "three_interpolate_wrapper",
        features=(features, (b, c, m)),
        idx=(idx, (b, n, 3)),
        out=(out, (b, c, n)),
    )
    out.copy_(three_interpolate(features, idx, weight))


@torch.no_grad()
def three_interpolate_grad_wrapper(
    b: int, c: int, n: int, m: int, grad: Tensor, idx: Tensor, weight: Tensor, out: Tensor
) -> None:
    _check_shapes("three_interpolate_grad_wrapper", grad=(grad, (b, c, n)), out=(out, (b, c, m)))
    out.add_(pointnet2.three_interpolate_grad(grad, idx, weight, m))
