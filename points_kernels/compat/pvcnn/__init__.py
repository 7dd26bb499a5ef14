"""PVCNN's `_pvcnn_backend`. Points are `[B, 3, N]`, a grid is `[B, C, r³]`, and indices are int32."""

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import FLOATS, INTEGERS, POSITIONS, acc_dtype, widen_positions
from ...ops.gather import gather_operation, grouping_operation
from ...ops.interpolate import three_interpolate
from .._common import pointnet2
from .._common.sampling import sample_dense

gather_features_forward = torch.no_grad()(gather_operation)
gather_features_backward = torch.no_grad()(pointnet2.gather_points_grad)
grouping_forward = torch.no_grad()(grouping_operation)
grouping_backward = torch.no_grad()(pointnet2.group_points_grad)

_DIST2_RANGE = 1e-10, 1e10


def _points(check: Checker, name: str, coords: Tensor) -> Tensor:
    return check.tensor(name, coords, POSITIONS, ("B", 3, "N")).mT


def furthest_point_sampling(coords: Tensor, num_samples: int) -> Tensor:
    check = Checker("furthest_point_sampling")
    points = _points(check, "coords", coords)
    return sample_dense(check, points, check.integer("num_samples", num_samples, 0)).clamp_min_(0).int()


def ball_query(centers_coords: Tensor, points_coords: Tensor, radius: float, num_neighbors: int) -> Tensor:
    check = Checker("ball_query")
    centres = _points(check, "centers_coords", centers_coords)
    points = _points(check, "points_coords", points_coords)
    return pointnet2.ball_query(centres, points, radius, num_neighbors)


@torch.no_grad()
def three_nearest_neighbors_interpolate_forward(
    points_coords: Tensor, centers_coords: Tensor, centers_features: Tensor
) -> list[Tensor]:
    """The points' features, and the `[B, 3, N]` indices and weights, which go by inverse squared distance."""
    check = Checker("three_nearest_neighbors_interpolate_forward")
    points = _points(check, "points_coords", points_coords)
    dist2, idx = pointnet2.three_nn(points, _points(check, "centers_coords", centers_coords))
    weights = dist2.clamp_(*_DIST2_RANGE).reciprocal_()
    weights /= weights.sum(2, keepdim=True)
    return [three_interpolate(centers_features, idx, weights), idx.mT, weights.mT]


@torch.no_grad()
def three_nearest_neighbors_interpolate_backward(
    grad_y: Tensor, indices: Tensor, weights: Tensor, m: int
) -> Tensor:
    return pointnet2.three_interpolate_grad(grad_y, indices.mT, weights.mT, m)


def _check_in_grid(check: Checker, coords: Tensor, r: int) -> None:
    inside = (coords >= 0) & (coords <= check.integer("the resolution", r, 1) - 1)
    check.contents(inside, f"coords must be from 0 to {r - 1}", lambda: coords[~inside][0].item())


def _per_member(values: Tensor, indices: Tensor, counts: Tensor) -> Tensor:
    """Divides each point's values by the number of points in its voxel."""
    members = gather_operation(counts[:, None], indices).to(acc_dtype(values.dtype))
    return (values / members).to(values.dtype)


@torch.no_grad()
def avg_voxelize_forward(features: Tensor, coords: Tensor, resolution: int) -> list[Tensor]:
    """The grid of means, each point's `[B, N]` voxel, and each voxel's `[B, r³]` number of points."""
    check = Checker("avg_voxelize_forward")
    clouds, _, points = check.tensor("features", features, FLOATS, ("B", "C", "N")).shape
    _check_in_grid(check, check.tensor("coords", coords, INTEGERS, (clouds, 3, points)), resolution)
    x, y, z = coords.long().unbind(1)
    voxels = (x * resolution + y) * resolution + z
    ones = torch.ones_like(voxels, dtype=torch.int32)
    counts = ones.new_zeros(clouds, resolution**3).scatter_add_(1, voxels, ones)
    means = pointnet2.gather_points_grad(_per_member(features, voxels, counts), voxels, resolution**3)
    return [means, voxels.int(), counts]


@torch.no_grad()
def avg_voxelize_backward(grad_y: Tensor, indices: Tensor, counts: Tensor) -> Tensor:
    return _per_member(gather_operation(grad_y, indices), indices, counts)


@torch.no_grad()
def trilinear_devoxelize_forward(r: int, is_training: bool, coords: Tensor, features: Tensor) -> list[Tensor]:
    """The points' features, and the `[B, 8, N]` voxels around them with their weights. z varies fastest."""
    check = Checker("trilinear_devoxelize_forward")
    [points] = widen_positions(_points(check, "coords", coords))
    _check_in_grid(check, points, r)
    check.tensor("features", features, FLOATS, (points.shape[0], "C", r**3))
    beyond = points.frac()
    x, y, z = torch.stack([points.floor(), points.ceil()], 3).long().unbind(2)
    voxels = ((x[..., None, None] * r + y[..., None, :, None]) * r + z[..., None, None, :]).flatten(2)
    x, y, z = torch.stack([1 - beyond, beyond], 3).unbind(2)
    weights = (x[..., None, None] * y[..., None, :, None] * z[..., None, None, :]).flatten(2)
    return [three_interpolate(features, voxels, weights), voxels.int().mT, weights.mT]


def trilinear_devoxelize_backward(grad_y: Tensor, indices: Tensor, weights: Tensor, r: int) -> Tensor:
    return three_nearest_neighbors_interpolate_backward(grad_y, indices, weights, r**3)
